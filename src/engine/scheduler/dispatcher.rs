//! Runs a queue's jobs on crews of threads, which start when they are first needed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rayon::{ThreadPool, ThreadPoolBuilder};
use tenside_core::backend::Pacer;
use tenside_core::error::{Error, Result, error};
use tenside_cpu::linger;

use super::flow::Flow;
use super::gate::Gate;
use super::queue::{Job, Queue, Refusal, Shortage, Start, Ticket};
use super::shedding::Places;

/// How often running jobs have the turns decided again, while there are several.
const TICK: Duration = Duration::from_millis(1);
/// How often paused jobs do. The running ones may be blocked, even on a lock that a paused one holds.
const PAUSED_TICK: Duration = Duration::from_millis(20);
/// How long a thread stands by for its crew's next job.
const STANDBY_TIME: Duration = Duration::from_millis(10);

/// How a thread waits for another job, for a while after its own.
#[derive(Clone, Copy)]
pub(super) enum AfterJob {
    /// It stays awake, so that it starts at once.
    Linger,
    /// It sleeps. Back in rayon's pool it would spin first, and wake other threads that spin too.
    StandBy,
}

/// Is given its turn, which it drops once its work is done, or else the reason why it gets none.
pub(super) type Task = Box<dyn FnOnce(Result<Turn>) + Send>;

pub(super) struct Dispatcher {
    name: &'static str,
    pub(super) threads: usize,
    max_places: usize,
    after_job: AfterJob,
    summoned: Condvar,
    state: Mutex<State>,
    created: Instant,
    /// The nanoseconds after `created` of the next tick, or `u64::MAX` while a job is alone.
    next_tick: AtomicU64,
}

struct State {
    queue: Queue<Task>,
    crews: Vec<Crew>,
    /// Tasks to fail once the lock is released, since what they own may be slow to free.
    refused: Vec<(Task, Error)>,
}

struct Crew {
    pool: ThreadPool,
    /// Whether its next free thread will come for a job.
    is_summoned: bool,
    standby: Standby,
}

/// A crew has at most one thread that stands by.
#[derive(PartialEq)]
enum Standby {
    Nobody,
    Waiting,
    Summoned,
}

/// A started job's claim to its crew.
pub(super) struct Turn {
    dispatcher: Arc<Dispatcher>,
    ticket: Ticket,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let finish = |state: &mut State, now| state.queue.finish(self.ticket, now);
        self.dispatcher.update(finish);
    }
}

/// Holds jobs back until it drops.
pub(super) struct Holds {
    dispatcher: Arc<Dispatcher>,
    number: u64,
}

impl Drop for Holds {
    fn drop(&mut self) {
        let release = |state: &mut State, _| state.queue.release_holds(self.number);
        self.dispatcher.update(release);
    }
}

impl Dispatcher {
    pub(super) fn new(
        name: &'static str,
        threads: usize,
        max_places: usize,
        after_job: AfterJob,
    ) -> Arc<Self> {
        let created = Instant::now();
        Arc::new(Self {
            name,
            threads,
            max_places,
            after_job,
            summoned: Condvar::new(),
            state: Mutex::new(State {
                queue: Queue::new(threads, max_places, created),
                crews: Vec::new(),
                refused: Vec::new(),
            }),
            created,
            next_tick: AtomicU64::new(u64::MAX),
        })
    }

    /// If the job finds no place, its task is told so, and there is no ticket.
    pub(super) fn submit(self: &Arc<Self>, job: Job<Task>) -> Option<Ticket> {
        let lane = job.lane.name();
        let max_own = job.max_own_places;
        let overloaded = |refusal| match refusal {
            Refusal::LaneIsFull => error!(
                Overloaded,
                "the server has its limit of {} {lane} programs", self.max_places
            ),
            Refusal::ShareIsUsed => error!(
                Overloaded,
                "the identity has its share of {max_own} {lane} programs"
            ),
        };
        self.update(|state, now| {
            let (ticket, loser) = match state.queue.make_room(&job, now) {
                Ok(loser) => (Some(state.queue.add(job, now)), loser),
                Err(refusal) => (None, job.task.map(|task| (task, refusal))),
            };
            let loser = loser.map(|(task, refusal)| (task, overloaded(refusal)));
            state.refused.extend(loser);
            ticket
        })
    }

    /// Drops a job's task, unless it has started.
    pub(super) fn withdraw(self: &Arc<Self>, ticket: Ticket) {
        drop(self.update(|state, now| state.queue.withdraw(ticket, now)));
    }

    pub(super) fn places_of_calls(&self) -> Vec<Places<Ticket>> {
        self.state.lock().queue.places_of_calls()
    }

    /// Fails a job with `why`. Returns whether it was still waiting.
    pub(super) fn shed(self: &Arc<Self>, ticket: Ticket, why: &Error) -> bool {
        let loser = self.update(|state, now| state.queue.withdraw(ticket, now));
        loser.map(|task| task(Err(why.clone()))).is_some()
    }

