//! Cancels work on another thread when whoever waits for it goes away.

use std::sync::Arc;

use tenside_core::backend::Cancel;

pub(super) struct StopOnDrop(pub(super) Arc<Cancel>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}
