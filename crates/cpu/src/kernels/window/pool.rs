//! Pooling, a row of results at a time: first down the window's rows, then along it.

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{Pool, PoolKind, SHRINK, Window};
use tenside_core::tensor::DType;

use crate::Cpu;
use crate::dtypes::cast;
use crate::operands::flat::Reader;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_wide};

pub(crate) fn scratch(cpu: &Cpu, pool: &Pool) -> usize {
    let rows = pool.output.count() / pool.output.size_from_end(0);
    let each = (pool.input.size_from_end(0) + CHUNK) * size_of::<u64>();
    each.saturating_mul(cpu.workers(rows))
}

pub(crate) fn run(cx: &Context<'_>, pool: &Pool) -> Result<()> {
    let dtype = pool.input.dtype;
    match pool.kind {
        PoolKind::Max => with_wide!(dtype, |W| {
            let (bits, mut lowest) = (cast::extreme(cx.isa(), dtype, false), [W::ZERO]);
            let bytes = &bytemuck::cast_slice(&bits)[..dtype.block_bytes()];
            cast::decode(cx.isa(), dtype, bytes, &mut lowest);
            run_in(cx, pool, lowest[0], W::greatest, |largest, _, _| largest)
        }),
        PoolKind::Mean { exclude_padding } => {
            run_in(cx, pool, 0.0, f64::plus, |sum, down, along| {
                let count = |taps: &Taps| {
                    if exclude_padding {
                        taps.count
                    } else {
                        taps.padded
                    }
                };
                sum / (count(down) as f64 * count(along) as f64)
            })
        }
    }
}

/// Where one window meets an axis of the input.
struct Taps {
    /// From the first tap inside the input to the last.
    span: Range<usize>,
    count: usize,
    /// With those in the padding.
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
        let (first, end) = (before(window.before), before(window.before + len));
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
    let (height, width) = (pool.input.size_from_end(1), pool.input.size_from_end(0));
    let (out_height, out_width) = (pool.output.size_from_end(1), pool.output.size_from_end(0));
    let (input, output) = (cx.reader(&pool.input), cx.writer(&pool.output));
    let [vertical, horizontal] = &pool.windows;
    let rows = pool.output.count() / out_width;
    let group = lines_per_tile((width + out_width).saturating_mul(vertical.size));
    // Narrower floats are summed in f64, which has room for any sum of them.
    let may_overflow = matches!(pool.kind, PoolKind::Mean { .. }) && pool.input.dtype == DType::F64;
    cx.tiles_with(
        rows.div_ceil(group),
        || cx.scratch::<W>(width + CHUNK),
        |space, tile| {
            let (columns, stage) = space.split_at_mut(width);
            let mut turns = 0..;
            let mut check = || cx.check_sometimes(turns.next().unwrap_or(0));
            for row in piece(rows, group, tile) {
                let down = Taps::new(vertical, height, row % out_height);
                columns.fill(identity);
                for y in down.span.clone().step_by(vertical.dilation) {
                    let first = (row / out_height * height + y) * width;
                    for (nth, columns) in columns.chunks_mut(CHUNK).enumerate() {
                        check()?;
                        let values = input.read(first + nth * CHUNK, &mut stage[..columns.len()]);
                        vectorized!(cx.isa(), |_| {
                            for (column, &value) in columns.iter_mut().zip(values) {
                                *column = combine(*column, value);
                            }
                        });
                    }
                }
                for chunk in pieces(0..out_width, (CHUNK / horizontal.size).max(1)) {
                    check()?;
                    for (x, result) in chunk.clone().zip(stage.iter_mut()) {
                        let along = Taps::new(horizontal, width, x);
                        let taps = columns[along.span.clone()]
                            .iter()
                            .step_by(horizontal.dilation);
                        let total = taps.fold(identity, |total, &value| combine(total, value));
                        *result = finish(total, &down, &along);
                    }
                    if may_overflow {
                        let results = chunk.clone().zip(stage.iter_mut());
                        for (x, result) in results.filter(|(_, mean)| !is_finite(**mean)) {
                            let along = Taps::new(horizontal, width, x);
                            let plane = row / out_height;
                            let sum = shrunken_sum(cx, pool, &input, plane, [&down, &along])?;
                            let mean = finish(W::from_f64(sum), &down, &along);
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
fn shrunken_sum(
    cx: &Context<'_>,
    pool: &Pool,
    input: &Reader<'_>,
    plane: usize,
    [down, along]: [&Taps; 2],
) -> Result<f64> {
    let height = pool.input.size_from_end(1);
    let width = pool.input.size_from_end(0);
    let [vertical, horizontal] = &pool.windows;
    let mut sum = 0.0;
    for y in down.span.clone().step_by(vertical.dilation) {
        cx.check()?;
        let first = (plane * height + y) * width;
        for (nth, x) in along.span.clone().step_by(horizontal.dilation).enumerate() {
            cx.check_sometimes(nth)?;
            sum += input.read::<f64>(first + x, &mut [0.0])[0] * SHRINK;
        }
    }
    Ok(sum)
}