    pub(super) fn backlog(&self, flows: &[Flow]) -> usize {
        self.state.lock().queue.backlog(flows)
    }

    pub(super) fn is_far_behind(&self, flow: &Flow, others: &[Flow]) -> bool {
        let queue = &mut self.state.lock().queue;
        queue.is_far_behind(flow, others, Instant::now())
    }

    pub(super) fn hold_back(self: &Arc<Self>, shortage: &Shortage) -> Holds {
        Holds {
            number: self.update(|state, now| state.queue.hold_back(shortage, now)),
            dispatcher: self.clone(),
        }
    }

    pub(super) fn pacer(self: &Arc<Self>, gate: Arc<Gate>) -> Arc<dyn Pacer> {
        let dispatcher = self.clone();
        Arc::new(JobPacer { dispatcher, gate })
    }

    /// Changes the state, and then acts on what the queue decides.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let now = Instant::now();
        let outcome = change(&mut state, now);
        while let Some(Start { ticket, crew }) = state.queue.advance(now) {
            let Err(error) = self.summon(&mut state.crews, crew) else {
                break;
            };
            let task = state.queue.withdraw(ticket, now);
            state.refused.extend(task.map(|task| (task, error)));
        }
        let next_tick = match state.queue.len() {
            0 | 1 => u64::MAX,
            _ => (now + TICK).duration_since(self.created).as_nanos() as u64,
        };
        self.next_tick.store(next_tick, Relaxed);
        let refused = std::mem::take(&mut state.refused);
        drop(state);
        for (task, error) in refused {
            task(Err(error));
        }
        outcome
    }

    /// Has a thread of the crew come for a job. If the crew cannot be started, the next job tries again.
    fn summon(self: &Arc<Self>, crews: &mut Vec<Crew>, index: usize) -> Result<()> {
        if index == crews.len() {
            let &Self { name, threads, .. } = &**self;
            let pool = ThreadPoolBuilder::new()
                .num_threads(threads)
                .thread_name(move |_| format!("tenside-{name}-{index}"))
                .build()
                .map_err(|cause| {
                    tracing::warn!(%cause, "cannot start threads");
                    error!(Overloaded, "cannot start {threads} threads: {cause}")
                })?;
            crews.push(Crew {
                pool,
                is_summoned: false,
                standby: Standby::Nobody,
            });
        }
        let crew = &mut crews[index];
        if std::mem::replace(&mut crew.is_summoned, true) {
            return Ok(());
        }
        if crew.standby == Standby::Waiting {
            crew.standby = Standby::Summoned;
            self.summoned.notify_all();
        } else {
            let dispatcher = self.clone();
            crew.pool.spawn(move || dispatcher.serve(index));
        }
        Ok(())
    }

    fn serve(self: Arc<Self>, crew: usize) {
        match self.after_job {
            AfterJob::Linger => {
                self.run_next(crew);
                linger();
            }
            AfterJob::StandBy => loop {
                self.clone().run_next(crew);
                if !self.stand_by(crew) {
                    break;
                }
            },
        }
    }

    /// Returns whether this thread has been summoned.
    fn stand_by(&self, crew: usize) -> bool {
        let mut state = self.state.lock();
        // An open summons waits in the pool, where this may be the only free thread.
        if state.crews[crew].is_summoned || state.crews[crew].standby != Standby::Nobody {
            return false;
        }
        state.crews[crew].standby = Standby::Waiting;
        let is_waiting = |state: &mut State| state.crews[crew].standby == Standby::Waiting;
        (self.summoned).wait_while_for(&mut state, is_waiting, STANDBY_TIME);
        std::mem::replace(&mut state.crews[crew].standby, Standby::Nobody) == Standby::Summoned
    }

    /// The job is chosen only now that a thread is free, since the turns may have changed.
    fn run_next(self: Arc<Self>, crew: usize) {
        let started = self.update(|state, now| {
            state.crews[crew].is_summoned = false;
            let next = state.queue.advance(now).filter(|next| next.crew == crew)?;
            Some((state.queue.start(next.ticket, crew, now)?, next.ticket))
        });
        if let Some((task, ticket)) = started {
            let dispatcher = self;
            task(Ok(Turn { dispatcher, ticket }));
        }
    }

    fn tick_if_due(self: &Arc<Self>) {
        let due = self.next_tick.load(Relaxed);
        if due == u64::MAX || (self.created.elapsed().as_nanos() as u64) < due {
            return;
        }
        let claim = (self.next_tick).compare_exchange(due, u64::MAX, Relaxed, Relaxed);
        if claim.is_ok() {
            self.update(|_, _| ());
        }
    }
}

struct JobPacer {
    dispatcher: Arc<Dispatcher>,
    gate: Arc<Gate>,
}

impl Pacer for JobPacer {
    fn pace(&self) {
        self.dispatcher.tick_if_due();
        while !self.gate.pass(PAUSED_TICK) {
            self.dispatcher.tick_if_due();
        }
        self.gate.count_thread();
    }
}
