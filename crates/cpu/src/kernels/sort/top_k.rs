//! Keeps the best few of each line of f32 scores, which come in any order and from any thread.
//! Scores and their indices have a total order, so what is kept does not depend on that.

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

/// How many scores are looked at together.
const GLANCE: usize = 128;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    /// The score's key, then its index. Less is better.
    rank: u64,
    score: f32,
    index: u32,
}

struct Line<'a> {
    /// No rank from this on can be among the best.
    bar: AtomicU64,
    /// How many entries are in use, and room for twice what is kept.
    entries: Mutex<(usize, &'a mut [Entry])>,
}

pub(crate) struct Sieve<'a> {
    isa: Isa,
    sort: &'a Sort,
    len: usize,
    kept: usize,
    mask: Option<Reader<'a>>,
    lines: Vec<Line<'a>>,
}

fn lines(sort: &Sort) -> usize {
    sort.input.count() / sort.input.size_from_end(0)
}

pub(crate) fn scratch(sort: &Sort) -> usize {
    lines(sort).saturating_mul(size_of::<Line>() + 2 * sort.kept() * size_of::<Entry>())
}

pub(crate) fn space<'c>(cx: &'c Context<'_>, sort: &Sort) -> Result<Scratch<'c, Entry>> {
    cx.scratch(lines(sort) * 2 * sort.kept())
}

/// Orders as a sort does, with NaN as largest. `flip` is all ones to put the largest first.
#[inline(always)]
fn key(score: f32, flip: u32) -> u32 {
    // Adding 0 makes -0 equal to it.
    let ordered = (score + 0.0).to_bits() ^ if score < 0.0 { u32::MAX } else { 1 << 31 };
    flip ^ if score.is_nan() { u32::MAX } else { ordered }
}

impl<'a> Sieve<'a> {
    pub(crate) fn new(cx: &Context<'a>, sort: &'a Sort, space: &'a mut [Entry]) -> Result<Self> {
        let mut lines = Vec::with_capacity(lines(sort));
        for (nth, entries) in space.chunks_mut(2 * sort.kept()).enumerate() {
            cx.check_sometimes(nth)?;
            lines.push(Line {
                bar: AtomicU64::new(u64::MAX),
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

    /// Takes scores from this row-major index on.
    pub(crate) fn offer(&self, mut index: usize, mut scores: &[f32]) {
        while !scores.is_empty() {
            let (some, rest) = scores.split_at(scores.len().min(self.len - index % self.len));
            self.offer_to(&self.lines[index / self.len], index, some);
            (index, scores) = (index + some.len(), rest);
        }
    }

    fn offer_to(&self, line: &Line<'_>, index: usize, scores: &[f32]) {
        let flip = if self.sort.descending { u32::MAX } else { 0 };
        for (scores, first) in scores.chunks(GLANCE).zip((index..).step_by(GLANCE)) {
            let bar = (line.bar.load(Relaxed) >> 32) as u32;
            let best = vectorized!(self.isa, |_| {
                let mut best = u32::MAX;
                for &score in scores {
                    best = best.min(key(score, flip));
                }
                best
            });
            if best <= bar {
                self.admit(line, first, scores, flip);
            }
        }
    }

    fn admit(&self, line: &Line<'_>, first: usize, scores: &[f32], flip: u32) {
        let mut seen = [1u8; GLANCE];
        if let Some(mask) = &self.mask {
            mask.load_bits(first, &mut seen[..scores.len()]);
        }
        let (count, entries) = &mut *line.entries.lock();
        let mut bar = line.bar.load(Relaxed);
        for ((&score, seen), index) in scores.iter().zip(seen).zip(first % self.len..) {
            let rank = u64::from(key(score, flip)) << 32 | index as u64;
            if (seen != 0) & (rank < bar) {
                entries[*count] = Entry {
                    rank,
                    score,
                    index: index as u32,
                };
                *count += 1;
                if *count == entries.len() {
                    let worst =
                        entries.select_nth_unstable_by_key(self.kept - 1, |entry| entry.rank);
                    (*count, bar) = (self.kept, worst.1.rank);
                    line.bar.store(bar, Relaxed);
                }
            }
        }
    }

    /// Writes the sort's outputs, once every score has been offered.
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
                    let ((score, index), place) =
                        (best.unwrap_or((worst, -1)), line * self.kept + nth);
                    // SAFETY: each line belongs to one tile.
                    unsafe {
                        values.iter().for_each(|to| to.store_bits(place, &[score]));
                        indices.iter().for_each(|to| to.store_bits(place, &[index]));
                    }
                }
            }
            Ok(())
        })
    }
}
