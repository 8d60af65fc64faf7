//! The names that one call can see, read in one snapshot and changed all at once.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::MutexGuard;
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::Budget;

use super::names::{Entry, Names, remove_under, under};
use super::{Arena, Binding, Caller, NameLocks, Role, Session, Value, is_shared};

/// The first character of each name that the server generates.
const GENERATED_PREFIX: char = '%';
/// A generated name is that character and a version in hex.
pub(crate) const MAX_GENERATED_NAME_BYTES: usize = 17;

/// The version that each of some names must have; 0 for unbound.
pub(crate) type Conditions = BTreeMap<String, u64>;

#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) arena: Arc<Arena>,
    pub(crate) caller: Caller,
    pub(crate) session: Option<Arc<Session>>,
}

/// The changes of one commit. Names are released first, and then bound.
#[derive(Default)]
pub(crate) struct Changes<'a> {
    pub(crate) conditions: Option<&'a Conditions>,
    pub(crate) release: &'a [String],
    pub(crate) release_prefix: Option<&'a str>,
    /// Names that have passed [`Scope::check_bindable`].
    pub(crate) bind: Vec<(String, Value)>,
}

pub(crate) struct Committed {
    pub(crate) released: usize,
    /// In the order of [`Changes::bind`].
    pub(crate) bound: Vec<(String, Binding)>,
}

/// A consistent view of the session's names and the shared ones.
pub(crate) struct Snapshot<'a> {
    private: Option<&'a Names>,
    shared: &'a Names,
}

impl<'a> Snapshot<'a> {
    fn space(&self, name: &str) -> Option<&'a Names> {
        if is_shared(name) {
            Some(self.shared)
        } else {
            self.private
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&'a Binding> {
        Some(&self.space(name)?.get(name)?.binding)
    }

    pub(crate) fn find(&self, name: &str) -> Result<&'a Binding> {
        ensure!(!name.is_empty(), InvalidName, "a name is needed");
        self.get(name).ok_or_else(|| match self.space(name) {
            Some(_) => error!(NameNotFound, "{name:?} is not bound"),
            None => error!(NameNotFound, "{name:?} is not bound; without a tenside-session header only names under shared/ are visible"),
        })
    }

    /// In order, the names that start with `prefix` and come after `after`.
    pub(crate) fn list(
        &self,
        prefix: &'a str,
        after: &str,
    ) -> impl Iterator<Item = (&'a String, &'a Binding)> + use<'a> {
        // Every private name sorts before or after all of the shared ones.
        let mut private = self
            .private
            .map(|names| under(names, prefix, after))
            .into_iter()
            .flatten()
            .peekable();
        let mut shared = under(self.shared, prefix, after);
        std::iter::from_fn(move || {
            let earlier = private.next_if(|(name, _)| name.as_str() < "shared/");
            earlier.or_else(|| shared.next()).or_else(|| private.next())
        })
    }

    /// The names that start with `prefix`. Shared names are included only if the prefix starts with
    /// `shared/`.
    pub(crate) fn under(
        &self,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a String, &'a Binding)> + use<'a> {
        self.space(prefix)
            .into_iter()
            .flat_map(move |names| under(names, prefix, ""))
    }

    fn check(&self, conditions: &Conditions) -> Result<()> {
        for (name, &wanted) in conditions {
            let version = self.get(name).map_or(0, |binding| binding.version);
            if version != wanted {
                let error = error!(
                    VersionMismatch,
                    "{name:?} has version {version}, not {wanted}"
                );
                return Err(error.with_figure("version", version));
            }
        }
        Ok(())
    }

    /// Checks a commit's conditions, and the limit on names.
    fn admit(&self, changes: &Changes<'a>, max_names: usize) -> Result<()> {
        changes
            .conditions
            .map_or(Ok(()), |conditions| self.check(conditions))?;
        let bound = changes.bind.iter().map(|(name, _)| name);
        self.check_room(bound, changes.release, changes.release_prefix, max_names)
    }

    /// Checks that the limit on names would still hold after these releases and bindings.
    fn check_room<'n>(
        &self,
        bound: impl ExactSizeIterator<Item = &'n String> + Clone,
        release: &[String],
        release_prefix: Option<&'a str>,
        max_names: usize,
    ) -> Result<()> {
        if bound.len() == 0 {
            return Ok(());
        }
        let named = release.iter().filter(|name| self.get(name).is_some());
        let prefixed = release_prefix
            .into_iter()
            .flat_map(|prefix| self.under(prefix));
        let released: HashSet<&String> = named.chain(prefixed.map(|(name, _)| name)).collect();
        let is_new = |name: &&String| self.get(name).is_none() || released.contains(*name);
        for (shared, names, owner) in [
            (false, self.private, "the session"),
            (true, Some(self.shared), "shared/"),
        ] {
            let is_here = |name: &&String| is_shared(name) == shared;
            let added = bound.clone().filter(is_here).filter(is_new).count();
            let removed = released.iter().copied().filter(is_here).count();
            ensure!(
                names.map_or(0, Names::len) + added - removed <= max_names,
                TooManyNames,
                "{owner} would pass its limit of {max_names} names"
            );
        }
        Ok(())
    }
}

