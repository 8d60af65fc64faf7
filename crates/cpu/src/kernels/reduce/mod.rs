//! Reductions, as one or two folds in a 64-bit type.
//!
//! A line is the elements that make one result. Long lines are cut into segments, by their shape
//! alone, so that threads can share them without changing the order of any sum.

mod line;
mod moments;
mod norm;

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{Reduce, ReduceKind};
use tenside_core::tensor::DType;

use self::line::Line;
use crate::Cpu;
use crate::operands::flat::{Reader, Writer};
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{CHUNK, TILE, lines_per_tile, piece, pieces, side_by_side, turned};
use crate::simd::isa::{Isa, vectorized};
use crate::simd::lanes;
use crate::simd::number::{Number, with_wide};

/// Lines are cut into segments only until there are this many tiles.
const ENOUGH_TILES: usize = 64;

struct Plan {
    lines: usize,
    len: usize,
    side_by_side: bool,
    /// Lines in a tile.
    group: usize,
    segments: usize,
}

impl Plan {
    fn new(reduce: &Reduce) -> Self {
        let lines = reduce.output.count();
        let len = reduce.input.count() / lines;
        let side_by_side = side_by_side(&reduce.input, reduce.axes);
        let least = if side_by_side { CHUNK } else { 1 };
        let group = lines_per_tile(len).max(least).min(lines);
        let most = (ENOUGH_TILES / lines.div_ceil(group)).max(1);
        let segments = (len * group / TILE).clamp(1, most);
        Self {
            lines,
            len,
            side_by_side,
            group,
            segments,
        }
    }

    fn tiles(&self) -> usize {
        self.lines.div_ceil(self.group) * self.segments
    }
}

pub(super) fn scratch(cpu: &Cpu, reduce: &Reduce) -> usize {
    let plan = Plan::new(reduce);
    let stages = cpu.workers(plan.tiles()) * CHUNK;
    (2 * plan.tiles() * plan.group + stages) * size_of::<u64>()
}

pub(super) fn run(cx: &Context<'_>, reduce: &Reduce) -> Result<()> {
    let plan = Plan::new(reduce);
    let input = match plan.side_by_side {
        true => cx.reader(&turned(&reduce.input, reduce.axes)),
        false => cx.reader(&reduce.input),
    };
    let output = cx.writer(&reduce.output);
    let job = Job {
        cx,
        reduce,
        plan,
        input,
        output,
    };
    match reduce.kind {
        ReduceKind::Sum if job.is_of_f64() => moments::sum_over(&job, 1.0),
        ReduceKind::Mean => moments::sum_over(&job, job.plan.len as f64),
        ReduceKind::Var { correction } => moments::variance(&job, correction),
        ReduceKind::Norm { p } => norm::norms(&job, p),
        ReduceKind::Divisor { p, eps } => norm::divisors(&job, p, eps),
        kind => with_wide!(reduce.input.dtype, |W| of_any_dtype::<W>(&job, kind)),
    }
}

fn same<W>(value: W, _: W, _: usize) -> W {
    value
}

fn of_any_dtype<W: Number>(job: &Job<'_>, kind: ReduceKind) -> Result<()> {
    let (lowest, highest) = (W::from_f64(f64::NEG_INFINITY), W::from_f64(f64::INFINITY));
    let truth = |x: W, _, _| W::from_bool(x != W::ZERO);
    let fold: &dyn Folds<W> = match kind {
        ReduceKind::Sum => &Fold::new(W::ZERO, same, W::plus),
        ReduceKind::Prod => &Fold::new(W::ONE, same, W::times),
        ReduceKind::Max | ReduceKind::ArgMax => &Fold::new(lowest, same, W::greatest),
        ReduceKind::Min | ReduceKind::ArgMin => &Fold::new(highest, same, W::least),
        ReduceKind::Any => &Fold::new(W::ZERO, truth, W::greatest),
        _ => &Fold::new(W::ONE, truth, W::least),
    };
    let results = job.fold(fold, &[])?;
    if !matches!(kind, ReduceKind::ArgMax | ReduceKind::ArgMin) {
        return job.finish(results, |result| result);
    }
    // A line that holds a NaN has that for its extreme.
    let place = |x: W, extreme: W, index: usize| {
        if (x == extreme) | x.is_nan() {
            W::from_i64(index as i64)
        } else {
            highest
        }
    };
    let places = job.fold(&Fold::new(highest, place, W::least), &results)?;
    job.finish(places, |place| place)
}

/// `map` takes an element, its line's result from an earlier fold, and its index in the line.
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

/// The inner loops of a [`Fold`], so that the rest is compiled once for each type.
trait Folds<W>: Sync {
    fn identity(&self) -> W;
    fn combine(&self, a: W, b: W) -> W;
    /// Folds part of one line, which starts at `index`.
    fn along(&self, isa: Isa, values: &[W], earlier: W, index: usize) -> W;
    /// Folds in the element at `index` of each of many lines.
    fn across(&self, isa: Isa, totals: &mut [W], values: &[W], earlier: &[W], index: usize);
}

