//! Commits a call's changes. Those under `shared/` go through one thread, which makes them durable before
//! any reader sees them. The commits that gather while it waits for the disk share its next sync.

mod group;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result, error};
use tenside_core::tensor::Storage;
use tokio::sync::oneshot;

pub(super) use self::group::{Queued, commit_group};
use super::stop::StopOnDrop;
use super::{Call, Engine};
use crate::arena::{Binding, Changes, Committed, Conditions, Draft, Group, Role, Value};
use crate::store::Store;

/// The thread for a store that is not replicated. It ends when this drops.
pub(super) struct Committer(mpsc::Sender<Queued>);

impl Committer {
    pub(super) fn start() -> Result<Self> {
        let (sender, inbox) = mpsc::channel::<Queued>();
        let serve = move || {
            let mut queue = VecDeque::new();
            while let Some(first) = queue.pop_front().or_else(|| inbox.recv().ok()) {
                let store = first.call.engine.folder_store.get().cloned();
                queue.push_front(first);
                queue.extend(inbox.try_iter());
                let commit = || commit_group(&mut queue, store, || ());
                drop(catch_unwind(AssertUnwindSafe(commit)));
            }
        };
        let builder = std::thread::Builder::new().name("tenside-commit".into());
        let started = builder.spawn(serve);
        started.map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))?;
        Ok(Self(sender))
    }
}

impl Engine {
    /// The store for the names of a shard, or for the others under `shared/`. `None` for `--store memory`.
    pub(super) fn store_of(&self, shard: Option<&str>) -> Result<Option<Arc<Store>>> {
        let Some(replication) = self.replication.get() else {
            return Ok(self.folder_store.get().cloned());
        };
        self.arena.check_attached(shard)?;
        Ok(replication.follower(shard)?.store().cloned())
    }
}

impl Call {
    /// Makes every change or none.
    pub(super) async fn commit(&self, changes: Changes) -> Result<Committed> {
        if changes.changes_shared() {
            return Box::pin(self.commit_shared(changes)).await;
        }
        let _turn = self.scope.take_turn(&changes).await;
        if changes.writes.is_empty() {
            return self.scope.commit(changes);
        }
        let cost = changes.writes.iter().map(|(_, write)| write.cost()).sum();
        let draft =
            move |call: &Call, cancel: &Cancel| call.draft(changes, &Group::default(), cancel);
        let draft = Box::pin(self.compute_with_call(cost, draft)).await?;
        self.scope.publish(draft)
    }

    /// Commits one binding.
    pub(super) async fn bind(
        &self,
        name: String,
        value: Value,
        conditions: Conditions,
    ) -> Result<(String, Binding)> {
        let committed = self.commit(Changes::binding(name, value, conditions));
        Ok(committed.await?.bound.swap_remove(0))
    }

    fn draft(&self, changes: Changes, group: &Group, cancel: &Cancel) -> Result<Draft> {
        self.scope.draft(changes, group, |name, table, write| {
            let budget = self.scope.budget_for(name);
            let applied = table.apply(write, self.engine.resources(&budget, cancel));
            applied.map_err(|error| error.context(format!("the table {name:?}")))
        })
    }

    async fn commit_shared(&self, changes: Changes) -> Result<Committed> {
        let arena = &self.engine.arena;
        let shard = match self.engine.replication.get() {
            Some(_) => changes.shard(arena)?.map(String::from),
            None => None,
        };
        let shard = shard.as_deref();
        arena.check_attached(shard)?;
        // The server's own commits are a preload's, which are not stored, and compaction's.
        if self.scope.caller.role != Role::Server {
            let written = changes.writes.iter().map(|(name, _)| &**name);
            let tables = self.engine.arena.shared_bindings(written);
            let preloaded = tables.iter().flatten().filter(|table| !table.is_stored);
            let mut storage = changes.shared_storage();
            storage.extend(preloaded.flat_map(|table| table.value.data()));
            self.write_files(shard, storage).await?;
        }
        let turn = self.scope.take_turn(&changes).await;
        let (reply, outcome) = oneshot::channel();
        let started = self.run_started.unwrap_or_else(Instant::now);
        let cancel = Arc::new(Cancel::at(started.checked_add(self.limits().max_run_time)));
        let _stop = StopOnDrop(cancel.clone());
        let queued = Queued {
            call: self.clone(),
            changes,
            cancel,
            turn,
            reply,
        };
        match self.engine.replication.get() {
            Some(replication) => replication.follower(shard)?.commit(queued),
            None => drop(self.engine.committer.0.send(queued)),
        }
        // From here on the commit may happen, so not even the end of the session fails the call.
        let _busy = self.scope.session.as_ref().map(|session| session.busy());
        let unanswered = |_| arena.check_attached(shard).and(Err(Error::panicked()));
        outcome.await.unwrap_or_else(unanswered)
    }

    /// Writes large storage to the store ahead of its commit, so that other commits do not wait for it.
    pub(super) async fn write_files(
        &self,
        shard: Option<&str>,
        storage: Vec<&Arc<Storage>>,
    ) -> Result<()> {
        let Some(store) = self.engine.store_of(shard)? else {
            return Ok(());
        };
        let large = storage.into_iter().filter(|each| store.needs_file(each));
        let large: Vec<_> = large.cloned().collect();
        let Some(max_len) = large.iter().map(|each| each.buffer().len()).max() else {
            return Ok(());
        };
        let part = (self.engine.arena.budget).reserve(store.upload_bytes(max_len as u64))?;
        let engine = self.engine.clone();
        let write = move |cancel: &Cancel| {
            let _part = part;
            (large.iter()).try_for_each(|each| store.write_file(each, &engine.devices, cancel))
        };
        self.blocking(write).await
    }
}
