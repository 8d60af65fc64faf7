//! Random numbers from Philox4x32-10, with the seed as its key and an element's index as its
//! counter.
//!
//! The four words of output make two fractions. A uniform value uses the first, and a normal value
//! uses both, in the Box-Muller transform.

use std::f64::consts::TAU;

use tenside_core::error::Result;
use tenside_core::kernel::{Distribution, Random, UnaryFn};
use tenside_core::tensor::values_within;

use crate::Cpu;
use crate::kernels::map::Functions;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK_LEN, TILE_LEN, piece, pieces};
use crate::simd::isa::{Isa, vectorized};
use crate::simd::lanes;
use crate::simd::number::with_float;
use crate::simd::real::Real;

pub(crate) fn scratch(_: &Cpu, _: &Random) -> usize {
    0
}

pub(crate) fn run(cx: &Context<'_>, random: &Random) -> Result<()> {
    let isa = cx.isa();
    let dtype = random.output.dtype;
    let count = random.output.count();
    let output = cx.writer(&random.output);
    cx.tiles(count.div_ceil(TILE_LEN), |tile| {
        let mut fractions = [[0.0; CHUNK_LEN]; 2];
        for chunk in pieces(piece(count, TILE_LEN, tile), CHUNK_LEN) {
            let [values, angles] = fractions.each_mut().map(|all| &mut all[..chunk.len()]);
            vectorized!(isa, |_| {
                for (nth, (value, angle)) in values.iter_mut().zip(&mut *angles).enumerate() {
                    let index = chunk.start.wrapping_add(nth) as u64;
                    let words = philox(random.seed, [index as u32, (index >> 32) as u32, 0, 0]);
                    *value = fraction(words[0], words[1]);
                    *angle = fraction(words[2], words[3]);
                }
            });
            match random.distribution {
                Distribution::Uniform { low, high } => {
                    let (min, max) = values_within(dtype, low, high);
                    for value in values.iter_mut() {
                        *value = (low * (1.0 - *value) + high * *value).min(max).max(min);
                    }
                }
                Distribution::Normal { mean, std } => {
                    with_float!(dtype, |T| box_muller::<T>(isa, values, angles));
                    values
                        .iter_mut()
                        .for_each(|value| *value = mean + std * *value);
                }
            }
            // SAFETY: chunks do not overlap.
            unsafe { output.store(chunk.start, values) };
        }
        Ok(())
    })
}

#[inline(always)]
fn philox(key: u64, mut words: [u32; 4]) -> [u32; 4] {
    let mut key = [key as u32, (key >> 32) as u32];
    for _ in 0..10 {
        let first = u64::from(words[0]).wrapping_mul(0xD251_1F53);
        let second = u64::from(words[2]).wrapping_mul(0xCD9E_8D57);
        words = [
            (second >> 32) as u32 ^ words[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ key[1],
            first as u32,
        ];
        key = [
            key[0].wrapping_add(0x9E37_79B9),
            key[1].wrapping_add(0xBB67_AE85),
        ];
    }
    words
}

/// Makes a number in `[0, 1)` from 52 random bits.
#[inline(always)]
fn fraction(high: u32, low: u32) -> f64 {
    let mantissa = (u64::from(high) << 20) | u64::from(low >> 12);
    f64::from_bits(1f64.to_bits() | mantissa) - 1.0
}

fn box_muller<T: Real + Functions>(isa: Isa, values: &mut [f64], angles: &[f64]) {
    let mut stages = [[T::ZERO; CHUNK_LEN]; 3];
    let [given, logs, cosines] = stages.each_mut().map(|all| &mut all[..values.len()]);
    lanes::map_into(isa, values, given, |value| T::from_f64(1.0 - value));
    T::unary(isa, UnaryFn::Log, given, logs);
    lanes::map_into(isa, angles, given, |angle| T::from_f64(TAU * angle));
    T::unary(isa, UnaryFn::Cos, given, cosines);
    for (value, (log, cosine)) in values.iter_mut().zip(logs.iter().zip(&*cosines)) {
        *value = (-2.0 * log.widen()).sqrt() * cosine.widen();
    }
}

#[cfg(test)]
mod tests;
