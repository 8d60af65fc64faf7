//! Pooling, one output row at a time: first combines the window's rows, and then its columns.

use std::ops::Range;

use bytemuck::Pod;
use tenside_core::error::Result;
use tenside_core::kernel::{Compute, Pool, PoolKind, SHRINK, Window};
use tenside_core::tensor::DType;

use super::images::Images;
use crate::Cpu;
use crate::dtypes::cast;
use crate::operands::flat::{Reader, Writer};
use crate::runtime::context::Context;
use crate::runtime::tiling::{lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_number};

/// How many elements are read or written at a time.
const STAGE_LEN: usize = 2048;
/// The most cache lines that are prefetched at once.
const MAX_PREFETCH_LINES: usize = 32;

pub(crate) fn scratch(cpu: &Cpu, pool: &Pool) -> usize {
    let channels = Images::new(&pool.input, &pool.output).channels;
    let rows = pool.output.count() / (pool.output.size_from_end(0) * channels);
    let each = pool.input.size_from_end(0) * channels + STAGE_LEN.max(channels) + STAGE_LEN;
    each.saturating_mul(size_of::<u64>() * cpu.workers(rows))
}

pub(crate) fn run(cx: &Context<'_>, pool: &Pool) -> Result<()> {
    let dtype = pool.input.dtype;
    match (pool.kind, dtype) {
        (PoolKind::Max, DType::U8) => run_with(cx, pool, Max(u8::MIN)),
        (PoolKind::Max, DType::I8) => run_with(cx, pool, Max(i8::MIN)),
        (PoolKind::Max, _) => with_number!(Compute::of(dtype), |T| {
            let bits = cast::extreme_bits(cx.isa(), dtype, false);
            let mut lowest = [T::ZERO];
            let bytes = &bytemuck::cast_slice(&bits)[..dtype.block_bytes()];
            cast::decode(cx.isa(), dtype, bytes, &mut lowest);
            run_with(cx, pool, Max(lowest[0]))
        }),
        (PoolKind::Mean { exclude_padding }, DType::F64) => {
            run_with::<f64, _>(cx, pool, Mean { exclude_padding })
        }
        (PoolKind::Mean { exclude_padding }, _) => {
            run_with::<f32, _>(cx, pool, Mean { exclude_padding })
        }
    }
}

/// A type in which elements are pooled: a compute type, or a byte as it is stored.
trait Element: Pod + Send + Sync {
    fn read<'s>(input: &'s Reader<'_>, index: usize, spare: &'s mut [Self]) -> &'s [Self];

    /// # Safety
    ///
    /// The caller has exclusive access to these elements of the output.
    unsafe fn store(output: &Writer<'_>, index: usize, values: &[Self]);

    fn larger(self, other: Self) -> Self;
}

macro_rules! elements {
    ($($element:ty),+: $read:ident, $store:ident, $larger:ident) => {$(
        impl Element for $element {
            fn read<'s>(input: &'s Reader<'_>, index: usize, spare: &'s mut [Self]) -> &'s [Self] {
                input.$read(index, spare)
            }

            unsafe fn store(output: &Writer<'_>, index: usize, values: &[Self]) {
                // SAFETY: the caller has exclusive access to these elements.
                unsafe { output.$store(index, values) }
            }

            #[inline(always)]
            fn larger(self, other: Self) -> Self {
                self.$larger(other)
            }
        }
    )+};
}

elements!(f32, f64, i64, u64: read, store, max_or_nan);
elements!(u8, i8: read_bits, store_bits, max);

/// How a window of `T` becomes one result.
trait Pooling<T>: Copy + Sync {
    type Total: Element;

    fn identity(self) -> Self::Total;
    fn widen(value: T) -> Self::Total;
    fn combine(a: Self::Total, b: Self::Total) -> Self::Total;

    /// Turns the totals of one pixel's channels into its results.
    #[inline(always)]
    fn finish(self, _totals: &mut [Self::Total], _taps: [&Taps; 2]) {}

    /// Computes a result again if its total overflowed. `shrunk_sum` is the window's sum, times
    /// [`SHRINK`].
    fn redo(
        self,
        _result: &mut Self::Total,
        _taps: [&Taps; 2],
        _shrunk_sum: impl FnOnce() -> Result<f64>,
    ) -> Result<()> {
        Ok(())
    }
}

/// Holds the dtype's lowest value.
#[derive(Clone, Copy)]
struct Max<T>(T);

impl<T: Element> Pooling<T> for Max<T> {
    type Total = T;

