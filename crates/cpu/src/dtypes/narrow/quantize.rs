//! Encodes GGUF's quantised blocks.
//!
//! The types with 32 elements in a block, and q8_k, round as ggml's reference encoders do, so their
//! bytes are the same. For the other K-quants, [`super::fit`] searches for good scales.

use tenside_core::tensor::DType;

use super::bit_planes::write;
use super::blocks::Scheme;
use super::fit::{Fitted, fit_block, furthest_from_zero};
use super::small_floats::HALF;
use crate::simd::isa::{Isa, vectorized};

pub(super) fn encode(isa: Isa, dtype: DType, values: &[f32], bytes: &mut [u8]) {
    let blocks = bytes.chunks_exact_mut(dtype.block_bytes());
    if dtype.block_len() == 32 {
        return vectorized!(isa, |_| {
            for (block, values) in blocks.zip(values.as_chunks().0) {
                encode_block_of_32(dtype, values, block);
            }
        });
    }
    for (block, values) in blocks.zip(values.as_chunks().0) {
        match dtype {
            DType::Q8K => encode_q8_k(values, block),
            _ => pack_k_block(dtype, &fit_block(isa, dtype, values), block),
        }
    }
}

#[inline(always)]
fn put_half(block: &mut [u8], at: usize, value: f32) {
    block[at..at + 2].copy_from_slice(&(HALF.encode(value) as u16).to_le_bytes());
}

#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

#[inline(always)]
fn encode_block_of_32(dtype: DType, values: &[f32; 32], block: &mut [u8]) {
    let scheme = Scheme::of(dtype);
    let end = block.len();
    if scheme.levels == 256 {
        let scale = furthest_from_zero(values).abs() / 127.0;
        let factor = inverse(scale);
        let mut sum = 0;
        for (byte, value) in block[end - 32..].iter_mut().zip(values) {
            let code = (value * factor).round() as i8;
            *byte = code as u8;
            sum += i32::from(code);
        }
        if dtype == DType::Q8_1 {
            put_half(block, 2, sum as f32 * scale);
        }
        return put_half(block, 0, scale);
    }
    let max_code = f32::from(scheme.levels - 1);
    let (scale, offset) = if scheme.has_offsets {
        let min = values.iter().copied().fold(f32::INFINITY, f32::min);
        let max = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        put_half(block, 2, min);
        ((max - min) / max_code, min)
    } else {
        (furthest_from_zero(values) / -scheme.zero(), 0.0)
    };
    put_half(block, 0, scale);
    let factor = inverse(scale);
    let mut codes = [0; 32];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = ((value - offset) * factor + (scheme.zero() + 0.5)).min(max_code) as u8;
    }
    write::<4, 16>(&mut block[end - 16..], 0, &codes);
    if scheme.levels == 32 {
        write::<1, 1>(&mut block[end - 20..end - 16], 4, &codes);
    }
}

fn encode_q8_k(values: &[f32; 256], block: &mut [u8]) {
    let peak = furthest_from_zero(values);
    if peak == 0.0 {
        return block.fill(0);
    }
    let factor = -127.0 / peak;
    let codes = values.map(|value| (value * factor).round_ties_even() as i8);
    block[..4].copy_from_slice(&factor.recip().to_le_bytes());
    block[4..260].copy_from_slice(bytemuck::cast_slice(&codes));
    for (sum, codes) in block[260..].chunks_mut(2).zip(codes.chunks(16)) {
        sum.copy_from_slice(
            &codes
                .iter()
                .copied()
                .map(i16::from)
                .sum::<i16>()
                .to_le_bytes(),
        );
    }
}

fn pack_k_block(dtype: DType, fitted: &Fitted, block: &mut [u8]) {
    let Fitted {
        codes,
        units: [scale, offset],
        steps,
    } = fitted;
    let [scales, offsets] = [0, 1].map(|which| steps.map(|steps| steps[which] as u8));
    match dtype {
        DType::Q2K => {
            for (nth, both) in block[..16].iter_mut().enumerate() {
                *both = scales[nth] | (offsets[nth] << 4);
            }
            write::<2, 32>(&mut block[16..80], 0, codes);
            put_half(block, 80, *scale);
            put_half(block, 82, -offset);
        }
        DType::Q3K => {
            write::<1, 32>(&mut block[..32], 2, codes);
            write::<2, 32>(&mut block[32..96], 0, codes);
            let scales = scales.map(|step| step.wrapping_add(32));
            write::<4, 8>(&mut block[96..104], 0, &scales);
            write::<2, 4>(&mut block[104..108], 4, &scales);
            put_half(block, 108, *scale);
        }
        DType::Q4K | DType::Q5K => {
            put_half(block, 0, *scale);
            put_half(block, 2, -offset);
            for nth in 0..4 {
                block[4 + nth] = scales[nth] | (scales[nth + 4] >> 4 << 6);
                block[8 + nth] = offsets[nth] | (offsets[nth + 4] >> 4 << 6);
                block[12 + nth] = (scales[nth + 4] & 15) | (offsets[nth + 4] << 4);
            }
            if dtype == DType::Q5K {
                write::<1, 32>(&mut block[16..48], 4, codes);
            }
            write::<4, 32>(&mut block[dtype.block_bytes() - 128..], 0, codes);
        }
        _ => {
            write::<4, 64>(&mut block[..128], 0, codes);
            write::<2, 32>(&mut block[128..192], 4, codes);
            block[192..208].copy_from_slice(&scales);
            put_half(block, 208, *scale);
        }
    }
}
