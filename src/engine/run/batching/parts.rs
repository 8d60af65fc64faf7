//! Counts each member's part of a batch's working memory against that member's own limits.

use std::sync::Arc;

use parking_lot::Mutex;
use tenside_core::error::Result;
use tenside_core::memory::{Budget, Reservation};

use super::member::Member;

/// The server pays for the whole batch, and a part counts against it again. So only members with a lower
/// limit than the server's have one.
pub(super) struct Parts {
    /// A member's id, its budget, and its fraction of the batch.
    payers: Vec<(u64, Arc<Budget>, f64)>,
    refused: Mutex<Vec<u64>>,
}

impl Parts {
    pub(super) fn of(members: &[(u64, Member)]) -> Arc<Self> {
        let load: f64 = members.iter().map(|(_, member)| member.load).sum();
        let payer = |(id, member): &(u64, Member)| {
            let scope = &member.call.scope;
            let backend = member.call.backend(member.invocation.device).ok()?;
            let own = scope.budget().on_device(backend.budget());
            let is_limited =
                scope.caller.share.memory < 1.0 || own.limit() < backend.budget().limit();
            is_limited.then(|| (*id, own, member.load / load))
        };
        Arc::new(Self {
            payers: members.iter().filter_map(payer).collect(),
            refused: Mutex::default(),
        })
    }

    /// Reserves the parts of a stage that takes `bytes`, and notes each member that cannot pay.
    pub(super) fn reserve(&self, bytes: u64) -> Result<Vec<Reservation>> {
        let reserve = |(id, budget, fraction): &(u64, Arc<Budget>, f64)| {
            let part = budget.reserve_pooled((bytes as f64 * fraction) as u64);
            if part.is_err() {
                self.refused.lock().push(*id);
            }
            part
        };
        let all: Vec<_> = self.payers.iter().map(reserve).collect();
        all.into_iter().collect()
    }

    /// The ids of the members that could not pay.
    pub(super) fn refused(&self) -> Vec<u64> {
        self.refused.lock().clone()
    }
}