    #[inline(always)]
    fn identity(self) -> T {
        self.0
    }

    #[inline(always)]
    fn widen(value: T) -> T {
        value
    }

    #[inline(always)]
    fn combine(a: T, b: T) -> T {
        a.larger(b)
    }
}

#[derive(Clone, Copy)]
struct Mean {
    exclude_padding: bool,
}

impl Mean {
    #[inline(always)]
    fn divisor(self, [down, along]: [&Taps; 2]) -> f64 {
        match self.exclude_padding {
            true => down.count as f64 * along.count as f64,
            false => down.padded as f64 * along.padded as f64,
        }
    }
}

impl<T: Into<f64>> Pooling<T> for Mean {
    type Total = f64;

    #[inline(always)]
    fn identity(self) -> f64 {
        0.0
    }

    #[inline(always)]
    fn widen(value: T) -> f64 {
        value.into()
    }

    #[inline(always)]
    fn combine(a: f64, b: f64) -> f64 {
        a + b
    }

    #[inline(always)]
    fn finish(self, totals: &mut [f64], taps: [&Taps; 2]) {
        let divisor = self.divisor(taps);
        // The reciprocal of a power of two is exact, and multiplying is much faster.
        if divisor.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1 && totals.len() > 1 {
            let factor = divisor.recip();
            totals.iter_mut().for_each(|total| *total *= factor);
        } else {
            totals.iter_mut().for_each(|total| *total /= divisor);
        }
    }

