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
mod standing;
mod waiting;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Reason, Result, error};
use tenside_core::kernel::Operand;
use tenside_core::memory::Budget;
use tenside_graph::{Plan, Results};
use tokio::sync::oneshot;

pub(super) use self::blocking::waiting_for;
use self::dispatcher::{AfterJob, Dispatcher, Holds, Turn};
pub(super) use self::flow::{Flow, Path};
use self::gate::Gate;
use self::lane::{INLINE_COST, Lane};
pub(super) use self::memory_wait::Attempt;
use self::memory_wait::MemoryWaits;
use self::queue::{Job, Shortage, Ticket};
pub(super) use self::standing::Standing;
use self::waiting::WaitingCalls;
use super::phase::shutting_down;
use super::{Call, Engine};
use crate::arena::{Caller, Tenant, check_deadline, part_of};

/// How many programs may be on the GPUs at once, however few the cores.
const MIN_GPU_THREADS: usize = 8;
/// After this much work on the caller's thread, a run's next stage is a job however small it is.
const MAX_INLINE_TIME: Duration = Duration::from_millis(1);
/// A call that was chosen to be shed may start first, and another is then chosen.
const MAX_TRIES_TO_SHED: usize = 3;

pub(super) struct Scheduler {
    cpu: Arc<Dispatcher>,
    gpu: Arc<Dispatcher>,
    memory_waits: Arc<MemoryWaits>,
    waiting: WaitingCalls,
}

/// The callers for whom a call computes, if not for its own alone.
#[derive(Clone, Default)]
pub(super) struct Beneficiaries {
    flows: Option<Arc<[Flow]>>,
    /// When the first of their runs came.
    arrived: Option<Instant>,
}

/// Where a call that can be shed is.
enum Sheddable<'a> {
    Queued(&'a Arc<Dispatcher>, Ticket),
    Waiting(waiting::Key),
}

impl Scheduler {
    pub(super) fn new(threads: usize, max_queue: usize) -> Self {
        Self {
            cpu: Dispatcher::new("cpu", threads, max_queue, AfterJob::Linger),
            // Its threads sleep through each job's wait anyway, and leave the cores to other work.
            gpu: Dispatcher::new(
                "gpu",
                threads.max(MIN_GPU_THREADS),
                max_queue,
                AfterJob::StandBy,
            ),
            memory_waits: Arc::default(),
            waiting: WaitingCalls::default(),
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
    /// Fails a waiting call of a caller that has more work than this one, so that this one can have its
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
        let Scheduler {
            cpu, gpu, waiting, ..
        } = &self.scheduler;
        for _ in 0..MAX_TRIES_TO_SHED {
            let queued = [cpu, gpu].into_iter().flat_map(|dispatcher| {
                let places = dispatcher.places_of_calls().into_iter();
                places.map(move |each| each.map(|ticket| Sheddable::Queued(dispatcher, ticket)))
            });
            let others = waiting.places().into_iter();
            let places = queued.chain(others.map(|each| each.map(Sheddable::Waiting)));
            let places =
                places.filter(|each| !is_within || each.flow.levels_shared_with(&newcomer) > 0);
            let is_shed = match shedding::choose(&newcomer, places.collect()) {
                Some(Sheddable::Queued(dispatcher, ticket)) => dispatcher.shed(ticket, why),
                Some(Sheddable::Waiting(key)) => waiting.shed(key, why),
                None => return false,
            };
            if is_shed {
                return true;
            }
        }
        false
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
    /// This call, for work that is done for `calls`, which must have [started waiting](Self::start_waiting).
    /// They pay equal parts of it, it takes its turn as the lightest, and it may start until the last of
    /// their deadlines and its own.
    pub(super) fn on_behalf_of<'a>(&self, calls: impl Iterator<Item = &'a Call> + Clone) -> Call {
        let mut call = self.clone();
        let attempts = calls.clone().filter_map(|call| call.attempt.as_ref());
        call.beneficiaries = Beneficiaries {
            flows: Some(calls.clone().map(Call::flow).collect()),
            arrived: attempts.map(|attempt| attempt.arrived).min(),
        };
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
        match self.may_run_inline(cost) {
            true => self.run_inline(work),
            // Boxed, so that the small calls which run inline do not copy its large future.
            false => Box::pin(self.compute_in_turn(cost, work)).await,
        }
    }

    /// As [`Self::compute`], for work that needs the call. That is cloned only for another thread.
    pub(super) async fn compute_with_call<T: Send + 'static>(
        &self,
        cost: f64,
        work: impl FnOnce(&Call, &Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.may_run_inline(cost) {
            return self.run_inline(|cancel| work(self, cancel));
        }
        let work = {
            let call = self.clone();
            move |cancel: &Cancel| work(&call, cancel)
        };
        Box::pin(self.compute_in_turn(cost, work)).await
    }

    /// As [`Self::compute`], but never on the caller's thread. It is for work whose cost is a guess.
    pub(super) async fn compute_in_turn<T: Send + 'static>(
        &self,
        cost: f64,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let waits = self.engine.scheduler.memory_waits.clone();
        let work = move |cancel: &Cancel| {
            let _holder = waits.holder();
            work(cancel)
        };
        self.run_in_turn(Lane::of(cost), cost, 0, work).await
    }

