//! Locks that make runs which read and then update the same name go one at a time, in arrival
//! order. Plain reads and writes do not take them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as QueuedMutex, OwnedMutexGuard};

/// The locks of one namespace. A name has one only while some run holds it or waits for it.
#[derive(Clone, Default)]
pub(super) struct LockTable(Arc<Mutex<HashMap<String, Lock>>>);

#[derive(Default)]
struct Lock {
    queue: Arc<QueuedMutex<()>>,
    claims: usize,
}

/// One run's claim on a name's lock. `guard` is set once the run holds the lock.
struct Claim {
    table: LockTable,
    name: String,
    guard: Option<OwnedMutexGuard<()>>,
}

impl LockTable {
    async fn lock(&self, name: String) -> Claim {
        let queue = {
            let mut locks = self.0.lock();
            let lock = locks.entry(name.clone()).or_default();
            lock.claims += 1;
            lock.queue.clone()
        };
        let mut claim = Claim {
            table: self.clone(),
            name,
            guard: None,
        };
        claim.guard = Some(queue.lock_owned().await);
        claim
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut locks = self.table.0.lock();
        if let Some(lock) = locks.get_mut(&self.name) {
            lock.claims -= 1;
            if lock.claims == 0 {
                locks.remove(&self.name);
            }
        }
        if locks.is_empty() {
            locks.shrink_to(16);
        }
    }
}

/// The name locks that a run holds, until this drops.
#[derive(Default)]
pub(crate) struct NameLocks(BTreeMap<String, Claim>);

impl NameLocks {
    /// Every run locks its names in byte order, which rules out deadlock.
    pub(super) async fn acquire(names: BTreeMap<String, &LockTable>) -> Self {
        let mut claims = BTreeMap::new();
        for (name, table) in names {
            claims.insert(name.clone(), table.lock(name).await);
        }
        Self(claims)
    }

    pub(crate) fn cover<'a>(&self, mut names: impl Iterator<Item = &'a String>) -> bool {
        names.all(|name| self.0.contains_key(name))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn acquire<'a>(
        table: &'a LockTable,
        names: &[&str],
    ) -> impl Future<Output = NameLocks> + use<'a> {
        NameLocks::acquire(names.iter().map(|&name| (name.into(), table)).collect())
    }

    #[test]
    fn only_a_common_name_makes_a_run_wait() {
        let table = LockTable::default();
        let first = acquire(&table, &["a", "b"]).now_or_never().unwrap();
        assert!(acquire(&table, &["c"]).now_or_never().is_some());
        let mut second = Box::pin(acquire(&table, &["c", "b"]));
        assert!((&mut second).now_or_never().is_none());
        drop(first);
        assert!(second.now_or_never().is_some());
    }

    #[test]
    fn a_run_that_gives_up_leaves_nothing_behind() {
        let table = LockTable::default();
        let holder = acquire(&table, &["b"]).now_or_never().unwrap();
        assert!(acquire(&table, &["a", "b"]).now_or_never().is_none());
        assert!(acquire(&table, &["a"]).now_or_never().is_some());
        drop(holder);
        assert!(table.0.lock().is_empty());
    }
}