    fn redo(
        self,
        result: &mut f64,
        taps: [&Taps; 2],
        shrunk_sum: impl FnOnce() -> Result<f64>,
    ) -> Result<()> {
        if !result.is_finite() {
            *result = shrunk_sum()? / self.divisor(taps) * SHRINK.recip();
        }
        Ok(())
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
    #[inline(always)]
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

fn run_with<T: Element, P: Pooling<T>>(cx: &Context<'_>, pool: &Pool, pooling: P) -> Result<()> {
    let height = pool.input.size_from_end(1);
    let width = pool.input.size_from_end(0);
    let out_height = pool.output.size_from_end(1);
    let out_width = pool.output.size_from_end(0);
    let images = Images::new(&pool.input, &pool.output);
    let channels = images.channels;
    let input = cx.reader(&images.input);
    let output = cx.writer(&images.output);
    let [vertical, horizontal] = &pool.windows;
    let row_len = width * channels;
    let rows = pool.output.count() / (out_width * channels);
    let group = lines_per_tile((row_len + out_width * channels).saturating_mul(vertical.size));
    let chunk_width = (STAGE_LEN / channels / horizontal.size).max(1);
    // While a row's columns are combined, the input rows that the next one adds are prefetched.
    let new_bytes =
        pool.input.dtype.bytes_for(row_len) * vertical.stride.min(vertical.size).min(height);
    let lines_per_pixel = (new_bytes / out_width / 64).min(MAX_PREFETCH_LINES);
    // Narrower floats are summed in f64, which has room for any sum of them.
    let may_overflow = matches!(pool.kind, PoolKind::Mean { .. }) && pool.input.dtype == DType::F64;
    let start = || {
        let totals = cx.scratch::<P::Total>(row_len + STAGE_LEN.max(channels))?;
        Ok((totals, cx.scratch::<T>(STAGE_LEN)?))
    };
    cx.tiles_with(rows.div_ceil(group), start, |(totals, stage), tile| {
        let (columns, results) = totals.split_at_mut(row_len);
        let mut iterations = 0..;
        let mut check = || cx.check_cancel_sometimes(iterations.next().unwrap_or(0));
        for row in piece(rows, group, tile) {
            let y_taps = Taps::new(vertical, height, row % out_height);
            let image_start = row / out_height * height * row_len;
            for (nth, columns) in columns.chunks_mut(STAGE_LEN).enumerate() {
                if y_taps.count == 0 {
                    columns.fill(pooling.identity());
                }
                for y in y_taps.span.clone().step_by(vertical.dilation) {
                    check()?;
                    let first = image_start + y * row_len + nth * STAGE_LEN;
                    let values = T::read(&input, first, &mut stage[..columns.len()]);
                    let start = (y == y_taps.span.start).then(|| pooling.identity());
                    vectorized!(cx.isa(), |_| accumulate::<_, P::Total>(
                        columns,
                        start,
                        values,
                        |total, value| P::combine(total, P::widen(value))
                    ));
                }
            }
            let mut next = input.prefetch_address(image_start + y_taps.span.end * row_len);
            for chunk in pieces(0..out_width, chunk_width) {
                check()?;
                let results = &mut results[..chunk.len() * channels];
                vectorized!(cx.isa(), |_| {
                    for (x, pixel) in chunk.clone().zip(results.chunks_exact_mut(channels)) {
                        let x_taps = Taps::new(horizontal, width, x);
                        if let Some(next) = &mut next {
                            for _ in 0..lines_per_pixel {
                                next.prefetch();
                                *next = next.skip_bytes(64);
                            }
                        }
                        combine_columns(pooling, columns, &x_taps, horizontal.dilation, pixel);
                        pooling.finish(pixel, [&y_taps, &x_taps]);
                    }
                });
                for (nth, result) in results.iter_mut().enumerate().take_while(|_| may_overflow) {
                    let x_taps = Taps::new(horizontal, width, chunk.start + nth / channels);
                    let taps = [&y_taps, &x_taps];
                    let first = image_start + nth % channels;
                    let sum = || scaled_down_sum(cx, pool, &input, first, channels, taps);
                    pooling.redo(result, taps, sum)?;
                }
                let first = (row * out_width + chunk.start) * channels;
                // SAFETY: each row belongs to one tile.
                unsafe { Element::store(&output, first, results) };
            }
        }
        Ok(())
    })
}

/// Combines each total with its value. If `start` is given, it stands for every total so far.
#[inline(always)]
fn accumulate<T: Copy, A: Copy>(
    totals: &mut [A],
    start: Option<A>,
    values: &[T],
    combine: impl Fn(A, T) -> A,
) {
    if let Some(start) = start {
        for (total, &value) in totals.iter_mut().zip(values) {
            *total = combine(start, value);
        }
    } else {
        for (total, &value) in totals.iter_mut().zip(values) {
            *total = combine(*total, value);
        }
    }
}

/// Sets each channel of `pixel` to the total of the columns that its window covers.
#[inline(always)]
fn combine_columns<T, P: Pooling<T>>(
    pooling: P,
    columns: &[P::Total],
    taps: &Taps,
    dilation: usize,
    pixel: &mut [P::Total],
) {
    let channels = pixel.len();
    let starts = (0..taps.count).map(|tap| (taps.span.start + tap * dilation) * channels);
    match channels {
        64.. if size_of::<P::Total>() == 1 => {
            combine_groups::<T, P, 64>(pooling, columns, starts, pixel)
        }
        16.. => combine_groups::<T, P, 16>(pooling, columns, starts, pixel),
        4.. => combine_groups::<T, P, 4>(pooling, columns, starts, pixel),
        _ => combine_groups::<T, P, 1>(pooling, columns, starts, pixel),
    }
}

/// Takes `GROUP` channels at a time, of a pixel that has at least so many. The last group may
/// overlap the one before it.
#[inline(always)]
fn combine_groups<T, P: Pooling<T>, const GROUP: usize>(
    pooling: P,
    columns: &[P::Total],
    starts: impl Iterator<Item = usize> + Clone,
    pixel: &mut [P::Total],
) {
    for nth in 0..pixel.len().div_ceil(GROUP) {
        let first = (nth * GROUP).min(pixel.len() - GROUP);
        let mut totals = [pooling.identity(); GROUP];
        for start in starts.clone() {
            accumulate(
                &mut totals,
                None,
                &columns[start + first..][..GROUP],
                P::combine,
            );
        }
        pixel[first..][..GROUP].copy_from_slice(&totals);
    }
}

/// The sum of one window, times [`SHRINK`]. Its channel of its image starts at the index `first`.
#[cold]
fn scaled_down_sum(
    cx: &Context<'_>,
    pool: &Pool,
    input: &Reader<'_>,
    first: usize,
    channels: usize,
    [y_taps, x_taps]: [&Taps; 2],
) -> Result<f64> {
    let width = pool.input.size_from_end(0);
    let [vertical, horizontal] = &pool.windows;
    let mut sum = 0.0;
    for y in y_taps.span.clone().step_by(vertical.dilation) {
        cx.check_cancel()?;
        for (nth, x) in x_taps.span.clone().step_by(horizontal.dilation).enumerate() {
            cx.check_cancel_sometimes(nth)?;
            let index = first + (y * width + x) * channels;
            sum += input.read::<f64>(index, &mut [0.0])[0] * SHRINK;
        }
    }
    Ok(sum)
}