    /// Runs a plan, whose memory is reserved when its turn comes. `held` is kept for as long as it
    /// waits and runs.
    pub(super) fn execute(
        &self,
        plan: Plan,
        payer: &Arc<Budget>,
        fetch: Vec<Operand>,
        held: impl Send + 'static,
    ) -> impl Future<Output = Result<Results>> {
        self.execute_holding(plan, payer, fetch, move || Ok(held))
    }

    /// As [`Self::execute`]. `hold` is called when its turn comes, and gives what is kept while it runs.
    pub(super) async fn execute_holding<Held>(
        &self,
        plan: Plan,
        payer: &Arc<Budget>,
        fetch: Vec<Operand>,
        hold: impl FnOnce() -> Result<Held> + Send + 'static,
    ) -> Result<Results> {
        let cost = plan.cost();
        let bytes = plan.peak_bytes();
        let lane = match plan.uses_gpu() {
            true => Lane::Gpu,
            false => Lane::of(cost),
        };
        let transfers = (lane == Lane::Gpu).then(|| plan.transfers(&fetch));
        let is_inline = self.may_run_inline(cost) && lane != Lane::Gpu;
        let waits = (!is_inline).then(|| self.engine.scheduler.memory_waits.clone());
        let attempt = self.attempt.clone();
        let payer = payer.clone();
        let work = move |cancel: &Cancel| {
            let _held = hold()?;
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
        let results = match is_inline {
            true => self.run_inline(work)?,
            false => Box::pin(self.run_in_turn(lane, cost, bytes, work)).await?,
        };
        if let Some(transfers) = transfers {
            self.engine.metrics.count_transfers(transfers);
        }
        Ok(results)
    }

    pub(super) fn flow(&self) -> Flow {
        let scope = &self.scope;
        let session_id = scope.session.as_ref().map(|session| &*session.id);
        Flow::new(&scope.tenant, &scope.caller, session_id)
    }

    /// Only a run of several stages can add up to much.
    fn attempt_with_stages(&self) -> Option<&Attempt> {
        self.run_started.and(self.attempt.as_deref())
    }

    fn may_run_inline(&self, cost: f64) -> bool {
        let has_time = |attempt: &Attempt| *attempt.inline_time.lock() < MAX_INLINE_TIME;
        cost < INLINE_COST && self.attempt_with_stages().is_none_or(has_time)
    }

    fn run_inline<T>(&self, work: impl FnOnce(&Cancel) -> Result<T>) -> Result<T> {
        check_deadline(self.scope.caller.deadline)?;
        let timed = (self.attempt_with_stages()).map(|attempt| (attempt, Instant::now()));
        let outcome = guarded(|| work(&Cancel::default()));
        if let Some((attempt, began)) = timed {
            *attempt.inline_time.lock() += began.elapsed();
        }
        outcome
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
        let standing = self.standing.clone();
        let facts = self.facts.clone();
        let task = move |turn: Result<Turn>| {
            if let Some(standing) = standing {
                standing.set_backlog(0);
            }
            let outcome = turn.and_then(|_turn| {
                let delay = queued.elapsed();
                delays.observe(delay.as_secs_f64());
                if let Some(facts) = facts {
                    facts.add_wait(delay);
                }
                guarded(|| {
                    check_deadline(deadline)?;
                    own_cancel.check()?;
                    work(&own_cancel)
                })
            });
            drop(sender.send(outcome));
        };
        let own = [self.flow()];
        let flows = self.beneficiaries.flows.as_deref().unwrap_or(&own);
        if let Some(standing) = &self.standing {
            standing.set_backlog(dispatcher.backlog(flows));
        }
        let attempt = self.attempt.as_deref();
        let arrived = (self.beneficiaries.arrived).or(attempt.map(|attempt| attempt.arrived));
        let inline_time = attempt.map(|attempt| std::mem::take(&mut *attempt.inline_time.lock()));
        let job = Job {
            flows: flows.iter().copied().collect(),
            lane,
            cost,
            bytes,
            arrived: arrived.unwrap_or(started),
            is_shared: self.beneficiaries.flows.is_some(),
            inline_time: inline_time.unwrap_or_default(),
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
