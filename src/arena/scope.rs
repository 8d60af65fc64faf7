//! The names that one call can see, read in one snapshot, and which of them it may change.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::MutexGuard;
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::Budget;

use super::names::{Names, under};
use super::{
    Arena, Binding, Caller, LockMode, NameLocks, Role, Session, Sharing, Tenant, is_shared,
};

/// The first character of each name that the server generates.
pub(super) const GENERATED_PREFIX: char = '%';
/// A generated name is that character and a version in hex.
pub(crate) const MAX_GENERATED_NAME_BYTES: usize = 17;

/// The version that each of some names must have; 0 for unbound.
pub(crate) type Conditions = BTreeMap<String, u64>;

#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) arena: Arc<Arena>,
    pub(crate) caller: Caller,
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) session: Option<Arc<Session>>,
}

/// A consistent view of the session's names and the shared ones.
pub(crate) struct Snapshot<'a> {
    private: Option<&'a Names>,
    shared: &'a Names,
    arena: &'a Arena,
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
        if let Some(binding) = self.get(name) {
            return Ok(binding);
        }
        self.arena.check_attached(self.arena.shard_of(name))?;
        Err(match self.space(name) {
            Some(_) => error!(NameNotFound, "{name:?} is not bound"),
            None => error!(
                NameNotFound,
                "{name:?} is not bound; without a tenside-session header only names under shared/ are visible"
            ),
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

    /// Those of these names that are bound.
    pub(super) fn bound_among<'n>(&self, names: &'n [String]) -> HashSet<&'n String> {
        names
            .iter()
            .filter(|name| self.get(name).is_some())
            .collect()
    }

    /// Checks that the limit on names would still hold after these releases and bindings.
    pub(super) fn check_room<'n>(
        &self,
        bound: impl ExactSizeIterator<Item = &'n String> + Clone,
        released: &HashSet<&String>,
        max_names: usize,
    ) -> Result<()> {
        let most_names = self.private.map_or(0, Names::len).max(self.shared.len());
        if bound.len() == 0 || most_names + bound.len() <= max_names {
            return Ok(());
        }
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
            tenant: arena.tenants.of(&caller),
            arena,
            caller,
            session,
        })
    }

    pub(crate) fn check_may_change_shared(&self) -> Result<()> {
        self.caller
            .check_may_write("changing a name under shared/")?;
        ensure!(
            self.arena.sharing != Sharing::PoolWithoutStore || self.caller.role == Role::Server,
            NoStore,
            "the replicas of a pool share no store, so a change to shared/ would reach only one; give them all one --store on S3, or use --preload or --model, or a name in a session"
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
                self.tenant.budget.child("call", max_bytes)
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
        let names = names.into_iter();
        let mut seen = HashSet::with_capacity(names.size_hint().0);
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
                self.arena.check_attached(self.arena.shard_of(name))?;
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
            let released = names.bound_among(release);
            names.check_room(bound, &released, self.arena.limits.max_names)
        })
    }

    /// Locks these bound names for an update, waiting for any other run that is updating one.
    pub(crate) async fn lock_names(&self, names: BTreeMap<String, LockMode>) -> NameLocks {
        let table_of = |name: &str| match &self.session {
            Some(session) if !is_shared(name) => &session.locks,
            _ => &self.arena.shared_locks,
        };
        NameLocks::acquire(names, table_of).await
    }

    pub(super) fn lock_private(&self) -> Result<Option<MutexGuard<'_, Names>>> {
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
            arena: &self.arena,
        };
        snapshot.check(conditions)?;
        look(&snapshot)
    }

    /// For whoever has locked the session's names.
    pub(super) fn check_conditions(
        &self,
        private: Option<&Names>,
        conditions: &Conditions,
    ) -> Result<()> {
        let shared = &self.arena.shared.read();
        let arena = &self.arena;
        Snapshot {
            private,
            shared,
            arena,
        }
        .check(conditions)
    }
}
