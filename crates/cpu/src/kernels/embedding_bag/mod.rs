//! Reduces bags of a table's rows. Each row joins its bag's total as it is read, so the rows are
//! never gathered.

use std::ops::Range;

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BagMode, EmbeddingBag};

use super::index::gather::Indices;
use crate::operands::flat::Reader;
use crate::operands::strided::Source;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK_LEN, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_float};
use crate::simd::real::Real;

/// How many indices are read at a time.
const INDICES_LEN: usize = 64;

pub(crate) fn run(cx: &Context<'_>, kernel: &EmbeddingBag) -> Result<()> {
    with_float!(kernel.table.dtype, |T| run_in::<T>(cx, kernel))
}

fn run_in<T: Real>(cx: &Context<'_>, kernel: &EmbeddingBag) -> Result<()> {
    let bags = Bags {
        cx,
        kernel,
        table: cx.source(&kernel.table),
        indices: Indices::new(cx, &kernel.indices, kernel.table.size_from_end(1)),
        offsets: cx.reader(&kernel.offsets),
        weights: kernel.weights.as_ref().map(|weights| cx.reader(weights)),
    };
    let output = cx.writer(&kernel.output);
    let count = kernel.offsets.count();
    let width = kernel.table.size_from_end(0);
    let mean_len = kernel.indices.count() / count + 1;
    let group = lines_per_tile(mean_len.saturating_mul(width));
    cx.tiles(count.div_ceil(group), |tile| {
        let mut totals = [0.0; CHUNK_LEN];
        let mut spare = [T::ZERO; CHUNK_LEN];
        for bag in piece(count, group, tile) {
            let members = bags.members(bag)?;
            for (nth, columns) in pieces(0..width, CHUNK_LEN).enumerate() {
                if nth > 0 {
                    cx.check_cancel()?;
                }
                let totals = &mut totals[..columns.len()];
                let spare = &mut spare[..columns.len()];
                bags.reduce(members.clone(), columns.start, spare, totals)?;
                // SAFETY: each bag belongs to one tile.
                unsafe { output.store(bag * width + columns.start, totals) };
            }
        }
        Ok(())
    })
}

struct Bags<'a> {
    cx: &'a Context<'a>,
    kernel: &'a EmbeddingBag,
    table: Source<'a>,
    indices: Indices<'a>,
    offsets: Reader<'a>,
    weights: Option<Reader<'a>>,
}

impl Bags<'_> {
    /// Where a bag lies among the indices.
    fn members(&self, bag: usize) -> Result<Range<usize>> {
        let count = self.kernel.indices.count() as i64;
        let mut bounds = [0, count];
        let given = (self.kernel.offsets.count() - bag).min(2);
        self.offsets.load(bag, &mut bounds[..given]);
        let [start, end] = bounds;
        ensure!(
            0 <= start && start <= end && end <= count && (bag > 0 || start == 0),
            IndexOutOfRange,
            "the offsets must start at 0, never fall, and never pass the {count} indices"
        );
        Ok(start as usize..end as usize)
    }

    /// Reduces a bag over as many columns as `totals` and `spare` hold.
    fn reduce<T: Real>(
        &self,
        members: Range<usize>,
        first_column: usize,
        spare: &mut [T],
        totals: &mut [f64],
    ) -> Result<()> {
        let layout = &self.kernel.table.layout;
        let row_stride = layout.strides()[0];
        let step = layout.strides()[1];
        let first = (layout.offset()).wrapping_add_signed(first_column as isize * step);
        let mode = self.kernel.mode;
        let mut rows = [0; INDICES_LEN];
        let mut weights = [1.0; INDICES_LEN];
        let mut taken = 0usize;
        totals.fill(0.0);
        for (nth, part) in pieces(members, INDICES_LEN).enumerate() {
            if nth > 0 {
                self.cx.check_cancel()?;
            }
            let rows = &mut rows[..part.len()];
            self.indices.load(part.start, rows)?;
            if let Some(given) = &self.weights {
                given.load(part.start, &mut weights[..part.len()]);
            }
            for (&row, &weight) in rows.iter().zip(&weights) {
                if self.kernel.padding_row == Some(row as usize) {
                    continue;
                }
                let start = first.wrapping_add_signed(row as isize * row_stride);
                let values = self.table.read(start, step, spare);
                let compares = mode == BagMode::Max && taken > 0;
                vectorized!(self.cx.isa(), |_| {
                    let pairs = totals.iter_mut().zip(values);
                    if compares {
                        pairs.for_each(|(total, value)| *total = total.max_or_nan(value.widen()));
                    } else {
                        pairs.for_each(|(total, value)| *total += weight * value.widen());
                    }
                });
                taken += 1;
            }
        }
        if mode == BagMode::Mean && taken > 0 {
            totals.iter_mut().for_each(|total| *total /= taken as f64);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
