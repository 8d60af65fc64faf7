//! Copies bits a rectangle at a time, where a copy is made of short runs or transposes its input.
//!
//! A rectangle's rows are consecutive in the output. In the input, either its rows or its columns
//! are.

use bytemuck::Pod;
use smallvec::SmallVec;
use tenside_core::error::Result;
use tenside_core::kernel::Convert;

use super::copies_bits;
use crate::Cpu;
use crate::operands::strided::{Sink, outgrows_cache, with_bits};
use crate::runtime::context::Context;
use crate::runtime::tiling::{TILE_LEN, piece};
use crate::simd::isa::{Isa, vectorized};
use crate::simd::stream::Fence;
use crate::simd::transpose::transpose;

const MAX_AREA: usize = 4096;
/// The side of a square of that area.
const SIDE: usize = 64;
/// A longer run is copied as fast without rectangles.
const MAX_RUN_LEN: usize = 1024;

/// An axis, with its strides in the input and in the output.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

pub(super) struct Rectangles<'k> {
    convert: &'k Convert,
    /// The axes that are neither rows nor columns, innermost first.
    outer: SmallVec<[Axis; 4]>,
    rows: Axis,
    columns: Axis,
    /// The rows and columns of a whole rectangle.
    size: [usize; 2],
}

impl<'k> Rectangles<'k> {
    /// The axes of `convert` are in the order of its output's memory.
    pub(super) fn new(convert: &'k Convert) -> Option<Self> {
        let Convert { input, output, .. } = convert;
        // A copy that keeps each position may run in place.
        if !copies_bits(convert) || input.layout.same_positions(&output.layout) {
            return None;
        }
        assert!(input.shape() == output.shape(), "a write leaves its output");
        let mut outer = SmallVec::<[Axis; 4]>::new();
        let strides = input.layout.axes().rev().zip(output.layout.axes().rev());
        for ((len, from), (_, to)) in strides.filter(|((len, _), _)| *len > 1) {
            let from = usize::try_from(from).ok()?;
            let to = usize::try_from(to).ok()?;
            match outer.last_mut() {
                Some(last) if last.from * last.len == from && last.to * last.len == to => {
                    last.len *= len;
                }
                _ => outer.push(Axis { len, from, to }),
            }
        }
        if outer.len() < 2 || outer[0].to != 1 {
            return None;
        }
        let columns = outer.remove(0);
        let (rows, width) = match columns.from {
            0 => return None,
            1 if columns.len > MAX_RUN_LEN => return None,
            1 => (outer.remove(0), columns.len),
            _ => {
                let rows = outer.remove(outer.iter().position(|axis| axis.from == 1)?);
                let widest = (MAX_AREA / rows.len / SIDE).max(1) * SIDE;
                (rows, columns.len.min(widest))
            }
        };
        let tallest = match MAX_AREA / width {
            height @ SIDE.. => height / SIDE * SIDE,
            height => height,
        };
        Some(Self {
            convert,
            outer,
            rows,
            columns,
            size: [rows.len.min(tallest), width],
        })
    }

    /// How many rectangles there are down and across one matrix.
    fn grid(&self) -> [usize; 2] {
        let [height, width] = self.size;
        [
            self.rows.len.div_ceil(height),
            self.columns.len.div_ceil(width),
        ]
    }

    fn count(&self) -> usize {
        let [down, across] = self.grid();
        down * across * self.outer.iter().map(|axis| axis.len).product::<usize>()
    }

    fn area(&self) -> usize {
        self.size[0] * self.size[1]
    }

    fn per_tile(&self) -> usize {
        TILE_LEN / self.area()
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        let workers = cpu.workers(self.count().div_ceil(self.per_tile()));
        workers * self.area() * self.convert.input.dtype.block_bytes()
    }

    pub(super) fn copy(&self, cx: &Context<'_>) -> Result<()> {
        with_bits!(self.convert.input.dtype.block_bytes(), |Bits| self
            .copy_as::<Bits>(cx))
    }

    fn copy_as<T: Pod + Send + Sync>(&self, cx: &Context<'_>) -> Result<()> {
        let Convert { input, output, .. } = self.convert;
        let elements = cx.source(input).all::<T>();
        let sink = cx.sink(output);
        let Self { rows, columns, .. } = *self;
        let [down, across] = self.grid();
        let count = self.count();
        let per_tile = self.per_tile();
        // Each row must be whole cache lines.
        let streams = outgrows_cache(output) && (rows.to * size_of::<T>()).is_multiple_of(64);
        let start = || Ok((cx.scratch::<T>(self.area())?, Fence));
        cx.tiles_with(count.div_ceil(per_tile), start, |(stage, _), tile| {
            for nth in piece(count, per_tile, tile) {
                let mut rest = nth;
                let band = piece(columns.len, self.size[1], take_index(&mut rest, across));
                let lines = piece(rows.len, self.size[0], take_index(&mut rest, down));
                let mut from =
                    input.layout.offset() + lines.start * rows.from + band.start * columns.from;
                let mut to = output.layout.offset() + lines.start * rows.to + band.start;
                for axis in &self.outer {
                    let index = take_index(&mut rest, axis.len);
                    from += index * axis.from;
                    to += index * axis.to;
                }
                let from = &elements[from..];
                let size @ [height, width] = [lines.len(), band.len()];
                // SAFETY: rectangles do not overlap, and each branch writes only this one. The
                // thread's state has a fence.
                unsafe {
                    if columns.from == 1 {
                        copy_rows(from, rows.from, size, &sink, to, rows.to);
                    } else if rows.to == width {
                        let direct = sink.slice(to, height * width);
                        transpose_into(cx.isa(), from, columns.from, size, direct);
                    } else if streams {
                        transpose_into(cx.isa(), from, columns.from, size, stage);
                        for (row, values) in stage.chunks(width).take(height).enumerate() {
                            sink.stream_bits(to + row * rows.to, values);
                        }
                    } else {
                        transpose_into(cx.isa(), from, columns.from, size, stage);
                        copy_rows(stage, width, size, &sink, to, rows.to);
                    }
                }
            }
            Ok(())
        })
    }
}

