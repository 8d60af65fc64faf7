//! Keeps each query's best rows, and writes them out.
//!
//! Rows are compared by their *merit*, which is the score, negated if lower scores are better. They
//! arrive in any order and from any thread. The result does not depend on that, because merits with
//! their positions have a total order.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use tenside_core::error::Result;
use tenside_core::kernel::{Metric, Nearest};

use super::queries;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{lines_per_tile, piece};

/// Up to this many entries are sorted at once, and more in pieces, so that a call can be cancelled.
const MAX_SORTED_LEN: usize = if cfg!(test) { 64 } else { 32 << 10 };

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    position: u64,
    /// Rises as the merit falls, and is highest for NaN.
    key: u32,
    merit: f32,
}

impl Entry {
    fn new(merit: f32, position: u64) -> Self {
        // Adding 0 turns -0 into 0, so that the two tie.
        let key = (merit + 0.0).to_bits() ^ if merit < 0.0 { 0 } else { u32::MAX >> 1 };
        Self {
            position,
            key: if merit.is_nan() { u32::MAX } else { key },
            merit,
        }
    }

    /// Lower is better.
    fn rank(&self) -> u128 {
        u128::from(self.key) << 64 | u128::from(self.position)
    }
}

/// The rows that may still be among one query's best.
struct Candidates<'a> {
    /// Room for twice as many as are kept.
    entries: &'a mut [Entry],
    len: usize,
    /// An entry of this rank or a higher one cannot be among the best.
    limit: u128,
}

pub(super) struct Best<'a> {
    kernel: &'a Nearest,
    kept: usize,
    /// The bits of each query's [`Self::threshold`].
    thresholds: Vec<AtomicU32>,
    candidates: Vec<Mutex<Candidates<'a>>>,
}

/// How many rows a query can get, but at least 1.
fn kept(kernel: &Nearest) -> usize {
    let rows: usize = kernel.segments.iter().map(|each| each.row_count).sum();
    kernel.scores.size_from_end(0).min(rows.max(1))
}

pub(super) fn scratch(kernel: &Nearest) -> usize {
    let fixed = size_of::<AtomicU32>() + size_of::<Mutex<Candidates>>();
    queries::count(kernel).saturating_mul(fixed + 2 * kept(kernel) * size_of::<Entry>())
}

/// Allocates the storage that [`Best::new`] needs.
pub(super) fn allocate<'c>(cx: &'c Context<'_>, kernel: &Nearest) -> Result<Scratch<'c, Entry>> {
    cx.scratch(queries::count(kernel) * 2 * kept(kernel))
}

impl<'a> Best<'a> {
    pub(super) fn new(
        cx: &Context<'_>,
        kernel: &'a Nearest,
        storage: &'a mut [Entry],
    ) -> Result<Self> {
        let kept = kept(kernel);
        let mut thresholds = Vec::with_capacity(queries::count(kernel));
        let mut candidates = Vec::with_capacity(queries::count(kernel));
        for (nth, entries) in storage.chunks_mut(2 * kept).enumerate() {
            cx.check_cancel_sometimes(nth)?;
            thresholds.push(AtomicU32::new(f32::NEG_INFINITY.to_bits()));
            candidates.push(Mutex::new(Candidates {
                entries,
                len: 0,
                limit: u128::MAX,
            }));
        }
        Ok(Self {
            kernel,
            kept,
            thresholds,
            candidates,
        })
    }

    /// A row whose merit is below this cannot be among the query's best. It is never NaN.
    #[inline(always)]
    pub(super) fn threshold(&self, query: usize) -> f32 {
        f32::from_bits(self.thresholds[query].load(Relaxed))
    }

    /// The `k`th best merit so far, or -infinity. Unlike [`Self::threshold`], it does not depend on
    /// the order in which the rows were offered.
    pub(super) fn settled_threshold(&self, query: usize) -> f32 {
        self.prune(query, &mut self.candidates[query].lock());
        self.threshold(query)
    }

    /// Adds rows, as merits and positions. None may be offered twice.
    pub(super) fn offer(&self, query: usize, rows: &[(f32, u64)]) {
        let candidates = &mut *self.candidates[query].lock();
        for &(merit, position) in rows {
            let entry = Entry::new(merit, position);
            if entry.rank() < candidates.limit {
                candidates.entries[candidates.len] = entry;
                candidates.len += 1;
                if candidates.len == candidates.entries.len() {
                    self.prune(query, candidates);
                }
            }
        }
    }

    /// Drops all but the best, and raises the threshold to the worst of those.
    fn prune(&self, query: usize, candidates: &mut Candidates<'_>) {
        if candidates.len >= self.kept {
            let entries = &mut candidates.entries[..candidates.len];
            let (_, worst, _) = entries.select_nth_unstable_by_key(self.kept - 1, Entry::rank);
            candidates.len = self.kept;
            candidates.limit = worst.rank();
            let threshold = worst.merit.max(f32::NEG_INFINITY);
            self.thresholds[query].store(threshold.to_bits(), Relaxed);
        }
    }

    /// Writes the kernel's outputs.
    pub(super) fn write(&self, cx: &Context<'_>) -> Result<()> {
        let scores = cx.writer(&self.kernel.scores);
        let positions = cx.writer(&self.kernel.positions);
        let k = self.kernel.scores.size_from_end(0);
        let sign = match self.kernel.metric {
            Metric::Dot | Metric::Cosine => 1.0,
            Metric::L2 => -1.0,
        };
        let group = lines_per_tile(k);
        cx.tiles(self.candidates.len().div_ceil(group), |tile| {
            for query in piece(self.candidates.len(), group, tile) {
                let candidates = &mut *self.candidates[query].lock();
                self.prune(query, candidates);
                let found = &mut candidates.entries[..candidates.len];
                sort(cx, found)?;
                for nth in 0..k {
                    cx.check_cancel_sometimes(nth)?;
                    let (merit, position) = match found.get(nth) {
                        Some(entry) => (entry.merit, entry.position as i64),
                        None => (f32::NEG_INFINITY, -1),
                    };
                    // SAFETY: each query belongs to one tile.
                    unsafe {
                        scores.store_bits(query * k + nth, &[sign * merit]);
                        positions.store_bits(query * k + nth, &[position]);
                    }
                }
            }
            Ok(())
        })
    }
}

fn sort(cx: &Context<'_>, entries: &mut [Entry]) -> Result<()> {
    if entries.len() <= MAX_SORTED_LEN {
        entries.sort_unstable_by_key(Entry::rank);
        return Ok(());
    }
    cx.check_cancel()?;
    let (better, _, worse) = entries.select_nth_unstable_by_key(entries.len() / 2, Entry::rank);
    sort(cx, better)?;
    sort(cx, worse)
}
