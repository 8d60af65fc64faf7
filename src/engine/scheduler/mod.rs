//! Decides where and when work runs, and stops it when nobody waits for it any more.
//!
//! The caller who has had least goes first, by the [`ledger`]. The [`queue`] makes the decisions, and
//! the [`dispatcher`] carries them out. Programs that use a GPU mostly wait, so they have a queue and
//! threads of their own.

mod blocking;
mod dispatcher;
mod flow;
mod gate;
mod lane;
mod ledger;
mod memory_wait;
mod queue;
mod shedding;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Reason, Result, error};
use tenside_core::kernel::Operand;
use tenside_core::memory::Budget;
use tenside_graph::{Plan, Results};
use tokio::sync::oneshot;

pub(super) use self::blocking::waiting_for;
use self::dispatcher::{Dispatcher, Holds, Turn};
use self::flow::Flow;
use self::gate::Gate;
use self::lane::{INLINE_COST, Lane};
pub(super) use self::memory_wait::Attempt;
use self::memory_wait::MemoryWaits;
use self::queue::{Job, Shortage, Ticket};
use super::phase::shutting_down;
use super::{Call, Engine};
use crate::arena::{Caller, Tenant, check_deadline, part_of};

/// How many programs may be on the GPUs at once, however few the cores.
const MIN_GPU_THREADS: usize = 8;

pub(super) struct Scheduler {
    cpu: Arc<Dispatcher>,
    gpu: Arc<Dispatcher>,
    memory_waits: Arc<MemoryWaits>,
}

/// The callers for whom a call computes, if not for its own alone.
#[derive(Clone, Default)]
pub(super) struct Beneficiaries(Option<Arc<[Flow]>>);

impl Scheduler {
    pub(super) fn new(threads: usize, max_queue: usize) -> Self {
        Self {
            cpu: Dispatcher::new("cpu", threads, max_queue),
            gpu: Dispatcher::new("gpu", threads.max(MIN_GPU_THREADS), max_queue),
            memory_waits: Arc::default(),
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.cpu.threads
    }

    fn hold_back(&self, shortage: &Shortage) -> [Holds; 2] {
        [&self.cpu, &self.gpu].map(|dispatcher| dispatcher.hold_back(shortage))
    }
}

impl Engine {
    /// Fails a queued call of a caller that has more work than this one, so that this one can have its
    /// place. With `is_within`, that caller has the same identity. Returns whether there was one.
    pub(crate) fn shed_for(
        &self,
        tenant: &Tenant,
        caller: &Caller,
        session_id: Option<&str>,
        is_within: bool,
        why: &Error,
    ) -> bool {
        let newcomer = Flow::new(tenant, caller, session_id);
        let Scheduler { cpu, gpu, .. } = &self.scheduler;
        cpu.shed_for(&newcomer, is_within, why) || gpu.shed_for(&newcomer, is_within, why)
    }
}

/// Stops running work, and frees what waiting work holds without waiting for its turn.
struct StopOnDrop<'a> {
    dispatcher: &'a Arc<Dispatcher>,
    /// `None` once the work has ended.
    ticket: Option<Ticket>,
    cancel: Arc<Cancel>,
    gate: Arc<Gate>,
}

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.cancel.stop();
            self.gate.remove();
            self.dispatcher.withdraw(ticket);
        }
    }
}

