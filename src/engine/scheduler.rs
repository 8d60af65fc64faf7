//! Decides where work runs, and stops it when nobody waits for it any more.
//!
//! rayon does not preempt, so short programs have threads of their own, and the operating system
//! shares the cores between those and the long ones. Programs that use a GPU mostly wait, and have a
//! third set.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::oneshot;

use super::Call;
use crate::backend::Cancel;
use crate::error::{Error, Result, error};
use crate::kernel::Operand;
use crate::memory::Budget;
use crate::program::{Plan, Results};

/// Work of fewer nanoseconds than this takes less time than handing it over would.
const INLINE_COST: f64 = 30e3;
const SHORT_COST: f64 = 20e6;
/// How many programs may be on the GPUs at once, however few the cores.
const LEAST_GPU_THREADS: usize = 8;

pub(super) struct Scheduler {
    short: ThreadPool,
    long: ThreadPool,
    gpu: OnceLock<Result<ThreadPool>>,
    max_run_time: Duration,
}

fn pool(lane: &'static str, threads: usize) -> Result<ThreadPool> {
    let builder = ThreadPoolBuilder::new().num_threads(threads);
    let built = builder
        .thread_name(move |_| format!("tenside-{lane}"))
        .build();
    built.map_err(|cause| error!(Internal, "cannot start {threads} threads: {cause}"))
}

impl Scheduler {
    pub(super) fn new(threads: usize, max_run_time: Duration) -> Result<Self> {
        Ok(Self {
            short: pool("short", threads)?,
            long: pool("long", threads)?,
            gpu: OnceLock::new(),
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
        self.compute_on(lane, work).await
    }

    /// Reserves a plan's memory and runs it. `held` is kept for as long as it runs.
    pub(super) async fn execute(
        &self,
        plan: Plan,
        payer: &Arc<Budget>,
        fetch: Vec<Operand>,
        held: impl Send + 'static,
    ) -> Result<Results> {
        let (cost, uses_gpu, reserved) = (plan.cost(), plan.uses_gpu(), plan.reserve(payer)?);
        let work = move |cancel: &Cancel| reserved.execute(&fetch, cancel).inspect(|_| drop(held));
        if !uses_gpu {
            return self.compute(cost, work).await;
        }
        let scheduler = &self.engine.scheduler;
        let start = || pool("gpu", scheduler.threads().max(LEAST_GPU_THREADS));
        let lane = scheduler.gpu.get_or_init(start).as_ref();
        self.compute_on(lane.map_err(Error::clone)?, work).await
    }

    async fn compute_on<T: Send + 'static>(
        &self,
        lane: &ThreadPool,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let deadline = Instant::now().checked_add(self.engine.scheduler.max_run_time);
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
