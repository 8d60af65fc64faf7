//! Chooses which idle values to drop when a reservation does not fit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

/// A value that can be dropped to free memory that is charged to a `Payer`.
pub(super) trait Candidate<Payer>: Send + Sync {
    fn payer(&self) -> &Payer;

    /// What evicting it would free, or `None` if it may not be evicted now.
    fn offer(&self) -> Option<Offer>;

    /// Drops the value, unless it has been used since it was offered.
    fn evict(&self, idle_since: Instant);
}

pub(super) struct Offer {
    pub(super) idle_since: Instant,
    pub(super) bytes: u64,
}

/// Every candidate for eviction on one device.
pub(super) struct Candidates<Payer>(Mutex<Table<Payer>>);

struct Table<Payer> {
    last_id: u64,
    candidates: BTreeMap<u64, Arc<dyn Candidate<Payer>>>,
}

impl<Payer> Default for Candidates<Payer> {
    fn default() -> Self {
        Self(Mutex::new(Table {
            last_id: 0,
            candidates: BTreeMap::new(),
        }))
    }
}

impl<Payer> Candidates<Payer> {
    pub(super) fn add(&self, candidate: Arc<dyn Candidate<Payer>>) -> u64 {
        let mut table = self.0.lock();
        table.last_id += 1;
        let id = table.last_id;
        table.candidates.insert(id, candidate);
        id
    }

    pub(super) fn remove(&self, id: u64) {
        self.0.lock().candidates.remove(&id);
    }

    /// Frees `missing` bytes from the payers that `would_help` accepts, the longest idle value
    /// first. If they do not have that much, it frees nothing and returns `false`.
    pub(super) fn evict(&self, missing: u64, would_help: impl Fn(&Payer) -> bool) -> bool {
        let table = self.0.lock();
        let candidates = table.candidates.values();
        let mut offers: Vec<_> = candidates
            .filter(|candidate| would_help(candidate.payer()))
            .filter_map(|candidate| Some((candidate.offer()?, candidate.clone())))
            .collect();
        drop(table);
        if offers.iter().map(|(offer, _)| offer.bytes).sum::<u64>() < missing {
            return false;
        }
        offers.sort_by_key(|(offer, _)| offer.idle_since);
        let mut freed = 0;
        for (Offer { idle_since, bytes }, candidate) in offers {
            if freed >= missing {
                break;
            }
            candidate.evict(idle_since);
            freed += bytes;
        }
        true
    }
}
