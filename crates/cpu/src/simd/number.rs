//! The types in which kernels compute.

use std::ops::{Add, Mul};

use bytemuck::Pod;
use num_traits::AsPrimitive;
use tenside_core::tensor::DType;

/// A compute type: f32, f64, i64, u64, or for matmul i32. Conversions work as `as` does, which is
/// also how `to_dtype` works.
pub(crate) trait Number:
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
    const ZERO: Self;
    const ONE: Self;

    /// Adds. Integers wrap.
    fn plus(self, other: Self) -> Self;
    /// Multiplies. Integers wrap.
    fn times(self, other: Self) -> Self;

    /// The larger of the two, or NaN if either is NaN.
    #[inline(always)]
    fn max_or_nan(self, other: Self) -> Self {
        if (self > other) | self.is_nan() {
            self
        } else {
            other
        }
    }

    /// The smaller of the two, or NaN if either is NaN.
    #[inline(always)]
    fn min_or_nan(self, other: Self) -> Self {
        if (self < other) | self.is_nan() {
            self
        } else {
            other
        }
    }

    #[inline(always)]
    #[allow(clippy::eq_op)]
    fn is_nan(self) -> bool {
        self != self
    }

    #[inline(always)]
    fn from_bool(value: bool) -> Self {
        if value { Self::ONE } else { Self::ZERO }
    }

    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;

    /// Rounds to odd: toward zero, with the last bit set if anything was lost. Rounding the result
    /// to a narrower float gives the same as rounding `self` to it directly.
    fn to_f32_odd(self) -> f32;
}

/// Implements [`Number`]. `exact` is a type that can hold both the number and its nearest f32.
macro_rules! number {
    ($number:ty, $dtype:ident, $plus:ident, $times:ident, exact $exact:ty) => {
        impl Number for $number {
            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = 0 as $number;
            const ONE: Self = 1 as $number;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }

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
                let rounded: $exact = nearest.as_();
                let exact: $exact = self.as_();
                let over = rounded.abs() > exact.abs();
                let under = rounded.abs() < exact.abs();
                f32::from_bits((nearest.to_bits() - u32::from(over)) | u32::from(over | under))
            }
        }
    };
}

number!(f32, F32, add, mul, exact f32);
number!(f64, F64, add, mul, exact f64);
number!(i32, I32, wrapping_add, wrapping_mul, exact i64);
number!(i64, I64, wrapping_add, wrapping_mul, exact i128);
number!(u64, U64, wrapping_add, wrapping_mul, exact i128);

/// Runs `$body` with `$number` as the Rust type of a [`Compute`](tenside_core::kernel::Compute).
macro_rules! with_number {
    ($compute:expr, |$number:ident| $body:expr) => {
        match $compute {
            tenside_core::kernel::Compute::F32 => {
                type $number = f32;
                $body
            }
            tenside_core::kernel::Compute::F64 => {
                type $number = f64;
                $body
            }
            tenside_core::kernel::Compute::I64 => {
                type $number = i64;
                $body
            }
            tenside_core::kernel::Compute::U64 => {
                type $number = u64;
                $body
            }
        }
    };
}

/// Like [`with_number!`], with f64 for every float: the type in which long sums are kept.
macro_rules! with_wide {
    ($dtype:expr, |$number:ident| $body:expr) => {
        match tenside_core::kernel::Compute::of($dtype) {
            tenside_core::kernel::Compute::F32 | tenside_core::kernel::Compute::F64 => {
                type $number = f64;
                $body
            }
            tenside_core::kernel::Compute::I64 => {
                type $number = i64;
                $body
            }
            tenside_core::kernel::Compute::U64 => {
                type $number = u64;
                $body
            }
        }
    };
}

/// Like [`with_number!`], for a dtype that holds floats.
macro_rules! with_float {
    ($dtype:expr, |$number:ident| $body:expr) => {
        if $dtype == tenside_core::tensor::DType::F64 {
            type $number = f64;
            $body
        } else {
            type $number = f32;
            $body
        }
    };
}

pub(crate) use {with_float, with_number, with_wide};
