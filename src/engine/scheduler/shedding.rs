//! Chooses whose work is refused when there is no place for more.
//!
//! The heaviest caller loses: the identity with the most programs for its weight, then its
//! connection and its session with the most. If that is not the new call's, its newest queued
//! program is refused, and the new call takes the place. A call in a batch or a shared scan may be
//! shed until that ends. Other work that has started never is.

use std::collections::BTreeMap;

use super::flow::Flow;

/// Places that one flow has.
pub(super) struct Places<Key> {
    pub(super) flow: Flow,
    pub(super) count: usize,
    /// Names the last of them, if their work has not started and so can be refused.
    pub(super) last: Option<Key>,
}

impl<Key> Places<Key> {
    pub(super) fn map<Other>(self, rename: impl FnOnce(Key) -> Other) -> Places<Other> {
        Places {
            flow: self.flow,
            count: self.count,
            last: self.last.map(rename),
        }
    }
}

/// The place that the newcomer should take, or `None` if it should be refused itself.
///
/// That is a place of the heaviest identity, of its heaviest connection, and of the heaviest session
/// there. The newcomer counts as having its place already, and loses a tie.
pub(super) fn choose<Key>(newcomer: &Flow, mut all: Vec<Places<Key>>) -> Option<Key> {
    let mut is_own = true;
    for level in 0..Flow::DEPTH {
        let own_key = Some(newcomer.path[level]).filter(|_| is_own);
        // For each key, its weighted count and whether it has a place to give up.
        let mut loads = BTreeMap::new();
        loads.extend(own_key.map(|key| (key, (1.0 / newcomer.weight_at(level), true))));
        for Places { flow, count, last } in &all {
            let load = loads.entry(flow.path[level]).or_insert((0.0, false));
            load.0 += *count as f64 / flow.weight_at(level);
            load.1 |= last.is_some();
        }
        let able = loads.into_iter().filter(|(_, (_, is_able))| *is_able);
        let loads = able.map(|(key, (load, _))| (load, Some(key) == own_key, key));
        let heaviest = loads.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
        is_own = heaviest.1;
        all.retain(|places| places.flow.path[level] == heaviest.2);
    }
    let able = all.into_iter().filter(|places| places.last.is_some());
    let heaviest = able.max_by_key(|places| places.count)?;
    heaviest.last.filter(|_| !is_own)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(path: [u64; 3]) -> Flow {
        let weight = if path[0] == 9 { 4.0 } else { 1.0 };
        Flow { path, weight }
    }

    fn loser(newcomer: [u64; 3], held: &[([u64; 3], usize)]) -> Option<[u64; 3]> {
        let places = held.iter().map(|&(path, count)| Places {
            flow: flow(path),
            count,
            last: Some(path),
        });
        choose(&flow(newcomer), places.collect())
    }

    #[test]
    fn an_identity_is_weighed_whole_and_then_its_heaviest_part_loses() {
        let held = [([1, 1, 1], 3), ([1, 2, 1], 2), ([2, 3, 1], 4)];
        assert_eq!(loser([3, 4, 1], &held), Some([1, 1, 1]));
        assert_eq!(loser([1, 5, 1], &held), Some([1, 1, 1]));
        assert_eq!(loser([1, 1, 2], &held), Some([1, 1, 1]));
    }

    #[test]
    fn the_newcomer_is_refused_unless_another_is_heavier() {
        let held = [([1, 1, 1], 5), ([2, 2, 1], 4)];
        assert_eq!(loser([1, 1, 1], &held), None);
        assert_eq!(loser([2, 2, 1], &held), None);
    }

    #[test]
    fn a_weight_is_worth_places() {
        let held = [([9, 1, 1], 7), ([2, 2, 1], 3)];
        assert_eq!(loser([9, 1, 1], &held), Some([2, 2, 1]));
    }

    #[test]
    fn work_that_has_started_is_never_shed() {
        let running = Places::<()> {
            flow: flow([1, 1, 1]),
            count: 5,
            last: None,
        };
        assert_eq!(choose(&flow([2, 2, 1]), vec![running]), None);
    }
}