impl<W, M, C> Folds<W> for Fold<W, M, C>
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

struct Job<'a> {
    cx: &'a Context<'a>,
    reduce: &'a Reduce,
    plan: Plan,
    input: Reader<'a>,
    output: Writer<'a>,
}

impl<'a> Job<'a> {
    /// Sums and squares of narrower floats cannot leave the range of f64, in which they are taken.
    fn is_of_f64(&self) -> bool {
        self.reduce.input.dtype == DType::F64
    }

    /// The result starts with a value for each line. `earlier` is such a result, or empty.
    fn fold<W: Number>(&self, fold: &dyn Folds<W>, earlier: &[W]) -> Result<Scratch<'a, W>> {
        let Plan {
            lines,
            len,
            group,
            segments,
            ..
        } = self.plan;
        let groups = lines.div_ceil(group);
        let mut totals = self.cx.scratch::<W>(self.plan.tiles() * group)?;
        let start = || self.cx.scratch::<W>(CHUNK);
        self.cx
            .chunks_with(&mut totals, group, start, |stage, tile, totals| {
                let lines = piece(lines, group, tile % groups);
                let segment = piece(len, len.div_ceil(segments), tile / groups);
                totals.fill(fold.identity());
                if self.plan.side_by_side {
                    self.fold_across(fold, earlier, lines, segment, stage, totals)
                } else {
                    self.fold_along(fold, earlier, lines, segment, stage, totals)
                }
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
        fold: &dyn Folds<W>,
        earlier: &[W],
        lines: Range<usize>,
        segment: Range<usize>,
        stage: &mut [W],
        totals: &mut [W],
    ) -> Result<()> {
        for (line, total) in lines.zip(totals) {
            let earlier = earlier.get(line).copied().unwrap_or_default();
            for (nth, chunk) in pieces(segment.clone(), CHUNK).enumerate() {
                self.cx.check_sometimes(nth)?;
                let index = line * self.plan.len + chunk.start;
                let values = self.input.read(index, &mut stage[..chunk.len()]);
                let more = fold.along(self.cx.isa(), values, earlier, chunk.start);
                *total = fold.combine(*total, more);
            }
        }
        Ok(())
    }

    fn fold_across<W: Number>(
        &self,
        fold: &dyn Folds<W>,
        earlier: &[W],
        lines: Range<usize>,
        segment: Range<usize>,
        stage: &mut [W],
        totals: &mut [W],
    ) -> Result<()> {
        for (lines, totals) in pieces(lines, CHUNK).zip(totals.chunks_mut(CHUNK)) {
            for (nth, index) in segment.clone().enumerate() {
                self.cx.check_sometimes(nth)?;
                let first = index * self.plan.lines + lines.start;
                let values = self.input.read(first, &mut stage[..lines.len()]);
                let earlier = earlier.get(lines.clone()).unwrap_or(values);
                fold.across(self.cx.isa(), totals, values, earlier, index);
            }
        }
        Ok(())
    }

    fn finish<W: Number>(
        &self,
        mut totals: Scratch<'_, W>,
        last: impl Fn(W) -> W + Sync,
    ) -> Result<()> {
        let totals = &mut totals[..self.plan.lines];
        self.cx.chunks_with(
            totals,
            TILE,
            || Ok(()),
            |(), tile, totals| {
                totals.iter_mut().for_each(|total| *total = last(*total));
                // SAFETY: tiles do not overlap.
                unsafe { self.output.store(tile * TILE, totals) };
                Ok(())
            },
        )
    }

    /// As [`Self::finish`], except that `redo` gives the result of a line whose total is not sound.
    /// `is_sound` takes the line's index and its total.
    fn finish_or_redo(
        &self,
        mut totals: Scratch<'_, f64>,
        last: impl Fn(f64) -> f64 + Sync,
        is_sound: impl Fn(usize, f64) -> bool + Sync,
        redo: impl Fn(&mut Line<'_>, f64) -> Result<f64> + Sync,
    ) -> Result<()> {
        let totals = &mut totals[..self.plan.lines];
        self.cx.chunks_with(
            totals,
            TILE,
            || Ok(()),
            |(), tile, totals| {
                let first = tile * TILE;
                let lines = first..first + totals.len();
                // With no early exit, this loop and the next vectorise.
                let are_sound = (lines.clone().zip(&*totals))
                    .fold(true, |all, (index, &total)| all & is_sound(index, total));
                if are_sound {
                    totals.iter_mut().for_each(|total| *total = last(*total));
                } else {
                    let mut line = Line::new(self)?;
                    for (index, total) in lines.zip(totals.iter_mut()) {
                        *total = match is_sound(index, *total) {
                            true => last(*total),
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
