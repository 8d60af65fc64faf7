//! Makes a segment's codes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{cast_slice_mut, from_bytes_mut};
use tenside_core::error::Result;
use tenside_core::kernel::EncodeBits;

use super::layout::{
    BLOCK_ROWS, Factors, HEADER_BYTES, MAX_WIDTH, block_bytes, code_len, is_ordinary,
    place_in_column,
};
use super::rotation::{rotate, split};
use crate::Cpu;
use crate::kernels::nearest::queries::norm;
use crate::runtime::context::Context;
use crate::runtime::tiling::piece;
use crate::simd::isa::vectorized;
use crate::simd::lanes::fold;

/// The mean is that of at most this many evenly spaced rows. Any direction gives sound bounds, and a
/// more exact one would hardly tighten them.
const MAX_MEAN_ROWS: usize = 2048;

pub(crate) fn scratch(cpu: &Cpu, kernel: &EncodeBits) -> usize {
    let blocks = kernel.vectors.size_from_end(1).div_ceil(BLOCK_ROWS);
    let len = code_len(kernel.vectors.size_from_end(0));
    cpu.workers(blocks.max(1)) * 2 * len * size_of::<f32>()
}

pub(crate) fn run(cx: &Context<'_>, kernel: &EncodeBits) -> Result<()> {
    let rows = kernel.vectors.size_from_end(1);
    let width = kernel.vectors.size_from_end(0);
    let len = code_len(width);
    let output = &kernel.codes;
    // SAFETY: this is the only borrow of the output.
    let codes: &mut [u8] = unsafe {
        cx.sink(output)
            .slice(output.layout.offset(), output.count())
    };
    let (header, rest) = codes.split_at_mut(HEADER_BYTES);
    let (direction, blocks) = rest.split_at_mut(len * size_of::<f32>());
    assert_eq!(blocks.len(), rows.div_ceil(BLOCK_ROWS) * block_bytes(len));
    header.fill(0);
    direction.fill(0);
    if rows == 0 {
        return Ok(());
    }
    let direction: &mut [f32] = cast_slice_mut(direction);
    find_direction(cx, kernel, direction)?;

    let isa = cx.isa();
    let source = cx.source(&kernel.vectors);
    let is_usable = AtomicBool::new(width <= MAX_WIDTH);
    let start = || cx.scratch::<f32>(2 * len);
    cx.chunks_with(blocks, block_bytes(len), start, |spare, nth, block| {
        block.fill(0);
        let (bits, factors) = block.split_at_mut(block.len() - size_of::<Factors>());
        let factors: &mut Factors = from_bytes_mut(factors);
        let (rotated, across) = spare.split_at_mut(len);
        for (lane, row) in piece(rows, BLOCK_ROWS, nth).enumerate() {
            let first = kernel.vectors.layout.offset() + row * width;
            source.load(first, 1, &mut rotated[..width]);
            source.prefetch(first + width, width);
            rotated[width..].fill(0.0);
            if !is_ordinary(vectorized!(isa, |_| norm(rotated))) {
                is_usable.store(false, Relaxed);
                continue;
            }
            rotate(isa, rotated);
            vectorized!(isa, |_| {
                factors.along[lane] = split(rotated, direction, across);
                let squares = fold(across, 0.0, |x| x * x, |a, b| a + b);
                let magnitudes = fold(across, 0.0, f32::abs, |a, b| a + b);
                factors.across_squared[lane] = squares;
                factors.scale[lane] = squares / magnitudes.max(f32::MIN_POSITIVE);
                let place = place_in_column(lane);
                let columns = bits.as_chunks_mut::<BLOCK_ROWS>().0;
                for (column, values) in columns.iter_mut().zip(across.as_chunks::<8>().0) {
                    let mut byte = 0;
                    for (bit, &value) in values.iter().enumerate() {
                        byte |= u8::from(value > 0.0) << bit;
                    }
                    column[place] = byte;
                }
            });
        }
        Ok(())
    })?;
    header[0] = is_usable.into_inner().into();
    Ok(())
}

/// `direction` starts as zeros, and stays so if the mean has no direction to speak of.
fn find_direction(cx: &Context<'_>, kernel: &EncodeBits, direction: &mut [f32]) -> Result<()> {
    let rows = kernel.vectors.size_from_end(1);
    let width = kernel.vectors.size_from_end(0);
    let source = cx.source(&kernel.vectors);
    let mut spare = cx.scratch::<f32>(width)?;
    for (nth, row) in (0..rows).step_by(rows.div_ceil(MAX_MEAN_ROWS)).enumerate() {
        cx.check_cancel_sometimes(nth)?;
        let values = source.read(kernel.vectors.layout.offset() + row * width, 1, &mut spare);
        for (sum, value) in direction.iter_mut().zip(values) {
            *sum += value;
        }
    }
    rotate(cx.isa(), direction);
    let scale = norm(direction).recip();
    for value in direction {
        *value = match scale.is_normal() {
            true => (f64::from(*value) * scale) as f32,
            false => 0.0,
        };
    }
    Ok(())
}
