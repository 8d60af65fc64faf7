//! The Map kernel, which the CPU backend lacks so far.

use super::{Context, Cpu};
use crate::error::{Result, bail};
use crate::kernel::Map;

pub(super) fn scratch(_: &Cpu, _: &Map) -> usize {
    0
}

pub(super) fn run(_: &Context<'_>, _: &Map) -> Result<()> {
    bail!(Unsupported, "the CPU backend lacks this kernel")
}
