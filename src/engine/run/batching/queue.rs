//! Decides when calls that could share a batch start, and which of them go together.
//!
//! Callers that each wait for an answer before they call again fall into a convoy: one runs alone
//! while 31 wait, and then 31 run while one waits. Each run reads all the weights, however
//! small it is. So a run that has only just started is *recalled*, once, when the rest of the last
//! crowd is back, and its calls join their batch.
//!
//! A run does not hold up every call: see [`Standing::holds`].
//!
//! Identities take turns to fill a batch, by their weights, and so do the connections of each and
//! their sessions. Calls that go past a run batch with each other.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::engine::scheduler::{Flow, Path, Standing};

/// The most of a recent run's time that a recall may waste. It is less if few of the crowd wait.
const MAX_WASTED_SHARE: f64 = 2.0 / 3.0;

pub(super) trait Waiter {
    /// The part of a batch's budget that it takes.
    fn load(&self) -> f64;
    fn may_be_recalled(&self) -> bool;
    fn flow(&self) -> Flow;
}

/// Says whether a flow has had much less compute than each of some others.
pub(super) trait IsFarBehind: Fn(&Flow, &[Flow]) -> bool + Copy {}

impl<F: Fn(&Flow, &[Flow]) -> bool + Copy> IsFarBehind for F {}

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
    pub(super) standing: Arc<Standing>,
    /// Whether it went past other runs, and so says nothing about the crowd.
    has_passed: bool,
    calls: usize,
    load: f64,
    started: Instant,
}

pub(super) struct Queue<W> {
    /// In the order of arrival, each with its id.
    waiting: VecDeque<(u64, W)>,
    running: Vec<Run>,
    max_runs: usize,
    /// Whether a waiting call may have become free to go past the runs.
    should_look: bool,
    turns: Turns,
    pub(super) crowd: Crowd,
}

impl<W: Waiter> Queue<W> {
    pub(super) fn new(max_runs: usize, crowd: Crowd) -> Self {
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            max_runs,
            should_look: false,
            turns: Turns::default(),
            crowd,
        }
    }

    pub(super) fn is_unused(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    fn start(&mut self, id: u64, flows: &[Flow], load: f64, may_be_recalled: bool) -> Run {
        let calls = flows.len();
        let has_passed = self.running.len() >= self.max_runs;
        let lacks_some = !has_passed && calls < self.crowd.calls();
        let run = Run {
            id,
            recall: (may_be_recalled && lacks_some).then(Arc::default),
            standing: Arc::new(Standing::new(flows.iter().copied())),
            has_passed,
            calls,
            load,
            started: Instant::now(),
        };
        self.running.push(run.clone());
        run
    }

    /// Starts a lone call, unless it should wait.
    pub(super) fn start_if_idle(
        &mut self,
        id: u64,
        flow: Flow,
        may_be_recalled: bool,
    ) -> Option<Run> {
        let is_idle = self.waiting.is_empty() && self.running.len() < self.max_runs;
        is_idle.then(|| self.start(id, &[flow], 0.0, may_be_recalled))
    }

    fn admits(&self, flow: &Flow, is_far_behind: impl IsFarBehind) -> bool {
        let holds = |run: &&Run| run.standing.holds(flow, is_far_behind);
        self.running.len() < self.max_runs
            || self.running.iter().filter(holds).count() < self.max_runs
    }

    pub(super) fn look_again(&mut self) {
        self.should_look = true;
    }

    pub(super) fn push(&mut self, id: u64, waiter: W, is_far_behind: impl IsFarBehind) {
        let is_admitted = self.admits(&waiter.flow(), is_far_behind);
        self.waiting.push_back((id, waiter));
        if is_admitted {
            return self.look_again();
        }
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
        self.look_again();
        if !was_recalled && !ended.has_passed {
            self.crowd = Crowd {
                counts: [ended.calls + self.waiting.len(), self.crowd.counts[0]],
                run_times: [ended.started.elapsed(), self.crowd.run_times[0]],
            };
        }
    }

    /// Starts the next batch, if there is one and it need not wait.
    pub(super) fn start_next(
        &mut self,
        id: u64,
        is_far_behind: impl IsFarBehind,
    ) -> Option<(Run, Vec<(u64, W)>)> {
        if !self.should_look && self.running.len() >= self.max_runs {
            return None;
        }
        let flows: Vec<_> = self.waiting.iter().map(|(_, x)| x.flow()).collect();
        let mut places: Vec<_> = (0..flows.len()).collect();
        places.retain(|&place| self.admits(&flows[place], is_far_behind));
        if places.is_empty() {
            self.should_look = false;
            return None;
        }
        let load_of = |place: usize| self.waiting[place].1.load();
        if places.iter().map(|&place| load_of(place)).sum::<f64>() > 1.0 {
            places = self.turns.order(places, &flows);
        }
        let mut is_taken = vec![false; flows.len()];
        let mut load = 0.0;
        for (nth, place) in places.into_iter().enumerate() {
            let more = load + load_of(place);
            if nth > 0 && more > 1.0 {
                break;
            }
            load = more;
            is_taken[place] = true;
        }
        self.turns.record(&flows, &is_taken);
        let mut members = Vec::new();
        for (waiter, is_taken) in std::mem::take(&mut self.waiting).into_iter().zip(is_taken) {
            match is_taken {
                true => members.push(waiter),
                false => self.waiting.push_back(waiter),
            }
        }
        let may_be_recalled = members.iter().all(|(_, x)| x.may_be_recalled());
        let flows: Vec<_> = members.iter().map(|(_, x)| x.flow()).collect();
        let run = self.start(id, &flows, load, may_be_recalled);
        Some((run, members))
    }
}

