//! Elementary functions of f32, without branches so that loops over them vectorise.
//!
//! Each keeps its relative accuracy near zero; the tests give the bounds. Where `exp` would give a
//! subnormal it gives 0, because computing with subnormals is many times slower.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use std::f64::consts as wide;

use num_traits::Float;
use pulp::Simd;

/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
/// Adding this rounds a small float to an integer, and leaves that integer in the sum's low bits.
const ROUND: f32 = 12_582_912.0;
/// Below this, eˣ is subnormal.
const LOWEST: f32 = -87.33;
const ROUND_WIDE: f64 = 6_755_399_441_055_744.0;

/// `a * b + c`, as one fused operation on every instruction set but the portable one.
#[inline(always)]
pub(crate) fn fma<S: Simd, T: Float>(_: S, a: T, b: T, c: T) -> T {
    if S::IS_SCALAR {
        a * b + c
    } else {
        a.mul_add(b, c)
    }
}

/// Evaluates a polynomial. The first coefficient is the constant term.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for index in (0..N - 1).rev() {
        sum = fma(simd, sum, x, coefficients[index]);
    }
    sum
}

#[inline(always)]
fn wide_polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    let mut sum = coefficients[N - 1];
    for index in (0..N - 1).rev() {
        sum = sum * x + coefficients[index];
    }
    sum
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

/// `n` and `m` such that eˣ is 2ⁿ(1 + m).
#[inline(always)]
fn split_exp<S: Simd>(simd: S, x: f32) -> (i32, f32) {
    let shifted = fma(simd, x, LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = fma(simd, n, -LN_2[1], fma(simd, n, -LN_2[0], x));
    let taylor = [1. / 2., 1. / 6., 1. / 24., 1. / 120., 1. / 720., 1. / 5040.];
    let m = fma(simd, r * r, polynomial(simd, r, taylor), r);
    (shifted.to_bits().wrapping_sub(ROUND.to_bits()) as i32, m)
}

#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    let (n, m) = split_exp(simd, x.clamp(LOWEST, 89.0));
    // 2¹²⁸ overflows f32, so the power is applied in two halves.
    let y = (1.0 + m) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1));
    if x < LOWEST { 0.0 } else { y }
}

/// eˣ for an `x` that is not positive, in fewer steps than [`exp`] and with a little more error.
#[inline(always)]
pub(crate) fn softmax_exp<S: Simd>(simd: S, x: f32) -> f32 {
    let (fraction, power) = short_exp(simd, if x < LOWEST { LOWEST } else { x });
    fraction * power
}

/// Two factors of eˣ, for `x` from [`LOWEST`] to 0. The first is above 1, and the second is a power
/// of two or, below about -87, zero. So their product is never subnormal.
#[inline(always)]
fn short_exp<S: Simd>(simd: S, x: f32) -> (f32, f32) {
    // The sum's low bits are then the exponent field of 2ⁿ⁻¹.
    const BIASED: f32 = ROUND + 126.0;
    let shifted = fma(simd, x, LOG2_E, BIASED);
    let n = shifted - BIASED;
    let r = match S::IS_SCALAR {
        true => x - n * LN_2[0] - n * LN_2[1],
        false => n.mul_add(-std::f32::consts::LN_2, x),
    };
    // 2eʳ, fitted for relative error.
    let fit = [
        2.0,
        1.999_999_4,
        0.999_982_95,
        0.333_352_74,
        0.083_796_196,
        0.016_580_567,
    ];
    (
        polynomial(simd, r, fit),
        f32::from_bits(shifted.to_bits() << 23),
    )
}

#[inline(always)]
pub(crate) fn expm1<S: Simd>(simd: S, x: f32) -> f32 {
    let (n, m) = split_exp(simd, x.clamp(-20.0, 89.0));
    let half = power_of_two(n.wrapping_sub(1));
    let y = 2.0 * fma(simd, half, m, half - 0.5);
    if x.abs() < 1e-20 { x } else { y }
}

/// `n` and `m` such that a positive `x` is 2ⁿm, with `m` between √½ and √2.
#[inline(always)]
fn split_log(x: f32) -> (f32, f32) {
    let tiny = x < f32::MIN_POSITIVE;
    let bits = (x * if tiny { 8_388_608.0 } else { 1.0 }).to_bits() as i32;
    let n = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(bits.wrapping_sub(n << 23) as u32);
    (n as f32 - if tiny { 23.0 } else { 0.0 }, m)
}

#[inline(always)]
pub(crate) fn log<S: Simd>(simd: S, x: f32) -> f32 {
    let (n, m) = split_log(x);
    // ln m = 2 atanh s
    let s = (m - 1.0) / (m + 1.0);
    let series = polynomial(simd, s * s, [2., 2. / 3., 2. / 5., 2. / 7., 2. / 9.]);
    let y = fma(simd, n, LN_2[0], fma(simd, n, LN_2[1], s * series));
    let y = if x < f32::INFINITY { y } else { x };
    let y = if x == 0.0 { f32::NEG_INFINITY } else { y };
    if x < 0.0 { f32::NAN } else { y }
}

