//! Gives a convolution's input as rows of 8-bit codes. A row is a *patch*: all that the window of
//! one output pixel covers.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use tenside_core::kernel::{IntegerConv, Window};
use tenside_core::tensor::DType;

use super::codes::sign_bit;
use super::micro::{CACHE_LINE, MicroKernel, QUAD_LEN, widen};
use super::outliers::QuadRows;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::lanes::map_into;

/// Spans are copied in whole chunks, so a copy may write past its end.
const CHUNK_LEN: usize = 32;

/// How rows are kept for a micro-kernel.
#[derive(Clone, Copy)]
pub(super) struct RowFormat {
    /// Whether the input itself has such rows.
    is_direct: bool,
    pub(super) is_widened: bool,
    is_signed: bool,
    pub(super) stride: usize,
}

impl RowFormat {
    pub(super) fn new(conv: &IntegerConv, micro: &MicroKernel) -> Self {
        let quad_bytes = micro.quad_bytes;
        let is_signed = micro.takes_signed_codes;
        let depth = conv.depth();
        let is_widened = quad_bytes > QUAD_LEN;
        let is_direct = conv.windows.iter().all(is_pointwise)
            && conv.input.dtype == if is_signed { DType::I8 } else { DType::U8 }
            && depth.is_multiple_of(QUAD_LEN)
            && !is_widened;
        let stride = match is_direct {
            true => depth,
            false => {
                let bytes = depth.div_ceil(QUAD_LEN) * quad_bytes;
                (bytes + CHUNK_LEN).next_multiple_of(CACHE_LINE)
            }
        };
        Self {
            is_direct,
            is_widened,
            is_signed,
            stride,
        }
    }

    /// What turns a row's code into a u8, by exclusive or. Only NEON has signed rows, so elsewhere
    /// this is a constant.
    #[inline(always)]
    fn sign_bit(&self) -> u8 {
        let is_signed = cfg!(target_arch = "aarch64") && self.is_signed;
        sign_bit(if is_signed { DType::I8 } else { DType::U8 })
    }

    /// Where copied rows start. Those that will be widened start one row later, and move back.
    fn first_byte(&self) -> usize {
        usize::from(self.is_widened) * self.stride
    }

    /// The space that [`Patches::prepare`] needs.
    pub(super) fn scratch_bytes(&self, rows: usize) -> usize {
        match self.is_direct {
            true => 0,
            false => self.first_byte() + rows * self.stride,
        }
    }
}

pub(super) struct Patches<'a> {
    pub(super) isa: Isa,
    pub(super) conv: &'a IntegerConv,
    pub(super) format: RowFormat,
    pub(super) input: &'a [u8],
    /// The input's height, width and channels.
    pub(super) image_shape: [usize; 3],
    /// As it is stored.
    pub(super) zero_point: u8,
}

