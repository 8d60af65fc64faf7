//! The Matmul kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Matmul;

pub(super) fn scratch(_: &Cpu, _: &Matmul) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Matmul) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
