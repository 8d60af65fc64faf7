//! The jobs that wait and run, and what each has been charged. It has no threads and reads no clock.
//!
//! A job is charged for the time that it ran and the threads that it used, so a wrong estimate of
//! its cost gains it nothing. The tests run the queue on a simulated machine.

mod holds;
mod places;
#[cfg(test)]
mod tests;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use self::holds::Hold;
pub(super) use self::holds::Shortage;
pub(super) use self::places::Refusal;
pub(super) use self::turns::Start;
use super::flow::Flow;
use super::gate::Gate;
use super::lane::Lane;
use super::ledger::{Account, Ledger};

/// How often a running job's threads are counted.
const COUNT_INTERVAL: Duration = Duration::from_millis(10);
/// Until then, it is taken to use a core for each time this many nanoseconds go into its cost.
const COST_PER_CORE: f64 = 100e3;

/// What the queue knows of a piece of work.
pub(super) struct Job<Task> {
    /// Those who pay for it, in equal parts.
    pub(super) flows: SmallVec<[Flow; 1]>,
    pub(super) lane: Lane,
    /// Roughly its nanoseconds on one core.
    pub(super) cost: f64,
    /// The memory that it will reserve as it starts.
    pub(super) bytes: u64,
    /// When its run came. A later stage keeps its run's place in the line.
    pub(super) arrived: Instant,
    /// Whether its run has waited for memory.
    pub(super) is_retry: bool,
    /// Whether its calls count among the waiting calls, and are shed there.
    pub(super) is_shared: bool,
    /// How long its run has computed on the caller's thread since its last job. It pays for that too.
    pub(super) inline_time: Duration,
    /// The places that its identity may have in the lane.
    pub(super) max_own_places: usize,
    pub(super) gate: Arc<Gate>,
    pub(super) task: Option<Task>,
}

/// Names a job, and says where it waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    /// The account by which it takes its turn.
    account: Account,
    order: (Instant, u64),
}

struct Entry<Task> {
    job: Job<Task>,
    ticket: Ticket,
    /// Those of the job's flows.
    accounts: SmallVec<[Account; 1]>,
}

impl<Task> Entry<Task> {
    fn flow(&self) -> &Flow {
        &self.job.flows[0]
    }
}

/// An account's waiting jobs, oldest first. It is never empty.
type Line<Task> = BTreeMap<(Instant, u64), Entry<Task>>;

struct Started<Task> {
    entry: Entry<Task>,
    crew: usize,
    is_paused: bool,
    /// How many cores it keeps busy when it runs.
    width: usize,
    started_at: Instant,
    counted_at: Instant,
}

pub(super) struct Queue<Task> {
    cores: usize,
    /// The places in each lane.
    max_places: usize,
    places: [usize; Lane::COUNT],
    ledger: Ledger,
    lines: BTreeMap<Account, Line<Task>>,
    started: Vec<Started<Task>>,
    holds: Vec<Hold>,
    charged_at: Instant,
    last_number: u64,
}

impl<Task> Queue<Task> {
    pub(super) fn new(cores: usize, max_places: usize, now: Instant) -> Self {
        Self {
            cores,
            max_places,
            places: [0; Lane::COUNT],
            ledger: Ledger::new(now),
            lines: BTreeMap::new(),
            started: Vec::new(),
            holds: Vec::new(),
            charged_at: now,
            last_number: 0,
        }
    }

    /// How many jobs wait or have started.
    pub(super) fn len(&self) -> usize {
        self.places.iter().sum()
    }

    /// The most levels that a job in the queue shares with the flow.
    fn backlog_of(&self, flow: &Flow) -> usize {
        let waiting = self.lines.values().filter_map(|line| line.values().next());
        let all = waiting.chain(self.started.iter().map(|each| &each.entry));
        let shared = all.map(|entry| entry.flow().levels_shared_with(flow));
        shared.max().unwrap_or(0)
    }

    /// As [`Self::backlog_of`], for the flow in whose line a job for all of them would wait.
    pub(super) fn backlog(&self, flows: &[Flow]) -> usize {
        let each = flows.iter().map(|flow| self.backlog_of(flow));
        each.min().unwrap_or(0)
    }

    pub(super) fn is_far_behind(&mut self, flow: &Flow, others: &[Flow], now: Instant) -> bool {
        self.charge(now);
        (others.iter()).all(|other| self.ledger.is_far_behind(flow, other))
    }

