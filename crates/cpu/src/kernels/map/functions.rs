//! Each elementwise function over a slice, for each compute type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use num_traits::Float;
use tenside_core::kernel::{BinaryFn, UnaryFn};

use crate::simd::isa::{Isa, vectorized};
use crate::simd::math;
use crate::simd::number::Number;

pub(crate) trait Functions: Number {
    fn unary(isa: Isa, function: UnaryFn, x: &[Self], out: &mut [Self]);
    fn binary(isa: Isa, function: BinaryFn, a: &[Self], b: &[Self], out: &mut [Self]);
}

/// Sets each element of `$out` to `$body`, in which each named slice stands for its matching
/// element.
macro_rules! each {
    ($isa:ident, $out:ident, $x:ident => $body:expr) => {
        each!($isa, $out, |_| $x => $body)
    };
    ($isa:ident, $out:ident, |$simd:pat_param| $x:ident => $body:expr) => {
        vectorized!($isa, |$simd| {
            for (out, &$x) in $out.iter_mut().zip($x) {
                *out = $body;
            }
        })
    };
    ($isa:ident, $out:ident, $a:ident, $b:ident => $body:expr) => {
        vectorized!($isa, |_| {
            for (out, (&$a, &$b)) in $out.iter_mut().zip($a.iter().zip($b)) {
                *out = $body;
            }
        })
    };
}

/// The functions that are the same for every type.
fn binary_for_any_type<T: Number>(isa: Isa, function: BinaryFn, a: &[T], b: &[T], out: &mut [T]) {
    match function {
        BinaryFn::Add => each!(isa, out, a, b => a.plus(b)),
        BinaryFn::Multiply => each!(isa, out, a, b => a.times(b)),
        BinaryFn::Maximum => each!(isa, out, a, b => a.max_or_nan(b)),
        BinaryFn::Minimum => each!(isa, out, a, b => a.min_or_nan(b)),
        BinaryFn::Equal => each!(isa, out, a, b => T::from_bool(a == b)),
        BinaryFn::NotEqual => each!(isa, out, a, b => T::from_bool(a != b)),
        BinaryFn::Less => each!(isa, out, a, b => T::from_bool(a < b)),
        BinaryFn::LessEqual => each!(isa, out, a, b => T::from_bool(a <= b)),
        BinaryFn::And => each!(isa, out, a, b => T::from_bool((a != T::ZERO) & (b != T::ZERO))),
        BinaryFn::Or => each!(isa, out, a, b => T::from_bool((a != T::ZERO) | (b != T::ZERO))),
        BinaryFn::Xor => each!(isa, out, a, b => T::from_bool((a != T::ZERO) ^ (b != T::ZERO))),
        _ => unreachable!("{function:?} is not defined for {}", T::DTYPE),
    }
}

macro_rules! float_functions {
    ($float:ident, $elementary:ident, $pow:ident) => {
        impl Functions for $float {
            fn unary(isa: Isa, function: UnaryFn, x: &[Self], out: &mut [Self]) {
                match function {
                    UnaryFn::Negative => each!(isa, out, x => -x),
                    UnaryFn::Abs => each!(isa, out, x => x.abs()),
                    UnaryFn::Sign => each!(isa, out, x => if x == 0.0 { 0.0 } else { x.signum() }),
                    UnaryFn::IsFinite => each!(isa, out, x => Self::from_bool(x.is_finite())),
                    UnaryFn::Sqrt => each!(isa, out, x => x.sqrt()),
                    UnaryFn::Rsqrt => each!(isa, out, x => x.sqrt().recip()),
                    UnaryFn::Reciprocal => each!(isa, out, x => x.recip()),
                    UnaryFn::Floor => each!(isa, out, x => x.floor()),
                    UnaryFn::Ceil => each!(isa, out, x => x.ceil()),
                    UnaryFn::Round => each!(isa, out, x => x.round_ties_even()),
                    _ => $elementary(isa, function, x, out),
                }
            }

            fn binary(isa: Isa, function: BinaryFn, a: &[Self], b: &[Self], out: &mut [Self]) {
                match function {
                    BinaryFn::Subtract => each!(isa, out, a, b => a - b),
                    BinaryFn::Divide => each!(isa, out, a, b => a / b),
                    BinaryFn::DivideByWide => each!(isa, out, a, b => divide_by_wide(a, b)),
                    BinaryFn::FloorDivide => {
                        each!(isa, out, a, b => floor_divide(a.into(), b.into()) as Self)
                    }
                    BinaryFn::Remainder => {
                        each!(isa, out, a, b => remainder(a.into(), b.into()) as Self)
                    }
                    BinaryFn::Fmod => each!(isa, out, a, b => a % b),
                    BinaryFn::Pow => $pow(isa, a, b, out),
                    BinaryFn::Atan2 => {
                        each!(isa, out, a, b => libm::atan2(a.into(), b.into()) as Self)
                    }
                    _ => binary_for_any_type(isa, function, a, b, out),
                }
            }
        }
    };
}

