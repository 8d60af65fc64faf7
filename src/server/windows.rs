//! A connection's streams start with small flow-control windows, and get large ones when it needs them.
//!
//! Whatever a window lets a caller send must be kept, or its call shed. Small windows hold a caller
//! that pipelines small requests back instead. Large ones are what makes a transfer fast.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Context;

use futures_util::task::AtomicWaker;

/// HTTP/2's default.
pub(super) const FIRST_STREAM_WINDOW: u32 = 65_535;

/// How a call asks its connection for large windows. They are never made small again.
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

    /// If it has not been made, the task is woken when it is.
    pub(super) fn is_made(&self, cx: &Context<'_>) -> bool {
        self.connection.register(cx.waker());
        self.is_made.load(Relaxed)
    }
}
