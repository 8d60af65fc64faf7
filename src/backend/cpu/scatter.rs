//! The Scatter kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Scatter;

pub(super) fn scratch(_: &Cpu, _: &Scatter) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Scatter) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
