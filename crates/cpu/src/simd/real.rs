//! What kernels on floats need of f32 and f64 alike.

use num_traits::Float;
use pulp::Simd;

use super::math;
use super::number::Number;

pub(crate) trait Real: Number + Float {
    /// As `exp`, in a form that vectorises where there is one.
    fn exp_in<S: Simd>(self, simd: S) -> Self;

    #[inline(always)]
    fn widen(self) -> f64 {
        self.as_()
    }

    /// NaN loses, which is quicker than [`Number::greatest`].
    #[inline(always)]
    fn or_larger(self, other: Self) -> Self {
        if other > self { other } else { self }
    }
}

impl Real for f32 {
    #[inline(always)]
    fn exp_in<S: Simd>(self, simd: S) -> Self {
        math::exp(simd, self)
    }
}

impl Real for f64 {
    #[inline(always)]
    fn exp_in<S: Simd>(self, _: S) -> Self {
        libm::exp(self)
    }
}
