//! Deals tiles out to workers. Each starts on a stretch of its own, so that it can reuse what it has
//! packed and reads memory in order, and then helps the others from their far ends.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::tiling::piece;

pub(crate) struct Shares {
    stretches: SmallVec<[Mutex<Range<usize>>; 4]>,
    joined: AtomicUsize,
}

impl Shares {
    pub(crate) fn new(tiles: usize, workers: usize) -> Self {
        let stretch = |nth| Mutex::new(piece(tiles, tiles.div_ceil(workers), nth));
        Self {
            stretches: (0..workers).map(stretch).collect(),
            joined: AtomicUsize::new(0),
        }
    }

    /// One more worker's tiles. It ends when none is left, whoever else has joined.
    pub(crate) fn join(&self) -> impl Iterator<Item = usize> {
        let (own, all) = (self.joined.fetch_add(1, Relaxed), &self.stretches);
        (0..all.len()).flat_map(move |nth| {
            let stretch = &all[(own + nth) % all.len()];
            std::iter::from_fn(move || match nth {
                0 => stretch.lock().next(),
                _ => stretch.lock().next_back(),
            })
        })
    }

    pub(crate) fn clear(&self) {
        for stretch in &self.stretches {
            *stretch.lock() = 0..0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tile_is_dealt_once_however_few_workers_come() {
        for (tiles, workers, came) in [(0, 0, 1), (1, 1, 1), (7, 3, 1), (7, 3, 3), (9, 8, 2)] {
            let shares = Shares::new(tiles, workers);
            let mut joined: Vec<_> = (0..came).map(|_| shares.join()).collect();
            let turns = (0..tiles * came).filter_map(|turn| joined[turn % came].next());
            let mut dealt: Vec<_> = turns.collect();
            dealt.sort_unstable();
            assert_eq!(dealt, Vec::from_iter(0..tiles));
        }
    }

    #[test]
    fn a_worker_goes_up_its_own_stretch_and_down_the_others() {
        assert_eq!(Vec::from_iter(Shares::new(4, 2).join()), [0, 1, 3, 2]);
    }
}
