//! Filters a connection's inbound HTTP/2 frames, for two things that the h2 crate refuses and that
//! stock gRPC clients do.
//!
//! - h2 resets a call whose `:authority` is not a host and a port, before any middleware sees it. On
//!   a Unix socket, many clients send the socket's path. The filter replaces such a value.
//! - h2 reads all the frames that are waiting before it hands over a call, and closes the connection
//!   if too many of those calls have been reset. A short pause of the server builds such a backlog.
//!   The filter lets a few resets through at a time, so a backlog of any size, or a flood, waits in
//!   the socket and takes no memory here.
//!
//! Bytes are read straight into h2's buffer and scanned there. They are copied only from a frame
//! that has to wait or to change, up to the end of that one read.

mod authority;
mod frame;
mod hpack;
mod scanner;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use self::scanner::{Scan, Scanner, Stop};

/// How many RST_STREAM frames pass in one poll of a connection.
const RESETS_PER_POLL: usize = 32;
/// For h2's `max_pending_accept_reset_streams`. One poll can also meet the resets of earlier polls,
/// in h2's buffer and in the filter's, so at most three polls' worth are ever pending.
pub(super) const MAX_PENDING_RESETS: usize = 4 * RESETS_PER_POLL;

/// How many more resets a filter may pass before its connection has to yield.
#[derive(Clone, Default)]
pub(crate) struct ResetBudget(Arc<AtomicUsize>);

impl ResetBudget {
    /// Awaits the connection that reads from the filter, and refills the budget for each poll. It
    /// must take every waiting call from h2 before a poll returns.
    pub(crate) async fn drive<F: Future>(&self, mut connection: Pin<&mut F>) -> F::Output {
        poll_fn(|context| {
            self.0.store(RESETS_PER_POLL, Relaxed);
            connection.as_mut().poll(context)
        })
        .await
    }
}

/// A socket whose inbound frames are filtered. Writes, and any protocol but HTTP/2, pass unchanged.
pub(crate) struct FrameFilter<S> {
    socket: S,
    scanner: Scanner,
    budget: ResetBudget,
    /// Bytes that are ready for the reader. They come before `unscanned`.
    scanned: BytesMut,
    /// Bytes that were read from the socket, from the start of a frame that could not pass yet.
    unscanned: BytesMut,
}

impl<S> FrameFilter<S> {
    /// The connection that reads from the filter must be awaited through [`ResetBudget::drive`].
    pub(crate) fn new(socket: S) -> (Self, ResetBudget) {
        let budget = ResetBudget::default();
        let filter = Self {
            socket,
            scanner: Scanner::default(),
            budget: budget.clone(),
            scanned: BytesMut::new(),
            unscanned: BytesMut::new(),
        };
        (filter, budget)
    }

    /// Scans what was just read into `buffer`, from `start` on, and takes back what may not pass.
    fn scan_in_place(&mut self, buffer: &mut ReadBuf<'_>, start: usize) {
        let fresh = &buffer.filled()[start..];
        let Scan { passed, stop } = self.scanner.scan(fresh, &self.budget.0);
        let mut rest = &fresh[passed..];
        if let Stop::Replace { len, frames } = stop {
            self.scanned.extend_from_slice(&frames);
            rest = &rest[len..];
        }
        self.unscanned.extend_from_slice(rest);
        buffer.set_filled(start + passed);
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FrameFilter<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buffer.filled().len();
        while buffer.filled().len() == start && buffer.remaining() > 0 {
            if !this.scanned.is_empty() {
                let len = this.scanned.len().min(buffer.remaining());
                buffer.put_slice(&take_front(&mut this.scanned, len));
                break;
            }
            if this.unscanned.is_empty() {
                ready!(Pin::new(&mut this.socket).poll_read(context, buffer))?;
                if buffer.filled().len() == start {
                    break;
                }
                this.scan_in_place(buffer, start);
                continue;
            }
            let Scan { passed, stop } = this.scanner.scan(&this.unscanned, &this.budget.0);
            this.scanned = take_front(&mut this.unscanned, passed);
            match stop {
                Stop::Replace { len, frames } => {
                    take_front(&mut this.unscanned, len);
                    this.scanned.extend_from_slice(&frames);
                }
                Stop::OutOfResets if passed == 0 => {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Stop::Incomplete { missing } if passed == 0 => {
                    // Reading no more than is missing keeps the DATA that follows from being copied.
                    let mut scratch = buffer.take(missing);
                    ready!(Pin::new(&mut this.socket).poll_read(context, &mut scratch))?;
                    match scratch.filled() {
                        [] => this.scanned = std::mem::take(&mut this.unscanned),
                        more => this.unscanned.extend_from_slice(more),
                    }
                }
                _ => {}
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// Removes the first `len` bytes. A buffer that this empties gives up its memory.
fn take_front(bytes: &mut BytesMut, len: usize) -> BytesMut {
    match len {
        0 => BytesMut::new(),
        _ if len == bytes.len() => std::mem::take(bytes),
        _ => bytes.split_to(len),
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FrameFilter<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
