//! The operations that float kernels need of both f32 and f64.

use num_traits::Float;
use pulp::Simd;

use super::math;
use super::number::Number;
use super::vector::{Element, Vector};

pub(crate) trait Real: Number + Float + Element {
    /// Computes eˣ for an `x` that is not positive, in a form that vectorises for f32.
    fn softmax_exp<S: Simd>(self, simd: S) -> Self;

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
    fn softmax_exp<S: Simd>(self, simd: S) -> Self {
        math::softmax_exp(simd, self)
    }
}

impl Real for f64 {
    #[inline(always)]
    fn softmax_exp<S: Simd>(self, _: S) -> Self {
        libm::exp(self)
    }
}

impl<T: Real, S: Simd> Vector<T, S> {
    #[inline(always)]
    pub(crate) fn softmax_exp(self) -> Self {
        self.map(
            #[inline(always)]
            |x| x.softmax_exp(self.simd),
        )
    }
}
