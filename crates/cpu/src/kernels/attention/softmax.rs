//! The online softmax over a block of scores, which has a row for each key and a lane for each query.

// The loops over a row's vectors must be unrolled, which the compiler does most reliably with indices.
#![allow(clippy::needless_range_loop)]

use pulp::Simd;

use super::MAX_TILE_QUERIES;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::real::Real;
use crate::simd::vector::Vector;

/// A number for each query of a tile.
pub(super) type PerQuery<T> = [T; MAX_TILE_QUERIES];

/// Calls a function whose last generic argument is the number of vectors in a row.
macro_rules! by_width {
    ($isa:expr, $width:expr, $function:ident($($argument:expr),+)) => {
        vectorized!($isa, |simd| match $width / lanes::<T, _>(simd) {
            1 => $function::<T, _, 1>(simd, $($argument),+),
            2 => $function::<T, _, 2>(simd, $($argument),+),
            3 => $function::<T, _, 3>(simd, $($argument),+),
            4 => $function::<T, _, 4>(simd, $($argument),+),
            _ => unreachable!("a tile is one to four vectors wide"),
        })
    };
}

#[inline(always)]
fn lanes<T: Real, S: Simd>(_: S) -> usize {
    Vector::<T, S>::LANES
}

pub(super) struct RunningSoftmax<T> {
    isa: Isa,
    width: usize,
    /// The largest score so far.
    largest: PerQuery<T>,
    /// The sum of the weights so far, relative to the largest.
    total: PerQuery<T>,
}

impl<T: Real> RunningSoftmax<T> {
    pub(super) fn new(isa: Isa, width: usize) -> Self {
        Self {
            isa,
            width,
            largest: [T::neg_infinity(); MAX_TILE_QUERIES],
            total: [T::ZERO; MAX_TILE_QUERIES],
        }
    }

    /// Scales the scores and adds each key's addend, of which -infinity hides the key. Returns the
    /// largest scores of this block and the earlier ones.
    pub(super) fn scale_scores(&self, scores: &mut [T], scale: T, addends: &[T]) -> PerQuery<T> {
        let mut largest = self.largest;
        by_width!(
            self.isa,
            self.width,
            scale_rows(scores, scale, addends, &mut largest)
        );
        largest
    }

    /// Turns the scores into weights relative to `largest`, and rescales any earlier results to it.
    pub(super) fn add_block(&mut self, scores: &mut [T], largest: &PerQuery<T>, results: &mut [T]) {
        by_width!(
            self.isa,
            self.width,
            weigh_rows(self, scores, largest, results)
        );
    }

    /// Divides the results by the totals. A query that saw no key keeps its zeros.
    pub(super) fn finish(&self, results: &mut [T]) {
        by_width!(self.isa, self.width, divide_rows(&self.total, results));
    }
}

#[inline(always)]
fn load_row<T: Real, S: Simd, const W: usize>(simd: S, row: &[T]) -> [Vector<T, S>; W] {
    let mut vectors = [Vector::splat(simd, T::ZERO); W];
    for nth in 0..W {
        vectors[nth] = Vector::load(simd, &row[nth * Vector::<T, S>::LANES..]);
    }
    vectors
}

#[inline(always)]
fn store_row<T: Real, S: Simd, const W: usize>(vectors: [Vector<T, S>; W], row: &mut [T]) {
    for nth in 0..W {
        vectors[nth].store(&mut row[nth * Vector::<T, S>::LANES..]);
    }
}

#[inline(always)]
fn scale_rows<T: Real, S: Simd, const W: usize>(
    simd: S,
    scores: &mut [T],
    scale: T,
    addends: &[T],
    largest: &mut PerQuery<T>,
) {
    let scale = Vector::splat(simd, scale);
    let mut maxima = load_row::<T, S, W>(simd, largest);
    for (row, &addend) in scores
        .chunks_exact_mut(W * lanes::<T, S>(simd))
        .zip(addends)
    {
        if addend == T::neg_infinity() {
            // The sum would be NaN for a hidden score of NaN or infinity.
            row.fill(addend);
            continue;
        }
        let mut vectors = load_row::<T, S, W>(simd, row);
        for nth in 0..W {
            vectors[nth] = vectors[nth].mul_add(scale, Vector::splat(simd, addend));
            maxima[nth] = vectors[nth].max(maxima[nth]);
        }
        store_row(vectors, row);
    }
    store_row(maxima, largest);
}

#[inline(always)]
fn weigh_rows<T: Real, S: Simd, const W: usize>(
    simd: S,
    running: &mut RunningSoftmax<T>,
    scores: &mut [T],
    largest: &PerQuery<T>,
    results: &mut [T],
) {
    let mut shifts = load_row::<T, S, W>(simd, largest);
    let mut corrections = load_row::<T, S, W>(simd, &running.largest);
    let mut totals = load_row::<T, S, W>(simd, &running.total);
    let mut sums = [Vector::splat(simd, T::ZERO); W];
    for nth in 0..W {
        // Where no key is seen yet, this gives weights of 0 and not NaN.
        shifts[nth] = shifts[nth].max(Vector::splat(simd, T::min_value()));
        corrections[nth] = (corrections[nth] - shifts[nth]).softmax_exp();
    }
    for row in scores.chunks_exact_mut(W * lanes::<T, S>(simd)) {
        let mut weights = load_row::<T, S, W>(simd, row);
        for nth in 0..W {
            weights[nth] = (weights[nth] - shifts[nth]).softmax_exp();
            sums[nth] = sums[nth] + weights[nth];
        }
        store_row(weights, row);
    }
    for nth in 0..W {
        totals[nth] = totals[nth].mul_add(corrections[nth], sums[nth]);
    }
    store_row(totals, &mut running.total);
    running.largest = *largest;
    multiply_rows(simd, corrections, results);
}

#[inline(always)]
fn divide_rows<T: Real, S: Simd, const W: usize>(simd: S, totals: &PerQuery<T>, results: &mut [T]) {
    let mut inverses = load_row::<T, S, W>(simd, totals);
    for inverse in &mut inverses {
        *inverse = inverse.map(
            #[inline(always)]
            |total| {
                if total == T::ZERO {
                    total
                } else {
                    total.recip()
                }
            },
        );
    }
    multiply_rows(simd, inverses, results);
}

#[inline(always)]
fn multiply_rows<T: Real, S: Simd, const W: usize>(
    simd: S,
    factors: [Vector<T, S>; W],
    rows: &mut [T],
) {
    for row in rows.chunks_exact_mut(W * lanes::<T, S>(simd)) {
        let mut vectors = load_row::<T, S, W>(simd, row);
        for nth in 0..W {
            vectors[nth] = vectors[nth] * factors[nth];
        }
        store_row(vectors, row);
    }
}
