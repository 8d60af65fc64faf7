//! Records how much compute each caller has had, and so who should have it next.
//!
//! The accounts form a tree: identities, then connections, then sessions, then lanes.
//! Only siblings are compared, so more children gain their parent nothing. As in weighted fair
//! queueing, a parent has a virtual clock, which shows what each busy child would have had with a
//! perfectly fair division. Amounts are seconds of the whole machine.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::flow::Flow;
use super::lane::Lane;

/// How far behind the clock an account gets by being idle. A light caller goes first on this.
const MAX_CREDIT: f64 = 0.05;
/// A flow is far behind another if it has had this much less. Equal callers stay closer than that.
const FAR_BEHIND: f64 = MAX_CREDIT / 2.0;
/// How far from the clock a busy account may get. One that used cores which nobody else could use
/// should not pay for them later.
const MAX_DRIFT: f64 = 0.2;
/// An account that has been idle for this long may be forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(1);
const MIN_NODES_TO_SWEEP: usize = 256;
const ROOT: usize = 0;

/// The nodes from an identity down to a lane. It is valid until it is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Account([usize; Flow::DEPTH + 1]);

struct Node {
    /// What it has had, divided by its weight, on its parent's clock.
    service: f64,
    weight: f64,
    /// How many open accounts pass through it.
    open: usize,
    idle_since: Instant,
    /// The clock of its children.
    clock: f64,
    /// The weights of the children that have open accounts.
    busy_weight: f64,
}

impl Node {
    fn new(now: Instant) -> Self {
        Self {
            service: f64::NEG_INFINITY,
            weight: 1.0,
            open: 0,
            idle_since: now,
            clock: 0.0,
            busy_weight: 0.0,
        }
    }

    /// While no child had work, each could have had all that it wanted.
    fn open(&mut self, now: Instant) {
        if self.open == 0 {
            self.clock += now.duration_since(self.idle_since).as_secs_f64();
        }
        self.open += 1;
    }

    fn close(&mut self, now: Instant) {
        self.open -= 1;
        self.idle_since = now;
    }
}

pub(super) struct Ledger {
    nodes: Vec<Node>,
    /// Each node, by its parent and its key.
    children: HashMap<(usize, u64), usize>,
    unused: Vec<usize>,
    nodes_to_sweep: usize,
}

