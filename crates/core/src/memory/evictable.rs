//! Values that are dropped when other work needs their memory, such as a cached plan, an
//! interrupted upload or a stalled stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Budget;
use super::eviction::{Candidate, Offer};

/// A value whose drop gives reserved memory back.
pub trait HoldsMemory: Send + 'static {
    fn held_bytes(&self) -> u64;
}

impl<T: HoldsMemory> HoldsMemory for Box<T> {
    fn held_bytes(&self) -> u64 {
        T::held_bytes(self)
    }
}

/// Holds a value that is dropped if a reservation needs its memory, once nobody has touched it for
/// a grace period.
pub struct Evictable<T> {
    slot: Arc<Slot<T>>,
    id: u64,
}

struct Slot<T> {
    budget: Arc<Budget>,
    grace: Duration,
    /// The value, and when it was last touched.
    contents: Mutex<Option<(T, Instant)>>,
}

impl<T: HoldsMemory> Evictable<T> {
    /// `budget` is the one that pays for the value.
    pub fn new(value: T, budget: &Arc<Budget>, grace: Duration) -> Self {
        let slot = Arc::new(Slot {
            budget: budget.clone(),
            grace,
            contents: Mutex::new(Some((value, Instant::now()))),
        });
        let id = budget.evictables().add(slot.clone());
        Self { slot, id }
    }

    /// Uses the value, and restarts its grace period. Returns `None` if it has been evicted.
    pub fn touch<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut contents = self.slot.contents.lock();
        let (value, touched) = contents.as_mut()?;
        *touched = Instant::now();
        Some(work(value))
    }

    /// Gives `None` once the value has been evicted.
    pub fn into_inner(self) -> Option<T> {
        let contents = self.slot.contents.lock().take();
        contents.map(|(value, _)| value)
    }
}

impl<T> Drop for Evictable<T> {
    fn drop(&mut self) {
        self.slot.budget.evictables().remove(self.id);
    }
}

/// A locked slot is skipped. It is in use, perhaps by the very thread that is evicting.
impl<T: HoldsMemory> Candidate<Budget> for Slot<T> {
    fn payer(&self) -> &Budget {
        &self.budget
    }

    fn offer(&self) -> Option<Offer> {
        let contents = self.contents.try_lock()?;
        let (value, touched) = contents.as_ref()?;
        let bytes = value.held_bytes();
        (bytes > 0 && touched.elapsed() >= self.grace).then_some(Offer {
            idle_since: *touched,
            bytes,
        })
    }

    fn evict(&self, idle_since: Instant) {
        if let Some(mut contents) = self.contents.try_lock() {
            drop(contents.take_if(|(_, touched)| *touched == idle_since));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Reservation;

    impl HoldsMemory for Reservation {
        fn held_bytes(&self) -> u64 {
            self.bytes()
        }
    }

    fn idle(budget: &Arc<Budget>, bytes: u64, grace: Duration) -> Evictable<Reservation> {
        Evictable::new(budget.reserve(bytes).unwrap(), budget, grace)
    }

    #[test]
    fn the_longest_idle_go_first_and_only_as_many_as_are_needed() {
        let server = Budget::server(100);
        let held = [30, 30, 30].map(|bytes| idle(&server, bytes, Duration::ZERO));
        held[0].touch(|_| ());
        let _live = server.reserve(35).unwrap();
        let left = held.map(|value| value.into_inner().is_some());
        assert_eq!(left, [true, false, true]);
    }

    #[test]
    fn nothing_is_evicted_for_a_request_that_would_still_not_fit() {
        let server = Budget::server(100);
        let _live = server.reserve(50).unwrap();
        let held = idle(&server, 30, Duration::ZERO);
        assert!(server.reserve(51).is_err());
        assert!(held.into_inner().is_some());
    }

    #[test]
    fn nothing_is_evicted_within_its_grace() {
        let server = Budget::server(100);
        let held = idle(&server, 60, Duration::from_secs(3600));
        assert!(server.reserve(50).is_err());
        assert!(held.into_inner().is_some());
    }

    #[test]
    fn a_full_session_evicts_only_its_own() {
        let server = Budget::server(1000);
        let [ours, theirs] = [(); 2].map(|()| server.child("session", [100; 2]));
        let their_value = idle(&theirs, 80, Duration::ZERO);
        let our_value = idle(&ours, 80, Duration::ZERO);
        let _live = ours.reserve(50).unwrap();
        assert!(our_value.into_inner().is_none());
        assert!(their_value.into_inner().is_some());
    }
}
