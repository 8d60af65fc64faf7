//! Keeps heavier callers from taking memory again as fast as they free it, while a run waits for it.

use std::time::Instant;

use super::{Flow, Job, Lane, Queue};

/// A job matters to a run that waits if it has at least this part of what the run wants.
const MIN_PART_OF_WANTED: u64 = 16;

/// What a run could not reserve.
#[derive(Clone, Copy)]
pub(in super::super) struct Shortage {
    pub(in super::super) flow: Flow,
    pub(in super::super) wanted_bytes: u64,
    /// How many levels of the flow another must share for its memory to matter: none if the server
    /// is full, one if the identity's share is, and all if the session's limit is.
    pub(in super::super) levels: usize,
}

/// Jobs of this size do not start if they share these levels with this flow.
pub(super) struct Hold {
    number: u64,
    flow: Flow,
    levels: usize,
    min_bytes: u64,
}

impl<Task> Queue<Task> {
    /// Holds back the large jobs of those who now have the memory, unless they have had less compute
    /// than the run that waits. Gives a number for [`Self::release_holds`].
    pub(in super::super) fn hold_back(&mut self, shortage: &Shortage, now: Instant) -> u64 {
        self.charge(now);
        self.last_number += 1;
        let min_bytes = (shortage.wanted_bytes / MIN_PART_OF_WANTED).max(1);
        let waiter = self.ledger.open(&shortage.flow, Lane::Short, now);
        for entry in self.started.iter().map(|each| &each.entry) {
            let shared = entry.flow().levels_shared_with(&shortage.flow);
            let is_heavier =
                shared == Flow::DEPTH || self.ledger.lag(waiter, entry.ticket.account) > 0.0;
            if is_heavier && shared >= shortage.levels && entry.job.bytes >= min_bytes {
                self.holds.push(Hold {
                    number: self.last_number,
                    flow: *entry.flow(),
                    levels: Flow::DEPTH.min(shared + 1),
                    min_bytes,
                });
            }
        }
        self.ledger.close(waiter, now);
        self.last_number
    }

    pub(in super::super) fn release_holds(&mut self, number: u64) {
        self.holds.retain(|hold| hold.number != number);
    }

    pub(super) fn is_held_back(&self, job: &Job<Task>) -> bool {
        let applies = |hold: &Hold| {
            job.bytes >= hold.min_bytes
                && job.flows[0].levels_shared_with(&hold.flow) >= hold.levels
        };
        !job.is_retry && self.holds.iter().any(applies)
    }
}
