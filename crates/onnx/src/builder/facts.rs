//! What the builder has learnt, in a form that can be forgotten at the end of a branch or a loop.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;

pub(super) struct Facts<K, V> {
    values: HashMap<K, V>,
    /// In the order in which they were learnt.
    keys: Vec<K>,
}

impl<K: Copy + Eq + Hash, V> Facts<K, V> {
    pub(super) fn new() -> Self {
        Self {
            values: HashMap::new(),
            keys: Vec::new(),
        }
    }

    pub(super) fn get(&self, key: &K) -> Option<&V> {
        self.values.get(key)
    }

    /// A key keeps its first value.
    pub(super) fn learn(&mut self, key: K, value: V) {
        if let Entry::Vacant(entry) = self.values.entry(key) {
            entry.insert(value);
            self.keys.push(key);
        }
    }

    pub(super) fn count(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn keep_first(&mut self, count: usize) {
        for key in self.keys.drain(count..) {
            self.values.remove(&key);
        }
    }
}
