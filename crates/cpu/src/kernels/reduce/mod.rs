//! Reductions, each computed as one or two folds in a 64-bit type.
//!
//! A line is the elements that make one result. Long lines are cut into segments that threads can
//! share. The cuts depend only on the shape, so the thread count never changes the order of a sum.
//!
//! A line whose sums leave the range is summed again, scaled. So a sum, a moment or a norm overflows
//! or underflows only where its result does, and no other line's bits change.

mod columns;
mod line;
mod moments;
mod norm;

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{Reduce, ReduceKind};
use tenside_core::tensor::DType;

use self::line::LineFolder;
use crate::Cpu;
use crate::operands::flat::{Reader, Writer};
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{
    CHUNK_LEN, TILE_LEN, goes_across_lines, line_axes_first, lines_per_tile, piece, pieces,
};
use crate::simd::isa::{Isa, vectorized};
use crate::simd::lanes;
use crate::simd::number::{Number, with_wide};

/// Lines are cut into segments only until there are this many tiles.
const TARGET_TILES: usize = 64;

struct ReduceTiling {
    lines: usize,
    len: usize,
    goes_across_lines: bool,
    /// How many lines a tile has.
    group: usize,
    segments: usize,
}

impl ReduceTiling {
    fn new(reduce: &Reduce) -> Self {
        let lines = reduce.output.count();
        let len = reduce.input.count() / lines;
        let goes_across_lines = goes_across_lines(&reduce.input, reduce.axes);
        let min_group = if goes_across_lines { CHUNK_LEN } else { 1 };
        let group = lines_per_tile(len).max(min_group).min(lines);
        let max_segments = (TARGET_TILES / lines.div_ceil(group)).max(1);
        let segments = (len * group / TILE_LEN).clamp(1, max_segments);
        Self {
            lines,
            len,
            goes_across_lines,
            group,
            segments,
        }
    }

    fn tiles(&self) -> usize {
        self.lines.div_ceil(self.group) * self.segments
    }
}

pub(super) fn scratch(cpu: &Cpu, reduce: &Reduce) -> usize {
    let tiling = ReduceTiling::new(reduce);
    let stages = cpu.workers(tiling.tiles()) * CHUNK_LEN;
    (2 * tiling.tiles() * tiling.group + stages) * size_of::<u64>()
}

pub(super) fn run(cx: &Context<'_>, reduce: &Reduce) -> Result<()> {
    let tiling = ReduceTiling::new(reduce);
    let input = match tiling.goes_across_lines {
        true => cx.reader(&line_axes_first(&reduce.input, reduce.axes)),
        false => cx.reader(&reduce.input),
    };
    let output = cx.writer(&reduce.output);
    let reduction = Reduction {
        cx,
        reduce,
        tiling,
        input,
        output,
    };
    match reduce.kind {
        ReduceKind::Sum if reduce.input.dtype.is_float() => moments::sum_over(&reduction, 1.0),
        ReduceKind::Mean => moments::sum_over(&reduction, reduction.tiling.len as f64),
        ReduceKind::Var { correction } => moments::variance(&reduction, correction),
        ReduceKind::Norm { p } => norm::norms(&reduction, p),
        ReduceKind::Divisor { p, eps } => norm::divisors(&reduction, p, eps),
        kind => with_wide!(reduce.input.dtype, |W| reduce_any_dtype::<W>(
            &reduction, kind
        )),
    }
}

fn unchanged<W>(value: W, _: W, _: usize) -> W {
    value
}

fn reduce_any_dtype<W: Number>(reduction: &Reduction<'_>, kind: ReduceKind) -> Result<()> {
    let lowest = W::from_f64(f64::NEG_INFINITY);
    let highest = W::from_f64(f64::INFINITY);
    let truth = |x: W, _, _| W::from_bool(x != W::ZERO);
    let fold: &dyn FoldLoops<W> = match kind {
        ReduceKind::Sum => &Fold::new(W::ZERO, unchanged, W::plus),
        ReduceKind::Prod => &Fold::new(W::ONE, unchanged, W::times),
        ReduceKind::Max | ReduceKind::ArgMax => &Fold::new(lowest, unchanged, W::max_or_nan),
        ReduceKind::Min | ReduceKind::ArgMin => &Fold::new(highest, unchanged, W::min_or_nan),
        ReduceKind::Any => &Fold::new(W::ZERO, truth, W::max_or_nan),
        _ => &Fold::new(W::ONE, truth, W::min_or_nan),
    };
    let results = reduction.fold(fold, &[])?;
    if !matches!(kind, ReduceKind::ArgMax | ReduceKind::ArgMin) {
        return reduction.finish(results, |result| result);
    }
    // If a line holds a NaN, its extreme is NaN, which equals nothing.
    let index_if_extreme = |x: W, extreme: W, index: usize| {
        if (x == extreme) | x.is_nan() {
            W::from_i64(index as i64)
        } else {
            highest
        }
    };
    let indices = reduction.fold(
        &Fold::new(highest, index_if_extreme, W::min_or_nan),
        &results,
    )?;
    reduction.finish(indices, |index| index)
}