float_functions!(f32, elementary_f32, pow_f32);
float_functions!(f64, elementary_f64, pow_f64);

fn elementary_f32(isa: Isa, function: UnaryFn, x: &[f32], out: &mut [f32]) {
    match function {
        UnaryFn::Exp => each!(isa, out, |simd| x => math::exp(simd, x)),
        UnaryFn::Expm1 => each!(isa, out, |simd| x => math::expm1(simd, x)),
        UnaryFn::Log => each!(isa, out, |simd| x => math::log(simd, x)),
        UnaryFn::Log1p => each!(isa, out, |simd| x => math::log1p(simd, x)),
        UnaryFn::Tanh => each!(isa, out, |simd| x => math::tanh(simd, x)),
        UnaryFn::Erf => each!(isa, out, |simd| x => math::erf(simd, x)),
        UnaryFn::Sigmoid => each!(isa, out, |simd| x => math::sigmoid(simd, x)),
        UnaryFn::Silu => each!(isa, out, |simd| x => math::silu(simd, x)),
        UnaryFn::Gelu => each!(isa, out, |simd| x => math::gelu(simd, x)),
        UnaryFn::GeluTanh => each!(isa, out, |simd| x => math::gelu_tanh(simd, x)),
        UnaryFn::Sin => {
            each!(isa, out, |simd| x => math::sin(simd, x));
            redo_large_angles(isa, x, out, libm::sinf);
        }
        UnaryFn::Cos => {
            each!(isa, out, |simd| x => math::cos(simd, x));
            redo_large_angles(isa, x, out, libm::cosf);
        }
        _ => {
            let function = scalar_function(function);
            for (out, &x) in out.iter_mut().zip(x) {
                *out = function(x.into()) as f32;
            }
        }
    }
}

fn redo_large_angles(isa: Isa, x: &[f32], out: &mut [f32], function: fn(f32) -> f32) {
    let all_small = vectorized!(isa, |_| x
        .iter()
        .fold(true, |all, &x| all & math::is_small_angle(x)));
    if !all_small {
        let large = out
            .iter_mut()
            .zip(x)
            .filter(|(_, x)| !math::is_small_angle(**x));
        large.for_each(|(out, &x)| *out = function(x));
    }
}

fn pow_f32(isa: Isa, a: &[f32], b: &[f32], out: &mut [f32]) {
    each!(isa, out, a, b => math::pow(a, b));
    for (out, (&a, &b)) in out.iter_mut().zip(a.iter().zip(b)) {
        if !math::is_ordinary_power(a, b) {
            *out = libm::powf(a, b);
        }
    }
}

fn elementary_f64(_: Isa, function: UnaryFn, x: &[f64], out: &mut [f64]) {
    let function = scalar_function(function);
    for (out, &x) in out.iter_mut().zip(x) {
        *out = function(x);
    }
}

/// An elementary function of one f64. An f32 uses it too, where there is no vectorised form.
fn scalar_function(function: UnaryFn) -> fn(f64) -> f64 {
    fn sigmoid(x: f64) -> f64 {
        let e = libm::exp(-x.abs());
        (if x < 0.0 { e } else { 1.0 }) / (1.0 + e)
    }
    match function {
        UnaryFn::Exp => libm::exp,
        UnaryFn::Expm1 => libm::expm1,
        UnaryFn::Log => libm::log,
        UnaryFn::Log1p => libm::log1p,
        UnaryFn::Sin => libm::sin,
        UnaryFn::Cos => libm::cos,
        UnaryFn::Tan => libm::tan,
        UnaryFn::Asin => libm::asin,
        UnaryFn::Acos => libm::acos,
        UnaryFn::Atan => libm::atan,
        UnaryFn::Sinh => libm::sinh,
        UnaryFn::Cosh => libm::cosh,
        UnaryFn::Tanh => libm::tanh,
        UnaryFn::Asinh => libm::asinh,
        // libm gives a number for some negative arguments.
        UnaryFn::Acosh => |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) },
        UnaryFn::Atanh => libm::atanh,
        UnaryFn::Erf => libm::erf,
        UnaryFn::Sigmoid => sigmoid,
        UnaryFn::Silu => |x| math::gated(x, sigmoid(x)),
        UnaryFn::Gelu => |x| math::gated(0.5 * x, libm::erfc(-x * FRAC_1_SQRT_2)),
        UnaryFn::GeluTanh => |x| {
            let inner = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (1.0 + 0.044_715 * x * x);
            math::gated(x, sigmoid(inner))
        },
        _ => unreachable!("{function:?} is handled by `Functions::unary`"),
    }
}

