//! Whose work it is: an identity, one of its connections, and a session that is used there.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::arena::{Caller, Tenant};

pub(in crate::engine) type Path = [u64; Flow::DEPTH];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) struct Flow {
    /// Numbers for the identity, the connection and the session, in that order.
    pub(in crate::engine) path: Path,
    /// The identity's weight.
    pub(in crate::engine) weight: f64,
}

impl Flow {
    pub(in crate::engine) const DEPTH: usize = 3;

    pub(in crate::engine) fn new(
        tenant: &Tenant,
        caller: &Caller,
        session_id: Option<&str>,
    ) -> Self {
        let mut session = DefaultHasher::new();
        session_id.hash(&mut session);
        Self {
            path: [tenant.id, caller.connection, session.finish()],
            weight: caller.share.weight,
        }
    }

    /// Only identities have weights. The parts of one are equals.
    pub(in crate::engine) fn weight_at(&self, level: usize) -> f64 {
        if level == 0 { self.weight } else { 1.0 }
    }

    /// How many levels of their paths are the same, from the identity down.
    pub(in crate::engine) fn levels_shared_with(&self, other: &Self) -> usize {
        let pairs = self.path.iter().zip(&other.path);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }
}