/// Maps each element and combines the results. `map` takes the element, its line's result from an
/// earlier fold, and its index in the line.
struct Fold<W, M, C> {
    identity: W,
    map: M,
    combine: C,
}

impl<W: Number, M: Fn(W, W, usize) -> W, C: Fn(W, W) -> W> Fold<W, M, C> {
    fn new(identity: W, map: M, combine: C) -> Self {
        Self {
            identity,
            map,
            combine,
        }
    }
}

/// The inner loops of a [`Fold`], as a trait object, so that the code around them is compiled once
/// for each type and not once for each fold.
trait FoldLoops<W>: Sync {
    fn identity(&self) -> W;
    fn combine(&self, a: W, b: W) -> W;
    /// Folds part of one line, which starts at `index`.
    fn along(&self, isa: Isa, values: &[W], earlier: W, index: usize) -> W;
    /// Folds one element of each of many lines into their totals. Each is at `index` in its line.
    fn across(&self, isa: Isa, totals: &mut [W], values: &[W], earlier: &[W], index: usize);
}

impl<W, M, C> FoldLoops<W> for Fold<W, M, C>
where
    W: Number,
    M: Fn(W, W, usize) -> W + Sync,
    C: Fn(W, W) -> W + Sync,
{
    fn identity(&self) -> W {
        self.identity
    }

    fn combine(&self, a: W, b: W) -> W {
        (self.combine)(a, b)
    }

    fn along(&self, isa: Isa, values: &[W], earlier: W, index: usize) -> W {
        let map = |value, nth| (self.map)(value, earlier, index.wrapping_add(nth));
        vectorized!(isa, |_| lanes::fold_indexed(
            values,
            self.identity,
            map,
            &self.combine
        ))
    }

    fn across(&self, isa: Isa, totals: &mut [W], values: &[W], earlier: &[W], index: usize) {
        vectorized!(isa, |_| {
            for (total, (&value, &earlier)) in totals.iter_mut().zip(values.iter().zip(earlier)) {
                *total = (self.combine)(*total, (self.map)(value, earlier, index));
            }
        });
    }
}

/// Takes some lines, a segment of them, a stage, and the totals into which it folds them.
type FoldTile<'f, W> =
    dyn Fn(Range<usize>, Range<usize>, &mut [W], &mut [W]) -> Result<()> + Sync + 'f;

struct Reduction<'a> {
    cx: &'a Context<'a>,
    reduce: &'a Reduce,
    tiling: ReduceTiling,
    input: Reader<'a>,
    output: Writer<'a>,
}

impl<'a> Reduction<'a> {
    /// Only f64 inputs can overflow or underflow, because sums and squares are computed in f64.
    fn has_f64_input(&self) -> bool {
        self.reduce.input.dtype == DType::F64
    }

