//! Cumulative sums and products, kept in a 64-bit type. Each chunk is summed from zero and then
//! added to the total before it, so that rounding errors do not build up along a long line.
//! Products are taken in order, since a chunk's own product could overflow where the line's does not.

use tenside_core::error::Result;
use tenside_core::kernel::{Scan, ScanKind};

use crate::Cpu;
use crate::runtime::context::Context;
use crate::runtime::tiling::{
    CHUNK_LEN, goes_across_lines, line_axes_first, lines_per_tile, piece, pieces,
};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_wide};

pub(crate) fn scratch(cpu: &Cpu, scan: &Scan) -> usize {
    cpu.workers(scan.output.count().div_ceil(CHUNK_LEN).max(2)) * 3 * CHUNK_LEN * size_of::<u64>()
}

pub(crate) fn run(cx: &Context<'_>, scan: &Scan) -> Result<()> {
    let len = scan.output.size_from_end(0);
    let lines = scan.output.count() / len;
    // The output's layout counts too. Writing a strided line could touch every page of the output
    // between two checks for cancellation.
    let goes_across = goes_across_lines(&scan.input, 1) || goes_across_lines(&scan.output, 1);
    with_wide!(scan.input.dtype, |W| match goes_across {
        true => across::<W>(cx, scan, lines, len),
        false => along::<W>(cx, scan, lines, len),
    })
}

fn identity<W: Number>(kind: ScanKind) -> W {
    match kind {
        ScanKind::Sum => W::ZERO,
        ScanKind::Prod => W::ONE,
    }
}

/// Replaces the values with their running totals, which go on from `before`.
fn accumulate<W: Number>(kind: ScanKind, mut before: W, values: &mut [W]) {
    if kind == ScanKind::Prod {
        for value in values {
            before = before.times(*value);
            *value = before;
        }
        return;
    }
    let mut total = W::ZERO;
    for value in values {
        total = total.plus(*value);
        *value = before.plus(total);
    }
}

fn along<W: Number>(cx: &Context<'_>, scan: &Scan, lines: usize, len: usize) -> Result<()> {
    let input = cx.reader(&scan.input);
    let output = cx.writer(&scan.output);
    let group = lines_per_tile(len);
    cx.tiles_with(
        lines.div_ceil(group),
        || cx.scratch::<W>(CHUNK_LEN),
        |stage, tile| {
            for line in piece(lines, group, tile) {
                let mut before = identity(scan.kind);
                for (nth, chunk) in pieces(line * len..(line + 1) * len, CHUNK_LEN).enumerate() {
                    cx.check_cancel_sometimes(nth)?;
                    let values = &mut stage[..chunk.len()];
                    input.load(chunk.start, values);
                    accumulate(scan.kind, before, values);
                    before = values[values.len() - 1];
                    // SAFETY: each line belongs to one tile.
                    unsafe { output.store(chunk.start, values) };
                }
            }
            Ok(())
        },
    )
}

fn across<W: Number>(cx: &Context<'_>, scan: &Scan, lines: usize, len: usize) -> Result<()> {
    let input = cx.reader(&line_axes_first(&scan.input, 1));
    let output = cx.writer(&line_axes_first(&scan.output, 1));
    cx.tiles_with(
        lines.div_ceil(CHUNK_LEN),
        || cx.scratch::<W>(3 * CHUNK_LEN),
        |stages, tile| {
            let group = piece(lines, CHUNK_LEN, tile);
            let (before, rest) = stages[..3 * group.len()].split_at_mut(group.len());
            let (totals, stage) = rest.split_at_mut(group.len());
            before.fill(identity(scan.kind));
            for chunk in pieces(0..len, CHUNK_LEN) {
                totals.fill(W::ZERO);
                for step in chunk {
                    cx.check_cancel_sometimes(step)?;
                    input.load(step * lines + group.start, stage);
                    vectorized!(cx.isa(), |_| {
                        if scan.kind == ScanKind::Prod {
                            for (value, before) in stage.iter_mut().zip(&mut *before) {
                                *before = before.times(*value);
                                *value = *before;
                            }
                        } else {
                            for ((value, total), before) in
                                stage.iter_mut().zip(&mut *totals).zip(&*before)
                            {
                                *total = total.plus(*value);
                                *value = before.plus(*total);
                            }
                        }
                    });
                    // SAFETY: each line belongs to one tile.
                    unsafe { output.store(step * lines + group.start, stage) };
                }
                before.copy_from_slice(stage);
            }
            Ok(())
        },
    )
}

#[cfg(test)]
mod tests;
