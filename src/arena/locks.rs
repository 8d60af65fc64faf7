//! Locks that make runs which read and then update the same name go one at a time, in arrival
//! order. Plain reads and writes do not take them, but runs that only write to a table share its lock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LockMode {
    Shared,
    Exclusive,
}

/// A shared hold takes one of a lock's permits, and an exclusive hold all of them.
const PERMITS: u32 = 1 << 28;

/// The locks of one namespace. A name has one only while some run holds it or waits for it.
#[derive(Clone, Default)]
pub(super) struct LockTable(Arc<Mutex<HashMap<String, Lock>>>);

struct Lock {
    queue: Arc<Semaphore>,
    claims: usize,
}

impl Default for Lock {
    fn default() -> Self {
        Self {
            queue: Arc::new(Semaphore::new(PERMITS as usize)),
            claims: 0,
        }
    }
}

/// One run's claim on a name's lock. `guard` is set once the run holds the lock.
struct Claim {
    table: LockTable,
    name: String,
    mode: LockMode,
    guard: Option<OwnedSemaphorePermit>,
}

impl LockTable {
    async fn lock(&self, name: String, mode: LockMode) -> Claim {
        let queue = {
            let mut locks = self.0.lock();
            let lock = locks.entry(name.clone()).or_default();
            lock.claims += 1;
            lock.queue.clone()
        };
        let mut claim = Claim {
            table: self.clone(),
            name,
            mode,
            guard: None,
        };
        let permits = match mode {
            LockMode::Shared => 1,
            LockMode::Exclusive => PERMITS,
        };
        claim.guard = queue.acquire_many_owned(permits).await.ok();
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

/// The name locks that a run holds, in the order of their names, until this drops.
#[derive(Default)]
pub(crate) struct NameLocks(Vec<Claim>);

impl NameLocks {
    /// Every run locks its names in byte order, which rules out deadlock.
    pub(super) async fn acquire<'t>(
        names: BTreeMap<String, LockMode>,
        table_of: impl Fn(&str) -> &'t LockTable,
    ) -> Self {
        let mut claims = Vec::with_capacity(names.len());
        for (name, mode) in names {
            let table = table_of(&name);
            claims.push(table.lock(name, mode).await);
        }
        Self(claims)
    }

    pub(crate) fn cover(&self, wanted: &BTreeMap<String, LockMode>) -> bool {
        wanted.iter().all(|(name, &mode)| {
            let found = self.0.binary_search_by(|claim| claim.name.cmp(name));
            found.is_ok_and(|nth| self.0[nth].mode >= mode)
        })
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
        let exclusive = |&name: &&str| (name.into(), LockMode::Exclusive);
        NameLocks::acquire(names.iter().map(exclusive).collect(), move |_| table)
    }

    #[test]
    fn shared_holders_wait_only_for_an_exclusive_one_that_came_first() {
        let table = LockTable::default();
        let share = || NameLocks::acquire([("a".into(), LockMode::Shared)].into(), |_| &table);
        let holders = [(); 2].map(|()| share().now_or_never().unwrap());
        let mut exclusive = Box::pin(acquire(&table, &["a"]));
        assert!((&mut exclusive).now_or_never().is_none());
        assert!(share().now_or_never().is_none());
        drop(holders);
        assert!(exclusive.now_or_never().is_some());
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
