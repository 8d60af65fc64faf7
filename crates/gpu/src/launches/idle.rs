//! Gives a pool's spare memory back to the card's other users, once nothing has been freed for a while.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const IDLE_TIME: Duration = Duration::from_secs(5);

/// When memory was last freed, if a thread is waiting to trim.
pub(crate) struct Idle(Arc<Mutex<Option<Instant>>>);

impl Idle {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Notes that memory was freed. A thread runs only until it has trimmed, so that an idle server
    /// never wakes.
    pub(crate) fn then(&self, trim: impl FnOnce() + Send + 'static) {
        if self.0.lock().replace(Instant::now()).is_some() {
            return;
        }
        let last = self.0.clone();
        let rest = move || {
            let mut last = last.lock();
            last.take_if(|time| time.elapsed() >= IDLE_TIME);
            last.map(|time| IDLE_TIME.saturating_sub(time.elapsed()))
        };
        let wait_and_trim = move || {
            std::iter::from_fn(rest).for_each(std::thread::sleep);
            trim();
        };
        let thread = std::thread::Builder::new().name("tenside-trim".into());
        if thread.spawn(wait_and_trim).is_err() {
            *self.0.lock() = None;
        }
    }
}
