//! The state that a connection shares with its calls.

use std::sync::Arc;

use super::socket::UnsentBytes;
use super::windows::WindowRequest;
use crate::arena::Identity;

#[derive(Default)]
pub(super) struct Peer {
    /// The identity in the client's certificate, if it has one.
    pub(super) certified: Identity,
    pub(super) unsent: UnsentBytes,
    pub(super) large_windows: Arc<WindowRequest>,
}
