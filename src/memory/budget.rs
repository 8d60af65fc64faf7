//! Limits on memory, and the reservations held against them.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::error::{Result, error};

/// A limit in bytes. What a child reserves also counts against its parent.
#[derive(Debug)]
pub(crate) struct Budget {
    owner: &'static str,
    /// For errors, as in " on cuda:0"; empty for the host.
    place: String,
    limit: u64,
    used: AtomicU64,
    parent: Option<Arc<Budget>>,
    /// The same owner's limit on each GPU, and its budgets on those that it has used.
    gpu_limit: u64,
    on_gpus: Mutex<Vec<Arc<Budget>>>,
}

impl Budget {
    pub(crate) fn server(limit: u64) -> Arc<Self> {
        Self::new("server", String::new(), [limit, 0], None)
    }

    /// For all that the server holds on one GPU.
    pub(crate) fn device(name: impl Display, limit: u64) -> Arc<Self> {
        Self::new("server", format!(" on {name}"), [limit, 0], None)
    }

    /// `owner` is what errors call it. The limits are for the host, and for each GPU.
    pub(crate) fn child(self: &Arc<Self>, owner: &'static str, limits: [u64; 2]) -> Arc<Self> {
        Self::new(owner, self.place.clone(), limits, Some(self.clone()))
    }

    fn new(
        owner: &'static str,
        place: String,
        [limit, gpu_limit]: [u64; 2],
        parent: Option<Arc<Self>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            owner,
            place,
            limit,
            used: AtomicU64::new(0),
            parent,
            gpu_limit,
            on_gpus: Mutex::default(),
        })
    }

    /// The same owner's budget on the device for which `whole` is the server's.
    pub(crate) fn on(self: &Arc<Self>, whole: &Arc<Self>) -> Arc<Self> {
        let is_there = |budget: &Arc<Self>| {
            budget
                .parent
                .as_ref()
                .is_some_and(|parent| Arc::ptr_eq(parent, whole))
        };
        if self.parent.is_none() {
            return whole.clone();
        } else if is_there(self) {
            return self.clone();
        }
        let mut known = self.on_gpus.lock();
        known
            .iter()
            .find(|budget| is_there(budget))
            .cloned()
            .unwrap_or_else(|| {
                let budget = whole.child(self.owner, [self.gpu_limit.min(whole.limit), 0]);
                known.push(budget.clone());
                budget
            })
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    pub(crate) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub(crate) fn reserve(self: &Arc<Self>, bytes: u64) -> Result<Reservation> {
        self.take(bytes)?;
        Ok(Reservation {
            budget: self.clone(),
            bytes,
        })
    }

    /// For bytes that are held already, whatever the limit. There is no parent.
    pub(super) fn charge(self: &Arc<Self>, bytes: u64) -> Reservation {
        self.used.fetch_add(bytes, Relaxed);
        Reservation {
            budget: self.clone(),
            bytes,
        }
    }

    fn take(&self, bytes: u64) -> Result<()> {
        let within = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
        if let Err(used) = self.used.fetch_update(Relaxed, Relaxed, within) {
            let Self {
                owner,
                place,
                limit,
                ..
            } = self;
            return Err(error!(
                MemoryLimit,
                "{bytes} bytes wanted{place}, but the {owner} uses {used} of the {limit} allowed"
            )
            .with_figure("wanted_bytes", bytes)
            .with_figure("used_bytes", used)
            .with_figure("allowed_bytes", *limit));
        }
        match &self.parent {
            Some(parent) => parent.take(bytes).inspect_err(|_| {
                self.used.fetch_sub(bytes, Relaxed);
            }),
            None => Ok(()),
        }
    }

    fn give_back(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
        if let Some(parent) = &self.parent {
            parent.give_back(bytes);
        }
    }
}

/// Bytes that count against a budget until this drops.
#[derive(Debug)]
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Reservation {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Moves some of the bytes into a reservation of their own.
    pub(crate) fn split_off(&mut self, bytes: u64) -> Self {
        debug_assert!(bytes <= self.bytes, "more was used than was reserved");
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self {
            budget: self.budget.clone(),
            bytes,
        }
    }

    /// From now on the bytes count against the server alone.
    pub(crate) fn hand_to_server(&mut self) {
        while let Some(parent) = self.budget.parent.clone() {
            self.budget.used.fetch_sub(self.bytes, Relaxed);
            self.budget = parent;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.give_back(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_by_the_server_leaves_the_session_as_it_was() {
        let server = Budget::server(100);
        let session = server.child("session", [100; 2]);
        let _other = server.reserve(60).unwrap();
        let refusal = session.reserve(50).unwrap_err();
        assert_eq!(refusal.figures["used_bytes"], 60);
        assert_eq!((session.used(), server.used()), (0, 60));
    }

    #[test]
    fn bytes_handed_to_the_server_leave_the_session() {
        let server = Budget::server(100);
        let session = server.child("session", [50; 2]);
        let mut whole = session.reserve(40).unwrap();
        let mut part = whole.split_off(30);
        part.hand_to_server();
        assert_eq!((session.used(), server.used()), (10, 40));
        drop((whole, part));
        assert_eq!((session.used(), server.used()), (0, 0));
    }
}