impl Ledger {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            nodes: vec![Node::new(now)],
            children: HashMap::new(),
            unused: Vec::new(),
            nodes_to_sweep: MIN_NODES_TO_SWEEP,
        }
    }

    /// Says that the flow has one more piece of work in the lane.
    pub(super) fn open(&mut self, flow: &Flow, lane: Lane, now: Instant) -> Account {
        if self.children.len() >= self.nodes_to_sweep {
            self.forget_idle(now);
        }
        let [identity, connection, session] = flow.path;
        let keys = [identity, connection, session, lane as u64];
        let mut parent = ROOT;
        self.nodes[ROOT].open(now);
        Account(std::array::from_fn(|level| {
            let child = self.child(parent, keys[level], now);
            if self.nodes[child].open == 0 {
                let weight = flow.weight_at(level);
                self.nodes[parent].busy_weight += weight;
                let floor = self.nodes[parent].clock - MAX_CREDIT;
                let node = &mut self.nodes[child];
                node.weight = weight;
                node.service = node.service.max(floor);
            }
            self.nodes[child].open(now);
            parent = child;
            child
        }))
    }

    pub(super) fn close(&mut self, account: Account, now: Instant) {
        self.nodes[ROOT].close(now);
        for (parent, child) in account.edges() {
            self.nodes[child].close(now);
            if self.nodes[child].open == 0 {
                self.nodes[parent].busy_weight -= self.nodes[child].weight;
            }
        }
    }

    pub(super) fn charge(&mut self, account: Account, seconds: f64) {
        for (parent, child) in account.edges() {
            let fair_part = seconds / self.nodes[parent].busy_weight;
            self.nodes[parent].clock += fair_part;
            let clock = self.nodes[parent].clock;
            let node = &mut self.nodes[child];
            node.service += seconds / node.weight;
            // Work uses credit up even if it runs alone, so a flood has none when a light caller comes.
            node.service += (clock - node.service).clamp(0.0, fair_part);
            node.service = node.service.clamp(clock - MAX_DRIFT, clock + MAX_DRIFT);
        }
    }

    /// How much more `other` has had than `account`, where their paths part.
    pub(super) fn lag(&self, account: Account, other: Account) -> f64 {
        let parting = account.parting(other);
        parting.map_or(0.0, |(ours, theirs)| {
            self.nodes[theirs].service - self.nodes[ours].service
        })
    }

    /// Whether `flow` has had much less than `other`, where their paths part. Neither need have work.
    pub(super) fn is_far_behind(&self, flow: &Flow, other: &Flow) -> bool {
        let level = flow.levels_shared_with(other);
        let child = |parent, key: &u64| self.children.get(&(parent, *key)).copied();
        let parent = flow.path[..level].iter().try_fold(ROOT, child);
        let Some(parent) = parent.filter(|_| level < Flow::DEPTH) else {
            return false;
        };
        let floor = self.nodes[parent].clock - MAX_CREDIT;
        let service = |flow: &Flow| {
            let node = child(parent, &flow.path[level]);
            node.map_or(floor, |node| self.nodes[node].service.max(floor))
        };
        service(other) - service(flow) > FAR_BEHIND
    }

    /// The account that should be served first is the lesser.
    pub(super) fn compare(&self, account: Account, other: Account) -> Ordering {
        let by_service = self.lag(other, account).partial_cmp(&0.0);
        let by_service = by_service.unwrap_or(Ordering::Equal);
        by_service.then(account.cmp(&other))
    }

    fn child(&mut self, parent: usize, key: u64, now: Instant) -> usize {
        *self.children.entry((parent, key)).or_insert_with(|| {
            let Some(unused) = self.unused.pop() else {
                self.nodes.push(Node::new(now));
                return self.nodes.len() - 1;
            };
            self.nodes[unused] = Node::new(now);
            unused
        })
    }

    /// A node has been idle for at least as long as its parent, so none outlives that.
    fn forget_idle(&mut self, now: Instant) {
        self.children.retain(|_, &mut index| {
            let node = &self.nodes[index];
            let is_kept = node.open > 0 || now.duration_since(node.idle_since) < FORGET_AFTER;
            if !is_kept {
                self.unused.push(index);
            }
            is_kept
        });
        self.nodes_to_sweep = MIN_NODES_TO_SWEEP.max(2 * self.children.len());
    }
}

impl Account {
    /// Each node after its parent.
    fn edges(self) -> impl Iterator<Item = (usize, usize)> {
        std::iter::once(ROOT).chain(self.0).zip(self.0)
    }

    /// The first nodes in which the two differ.
    fn parting(self, other: Self) -> Option<(usize, usize)> {
        let mut pairs = self.0.into_iter().zip(other.0);
        pairs.find(|(ours, theirs)| ours != theirs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(session: u64) -> Flow {
        Flow {
            path: [1, 1, session],
            weight: 1.0,
        }
    }

    #[test]
    fn a_newcomer_has_a_bounded_credit_however_long_another_has_run() {
        let now = Instant::now();
        let mut ledger = Ledger::new(now);
        let old = ledger.open(&flow(1), Lane::Long, now);
        (0..1000).for_each(|_| ledger.charge(old, 0.01));
        let new = ledger.open(&flow(2), Lane::Long, now);
        assert!((ledger.lag(new, old) - MAX_CREDIT).abs() < 1e-9);
    }

    #[test]
    fn a_newcomer_is_far_behind_a_flood_but_equals_are_not_behind_each_other() {
        let now = Instant::now();
        let mut ledger = Ledger::new(now);
        let equals = [1, 2].map(|session| ledger.open(&flow(session), Lane::Long, now));
        (0..100).for_each(|nth| ledger.charge(equals[nth % 2], 0.01));
        assert!(ledger.is_far_behind(&flow(3), &flow(1)));
        for (ours, theirs) in [(1, 1), (1, 2), (2, 1), (1, 3), (3, 4)] {
            assert!(!ledger.is_far_behind(&flow(ours), &flow(theirs)));
        }
    }

    #[test]
    fn sessions_that_come_and_go_are_forgotten() {
        let mut now = Instant::now();
        let mut ledger = Ledger::new(now);
        let lasting = ledger.open(&flow(0), Lane::Long, now);
        for session in 1..10_000 {
            now += Duration::from_millis(20);
            let account = ledger.open(&flow(session), Lane::Short, now);
            ledger.close(account, now);
        }
        assert!(ledger.nodes.len() < 2 * MIN_NODES_TO_SWEEP);
        assert_eq!(ledger.open(&flow(0), Lane::Long, now), lasting);
    }
}
