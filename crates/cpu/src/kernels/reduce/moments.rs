//! Sums, means and variances of floats.

use tenside_core::error::Result;
use tenside_core::kernel::SHRINK;

use super::{Fold, LineFolder, Reduction, columns, unchanged};
use crate::simd::number::Number;

/// Each line's sum, divided by `divisor`.
pub(super) fn sum_over(reduction: &Reduction<'_>, divisor: f64) -> Result<()> {
    let sums = columns::sums(reduction)?;
    if !reduction.has_f64_input() {
        return reduction.finish(sums, |sum| sum / divisor);
    }
    reduction.finish_or_redo(
        sums,
        |sum| sum / divisor,
        |_, sum| sum.is_finite(),
        |line, _| Ok(line.sum(|x| x * SHRINK)? / divisor / SHRINK),
    )
}

pub(super) fn variance(reduction: &Reduction<'_>, correction: f64) -> Result<()> {
    let len = reduction.tiling.len as f64;
    let divisor = (len - correction).max(0.0);
    let sums = reduction.fold(&Fold::new(0.0, unchanged, f64::plus), &[])?;
    let square = |x: f64, sum: f64, _| (x - sum / len) * (x - sum / len);
    let squares = reduction.fold(&Fold::new(0.0, square, f64::plus), &sums)?;

    // A standard deviation below √ε times the mean may be only the mean's rounding error.
    let sums = &sums[..];
    let noise_ratio = f64::EPSILON / len;
    let is_reliable = |index: usize, squares: f64| {
        let noise = sums[index] * noise_ratio * sums[index];
        (squares == 0.0) | (squares.is_finite() & (squares >= noise))
    };
    let redo = |line: &mut LineFolder<'_>, squares: f64| {
        let factor = match squares.is_finite() {
            true => 1.0,
            false => SHRINK.sqrt(),
        };
        // Subtracting the first element makes the variance of a constant line exactly 0.
        let origin = line.first() * factor;
        let mean = line.sum(|x| x * factor - origin)? / len;
        let squares = line.sum(|x| (x * factor - origin - mean) * (x * factor - origin - mean))?;
        Ok(squares / divisor / (factor * factor))
    };
    reduction.finish_or_redo(squares, |squares| squares / divisor, is_reliable, redo)
}
