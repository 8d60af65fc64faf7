//! The Attention kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Attention;

pub(super) fn scratch(_: &Cpu, _: &Attention) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Attention) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