fn pow_f64(isa: Isa, a: &[f64], b: &[f64], out: &mut [f64]) {
    each!(isa, out, a, b => libm::pow(a, b));
}

#[inline(always)]
fn divide_by_wide<T: Float>(a: T, b: T) -> T {
    let min_normal = T::min_positive_value();
    let is_huge = b < -(T::one() + T::one());
    let scale = if is_huge {
        min_normal
    } else {
        min_normal.recip()
    };
    a * (if b < T::zero() { scale } else { T::one() }) / b.abs()
}

/// The remainder of a floored division, which has the sign of `b`.
fn remainder(a: f64, b: f64) -> f64 {
    let truncated = a % b;
    if truncated == 0.0 {
        0f64.copysign(b)
    } else if (truncated < 0.0) != (b < 0.0) {
        truncated + b
    } else {
        truncated
    }
}

/// The floor of the exact quotient, which may be less than the floor of the rounded quotient.
fn floor_divide(a: f64, b: f64) -> f64 {
    if b == 0.0 {
        return a / b;
    }
    let truncated = a % b;
    let overshoots = truncated != 0.0 && (truncated < 0.0) != (b < 0.0);
    let quotient = ((a - truncated) / b).round() - f64::from(overshoots);
    if quotient == 0.0 {
        0f64.copysign(a / b)
    } else {
        quotient
    }
}

macro_rules! integer_functions {
    ($integer:ident, $is_negative:expr) => {
        impl Functions for $integer {
            fn unary(isa: Isa, function: UnaryFn, x: &[Self], out: &mut [Self]) {
                match function {
                    UnaryFn::Negative => each!(isa, out, x => x.wrapping_neg()),
                    UnaryFn::Abs => {
                        each!(isa, out, x => if $is_negative(x) { x.wrapping_neg() } else { x })
                    }
                    UnaryFn::Sign => {
                        each!(isa, out, x => if $is_negative(x) { !0 } else { (x != 0).into() })
                    }
                    UnaryFn::IsFinite => out.fill(1),
                    _ => unreachable!("{function:?} is defined only for floats"),
                }
            }

            fn binary(isa: Isa, function: BinaryFn, a: &[Self], b: &[Self], out: &mut [Self]) {
                // The floored quotient and its remainder.
                let divide = |a: Self, b: Self| {
                    if b == 0 {
                        return (0, 0);
                    }
                    let quotient = a.wrapping_div(b);
                    let rest = a.wrapping_rem(b);
                    if rest != 0 && $is_negative(rest) != $is_negative(b) {
                        return (quotient - 1, rest + b);
                    }
                    (quotient, rest)
                };
                let pow = |base: Self, exponent: Self| {
                    let is_unit = base == 1 || base == !0;
                    let size = wrapping_pow(base as u64, exponent as u64) as Self;
                    if $is_negative(exponent) && !is_unit { 0 } else { size }
                };
                let count = |shift: Self| (shift as u64).min(64) as u32;
                match function {
                    BinaryFn::Subtract => each!(isa, out, a, b => a.wrapping_sub(b)),
                    BinaryFn::FloorDivide => each!(isa, out, a, b => divide(a, b).0),
                    BinaryFn::Remainder => each!(isa, out, a, b => divide(a, b).1),
                    BinaryFn::Fmod => each!(isa, out, a, b => a.checked_rem(b).unwrap_or(0)),
                    BinaryFn::Pow => each!(isa, out, a, b => pow(a, b)),
                    BinaryFn::BitwiseAnd => each!(isa, out, a, b => a & b),
                    BinaryFn::BitwiseOr => each!(isa, out, a, b => a | b),
                    BinaryFn::BitwiseXor => each!(isa, out, a, b => a ^ b),
                    BinaryFn::ShiftLeft => each!(isa, out, a, b => a.unbounded_shl(count(b))),
                    BinaryFn::ShiftRight => each!(isa, out, a, b => a.unbounded_shr(count(b))),
                    _ => binary_for_any_type(isa, function, a, b, out),
                }
            }
        }
    };
}

integer_functions!(i64, i64::is_negative);
integer_functions!(u64, |_: u64| false);

fn wrapping_pow(base: u64, exponent: u64) -> u64 {
    let low = base.wrapping_pow(exponent as u32);
    match (exponent >> 32) as u32 {
        0 => low,
        high => low.wrapping_mul(
            base.wrapping_pow(1 << 16)
                .wrapping_pow(1 << 16)
                .wrapping_pow(high),
        ),
    }
}
