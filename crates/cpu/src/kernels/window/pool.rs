//! Pooling, one output row at a time: first combines the window's rows, and then its columns.

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{Pool, PoolKind, SHRINK, Window};
use tenside_core::tensor::DType;

use crate::Cpu;
use crate::dtypes::cast;
use crate::operands::flat::Reader;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK_LEN, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_wide};

pub(crate) fn scratch(cpu: &Cpu, pool: &Pool) -> usize {
    let rows = pool.output.count() / pool.output.size_from_end(0);
    let each = (pool.input.size_from_end(0) + CHUNK_LEN) * size_of::<u64>();
    each.saturating_mul(cpu.workers(rows))
}

pub(crate) fn run(cx: &Context<'_>, pool: &Pool) -> Result<()> {
    let dtype = pool.input.dtype;
    match pool.kind {
        PoolKind::Max => with_wide!(dtype, |W| {
            let bits = cast::extreme_bits(cx.isa(), dtype, false);
            let mut lowest = [W::ZERO];
            let bytes = &bytemuck::cast_slice(&bits)[..dtype.block_bytes()];
            cast::decode(cx.isa(), dtype, bytes, &mut lowest);
            run_in(cx, pool, lowest[0], W::max_or_nan, |largest, _, _| largest)
        }),
        PoolKind::Mean { exclude_padding } => {
            run_in(cx, pool, 0.0, f64::plus, |sum, y_taps, x_taps| {
                let count = |taps: &Taps| {
                    if exclude_padding {
                        taps.count
                    } else {
                        taps.padded
                    }
                };
                sum / (count(y_taps) as f64 * count(x_taps) as f64)
            })
        }
    }
}

/// The taps of one window on one axis: the input positions that it covers.
struct Taps {
    /// The positions from the first tap inside the input to the last.
    span: Range<usize>,
    /// How many taps are inside the input.
    count: usize,
    /// How many taps there are, counting those in the padding.
    padded: usize,
}

impl Taps {
    #[inline]
    fn new(window: &Window, len: usize, nth: usize) -> Self {
        let start = nth * window.stride;
        let before = |end: usize| match window.dilation {
            1 => end.saturating_sub(start).min(window.size),
            by => end.saturating_sub(start).div_ceil(by).min(window.size),
        };
        let first = before(window.before);
        let end = before(window.before + len);
        let place = |tap: usize| start + tap * window.dilation - window.before;
        Self {
            span: if first < end {
                place(first)..place(end - 1) + 1
            } else {
                0..0
            },
            count: end - first,
            padded: before(window.before + len + window.after),
        }
    }
}

fn run_in<W: Number>(
    cx: &Context<'_>,
    pool: &Pool,
    identity: W,
    combine: impl Fn(W, W) -> W + Sync,
    finish: impl Fn(W, &Taps, &Taps) -> W + Sync,
) -> Result<()> {
    let height = pool.input.size_from_end(1);
    let width = pool.input.size_from_end(0);
    let out_height = pool.output.size_from_end(1);
    let out_width = pool.output.size_from_end(0);
    let input = cx.reader(&pool.input);
    let output = cx.writer(&pool.output);
    let [vertical, horizontal] = &pool.windows;
    let rows = pool.output.count() / out_width;
    let group = lines_per_tile((width + out_width).saturating_mul(vertical.size));
    // Narrower floats are summed in f64, which has room for any sum of them.
    let may_overflow = matches!(pool.kind, PoolKind::Mean { .. }) && pool.input.dtype == DType::F64;
    cx.tiles_with(
        rows.div_ceil(group),
        || cx.scratch::<W>(width + CHUNK_LEN),
        |space, tile| {
            let (columns, stage) = space.split_at_mut(width);
            let mut iterations = 0..;
            let mut check = || cx.check_cancel_sometimes(iterations.next().unwrap_or(0));
            for row in piece(rows, group, tile) {
                let y_taps = Taps::new(vertical, height, row % out_height);
                columns.fill(identity);
                for y in y_taps.span.clone().step_by(vertical.dilation) {
                    let first = (row / out_height * height + y) * width;
                    for (nth, columns) in columns.chunks_mut(CHUNK_LEN).enumerate() {
                        check()?;
                        let values =
                            input.read(first + nth * CHUNK_LEN, &mut stage[..columns.len()]);
                        vectorized!(cx.isa(), |_| {
                            for (column, &value) in columns.iter_mut().zip(values) {
                                *column = combine(*column, value);
                            }
                        });
                    }
                }
                for chunk in pieces(0..out_width, (CHUNK_LEN / horizontal.size).max(1)) {
                    check()?;
                    for (x, result) in chunk.clone().zip(stage.iter_mut()) {
                        let x_taps = Taps::new(horizontal, width, x);
                        let taps = columns[x_taps.span.clone()]
                            .iter()
                            .step_by(horizontal.dilation);
                        let total = taps.fold(identity, |total, &value| combine(total, value));
                        *result = finish(total, &y_taps, &x_taps);
                    }
                    if may_overflow {
                        let results = chunk.clone().zip(stage.iter_mut());
                        for (x, result) in results.filter(|(_, mean)| !is_finite(**mean)) {
                            let x_taps = Taps::new(horizontal, width, x);
                            let plane = row / out_height;
                            let sum = scaled_down_sum(cx, pool, &input, plane, [&y_taps, &x_taps])?;
                            let mean = finish(W::from_f64(sum), &y_taps, &x_taps);
                            *result = mean.times(W::from_f64(SHRINK.recip()));
                        }
                    }
                    // SAFETY: each row belongs to one tile.
                    unsafe { output.store(row * out_width + chunk.start, &stage[..chunk.len()]) };
                }
            }
            Ok(())
        },
    )
}

fn is_finite<W: Number>(value: W) -> bool {
    value.times(W::ZERO) == W::ZERO
}

/// The sum of one window, times [`SHRINK`].
#[cold]
fn scaled_down_sum(
    cx: &Context<'_>,
    pool: &Pool,
    input: &Reader<'_>,
    plane: usize,
    [y_taps, x_taps]: [&Taps; 2],
) -> Result<f64> {
    let height = pool.input.size_from_end(1);
    let width = pool.input.size_from_end(0);
    let [vertical, horizontal] = &pool.windows;
    let mut sum = 0.0;
    for y in y_taps.span.clone().step_by(vertical.dilation) {
        cx.check_cancel()?;
        let first = (plane * height + y) * width;
        for (nth, x) in x_taps.span.clone().step_by(horizontal.dilation).enumerate() {
            cx.check_cancel_sometimes(nth)?;
            sum += input.read::<f64>(first + x, &mut [0.0])[0] * SHRINK;
        }
    }
    Ok(sum)
}
