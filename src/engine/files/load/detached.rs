//! A load whose stream has broken. It waits for a new one, unless other work needs its memory.

use std::time::{Duration, Instant};

use tenside_core::memory::{Evictable, HoldsMemory};
use tokio_util::sync::CancellationToken;

use super::conversation::Conversation;

/// How long to wait for the load's thread, which only has to wake and unwind. The wait is bounded
/// because that thread may itself be doing the eviction.
const MAX_WAIT_FOR_THREAD: Duration = Duration::from_millis(200);

pub(super) struct Detached(Evictable<Waiting>);

/// The fields drop in this order: the load is told to end, and then its thread is awaited.
struct Waiting {
    conversation: Conversation,
    thread: AwaitOnDrop,
}

/// Waits for the load's thread to end. The thread holds the tensor that it is filling, which must
/// be free by the time an eviction returns.
struct AwaitOnDrop(Option<CancellationToken>);

impl Drop for AwaitOnDrop {
    fn drop(&mut self) {
        let Some(ended) = &self.0 else { return };
        let start = Instant::now();
        while !ended.is_cancelled() && start.elapsed() < MAX_WAIT_FOR_THREAD {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl HoldsMemory for Waiting {
    fn held_bytes(&self) -> u64 {
        self.conversation.tensor_bytes()
    }
}

impl Detached {
    pub(super) fn new(conversation: Conversation) -> Self {
        let budget = conversation.budget.clone();
        let thread = AwaitOnDrop(Some(conversation.thread_ended.clone()));
        let waiting = Waiting {
            conversation,
            thread,
        };
        Self(Evictable::new(waiting, &budget, Duration::ZERO))
    }

    /// Returns `None` if the load has been evicted.
    pub(super) fn into_conversation(self) -> Option<Conversation> {
        let mut waiting = self.0.into_inner()?;
        waiting.thread.0 = None;
        Some(waiting.conversation)
    }
}
