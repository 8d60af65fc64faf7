//! Converts between f32 and the two 16-bit floats, f16 and bf16.

use super::small_floats::HALF;
use crate::simd::isa::Isa;
use crate::simd::lanes::map_into;

#[inline(always)]
pub(super) fn decode_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub(super) fn encode_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF).wrapping_add((bits >> 16) & 1);
    (if value.is_nan() {
        bits | 0x40_0000
    } else {
        rounded
    } >> 16) as u16
}

pub(super) fn decode_f16(isa: Isa, bits: &[u16], out: &mut [f32]) {
    let done = match isa {
        // SAFETY: both variants carry proof of AVX and F16C.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(..) | Isa::Avx512(..) => unsafe { x86::decode_eights(bits, out) },
        _ => 0,
    };
    map_into(isa, &bits[done..], &mut out[done..], |bits| {
        HALF.decode(bits.into())
    });
}

pub(super) fn encode_f16(isa: Isa, values: &[f32], bits: &mut [u16]) {
    let done = match isa {
        // SAFETY: both variants carry proof of AVX and F16C.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(..) | Isa::Avx512(..) => unsafe { x86::encode_eights(values, bits) },
        _ => 0,
    };
    map_into(isa, &values[done..], &mut bits[done..], |value| {
        HALF.encode(value) as u16
    });
}

/// Each function converts whole groups of eight, and returns how many elements that was.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    #[target_feature(enable = "avx,f16c")]
    pub(super) fn decode_eights(bits: &[u16], out: &mut [f32]) -> usize {
        for (&bits, out) in bits
            .as_chunks::<8>()
            .0
            .iter()
            .zip(out.as_chunks_mut::<8>().0)
        {
            *out = cast(_mm256_cvtph_ps(cast(bits)));
        }
        bits.len() & !7
    }

    #[target_feature(enable = "avx,f16c")]
    pub(super) fn encode_eights(values: &[f32], bits: &mut [u16]) -> usize {
        for (&values, bits) in values
            .as_chunks::<8>()
            .0
            .iter()
            .zip(bits.as_chunks_mut::<8>().0)
        {
            *bits = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)));
        }
        values.len() & !7
    }
}
