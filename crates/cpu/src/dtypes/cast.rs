//! Converts consecutive elements between their stored bytes and a compute type.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tenside_core::tensor::{DType, Kind};

use super::narrow;
use crate::simd::isa::Isa;
use crate::simd::lanes::map_into;
use crate::simd::number::Number;

/// How many elements are converted by way of f32 at a time; a multiple of every block's length.
const STAGE_LEN: usize = 256;

pub(crate) fn decode<T: Number>(isa: Isa, dtype: DType, bytes: &[u8], out: &mut [T]) {
    match dtype {
        DType::Bool => read(isa, bytes, out, |x: u8| T::from_i64((x != 0).into())),
        DType::U8 => read(isa, bytes, out, |x: u8| T::from_i64(x.into())),
        DType::U16 => read(isa, bytes, out, |x: u16| T::from_i64(x.into())),
        DType::U32 => read(isa, bytes, out, |x: u32| T::from_i64(x.into())),
        DType::U64 => read(isa, bytes, out, T::from_u64),
        DType::I8 => read(isa, bytes, out, |x: i8| T::from_i64(x.into())),
        DType::I16 => read(isa, bytes, out, |x: i16| T::from_i64(x.into())),
        DType::I32 => read(isa, bytes, out, |x: i32| T::from_i64(x.into())),
        DType::I64 => read(isa, bytes, out, T::from_i64),
        DType::F32 => read(isa, bytes, out, T::from_f32),
        DType::F64 => read(isa, bytes, out, T::from_f64),
        _ if T::DTYPE == DType::F32 => narrow::decode(isa, dtype, bytes, cast_slice_mut(out)),
        _ => {
            let mut stage = [0f32; STAGE_LEN];
            for (bytes, out) in bytes
                .chunks(dtype.bytes_for(STAGE_LEN))
                .zip(out.chunks_mut(STAGE_LEN))
            {
                let stage = &mut stage[..out.len()];
                narrow::decode(isa, dtype, bytes, stage);
                decode(isa, DType::F32, cast_slice(stage), out);
            }
        }
    }
}

pub(crate) fn encode<T: Number>(isa: Isa, dtype: DType, values: &[T], bytes: &mut [u8]) {
    match dtype {
        DType::Bool => write(isa, values, bytes, |x| u8::from(x != T::default())),
        DType::U8 => write::<T, u8>(isa, values, bytes, |x| x.as_()),
        DType::U16 => write::<T, u16>(isa, values, bytes, |x| x.as_()),
        DType::U32 => write::<T, u32>(isa, values, bytes, |x| x.as_()),
        DType::U64 => write::<T, u64>(isa, values, bytes, |x| x.as_()),
        DType::I8 => write::<T, i8>(isa, values, bytes, |x| x.as_()),
        DType::I16 => write::<T, i16>(isa, values, bytes, |x| x.as_()),
        DType::I32 => write::<T, i32>(isa, values, bytes, |x| x.as_()),
        DType::I64 => write::<T, i64>(isa, values, bytes, |x| x.as_()),
        DType::F32 => write::<T, f32>(isa, values, bytes, |x| x.as_()),
        DType::F64 => write::<T, f64>(isa, values, bytes, |x| x.as_()),
        _ if T::DTYPE == DType::F32 => narrow::encode(isa, dtype, cast_slice(values), bytes),
        _ => {
            let mut stage = [0f32; STAGE_LEN];
            for (values, bytes) in values
                .chunks(STAGE_LEN)
                .zip(bytes.chunks_mut(dtype.bytes_for(STAGE_LEN)))
            {
                let stage = &mut stage[..values.len()];
                if dtype.kind() == Kind::Block {
                    encode(isa, DType::F32, values, cast_slice_mut(stage));
                } else {
                    write(isa, values, cast_slice_mut(stage), T::to_f32_odd);
                }
                narrow::encode(isa, dtype, stage, bytes);
            }
        }
    }
}

/// The bytes of a plain dtype's highest or lowest value, padded with zeros. For floats that is an
/// infinity.
pub(crate) fn extreme_bits(isa: Isa, dtype: DType, highest: bool) -> [u64; 1] {
    let value = match dtype {
        _ if highest => f64::INFINITY,
        DType::Bool => 0.0,
        _ => f64::NEG_INFINITY,
    };
    let mut bits = [0];
    let bytes = &mut cast_slice_mut(&mut bits)[..dtype.block_bytes()];
    encode(isa, dtype, &[value], bytes);
    bits
}

fn read<S: Pod, T>(isa: Isa, bytes: &[u8], out: &mut [T], convert: impl Fn(S) -> T) {
    map_into(isa, cast_slice(bytes), out, convert);
}

fn write<T: Copy, S: Pod>(isa: Isa, values: &[T], bytes: &mut [u8], convert: impl Fn(T) -> S) {
    map_into(isa, values, cast_slice_mut(bytes), convert);
}
