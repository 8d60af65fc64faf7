//! The Random kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Random;

pub(super) fn scratch(_: &Cpu, _: &Random) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Random) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