impl Scope {
    pub(crate) fn new(arena: Arc<Arena>, caller: Caller, session_id: Option<&str>) -> Result<Self> {
        let session = session_id
            .map(|id| arena.sessions.find(id, &caller.identity))
            .transpose()?;
        Ok(Self {
            arena,
            caller,
            session,
        })
    }

    fn check_may_change_shared(&self) -> Result<()> {
        self.caller
            .check_may_write("changing a name under shared/")?;
        ensure!(
            !self.arena.is_in_pool || self.session.is_some() || self.caller.role == Role::Server,
            SessionRequired,
            "in a pool, a change to shared/ would reach one replica by chance; use --preload for all of them, or a session for one"
        );
        Ok(())
    }

    pub(crate) fn need_session(&self) -> Result<&Arc<Session>> {
        self.session.as_ref().ok_or_else(|| {
            error!(SessionRequired, "this needs a session: call CreateSession, and send its id in the tenside-session header")
        })
    }

    /// The session's budget. A call without a session gets a new budget with a session's limit.
    pub(crate) fn budget(&self) -> Arc<Budget> {
        match &self.session {
            Some(session) => session.budget.clone(),
            None => {
                let limits = &self.arena.limits;
                let max_bytes = [limits.session_memory_bytes, limits.session_gpu_memory_bytes];
                self.arena.budget.child("call", max_bytes)
            }
        }
    }

    /// The budget that is charged for the value of `name`.
    pub(crate) fn budget_for(&self, name: &str) -> Arc<Budget> {
        if is_shared(name) {
            self.arena.budget.clone()
        } else {
            self.budget()
        }
    }

