//! Decides when calls that could share a batch start, and which of them go together.
//!
//! Callers that each wait for an answer before they call again fall into a convoy: one runs alone
//! while 31 wait, and then 31 run while one waits. Each run reads all the weights, however
//! small it is. So a run that has only just started is *recalled*, once, when the rest of the last
//! crowd is back, and its calls join their batch.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// After this long a lone call no longer holds up the next run. It may be waiting for its own
/// caller's memory, or behind that caller's other work, which a batch never is.
pub(super) const OVERDUE: Duration = Duration::from_millis(250);
/// The most of a recent run's time that a recall may waste. It is less if few of the crowd wait.
const MAX_WASTED_SHARE: f64 = 2.0 / 3.0;

pub(super) trait Waiter {
    /// The part of a batch's budget that it takes.
    fn load(&self) -> f64;
    fn may_be_recalled(&self) -> bool;
    fn identity(&self) -> Option<&str>;
    /// Tells the callers with one identity apart.
    fn client(&self) -> Option<&str>;
}

/// How things stood when the last two runs ended. One would not do, since a lone call may end before
/// the rest of its crowd is back.
#[derive(Clone, Copy, Default)]
pub(super) struct Crowd {
    /// The calls that were in each run, or waited.
    counts: [usize; 2],
    run_times: [Duration; 2],
}

impl Crowd {
    pub(super) fn calls(&self) -> usize {
        self.counts[0].max(self.counts[1])
    }

    /// How old a run may be if it is recalled for the sake of this many waiting calls.
    fn max_age(&self, waiting: usize) -> Duration {
        let share = waiting as f64 / self.calls().max(waiting) as f64;
        (self.run_times[0].max(self.run_times[1])).mul_f64(share * MAX_WASTED_SHARE)
    }
}

/// A lone call or a batch that is under way.
#[derive(Clone)]
pub(super) struct Run {
    pub(super) id: u64,
    /// Is set if it may be recalled.
    pub(super) recall: Option<Arc<Notify>>,
    calls: usize,
    load: f64,
    started: Instant,
}

pub(super) struct Queue<W> {
    /// In the order of arrival, each with its id.
    waiting: VecDeque<(u64, W)>,
    running: Vec<Run>,
    max_runs: usize,
    pub(super) crowd: Crowd,
}

