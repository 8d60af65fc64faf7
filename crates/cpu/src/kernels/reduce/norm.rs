//! Vector norms of any order.
//!
//! The powers of the elements are summed as they are. If that total has overflowed, or is so small
//! that terms may have underflowed, the line is summed again in units of its dominant element.

use tenside_core::error::Result;
use tenside_core::kernel::Compute;

use super::{Fold, Folds, Job, Line};
use crate::runtime::context::Scratch;
use crate::simd::number::Number;

/// About the root of the smallest normal number. Terms that underflow are nothing beside it.
const MIN_SOUND_TOTAL: f64 = 1.5e-154;

/// A norm's `p`.
#[derive(Clone, Copy)]
struct Order(f64);

/// The norm `unit * root(total)`, which need not be in range itself.
#[derive(Clone, Copy)]
struct ScaledNorm {
    unit: f64,
    total: f64,
}

impl Order {
    /// The inverse of [`Self::root`].
    #[inline]
    fn power(self, size: f64) -> f64 {
        match self.0 {
            0.0 | 1.0 | f64::INFINITY | f64::NEG_INFINITY => size,
            2.0 => size * size,
            p => libm::pow(size, p),
        }
    }

    /// The norm of a line that has this total.
    #[inline]
    fn root(self, total: f64) -> f64 {
        match self.0 {
            0.0 | 1.0 | f64::INFINITY | f64::NEG_INFINITY => total,
            2.0 => total.sqrt(),
            p => libm::pow(total, p.recip()),
        }
    }

    fn totals<'a>(self, job: &Job<'a>) -> Result<Scratch<'a, f64>> {
        let fold: &dyn Folds<f64> = match self.0 {
            0.0 => &Fold::new(0.0, |x, _, _| f64::from(x != 0.0), f64::plus),
            1.0 => &Fold::new(0.0, magnitude, f64::plus),
            2.0 => &Fold::new(0.0, |x, _, _| x * x, f64::plus),
            f64::INFINITY | f64::NEG_INFINITY => self.dominant(),
            p => &Fold::new(0.0, move |x: f64, _, _| libm::pow(x.abs(), p), f64::plus),
        };
        job.fold(fold, &[])
    }

    /// Finds the magnitude that has the largest power.
    fn dominant(self) -> &'static dyn Folds<f64> {
        if self.0 > 0.0 {
            &Fold {
                identity: 0.0,
                map: magnitude,
                combine: f64::greatest,
            }
        } else {
            &Fold {
                identity: f64::INFINITY,
                map: magnitude,
                combine: f64::least,
            }
        }
    }

    fn may_leave_range(self, job: &Job<'_>) -> bool {
        match self.0 {
            0.0 | f64::INFINITY | f64::NEG_INFINITY => false,
            1.0 | 2.0 => job.is_of_f64(),
            _ => true,
        }
    }

    /// The unit is the dominant magnitude itself, since a power of two near it would still overflow
    /// under a large order.
    fn rescale(self, line: &mut Line<'_>) -> Result<ScaledNorm> {
        let unit = line.fold(self.dominant())?;
        let total = if unit == 0.0 || !unit.is_finite() {
            1.0
        } else {
            line.sum(|x| self.power(x.abs() / unit))?
        };
        Ok(ScaledNorm { unit, total })
    }

    /// The norm times `scale`, which brings it into range.
    #[cold]
    fn scaled(self, norm: ScaledNorm, scale: f64) -> f64 {
        let root = self.root(norm.total);
        if root.is_normal() {
            norm.unit * scale * root
        } else {
            // An order between -1 and 1 can take the root of a sound total out of range.
            self.root(norm.total * self.power(norm.unit * scale))
        }
    }
}

#[inline(always)]
fn magnitude(x: f64, _: f64, _: usize) -> f64 {
    x.abs()
}

#[inline]
fn is_sound(total: f64) -> bool {
    (MIN_SOUND_TOTAL..=f64::MAX).contains(&total)
}

pub(super) fn norms(job: &Job<'_>, p: f64) -> Result<()> {
    let order = Order(p);
    let totals = order.totals(job)?;
    if !order.may_leave_range(job) {
        return job.finish(totals, |total| order.root(total));
    }
    let redo = |line: &mut Line<'_>, _| {
        let norm = order.rescale(line)?;
        Ok(norm.unit * order.root(norm.total))
    };
    job.finish_or_redo(
        totals,
        |total| order.root(total),
        |_, total| is_sound(total),
        redo,
    )
}

/// The results of [`tenside_core::kernel::ReduceKind::Divisor`].
pub(super) fn divisors(job: &Job<'_>, p: f64, eps: f64) -> Result<()> {
    let order = Order(p);
    let compute = Compute::of(job.reduce.input.dtype);
    let normal = compute.min_normal()..=compute.max_finite();
    let divisor_of = |norm: ScaledNorm| {
        let divisor = (norm.unit * order.root(norm.total)).greatest(eps);
        if normal.contains(&divisor) {
            return divisor;
        }
        let scale = match divisor > 1.0 {
            true => compute.min_normal(),
            false => compute.min_normal().recip(),
        };
        -order.scaled(norm, scale).greatest(eps * scale)
    };
    let last = |total| divisor_of(ScaledNorm { unit: 1.0, total });
    let totals = order.totals(job)?;
    if !order.may_leave_range(job) {
        return job.finish(totals, last);
    }
    let redo = |line: &mut Line<'_>, _| order.rescale(line).map(divisor_of);
    job.finish_or_redo(totals, last, |_, total| is_sound(total), redo)
}
