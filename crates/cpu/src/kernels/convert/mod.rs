//! Copies between layouts and dtypes.

mod rectangles;

use std::cmp::Reverse;

use bytemuck::Pod;
use tenside_core::error::Result;
use tenside_core::kernel::{Compute, Convert, Operand, Walk};
use tenside_core::tensor::{DType, Dims, Kind};

use self::rectangles::Rectangles;
use crate::Cpu;
use crate::dtypes::narrow;
use crate::operands::flat::{Reader, Writer};
use crate::operands::strided::{outgrows_cache, with_bits};
use crate::runtime::context::Context;
use crate::runtime::tiling::{STREAMED_CHUNK_LEN, TILE_LEN, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_number};
use crate::simd::stream::Fence;
use crate::simd::transpose::transpose;

/// How many elements are copied at a time; a multiple of every block's length.
const STAGE_LEN: usize = 1024;
/// The side of a square that is transposed at once.
const SQUARE_SIDE: usize = 64;

pub(crate) fn scratch(cpu: &Cpu, convert: &Convert) -> usize {
    let arranged = in_output_order(convert);
    let convert = arranged.as_ref().unwrap_or(convert);
    let count = convert.output.count();
    if let Some(rectangles) = Rectangles::new(convert) {
        return rectangles.scratch(cpu);
    }
    match transpose_axis(convert) {
        Some(_) => cpu.workers(count) * 2 * SQUARE_SIDE * SQUARE_SIDE * size_of::<u64>(),
        None => {
            cpu.workers(count.div_ceil(tile_len(convert))) * count.min(STAGE_LEN) * size_of::<u64>()
        }
    }
}

pub(crate) fn run(cx: &Context<'_>, convert: &Convert) -> Result<()> {
    let arranged = in_output_order(convert);
    let convert = arranged.as_ref().unwrap_or(convert);
    let from = convert.input.dtype;
    let to = convert.output.dtype;
    if let Some(rectangles) = Rectangles::new(convert) {
        return rectangles.copy(cx);
    }
    if copies_bits(convert) {
        return with_bits!(from.block_bytes(), |Bits| copy::<Bits>(
            cx, convert, &BitCopier
        ));
    }
    let limit = narrow::saturation_limit(to).filter(|_| convert.saturate);
    let compute = match Compute::of(from) {
        // Any integer that f32 would round is far past the limit, so f32 loses nothing.
        Compute::I64 | Compute::U64 if limit.is_some() => Compute::F32,
        compute => compute,
    };
    with_number!(compute, |T| {
        let range = limit.map(|limit| [T::from_f32(-limit), T::from_f32(limit)]);
        copy::<T>(cx, convert, &NumberCopier { cx, range })
    })
}

fn copies_bits(convert: &Convert) -> bool {
    let dtype = convert.input.dtype;
    dtype == convert.output.dtype && dtype != DType::Bool && !convert.saturate
}

/// The same conversion with its axes in the order of the output's memory, if they are not yet.
fn in_output_order(convert: &Convert) -> Option<Convert> {
    let Convert { input, output, .. } = convert;
    if output.layout.is_contiguous() || input.dtype.block_len() > 1 || output.dtype.block_len() > 1
    {
        return None;
    }
    let mut order: Dims = (0..output.rank())
        .filter(|&axis| output.shape()[axis] > 1)
        .collect();
    order.sort_by_key(|&axis| Reverse(output.layout.strides()[axis].unsigned_abs()));
    Some(Convert {
        input: input.move_to_end(&order),
        output: output.move_to_end(&order),
        saturate: convert.saturate,
    })
}

/// Reads elements of the input as `T`, and writes them to the output.
trait Copier<T>: Sync {
    fn load(&self, input: &Reader<'_>, index: usize, stage: &mut [T]);

    /// # Safety
    ///
    /// The caller has exclusive access to these elements of the output.
    unsafe fn store(&self, output: &Writer<'_>, index: usize, values: &[T]);

    /// Loads and stores as many elements as `stage` holds, and skips the stage where it can.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to these elements of the output. An input in the output's
    /// buffer has the output's layout.
    unsafe fn copy(&self, input: &Reader<'_>, output: &Writer<'_>, index: usize, stage: &mut [T]);
}

struct BitCopier;

impl<T: Pod> Copier<T> for BitCopier {
    fn load(&self, input: &Reader<'_>, index: usize, stage: &mut [T]) {
        input.load_bits(index, stage);
    }

    unsafe fn store(&self, output: &Writer<'_>, index: usize, values: &[T]) {
        // SAFETY: the caller has exclusive access to these elements.
        unsafe { output.store_bits(index, values) }
    }

    unsafe fn copy(&self, input: &Reader<'_>, output: &Writer<'_>, index: usize, stage: &mut [T]) {
        if input.is_in_place() {
            return;
        }
        // SAFETY: the caller has exclusive access to these elements, and the input is in another
        // buffer.
        unsafe {
            match output.direct_bits::<T>(index, stage.len()) {
                Some(direct) => input.load_bits(index, direct),
                None => output.store_bits(index, input.read_bits(index, stage)),
            }
        }
    }
}

struct NumberCopier<'a, T> {
    cx: &'a Context<'a>,
    /// The range to which values are clamped, if the conversion saturates.
    range: Option<[T; 2]>,
}

impl<T: Number> Copier<T> for NumberCopier<'_, T> {
    fn load(&self, input: &Reader<'_>, index: usize, stage: &mut [T]) {
        input.load(index, stage);
        if let Some([low, high]) = self.range {
            vectorized!(self.cx.isa(), |_| {
                for value in stage.iter_mut() {
                    *value = value.max_or_nan(low).min_or_nan(high);
                }
            });
        }
    }

