//! Works out, for each of a few rows, the shift and the scale that normalise it.

use pulp::Simd;
use tenside_core::error::Result;

use super::passes::{Affine, PART_LEN, Passes};
use crate::runtime::context::Context;
use crate::simd::lanes;
use crate::simd::real::Real;
use crate::simd::vector::Vector;

/// How many rows are taken at once, at most.
pub(super) const MAX_ROWS: usize = 16;

/// Each function sets an [`Affine`] for each of the rows in `values`.
impl<S: Simd> Passes<'_, S> {
    /// Also replaces the values with their exponentials.
    #[inline(always)]
    pub(super) fn softmax<T: Real>(
        self,
        values: &mut [T],
        affines: &mut [Affine<T>],
    ) -> Result<()> {
        let simd = self.simd;
        let len = values.len() / affines.len();
        let mut largest = [T::ZERO; MAX_ROWS];
        for (largest, row) in largest.iter_mut().zip(values.chunks_exact(len)) {
            *largest = self.largest(row);
        }
        for ((affine, largest), row) in affines
            .iter_mut()
            .zip(largest)
            .zip(values.chunks_exact_mut(len))
        {
            let [total] = self.sums(
                row,
                T::neg_infinity(),
                true,
                #[inline(always)]
                |values| {
                    let weights =
                        (Vector::load(simd, values) - Vector::splat(simd, largest)).softmax_exp();
                    weights.store(values);
                    [weights]
                },
            )?;
            affine.scale = T::from_f64(total.recip());
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn log_softmax<T: Real>(
        self,
        values: &mut [T],
        affines: &mut [Affine<T>],
    ) -> Result<()> {
        let simd = self.simd;
        let len = values.len() / affines.len();
        for (affine, row) in affines.iter_mut().zip(values.chunks_exact_mut(len)) {
            let largest = self.largest(row);
            // The largest element adds 1 to the sum. Leaving that out keeps a small remainder from
            // being rounded away.
            let [largest_count, rest] = self.sums(
                row,
                T::neg_infinity(),
                true,
                #[inline(always)]
                |values| {
                    let x = Vector::load(simd, values) - Vector::splat(simd, largest);
                    let is_largest = x.map(
                        #[inline(always)]
                        |x| T::from_bool(x == T::ZERO),
                    );
                    [is_largest, x.softmax_exp() - is_largest]
                },
            )?;
            *affine = Affine {
                shifts: [
                    largest,
                    T::from_f64(libm::log1p(largest_count - 1.0 + rest)),
                ],
                scale: T::ONE,
            };
        }
        Ok(())
    }

    /// A layer norm if `centres` is set, and else an RMS norm. The rare row that is too large or
    /// too small to square is rescaled and measured again.
    #[inline(always)]
    pub(super) fn standardise<T: Real>(
        self,
        values: &mut [T],
        centres: bool,
        eps: f64,
        affines: &mut [Affine<T>],
    ) -> Result<()> {
        // Below this range, the scale would magnify a subnormal's rounding error into a normal number.
        let safe = (T::epsilon() * T::epsilon()).widen()..=T::max_value().widen();
        let len = values.len() / affines.len();
        if centres {
            for (affine, row) in affines.iter_mut().zip(values.chunks_exact_mut(len)) {
                affine.shifts[0] = self.rough_mean(row)?;
            }
        }
        for (affine, row) in affines.iter_mut().zip(values.chunks_exact_mut(len)) {
            let mut with_eps = self.mean_square(row, centres, &mut affine.shifts)? + eps;
            if !safe.contains(&with_eps) {
                let scaled_eps = rescale(self.cx, row, eps)?;
                if centres {
                    affine.shifts[0] = self.rough_mean(row)?;
                }
                with_eps = self.mean_square(row, centres, &mut affine.shifts)? + scaled_eps;
            }
            affine.scale = T::from_f64(with_eps.sqrt().recip());
        }
        Ok(())
    }

    #[inline(always)]
    fn rough_mean<T: Real>(self, row: &mut [T]) -> Result<T> {
        let [sum] = self.sums(
            row,
            T::ZERO,
            false,
            #[inline(always)]
            |values| [Vector::load(self.simd, values)],
        )?;
        Ok(T::from_f64(sum / row.len() as f64))
    }

    /// The mean square about a row's mean if `centres` is set, and else about 0. `centre` comes with
    /// the rough mean or 0, and its second part is set to the error of that mean.
    #[inline(always)]
    fn mean_square<T: Real>(
        self,
        row: &mut [T],
        centres: bool,
        centre: &mut [T; 2],
    ) -> Result<f64> {
        let simd = self.simd;
        let len = row.len() as f64;
        let rough = Vector::splat(simd, centre[0]);
        let [sum, squares] = self.sums(
            row,
            centre[0],
            true,
            #[inline(always)]
            |values| {
                let deviation = Vector::load(simd, values) - rough;
                [deviation, deviation * deviation]
            },
        )?;
        if !centres {
            return Ok(squares / len);
        }
        let error = sum / len;
        centre[1] = T::from_f64(error);
        if 16.0 * error * sum <= squares {
            return Ok((squares - error * sum) / len);
        }
        // The row is nearly constant, so that difference would be mostly rounding error.
        let [rough, rest] = *centre;
        let mut squares = 0.0;
        for (nth, part) in row.chunks(PART_LEN).enumerate() {
            self.cx.check_cancel_sometimes(nth)?;
            let square = |x: T| (x - rough - rest) * (x - rough - rest);
            squares += lanes::fold(part, T::ZERO, square, T::plus).widen();
        }
        Ok(squares / len)
    }
}

/// Multiplies a row by the power of two that brings its largest element, or the root of `eps` if
/// that is larger, near 1. Returns the `eps` that gives the scaled row the same result.
#[cold]
fn rescale<T: Real>(cx: &Context<'_>, values: &mut [T], eps: f64) -> Result<f64> {
    let mut size = eps.sqrt();
    for (nth, part) in values.chunks(PART_LEN).enumerate() {
        cx.check_cancel_sometimes(nth)?;
        size = size.max(lanes::fold(part, T::ZERO, T::abs, T::max_ignoring_nan).widen());
    }
    let min_normal = T::min_positive_value().widen();
    let exponent = libm::ilogb(size.clamp(min_normal, min_normal.recip()));
    let factor = libm::scalbn(1.0, -exponent);
    for (nth, part) in values.chunks_mut(PART_LEN).enumerate() {
        cx.check_cancel_sometimes(nth)?;
        for value in part {
            *value = *value * T::from_f64(factor);
        }
    }
    // A constant row gives zeros only while `eps` stays positive.
    let floor = if eps > 0.0 { min_normal } else { 0.0 };
    Ok((eps * factor * factor).max(floor))
}