/// Removes the lowest digit, in base `len`, from `rest`.
#[inline(always)]
fn take_index(rest: &mut usize, len: usize) -> usize {
    if len == 1 {
        return 0;
    }
    if *rest < len {
        return std::mem::take(rest);
    }
    let index = *rest % len;
    *rest /= len;
    index
}

/// Copies rows that start `from_stride` apart in `from`, to rows `stride` apart from `start` on.
///
/// # Safety
///
/// The caller has exclusive access to those rows of the output.
unsafe fn copy_rows<T: Pod>(
    from: &[T],
    from_stride: usize,
    [height, width]: [usize; 2],
    sink: &Sink<'_>,
    start: usize,
    stride: usize,
) {
    // SAFETY: as the caller promises.
    let mut rectangle = unsafe { sink.rectangle::<T>(start, [height, width], stride) };
    let rows = (0..height).map(|row| {
        // SAFETY: the row is one of the rectangle's, and is borrowed only once.
        let to = unsafe { std::slice::from_raw_parts_mut(rectangle.row_start(row), width) };
        let from = &from[row * from_stride..][..width];
        (bytemuck::cast_slice(from), bytemuck::cast_slice_mut(to))
    });
    match width * size_of::<T>() {
        2..4 => rows.for_each(copy_ends::<2>),
        4..8 => rows.for_each(copy_ends::<4>),
        8..16 => rows.for_each(copy_ends::<8>),
        16..32 => rows.for_each(copy_ends::<16>),
        32..64 => rows.for_each(copy_ends::<32>),
        _ => rows.for_each(|(from, to)| to.copy_from_slice(from)),
    }
}

/// Copies from `LEN` to twice as many bytes as two pieces that may overlap, and so needs no call.
#[inline(always)]
fn copy_ends<const LEN: usize>((from, to): (&[u8], &mut [u8])) {
    let tail = from.len() - LEN;
    to[..LEN].copy_from_slice(&from[..LEN]);
    to[tail..][..LEN].copy_from_slice(&from[tail..]);
}

/// Fills the start of `to` with a matrix whose columns start `stride` apart in `from`.
fn transpose_into<T: Pod>(isa: Isa, from: &[T], stride: usize, size: [usize; 2], to: &mut [T]) {
    let [height, width] = size;
    let to = &mut to[..height * width];
    if const { matches!(size_of::<T>(), 1 | 4) } {
        match size {
            [_, 2] => return interleave::<T, 2>(isa, from, stride, to),
            [_, 3] => return interleave::<T, 3>(isa, from, stride, to),
            [_, 4] => return interleave::<T, 4>(isa, from, stride, to),
            [2, _] if stride == 2 => return deinterleave::<T, 2>(isa, from, to),
            [3, _] if stride == 3 => return deinterleave::<T, 3>(isa, from, to),
            [4, _] if stride == 4 => return deinterleave::<T, 4>(isa, from, to),
            _ => {}
        }
    }
    transpose(isa, [width, height], from, stride, to, width);
}

/// Makes pixels of `N` channels from planes that start `stride` apart.
fn interleave<T: Pod, const N: usize>(isa: Isa, from: &[T], stride: usize, to: &mut [T]) {
    vectorized!(isa, |_| {
        let pixels = to.as_chunks_mut::<N>().0;
        let planes: [_; N] = std::array::from_fn(|nth| &from[nth * stride..][..pixels.len()]);
        for (x, pixel) in pixels.iter_mut().enumerate() {
            for (value, plane) in pixel.iter_mut().zip(planes) {
                // SAFETY: each plane has an element for each pixel.
                *value = unsafe { *plane.get_unchecked(x) };
            }
        }
    });
}

/// Fills `to` with the `N` planes of consecutive pixels.
fn deinterleave<T: Pod, const N: usize>(isa: Isa, from: &[T], to: &mut [T]) {
    vectorized!(isa, |_| {
        let pixels = from[..to.len()].as_chunks::<N>().0;
        for (channel, plane) in to.chunks_exact_mut(pixels.len()).enumerate().take(N) {
            for (value, pixel) in plane.iter_mut().zip(pixels) {
                *value = pixel[channel];
            }
        }
    });
}
