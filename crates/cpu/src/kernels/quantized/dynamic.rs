//! Quantises floats in two passes: one finds their range, and one writes the codes.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};

use tenside_core::error::Result;
use tenside_core::kernel::{DynamicQuantize, Rounding};
use tenside_core::tensor::DType;

use super::codes::{CodeSimd, Limits, vector};
use super::finish::{elements, store_strip, whole_strip};
use super::micro::STRIP_LEN;
use crate::runtime::context::Context;
use crate::runtime::tiling::{TILE_LEN, piece};
use crate::simd::isa::vectorized;

/// A tile is short, so that a thread reads what it has just written as the result of another kernel.
const LEN: usize = TILE_LEN / 4;
/// With such a scale, a division by way of the reciprocal neither overflows nor underflows.
const USUAL_SCALES: RangeInclusive<f32> = 1e-18..=1e18;

pub(crate) fn run(cx: &Context<'_>, kernel: &DynamicQuantize) -> Result<()> {
    let input: &[f32] = elements(cx, &kernel.input);
    let [low, high] = range(cx, input)?;
    let span = high - low;
    let scale = match span {
        0.0 => 1.0,
        _ if span.is_nan() => f32::NAN,
        _ => span / 255.0,
    };
    let zero_point = (0.0 - low / scale).round_ties_even() as u8;
    // SAFETY: no tile is running.
    unsafe {
        cx.writer(&kernel.scale).store(0, &[scale]);
        cx.writer(&kernel.zero_point).store_bits(0, &[zero_point]);
    }
    let rounding = Rounding {
        min_steps: -i16::from(zero_point),
        max_steps: 255 - i16::from(zero_point),
        zero_point: zero_point.into(),
    };
    let limits = Limits::new(rounding, DType::U8);
    let output = cx.writer(&kernel.codes);
    cx.tiles(input.len().div_ceil(LEN), |tile| {
        let part = piece(input.len(), LEN, tile);
        // SAFETY: tiles do not overlap.
        let codes = unsafe { output.direct_bits::<u8>(part.start, part.len()) };
        let codes = codes.expect("the codes are contiguous");
        vectorized!(cx.isa(), |simd| quantize(
            simd,
            &input[part],
            scale,
            limits,
            codes
        ));
        Ok(())
    })
}

#[inline(always)]
fn quantize<S: CodeSimd>(simd: S, values: &[f32], scale: f32, limits: Limits, codes: &mut [u8]) {
    let may_multiply = S::HAS_FMA && USUAL_SCALES.contains(&scale);
    let reciprocal = simd.splat_f32s(scale.recip());
    let negative = simd.splat_f32s(-scale);
    let mut first = 0;
    while first < values.len() {
        let padded;
        let strip = match values[first..].first_chunk::<STRIP_LEN>() {
            Some(whole) => whole,
            None => {
                padded = whole_strip(&values[first..]);
                &padded
            }
        };
        let results = match may_multiply {
            // The first correction brings the quotient within one unit in the last place. By
            // Markstein's theorem, the second then gives what a division would, in less time.
            true => simd.codes(
                &limits,
                #[inline(always)]
                |nth| {
                    let value = vector(strip, nth);
                    let mut quotient = simd.mul_f32s(value, reciprocal);
                    for _ in 0..2 {
                        let remainder = simd.mul_add_f32s(quotient, negative, value);
                        quotient = simd.mul_add_f32s(remainder, reciprocal, quotient);
                    }
                    quotient
                },
            ),
            false => simd.codes(
                &limits,
                #[inline(always)]
                |nth| simd.div_f32s(vector(strip, nth), simd.splat_f32s(scale)),
            ),
        };
        store_strip(results, &mut codes[first..]);
        first += STRIP_LEN;
    }
}

/// The lowest and the highest of the values and zero. If a value is NaN, so is one of the two.
///
/// As signed integers, the bits of positive floats come last and in order of magnitude. As unsigned
/// ones, the bits of negative floats do.
fn range(cx: &Context<'_>, values: &[f32]) -> Result<[f32; 2]> {
    let lowest = AtomicU32::new((-0f32).to_bits());
    let highest = AtomicI32::new(0);
    cx.tiles(values.len().div_ceil(LEN), |tile| {
        let part = &values[piece(values.len(), LEN, tile)];
        let (low, high) = vectorized!(cx.isa(), |_| {
            part.iter().fold((0, 0), |(low, high): (u32, i32), value| {
                let bits = value.to_bits();
                (low.max(bits), high.max(bits.cast_signed()))
            })
        });
        lowest.fetch_max(low, Relaxed);
        highest.fetch_max(high, Relaxed);
        Ok(())
    })?;
    Ok([lowest.into_inner(), highest.into_inner().cast_unsigned()].map(f32::from_bits))
}
