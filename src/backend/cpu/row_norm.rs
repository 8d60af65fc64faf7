//! The RowNorm kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::RowNorm;

pub(super) fn scratch(_: &Cpu, _: &RowNorm) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &RowNorm) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