impl Patches<'_> {
    /// The zero point of the rows' codes.
    pub(super) fn zero_point_of_rows(&self) -> i32 {
        self.unsigned_zero_point() - i32::from(self.format.sign_bit())
    }

    fn unsigned_zero_point(&self) -> i32 {
        (self.zero_point ^ sign_bit(self.conv.input.dtype)).into()
    }

    /// The rows that [`Self::prepare`] was last called for.
    pub(super) fn rows<'s>(&'s self, rows: &Range<usize>, scratch: &'s [u8]) -> &'s [u8] {
        match self.format.is_direct {
            true => &self.input[rows.start * self.format.stride..],
            false => &scratch[self.format.first_byte()..],
        }
    }

    /// The same rows, which must have been copied.
    pub(super) fn quad_rows<'s>(&self, count: usize, scratch: &'s mut [u8]) -> QuadRows<'s> {
        QuadRows {
            data: cast_slice_mut(&mut scratch[self.format.first_byte()..]),
            count,
            stride: self.format.stride / QUAD_LEN,
            quads: self.conv.depth().div_ceil(QUAD_LEN),
        }
    }

    /// Makes some rows ready, as bytes. `totals` is empty, or gets each row's sum of codes less zero points.
    pub(super) fn prepare(&self, rows: Range<usize>, scratch: &mut [u8], totals: &mut [i32]) {
        let stride = self.format.stride;
        let depth = self.conv.depth();
        let sign_bit = sign_bit(self.conv.input.dtype) ^ self.format.sign_bit();
        let first = self.format.first_byte();
        if !self.format.is_direct {
            self.copy_patches(rows.clone(), &mut scratch[first..]);
        }
        if sign_bit != 0 {
            vectorized!(self.isa, |_| {
                for code in &mut scratch[first..][..rows.len() * stride] {
                    *code ^= sign_bit;
                }
            });
        }
        let of_zeros = (depth as i32).wrapping_mul(self.unsigned_zero_point());
        let patches = self.rows(&rows, scratch).chunks(stride);
        for (total, patch) in totals.iter_mut().zip(patches).take(rows.len()) {
            *total = vectorized!(self.isa, |_| {
                let mut sum = of_zeros.wrapping_neg();
                for &code in &patch[..depth] {
                    sum = sum.wrapping_add((code ^ self.format.sign_bit()).into());
                }
                sum
            });
        }
    }

    /// Widens the prepared rows, which then lie at the start of `scratch`.
    pub(super) fn widen(&self, count: usize, scratch: &mut [u8]) {
        let words: &mut [u32] = cast_slice_mut(scratch);
        let stride = self.format.stride / QUAD_LEN;
        for nth in 0..count {
            let (wide, narrow) = words[nth * stride..].split_at_mut(stride);
            map_into(self.isa, &narrow[..stride / 2], cast_slice_mut(wide), widen);
        }
    }

    /// Goes through the pixels by lines of the output, since those of one line differ only in `x`.
    fn copy_patches(&self, rows: Range<usize>, patches: &mut [u8]) {
        let [height, width] = [2, 1].map(|from_end| self.conv.output.size_from_end(from_end));
        let [_, input_width, channels] = self.image_shape;
        let [down, along] = self.conv.windows;
        let is_pointwise = self.conv.windows.iter().all(is_pointwise);
        let stride = self.format.stride;
        vectorized!(self.isa, |_| {
            if is_pointwise {
                let from = &self.input[rows.start * channels..];
                return copy_spans((from, channels), (patches, stride), rows.len(), channels);
            }
            let mut row = rows.start;
            while row < rows.end {
                let image = row / width / height;
                let xs = row % width..width.min(row % width + rows.end - row);
                for tap in 0..down.size {
                    let y = index(&down, row / width % height, tap);
                    let line_len = input_width * channels;
                    let line = (y < self.image_shape[0])
                        .then(|| &self.input[(image * self.image_shape[0] + y) * line_len..]);
                    let first = (row - rows.start) * stride + tap * along.size * channels;
                    self.copy_line(line, xs.clone(), &mut patches[first..]);
                }
                row += xs.len();
            }
        });
    }

    /// Copies what the windows at `xs` cover of one line of the input, or else of padding.
    #[inline(always)]
    fn copy_line(&self, line: Option<&[u8]>, xs: Range<usize>, patches: &mut [u8]) {
        let [_, width, channels] = self.image_shape;
        let along = &self.conv.windows[1];
        let stride = self.format.stride;
        let mut x = xs.start;
        while x < xs.end {
            let to = &mut patches[(x - xs.start) * stride..];
            let left = index(along, x, 0);
            match line {
                None => to[..along.size * channels].fill(self.zero_point),
                Some(line) if along.dilation == 1 && left < width && along.size <= width - left => {
                    let count = (xs.end - x).min((width - left - along.size) / along.stride + 1);
                    let from = (&line[left * channels..], along.stride * channels);
                    copy_spans(from, (to, stride), count, along.size * channels);
                    x += count - 1;
                }
                Some(line) => {
                    for tap in 0..along.size {
                        let to = &mut to[tap * channels..];
                        match index(along, x, tap) {
                            at if at < width => {
                                copy_spans((&line[at * channels..], 0), (to, 0), 1, channels)
                            }
                            _ => to[..channels].fill(self.zero_point),
                        }
                    }
                }
            }
            x += 1;
        }
    }
}

fn is_pointwise(window: &Window) -> bool {
    window.size == 1 && window.stride == 1 && window.before + window.after == 0
}

/// A tap's index in the input. One in the padding before the axis wraps, and so is past its end too.
#[inline(always)]
fn index(window: &Window, output: usize, tap: usize) -> usize {
    (output * window.stride + tap * window.dilation).wrapping_sub(window.before)
}

/// Copies `count` spans of `len` between slices, each with the step between its spans. It may overwrite
/// less than `CHUNK_LEN` bytes after each span.
#[inline(always)]
fn copy_spans(
    (from, from_step): (&[u8], usize),
    (to, to_step): (&mut [u8], usize),
    count: usize,
    len: usize,
) {
    let whole = len.next_multiple_of(CHUNK_LEN);
    let end = |step: usize| {
        count
            .saturating_sub(1)
            .saturating_mul(step)
            .saturating_add(whole)
    };
    if end(from_step) > from.len() || end(to_step) > to.len() {
        for nth in 0..count {
            to[nth * to_step..][..len].copy_from_slice(&from[nth * from_step..][..len]);
        }
        return;
    }
    let from = from.as_ptr();
    let to = to.as_mut_ptr();
    for nth in 0..count {
        // SAFETY: the whole chunks of the last span end inside both slices, which do not overlap.
        unsafe {
            let from = from.add(nth * from_step);
            let to = to.add(nth * to_step);
            let mut at = 0;
            while at + 2 * CHUNK_LEN <= whole {
                to.add(at)
                    .copy_from_nonoverlapping(from.add(at), 2 * CHUNK_LEN);
                at += 2 * CHUNK_LEN;
            }
            if at < whole {
                to.add(at).copy_from_nonoverlapping(from.add(at), CHUNK_LEN);
            }
        }
    }
}
