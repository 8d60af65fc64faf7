//! How far the server has got with shutting down.

use tenside_core::error::{Error, error};
use tokio::sync::watch;

/// Each phase includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Serving,
    /// No session opens.
    Leaving,
    /// No call starts.
    Draining,
    /// Running calls fail.
    Stopped,
}

pub(super) struct Lifecycle(watch::Sender<Phase>);

impl Lifecycle {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(Phase::Serving))
    }

    /// It never goes back.
    pub(super) fn advance_to(&self, phase: Phase) {
        self.0.send_modify(|now| *now = phase.max(*now));
    }

    pub(super) fn has_reached(&self, phase: Phase) -> bool {
        *self.0.borrow() >= phase
    }

    pub(super) async fn reached(&self, phase: Phase) {
        // It fails only if the sender drops, and that is borrowed here.
        drop(self.0.subscribe().wait_for(|&now| now >= phase).await);
    }
}

pub(super) fn shutting_down() -> Error {
    error!(Draining, "the server is shutting down")
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_later_phase_includes_the_earlier_ones_and_is_never_left() {
        let lifecycle = Lifecycle::new();
        let mut leaving = Box::pin(lifecycle.reached(Phase::Leaving));
        assert!((&mut leaving).now_or_never().is_none());
        lifecycle.advance_to(Phase::Draining);
        lifecycle.advance_to(Phase::Leaving);
        assert!(leaving.now_or_never().is_some());
        assert!(lifecycle.has_reached(Phase::Draining));
        assert!(!lifecycle.has_reached(Phase::Stopped));
    }
}
