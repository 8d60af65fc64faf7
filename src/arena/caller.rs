//! Who makes a call, and what they may change.

use std::sync::Arc;
use std::time::Instant;

use tenside_core::error::{Error, Result, ensure, error};

use super::Share;

/// The name from a caller's token or certificate. It is `None` if the server uses neither.
pub(crate) type Identity = Option<Arc<str>>;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Role {
    /// May have sessions, and read `shared/` and the volumes.
    Read,
    /// May also change `shared/` and save files.
    Write,
    /// The server itself, while it runs its preload files.
    Server,
}

#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) identity: Identity,
    pub(crate) role: Role,
    pub(crate) share: Share,
    /// The number of the connection on which the call came, or 0.
    pub(crate) connection: u64,
    /// When the caller stops waiting for the call.
    pub(crate) deadline: Option<Instant>,
}

/// Callers are the same if they have the same rights.
impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity && self.role == other.role
    }
}

impl Caller {
    pub(crate) const SERVER: Self = Self::new(None, Role::Server);

    pub(crate) const fn new(identity: Identity, role: Role) -> Self {
        Self {
            identity,
            role,
            share: Share::WHOLE,
            connection: 0,
            deadline: None,
        }
    }

    pub(crate) fn check_may_write(&self, action: &str) -> Result<()> {
        ensure!(
            self.role >= Role::Write,
            RoleMissing,
            "{action} needs a token with the role `write`"
        );
        Ok(())
    }
}

pub(crate) fn deadline_passed() -> Error {
    error!(DeadlinePassed, "the call's deadline has passed")
}

pub(crate) fn check_deadline(deadline: Option<Instant>) -> Result<()> {
    match deadline {
        Some(deadline) if Instant::now() >= deadline => Err(deadline_passed()),
        _ => Ok(()),
    }
}