impl Call {
    /// This call, for work that is done for `calls`. They pay equal parts of it, it takes its turn as the
    /// one that has had least, and it may start until the last of their deadlines and its own.
    pub(super) fn on_behalf_of<'a>(&self, calls: impl Iterator<Item = &'a Call> + Clone) -> Call {
        let mut call = self.clone();
        call.beneficiaries = Beneficiaries(Some(calls.clone().map(Call::flow).collect()));
        let deadline = &mut call.scope.caller.deadline;
        for other in calls {
            let both = deadline.zip(other.scope.caller.deadline);
            *deadline = both.map(|(ours, theirs)| ours.max(theirs));
        }
        call
    }

    /// Runs work of about `cost` nanoseconds. What it owns lives until it ends, even if the caller
    /// has gone. It may be paused in `Cancel::check`.
    pub(super) async fn compute<T: Send + 'static>(
        &self,
        cost: f64,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if cost < INLINE_COST {
            return self.run_inline(work);
        }
        let waits = self.engine.scheduler.memory_waits.clone();
        let work = move |cancel: &Cancel| {
            let _holder = waits.holder();
            work(cancel)
        };
        self.run_in_turn(Lane::of(cost), cost, 0, work).await
    }

    /// Runs a plan, whose memory is reserved when its turn comes. `held` is kept for as long as it
    /// waits and runs.
    pub(super) async fn execute(
        &self,
        plan: Plan,
        payer: &Arc<Budget>,
        fetch: Vec<Operand>,
        held: impl Send + 'static,
    ) -> Result<Results> {
        let cost = plan.cost();
        let bytes = plan.peak_bytes();
        let lane = match plan.uses_gpu() {
            true => Lane::Gpu,
            false => Lane::of(cost),
        };
        let is_inline = cost < INLINE_COST && lane != Lane::Gpu;
        let waits = (!is_inline).then(|| self.engine.scheduler.memory_waits.clone());
        let attempt = self.attempt.clone();
        let payer = payer.clone();
        let work = move |cancel: &Cancel| {
            let _held = held;
            let reserved = plan.reserve(&payer);
            let Some(attempt) = attempt else {
                let reserved = reserved?;
                let _holder = waits.as_ref().map(MemoryWaits::holder);
                return reserved.execute(&fetch, cancel);
            };
            attempt.was_refused_peak.store(reserved.is_err(), Relaxed);
            let reserved = reserved?.with_temporary_results();
            let holder = waits.map(|waits| (waits.holder(), Instant::now()));
            let results = reserved.execute(&fetch, cancel);
            if let Some((_, began)) = &holder {
                *attempt.time_run.lock() += began.elapsed();
            }
            results
        };
        match is_inline {
            true => self.run_inline(work),
            false => self.run_in_turn(lane, cost, bytes, work).await,
        }
    }

    fn flow(&self) -> Flow {
        let scope = &self.scope;
        let session_id = scope.session.as_ref().map(|session| &*session.id);
        Flow::new(&scope.tenant, &scope.caller, session_id)
    }

    fn run_inline<T>(&self, work: impl FnOnce(&Cancel) -> Result<T>) -> Result<T> {
        check_deadline(self.scope.caller.deadline)?;
        guarded(|| work(&Cancel::default()))
    }

    async fn run_in_turn<T: Send + 'static>(
        &self,
        lane: Lane,
        cost: f64,
        bytes: u64,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let limits = self.limits();
        let max_run_time = limits.max_run_time;
        let deadline = self.scope.caller.deadline;
        let queued = Instant::now();
        let started = self.run_started.unwrap_or(queued);
        let gate = Arc::new(Gate::default());
        let cancel = Cancel::at(started.checked_add(max_run_time));
        let Scheduler { cpu, gpu, .. } = &self.engine.scheduler;
        let (dispatcher, cancel) = match lane {
            Lane::Gpu => (gpu, Arc::new(cancel)),
            _ => (cpu, Arc::new(cancel.paced_by(cpu.pacer(gate.clone())))),
        };

        let delays = &self.engine.metrics.queue_seconds;
        let delays = delays.with_label_values(&[lane.name()]);
        let (sender, outcome) = oneshot::channel();
        let own_cancel = cancel.clone();
        let task = move |turn: Result<Turn>| {
            let outcome = turn.and_then(|_turn| {
                delays.observe(queued.elapsed().as_secs_f64());
                guarded(|| {
                    check_deadline(deadline)?;
                    own_cancel.check()?;
                    work(&own_cancel)
                })
            });
            drop(sender.send(outcome));
        };
        let own = [self.flow()];
        let flows = self.beneficiaries.0.as_deref().unwrap_or(&own);
        let attempt = self.attempt.as_deref();
        let job = Job {
            flows: flows.iter().copied().collect(),
            lane,
            cost,
            bytes,
            arrived: attempt.map_or(started, |attempt| attempt.arrived),
            is_retry: attempt.is_some_and(|attempt| attempt.is_retry),
            max_own_places: part_of(limits.max_queue, self.scope.caller.share.queue),
            gate: gate.clone(),
            task: Some(Box::new(task) as _),
        };
        let mut stop = StopOnDrop {
            ticket: dispatcher.submit(job),
            dispatcher,
            cancel,
            gate,
        };
        let outcome = self.work(async { outcome.await.map_err(|_| shutting_down()) });
        let outcome = outcome.await?;
        stop.ticket = None;
        outcome.map_err(|error| match error.reason {
            Reason::RunTimeLimit => error!(RunTimeLimit, "{error}; the limit is {max_run_time:?}"),
            _ => error,
        })
    }
}

/// A panic fails its call and nothing else.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::panicked()))
}
