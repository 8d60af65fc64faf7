//! A few rows against many whose depth is consecutive. Nothing is packed: the many stream past
//! once, at the speed of memory, and each result is a dot product.

use tenside_core::error::Result;

use super::epilogue::Epilogue;
use super::matrix::{Rows, Sizes, Stack};
use super::micro::{Micro, Sums, dot_group};
use crate::Cpu;
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::number::Number;

/// How much of the few rows' depth is staged at a time.
const SPAN: usize = 16 << 10;
/// How much of the many rows' depth is decoded at a time, so that it stays in the L1 cache.
const DECODED: usize = 1024;

/// Staged rows start on cache lines, and a power of two apart they would share the L1 cache's sets.
fn staged_stride(len: usize) -> usize {
    len.next_multiple_of(16) + 80
}

/// How many of the many rows make a tile.
fn group(sizes: Sizes) -> usize {
    let group = ((256 << 10) / sizes.depth).clamp(1, 1024);
    group.next_multiple_of(12).min(sizes.columns)
}

/// The elements in a worker's staged rows, decoded rows and sums.
fn spaces(sizes: Sizes) -> [usize; 3] {
    let decoded = dot_group(sizes.rows) * sizes.depth.min(DECODED);
    [
        sizes.rows * staged_stride(sizes.depth.min(SPAN)),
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
                let stride = staged_stride(span.len());
                if holds.replace((batch, nth)) != Some((batch, nth)) {
                    few.get(batch)
                        .load(0..sizes.rows, span.clone(), staged, stride);
                }
                let few = |from: usize| Rows::dense(&staged[from - span.start..], stride);
                let all = Sums {
                    data: sums,
                    rows: sizes.rows,
                    columns: columns.len(),
                    stride: group,
                    add: nth > 0,
                };
                if let Some(many) = many.borrow(&columns, &span) {
                    micro.dots(few(span.start), many, span.len(), all);
                    continue;
                }
                #[cfg(target_arch = "x86_64")]
                if T::DTYPE == tenside_core::tensor::DType::F32
                    && let Some(halves) = super::halves::Halves::new(cx.isa(), many.dtype())
                    && let Some(many) = many.stored(columns.start, span.start)
                {
                    let few = Rows::dense(bytemuck::cast_slice(staged), stride);
                    halves.dots(few, many, span.len(), all.cast());
                    continue;
                }
                for some in pieces(columns.clone(), dot_group(sizes.rows)) {
                    for depth in pieces(span.clone(), DECODED) {
                        let part = Sums {
                            data: &mut all.data[some.start - columns.start..],
                            columns: some.len(),
                            add: depth.start > 0,
                            ..all
                        };
                        let many = many.read(some.clone(), depth.clone(), decoded);
                        micro.dots(few(depth.start), many, depth.len(), part);
                    }
                }
            }
            // SAFETY: tiles do not overlap.
            unsafe { epilogue.finish(batch, 0..sizes.rows, columns, sums, group) };
            Ok(())
        },
    )
}
