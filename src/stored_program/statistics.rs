//! Counts and times a program's KServe requests. The totals lie in the program, so they take no more
//! memory with time, and go when it does.

use std::time::{Duration, SystemTime};

/// How many requests there were, and the sum of their times.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    pub(crate) count: u64,
    pub(crate) time: Duration,
}

impl Total {
    pub(crate) fn add(&mut self, time: Duration) {
        self.count += 1;
        self.time += time;
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Statistics {
    pub(crate) last_ended: Option<SystemTime>,
    pub(crate) failed: Total,
    pub(crate) succeeded: Total,
    /// The sum of the batch sizes of the requests that succeeded.
    pub(crate) items: u64,
    // These three divide the time of the requests that succeeded.
    pub(crate) reading_inputs: Duration,
    pub(crate) running: Duration,
    pub(crate) writing_outputs: Duration,
}
