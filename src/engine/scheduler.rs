//! Decides where work runs, and stops it when nobody waits for it any more.
//!
//! rayon does not preempt, so programs of like length share a lane with threads of its own, and the
//! operating system shares the cores between lanes. Programs that use a GPU mostly wait, so they have
//! a lane of their own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Reason, Result, error};
use tenside_core::kernel::Operand;
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;
use tenside_cpu::linger;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Semaphore, oneshot};

use super::Call;
use super::phase::shutting_down;
use tenside_graph::{Plan, Results};

/// Work of fewer nanoseconds than this takes less time than handing it over would.
const INLINE_COST: f64 = 30e3;
const SHORT_COST: f64 = 20e6;
const MEDIUM_COST: f64 = 1e9;
/// How many programs may be on the GPUs at once, however few the cores.
const MIN_GPU_THREADS: usize = 8;

pub(super) struct Scheduler {
    short: Lane,
    medium: Lane,
    long: Lane,
    gpu: Lane,
}

struct Lane {
    name: &'static str,
    threads: usize,
    /// Is started when it is first needed.
    pool: OnceLock<ThreadPool>,
    /// Is held while the pool starts.
    starting: Mutex<()>,
    /// For the programs that wait or run.
    places: Arc<Semaphore>,
}

impl Lane {
    /// If the threads cannot be started, the next call tries again.
    fn pool(&self) -> Result<&ThreadPool> {
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        let _turn = self.starting.lock();
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        let &Self { name, threads, .. } = self;
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(move |_| format!("tenside-{name}"))
            .build()
            .map_err(|cause| {
                tracing::warn!(lane = name, %cause, "cannot start threads");
                error!(Overloaded, "cannot start {threads} threads: {cause}")
            })?;
        Ok(self.pool.get_or_init(|| pool))
    }
}

impl Scheduler {
    pub(super) fn new(threads: usize, max_queue: usize) -> Self {
        let lane = |name, threads| Lane {
            name,
            threads,
            pool: OnceLock::new(),
            starting: Mutex::default(),
            places: Arc::new(Semaphore::new(max_queue)),
        };
        Self {
            short: lane("short", threads),
            medium: lane("medium", threads),
            long: lane("long", threads),
            gpu: lane("gpu", threads.max(MIN_GPU_THREADS)),
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.long.threads
    }
}

type Task = Box<dyn FnOnce() + Send>;

/// Work that has been handed over.
struct Ticket {
    cancel: Cancel,
    unstarted: Mutex<Option<Task>>,
}

/// Stops running work, and frees what waiting work holds without waiting for its turn.
struct StopOnDrop(Arc<Ticket>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.cancel.stop();
        self.0.unstarted.lock().take();
    }
}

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
        let lane = match cost {
            ..SHORT_COST => &scheduler.short,
            SHORT_COST..MEDIUM_COST => &scheduler.medium,
            _ => &scheduler.long,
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
        let work = move |cancel: &Cancel| {
            let _held = held;
            reserved.execute(&fetch, cancel)
        };
        if !uses_gpu {
            return self.compute(cost, work).await;
        }
        self.compute_on(&self.engine.scheduler.gpu, work).await
    }

    async fn compute_on<T: Send + 'static>(
        &self,
        lane: &Lane,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (limits, pool, queued) = (self.limits(), lane.pool()?, Instant::now());
        let place = lane.places.clone().try_acquire_owned().map_err(|_| {
            error!(
                Overloaded,
                "the server has its limit of {} {} programs", limits.max_queue, lane.name
            )
        })?;
        let delays = self
            .engine
            .metrics
            .queue_seconds
            .with_label_values(&[lane.name]);
        let max_run_time = limits.max_run_time;
        let work = move |cancel: &Cancel| {
            delays.observe(queued.elapsed().as_secs_f64());
            let outcome = work(cancel);
            drop(place);
            outcome.map_err(|error| match error.reason {
                Reason::RunTimeLimit => {
                    error!(RunTimeLimit, "{error}; the limit is {max_run_time:?}")
                }
                _ => error,
            })
        };
        let spawn = |task: Task| {
            pool.spawn(|| {
                task();
                linger();
            });
            Ok(())
        };
        let started = self.run_started.unwrap_or(queued);
        self.hand_over(started.checked_add(max_run_time), spawn, work)
            .await
    }

    /// Runs work that waits on a disk.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.hand_over(None, spawn_blocking, work).await
    }

    async fn hand_over<T: Send + 'static>(
        &self,
        deadline: Option<Instant>,
        spawn: impl FnOnce(Task) -> Result<()>,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let ticket = Arc::new(Ticket {
            cancel: Cancel::at(deadline),
            unstarted: Mutex::default(),
        });
        let (_stop, own, (sender, outcome)) = (
            StopOnDrop(ticket.clone()),
            ticket.clone(),
            oneshot::channel(),
        );
        *ticket.unstarted.lock() = Some(Box::new(move || {
            drop(sender.send(guarded(|| work(&own.cancel))))
        }));
        spawn(Box::new(move || {
            let task = ticket.unstarted.lock().take();
            task.into_iter().for_each(|task| task());
        }))?;
        self.work(async { outcome.await.unwrap_or_else(|_| Err(shutting_down())) })
            .await
    }
}

/// tokio panics when it cannot start a thread.
fn spawn_blocking(task: Task) -> Result<()> {
    catch_unwind(AssertUnwindSafe(|| drop(tokio::task::spawn_blocking(task))))
        .map_err(|_| error!(Overloaded, "cannot start a thread"))
}

/// For work on a thread of the server's that may wait for a device. Other calls move to another thread.
pub(super) fn waiting_for<T>(device: Device, work: impl FnOnce() -> T) -> T {
    let has_others = || {
        Handle::try_current()
            .is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
    };
    if device == Device::Cpu || !has_others() {
        return work();
    }
    // If tokio cannot start that other thread, it loses a worker for good, unless it has a blocking
    // thread on which to queue the move. So one is held until the move has been arranged.
    let (release, released) = mpsc::channel::<()>();
    if spawn_blocking(Box::new(move || released.iter().for_each(drop))).is_err() {
        return work();
    }
    tokio::task::block_in_place(|| {
        drop(release);
        work()
    })
}

/// A panic fails its call and nothing else.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::panicked()))
}
