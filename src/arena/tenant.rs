//! What each identity holds now, to be set against its share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tenside_core::memory::Budget;

use super::{Caller, Identity, Role};

const MIN_TENANTS_TO_SWEEP: usize = 64;

pub(crate) struct Tenant {
    pub(crate) id: u64,
    /// The parent of its sessions' and calls' budgets.
    pub(crate) budget: Arc<Budget>,
    pub(crate) sessions: Count,
    pub(crate) connections: Count,
    pub(crate) calls: Count,
}

/// How many of something are in use.
#[derive(Default)]
pub(crate) struct Count(Arc<AtomicUsize>);

/// Is counted until it drops.
pub(crate) struct Counted(Arc<AtomicUsize>);

impl Count {
    /// Counts one more, unless that would pass `limit`.
    pub(crate) fn take(&self, limit: usize) -> Option<Counted> {
        let add = |count| (count < limit).then_some(count + 1);
        self.0.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Counted(self.0.clone()))
    }

    fn is_zero(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Tenant {
    fn new(id: u64, budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            id,
            budget,
            sessions: Count::default(),
            connections: Count::default(),
            calls: Count::default(),
        })
    }

    fn is_unused(self: &Arc<Self>) -> bool {
        let counts = [&self.sessions, &self.connections, &self.calls];
        Arc::strong_count(self) == 1
            && Arc::strong_count(&self.budget) == 1
            && counts.into_iter().all(Count::is_zero)
    }
}

pub(crate) struct Tenants {
    /// The server's own work, such as preloading.
    server: Arc<Tenant>,
    /// Every caller of a server that has neither tokens nor client certificates.
    anonymous: Arc<Tenant>,
    named: Mutex<Named>,
}

#[derive(Default)]
struct Named {
    /// Each with the share of memory to which its budget is set.
    tenants: HashMap<Identity, (Arc<Tenant>, f64)>,
    last_id: u64,
    tenants_to_sweep: usize,
}

impl Tenants {
    pub(super) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            server: Tenant::new(u64::MAX, budget.clone()),
            anonymous: Tenant::new(0, budget.clone()),
            named: Mutex::default(),
        }
    }

    /// The caller's tenant, whose memory limit then follows the caller's share.
    pub(crate) fn of(&self, caller: &Caller) -> Arc<Tenant> {
        match (&caller.identity, caller.role) {
            (None, Role::Server) => return self.server.clone(),
            (None, _) => return self.anonymous.clone(),
            (Some(_), _) => {}
        }
        let named = &mut *self.named.lock();
        if named.tenants.len() >= named.tenants_to_sweep {
            named.tenants.retain(|_, (tenant, _)| !tenant.is_unused());
            named.tenants_to_sweep = MIN_TENANTS_TO_SWEEP.max(2 * named.tenants.len());
        }
        let entry = named.tenants.entry(caller.identity.clone());
        let (tenant, memory) = entry.or_insert_with(|| {
            named.last_id += 1;
            let budget = self.server.budget.child("identity", [u64::MAX; 2]);
            (Tenant::new(named.last_id, budget), 1.0)
        });
        if *memory != caller.share.memory {
            *memory = caller.share.memory;
            tenant.budget.set_share(*memory);
        }
        tenant.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_is_remembered_only_while_it_holds_something() {
        let tenants = Tenants::new(&Budget::server(100));
        let of = |name: &str| tenants.of(&Caller::new(Some(name.into()), Role::Read));
        let _session = of("a").sessions.take(1).unwrap();
        let _bytes = of("b").budget.reserve(10).unwrap();
        for number in 0..1000 {
            of(&number.to_string());
        }
        assert!(tenants.named.lock().tenants.len() <= MIN_TENANTS_TO_SWEEP);
        assert!(of("a").sessions.take(1).is_none());
        assert_eq!(of("b").budget.used(), 10);
    }
}
