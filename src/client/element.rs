//! The Rust types whose slices are a tensor's bytes.

use crate::proto::Dtype;

mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {}
}

/// A number that a plain dtype stores: an integer, `f32`, `f64`, or `half`'s `f16` or `bf16`.
pub trait Element: sealed::Sealed {
    /// The dtype that stores it.
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($number:ty = $dtype:ident),+) => {$(
        impl sealed::Sealed for $number {}

        impl Element for $number {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )+};
}

elements!(
    u8 = U8,
    u16 = U16,
    u32 = U32,
    u64 = U64,
    i8 = I8,
    i16 = I16,
    i32 = I32,
    i64 = I64
);
elements!(half::f16 = F16, half::bf16 = Bf16, f32 = F32, f64 = F64);
