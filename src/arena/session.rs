//! A namespace with a lease, a memory limit and a default device.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tenside_core::error::{Error, Result};
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;
use tokio_util::sync::CancellationToken;

use super::locks::LockTable;
use super::names::Names;
use super::{Counted, Identity};

pub(crate) struct Session {
    pub(crate) id: String,
    pub(super) owner: Identity,
    pub(crate) ttl: Duration,
    pub(crate) device: Device,
    pub(crate) budget: Arc<Budget>,
    pub(super) names: Mutex<Names>,
    pub(super) locks: LockTable,
    /// Is held from the draft of a commit that involves its names until that is published.
    pub(super) commit_turn: Arc<tokio::sync::Mutex<()>>,
    lease: Mutex<Lease>,
    /// Counts it against its owner's share until it ends.
    counted: Mutex<Option<Counted>>,
    /// Why the session ended. It is set while the names are locked, so that nothing is bound
    /// afterwards.
    end_reason: OnceLock<Error>,
    ended: CancellationToken,
}

struct Lease {
    renewed: Instant,
    running_calls: usize,
}

/// Keeps a session's lease from running out.
pub(crate) struct Busy<'a>(&'a Session);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut lease = self.0.lease.lock();
        lease.running_calls -= 1;
        lease.renewed = Instant::now();
    }
}

impl Session {
    pub(super) fn new(
        id: String,
        owner: Identity,
        ttl: Duration,
        device: Device,
        budget: Arc<Budget>,
    ) -> Self {
        Self {
            id,
            owner,
            ttl,
            device,
            budget,
            names: Mutex::default(),
            locks: LockTable::default(),
            commit_turn: Arc::default(),
            lease: Mutex::new(Lease {
                renewed: Instant::now(),
                running_calls: 0,
            }),
            counted: Mutex::default(),
            end_reason: OnceLock::new(),
            ended: CancellationToken::new(),
        }
    }

    pub(crate) fn hold_until_end(&self, counted: Counted) {
        let mut held = self.counted.lock();
        *held = self.check_open().ok().map(|()| counted);
    }

    pub(crate) fn name_count(&self) -> usize {
        self.names.lock().len()
    }

    pub(crate) fn renew(&self) {
        self.lease.lock().renewed = Instant::now();
    }

    pub(crate) fn busy(&self) -> Busy<'_> {
        self.lease.lock().running_calls += 1;
        Busy(self)
    }

    /// The shortest time in which the lease could run out.
    pub(super) fn time_left(&self) -> Duration {
        let lease = self.lease.lock();
        match lease.running_calls {
            0 => self.ttl.saturating_sub(lease.renewed.elapsed()),
            _ => self.ttl,
        }
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.end_reason.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until the session ends, and returns the error that its calls get.
    pub(crate) async fn ended(&self) -> Error {
        self.ended.cancelled().await;
        self.end_reason.wait().clone()
    }

    pub(super) fn end(&self, why: Error) {
        let names = {
            let mut names = self.names.lock();
            self.end_reason.get_or_init(|| why);
            std::mem::take(&mut *names)
        };
        self.counted.lock().take();
        self.ended.cancel();
        drop(names);
    }
}
