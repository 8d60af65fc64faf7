//! The loads that have a `load_id`, and which stream has its turn with each.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Call;
use super::detached::Detached;
use crate::arena::Identity;

/// Where a load waits between streams. The stream that carries it on holds the lock.
type Shelf = Arc<tokio::sync::Mutex<Option<Detached>>>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    identity: Identity,
    session_id: Option<String>,
    load_id: String,
}

#[derive(Default)]
struct Slot {
    shelf: Shelf,
    /// Cancelled, with the slots locked, when the latest stream's turn is over.
    turn_over: CancellationToken,
}

#[derive(Default)]
pub(crate) struct ResumableLoads {
    slots: Mutex<HashMap<Key, Slot>>,
}

/// One stream's turn with a load. If it drops before it is over, the load can no longer be resumed.
pub(super) struct Turn<'a> {
    loads: &'a ResumableLoads,
    /// A load without an id has none, and no slot.
    key: Option<Key>,
    pub(super) shelf: Shelf,
    /// Set once a newer stream has come.
    pub(super) over: CancellationToken,
}

impl ResumableLoads {
    /// Ends the turn of any older stream with this id.
    pub(super) fn take_turn(&self, call: &Call, load_id: &str) -> Turn<'_> {
        let mut turn = Turn {
            loads: self,
            key: None,
            shelf: Arc::default(),
            over: CancellationToken::new(),
        };
        if load_id.is_empty() {
            return turn;
        }
        let key = Key {
            identity: call.scope.caller.identity.clone(),
            session_id: call.scope.session.as_ref().map(|open| open.id.clone()),
            load_id: load_id.into(),
        };
        let mut slots = self.slots.lock();
        let slot = slots.entry(key.clone()).or_default();
        slot.turn_over.cancel();
        slot.turn_over = turn.over.clone();
        turn.shelf = slot.shelf.clone();
        turn.key = Some(key);
        turn
    }
}

impl Turn<'_> {
    /// A load without a stream has a thread but counts as no call, so `max_loads` bounds those.
    pub(super) fn is_resumable(&self, max_loads: usize) -> bool {
        self.key.is_some() && self.loads.slots.lock().len() <= max_loads
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut slots = self.loads.slots.lock();
        if let Some(key) = self.key.as_ref().filter(|_| !self.over.is_cancelled()) {
            slots.remove(key);
        }
    }
}
