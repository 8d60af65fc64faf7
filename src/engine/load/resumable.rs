//! The loads that have a `load_id`, and which stream has its turn with each.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Call;
use super::conversation::Conversation;
use crate::arena::Identity;

/// Locked by the stream that carries the conversation on.
type SharedConversation = Arc<tokio::sync::Mutex<Option<Conversation>>>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    identity: Identity,
    session_id: Option<String>,
    load_id: String,
}

#[derive(Default)]
struct Slot {
    conversation: SharedConversation,
    /// Cancelled, with the slots locked, when the latest stream's turn is over.
    turn_over: CancellationToken,
    /// Whether that stream has broken.
    is_detached: bool,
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
    pub(super) conversation: SharedConversation,
    /// Set once a newer stream has come, or the load has given way.
    pub(super) over: CancellationToken,
}

impl ResumableLoads {
    /// Ends the turn of any older stream with this id.
    pub(super) fn take_turn(&self, call: &Call, load_id: &str) -> Turn<'_> {
        let mut turn = Turn {
            loads: self,
            key: None,
            conversation: Arc::default(),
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
        slot.is_detached = false;
        turn.conversation = slot.conversation.clone();
        turn.key = Some(key);
        turn
    }

    pub(super) fn count(&self) -> usize {
        self.slots.lock().len()
    }

    /// Ends the loads that have no stream, and returns once their memory is free.
    pub(super) async fn give_way(&self) {
        for conversation in self.remove_detached() {
            conversation.end().await;
        }
    }

    fn remove_detached(&self) -> Vec<Conversation> {
        let mut slots = self.slots.lock();
        let detached = slots.extract_if(|_, slot| slot.is_detached);
        detached
            .filter_map(|(_, slot)| {
                slot.turn_over.cancel();
                slot.conversation.try_lock().ok()?.take()
            })
            .collect()
    }
}

impl Turn<'_> {
    pub(super) fn is_resumable(&self) -> bool {
        self.key.is_some()
    }

    /// Says that the stream has broken and has unlocked the conversation, which may now give way.
    pub(super) fn detach(&self) {
        let mut slots = self.loads.slots.lock();
        let slot = self.key.as_ref().and_then(|key| slots.get_mut(key));
        if let Some(slot) = slot.filter(|_| !self.over.is_cancelled()) {
            slot.is_detached = true;
        }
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
