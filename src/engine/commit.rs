//! Commits a call's changes. Those under `shared/` go through one thread, which makes them durable before
//! any reader sees them. The commits that gather while it waits for the disk share its next sync.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result, error};
use tenside_core::tensor::Storage;
use tokio::sync::{OwnedMutexGuard, oneshot};

use super::stop::StopOnDrop;
use super::{Call, Engine};
use crate::arena::{Binding, Changes, Committed, Conditions, Draft, Group, Role, Value};
use crate::store::{NameChange, Store};

const MAX_GROUP_LEN: usize = 1024;

/// The thread ends when this drops.
pub(super) struct Committer(mpsc::Sender<Queued>);

struct Queued {
    changes: Changes,
    /// Stops a large write while it is being applied, since all other commits wait for that.
    cancel: Arc<Cancel>,
    waiter: Waiter,
}

struct Waiter {
    call: Call,
    turn: Option<OwnedMutexGuard<()>>,
    reply: oneshot::Sender<Result<Committed>>,
}

impl Committer {
    pub(super) fn start() -> Result<Self> {
        let (sender, queue) = mpsc::channel::<Queued>();
        let serve = move || {
            let mut held_over = None;
            while let Some(first) = held_over.take().or_else(|| queue.recv().ok()) {
                let group = match first.waiter.call.engine.store.get() {
                    Some(_) => Group::for_store(),
                    None => Group::default(),
                };
                let queued = [first].into_iter().chain(queue.try_iter());
                let commit = || commit_group(group, queued.take(MAX_GROUP_LEN));
                held_over = catch_unwind(AssertUnwindSafe(commit)).unwrap_or_default();
            }
        };
        let builder = std::thread::Builder::new().name("tenside-commit".into());
        let started = builder.spawn(serve);
        started.map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))?;
        Ok(Self(sender))
    }
}

/// Commits as many as can go together. Gives the first that cannot.
fn commit_group(mut group: Group, queue: impl Iterator<Item = Queued>) -> Option<Queued> {
    let mut drafts = Vec::new();
    let mut held_over = None;
    for queued in queue.filter(|queued| !queued.waiter.reply.is_closed()) {
        let call = &queued.waiter.call;
        if !group.admits(&queued.changes) || group.may_fill(&call.scope, &queued.changes) {
            held_over = Some(queued);
            break;
        }
        match call.draft(queued.changes, &group, &queued.cancel) {
            Ok(draft) => {
                group.add(&draft);
                drafts.push((draft, queued.waiter));
            }
            Err(error) => queued.waiter.answer(Err(error)),
        }
    }
    let saved = match drafts.first() {
        Some((_, waiter)) => waiter.call.engine.save(group),
        None => Ok(()),
    };
    for (draft, waiter) in drafts {
        let outcome = (saved.clone()).and_then(|()| waiter.call.scope.publish(draft));
        waiter.answer(outcome);
    }
    held_over
}

impl Waiter {
    fn answer(self, outcome: Result<Committed>) {
        drop((self.call, self.turn));
        drop(self.reply.send(outcome));
    }
}

impl Engine {
    fn save(&self, group: Group) -> Result<()> {
        let Some(store) = self.store.get() else {
            return Ok(());
        };
        let is_stored = |binding: &&Binding| binding.is_stored;
        let published = self
            .arena
            .shared_bindings(group.bindings.keys().map(String::as_str));
        let changes = (group.bindings.iter().zip(&published))
            .map(|((name, new), old)| NameChange {
                name,
                old: old.as_ref().filter(is_stored),
                new: new.as_ref().filter(is_stored),
            })
            .filter(|change| change.old.is_some() || change.new.is_some());
        let changes: Vec<_> = changes.collect();
        if changes.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let saved = store.save(&changes, &self.devices);
        let outcome = if saved.is_ok() { "ok" } else { "failed" };
        let times = self.metrics.store_seconds.with_label_values(&[outcome]);
        times.observe(started.elapsed().as_secs_f64());
        saved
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
        let call = self.clone();
        let draft = move |cancel: &Cancel| call.draft(changes, &Group::default(), cancel);
        let draft = Box::pin(self.compute(cost, draft)).await?;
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
        // The server's own commits are a preload's, which are not stored, and compaction's.
        if self.scope.caller.role != Role::Server {
            let written = changes.writes.iter().map(|(name, _)| &**name);
            let tables = self.engine.arena.shared_bindings(written);
            let preloaded = tables.iter().flatten().filter(|table| !table.is_stored);
            let mut storage = changes.shared_storage();
            storage.extend(preloaded.flat_map(|table| table.value.data()));
            self.write_files(storage).await?;
        }
        let turn = self.scope.take_turn(&changes).await;
        let (reply, outcome) = oneshot::channel();
        let call = self.clone();
        let waiter = Waiter { call, turn, reply };
        let started = self.run_started.unwrap_or_else(Instant::now);
        let cancel = Arc::new(Cancel::at(started.checked_add(self.limits().max_run_time)));
        let _stop = StopOnDrop(cancel.clone());
        let queued = Queued {
            changes,
            cancel,
            waiter,
        };
        drop(self.engine.committer.0.send(queued));
        // From here on the commit may happen, so not even the end of the session fails the call.
        let _busy = self.scope.session.as_ref().map(|session| session.busy());
        outcome.await.unwrap_or_else(|_| Err(Error::panicked()))
    }

    /// Writes large storage to the store ahead of its commit, so that other commits do not wait for it.
    pub(super) async fn write_files(&self, storage: Vec<&Arc<Storage>>) -> Result<()> {
        let large = storage.into_iter().filter(|each| Store::needs_file(each));
        let large: Vec<_> = large.cloned().collect();
        let Some(store) = self.engine.store.get().filter(|_| !large.is_empty()) else {
            return Ok(());
        };
        let store = store.clone();
        let engine = self.engine.clone();
        let write = move |cancel: &Cancel| {
            (large.iter()).try_for_each(|each| store.write_file(each, &engine.devices, cancel))
        };
        self.blocking(write).await
    }
}
