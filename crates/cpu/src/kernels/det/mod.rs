//! Determinants, by Gaussian elimination with partial pivoting in f64.

use tenside_core::error::Result;
use tenside_core::kernel::Det;

use crate::Cpu;
use crate::runtime::context::Context;
use crate::runtime::tiling::{TILE_LEN, lines_per_tile, piece};
use crate::simd::isa::vectorized;

/// The side of a matrix, and how many matrices make a tile.
fn sizes(det: &Det) -> (usize, usize) {
    let side = det.input.size_from_end(0);
    (side, lines_per_tile(side.saturating_pow(3)))
}

pub(crate) fn scratch(cpu: &Cpu, det: &Det) -> usize {
    let (side, group) = sizes(det);
    let workers = cpu.workers(det.output.count().div_ceil(group));
    (side * side).saturating_mul(workers * size_of::<f64>())
}

pub(crate) fn run(cx: &Context<'_>, det: &Det) -> Result<()> {
    let (side, group) = sizes(det);
    let count = det.output.count();
    let input = cx.reader(&det.input);
    let output = cx.writer(&det.output);
    let start = || cx.scratch::<f64>(side * side);
    cx.tiles_with(count.div_ceil(group), start, |matrix, tile| {
        for nth in piece(count, group, tile) {
            for (part, elements) in matrix.chunks_mut(TILE_LEN).enumerate() {
                if part > 0 {
                    cx.check_cancel()?;
                }
                input.load(nth * side * side + part * TILE_LEN, elements);
            }
            let value = eliminate(cx, matrix, side)?;
            // SAFETY: each matrix belongs to one tile.
            unsafe { output.store(nth, &[value]) };
        }
        Ok(())
    })
}

/// Makes the matrix upper triangular, and gives its determinant.
fn eliminate(cx: &Context<'_>, matrix: &mut [f64], side: usize) -> Result<f64> {
    // The product of the pivots keeps its exponent apart, so it overflows only if the result does.
    let mut fraction = 1.0;
    let mut exponent = 0i32;
    let mut rows_done = 0;
    for column in 0..side {
        let (top, below) = matrix[column * side..].split_at_mut(side);
        let top = &mut top[column..];
        let magnitude = |row: &[f64]| row[column].abs();
        let rows = below.chunks_mut(side);
        let largest = rows.max_by(|a, b| magnitude(a).total_cmp(&magnitude(b)));
        if let Some(row) = largest.filter(|row| magnitude(row).total_cmp(&top[0].abs()).is_gt()) {
            top.swap_with_slice(&mut row[column..]);
            fraction = -fraction;
        }
        let pivot = top[0];
        if pivot == 0.0 {
            return Ok(0.0);
        }
        let (pivot_fraction, pivot_exponent) = libm::frexp(pivot);
        let (product, carry) = libm::frexp(fraction * pivot_fraction);
        fraction = product;
        exponent = exponent.saturating_add(pivot_exponent + carry);
        for row in below.chunks_mut(side) {
            cx.check_cancel_sometimes(rows_done)?;
            rows_done += 1;
            let factor = row[column] / pivot;
            vectorized!(cx.isa(), |_| {
                for (element, above) in row[column..].iter_mut().zip(&*top) {
                    *element -= factor * above;
                }
            });
        }
    }
    Ok(libm::scalbn(fraction, exponent))
}

#[cfg(test)]
mod tests;
