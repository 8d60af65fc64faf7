//! A wrapper for a connection's socket that limits how much memory the connection can hold.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use bytes::Bytes;
use tenside_core::memory::{Evictable, HoldsMemory, Transit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, DropGuard};

/// The total size of a connection's large replies that are not yet fully written.
#[derive(Clone, Default)]
pub(super) struct UnsentBytes(Arc<AtomicU64>);

impl UnsentBytes {
    /// Adds a message's size to the total until the last slice of the message drops.
    pub(super) fn count(&self, message: Bytes) -> Bytes {
        self.0.fetch_add(message.len() as u64, Relaxed);
        let total = self.clone();
        Bytes::from_owner(CountedMessage { message, total })
    }
}

struct CountedMessage {
    message: Bytes,
    total: UnsentBytes,
}

impl AsRef<[u8]> for CountedMessage {
    fn as_ref(&self) -> &[u8] {
        &self.message
    }
}

impl Drop for CountedMessage {
    fn drop(&mut self) {
        self.total.0.fetch_sub(self.message.len() as u64, Relaxed);
    }
}

/// Evicting this ends the connection, which frees the replies that wait in h2 to be written.
struct QueuedReplies {
    is_blocked: bool,
    unsent: UnsentBytes,
    _end_connection: DropGuard,
}

impl HoldsMemory for QueuedReplies {
    fn held_bytes(&self) -> u64 {
        match self.is_blocked {
            true => self.unsent.0.load(Relaxed),
            false => 0,
        }
    }
}

pub(super) struct BoundedSocket<S> {
    socket: S,
    /// h2 reads until the socket is empty, before any call can take its frames. So reading yields
    /// to the calls after this many bytes.
    max_burst: usize,
    burst: usize,
    is_blocked: bool,
    queued: Evictable<QueuedReplies>,
}

impl<S> BoundedSocket<S> {
    /// `evicted` is cancelled if the peer stops reading while other calls need the memory that its
    /// replies hold.
    pub(super) fn new(
        socket: S,
        max_burst: usize,
        transit: &Transit,
        unsent: UnsentBytes,
        evicted: CancellationToken,
    ) -> Self {
        let queued = transit.evictable(QueuedReplies {
            is_blocked: false,
            unsent,
            _end_connection: evicted.drop_guard(),
        });
        Self {
            socket,
            max_burst,
            burst: 0,
            is_blocked: false,
            queued,
        }
    }

    fn note_write<T>(&mut self, outcome: Poll<T>) -> Poll<T> {
        let is_blocked = outcome.is_pending();
        if std::mem::replace(&mut self.is_blocked, is_blocked) != is_blocked {
            self.queued.touch(|queued| queued.is_blocked = is_blocked);
        }
        outcome
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for BoundedSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.burst >= self.max_burst {
            self.burst = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.socket).poll_read(cx, buffer);
        self.burst = match outcome {
            Poll::Ready(_) => self.burst + buffer.filled().len() - before,
            Poll::Pending => 0,
        };
        outcome
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for BoundedSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.note_write(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.socket).poll_write_vectored(cx, slices);
        self.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
