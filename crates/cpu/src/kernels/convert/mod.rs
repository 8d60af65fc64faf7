//! Copies between layouts and dtypes.

use bytemuck::Pod;
use tenside_core::error::Result;
use tenside_core::kernel::{Compute, Convert, Operand, Walk};
use tenside_core::tensor::{DType, Kind};

use crate::Cpu;
use crate::dtypes::narrow;
use crate::operands::flat::{Reader, Writer};
use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{TILE, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_number};
use crate::simd::transpose::transpose;

/// A multiple of every block's length.
const CHUNK: usize = 1024;
/// The side of a square that is transposed at once.
const SIDE: usize = 64;

pub(crate) fn scratch(cpu: &Cpu, convert: &Convert) -> usize {
    let count = convert.output.count();
    match crossing_axis(convert) {
        Some(_) => cpu.workers(count) * 2 * SIDE * SIDE * size_of::<u64>(),
        None => cpu.workers(count.div_ceil(tile(convert))) * count.min(CHUNK) * size_of::<u64>(),
    }
}

pub(crate) fn run(cx: &Context<'_>, convert: &Convert) -> Result<()> {
    let (from, to) = (convert.input.dtype, convert.output.dtype);
    if from == to && from != DType::Bool && !convert.saturate {
        return with_bits!(from.block_bytes(), |Bits| copy::<Bits>(
            cx, convert, &MoveBits
        ));
    }
    let limit = narrow::saturation_limit(to).filter(|_| convert.saturate);
    let compute = match Compute::of(from) {
        // An integer that f32 rounds is far past the limit.
        Compute::I64 | Compute::U64 if limit.is_some() => Compute::F32,
        compute => compute,
    };
    with_number!(compute, |T| {
        let range = limit.map(|limit| [T::from_f32(-limit), T::from_f32(limit)]);
        copy::<T>(cx, convert, &MoveNumbers { cx, range })
    })
}

/// How elements leave the input and enter the output, as `T`.
trait Carrier<T>: Sync {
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
    unsafe fn carry(&self, input: &Reader<'_>, output: &Writer<'_>, index: usize, stage: &mut [T]);
}

struct MoveBits;

impl<T: Pod> Carrier<T> for MoveBits {
    fn load(&self, input: &Reader<'_>, index: usize, stage: &mut [T]) {
        input.load_bits(index, stage);
    }

    unsafe fn store(&self, output: &Writer<'_>, index: usize, values: &[T]) {
        // SAFETY: the caller has exclusive access to these elements.
        unsafe { output.store_bits(index, values) }
    }

    unsafe fn carry(&self, input: &Reader<'_>, output: &Writer<'_>, index: usize, stage: &mut [T]) {
        if input.is_in_place() {
            return;
        }
        // SAFETY: the caller has exclusive access to these elements, and the input is in another
        // buffer.
        unsafe {
            match output.direct_bits::<T>(index, stage.len()) {
                Some(direct) => input.load_bits(index, direct),
                None => {
                    input.load_bits(index, stage);
                    output.store_bits(index, stage);
                }
            }
        }
    }
}

struct MoveNumbers<'a, T> {
    cx: &'a Context<'a>,
    /// Clamps the values.
    range: Option<[T; 2]>,
}

impl<T: Number> Carrier<T> for MoveNumbers<'_, T> {
    fn load(&self, input: &Reader<'_>, index: usize, stage: &mut [T]) {
        input.load(index, stage);
        if let Some([low, high]) = self.range {
            vectorized!(self.cx.isa(), |_| {
                for value in stage.iter_mut() {
                    *value = value.greatest(low).least(high);
                }
            });
        }
    }

    unsafe fn store(&self, output: &Writer<'_>, index: usize, values: &[T]) {
        // SAFETY: the caller has exclusive access to these elements.
        unsafe { output.store(index, values) }
    }

    unsafe fn carry(&self, input: &Reader<'_>, output: &Writer<'_>, index: usize, stage: &mut [T]) {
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

/// Searching for a block's scales is slow.
fn tile(convert: &Convert) -> usize {
    let is_slow = convert.output.dtype.kind() == Kind::Block;
    if is_slow { TILE / 4 } else { TILE * 2 }
}

/// The axis along which the input is consecutive, if reading it in the output's order would touch
/// a new cache line for each element.
fn crossing_axis(Convert { input, output, .. }: &Convert) -> Option<usize> {
    let unblocked = input.dtype.block_len() == 1 && output.dtype.block_len() == 1;
    let scattered = Walk::new(&input.layout).step().unsigned_abs() >= 8;
    if !(unblocked && scattered && input.size_from_end(0) >= 8) {
        return None;
    }
    let mut axes = input.layout.axes();
    axes.position(|(size, stride)| size >= 8 && stride == 1)
}

fn copy<T: Pod + Send>(
    cx: &Context<'_>,
    convert: &Convert,
    carrier: &dyn Carrier<T>,
) -> Result<()> {
    if let Some(axis) = crossing_axis(convert) {
        return copy_in_squares(cx, &convert.input, &convert.output, axis, carrier);
    }
    let (input, output) = (cx.reader(&convert.input), cx.writer(&convert.output));
    let (count, tile) = (convert.output.count(), tile(convert));
    let start = || cx.scratch::<T>(count.min(CHUNK));
    cx.tiles_with(count.div_ceil(tile), start, |stage, nth| {
        for chunk in pieces(piece(count, tile, nth), CHUNK) {
            // SAFETY: chunks do not overlap.
            unsafe { carrier.carry(&input, &output, chunk.start, &mut stage[..chunk.len()]) };
        }
        Ok(())
    })
}

/// Reads along `axis` and writes along the last axis.
fn copy_in_squares<T: Pod + Send>(
    cx: &Context<'_>,
    input: &Operand,
    output: &Operand,
    axis: usize,
    carrier: &dyn Carrier<T>,
) -> Result<()> {
    let last = input.rank() - 1;
    let (rows, columns) = (input.shape()[axis], input.shape()[last]);
    let reader = cx.reader(&input.move_to_end(&[last, axis]));
    let writer = cx.writer(&output.move_to_end(&[axis, last]));
    let span = TILE / SIDE;
    let (bands, spans) = (rows.div_ceil(SIDE), columns.div_ceil(span));
    let matrices = input.count() / (rows * columns);
    let start = || cx.scratch::<T>(2 * SIDE * SIDE);
    cx.tiles_with(matrices * bands * spans, start, |stages, tile| {
        let (read, turned) = stages.split_at_mut(SIDE * SIDE);
        let first = tile / (bands * spans) * rows * columns;
        let band = piece(rows, SIDE, tile / spans % bands);
        for square in pieces(piece(columns, span, tile % spans), SIDE) {
            for (column, line) in square.clone().zip(read.chunks_mut(SIDE)) {
                carrier.load(
                    &reader,
                    first + column * rows + band.start,
                    &mut line[..band.len()],
                );
            }
            transpose(
                cx.isa(),
                [square.len(), band.len()],
                read,
                SIDE,
                turned,
                SIDE,
            );
            for (row, line) in band.clone().zip(turned.chunks(SIDE)) {
                let index = first + row * columns + square.start;
                // SAFETY: squares do not overlap.
                unsafe { carrier.store(&writer, index, &line[..square.len()]) };
            }
        }
        Ok(())
    })
}