impl<W: Waiter> Queue<W> {
    pub(super) fn new(max_runs: usize, crowd: Crowd) -> Self {
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            max_runs,
            crowd,
        }
    }

    pub(super) fn is_unused(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub(super) fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    fn start(&mut self, id: u64, calls: usize, load: f64, may_be_recalled: bool) -> Run {
        let lacks_some = calls < self.crowd.calls();
        let run = Run {
            id,
            recall: (may_be_recalled && lacks_some).then(Arc::default),
            calls,
            load,
            started: Instant::now(),
        };
        self.running.push(run.clone());
        run
    }

    /// Starts a lone call, unless it should wait.
    pub(super) fn start_if_idle(&mut self, id: u64, may_be_recalled: bool) -> Option<Run> {
        let is_idle = self.waiting.is_empty() && self.running.len() < self.max_runs;
        is_idle.then(|| self.start(id, 1, 0.0, may_be_recalled))
    }

    pub(super) fn push(&mut self, id: u64, waiter: W) {
        self.waiting.push_back((id, waiter));
        let waiting = self.waiting.len();
        let load = || self.waiting.iter().map(|(_, x)| x.load()).sum::<f64>();
        let pays = |run: &&mut Run| {
            run.recall.is_some()
                && waiting + run.calls >= self.crowd.calls()
                && run.started.elapsed() < self.crowd.max_age(waiting)
                && load() + run.load <= 1.0
        };
        if let Some(recall) = (self.running.iter_mut().find(pays)).and_then(|run| run.recall.take())
        {
            recall.notify_one();
        }
    }

    /// For a call whose run was recalled, and which so came before all that wait.
    pub(super) fn push_front(&mut self, id: u64, waiter: W) {
        self.waiting.push_front((id, waiter));
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<W> {
        let place = self.waiting.iter().position(|&(own, _)| own == id)?;
        self.waiting.remove(place).map(|(_, waiter)| waiter)
    }

    pub(super) fn end(&mut self, ended: &Run, was_recalled: bool) {
        self.running.retain(|run| run.id != ended.id);
        if !was_recalled {
            self.crowd = Crowd {
                counts: [ended.calls + self.waiting.len(), self.crowd.counts[0]],
                run_times: [ended.started.elapsed(), self.crowd.run_times[0]],
            };
        }
    }

    pub(super) fn forget_overdue_runs(&mut self) {
        (self.running).retain(|run| run.calls > 1 || run.started.elapsed() < OVERDUE);
    }

    /// Starts the next batch, if there is one and it need not wait.
    pub(super) fn start_next(&mut self, id: u64) -> Option<(Run, Vec<(u64, W)>)> {
        if self.waiting.is_empty() || self.running.len() >= self.max_runs {
            return None;
        }
        let mut is_taken = vec![false; self.waiting.len()];
        let mut load = 0.0;
        for (nth, place) in self.fair_order().into_iter().enumerate() {
            let more = load + self.waiting[place].1.load();
            if nth > 0 && more > 1.0 {
                break;
            }
            load = more;
            is_taken[place] = true;
        }
        let mut members = Vec::new();
        for (waiter, is_taken) in std::mem::take(&mut self.waiting).into_iter().zip(is_taken) {
            match is_taken {
                true => members.push(waiter),
                false => self.waiting.push_back(waiter),
            }
        }
        let may_be_recalled = members.iter().all(|(_, x)| x.may_be_recalled());
        let run = self.start(id, members.len(), load, may_be_recalled);
        Some((run, members))
    }

    /// The places of the waiting calls. Identities take turns, and so do the clients of each.
    fn fair_order(&self) -> Vec<usize> {
        let waiter = |place: usize| &self.waiting[place].1;
        let by_arrival = (0..self.waiting.len()).collect();
        let by_client = in_turns(by_arrival, |x| (waiter(x).identity(), waiter(x).client()));
        in_turns(by_client, |x| waiter(x).identity())
    }
}

/// Puts each owner's first place before any owner's second, and so on.
fn in_turns<K: Eq + std::hash::Hash>(places: Vec<usize>, owner: impl Fn(usize) -> K) -> Vec<usize> {
    let mut counts = HashMap::new();
    let with_turn = |place| {
        let count = counts.entry(owner(place)).or_insert(0usize);
        *count += 1;
        (*count, place)
    };
    let mut turns: Vec<_> = places.into_iter().map(with_turn).collect();
    turns.sort_by_key(|&(turn, _)| turn);
    turns.into_iter().map(|(_, place)| place).collect()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// An identity, a client and a load.
    struct Fake(&'static str, &'static str, f64);

    impl Waiter for Fake {
        fn load(&self) -> f64 {
            self.2
        }

        fn may_be_recalled(&self) -> bool {
            true
        }

        fn identity(&self) -> Option<&str> {
            Some(self.0)
        }

        fn client(&self) -> Option<&str> {
            Some(self.1)
        }
    }

    fn ids(members: &[(u64, Fake)]) -> Vec<u64> {
        members.iter().map(|&(id, _)| id).collect()
    }

    fn after_crowd_of(calls: usize, run_time: Duration) -> Queue<Fake> {
        let crowd = Crowd {
            counts: [calls; 2],
            run_times: [run_time; 2],
        };
        Queue::new(1, crowd)
    }

    fn is_recalled(run: &Run) -> bool {
        (run.recall.as_ref()).is_some_and(|recall| recall.notified().now_or_never().is_some())
    }

    #[test]
    fn calls_that_arrive_during_a_run_form_the_next_batch() {
        let mut queue = Queue::new(1, Crowd::default());
        let lone = queue.start_if_idle(0, true).unwrap();
        assert!(queue.start_if_idle(1, true).is_none());
        (1..4).for_each(|id| queue.push(id, Fake("", "", 0.1)));
        assert!(queue.start_next(9).is_none() && !is_recalled(&lone));
        assert!(queue.remove(2).is_some());
        queue.end(&lone, false);
        let (batch, members) = queue.start_next(9).unwrap();
        assert_eq!(ids(&members), [1, 3]);
        queue.end(&batch, false);
        assert!(queue.is_unused());
    }

    #[test]
    fn a_light_caller_is_in_the_next_batch_however_many_sessions_a_heavy_one_has() {
        let mut queue = Queue::new(1, Crowd::default());
        for (id, client) in (0..100).zip(["a", "a", "a", "b", "c", "d"].into_iter().cycle()) {
            queue.push(id, Fake("heavy", client, 0.25));
        }
        queue.push(100, Fake("light", "e", 0.25));
        assert_eq!(ids(&queue.start_next(0).unwrap().1), [0, 3, 4, 100]);
    }

    #[test]
    fn a_young_run_is_recalled_when_the_last_crowd_is_back() {
        let long = Duration::from_secs(3600);
        for (run_time, may_be_recalled, load, is_wanted) in [
            (long, true, 0.1, true),
            (Duration::ZERO, true, 0.1, false),
            (long, false, 0.1, false),
            (long, true, 0.4, false),
        ] {
            let mut queue = after_crowd_of(4, run_time);
            let lone = queue.start_if_idle(0, may_be_recalled).unwrap();
            for id in 1..4 {
                assert!(!is_recalled(&lone));
                queue.push(id, Fake("", "", load));
            }
            assert_eq!(is_recalled(&lone), is_wanted);
        }
    }

    #[test]
    fn a_crowd_that_a_lone_call_has_split_is_joined_again() {
        let mut queue = after_crowd_of(5, Duration::from_secs(3600));
        let lone = queue.start_if_idle(0, true).unwrap();
        (1..4).for_each(|id| queue.push(id, Fake("", "", 0.1)));
        queue.end(&lone, false);
        let (most, _) = queue.start_next(9).unwrap();
        for id in 4..6 {
            assert!(!is_recalled(&most));
            queue.push(id, Fake("", "", 0.1));
        }
        assert!(is_recalled(&most));
    }

    #[test]
    fn an_overdue_lone_call_holds_up_no_other() {
        let mut queue = Queue::new(1, Crowd::default());
        queue.start_if_idle(0, true).unwrap();
        queue.push(1, Fake("", "", 0.1));
        queue.running[0].started -= OVERDUE;
        queue.forget_overdue_runs();
        assert_eq!(ids(&queue.start_next(2).unwrap().1), [1]);
    }
}
