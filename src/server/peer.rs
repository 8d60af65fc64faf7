//! The state that a connection shares with its calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tenside_core::error::{Result, bail};
use tokio_util::sync::CancellationToken;

use super::socket::UnsentBytes;
use super::windows::WindowRequest;
use crate::arena::{Counted, Identity, Tenant};

#[derive(Default)]
pub(super) struct Peer {
    /// The connection's number, from 1.
    pub(super) number: u64,
    /// The identity in the client's certificate, if it has one.
    pub(super) certified: Identity,
    pub(super) unsent: UnsentBytes,
    pub(super) large_windows: Arc<WindowRequest>,
    /// The connection counts against the share of each tenant that has used it.
    pub(super) tenants: Mutex<BTreeMap<u64, Counted>>,
    /// Cancelling this asks the connection to close.
    pub(super) closing: CancellationToken,
}

impl Peer {
    /// Counts the connection as one of the tenant's. One that is past the tenant's share is closed,
    /// unless another tenant uses it.
    pub(super) fn admit(&self, tenant: &Tenant, max_connections: usize) -> Result<()> {
        let mut tenants = self.tenants.lock();
        if tenants.contains_key(&tenant.id) {
            return Ok(());
        }
        let Some(counted) = tenant.connections.take(max_connections) else {
            if tenants.is_empty() {
                self.closing.cancel();
            }
            bail!(
                Overloaded,
                "the identity has its share of {max_connections} connections"
            );
        };
        tenants.insert(tenant.id, counted);
        Ok(())
    }
}
