//! Works out the bounds of a block's rows.
//!
//! A bound is on the merit, except that for l2 it is on the negated *squared* distance.

use tenside_core::kernel::Metric;

use super::layout::{BLOCK_ROWS, Codes, Factors};
use super::lookup::{self, Rounding, Table, fill_tables};
use super::rotation::split;
use crate::simd::isa::Token;
use crate::simd::lanes::fold;

/// The standard deviation of an estimate's error, over the row's scale and the norm of the query's
/// part across. It is √(1 - 2/π) for normal values, and a little more for the query's rounding.
const DEVIATION: f32 = 0.61;
/// A bound lies this many standard deviations above the estimate. So at most about one row in a
/// hundred passes its bound, and only a row that does can be missed.
const MARGIN: f32 = 2.3;
/// How far rounding may put a merit from its bound, relative to their size. It matters only where
/// rows are so alike that the margin is smaller still.
const ROUNDING: f32 = 32.0 * f32::EPSILON;

/// A query, made ready for one segment's codes.
#[derive(Clone, Copy, Default)]
pub(super) struct Probe<'a> {
    tables: &'a [Table],
    /// Its offset includes the margin.
    rounding: Rounding,
    along: f32,
    across_squared: f32,
}

impl<'a> Probe<'a> {
    /// `rotated` is `None` for a query of no ordinary size, which gives every row the highest bound.
    #[inline(always)]
    pub(super) fn new(
        rotated: Option<&[f32]>,
        codes: &Codes<'_>,
        across: &mut [f32],
        tables: &'a mut [Table],
    ) -> Self {
        let Some(rotated) = rotated else {
            tables.fill(Table::default());
            return Self {
                tables,
                along: f32::NAN,
                ..Self::default()
            };
        };
        let along = split(rotated, codes.direction, across);
        let across_squared = fold(across, 0.0, |x| x * x, |a, b| a + b);
        let mut rounding = fill_tables(across, tables);
        rounding.offset += MARGIN * DEVIATION * across_squared.sqrt();
        Self {
            tables,
            rounding,
            along,
            across_squared,
        }
    }
}

/// Each probe's bounds for a block. A selected row's is finite, and any other's is -infinity.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) fn bounds<S: Token, const Q: usize>(
    simd: S,
    metric: Metric,
    (bits, factors): (&[u8], &Factors),
    probes: &[Probe<'_>; Q],
    selected: [u64; Q],
    mut each: impl FnMut(usize, &[f32; BLOCK_ROWS]),
) {
    let mut tables: [&[Table]; Q] = [&[]; Q];
    for query in 0..Q {
        tables[query] = probes[query].tables;
    }
    let sums = lookup::sums(simd, bits, tables);
    let mut inverse_norms = [1.0; BLOCK_ROWS];
    if metric == Metric::Cosine {
        for row in 0..BLOCK_ROWS {
            let squares = factors.along[row] * factors.along[row] + factors.across_squared[row];
            inverse_norms[row] = (squares + f32::MIN_POSITIVE).sqrt().recip();
        }
    }
    for query in 0..Q {
        let probe = &probes[query];
        let Rounding { step, offset } = probe.rounding;
        let across = |row: usize| factors.scale[row] * (sums[query][row] as f32 * step + offset);
        let mut bounds = [f32::MAX; BLOCK_ROWS];
        match metric {
            _ if probe.along.is_nan() => {}
            Metric::Dot | Metric::Cosine => {
                for row in 0..BLOCK_ROWS {
                    let dot = factors.along[row] * probe.along + across(row);
                    bounds[row] = dot * inverse_norms[row];
                }
            }
            Metric::L2 => {
                for row in 0..BLOCK_ROWS {
                    let gap = factors.along[row] - probe.along;
                    let squares = factors.across_squared[row] + probe.across_squared;
                    bounds[row] = 2.0 * across(row) - squares - gap * gap;
                }
            }
        }
        if selected[query] != u64::MAX {
            let words = [selected[query] as u32, (selected[query] >> 32) as u32];
            for (bounds, word) in bounds.as_chunks_mut::<32>().0.iter_mut().zip(words) {
                for (lane, bound) in bounds.iter_mut().enumerate() {
                    let is_selected = word & 1 << lane != 0;
                    *bound = if is_selected {
                        *bound
                    } else {
                        f32::NEG_INFINITY
                    };
                }
            }
        }
        each(query, &bounds);
    }
}

/// The lowest bound with which a row may still have this merit.
pub(super) fn bound_for(metric: Metric, merit: f32) -> f32 {
    let bound = match metric {
        Metric::Dot | Metric::Cosine => merit,
        Metric::L2 => -merit * merit,
    };
    let bound = bound.clamp(f32::MIN, f32::MAX);
    (bound - ROUNDING * bound.abs()).max(f32::MIN)
}
