//! The Gather kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Gather;

pub(super) fn scratch(_: &Cpu, _: &Gather) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Gather) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
