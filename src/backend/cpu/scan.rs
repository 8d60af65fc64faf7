//! The Scan kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Scan;

pub(super) fn scratch(_: &Cpu, _: &Scan) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Scan) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