/// An identity, a connection or a session: its level, and its path down to there.
type Owner = (usize, Path);

fn owner(flow: &Flow, level: usize) -> Owner {
    let mut path = flow.path;
    path[level + 1..].fill(0);
    (level, path)
}

fn parent((level, mut path): Owner) -> Owner {
    path[level] = 0;
    (level, path)
}

/// For each owner that still has calls waiting, how many more places in batches it has had for its weight
/// than the sibling that has had fewest.
#[derive(Default)]
struct Turns(HashMap<Owner, f64>);

impl Turns {
    /// Identities take turns by their weights, and so do the connections of each, and their sessions.
    fn order(&self, mut places: Vec<usize>, flows: &[Flow]) -> Vec<usize> {
        let mut had = self.0.clone();
        let mut turns = vec![0.0; flows.len()];
        for level in (0..Flow::DEPTH).rev() {
            for &place in &places {
                let had = had.entry(owner(&flows[place], level)).or_default();
                turns[place] = *had;
                *had += 1.0 / flows[place].weight_at(level);
            }
            places.sort_by(|&a, &b| turns[a].total_cmp(&turns[b]));
        }
        places
    }

    fn record(&mut self, flows: &[Flow], is_taken: &[bool]) {
        let before = std::mem::take(&mut self.0);
        if !is_taken.contains(&false) {
            return;
        }
        let owners = |taken: bool| {
            let chosen = flows
                .iter()
                .zip(is_taken)
                .filter(move |(_, x)| **x == taken);
            chosen.flat_map(|(flow, _)| {
                (0..Flow::DEPTH).map(|level| (owner(flow, level), flow.weight_at(level)))
            })
        };
        for (owner, _) in owners(false) {
            self.0
                .insert(owner, before.get(&owner).copied().unwrap_or(0.0));
        }
        for (owner, weight) in owners(true) {
            self.0.entry(owner).and_modify(|had| *had += 1.0 / weight);
        }
        let mut fewest = HashMap::new();
        for (&owner, &had) in &self.0 {
            let least = fewest.entry(parent(owner)).or_insert(had);
            *least = had.min(*least);
        }
        for (&owner, had) in &mut self.0 {
            *had -= fewest[&parent(owner)];
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// A flow and a load.
    struct Fake(Flow, f64);

    const ANY: Flow = flow([0; 3]);

    /// Identity 9 has three times the weight of the others.
    const fn flow(path: Path) -> Flow {
        let weight = if path[0] == 9 { 3.0 } else { 1.0 };
        Flow { path, weight }
    }

    /// Only identity 7 is far behind, and only the others.
    fn lag(flow: &Flow, others: &[Flow]) -> bool {
        flow.path[0] == 7 && others.iter().all(|other| other.path[0] != 7)
    }

    fn next_ids(queue: &mut Queue<Fake>) -> Vec<u64> {
        let (run, members) = queue.start_next(1000, lag).unwrap();
        queue.end(&run, false);
        ids(&members)
    }

    impl Waiter for Fake {
        fn load(&self) -> f64 {
            self.1
        }

        fn may_be_recalled(&self) -> bool {
            true
        }

        fn flow(&self) -> Flow {
            self.0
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
        let lone = queue.start_if_idle(0, ANY, true).unwrap();
        assert!(queue.start_if_idle(1, ANY, true).is_none());
        (1..4).for_each(|id| queue.push(id, Fake(ANY, 0.1), lag));
        assert!(queue.start_next(9, lag).is_none() && !is_recalled(&lone));
        assert!(queue.remove(2).is_some());
        queue.end(&lone, false);
        let (batch, members) = queue.start_next(9, lag).unwrap();
        assert_eq!(ids(&members), [1, 3]);
        queue.end(&batch, false);
        assert!(queue.is_unused());
    }

    #[test]
    fn a_light_caller_is_in_the_next_batch_however_many_parts_a_heavy_one_has() {
        for light in [[2, 2, 2], [1, 2, 2]] {
            let mut queue = Queue::new(1, Crowd::default());
            (0..100).for_each(|id| queue.push(id, Fake(flow([1, 1, id % 9]), 0.25), lag));
            queue.push(100, Fake(flow(light), 0.25), lag);
            assert_eq!(next_ids(&mut queue), [0, 1, 2, 100]);
        }
    }

    #[test]
    fn turns_go_on_from_one_batch_to_the_next() {
        let mut queue = Queue::new(1, Crowd::default());
        (0..100).for_each(|id| queue.push(id, Fake(flow([1, id % 2, 1]), 0.5), lag));
        assert_eq!(next_ids(&mut queue), [0, 1]);
        queue.push(100, Fake(flow([1, 2, 1]), 0.5), lag);
        assert!((0..2).any(|_| next_ids(&mut queue).contains(&100)));
    }

    #[test]
    fn a_weight_is_worth_places_in_a_batch() {
        let mut queue = Queue::new(1, Crowd::default());
        (0..100).for_each(|id| queue.push(id, Fake(flow([8 + id / 50; 3]), 0.125), lag));
        assert_eq!(next_ids(&mut queue), [0, 1, 50, 51, 52, 53, 54, 55]);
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
            let lone = queue.start_if_idle(0, ANY, may_be_recalled).unwrap();
            for id in 1..4 {
                assert!(!is_recalled(&lone));
                queue.push(id, Fake(ANY, load), lag);
            }
            assert_eq!(is_recalled(&lone), is_wanted);
        }
    }

    #[test]
    fn a_crowd_that_a_lone_call_has_split_is_joined_again() {
        let mut queue = after_crowd_of(5, Duration::from_secs(3600));
        let lone = queue.start_if_idle(0, ANY, true).unwrap();
        (1..4).for_each(|id| queue.push(id, Fake(ANY, 0.1), lag));
        queue.end(&lone, false);
        let (most, _) = queue.start_next(9, lag).unwrap();
        for id in 4..6 {
            assert!(!is_recalled(&most));
            queue.push(id, Fake(ANY, 0.1), lag);
        }
        assert!(is_recalled(&most));
    }

    #[test]
    fn a_run_that_is_queued_behind_its_callers_work_holds_up_only_that_caller() {
        let mut queue = Queue::new(1, Crowd::default());
        let heavy = queue.start_if_idle(0, flow([1, 1, 1]), true).unwrap();
        queue.push(1, Fake(flow([1, 1, 1]), 0.1), lag);
        queue.push(2, Fake(flow([1, 2, 1]), 0.1), lag);
        heavy.standing.set_backlog(1);
        queue.look_again();
        assert!(queue.start_next(9, lag).is_none());
        heavy.standing.set_backlog(Flow::DEPTH);
        queue.look_again();
        assert_eq!(next_ids(&mut queue), [2]);
        assert!(queue.start_next(9, lag).is_none());
    }

    #[test]
    fn callers_that_are_far_behind_go_past_a_run_and_batch_with_each_other() {
        let mut queue = Queue::new(1, Crowd::default());
        queue.start_if_idle(0, ANY, true).unwrap();
        queue.push(1, Fake(flow([1, 1, 1]), 0.1), lag);
        queue.push(2, Fake(flow([7, 2, 1]), 0.1), lag);
        let (light, members) = queue.start_next(9, lag).unwrap();
        assert_eq!(ids(&members), [2]);
        (3..5).for_each(|id| queue.push(id, Fake(flow([7, id, 1]), 0.1), lag));
        assert!(queue.start_next(10, lag).is_none());
        queue.end(&light, false);
        assert_eq!(next_ids(&mut queue), [3, 4]);
    }
}
