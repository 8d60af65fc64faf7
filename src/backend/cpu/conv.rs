//! The Conv kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Conv;

pub(super) fn scratch(_: &Cpu, _: &Conv) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Conv) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
