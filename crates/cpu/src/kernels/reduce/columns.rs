//! Sums f32 lines that lie side by side in memory, as the channels of a channels-last image do.
//!
//! The totals stay in registers, and the terms are added in the same order as in any other fold
//! across lines.

use tenside_core::error::Result;
use tenside_core::kernel::Walk;
use tenside_core::tensor::DType;

use super::{Fold, Reduction, unchanged};
use crate::runtime::context::Scratch;
use crate::runtime::tiling::pieces;
use crate::simd::isa::vectorized;
use crate::simd::number::Number;

/// How many elements of each line are added before the next lines get their turn.
const BAND_LEN: usize = 64;

/// The sum of each line, whatever the input's layout and float dtype.
pub(super) fn sums<'a>(reduction: &Reduction<'a>) -> Result<Scratch<'a, f64>> {
    let cx = reduction.cx;
    let input = &reduction.reduce.input;
    let fold = Fold::new(0.0, unchanged, f64::plus);
    let split = input.rank() - reduction.reduce.axes;
    let across = Walk::over(&input.layout, 0..split);
    if input.dtype != DType::F32 || !reduction.tiling.goes_across_lines || across.step() != 1 {
        return reduction.fold(&fold, &[]);
    }
    let along = Walk::over(&input.layout, split..input.rank());
    let elements = cx.source(input).all::<f32>();
    reduction.fold_tiles(&fold, &|lines, segment, _, totals| {
        for band in pieces(segment, BAND_LEN) {
            cx.check_cancel()?;
            across.runs(lines.start, lines.len(), |first_line, columns| {
                along.runs(band.start, band.len(), |first_row, rows| {
                    let matrix = Matrix {
                        elements,
                        start: first_line + first_row - input.layout.offset(),
                        rows: rows.len(),
                        stride: along.step(),
                    };
                    let totals = &mut totals[columns.clone()];
                    vectorized!(cx.isa(), |_| {
                        let done = matrix.add_columns::<32>(0, totals);
                        let done = matrix.add_columns::<8>(done, totals);
                        matrix.add_columns::<1>(done, totals);
                    });
                });
            });
        }
        Ok(())
    })
}

struct Matrix<'a> {
    elements: &'a [f32],
    start: usize,
    rows: usize,
    stride: isize,
}

impl Matrix<'_> {
    /// Adds whole groups of columns to their totals, from `first` on. Returns the next column.
    #[inline(always)]
    fn add_columns<const GROUP: usize>(&self, first: usize, totals: &mut [f64]) -> usize {
        let mut column = first;
        for group in totals[first..].as_chunks_mut::<GROUP>().0 {
            let mut sums = *group;
            let mut position = self.start + column;
            for _ in 0..self.rows {
                for (sum, &value) in sums.iter_mut().zip(&self.elements[position..][..GROUP]) {
                    *sum += f64::from(value);
                }
                position = position.wrapping_add_signed(self.stride);
            }
            *group = sums;
            column += GROUP;
        }
        column
    }
}