    unsafe fn store(&self, output: &Writer<'_>, index: usize, values: &[T]) {
        // SAFETY: the caller has exclusive access to these elements.
        unsafe { output.store(index, values) }
    }

    unsafe fn copy(&self, input: &Reader<'_>, output: &Writer<'_>, index: usize, stage: &mut [T]) {
        // SAFETY: the caller has exclusive access to these elements. An input in the same buffer is
        // copied to the stage before they are written.
        unsafe {
            if self.range.is_some() || input.is_in_place() {
                self.load(input, index, stage);
                output.store(index, stage);
            } else if let Some(direct) = output.direct::<T>(index, stage.len()) {
                input.load(index, direct);
            } else {
                output.store(index, input.read(index, stage));
            }
        }
    }
}

/// How many elements make a tile. Quantising is slow, so its tiles are smaller.
fn tile_len(convert: &Convert) -> usize {
    let is_slow = convert.output.dtype.kind() == Kind::Block;
    if is_slow { TILE_LEN / 4 } else { TILE_LEN * 2 }
}

/// The axis along which the input is consecutive, if reading it in the output's order would touch
/// a new cache line for each element.
fn transpose_axis(Convert { input, output, .. }: &Convert) -> Option<usize> {
    let unblocked = input.dtype.block_len() == 1 && output.dtype.block_len() == 1;
    let scattered = Walk::new(&input.layout).step().unsigned_abs() >= 8;
    if !(unblocked && scattered && input.size_from_end(0) >= 8) {
        return None;
    }
    let mut axes = input.layout.axes();
    axes.position(|(size, stride)| size >= 8 && stride == 1)
}

fn copy<T: Pod + Send>(cx: &Context<'_>, convert: &Convert, copier: &dyn Copier<T>) -> Result<()> {
    if let Some(axis) = transpose_axis(convert) {
        return copy_transposed(cx, &convert.input, &convert.output, axis, copier);
    }
    let input = cx.reader(&convert.input);
    let streams = outgrows_cache(&convert.output) && !input.is_in_place();
    // SAFETY: each thread's state has a fence, and each chunk is written once.
    let output = unsafe { cx.writer(&convert.output).streaming(streams) };
    let count = convert.output.count();
    let tile = tile_len(convert);
    let chunk_len = if streams {
        STREAMED_CHUNK_LEN
    } else {
        STAGE_LEN
    };
    let start = || Ok((cx.scratch::<T>(count.min(STAGE_LEN))?, Fence));
    cx.tiles_with(count.div_ceil(tile), start, |(stage, _), nth| {
        for chunk in pieces(piece(count, tile, nth), chunk_len) {
            if streams {
                input.read_ahead(chunk.start, chunk.len());
            }
            // SAFETY: chunks do not overlap.
            unsafe { copier.copy(&input, &output, chunk.start, &mut stage[..chunk.len()]) };
        }
        Ok(())
    })
}

/// Copies a square at a time, reading along `axis` and writing along the last axis.
fn copy_transposed<T: Pod + Send>(
    cx: &Context<'_>,
    input: &Operand,
    output: &Operand,
    axis: usize,
    copier: &dyn Copier<T>,
) -> Result<()> {
    let last = input.rank() - 1;
    let rows = input.shape()[axis];
    let columns = input.shape()[last];
    let reader = cx.reader(&input.move_to_end(&[last, axis]));
    let writer = cx.writer(&output.move_to_end(&[axis, last]));
    let span = TILE_LEN / SQUARE_SIDE;
    let bands = rows.div_ceil(SQUARE_SIDE);
    let spans = columns.div_ceil(span);
    let matrices = input.count() / (rows * columns);
    let start = || cx.scratch::<T>(2 * SQUARE_SIDE * SQUARE_SIDE);
    cx.tiles_with(matrices * bands * spans, start, |stages, tile| {
        let (read, transposed) = stages.split_at_mut(SQUARE_SIDE * SQUARE_SIDE);
        let first = tile / (bands * spans) * rows * columns;
        let band = piece(rows, SQUARE_SIDE, tile / spans % bands);
        for square in pieces(piece(columns, span, tile % spans), SQUARE_SIDE) {
            for (column, line) in square.clone().zip(read.chunks_mut(SQUARE_SIDE)) {
                copier.load(
                    &reader,
                    first + column * rows + band.start,
                    &mut line[..band.len()],
                );
            }
            transpose(
                cx.isa(),
                [square.len(), band.len()],
                read,
                SQUARE_SIDE,
                transposed,
                SQUARE_SIDE,
            );
            for (row, line) in band.clone().zip(transposed.chunks(SQUARE_SIDE)) {
                let index = first + row * columns + square.start;
                // SAFETY: squares do not overlap.
                unsafe { copier.store(&writer, index, &line[..square.len()]) };
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests;
