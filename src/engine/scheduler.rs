//! Decides where work runs, and stops it when nobody waits for it any more.
//!
//! rayon does not preempt, so short programs have threads of their own, and the operating system
//! shares the cores between those and the long ones.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::oneshot;

use super::Call;
use crate::backend::Cancel;
use crate::error::{Error, Result, error};

/// Work of fewer nanoseconds than this takes less time than handing it over would.
const INLINE_COST: f64 = 30e3;
const SHORT_COST: f64 = 20e6;

pub(super) struct Scheduler {
    short: ThreadPool,
    long: ThreadPool,
    max_run_time: Duration,
}

impl Scheduler {
    pub(super) fn new(threads: usize, max_run_time: Duration) -> Result<Self> {
        let pool = |lane: &'static str| {
            let builder = ThreadPoolBuilder::new().num_threads(threads);
            let built = builder
                .thread_name(move |_| format!("tenside-{lane}"))
                .build();
            built.map_err(|cause| error!(Internal, "cannot start {threads} threads: {cause}"))
        };
        Ok(Self {
            short: pool("short")?,
            long: pool("long")?,
            max_run_time,
        })
    }

    pub(super) fn threads(&self) -> usize {
        self.long.current_num_threads()
    }
}

struct StopOnDrop(Arc<Cancel>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

type Job = Box<dyn FnOnce() + Send>;

impl Call {
    /// Runs work of about `cost` nanoseconds. What it owns lives until it ends, even if the caller
    /// has gone.
    pub(super) async fn compute<T: Send + 'static>(
        &self,
        cost: f64,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if cost < INLINE_COST {
            return guarded(|| work(&Cancel::default()));
        }
        let scheduler = &self.engine.scheduler;
        let lane = if cost < SHORT_COST {
            &scheduler.short
        } else {
            &scheduler.long
        };
        let deadline = Instant::now().checked_add(scheduler.max_run_time);
        self.hand_over(deadline, |job| lane.spawn(job), work).await
    }

    /// Runs work that waits on a disk.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.hand_over(None, |job| drop(tokio::task::spawn_blocking(job)), work)
            .await
    }

    async fn hand_over<T: Send + 'static>(
        &self,
        deadline: Option<Instant>,
        spawn: impl FnOnce(Job),
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cancel = Arc::new(Cancel::at(deadline));
        let _stop = StopOnDrop(cancel.clone());
        let (sender, outcome) = oneshot::channel();
        spawn(Box::new(move || {
            drop(sender.send(guarded(|| work(&cancel))))
        }));
        self.work(async { outcome.await.unwrap_or_else(|_| Err(super::draining())) })
            .await
    }
}

/// A panic fails its call and nothing else.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::panicked()))
}
