//! A fixed orthogonal transform that behaves like a random rotation, in `O(n log n)` time.

use std::f32::consts::FRAC_1_SQRT_2;

use super::layout::SPAN;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::lanes::fold;

const ROUNDS: usize = 4;

/// Rotates whole spans of values.
///
/// A round flips signs at random, and applies the Walsh-Hadamard transform to the longest power of
/// two at one end. The ends take turns. They may barely overlap, so once both have had a turn, the
/// two halves are mixed.
pub(super) fn rotate(isa: Isa, values: &mut [f32]) {
    let len = values.len();
    let part = 1 << len.ilog2();
    vectorized!(isa, |_| {
        for round in 0..ROUNDS {
            flip_signs(values, round);
            hadamard(&mut values[round % 2 * (len - part)..][..part]);
            if part < len && round % 2 == 1 {
                butterfly(values, FRAC_1_SQRT_2);
            }
        }
    });
}

#[inline(always)]
fn flip_signs(values: &mut [f32], round: usize) {
    for (nth, span) in values.as_chunks_mut::<SPAN>().0.iter_mut().enumerate() {
        let signs = split_mix((nth * ROUNDS + round + 1) as u64);
        let halves = span.as_chunks_mut::<32>().0.iter_mut();
        for (half, signs) in halves.zip([signs as u32, (signs >> 32) as u32]) {
            for (lane, value) in half.iter_mut().enumerate() {
                *value = f32::from_bits(value.to_bits() ^ (signs << lane & 1 << 31));
            }
        }
    }
}

/// The `nth` output of the SplitMix64 generator.
#[inline(always)]
fn split_mix(nth: u64) -> u64 {
    let bits = nth.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}

/// The length is a power of two, and at least a span.
#[inline(always)]
fn hadamard(values: &mut [f32]) {
    let scale = (values.len() as f32).sqrt().recip();
    for span in values.as_chunks_mut::<SPAN>().0 {
        // Six rounds of this one shuffle are the transform of a span, and each of them vectorises.
        for _ in 0..SPAN.ilog2() {
            let old = *span;
            for nth in 0..SPAN / 2 {
                span[nth] = old[2 * nth] + old[2 * nth + 1];
                span[SPAN / 2 + nth] = old[2 * nth] - old[2 * nth + 1];
            }
        }
        for value in span {
            *value *= scale;
        }
    }
    for level in SPAN.ilog2()..values.len().ilog2() {
        for pair in values.chunks_exact_mut(2 << level) {
            butterfly(pair, 1.0);
        }
    }
}

/// Replaces the two halves with their sum and their difference, times `scale`.
#[inline(always)]
fn butterfly(values: &mut [f32], scale: f32) {
    let (low, high) = values.split_at_mut(values.len() / 2);
    let high = high.as_chunks_mut::<32>().0;
    for (low, high) in low.as_chunks_mut::<32>().0.iter_mut().zip(high) {
        let [a, b] = [*low, *high];
        for lane in 0..32 {
            low[lane] = (a[lane] + b[lane]) * scale;
        }
        for lane in 0..32 {
            high[lane] = (a[lane] - b[lane]) * scale;
        }
    }
}

/// Writes the part of `rotated` that lies across `direction`, and returns how much lies along it.
#[inline(always)]
pub(super) fn split(rotated: &[f32], direction: &[f32], across: &mut [f32]) -> f32 {
    let direction = &direction[..rotated.len()];
    for ((product, value), direction) in across.iter_mut().zip(rotated).zip(direction) {
        *product = value * direction;
    }
    let along = fold(across, 0.0, |product| product, |a, b| a + b);
    for ((across, value), direction) in across.iter_mut().zip(rotated).zip(direction) {
        *across = value - along * direction;
    }
    along
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_axes_stay_orthonormal_and_are_spread_like_normal_values() {
        for len in [64, 192, 256, 384, 960, 1088] {
            let axis = |nth: usize| {
                let mut values = vec![0.0; len];
                values[nth] = 1.0;
                let mut portable = values.clone();
                rotate(Isa::Portable, &mut portable);
                rotate(*Isa::available().last().unwrap(), &mut values);
                assert_eq!(values, portable);
                values
            };
            let axes: Vec<_> = (0..len).step_by(7).map(axis).collect();
            for (nth, a) in axes.iter().enumerate() {
                for (other, b) in axes.iter().enumerate() {
                    let dot: f32 = a.iter().zip(b).map(|(a, b)| a * b).sum();
                    assert!((dot - f32::from(nth == other)).abs() < 1e-5);
                }
                // For normal values it is about 0.8, with a standard deviation of 0.21 / √len.
                let spread = a.iter().map(|x| x.abs()).sum::<f32>() / (len as f32).sqrt();
                assert!(
                    (spread - 0.8).abs() < 1.0 / (len as f32).sqrt(),
                    "{spread} at {len}"
                );
            }
        }
    }
}
