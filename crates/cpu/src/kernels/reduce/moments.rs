//! Sums, means and variances of floats.

use tenside_core::error::Result;
use tenside_core::kernel::SHRINK;

use super::{Fold, Job, Line, same};
use crate::simd::number::Number;

/// Each line's sum, divided by `divisor`.
pub(super) fn sum_over(job: &Job<'_>, divisor: f64) -> Result<()> {
    let sums = job.fold(&Fold::new(0.0, same, f64::plus), &[])?;
    if !job.is_of_f64() {
        return job.finish(sums, |sum| sum / divisor);
    }
    job.finish_or_redo(
        sums,
        |sum| sum / divisor,
        |_, sum| sum.is_finite(),
        |line, _| Ok(line.sum(|x| x * SHRINK)? / divisor / SHRINK),
    )
}

pub(super) fn variance(job: &Job<'_>, correction: f64) -> Result<()> {
    let len = job.plan.len as f64;
    let divisor = (len - correction).max(0.0);
    let sums = job.fold(&Fold::new(0.0, same, f64::plus), &[])?;
    let square = |x: f64, sum: f64, _| (x - sum / len) * (x - sum / len);
    let squares = job.fold(&Fold::new(0.0, square, f64::plus), &sums)?;

    // A spread under √ε of the mean may be nothing but the mean's rounding error.
    let sums = &sums[..];
    let noise_ratio = f64::EPSILON / len;
    let is_sound = |index: usize, squares: f64| {
        let noise = sums[index] * noise_ratio * sums[index];
        (squares == 0.0) | (squares.is_finite() & (squares >= noise))
    };
    let redo = |line: &mut Line<'_>, squares: f64| {
        let factor = match squares.is_finite() {
            true => 1.0,
            false => SHRINK.sqrt(),
        };
        // Measured from the first element, a constant line is exactly 0.
        let origin = line.first() * factor;
        let mean = line.sum(|x| x * factor - origin)? / len;
        let squares = line.sum(|x| (x * factor - origin - mean) * (x * factor - origin - mean))?;
        Ok(squares / divisor / (factor * factor))
    };
    job.finish_or_redo(squares, |squares| squares / divisor, is_sound, redo)
}
