//! Softmax and the layer norms. Each row is copied to scratch space, and read a few times from
//! cache.

use tenside_core::error::Result;
use tenside_core::kernel::{Compute, Operand, RowNorm, RowNormKind};

use crate::Cpu;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::lanes;
use crate::simd::number::with_float;
use crate::simd::real::Real;

/// How many elements are summed in the compute type before the sum moves to f64.
const PART_LEN: usize = 2048;

pub(crate) fn scratch(cpu: &Cpu, norm: &RowNorm) -> usize {
    let len = norm.output.size_from_end(0);
    let tiles = (norm.output.count() / len).div_ceil(lines_per_tile(len));
    let vectors = norm.weight.iter().chain(&norm.bias).count();
    Compute::of(norm.input.dtype).dtype().bytes_for(len) * (cpu.workers(tiles) + vectors)
}

pub(crate) fn run(cx: &Context<'_>, norm: &RowNorm) -> Result<()> {
    with_float!(norm.input.dtype, |T| run_in::<T>(cx, norm))
}

fn run_in<T: Real>(cx: &Context<'_>, norm: &RowNorm) -> Result<()> {
    let len = norm.output.size_from_end(0);
    let rows = norm.output.count() / len;
    let group = lines_per_tile(len);
    let stage = |vector: &Operand| -> Result<Scratch<'_, T>> {
        let mut values = cx.scratch(len)?;
        cx.reader(vector).load(0, &mut values);
        Ok(values)
    };
    let weight = norm.weight.as_ref().map(stage).transpose()?;
    let bias = norm.bias.as_ref().map(stage).transpose()?;
    let input = cx.reader(&norm.input);
    let output = cx.writer(&norm.output);
    cx.tiles_with(
        rows.div_ceil(group),
        || cx.scratch::<T>(len),
        |values, tile| {
            for first in piece(rows, group, tile).map(|row| row * len) {
                for (nth, part) in values.chunks_mut(PART_LEN).enumerate() {
                    cx.check_cancel_sometimes(nth)?;
                    input.load(first + nth * PART_LEN, part);
                }
                let Affine { shifts, scale } = match norm.kind {
                    RowNormKind::Softmax => softmax(cx, values)?,
                    RowNormKind::LogSoftmax => log_softmax(cx, values)?,
                    RowNormKind::Layer { eps } => standardise(cx, values, eps, moments_about_mean)?,
                    RowNormKind::Rms { eps } => standardise(cx, values, eps, moments_about_zero)?,
                };
                let shifts = shifts.map(T::from_f64);
                let scale = T::from_f64(scale);
                for (nth, part) in pieces(0..len, PART_LEN).enumerate() {
                    cx.check_cancel_sometimes(nth)?;
                    let values = &mut values[part.clone()];
                    vectorized!(cx.isa(), |_| {
                        for value in values.iter_mut() {
                            *value = (*value - shifts[0] - shifts[1]) * scale;
                        }
                        for (value, &factor) in
                            values.iter_mut().zip(elements_from(&weight, part.start))
                        {
                            *value = *value * factor;
                        }
                        for (value, &addend) in
                            values.iter_mut().zip(elements_from(&bias, part.start))
                        {
                            *value = *value + addend;
                        }
                    });
                    // SAFETY: each row belongs to one tile.
                    unsafe { output.store(first + part.start, values) };
                }
            }
            Ok(())
        },
    )
}

#[inline(always)]
fn elements_from<'v, T: Real>(vector: &'v Option<Scratch<'_, T>>, start: usize) -> &'v [T] {
    vector.as_ref().map_or(&[], |values| &values[start..])
}

/// The last step for a row: `(value - shifts[0] - shifts[1]) * scale`. The shift is in two parts,
/// so that a small part is not rounded away beside a large one.
struct Affine {
    shifts: [f64; 2],
    scale: f64,
}

/// Sums `$body` over the row, where `$x` is each element.
macro_rules! sum {
    ($cx:ident, $values:ident, |$simd:pat_param, $x:ident| $body:expr) => {{
        let mut total = 0.0;
        for (nth, part) in $values.chunks(PART_LEN).enumerate() {
            $cx.check_cancel_sometimes(nth)?;
            total += vectorized!($cx.isa(), |$simd| {
                lanes::fold(
                    part,
                    T::ZERO,
                    #[inline(always)]
                    |$x| $body,
                    T::plus,
                )
                .widen()
            });
        }
        total
    }};
}

