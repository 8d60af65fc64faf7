//! A connection's streams start with small flow-control windows, and get large ones on demand.
//!
//! The server must buffer whatever a window lets a client send, or else fail the call. Small
//! windows slow down a client that pipelines small requests. Large windows make transfers fast.
//!
//! A stream may have 64 KiB waiting, or 2 MiB once its connection has carried an upload or a larger
//! message.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Context;

use futures_util::task::AtomicWaker;

/// HTTP/2's default.
pub(super) const INITIAL_STREAM_WINDOW: u32 = 65_535;

/// A flag by which a call asks its connection for large windows. It is never cleared.
#[derive(Default)]
pub(super) struct WindowRequest {
    is_made: AtomicBool,
    connection: AtomicWaker,
}

impl WindowRequest {
    pub(super) fn make(&self) {
        if !self.is_made.swap(true, Relaxed) {
            self.connection.wake();
        }
    }

    /// Whether a call has asked. If none has, the task is woken when one does.
    pub(super) fn is_made(&self, cx: &Context<'_>) -> bool {
        self.connection.register(cx.waker());
        self.is_made.load(Relaxed)
    }
}
