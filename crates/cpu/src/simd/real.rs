//! The operations that float kernels need of both f32 and f64.

use num_traits::Float;
use pulp::Simd;

use super::math;
use super::number::Number;

pub(crate) trait Real: Number + Float {
    /// Computes eˣ, in a form that vectorises for f32.
    fn exp_in<S: Simd>(self, simd: S) -> Self;

    #[inline(always)]
    fn widen(self) -> f64 {
        self.as_()
    }

    /// The larger of the two, or `self` if `other` is NaN. It is faster than
    /// [`Number::max_or_nan`].
    #[inline(always)]
    fn max_ignoring_nan(self, other: Self) -> Self {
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
