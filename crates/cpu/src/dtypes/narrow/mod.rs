//! Converts between f32 and the narrower float dtypes: f16, bf16, small floats and quantised
//! blocks.

mod bit_planes;
pub(crate) mod blocks;
mod fit;
mod halves;
mod quantize;
mod small_floats;

use bytemuck::{cast_slice, cast_slice_mut};
use tenside_core::tensor::DType;

use self::small_floats::{E2M1, E4M3, E5M2};
use crate::simd::isa::Isa;
use crate::simd::lanes::map_into;

pub(crate) fn decode(isa: Isa, dtype: DType, bytes: &[u8], out: &mut [f32]) {
    match dtype {
        DType::F16 => halves::decode_f16(isa, cast_slice(bytes), out),
        DType::Bf16 => map_into(isa, cast_slice(bytes), out, halves::decode_bf16),
        DType::F8E4M3 => map_into(isa, bytes, out, |code| E4M3.decode(code.into())),
        DType::F8E5M2 => map_into(isa, bytes, out, |code| E5M2.decode(code.into())),
        DType::F4E2M1 => map_into(isa, bytes, out.as_chunks_mut().0, |pair| {
            [
                E2M1.decode((pair & 15).into()),
                E2M1.decode((pair >> 4).into()),
            ]
        }),
        _ => blocks::decode(isa, dtype, bytes, out),
    }
}

pub(crate) fn encode(isa: Isa, dtype: DType, values: &[f32], bytes: &mut [u8]) {
    match dtype {
        DType::F16 => halves::encode_f16(isa, values, cast_slice_mut(bytes)),
        DType::Bf16 => map_into(isa, values, cast_slice_mut(bytes), halves::encode_bf16),
        DType::F8E4M3 => map_into(isa, values, bytes, |value| E4M3.encode(value) as u8),
        DType::F8E5M2 => map_into(isa, values, bytes, |value| E5M2.encode(value) as u8),
        DType::F4E2M1 => map_into(isa, values.as_chunks().0, bytes, |[low, high]| {
            (E2M1.encode(low) | (E2M1.encode(high) << 4)) as u8
        }),
        _ => quantize::encode(isa, dtype, values, bytes),
    }
}

/// The value at which a conversion to `dtype` clamps, if it is one that saturates only on request.
pub(crate) fn saturation_limit(dtype: DType) -> Option<f32> {
    match dtype {
        DType::F8E4M3 => Some(E4M3.largest()),
        DType::F8E5M2 => Some(E5M2.largest()),
        _ => None,
    }
}