    /// Checks that this call may bind all of `names` together. An empty name asks for a generated
    /// one.
    pub(crate) fn check_bindable<'n>(
        &self,
        names: impl IntoIterator<Item = &'n String>,
    ) -> Result<()> {
        let mut seen = HashSet::new();
        for name in names {
            self.arena.limits.check_name(name)?;
            ensure!(
                !name.starts_with(GENERATED_PREFIX),
                InvalidName,
                "{name:?} starts with {GENERATED_PREFIX}, as only generated names may"
            );
            ensure!(
                name.is_empty() || seen.insert(name),
                InvalidName,
                "{name:?} would be bound twice"
            );
            if is_shared(name) {
                self.check_may_change_shared()?;
            } else {
                let binding =
                    |error: Error| error.context(format!("{name:?} is not under shared/"));
                self.need_session().map_err(binding)?;
            }
        }
        Ok(())
    }

    /// Checks that this call may release all of `names`.
    pub(crate) fn check_releasable(&self, names: &[String]) -> Result<()> {
        match names.iter().any(|name| is_shared(name)) {
            true => self.check_may_change_shared(),
            false => Ok(()),
        }
    }

    /// Checks the limit on names before any work is done. The commit checks it again.
    pub(crate) fn check_room<'n>(
        &self,
        bound: impl ExactSizeIterator<Item = &'n String> + Clone,
        release: &[String],
    ) -> Result<()> {
        if bound.len() == 0 {
            return Ok(());
        }
        self.read(&Conditions::new(), |names| {
            names.check_room(bound, release, None, self.arena.limits.max_names)
        })
    }

    /// Locks these bound names for an update, waiting for any other run that is updating one.
    pub(crate) async fn lock_names(&self, names: impl Iterator<Item = String>) -> NameLocks {
        let with_table = names.map(|name| match &self.session {
            Some(session) if !is_shared(&name) => (name, &session.locks),
            _ => (name, &self.arena.shared_locks),
        });
        NameLocks::acquire(with_table.collect()).await
    }

    fn lock_private(&self) -> Result<Option<MutexGuard<'_, Names>>> {
        let Some(session) = &self.session else {
            return Ok(None);
        };
        let names = session.names.lock();
        session.check_open()?;
        Ok(Some(names))
    }

    /// Checks `conditions`, and runs `look` on a snapshot. Commits wait for `look`, so it should be
    /// quick.
    pub(crate) fn read<T>(
        &self,
        conditions: &Conditions,
        look: impl FnOnce(&Snapshot<'_>) -> Result<T>,
    ) -> Result<T> {
        let private = self.lock_private()?;
        let shared = self.arena.shared.read();
        let snapshot = Snapshot {
            private: private.as_deref(),
            shared: &shared,
        };
        snapshot.check(conditions)?;
        look(&snapshot)
    }

    /// Makes every change or none.
    pub(crate) fn commit(&self, changes: Changes<'_>) -> Result<Committed> {
        let reserve = |(name, value): &(String, Value)| {
            self.budget_for(name)
                .reserve(Entry::size_bytes(name, value))
        };
        let reservations: Vec<_> = changes.bind.iter().map(reserve).collect::<Result<_>>()?;
        let named = changes
            .bind
            .iter()
            .map(|(name, _)| name)
            .chain(changes.release);
        let writes_shared = named
            .map(String::as_str)
            .chain(changes.release_prefix)
            .any(is_shared);
        if writes_shared {
            self.check_may_change_shared()?;
        }
        let max_names = self.arena.limits.max_names;

        // Declared before the lock guards, so that large storage is freed after they are released.
        let mut dropped = Vec::new();
        let mut discard = |entry: Entry| {
            if entry.is_slow_to_free() {
                dropped.push(entry);
            }
        };
        let mut private = self.lock_private()?;
        let mut shared = writes_shared.then(|| self.arena.shared.write());
        let admit = |shared: &Names| {
            Snapshot {
                private: private.as_deref(),
                shared,
            }
            .admit(&changes, max_names)
        };
        match &shared {
            Some(shared) => admit(shared)?,
            None => admit(&self.arena.shared.read())?,
        }

        let mut spaces = [private.as_deref_mut(), shared.as_deref_mut()];
        let mut released = 0;
        for name in changes.release {
            let names = spaces[usize::from(is_shared(name))].as_mut();
            if let Some(entry) = names.and_then(|names| names.remove(name)) {
                released += 1;
                discard(entry);
            }
        }
        if let Some(prefix) = changes.release_prefix
            && let Some(names) = &mut spaces[usize::from(is_shared(prefix))]
        {
            for entry in remove_under(names, prefix) {
                released += 1;
                discard(entry);
            }
        }
        let mut bound = Vec::with_capacity(changes.bind.len());
        for ((name, value), reservation) in changes.bind.into_iter().zip(reservations) {
            let version = self.arena.next_version();
            let name = if name.is_empty() {
                format!("{GENERATED_PREFIX}{version:x}")
            } else {
                name
            };
            if is_shared(&name)
                && let Value::Tensor(tensor) = &value
            {
                tensor.storage.hand_to_server();
            }
            let binding = Binding { version, value };
            bound.push((name.clone(), binding.clone()));
            let names = spaces[usize::from(is_shared(&name))].as_mut();
            let entry = Entry::new(binding, reservation);
            if let Some(replaced) = names.and_then(|names| names.insert(name, entry)) {
                discard(replaced);
            }
        }
        Ok(Committed { released, bound })
    }

    /// Commits one binding.
    pub(crate) fn bind(
        &self,
        name: String,
        value: Value,
        conditions: &Conditions,
    ) -> Result<(String, Binding)> {
        let changes = Changes {
            conditions: Some(conditions),
            bind: vec![(name, value)],
            ..Changes::default()
        };
        Ok(self.commit(changes)?.bound.swap_remove(0))
    }
}
