//! Folds one line by itself, for the rare line whose first total overflowed or lost its precision.
//!
//! One thread folds the whole line, so the order of its sums depends only on its length.

use tenside_core::error::Result;

use super::{Fold, FoldLoops, Reduction};
use crate::operands::flat::Reader;
use crate::runtime::context::Scratch;
use crate::runtime::tiling::{CHUNK_LEN, pieces};
use crate::simd::number::Number;

pub(super) struct LineFolder<'a> {
    reduction: &'a Reduction<'a>,
    /// Reads one line after another, even where the main fold goes across the lines.
    input: Reader<'a>,
    stage: Scratch<'a, f64>,
    /// The index of the line's first element in the input.
    start: usize,
    /// How many chunks have been folded, over all lines.
    chunks: usize,
}

impl<'a> LineFolder<'a> {
    pub(super) fn new(reduction: &'a Reduction<'a>) -> Result<Self> {
        Ok(Self {
            reduction,
            input: reduction.cx.reader(&reduction.reduce.input),
            stage: reduction.cx.scratch(CHUNK_LEN)?,
            start: 0,
            chunks: 0,
        })
    }

    pub(super) fn move_to(&mut self, index: usize) -> &mut Self {
        self.start = index * self.reduction.tiling.len;
        self
    }

    /// The first element of the line, which must not be empty.
    pub(super) fn first(&mut self) -> f64 {
        self.input.read(self.start, &mut self.stage[..1])[0]
    }

    pub(super) fn sum(&mut self, term: impl Fn(f64) -> f64 + Sync) -> Result<f64> {
        self.fold(&Fold::new(0.0, |x, _, _| term(x), f64::plus))
    }

    pub(super) fn fold(&mut self, fold: &dyn FoldLoops<f64>) -> Result<f64> {
        let cx = self.reduction.cx;
        let mut total = fold.identity();
        for chunk in pieces(0..self.reduction.tiling.len, CHUNK_LEN) {
            cx.check_cancel_sometimes(self.chunks)?;
            self.chunks += 1;
            let stage = &mut self.stage[..chunk.len()];
            let values = self.input.read(self.start + chunk.start, stage);
            total = fold.combine(total, fold.along(cx.isa(), values, 0.0, chunk.start));
        }
        Ok(total)
    }
}
