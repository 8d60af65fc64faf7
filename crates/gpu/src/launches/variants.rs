//! Keeps each variant of a template from when it is first compiled.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tenside_core::error::Result;

/// Ranks and dtypes make more variants than memory could hold, so at this many the cache starts afresh.
const MOST_VARIANTS: usize = 4096;

/// Has a lock of its own, so that a variant is compiled once and holds up no other.
type Entry<Compiled> = Arc<Mutex<Option<Arc<Compiled>>>>;

pub(crate) struct Variants<Key, Compiled>(Mutex<HashMap<Key, Entry<Compiled>>>);

impl<Key: Clone + Eq + Hash, Compiled> Variants<Key, Compiled> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(crate) fn get(
        &self,
        key: &Key,
        compile: impl FnOnce() -> Result<Compiled>,
    ) -> Result<Arc<Compiled>> {
        let mut variants = self.0.lock();
        let entry = variants.get(key).cloned().unwrap_or_else(|| {
            if variants.len() >= MOST_VARIANTS {
                variants.clear();
            }
            variants.entry(key.clone()).or_default().clone()
        });
        drop(variants);
        match &mut *entry.lock() {
            Some(compiled) => Ok(compiled.clone()),
            none => Ok(none.insert(Arc::new(compile()?)).clone()),
        }
    }
}
