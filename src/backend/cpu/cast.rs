//! Converts consecutive elements between their stored bytes and a compute type.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::isa::{Isa, vectorized};
use super::number::Number;
use crate::tensor::DType;

/// How many elements pass through f32 at a time; a multiple of every block's length.
const STAGE: usize = 256;

pub(super) fn decode<T: Number>(isa: Isa, dtype: DType, bytes: &[u8], out: &mut [T]) {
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
        _ if T::DTYPE == DType::F32 => widen(isa, dtype, bytes, cast_slice_mut(out)),
        _ => {
            let mut stage = [0f32; STAGE];
            for (bytes, out) in bytes
                .chunks(dtype.bytes_for(STAGE))
                .zip(out.chunks_mut(STAGE))
            {
                let stage = &mut stage[..out.len()];
                widen(isa, dtype, bytes, stage);
                decode(isa, DType::F32, cast_slice(stage), out);
            }
        }
    }
}

/// `dtype` is plain.
pub(super) fn encode<T: Number>(isa: Isa, dtype: DType, values: &[T], bytes: &mut [u8]) {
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
        _ if T::DTYPE == DType::F32 => halve(isa, dtype, cast_slice(values), bytes),
        _ => {
            let mut stage = [0f32; STAGE];
            for (values, bytes) in values.chunks(STAGE).zip(bytes.chunks_mut(2 * STAGE)) {
                let stage = &mut stage[..values.len()];
                write(isa, values, cast_slice_mut(stage), T::to_f32_odd);
                halve(isa, dtype, stage, bytes);
            }
        }
    }
}

/// Decodes the floats that are narrower than f32.
fn widen(isa: Isa, dtype: DType, bytes: &[u8], out: &mut [f32]) {
    match dtype {
        DType::F16 => cast_slice::<u8, f16>(bytes).convert_to_f32_slice(out),
        DType::Bf16 => read(isa, bytes, out, |x: u16| f32::from_bits(u32::from(x) << 16)),
        _ => unimplemented!("small floats and blocks"),
    }
}

/// Rounds to f16 or bf16.
fn halve(isa: Isa, dtype: DType, values: &[f32], bytes: &mut [u8]) {
    match dtype {
        DType::F16 => cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(values),
        _ => write(isa, values, bytes, |x| half::bf16::from_f32(x).to_bits()),
    }
}

fn read<S: Pod, T>(isa: Isa, bytes: &[u8], out: &mut [T], convert: impl Fn(S) -> T) {
    each(isa, cast_slice(bytes), out, convert);
}

fn write<T: Copy, S: Pod>(isa: Isa, values: &[T], bytes: &mut [u8], convert: impl Fn(T) -> S) {
    each(isa, values, cast_slice_mut(bytes), convert);
}

fn each<A: Copy, B>(isa: Isa, from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    vectorized!(isa, |_| {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = convert(from);
        }
    });
}
