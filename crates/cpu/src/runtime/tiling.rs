//! Cuts work into tiles, and chooses the order in which to traverse a tensor.
//!
//! A *tile* is the unit of work that a thread takes. A *line* is the elements along the axes that a
//! kernel works on, such as those that one sum adds up.

use std::ops::Range;

use tenside_core::kernel::{Operand, Walk};
use tenside_core::tensor::Dims;

/// How many elements make a tile, where each takes little work.
pub(crate) const TILE_LEN: usize = 32 << 10;

/// How many elements are copied to a staging buffer at a time. Several such buffers fit in the L1
/// cache.
pub(crate) const CHUNK_LEN: usize = 512;

/// The length of a chunk whose results are streamed. It is short, so that reading the next chunk
/// overlaps with writing this one. It is a multiple of every block's length.
pub(crate) const STREAMED_CHUNK_LEN: usize = 256;

/// Cuts `range` into pieces of `len`, the last of which may be shorter.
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
    (TILE_LEN / len.max(1)).max(1)
}

/// How many elements make a tile of elementwise work, of `steps` vector instructions for each.
/// Work that is worth sharing at all gets small tiles, so that the threads end together.
pub(crate) fn elementwise_tile_len(count: usize, steps: usize) -> usize {
    match count.saturating_mul(steps) / TILE_LEN {
        ..4 => count.max(1),
        _ if count < 16 * TILE_LEN => TILE_LEN / 8,
        _ => TILE_LEN,
    }
}

/// Whether it is faster to go across the lines along the last `axes` axes, taking one element from
/// each of many lines, than to go along one line at a time. It is when lines are short, or when
/// neighbouring lines are closer in memory than the elements of a line.
pub(crate) fn goes_across_lines(operand: &Operand, axes: usize) -> bool {
    let split = operand.rank() - axes;
    let across = Walk::over(&operand.layout, 0..split);
    let along = Walk::over(&operand.layout, split..operand.rank());
    let len: usize = operand.shape()[split..].iter().product();
    let closer = across.step().unsigned_abs() < along.step().unsigned_abs();
    across.run_len() >= 8 && (closer || len < 16)
}

/// Moves the last `axes` axes to the front, so that row-major order goes across the lines.
pub(crate) fn line_axes_first(operand: &Operand, axes: usize) -> Operand {
    operand.move_to_end(&(0..operand.rank() - axes).collect::<Dims>())
}
