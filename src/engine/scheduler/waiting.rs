//! The calls that wait with no job of their own: for a batch, in a shared scan, or for memory. They have
//! `--max-queue` places, as a lane has, and are shed by the same rule.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tenside_core::error::{Error, Result, error};
use tokio::sync::oneshot;

use super::flow::{Flow, Path};
use super::shedding::{self, Places};
use crate::arena::part_of;
use crate::engine::Call;

#[derive(Default)]
pub(super) struct WaitingCalls(Mutex<State>);

#[derive(Default)]
struct State {
    /// None is empty.
    lines: HashMap<Path, Line>,
    count: usize,
    last_number: u64,
}

struct Line {
    flow: Flow,
    /// Oldest first. Each is told why if it is shed.
    calls: BTreeMap<u64, oneshot::Sender<Error>>,
}

pub(super) type Key = (Path, u64);

/// A call's place among those that wait, which it leaves when this drops.
pub(in crate::engine) struct Waiting<'a> {
    calls: &'a WaitingCalls,
    key: Key,
    shed: oneshot::Receiver<Error>,
}

impl State {
    fn places(&self) -> Vec<Places<Key>> {
        let places = self.lines.values().map(|Line { flow, calls }| Places {
            flow: *flow,
            count: calls.len(),
            last: calls.keys().next_back().map(|&number| (flow.path, number)),
        });
        places.collect()
    }

    fn remove(&mut self, (path, number): Key) -> Option<oneshot::Sender<Error>> {
        let line = self.lines.get_mut(&path)?;
        let call = line.calls.remove(&number)?;
        if line.calls.is_empty() {
            self.lines.remove(&path);
        }
        self.count -= 1;
        Some(call)
    }

    fn shed(&mut self, key: Key, why: Error) -> bool {
        self.remove(key).map(|call| call.send(why)).is_some()
    }

    fn make_room(&mut self, flow: &Flow, max_own: usize, max: usize) -> Result<()> {
        if self.count < max_own.min(max) {
            return Ok(());
        }
        let mut places = self.places();
        let is_own = |each: &Places<Key>| each.flow.levels_shared_with(flow) > 0;
        let own = places.iter().filter(|each| is_own(each));
        let why = if max_own < max && own.map(|each| each.count).sum::<usize>() >= max_own {
            places.retain(is_own);
            error!(
                Overloaded,
                "the identity has its share of {max_own} waiting calls"
            )
        } else if self.count >= max {
            error!(
                Overloaded,
                "the server has its limit of {max} waiting calls"
            )
        } else {
            return Ok(());
        };
        let Some(loser) = shedding::choose(flow, places) else {
            return Err(why);
        };
        self.shed(loser, why);
        Ok(())
    }
}

impl WaitingCalls {
    fn join(&self, flow: Flow, max_own: usize, max: usize) -> Result<Waiting<'_>> {
        let (sender, shed) = oneshot::channel();
        let mut state = self.0.lock();
        state.make_room(&flow, max_own, max)?;
        state.count += 1;
        state.last_number += 1;
        let number = state.last_number;
        let line = state.lines.entry(flow.path).or_insert(Line {
            flow,
            calls: BTreeMap::new(),
        });
        line.calls.insert(number, sender);
        Ok(Waiting {
            calls: self,
            key: (flow.path, number),
            shed,
        })
    }

    pub(super) fn places(&self) -> Vec<Places<Key>> {
        self.0.lock().places()
    }

    /// Returns whether the call was still waiting.
    pub(super) fn shed(&self, key: Key, why: &Error) -> bool {
        self.0.lock().shed(key, why.clone())
    }
}

impl Waiting<'_> {
    /// Waits for `future`, unless the call is shed first.
    pub(in crate::engine) async fn until<T>(
        mut self,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            Ok(why) = &mut self.shed => Err(why),
            outcome = future => outcome,
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.calls.0.lock().remove(self.key);
    }
}

impl Call {
    /// If there is no place, it takes a heavier caller's, or is refused.
    pub(in crate::engine) fn start_waiting(&self) -> Result<Waiting<'_>> {
        let max = self.limits().max_queue;
        let max_own = part_of(max, self.scope.caller.share.queue);
        (self.engine.scheduler.waiting).join(self.flow(), max_own, max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(identity: u64) -> Flow {
        Flow {
            path: [identity; 3],
            weight: 1.0,
        }
    }

    #[test]
    fn an_identity_keeps_to_its_share_and_the_heaviest_gives_up_its_newest_place() {
        let calls = WaitingCalls::default();
        let mut heavy: Vec<_> = (0..3).map(|_| calls.join(flow(1), 3, 4).unwrap()).collect();
        assert!(calls.join(flow(1), 3, 4).is_err());
        let light = [2, 3].map(|identity| calls.join(flow(identity), 3, 4).unwrap());
        let is_shed = |each: &mut Waiting| each.shed.try_recv().is_ok();
        let shed: Vec<_> = heavy.iter_mut().map(is_shed).collect();
        assert_eq!(shed, [false, false, true]);
        drop((heavy, light));
        assert!(calls.places().is_empty() && calls.0.lock().count == 0);
    }
}
