//! Sets or adds elements by index. A line belongs to one thread, which keeps its updates in order.

use bytemuck::Pod;
use tenside_core::error::Result;
use tenside_core::kernel::{Scatter, Walk};
use tenside_core::tensor::DType;

use super::gather::Indices;
use crate::Cpu;
use crate::operands::flat::Reader;
use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK, lines_per_tile, piece, pieces, side_by_side, turned};

pub(crate) fn scratch(_: &Cpu, _: &Scatter) -> usize {
    0
}

pub(crate) fn run(cx: &Context<'_>, scatter: &Scatter) -> Result<()> {
    match scatter.target.dtype {
        DType::F32 if scatter.add => run_on::<f32>(cx, scatter, Reader::load, |old, new| old + new),
        DType::F64 if scatter.add => run_on::<f64>(cx, scatter, Reader::load, |old, new| old + new),
        dtype => with_bits!(dtype.block_bytes(), |Bits| {
            let keep = if scatter.add { Bits::MAX } else { 0 };
            run_on::<Bits>(cx, scatter, Reader::load_bits, |old, new| {
                new.wrapping_add(old & keep)
            })
        }),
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
    let (last, len) = (target.rank() - 1, updates.size_from_end(0));
    let lines = target.count() / target.shape()[last];
    let (starts, stride) = (
        Walk::over(&target.layout, 0..last),
        target.layout.strides()[last],
    );
    let across = side_by_side(target, 1);
    let ordered = |operand| {
        if across {
            turned(operand, 1)
        } else {
            operand.clone()
        }
    };
    let indices = Indices::new(cx, &ordered(indices), target.shape()[last]);
    let (updates, target) = (cx.reader(&ordered(updates)), cx.sink(target));
    let group = if across { CHUNK } else { lines_per_tile(len) };
    cx.tiles(lines.div_ceil(group), |tile| {
        let group = piece(lines, group, tile);
        let (mut places, mut values) = ([0; CHUNK], [T::zeroed(); CHUNK]);
        let apply = |start: usize, place: i64, value: T| {
            let position = start.wrapping_add_signed(place as isize * stride);
            // SAFETY: the position lies in a line of this tile.
            let element = unsafe { &mut target.slice::<T>(position, 1)[0] };
            *element = merge(*element, value);
        };
        if across {
            for step in 0..len {
                cx.check_sometimes(step)?;
                let first = step * lines + group.start;
                indices.load(first, &mut places[..group.len()])?;
                load(&updates, first, &mut values[..group.len()]);
                starts.runs(group.start, group.len(), |mut start, part| {
                    for nth in part {
                        apply(start, places[nth], values[nth]);
                        start = start.wrapping_add_signed(starts.step());
                    }
                });
            }
            return Ok(());
        }
        for line in group {
            let start = starts.position(line);
            for (nth, chunk) in pieces(line * len..(line + 1) * len, CHUNK).enumerate() {
                cx.check_sometimes(nth)?;
                indices.load(chunk.start, &mut places[..chunk.len()])?;
                load(&updates, chunk.start, &mut values[..chunk.len()]);
                (0..chunk.len()).for_each(|nth| apply(start, places[nth], values[nth]));
            }
        }
        Ok(())
    })
}
