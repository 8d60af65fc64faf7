//! A work-stealing queue of tiles.
//!
//! Each worker starts on its own range of tiles, so that it reads memory in order and can reuse
//! what it has packed. Then it steals from the far ends of the other workers' ranges.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::tiling::piece;

pub(crate) struct TileQueue {
    ranges: SmallVec<[Mutex<Range<usize>>; 4]>,
    joined: AtomicUsize,
}

impl TileQueue {
    pub(crate) fn new(tiles: usize, workers: usize) -> Self {
        let range = |nth| Mutex::new(piece(tiles, tiles.div_ceil(workers), nth));
        Self {
            ranges: (0..workers).map(range).collect(),
            joined: AtomicUsize::new(0),
        }
    }

    /// Adds a worker, and returns its tiles. The iterator ends only when no tile is left, even if
    /// no other worker ever joins.
    pub(crate) fn join(&self) -> impl Iterator<Item = usize> {
        let own = self.joined.fetch_add(1, Relaxed);
        let all = &self.ranges;
        (0..all.len()).flat_map(move |nth| {
            let range = &all[(own + nth) % all.len()];
            std::iter::from_fn(move || match nth {
                0 => range.lock().next(),
                _ => range.lock().next_back(),
            })
        })
    }

    /// Drops the tiles that no worker has taken yet.
    pub(crate) fn clear(&self) {
        for range in &self.ranges {
            *range.lock() = 0..0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tile_is_taken_once_however_few_workers_join() {
        for (tiles, workers, joiners) in [(0, 0, 1), (1, 1, 1), (7, 3, 1), (7, 3, 3), (9, 8, 2)] {
            let shares = TileQueue::new(tiles, workers);
            let mut joined: Vec<_> = (0..joiners).map(|_| shares.join()).collect();
            let turns = (0..tiles * joiners).filter_map(|turn| joined[turn % joiners].next());
            let mut taken: Vec<_> = turns.collect();
            taken.sort_unstable();
            assert_eq!(taken, Vec::from_iter(0..tiles));
        }
    }

    #[test]
    fn a_worker_takes_its_own_range_forward_and_steals_backward() {
        assert_eq!(Vec::from_iter(TileQueue::new(4, 2).join()), [0, 1, 3, 2]);
    }
}
