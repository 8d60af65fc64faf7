//! The Pool kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Pool;

pub(super) fn scratch(_: &Cpu, _: &Pool) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Pool) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
