//! A bounded cache of compiled variants of the templates.

use std::hash::Hash;
use std::sync::Arc;

use quick_cache::sync::Cache;
use tenside_core::error::Result;

/// Ranks and dtypes combine into more variants than memory could hold.
const MAX_VARIANTS: usize = 4096;

/// When it is full, it evicts the variants that are used least.
pub(crate) struct VariantCache<Key, Compiled>(Cache<Key, Arc<Compiled>>);

impl<Key: Clone + Eq + Hash, Compiled> VariantCache<Key, Compiled> {
    pub(crate) fn new() -> Self {
        Self(Cache::new(MAX_VARIANTS))
    }

    /// Returns the variant, and compiles it first if it is missing. Callers that want the same
    /// variant wait for one compilation, and other callers do not wait. A failure is not cached.
    pub(crate) fn get(
        &self,
        key: &Key,
        compile: impl FnOnce() -> Result<Compiled>,
    ) -> Result<Arc<Compiled>> {
        self.0.get_or_insert_with(key, || compile().map(Arc::new))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::sync::{Barrier, mpsc};
    use std::thread;
    use std::time::Duration;

    use tenside_core::error::error;

    use super::*;

    #[test]
    fn callers_that_race_for_a_variant_share_one_compilation() {
        let cache = VariantCache::new();
        let compilations = AtomicUsize::new(0);
        let barrier = Barrier::new(4);
        let compile = || {
            thread::sleep(Duration::from_millis(20));
            Ok(compilations.fetch_add(1, Relaxed))
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    barrier.wait();
                    assert_eq!(*cache.get(&1, compile).unwrap(), 0);
                });
            }
        });
        assert_eq!(compilations.into_inner(), 1);
    }

    #[test]
    fn a_slow_compilation_holds_up_no_other() {
        let cache = &VariantCache::new();
        let (sender, done) = mpsc::channel();
        thread::scope(|scope| {
            let slow = || {
                scope.spawn(move || {
                    for key in 1..1000 {
                        cache.get(&key, || Ok(key)).unwrap();
                    }
                    sender.send(()).unwrap();
                });
                done.recv_timeout(Duration::from_secs(30)).unwrap();
                Ok(0)
            };
            cache.get(&0, slow).unwrap();
        });
    }

    #[test]
    fn a_failed_compilation_is_tried_again() {
        let cache = VariantCache::new();
        assert!(cache.get(&1, || Err(error!(MemoryLimit, "full"))).is_err());
        assert_eq!(*cache.get(&1, || Ok(7)).unwrap(), 7);
    }

    #[test]
    fn a_full_cache_stays_bounded_and_keeps_a_variant_that_is_in_use() {
        let cache = VariantCache::new();
        cache.get(&0, || Ok(0)).unwrap();
        for key in 1..3 * MAX_VARIANTS {
            cache.get(&key, || Ok(key)).unwrap();
            cache.get(&0, || panic!("evicted at {key}")).unwrap();
        }
        assert!((MAX_VARIANTS / 2..=MAX_VARIANTS).contains(&cache.0.len()));
    }
}
