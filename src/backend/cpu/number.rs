//! The four types in which kernels compute.

use bytemuck::Pod;
use num_traits::AsPrimitive;

use crate::tensor::DType;

/// f32, f64, i64 or u64. Conversions are those of `as`, which are also `to_dtype`'s.
pub(super) trait Number:
    Pod
    + Default
    + PartialOrd
    + Send
    + Sync
    + AsPrimitive<u8>
    + AsPrimitive<u16>
    + AsPrimitive<u32>
    + AsPrimitive<u64>
    + AsPrimitive<i8>
    + AsPrimitive<i16>
    + AsPrimitive<i32>
    + AsPrimitive<i64>
    + AsPrimitive<f32>
    + AsPrimitive<f64>
{
    const DTYPE: DType;

    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;

    /// Rounds to f32 toward zero, and sets the last bit if anything was lost. Rounding that to a
    /// narrower float gives what one rounding of `self` would.
    fn to_f32_odd(self) -> f32;
}

/// `exact` is a type that holds both the number and its nearest f32.
macro_rules! number {
    ($number:ty, $dtype:ident, exact $exact:ty) => {
        impl Number for $number {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                value.as_()
            }

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value.as_()
            }

            #[inline(always)]
            fn from_i64(value: i64) -> Self {
                value.as_()
            }

            #[inline(always)]
            fn from_u64(value: u64) -> Self {
                value.as_()
            }

            #[inline(always)]
            fn to_f32_odd(self) -> f32 {
                let nearest: f32 = self.as_();
                let (rounded, exact): ($exact, $exact) = (nearest.as_(), self.as_());
                let (over, under) = (rounded.abs() > exact.abs(), rounded.abs() < exact.abs());
                f32::from_bits((nearest.to_bits() - u32::from(over)) | u32::from(over | under))
            }
        }
    };
}

number!(f32, F32, exact f32);
number!(f64, F64, exact f64);
number!(i64, I64, exact i128);
number!(u64, U64, exact i128);

/// Runs `$body` with `$number` as the Rust type of a [`Compute`](crate::kernel::Compute).
macro_rules! with_number {
    ($compute:expr, |$number:ident| $body:expr) => {
        match $compute {
            $crate::kernel::Compute::F32 => {
                type $number = f32;
                $body
            }
            $crate::kernel::Compute::F64 => {
                type $number = f64;
                $body
            }
            $crate::kernel::Compute::I64 => {
                type $number = i64;
                $body
            }
            $crate::kernel::Compute::U64 => {
                type $number = u64;
                $body
            }
        }
    };
}

pub(super) use with_number;
