//! The Convert kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Convert;

pub(super) fn scratch(_: &Cpu, _: &Convert) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Convert) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