    /// Folds every line. The first elements of the result are the lines' totals. `earlier` is the
    /// result of an earlier fold, or empty.
    fn fold<W: Number>(&self, fold: &dyn FoldLoops<W>, earlier: &[W]) -> Result<Scratch<'a, W>> {
        self.fold_tiles(fold, &|lines, segment, stage, totals| {
            if self.tiling.goes_across_lines {
                self.fold_across(fold, earlier, lines, segment, stage, totals)
            } else {
                self.fold_along(fold, earlier, lines, segment, stage, totals)
            }
        })
    }

    /// Like [`Self::fold`], with `fold_tile` for the work of one tile.
    fn fold_tiles<W: Number>(
        &self,
        fold: &dyn FoldLoops<W>,
        fold_tile: &FoldTile<'_, W>,
    ) -> Result<Scratch<'a, W>> {
        let ReduceTiling {
            lines,
            len,
            group,
            segments,
            ..
        } = self.tiling;
        let groups = lines.div_ceil(group);
        let mut totals = self.cx.scratch::<W>(self.tiling.tiles() * group)?;
        let start = || self.cx.scratch::<W>(CHUNK_LEN);
        self.cx
            .chunks_with(&mut totals, group, start, |stage, tile, totals| {
                let lines = piece(lines, group, tile % groups);
                let segment = piece(len, len.div_ceil(segments), tile / groups);
                totals.fill(fold.identity());
                fold_tile(lines, segment, stage, totals)
            })?;
        let (first, rest) = totals.split_at_mut(groups * group);
        for segment in rest.chunks(first.len()) {
            for (total, &more) in first.iter_mut().zip(segment) {
                *total = fold.combine(*total, more);
            }
        }
        Ok(totals)
    }

    fn fold_along<W: Number>(
        &self,
        fold: &dyn FoldLoops<W>,
        earlier: &[W],
        lines: Range<usize>,
        segment: Range<usize>,
        stage: &mut [W],
        totals: &mut [W],
    ) -> Result<()> {
        for (line, total) in lines.zip(totals) {
            let earlier = earlier.get(line).copied().unwrap_or_default();
            for (nth, chunk) in pieces(segment.clone(), CHUNK_LEN).enumerate() {
                self.cx.check_cancel_sometimes(nth)?;
                let index = line * self.tiling.len + chunk.start;
                let values = self.input.read(index, &mut stage[..chunk.len()]);
                let more = fold.along(self.cx.isa(), values, earlier, chunk.start);
                *total = fold.combine(*total, more);
            }
        }
        Ok(())
    }

    fn fold_across<W: Number>(
        &self,
        fold: &dyn FoldLoops<W>,
        earlier: &[W],
        lines: Range<usize>,
        segment: Range<usize>,
        stage: &mut [W],
        totals: &mut [W],
    ) -> Result<()> {
        for (lines, totals) in pieces(lines, CHUNK_LEN).zip(totals.chunks_mut(CHUNK_LEN)) {
            for (nth, index) in segment.clone().enumerate() {
                self.cx.check_cancel_sometimes(nth)?;
                let first = index * self.tiling.lines + lines.start;
                let values = self.input.read(first, &mut stage[..lines.len()]);
                let earlier = earlier.get(lines.clone()).unwrap_or(values);
                fold.across(self.cx.isa(), totals, values, earlier, index);
            }
        }
        Ok(())
    }

    /// Turns each total into a result, and writes it to the output.
    fn finish<W: Number>(
        &self,
        mut totals: Scratch<'_, W>,
        to_result: impl Fn(W) -> W + Sync,
    ) -> Result<()> {
        let totals = &mut totals[..self.tiling.lines];
        self.cx.chunks_with(
            totals,
            TILE_LEN,
            || Ok(()),
            |(), tile, totals| {
                totals
                    .iter_mut()
                    .for_each(|total| *total = to_result(*total));
                // SAFETY: tiles do not overlap.
                unsafe { self.output.store(tile * TILE_LEN, totals) };
                Ok(())
            },
        )
    }

    /// Like [`Self::finish`], except that `redo` recomputes the result of any line whose total is
    /// not reliable. `is_reliable` takes the line's index and its total.
    fn finish_or_redo(
        &self,
        mut totals: Scratch<'_, f64>,
        to_result: impl Fn(f64) -> f64 + Sync,
        is_reliable: impl Fn(usize, f64) -> bool + Sync,
        redo: impl Fn(&mut LineFolder<'_>, f64) -> Result<f64> + Sync,
    ) -> Result<()> {
        let totals = &mut totals[..self.tiling.lines];
        self.cx.chunks_with(
            totals,
            TILE_LEN,
            || Ok(()),
            |(), tile, totals| {
                let first = tile * TILE_LEN;
                let lines = first..first + totals.len();
                // With no early exit, this loop and the next vectorise.
                let are_reliable = (lines.clone().zip(&*totals))
                    .fold(true, |all, (index, &total)| all & is_reliable(index, total));
                if are_reliable {
                    totals
                        .iter_mut()
                        .for_each(|total| *total = to_result(*total));
                } else {
                    let mut line = LineFolder::new(self)?;
                    for (index, total) in lines.zip(totals.iter_mut()) {
                        *total = match is_reliable(index, *total) {
                            true => to_result(*total),
                            false => redo(line.move_to(index), *total)?,
                        };
                    }
                }
                // SAFETY: tiles do not overlap.
                unsafe { self.output.store(first, totals) };
                Ok(())
            },
        )
    }
}

#[cfg(test)]
mod tests;
