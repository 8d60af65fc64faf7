//! Who makes a call, and what they may change.

use std::sync::Arc;

use tenside_core::error::{Result, ensure};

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

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Caller {
    pub(crate) identity: Identity,
    pub(crate) role: Role,
}

impl Caller {
    pub(crate) const SERVER: Self = Self {
        identity: None,
        role: Role::Server,
    };

    pub(crate) fn check_may_write(&self, action: &str) -> Result<()> {
        ensure!(
            self.role >= Role::Write,
            RoleMissing,
            "{action} needs a token with the role `write`"
        );
        Ok(())
    }
}
