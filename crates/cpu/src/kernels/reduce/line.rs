//! Folds one line by itself, for the rare line whose first total overflowed or lost its precision.
//!
//! One thread takes the whole line, so the order of its sums follows from its length alone.

use tenside_core::error::Result;

use super::{Fold, Folds, Job};
use crate::operands::flat::Reader;
use crate::runtime::context::Scratch;
use crate::runtime::tiling::{CHUNK, pieces};
use crate::simd::number::Number;

pub(super) struct Line<'a> {
    job: &'a Job<'a>,
    /// Has the lines one after another, even where the job crosses them side by side.
    input: Reader<'a>,
    stage: Scratch<'a, f64>,
    /// The index of the line's first element in the input.
    start: usize,
    /// How many chunks have been folded, over all lines.
    chunks: usize,
}

impl<'a> Line<'a> {
    pub(super) fn new(job: &'a Job<'a>) -> Result<Self> {
        Ok(Self {
            job,
            input: job.cx.reader(&job.reduce.input),
            stage: job.cx.scratch(CHUNK)?,
            start: 0,
            chunks: 0,
        })
    }

    pub(super) fn move_to(&mut self, index: usize) -> &mut Self {
        self.start = index * self.job.plan.len;
        self
    }

    /// The line is not empty.
    pub(super) fn first(&mut self) -> f64 {
        self.input.read(self.start, &mut self.stage[..1])[0]
    }

    pub(super) fn sum(&mut self, term: impl Fn(f64) -> f64 + Sync) -> Result<f64> {
        self.fold(&Fold::new(0.0, |x, _, _| term(x), f64::plus))
    }

    pub(super) fn fold(&mut self, fold: &dyn Folds<f64>) -> Result<f64> {
        let cx = self.job.cx;
        let mut total = fold.identity();
        for chunk in pieces(0..self.job.plan.len, CHUNK) {
            cx.check_sometimes(self.chunks)?;
            self.chunks += 1;
            let stage = &mut self.stage[..chunk.len()];
            let values = self.input.read(self.start + chunk.start, stage);
            total = fold.combine(total, fold.along(cx.isa(), values, 0.0, chunk.start));
        }
        Ok(total)
    }
}
