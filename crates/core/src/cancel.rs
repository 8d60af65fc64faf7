//! Stops running work when its call is cancelled or its deadline passes, and lets a scheduler pause it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use crate::error::{Result, ensure};

/// Decides when running work makes way for other work.
pub trait Pacer: Send + Sync {
    /// Is called at each check, on each of the work's threads. It blocks while the work is paused.
    fn pace(&self);
}

#[derive(Default)]
pub struct Cancel {
    stopped: AtomicBool,
    deadline: Option<Instant>,
    pacer: Option<Arc<dyn Pacer>>,
}

impl Cancel {
    pub fn at(deadline: Option<Instant>) -> Self {
        Self {
            deadline,
            ..Self::default()
        }
    }

    /// Whoever stops the work must also have the pacer let it go.
    pub fn paced_by(self, pacer: Arc<dyn Pacer>) -> Self {
        Self {
            pacer: Some(pacer),
            ..self
        }
    }

    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    /// Kernels call this every millisecond or two. It may block while other work has its turn, so
    /// call it with no lock held that other calls need.
    pub fn check(&self) -> Result<()> {
        if let Some(pacer) = &self.pacer {
            pacer.pace();
        }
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