#[inline(always)]
pub(crate) fn log1p<S: Simd>(simd: S, x: f32) -> f32 {
    // The quotient corrects for the rounding error of the sum.
    let sum = 1.0 + x;
    let y = log(simd, sum) * (x / (sum - 1.0));
    if (sum == 1.0) | (sum == f32::INFINITY) {
        x
    } else {
        y
    }
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: f32) -> f32 {
    let e = expm1(simd, 2.0 * x.abs().clamp(0.0, 10.0));
    (e / (e + 2.0)).copysign(x)
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(simd: S, x: f32) -> f32 {
    let below = -x.abs();
    let (n, m) = split_exp(simd, if below < LOWEST { LOWEST } else { below });
    let power = if below < LOWEST { 0.0 } else { power_of_two(n) };
    let e = fma(simd, m, power, power);
    (if x < 0.0 { e } else { 1.0 }) / (1.0 + e)
}

/// `x * gate`, for a gate that tends to 0 as `x` tends to -infinity. There it gives 0, not NaN.
#[inline(always)]
pub(crate) fn gated<T: Float>(x: T, gate: T) -> T {
    let lowest = T::min_value();
    (if lowest > x { lowest } else { x }) * gate
}

#[inline(always)]
pub(crate) fn silu<S: Simd>(simd: S, x: f32) -> f32 {
    gated(x, sigmoid(simd, x))
}

/// erfc x / e^(-x²) for `x` of 0 or more, by a polynomial fitted for relative error.
#[inline(always)]
fn scaled_erfc<S: Simd>(simd: S, x: f32) -> f32 {
    let fit = [
        0.225_626_27,
        0.226_576_06,
        0.200_956_57,
        0.196_969_27,
        0.071_497_24,
        0.099_740_81,
        0.073_836_17,
        -0.135_469_9,
        0.040_267_568,
    ];
    let t = 1.0 / fma(simd, x, 0.4, 1.0);
    t * polynomial(simd, t, fit)
}

#[inline(always)]
pub(crate) fn erf<S: Simd>(simd: S, x: f32) -> f32 {
    let taylor = [1., -1. / 3., 1. / 10., -1. / 42., 1. / 216., -1. / 1320.];
    let near = x * FRAC_2_SQRT_PI * polynomial(simd, x * x, taylor);
    let far = 1.0 - exp(simd, -x * x) * scaled_erfc(simd, x.abs());
    if x.abs() < 0.5 { near } else { far.copysign(x) }
}

#[inline(always)]
pub(crate) fn gelu<S: Simd>(simd: S, x: f32) -> f32 {
    // Here the exponential is 0.
    const FARTHEST: f32 = 13.21;
    let a = if x.abs() < FARTHEST {
        x.abs()
    } else {
        FARTHEST
    };
    // The normal distribution's tail beyond `a` is e^(-a²/2) times this fitted ratio.
    let above = polynomial(simd, a, [0.5, 0.351_895_9, 0.113_601_2, 0.015_600_009]);
    let below = polynomial(
        simd,
        a,
        [1.0, 1.501_671_8, 0.925_418_44, 0.284_481_05, 0.039_110_757],
    );
    let (fraction, power) = short_exp(simd, -0.5 * a * a);
    let rectified = if x < -0.0 { -0.0 } else { x };
    fma(simd, -(a * above / below), fraction * power, rectified)
}

#[inline(always)]
pub(crate) fn gelu_tanh<S: Simd>(simd: S, x: f32) -> f32 {
    let scale = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let inner = scale * x * fma(simd, x * x, 0.044_715, 1.0);
    gated(x, sigmoid(simd, inner))
}

/// Whether [`sin`] and [`cos`] are accurate for `x`.
#[inline(always)]
pub(crate) fn is_small_angle(x: f32) -> bool {
    x.abs() < 1e5
}

/// sin(x + phase·π)
#[inline(always)]
fn shifted_sin<S: Simd>(simd: S, x: f32, phase: f64) -> f32 {
    // π in two parts, the first of 33 bits.
    const PI: [f64; 2] = [3.141_592_653_468_251_2, 1.215_420_101_301_238_4e-10];
    let shifted = (f64::from(x) * wide::FRAC_1_PI + phase) + ROUND_WIDE;
    let turns = (shifted - ROUND_WIDE) - phase;
    let r = ((f64::from(x) - turns * PI[0]) - turns * PI[1]) as f32;
    let taylor = [
        1.,
        -1. / 6.,
        1. / 120.,
        -1. / 5040.,
        1. / 362_880.,
        -1. / 39_916_800.,
        1. / 6_227_020_800.,
    ];
    let y = r * polynomial(simd, r * r, taylor);
    f32::from_bits(y.to_bits() ^ ((shifted.to_bits() as u32) << 31)).clamp(-1.0, 1.0)
}

#[inline(always)]
pub(crate) fn sin<S: Simd>(simd: S, x: f32) -> f32 {
    shifted_sin(simd, x, 0.0)
}

#[inline(always)]
pub(crate) fn cos<S: Simd>(simd: S, x: f32) -> f32 {
    shifted_sin(simd, x, 0.5)
}

/// Whether [`pow`] is accurate for these arguments.
#[inline(always)]
pub(crate) fn is_ordinary_power(base: f32, exponent: f32) -> bool {
    (base != 0.0) & (base.abs() < f32::INFINITY) & (exponent.abs() < 1e6)
}

/// Works in f64, so that a power that f32 can hold comes out exactly.
#[inline(always)]
pub(crate) fn pow(base: f32, exponent: f32) -> f32 {
    let (n, m) = split_log(base.abs());
    let s = (f64::from(m) - 1.0) / (f64::from(m) + 1.0);
    let atanh = [
        2.,
        2. / 3.,
        2. / 5.,
        2. / 7.,
        2. / 9.,
        2. / 11.,
        2. / 13.,
        2. / 15.,
    ];
    let log2 = f64::from(n) + s * wide_polynomial(s * s, atanh) * wide::LOG2_E;
    let wanted = (log2 * f64::from(exponent)).clamp(-200.0, 200.0);
    let shifted = wanted + ROUND_WIDE;
    let r = (wanted - (shifted - ROUND_WIDE)) * wide::LN_2;
    let taylor = [
        1.,
        1.,
        1. / 2.,
        1. / 6.,
        1. / 24.,
        1. / 120.,
        1. / 720.,
        1. / 5040.,
        1. / 40_320.,
        1. / 362_880.,
        1. / 3_628_800.,
    ];
    let scale = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    let size = (wide_polynomial(r, taylor) * scale) as f32;
    let rounded = exponent + ROUND;
    let signed = f32::from_bits(size.to_bits() | (rounded.to_bits() << 31));
    let of_negative = if rounded - ROUND == exponent {
        signed
    } else {
        f32::NAN
    };
    if base < 0.0 { of_negative } else { size }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::isa::{Isa, vectorized};

    /// Samples every exponent equally often, so that tiny values are covered too.
    fn samples() -> impl Iterator<Item = f32> {
        (0..=u32::MAX).step_by(16_411).map(f32::from_bits)
    }

    fn assert_close(what: std::fmt::Arguments<'_>, got: f32, wanted: f64, bound: f64) {
        let rounded = wanted as f32;
        let same = got == rounded || (got.is_nan() && wanted.is_nan());
        let underflows = wanted.abs() < 1e-35 && got.abs() < 1e-35;
        let close = (f64::from(got) - wanted).abs() <= bound * wanted.abs();
        assert!(
            same || underflows || close,
            "{what}: {got:e}, not {wanted:e}"
        );
    }

    macro_rules! within {
        ($($function:ident, $bound:literal, $domain:expr, $reference:expr;)+) => {$(
            #[test]
            fn $function() {
                let special = [0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY];
                for isa in Isa::available() {
                    for x in samples().chain(special).filter(|&x| $domain(x)) {
                        let got = vectorized!(isa, |simd| super::$function(simd, x));
                        let wanted = $reference(f64::from(x));
                        assert_close(format_args!("at {x:e}"), got, wanted, $bound);
                    }
                }
            }
        )+};
    }

    within! {
        exp, 2e-7, |_| true, libm::exp;
        softmax_exp, 5e-7, |x: f32| x <= 0.0 || x.is_nan(), libm::exp;
        expm1, 3e-7, |_| true, libm::expm1;
        log, 3e-7, |_| true, libm::log;
        log1p, 4e-7, |_| true, libm::log1p;
        tanh, 4e-7, |_| true, libm::tanh;
        sigmoid, 3e-7, |_| true, |x: f64| 1.0 / (1.0 + libm::exp(-x));
        erf, 5e-7, |_| true, libm::erf;
        gelu, 6e-6, |_| true, |x: f64| 0.5 * x.max(f64::MIN) * libm::erfc(-x * wide::FRAC_1_SQRT_2);
        sin, 3e-7, is_small_angle, libm::sin;
        cos, 3e-7, is_small_angle, libm::cos;
    }

    #[test]
    fn pow_is_within_about_half_an_ulp() {
        for exponent in [2.0, 3.0, -1.0, 0.0, 0.5, -2.4, 37.0, 999_999.0] {
            for base in samples().filter(|&base| is_ordinary_power(base, exponent)) {
                let wanted = libm::pow(base.into(), exponent.into());
                assert_close(
                    format_args!("{base:e} ^ {exponent}"),
                    pow(base, exponent),
                    wanted,
                    6.1e-8,
                );
            }
        }
        assert_eq!(
            (pow(-2.0, 3.0), pow(10.0, 7.0), pow(81.0, 0.5)),
            (-8.0, 1e7, 9.0)
        );
    }
}
