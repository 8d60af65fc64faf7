//! Tracks the loads that have a `load_id`, and which stream currently owns each.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Call;
use super::detached::Detached;
use crate::arena::Identity;

/// Holds a load between its streams. The stream that is running the load holds the lock.
type ParkedLoad = Arc<tokio::sync::Mutex<Option<Detached>>>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    identity: Identity,
    session_id: Option<String>,
    load_id: String,
}

#[derive(Default)]
struct Slot {
    parked: ParkedLoad,
    /// Cancelled, while the slots are locked, when a newer stream takes the load over.
    superseded: CancellationToken,
}

#[derive(Default)]
pub(crate) struct ResumableLoads {
    slots: Mutex<HashMap<Key, Slot>>,
}

/// One stream's ownership of a load. If it drops before a newer stream has taken over, the load can
/// no longer be resumed.
pub(super) struct LoadOwner<'a> {
    loads: &'a ResumableLoads,
    /// `None` for a load without an id, which has no slot.
    key: Option<Key>,
    pub(super) parked: ParkedLoad,
    /// Cancelled when a newer stream takes the load over.
    pub(super) superseded: CancellationToken,
}

impl ResumableLoads {
    /// Makes the calling stream the owner of `load_id`, superseding any older stream.
    pub(super) fn take_over(&self, call: &Call, load_id: &str) -> LoadOwner<'_> {
        let mut owner = LoadOwner {
            loads: self,
            key: None,
            parked: Arc::default(),
            superseded: CancellationToken::new(),
        };
        if load_id.is_empty() {
            return owner;
        }
        let key = Key {
            identity: call.scope.caller.identity.clone(),
            session_id: call.scope.session.as_ref().map(|open| open.id.clone()),
            load_id: load_id.into(),
        };
        let mut slots = self.slots.lock();
        let slot = slots.entry(key.clone()).or_default();
        slot.superseded.cancel();
        slot.superseded = owner.superseded.clone();
        owner.parked = slot.parked.clone();
        owner.key = Some(key);
        owner
    }
}

impl LoadOwner<'_> {
    /// Whether the load may wait for a new stream. A waiting load keeps a thread but does not count
    /// as a call, so `max_loads` limits how many there are.
    pub(super) fn is_resumable(&self, max_loads: usize) -> bool {
        self.key.is_some() && self.loads.slots.lock().len() <= max_loads
    }
}

impl Drop for LoadOwner<'_> {
    fn drop(&mut self) {
        let mut slots = self.loads.slots.lock();
        if let Some(key) = self
            .key
            .as_ref()
            .filter(|_| !self.superseded.is_cancelled())
        {
            slots.remove(key);
        }
    }
}
