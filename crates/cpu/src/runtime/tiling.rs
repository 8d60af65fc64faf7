//! Cuts ranges into pieces, and chooses the direction in which to cross a tensor.

use std::ops::Range;

use tenside_core::kernel::{Operand, Walk};
use tenside_core::tensor::Dims;

/// How many elements of light work make a tile.
pub(crate) const TILE: usize = 32 << 10;

/// How many elements are staged at a time, so that several such stages stay in the L1 cache.
pub(crate) const CHUNK: usize = 512;

/// `range` in pieces of `len`, the last of which may be shorter.
#[inline]
pub(crate) fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(len)
        .map(move |start| start..end.min(start + len))
}

/// The `nth` of `pieces(0..total, len)`.
#[inline]
pub(crate) fn piece(total: usize, len: usize, nth: usize) -> Range<usize> {
    total.min(nth * len)..total.min((nth + 1) * len)
}

/// How many lines of this length make a tile.
pub(crate) fn lines_per_tile(len: usize) -> usize {
    (TILE / len.max(1)).max(1)
}

/// Whether the lines along the last `axes` axes are best crossed side by side, a step of many lines
/// at a time. That is so when they are short, or when neighbouring lines lie closer than neighbours
/// within a line.
pub(crate) fn side_by_side(operand: &Operand, axes: usize) -> bool {
    let split = operand.rank() - axes;
    let across = Walk::over(&operand.layout, 0..split);
    let along = Walk::over(&operand.layout, split..operand.rank());
    let len: usize = operand.shape()[split..].iter().product();
    let closer = across.step().unsigned_abs() < along.step().unsigned_abs();
    across.run_len() >= 8 && (closer || len < 16)
}

/// Puts the last `axes` axes first, so that row-major order crosses the lines side by side.
pub(crate) fn turned(operand: &Operand, axes: usize) -> Operand {
    operand.move_to_end(&(0..operand.rank() - axes).collect::<Dims>())
}
