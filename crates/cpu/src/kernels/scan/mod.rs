//! Running sums, kept in a 64-bit type. Each chunk is summed from zero and added to the total before
//! it, so that the rounding errors of a long line do not pile up.

use tenside_core::error::Result;
use tenside_core::kernel::Scan;

use crate::Cpu;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK, lines_per_tile, piece, pieces, side_by_side, turned};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_wide};

pub(crate) fn scratch(cpu: &Cpu, scan: &Scan) -> usize {
    cpu.workers(scan.output.count().div_ceil(CHUNK).max(2)) * 3 * CHUNK * size_of::<u64>()
}

pub(crate) fn run(cx: &Context<'_>, scan: &Scan) -> Result<()> {
    let len = scan.output.size_from_end(0);
    let lines = scan.output.count() / len;
    // Writing down one column would touch every page of the output between two looks for a cancel.
    let goes_across = side_by_side(&scan.input, 1) || side_by_side(&scan.output, 1);
    with_wide!(scan.input.dtype, |W| match goes_across {
        true => across::<W>(cx, scan, lines, len),
        false => along::<W>(cx, scan, lines, len),
    })
}

fn along<W: Number>(cx: &Context<'_>, scan: &Scan, lines: usize, len: usize) -> Result<()> {
    let (input, output) = (cx.reader(&scan.input), cx.writer(&scan.output));
    let group = lines_per_tile(len);
    cx.tiles_with(
        lines.div_ceil(group),
        || cx.scratch::<W>(CHUNK),
        |stage, tile| {
            for line in piece(lines, group, tile) {
                let mut before = W::ZERO;
                for (nth, chunk) in pieces(line * len..(line + 1) * len, CHUNK).enumerate() {
                    cx.check_sometimes(nth)?;
                    let values = &mut stage[..chunk.len()];
                    input.load(chunk.start, values);
                    let mut total = W::ZERO;
                    for value in values.iter_mut() {
                        total = total.plus(*value);
                        *value = before.plus(total);
                    }
                    before = before.plus(total);
                    // SAFETY: each line belongs to one tile.
                    unsafe { output.store(chunk.start, values) };
                }
            }
            Ok(())
        },
    )
}

fn across<W: Number>(cx: &Context<'_>, scan: &Scan, lines: usize, len: usize) -> Result<()> {
    let input = cx.reader(&turned(&scan.input, 1));
    let output = cx.writer(&turned(&scan.output, 1));
    cx.tiles_with(
        lines.div_ceil(CHUNK),
        || cx.scratch::<W>(3 * CHUNK),
        |stages, tile| {
            let group = piece(lines, CHUNK, tile);
            let (before, rest) = stages[..3 * group.len()].split_at_mut(group.len());
            let (totals, stage) = rest.split_at_mut(group.len());
            before.fill(W::ZERO);
            for chunk in pieces(0..len, CHUNK) {
                totals.fill(W::ZERO);
                for step in chunk {
                    cx.check_sometimes(step)?;
                    input.load(step * lines + group.start, stage);
                    vectorized!(cx.isa(), |_| {
                        for ((value, total), before) in
                            stage.iter_mut().zip(&mut *totals).zip(&*before)
                        {
                            *total = total.plus(*value);
                            *value = before.plus(*total);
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
