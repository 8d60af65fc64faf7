//! Softmax and the layer norms. A row is staged whole, and crossed two or three times in cache.

use super::context::Scratch;
use super::flat::{Reader, Writer};
use super::isa::vectorized;
use super::number::with_float;
use super::real::Real;
use super::tiling::{lines_per_tile, piece, pieces};
use super::{Context, Cpu, lanes};
use crate::error::Result;
use crate::kernel::{Compute, Operand, RowNorm, RowNormKind};

/// How many elements are summed in the compute type before the sum moves to f64.
const PART: usize = 2048;

pub(super) fn scratch(cpu: &Cpu, norm: &RowNorm) -> usize {
    let len = norm.output.size_from_end(0);
    let tiles = (norm.output.count() / len).div_ceil(lines_per_tile(len));
    let vectors = norm.weight.iter().chain(&norm.bias).count();
    Compute::of(norm.input.dtype).dtype().bytes_for(len) * (cpu.workers(tiles) + vectors)
}

pub(super) fn run(cx: &Context<'_>, norm: &RowNorm) -> Result<()> {
    with_float!(norm.input.dtype, |T| run_in::<T>(cx, norm))
}

fn run_in<T: Real>(cx: &Context<'_>, norm: &RowNorm) -> Result<()> {
    let len = norm.output.size_from_end(0);
    let (rows, group) = (norm.output.count() / len, lines_per_tile(len));
    let stage = |vector: &Operand| -> Result<Scratch<'_, T>> {
        let mut values = cx.scratch(len)?;
        Reader::new(cx, vector).load(0, &mut values);
        Ok(values)
    };
    let weight = norm.weight.as_ref().map(stage).transpose()?;
    let bias = norm.bias.as_ref().map(stage).transpose()?;
    let (input, output) = (Reader::new(cx, &norm.input), Writer::new(cx, &norm.output));
    cx.tiles_with(
        rows.div_ceil(group),
        || cx.scratch::<T>(len),
        |values, tile| {
            for first in piece(rows, group, tile).map(|row| row * len) {
                for (nth, part) in values.chunks_mut(PART).enumerate() {
                    cx.check_sometimes(nth)?;
                    input.load(first + nth * PART, part);
                }
                let Affine { shifts, scale } = match norm.kind {
                    RowNormKind::Softmax => softmax(cx, values)?,
                    RowNormKind::LogSoftmax => log_softmax(cx, values)?,
                    RowNormKind::Layer { eps } => layer(cx, values, eps)?,
                    RowNormKind::Rms { eps } => rms(cx, values, eps)?,
                };
                let (shifts, scale) = (shifts.map(T::from_f64), T::from_f64(scale));
                for (nth, part) in pieces(0..len, PART).enumerate() {
                    cx.check_sometimes(nth)?;
                    let values = &mut values[part.clone()];
                    vectorized!(cx.isa(), |_| {
                        for value in values.iter_mut() {
                            *value = (*value - shifts[0] - shifts[1]) * scale;
                        }
                        for (value, &by) in values.iter_mut().zip(rest(&weight, part.start)) {
                            *value = *value * by;
                        }
                        for (value, &more) in values.iter_mut().zip(rest(&bias, part.start)) {
                            *value = *value + more;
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
fn rest<'v, T: Real>(vector: &'v Option<Scratch<'_, T>>, start: usize) -> &'v [T] {
    vector.as_ref().map_or(&[], |values| &values[start..])
}

/// What remains to be done to a staged row. The shift is in two parts, so that a large one loses
/// nothing of a small one.
struct Affine {
    shifts: [f64; 2],
    scale: f64,
}

/// Sums `$body` over the row, where `$x` is each element.
macro_rules! sum {
    ($cx:ident, $values:ident, |$simd:pat_param, $x:ident| $body:expr) => {{
        let mut total = 0.0;
        for (nth, part) in $values.chunks(PART).enumerate() {
            $cx.check_sometimes(nth)?;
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
        T::or_larger
    ))
}

fn softmax<T: Real>(cx: &Context<'_>, values: &mut [T]) -> Result<Affine> {
    let largest = largest(cx, values);
    for (nth, part) in values.chunks_mut(PART).enumerate() {
        cx.check_sometimes(nth)?;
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
    // Kept apart from the 1 that the largest element gives, a small rest is not rounded away.
    let is_top = |x: T| x - largest == T::ZERO;
    let tops = sum!(cx, values, |_, x| T::from_bool(is_top(x)));
    let rest = sum!(cx, values, |simd, x| (x - largest).exp_in(simd)
        - T::from_bool(is_top(x)));
    Ok(Affine {
        shifts: [largest.widen(), libm::log1p(tops - 1.0 + rest)],
        scale: 1.0,
    })
}

fn layer<T: Real>(cx: &Context<'_>, values: &[T], eps: f64) -> Result<Affine> {
    let len = values.len() as f64;
    let rough = T::from_f64(sum!(cx, values, |_, x| x) / len);
    let fine = sum!(cx, values, |_, x| x - rough) / len;
    let rest = T::from_f64(fine);
    let variance = sum!(cx, values, |_, x| (x - rough - rest) * (x - rough - rest)) / len;
    Ok(Affine {
        shifts: [rough.widen(), fine],
        scale: (variance + eps).sqrt().recip(),
    })
}

fn rms<T: Real>(cx: &Context<'_>, values: &[T], eps: f64) -> Result<Affine> {
    let mean_square = sum!(cx, values, |_, x| x * x) / values.len() as f64;
    Ok(Affine {
        shifts: [0.0; 2],
        scale: (mean_square + eps).sqrt().recip(),
    })
}
