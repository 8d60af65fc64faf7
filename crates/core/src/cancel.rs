//! Stops running work when its call is cancelled or its deadline passes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use crate::error::{Result, ensure};

#[derive(Default)]
pub struct Cancel {
    stopped: AtomicBool,
    deadline: Option<Instant>,
}

impl Cancel {
    pub fn at(deadline: Option<Instant>) -> Self {
        let stopped = AtomicBool::new(false);
        Self { stopped, deadline }
    }

    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    /// Kernels call this every millisecond or two.
    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.stopped.load(Relaxed),
            Cancelled,
            "the call was cancelled"
        );
        ensure!(
            self.deadline
                .is_none_or(|deadline| Instant::now() < deadline),
            RunTimeLimit,
            "the program ran out of time"
        );
        Ok(())
    }
}
