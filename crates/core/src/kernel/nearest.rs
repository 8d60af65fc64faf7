//! The kernels that search a table's vectors, and that make the compact codes for them.
//!
//! They run only on the CPU. A table changes between any two searches, so its rows are part of the
//! kernel, and their plan is made for one run.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Operand;
use crate::tensor::DType;

/// How a row is scored against a query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Metric {
    /// The inner product. Higher is better.
    Dot,
    /// The cosine, which is 0 if either vector is zero. Higher is better.
    Cosine,
    /// The Euclidean distance. Lower is better.
    L2,
}

/// Finds each query's best rows, best first. Of two rows with one score, the lower position wins.
///
/// A score's bits depend on its query and its row alone: not on the other queries, on which rows are
/// selected, or on how the rows are cut into segments.
#[derive(Debug)]
pub struct Nearest {
    pub metric: Metric,
    /// The rows' dtype, which holds floats. They are scored as f32, and are finite as that.
    pub dtype: DType,
    /// Contiguous `f32[queries, width]`, and finite. The width is not 0.
    pub queries: Operand,
    pub segments: Vec<SearchedSegment>,
    /// Contiguous `f32[queries, k]`.
    pub scores: Operand,
    /// Contiguous `i64[queries, k]`. A query with fewer than `k` selected rows gets -1s at the end,
    /// whose scores are the worst infinity.
    pub positions: Operand,
}

impl Nearest {
    /// See [`super::Kernel::cost`].
    pub(super) fn cost(&self) -> f64 {
        let width = self.queries.size_from_end(0);
        let k = self.scores.size_from_end(0);
        let read_row = 5.0 + self.dtype.bytes_for(width) as f64 / 16.0;
        let score_row = 2.0 + width as f64 / 32.0;
        let estimate_row = 0.5 + width as f64 / 512.0;
        let mut cost = self.scores.count() as f64 * 100.0;
        let mut rescores = false;
        for segment in &self.segments {
            let mut rows_read = 0;
            for selection in &segment.selections {
                let queries = selection.queries.len() as f64;
                let selected = selection.count(segment.row_count);
                if segment.is_worth_estimating(selected, k) {
                    cost += (queries + 1.0) * segment.row_count as f64 * estimate_row;
                    rescores = true;
                } else {
                    cost += queries * selected as f64 * score_row;
                    rows_read += selected;
                }
            }
            cost += 200.0 + rows_read.min(segment.row_count) as f64 * read_row;
        }
        if rescores {
            cost += self.scores.count() as f64 * 16.0 * read_row;
        }
        cost
    }
}

/// Some rows of a table, and which queries see which of them.
#[derive(Debug)]
pub struct SearchedSegment {
    pub row_count: usize,
    /// Contiguous `[row_count, width]`, starting on a cache line.
    pub vectors: Bytes,
    /// What [`EncodeBits`] made of the vectors. If it is given, only the rows whose codes look best
    /// are scored, so a good row may be missed. They start on a cache line.
    pub codes: Option<Bytes>,
    /// Their ranges of queries rise, and do not overlap.
    pub selections: Vec<Selection>,
}

impl SearchedSegment {
    /// Whether scanning the codes is faster than scoring this many selected rows for the best `k`.
    pub fn is_worth_estimating(&self, selected: usize, k: usize) -> bool {
        self.codes.is_some() && selected > self.row_count / 32 && selected / 8 >= k
    }
}

/// The rows of a segment that some queries see.
#[derive(Debug)]
pub struct Selection {
    pub queries: Range<usize>,
    /// Row `i` is selected if bit `i % 64` of word `i / 64` is set. No bit is set past the last row.
    /// `None` selects all.
    pub rows: Option<Arc<[u64]>>,
    /// What the output calls the segment's first row.
    pub first_position: u64,
}

impl Selection {
    /// How many of a segment's `row_count` rows it selects.
    pub fn count(&self, row_count: usize) -> usize {
        let ones = |words: &[u64]| words.iter().map(|word| word.count_ones() as usize).sum();
        self.rows.as_deref().map_or(row_count, ones)
    }
}

/// Makes a segment's codes, with about one bit for each element. They serve every metric, and are
/// never stored, so their layout may change.
#[derive(Debug)]
pub struct EncodeBits {
    /// Contiguous `[rows, width]`, as in [`Nearest`].
    pub vectors: Operand,
    /// Contiguous `u8`, as many as [`Self::codes_len`] says.
    pub codes: Operand,
}

impl EncodeBits {
    pub fn codes_len(rows: usize, width: usize) -> usize {
        // A header and a direction, then blocks of 64 rows with the bits and three factors of each.
        let bits = width.next_multiple_of(64);
        64 + 4 * bits + rows.next_multiple_of(64) * (bits / 8 + 12)
    }
}