fn largest<T: Real>(cx: &Context<'_>, values: &[T]) -> T {
    vectorized!(cx.isa(), |_| lanes::fold(
        values,
        T::neg_infinity(),
        |x| x,
        T::max_ignoring_nan
    ))
}

fn softmax<T: Real>(cx: &Context<'_>, values: &mut [T]) -> Result<Affine> {
    let largest = largest(cx, values);
    for (nth, part) in values.chunks_mut(PART_LEN).enumerate() {
        cx.check_cancel_sometimes(nth)?;
        vectorized!(cx.isa(), |simd| {
            for value in part.iter_mut() {
                *value = (*value - largest).exp_in(simd);
            }
        });
    }
    let total = sum!(cx, values, |_, x| x);
    Ok(Affine {
        shifts: [0.0; 2],
        scale: total.recip(),
    })
}

fn log_softmax<T: Real>(cx: &Context<'_>, values: &[T]) -> Result<Affine> {
    let largest = largest(cx, values);
    // The largest element adds 1 to the sum. Leaving that out keeps a small remainder from being
    // rounded away.
    let is_largest = |x: T| x - largest == T::ZERO;
    let largest_count = sum!(cx, values, |_, x| T::from_bool(is_largest(x)));
    let rest = sum!(cx, values, |simd, x| (x - largest).exp_in(simd)
        - T::from_bool(is_largest(x)));
    Ok(Affine {
        shifts: [largest.widen(), libm::log1p(largest_count - 1.0 + rest)],
        scale: 1.0,
    })
}

/// A row's centre, in two parts as in [`Affine`], and its mean square about that centre.
struct Moments {
    centre: [f64; 2],
    mean_square: f64,
}

fn moments_about_mean<T: Real>(cx: &Context<'_>, values: &[T]) -> Result<Moments> {
    let len = values.len() as f64;
    let rough_mean = T::from_f64(sum!(cx, values, |_, x| x) / len);
    let mean_error = sum!(cx, values, |_, x| x - rough_mean) / len;
    let rest = T::from_f64(mean_error);
    Ok(Moments {
        centre: [rough_mean.widen(), mean_error],
        mean_square: sum!(cx, values, |_, x| (x - rough_mean - rest)
            * (x - rough_mean - rest))
            / len,
    })
}

fn moments_about_zero<T: Real>(cx: &Context<'_>, values: &[T]) -> Result<Moments> {
    Ok(Moments {
        centre: [0.0; 2],
        mean_square: sum!(cx, values, |_, x| x * x) / values.len() as f64,
    })
}

/// A layer norm or an RMS norm. The rare row that is too large or too small to square is rescaled
/// and measured again.
fn standardise<T: Real>(
    cx: &Context<'_>,
    values: &mut [T],
    eps: f64,
    measure: impl Fn(&Context<'_>, &[T]) -> Result<Moments>,
) -> Result<Affine> {
    // Below this range, the scale would magnify a subnormal's rounding error into a normal number.
    let safe = (T::epsilon() * T::epsilon()).widen()..=T::max_value().widen();
    let mut moments = measure(cx, values)?;
    let mut with_eps = moments.mean_square + eps;
    if !safe.contains(&with_eps) {
        let scaled_eps = rescale(cx, values, eps)?;
        moments = measure(cx, values)?;
        with_eps = moments.mean_square + scaled_eps;
    }
    Ok(Affine {
        shifts: moments.centre,
        scale: with_eps.sqrt().recip(),
    })
}

/// Multiplies a row by the power of two that brings its largest element, or the root of `eps` if
/// that is larger, near 1. Returns the `eps` that gives the scaled row the same result.
#[cold]
fn rescale<T: Real>(cx: &Context<'_>, values: &mut [T], eps: f64) -> Result<f64> {
    let mut size = eps.sqrt();
    for (nth, part) in values.chunks(PART_LEN).enumerate() {
        cx.check_cancel_sometimes(nth)?;
        size = size.max(lanes::fold(part, T::ZERO, T::abs, T::max_ignoring_nan).widen());
    }
    let min_normal = T::min_positive_value().widen();
    let exponent = libm::ilogb(size.clamp(min_normal, min_normal.recip()));
    let factor = libm::scalbn(1.0, -exponent);
    for (nth, part) in values.chunks_mut(PART_LEN).enumerate() {
        cx.check_cancel_sometimes(nth)?;
        for value in part {
            *value = *value * T::from_f64(factor);
        }
    }
    // A constant row gives zeros only while `eps` stays positive.
    let floor = if eps > 0.0 { min_normal } else { 0.0 };
    Ok((eps * factor * factor).max(floor))
}

#[cfg(test)]
mod tests;
