//! A few rows against many whose depth is consecutive. Nothing is packed: the many stream past
//! once, at the speed of memory, and each result is a dot product.

use super::blocked::Sizes;
use super::epilogue::Epilogue;
use super::matrix::{Rows, Stack};
use super::micro::{Micro, Sums, dot_group};
use crate::backend::cpu::number::Number;
use crate::backend::cpu::tiling::{piece, pieces};
use crate::backend::cpu::{Context, Cpu};
use crate::error::Result;

/// How much of the few rows' depth is staged at a time.
const SPAN: usize = 16 << 10;
/// How much of the many rows' depth is decoded at a time, so that it stays in the L1 cache.
const DECODED: usize = 1024;

/// How many of the many rows make a tile.
fn group(sizes: Sizes) -> usize {
    let group = ((256 << 10) / sizes.depth).clamp(1, 1024);
    group.next_multiple_of(12).min(sizes.columns)
}

/// The elements in a worker's staged rows, decoded rows and sums.
fn spaces(sizes: Sizes) -> [usize; 3] {
    let decoded = dot_group(sizes.rows) * sizes.depth.min(DECODED);
    [
        sizes.rows * sizes.depth.min(SPAN),
        decoded,
        sizes.rows * group(sizes),
    ]
}

pub(super) fn scratch<T>(cpu: &Cpu, sizes: Sizes) -> usize {
    let tiles = sizes.batches * sizes.columns.div_ceil(group(sizes));
    cpu.workers(tiles) * spaces(sizes).iter().sum::<usize>() * size_of::<T>()
}

/// `few @ many.T`
pub(super) fn run<T: Number>(
    cx: &Context<'_>,
    micro: &dyn Micro<T>,
    sizes: Sizes,
    [few, many]: [&Stack<'_>; 2],
    epilogue: &Epilogue<'_>,
) -> Result<()> {
    let (group, [staged, decoded, sums]) = (group(sizes), spaces(sizes));
    let groups = sizes.columns.div_ceil(group);
    let start = || {
        Ok((
            cx.scratch::<T>(staged)?,
            None,
            cx.scratch::<T>(decoded)?,
            cx.scratch::<T>(sums)?,
        ))
    };
    cx.tiles_with(
        sizes.batches * groups,
        start,
        |(staged, holds, decoded, sums), tile| {
            let (batch, columns) = (tile / groups, piece(sizes.columns, group, tile % groups));
            let many = many.get(batch);
            for (nth, span) in pieces(0..sizes.depth, SPAN).enumerate() {
                if nth > 0 {
                    cx.check()?;
                }
                if holds.replace((batch, nth)) != Some((batch, nth)) {
                    few.get(batch)
                        .load(0..sizes.rows, span.clone(), staged, span.len());
                }
                let mut dots =
                    |many: Rows<'_, T>, first: usize, columns: usize, from: usize, depth: usize| {
                        let few = Rows::dense(&staged[from - span.start..], span.len());
                        let sums = Sums {
                            data: &mut sums[first..],
                            rows: sizes.rows,
                            columns,
                            stride: group,
                            add: from > 0,
                        };
                        micro.dots(few, many, depth, sums);
                    };
                if let Some(many) = many.borrow(&columns, &span) {
                    dots(many, 0, columns.len(), span.start, span.len());
                    continue;
                }
                for some in pieces(columns.clone(), dot_group(sizes.rows)) {
                    for depth in pieces(span.clone(), DECODED) {
                        let many = many.read(some.clone(), depth.clone(), decoded);
                        dots(
                            many,
                            some.start - columns.start,
                            some.len(),
                            depth.start,
                            depth.len(),
                        );
                    }
                }
            }
            // SAFETY: tiles do not overlap.
            unsafe { epilogue.finish(batch, 0..sizes.rows, columns, sums, group) };
            Ok(())
        },
    )
}
