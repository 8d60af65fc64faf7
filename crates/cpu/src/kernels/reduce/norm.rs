//! Vector norms of any order.
//!
//! The powers of the elements are first summed without scaling. If that total overflows, or is so
//! small that terms may have underflowed, the line is summed again, divided by its dominant
//! element.

use tenside_core::error::Result;
use tenside_core::kernel::Compute;

use super::{Fold, FoldLoops, LineFolder, Reduction};
use crate::runtime::context::Scratch;
use crate::simd::number::Number;

/// About the square root of the smallest normal number. Terms that underflow are negligible beside
/// it.
const MIN_RELIABLE_TOTAL: f64 = 1.5e-154;

/// A norm's `p`.
#[derive(Clone, Copy)]
struct Order(f64);

/// The norm `unit * root(total)`, kept in two parts because the product may be out of range.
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

    fn totals<'a>(self, reduction: &Reduction<'a>) -> Result<Scratch<'a, f64>> {
        let fold: &dyn FoldLoops<f64> = match self.0 {
            0.0 => &Fold::new(0.0, |x, _, _| f64::from(x != 0.0), f64::plus),
            1.0 => &Fold::new(0.0, magnitude, f64::plus),
            2.0 => &Fold::new(0.0, |x, _, _| x * x, f64::plus),
            f64::INFINITY | f64::NEG_INFINITY => self.dominant(),
            p => &Fold::new(0.0, move |x: f64, _, _| libm::pow(x.abs(), p), f64::plus),
        };
        reduction.fold(fold, &[])
    }

    /// A fold that finds the dominant magnitude, the one whose power is largest.
    fn dominant(self) -> &'static dyn FoldLoops<f64> {
        if self.0 > 0.0 {
            &Fold {
                identity: 0.0,
                map: magnitude,
                combine: f64::max_or_nan,
            }
        } else {
            &Fold {
                identity: f64::INFINITY,
                map: magnitude,
                combine: f64::min_or_nan,
            }
        }
    }

    fn may_leave_range(self, reduction: &Reduction<'_>) -> bool {
        match self.0 {
            0.0 | f64::INFINITY | f64::NEG_INFINITY => false,
            1.0 | 2.0 => reduction.has_f64_input(),
            _ => true,
        }
    }

    /// Sums a line's powers in units of its dominant magnitude. A nearby power of two would divide
    /// exactly, but under a large order its powers could still overflow.
    fn rescale(self, line: &mut LineFolder<'_>) -> Result<ScaledNorm> {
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
            // With an order between -1 and 1, the root can be out of range though the total is not.
            self.root(norm.total * self.power(norm.unit * scale))
        }
    }
}

#[inline(always)]
fn magnitude(x: f64, _: f64, _: usize) -> f64 {
    x.abs()
}

#[inline]
fn is_reliable(total: f64) -> bool {
    (MIN_RELIABLE_TOTAL..=f64::MAX).contains(&total)
}

pub(super) fn norms(reduction: &Reduction<'_>, p: f64) -> Result<()> {
    let order = Order(p);
    let totals = order.totals(reduction)?;
    if !order.may_leave_range(reduction) {
        return reduction.finish(totals, |total| order.root(total));
    }
    let redo = |line: &mut LineFolder<'_>, _| {
        let norm = order.rescale(line)?;
        Ok(norm.unit * order.root(norm.total))
    };
    reduction.finish_or_redo(
        totals,
        |total| order.root(total),
        |_, total| is_reliable(total),
        redo,
    )
}

/// The results of [`tenside_core::kernel::ReduceKind::Divisor`].
pub(super) fn divisors(reduction: &Reduction<'_>, p: f64, eps: f64) -> Result<()> {
    let order = Order(p);
    let compute = Compute::of(reduction.reduce.input.dtype);
    let normal = compute.min_normal()..=compute.max_finite();
    let divisor_of = |norm: ScaledNorm| {
        let divisor = (norm.unit * order.root(norm.total)).max_or_nan(eps);
        if normal.contains(&divisor) {
            return divisor;
        }
        let scale = match divisor > 1.0 {
            true => compute.min_normal(),
            false => compute.min_normal().recip(),
        };
        -order.scaled(norm, scale).max_or_nan(eps * scale)
    };
    let to_result = |total| divisor_of(ScaledNorm { unit: 1.0, total });
    let totals = order.totals(reduction)?;
    if !order.may_leave_range(reduction) {
        return reduction.finish(totals, to_result);
    }
    let redo = |line: &mut LineFolder<'_>, _| order.rescale(line).map(divisor_of);
    reduction.finish_or_redo(totals, to_result, |_, total| is_reliable(total), redo)
}
