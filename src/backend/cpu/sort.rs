//! The Sort kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Sort;

pub(super) fn scratch(_: &Cpu, _: &Sort) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Sort) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
