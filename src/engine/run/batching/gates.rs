//! A gate for each program and class of calls that is in use, at which those calls queue.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tenside_graph::Mode;
use tenside_graph::batching::{Candidate, Class};

use super::member::{Member, Outcome, wanted_outputs};
use super::queue::{Crowd, Queue, Run};
use super::{Turn, batch};
use crate::engine::run::request::Request;
use crate::engine::run::resolve::Resolved;
use crate::engine::scheduler::Flow;
use crate::engine::{Call, Engine};

/// A batch seldom keeps more threads than this busy, so a larger machine runs several at once.
const THREADS_PER_RUN: usize = 4;
/// For how many gates that are not in use the last crowd is remembered.
const MAX_CROWDS: usize = 1024;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// Calls share a batch only if their keys are equal.
#[derive(Clone, PartialEq, Eq)]
pub(in super::super) struct Key {
    hash: u64,
    /// Its address. Members keep their program alive, so no two of them can have different ones there.
    program: usize,
    pub(super) class: Arc<Class>,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Key {
    /// Gives `None` for most runs that cannot batch.
    pub(in super::super) fn of(request: &Request, resolved: &Resolved) -> Option<Self> {
        let (stored, _) = resolved.stored.as_ref()?;
        if request.message.dry_run || request.mode() != Mode::Fast || request.runs_as_written() {
            return None;
        }
        let candidate = Candidate {
            program: &resolved.program,
            owner: &stored.owner,
            arguments: &resolved.arguments,
            device: resolved.device(request),
            outputs: &wanted_outputs(resolved),
            allows_gpu: stored.definition.batches_on_gpu,
        };
        let class = Arc::new(candidate.class()?);
        let program = Arc::as_ptr(&resolved.program).addr();
        Some(Self {
            hash: HASHER.hash_one((program, &class)),
            program,
            class,
        })
    }
}

pub(in crate::engine) struct Gates {
    state: Mutex<State>,
    max_runs: usize,
}

#[derive(Default)]
struct State {
    queues: HashMap<Key, Queue<Member>>,
    /// By the hashes of their keys.
    crowds: HashMap<u64, Crowd>,
    last_id: u64,
}

/// A member's place at a gate, which it leaves when this drops.
pub(super) struct Place {
    engine: Arc<Engine>,
    key: Key,
    id: u64,
}

impl Gates {
    pub(in crate::engine) fn new(threads: usize) -> Self {
        Self {
            state: Mutex::default(),
            max_runs: threads.div_ceil(THREADS_PER_RUN).max(1),
        }
    }

    /// Changes a gate's queue, and then starts whatever need not wait. `change` gets an id that is
    /// new. It must drop no turn, since the gates are locked.
    fn update<T>(
        engine: &Arc<Engine>,
        key: &Key,
        change: impl FnOnce(&mut Queue<Member>, u64) -> T,
    ) -> T {
        let gates = &engine.gates;
        let mut batches = Vec::new();
        let mut guard = gates.state.lock();
        let state = &mut *guard;
        let mut new_id = || {
            state.last_id += 1;
            state.last_id
        };
        let queue = state.queues.entry(key.clone()).or_insert_with(|| {
            let crowd = state.crowds.remove(&key.hash);
            Queue::new(gates.max_runs, crowd.unwrap_or_default())
        });
        let changed = change(queue, new_id());
        let is_far_behind = |flow: &_, others: &_| engine.scheduler.is_far_behind(flow, others);
        while let Some(batch) = queue.start_next(new_id(), is_far_behind) {
            batches.push(batch);
        }
        if queue.is_unused() {
            if queue.crowd.calls() > 1 {
                if state.crowds.len() == MAX_CROWDS {
                    state.crowds.clear();
                }
                state.crowds.insert(key.hash, queue.crowd);
            }
            state.queues.remove(key);
        }
        drop(guard);
        for (run, mut members) in batches {
            let turn = Turn::new(engine, key, run);
            match members.len() {
                1 => drop(members.remove(0).1.sender.send(Outcome::Alone(Some(turn)))),
                _ => drop(tokio::spawn(batch::run(engine.clone(), members, turn))),
            }
        }
        changed
    }

    pub(super) fn enter_if_idle(
        engine: &Arc<Engine>,
        key: &Key,
        flow: Flow,
        may_be_recalled: bool,
    ) -> Option<Turn> {
        let enter = |queue: &mut Queue<_>, id| queue.start_if_idle(id, flow, may_be_recalled);
        Self::update(engine, key, enter).map(|run| Turn::new(engine, key, run))
    }

    /// `recalled` is the turn that the call gave up.
    pub(super) fn wait_at(
        engine: &Arc<Engine>,
        key: &Key,
        member: Member,
        recalled: Option<Turn>,
    ) -> Place {
        let is_far_behind = |flow: &_, others: &_| engine.scheduler.is_far_behind(flow, others);
        let id = Self::update(engine, key, |queue, id| {
            match recalled {
                Some(_) => queue.push_front(id, member),
                None => queue.push(id, member, is_far_behind),
            }
            id
        });
        if let Some(turn) = recalled {
            turn.give_up(Vec::new());
        }
        Place {
            id,
            engine: engine.clone(),
            key: key.clone(),
        }
    }
}

impl Turn {
    fn new(engine: &Arc<Engine>, key: &Key, run: Run) -> Self {
        Self {
            engine: engine.clone(),
            key: key.clone(),
            run,
            was_recalled: false,
        }
    }

    /// The call that does the run, so that the gate knows how it stands.
    pub(super) fn watch(&self, mut call: Call) -> Call {
        call.standing = Some(self.run.standing.clone());
        call
    }

    /// Waits until the run should stop, so that its calls can join a larger batch. Meanwhile it lets
    /// others past whenever the run is held up.
    pub(super) async fn recalled(&self) {
        let recall = async {
            match &self.run.recall {
                Some(recall) => recall.notified().await,
                None => std::future::pending().await,
            }
        };
        let let_past = async {
            loop {
                self.run.standing.held_up().await;
                Gates::update(&self.engine, &self.key, |queue, _| queue.look_again());
            }
        };
        tokio::select! {
            biased;
            () = recall => {}
            () = let_past => {}
        }
    }

    /// Ends a run that was recalled, and puts its members first in the queue.
    pub(super) fn give_up(mut self, mut members: Vec<(u64, Member)>) {
        self.was_recalled = true;
        members.retain(|(_, member)| !member.sender.is_closed());
        Gates::update(&self.engine, &self.key, |queue, _| {
            for (id, mut member) in members.into_iter().rev() {
                member.may_be_recalled = false;
                queue.push_front(id, member);
            }
        });
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        Gates::update(&self.engine, &self.key, |queue, _| {
            queue.end(&self.run, self.was_recalled);
        });
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        Gates::update(&self.engine, &self.key, |queue, _| queue.remove(self.id));
    }
}
