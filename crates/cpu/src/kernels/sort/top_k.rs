//! A streaming top-k, for a matmul's epilogue: keeps the best few of each line of f32 scores.
//!
//! Scores arrive in any order and from any thread. The result does not depend on that, because
//! scores with their indices have a total order.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use tenside_core::error::Result;
use tenside_core::kernel::Sort;

use super::outputs::SortOutputs;
use crate::operands::flat::Reader;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{lines_per_tile, piece};
use crate::simd::isa::{Isa, vectorized};

/// How many scores are compared with the threshold at once.
const CHUNK_LEN: usize = 128;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    /// The score's key in the high half, and its index in the low half. Lower is better.
    rank: u64,
    score: f32,
    index: u32,
}

/// The entries of one line that may still be among its best.
struct Candidates<'a> {
    /// An entry whose rank is this or higher cannot be among the best.
    threshold: AtomicU64,
    /// How many entries are in use, and room for twice as many as are kept.
    entries: Mutex<(usize, &'a mut [Entry])>,
}

pub(crate) struct TopK<'a> {
    isa: Isa,
    sort: &'a Sort,
    len: usize,
    kept: usize,
    mask: Option<Reader<'a>>,
    lines: Vec<Candidates<'a>>,
}

fn lines(sort: &Sort) -> usize {
    sort.input.count() / sort.input.size_from_end(0)
}

pub(crate) fn scratch(sort: &Sort) -> usize {
    lines(sort).saturating_mul(size_of::<Candidates>() + 2 * sort.kept() * size_of::<Entry>())
}

/// Allocates the storage that [`TopK::new`] needs.
pub(crate) fn allocate<'c>(cx: &'c Context<'_>, sort: &Sort) -> Result<Scratch<'c, Entry>> {
    cx.scratch(lines(sort) * 2 * sort.kept())
}

/// A key whose unsigned order is that of the scores, with NaN as largest. `flip` is all ones for a
/// descending order, and else 0.
#[inline(always)]
fn key(score: f32, flip: u32) -> u32 {
    // Adding 0 turns -0 into 0, so that the two tie.
    let ordered = (score + 0.0).to_bits() ^ if score < 0.0 { u32::MAX } else { 1 << 31 };
    flip ^ if score.is_nan() { u32::MAX } else { ordered }
}

impl<'a> TopK<'a> {
    pub(crate) fn new(cx: &Context<'a>, sort: &'a Sort, storage: &'a mut [Entry]) -> Result<Self> {
        let mut lines = Vec::with_capacity(lines(sort));
        for (nth, entries) in storage.chunks_mut(2 * sort.kept()).enumerate() {
            cx.check_cancel_sometimes(nth)?;
            lines.push(Candidates {
                threshold: AtomicU64::new(u64::MAX),
                entries: Mutex::new((0, entries)),
            });
        }
        Ok(Self {
            isa: cx.isa(),
            sort,
            len: sort.input.size_from_end(0),
            kept: sort.kept(),
            mask: sort.mask.as_ref().map(|mask| cx.reader(mask)),
            lines,
        })
    }

    /// Adds consecutive scores, the first of which has this row-major index.
    pub(crate) fn push(&self, mut index: usize, mut scores: &[f32]) {
        while !scores.is_empty() {
            let (some, rest) = scores.split_at(scores.len().min(self.len - index % self.len));
            self.push_to_line(&self.lines[index / self.len], index, some);
            index += some.len();
            scores = rest;
        }
    }

    fn push_to_line(&self, line: &Candidates<'_>, index: usize, scores: &[f32]) {
        let flip = if self.sort.descending { u32::MAX } else { 0 };
        for (scores, first) in scores.chunks(CHUNK_LEN).zip((index..).step_by(CHUNK_LEN)) {
            let threshold = (line.threshold.load(Relaxed) >> 32) as u32;
            let best = vectorized!(self.isa, |_| {
                let mut best = u32::MAX;
                for &score in scores {
                    best = best.min(key(score, flip));
                }
                best
            });
            if best <= threshold {
                self.insert(line, first, scores, flip);
            }
        }
    }

    fn insert(&self, line: &Candidates<'_>, first: usize, scores: &[f32], flip: u32) {
        let mut unmasked = [1u8; CHUNK_LEN];
        if let Some(mask) = &self.mask {
            mask.load_bits(first, &mut unmasked[..scores.len()]);
        }
        let (count, entries) = &mut *line.entries.lock();
        let mut threshold = line.threshold.load(Relaxed);
        for ((&score, unmasked), index) in scores.iter().zip(unmasked).zip(first % self.len..) {
            let rank = u64::from(key(score, flip)) << 32 | index as u64;
            if (unmasked != 0) & (rank < threshold) {
                entries[*count] = Entry {
                    rank,
                    score,
                    index: index as u32,
                };
                *count += 1;
                if *count == entries.len() {
                    let worst =
                        entries.select_nth_unstable_by_key(self.kept - 1, |entry| entry.rank);
                    *count = self.kept;
                    threshold = worst.1.rank;
                    line.threshold.store(threshold, Relaxed);
                }
            }
        }
    }

    /// Writes the sort's outputs. Every score must have been pushed.
    pub(crate) fn write(&self, cx: &Context<'_>) -> Result<()> {
        let SortOutputs { values, indices } = SortOutputs::new(cx, self.sort);
        let worst = if self.sort.descending {
            f32::NEG_INFINITY
        } else {
            f32::INFINITY
        };
        let group = lines_per_tile(self.kept);
        cx.tiles(self.lines.len().div_ceil(group), |tile| {
            for line in piece(self.lines.len(), group, tile) {
                let (count, entries) = &mut *self.lines[line].entries.lock();
                let found = &mut entries[..*count];
                found.sort_unstable_by_key(|entry| entry.rank);
                for nth in 0..self.kept {
                    let best = found
                        .get(nth)
                        .map(|entry| (entry.score, i64::from(entry.index)));
                    let (score, index) = best.unwrap_or((worst, -1));
                    let position = line * self.kept + nth;
                    // SAFETY: each line belongs to one tile.
                    unsafe {
                        values
                            .iter()
                            .for_each(|to| to.store_bits(position, &[score]));
                        indices
                            .iter()
                            .for_each(|to| to.store_bits(position, &[index]));
                    }
                }
            }
            Ok(())
        })
    }
}
