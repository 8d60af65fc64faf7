//! The Resample kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Resample;

pub(super) fn scratch(_: &Cpu, _: &Resample) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Resample) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
