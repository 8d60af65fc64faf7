//! Updates elements by index. One thread updates each line, so its updates stay in order.

use bytemuck::Pod;
use tenside_core::error::Result;
use tenside_core::kernel::{Scatter, ScatterMode, Walk};
use tenside_core::tensor::{DType, Kind};

use super::gather::Indices;
use crate::Cpu;
use crate::operands::flat::Reader;
use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{
    CHUNK_LEN, goes_across_lines, line_axes_first, lines_per_tile, piece, pieces,
};
use crate::simd::number::Number;

pub(crate) fn scratch(_: &Cpu, _: &Scatter) -> usize {
    0
}

pub(crate) fn run(cx: &Context<'_>, scatter: &Scatter) -> Result<()> {
    let mode = scatter.mode;
    let sets = mode == ScatterMode::Set;
    match scatter.target.dtype {
        DType::F32 if !sets => run_on::<f32>(cx, scatter, Reader::load, |a, b| merge(mode, a, b)),
        DType::F64 if !sets => run_on::<f64>(cx, scatter, Reader::load, |a, b| merge(mode, a, b)),
        dtype => with_bits!(dtype.block_bytes(), |Bits| {
            // With their sign bits flipped, signed integers compare as unsigned ones do.
            let flip = Bits::from(dtype.kind() == Kind::Signed) << (Bits::BITS - 1);
            run_on::<Bits>(cx, scatter, Reader::load_bits, |old, new| match mode {
                ScatterMode::Set => new,
                ScatterMode::Add => old.wrapping_add(new),
                ScatterMode::Multiply => old.wrapping_mul(new),
                ScatterMode::Max => (old ^ flip).max(new ^ flip) ^ flip,
                ScatterMode::Min => (old ^ flip).min(new ^ flip) ^ flip,
            })
        }),
    }
}

#[inline(always)]
fn merge<T: Number>(mode: ScatterMode, old: T, new: T) -> T {
    match mode {
        ScatterMode::Set => new,
        ScatterMode::Add => old.plus(new),
        ScatterMode::Multiply => old.times(new),
        ScatterMode::Max => old.max_or_nan(new),
        ScatterMode::Min => old.min_or_nan(new),
    }
}

fn run_on<'a, T: Pod>(
    cx: &Context<'a>,
    scatter: &Scatter,
    load: fn(&Reader<'a>, usize, &mut [T]),
    merge: impl Fn(T, T) -> T + Sync,
) -> Result<()> {
    let Scatter {
        updates,
        indices,
        target,
        ..
    } = scatter;
    let last = target.rank() - 1;
    let len = updates.size_from_end(0);
    let lines = target.count() / target.shape()[last];
    let starts = Walk::over(&target.layout, 0..last);
    let stride = target.layout.strides()[last];
    let across = goes_across_lines(target, 1);
    let ordered = |operand| {
        if across {
            line_axes_first(operand, 1)
        } else {
            operand.clone()
        }
    };
    let indices = Indices::new(cx, &ordered(indices), target.shape()[last]);
    let updates = cx.reader(&ordered(updates));
    let target = cx.sink(target);
    let group = if across {
        CHUNK_LEN
    } else {
        lines_per_tile(len)
    };
    cx.tiles(lines.div_ceil(group), |tile| {
        let group = piece(lines, group, tile);
        let mut line_indices = [0; CHUNK_LEN];
        let mut values = [T::zeroed(); CHUNK_LEN];
        let apply = |start: usize, index: i64, value: T| {
            let position = start.wrapping_add_signed(index as isize * stride);
            // SAFETY: the index was checked, so the position is in a line, and each line belongs to
            // one tile.
            let element = unsafe { &mut target.slice::<T>(position, 1)[0] };
            *element = merge(*element, value);
        };
        if across {
            for step in 0..len {
                cx.check_cancel_sometimes(step)?;
                let first = step * lines + group.start;
                indices.load(first, &mut line_indices[..group.len()])?;
                load(&updates, first, &mut values[..group.len()]);
                starts.runs(group.start, group.len(), |mut start, part| {
                    for nth in part {
                        apply(start, line_indices[nth], values[nth]);
                        start = start.wrapping_add_signed(starts.step());
                    }
                });
            }
            return Ok(());
        }
        for line in group {
            let start = starts.position(line);
            for (nth, chunk) in pieces(line * len..(line + 1) * len, CHUNK_LEN).enumerate() {
                cx.check_cancel_sometimes(nth)?;
                indices.load(chunk.start, &mut line_indices[..chunk.len()])?;
                load(&updates, chunk.start, &mut values[..chunk.len()]);
                (0..chunk.len()).for_each(|nth| apply(start, line_indices[nth], values[nth]));
            }
        }
        Ok(())
    })
}