    /// Which of a job's flows has least work of its own to wait behind, and then has had least.
    fn lightest(&self, flows: &[Flow], accounts: &[Account]) -> usize {
        if flows.len() == 1 {
            return 0;
        }
        let line_len = |nth: usize| self.lines.get(&accounts[nth]).map_or(0, Line::len);
        let all = (0..flows.len()).map(|nth| ((self.backlog_of(&flows[nth]), line_len(nth)), nth));
        let lightest = all.min_by(|(ours, a), (theirs, b)| {
            let by_service = || self.ledger.compare(accounts[*a], accounts[*b]);
            ours.cmp(theirs).then_with(by_service)
        });
        lightest.expect("a job has a flow").1
    }

    /// Adds a job for which [`Self::make_room`] has found a place. It takes its turn as the lightest
    /// of its flows.
    pub(super) fn add(&mut self, mut job: Job<Task>, now: Instant) -> Ticket {
        self.charge(now);
        let open = |flow| self.ledger.open(flow, job.lane, now);
        let accounts: SmallVec<[_; 1]> = job.flows.iter().map(open).collect();
        let lightest = self.lightest(&job.flows, &accounts);
        if !job.inline_time.is_zero() {
            let seconds = job.inline_time.as_secs_f64() / self.cores as f64;
            self.ledger.charge(accounts[lightest], seconds);
        }
        job.flows.swap(0, lightest);
        self.last_number += 1;
        let ticket = Ticket {
            account: accounts[lightest],
            order: (job.arrived, self.last_number),
        };
        self.places[job.lane as usize] += 1;
        let entry = Entry {
            job,
            ticket,
            accounts,
        };
        let line = self.lines.entry(ticket.account).or_default();
        line.insert(ticket.order, entry);
        ticket
    }

    /// Removes a job and gives its task, unless it has started.
    pub(super) fn withdraw(&mut self, ticket: Ticket, now: Instant) -> Option<Task> {
        let entry = self.take_waiting(ticket)?;
        self.charge(now);
        self.close(entry, now)
    }

    /// Starts the job that [`Self::advance`] has chosen.
    pub(super) fn start(&mut self, ticket: Ticket, crew: usize, now: Instant) -> Option<Task> {
        let mut entry = self.take_waiting(ticket)?;
        let task = entry.job.task.take();
        let width = match entry.job.lane {
            Lane::Gpu => 1,
            _ => (entry.job.cost / COST_PER_CORE) as usize,
        };
        entry.job.gate.restart_count();
        self.started.push(Started {
            entry,
            crew,
            is_paused: false,
            width: width.clamp(1, self.cores),
            started_at: now,
            counted_at: now,
        });
        task
    }

    pub(super) fn finish(&mut self, ticket: Ticket, now: Instant) {
        self.charge(now);
        let mut started = self.started.iter();
        if let Some(index) = started.position(|each| each.entry.ticket == ticket) {
            let finished = self.started.remove(index);
            self.close(finished.entry, now);
        }
    }

    fn take_waiting(&mut self, ticket: Ticket) -> Option<Entry<Task>> {
        let line = self.lines.get_mut(&ticket.account)?;
        let entry = line.remove(&ticket.order);
        if line.is_empty() {
            self.lines.remove(&ticket.account);
        }
        entry
    }

    fn close(&mut self, entry: Entry<Task>, now: Instant) -> Option<Task> {
        self.places[entry.job.lane as usize] -= 1;
        for account in entry.accounts {
            self.ledger.close(account, now);
        }
        entry.job.task
    }

    fn running(&self) -> impl Iterator<Item = &Started<Task>> + Clone {
        self.started.iter().filter(|each| !each.is_paused)
    }

    /// Charges each running job for its part of the machine since the last charge. So a wrong
    /// estimate gains a job nothing.
    fn charge(&mut self, now: Instant) {
        let seconds = now.duration_since(self.charged_at).as_secs_f64();
        if seconds == 0.0 {
            return;
        }
        self.charged_at = now;
        let wanted: usize = self.running().map(|each| each.width).sum();
        let for_each_core = seconds / wanted.max(self.cores) as f64;
        for each in self.started.iter_mut().filter(|each| !each.is_paused) {
            let accounts = &each.entry.accounts;
            let part = for_each_core * each.width as f64 / accounts.len() as f64;
            for &account in accounts {
                self.ledger.charge(account, part);
            }
            if now.duration_since(each.counted_at) >= COUNT_INTERVAL {
                each.width = each.entry.job.gate.restart_count().clamp(1, self.cores);
                each.counted_at = now;
            }
        }
    }
}
