//! Makes a segment's codes. No search reads them yet, so they are zeros.

use tenside_core::error::Result;
use tenside_core::kernel::EncodeBits;

use crate::Cpu;
use crate::runtime::context::Context;

pub(crate) fn scratch(_: &Cpu, _: &EncodeBits) -> usize {
    0
}

pub(crate) fn run(cx: &Context<'_>, kernel: &EncodeBits) -> Result<()> {
    let codes = &kernel.codes;
    // SAFETY: no other thread runs.
    unsafe { cx.sink(codes).slice(codes.layout.offset(), codes.count()) }.fill(0u8);
    Ok(())
}
