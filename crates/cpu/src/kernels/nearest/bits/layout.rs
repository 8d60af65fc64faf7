//! Where things lie in a segment's codes: a header, a direction, and then blocks of rows.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable, cast_slice, from_bytes};
use tenside_core::kernel::SearchedSegment;

/// A block's rows match one word of a selection.
pub(super) const BLOCK_ROWS: usize = 64;
/// The first byte is 1 if the codes can be used, and else 0.
pub(super) const HEADER_BYTES: usize = 64;
/// A code has a whole number of spans of this many bits.
pub(super) const SPAN: usize = 64;
/// Each span adds at most 255 to a sum that has 16 bits.
pub(super) const MAX_WIDTH: usize = 256 * SPAN;

/// What a block holds after its bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Factors {
    pub(super) along: [f32; BLOCK_ROWS],
    /// The squared norm of the part across.
    pub(super) across_squared: [f32; BLOCK_ROWS],
    /// The signs times this are an unbiased stand-in for the part across.
    pub(super) scale: [f32; BLOCK_ROWS],
}

/// Whether bounds for a vector of this norm can be worked out in f32.
pub(super) fn is_ordinary(norm: f64) -> bool {
    const NORMS: RangeInclusive<f64> = 1e-10..=1e15;
    norm == 0.0 || NORMS.contains(&norm)
}

/// The length of a rotated vector, and the number of bits in a code.
pub(super) fn code_len(width: usize) -> usize {
    width.next_multiple_of(SPAN)
}

pub(super) fn block_bytes(code_len: usize) -> usize {
    code_len / 8 * BLOCK_ROWS + size_of::<Factors>()
}

/// A block's bits are columns of 64 bytes, each with 8 bits of every row. This is a row's place in a
/// column. It is chosen so that widening the bytes to 32 bits puts the rows in order.
pub(super) fn place_in_column(row: usize) -> usize {
    row / 32 * 32 + row % 8 * 4 + row % 32 / 8
}

#[derive(Clone, Copy)]
pub(super) struct Codes<'a> {
    /// The rotated mean with a norm of 1, or zeros.
    pub(super) direction: &'a [f32],
    blocks: &'a [u8],
}

impl<'a> Codes<'a> {
    /// Returns `None` unless the segment has codes that can be used.
    pub(super) fn of(segment: &'a SearchedSegment, width: usize) -> Option<Self> {
        let (header, rest) = segment.codes.as_ref()?.split_at(HEADER_BYTES);
        let (direction, blocks) = rest.split_at(code_len(width) * size_of::<f32>());
        (header[0] == 1).then(|| Self {
            direction: cast_slice(direction),
            blocks,
        })
    }

    /// A block's bits and factors.
    #[inline(always)]
    pub(super) fn block(&self, block: usize) -> (&'a [u8], &'a Factors) {
        let len = block_bytes(self.direction.len());
        let (bits, factors) =
            self.blocks[block * len..][..len].split_at(len - size_of::<Factors>());
        (bits, from_bytes(factors))
    }
}
