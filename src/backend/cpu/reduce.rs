//! The Reduce kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Reduce;

pub(super) fn scratch(_: &Cpu, _: &Reduce) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Reduce) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
