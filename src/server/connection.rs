//! Accepts connections and serves HTTP/2 on them, with TLS if it is on. No client can keep a
//! connection open once the server wants it closed.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::{Ping, PingPong};
use tenside_core::memory::Reservation;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::identity_of;
use super::frames::{FrameFilter, MAX_PENDING_RESETS, ResetBudget};
use super::listener::{Accept, Listener};
use super::peer::Peer;
use super::socket::{BoundedSocket, UnsentBytes};
use super::stack::Stack;
use super::windows::INITIAL_STREAM_WINDOW;
use crate::arena::Identity;
use crate::transport::{CONNECTION_WINDOW, STREAM_WINDOW};

/// How long a connection that has made no call gets to close, once it is sent GOAWAY.
const IDLE_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// h2 closes a connection after refusing or resetting too many of its streams, such as those that
/// send data long after their calls ended. It allows this many times `--max-streams`.
const ERROR_RESETS_PER_STREAM: usize = 16;
const MIN_ERROR_RESETS: usize = 1024;
const MAX_HEADER_LIST_BYTES: u32 = 16 << 10;
/// Larger frames make uploads faster, but h2 keeps a buffer for the largest that a connection sent.
const LARGE_FRAME_BYTES: u32 = 256 << 10;
/// HTTP/2's default, for connections that open while there is no memory for large frames.
const SMALL_FRAME_BYTES: u32 = 16 << 10;
/// The bytes that rustls may buffer of a reply that the client is not reading.
const TLS_BUFFER_BYTES: u64 = 64 << 10;

pub(super) struct Connections {
    stack: Arc<Stack>,
    permits: Arc<Semaphore>,
    last_number: AtomicU64,
    tasks: TaskTracker,
    /// Cancelling this closes the listeners, and asks each connection to close.
    closing: CancellationToken,
    /// Cancelling this drops every connection at once.
    pub(super) abort: CancellationToken,
}

impl Connections {
    pub(super) fn new(stack: Arc<Stack>) -> Arc<Self> {
        Arc::new(Self {
            permits: Arc::new(Semaphore::new(stack.engine.limits().max_connections)),
            last_number: AtomicU64::new(0),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            abort: CancellationToken::new(),
            stack,
        })
    }

    pub(super) fn accept_from(self: &Arc<Self>, listener: Listener) {
        match listener {
            Listener::Tcp(tcp, _) => self.spawn(self.clone().accept(tcp, true)),
            Listener::Unix(unix) => self.spawn(self.clone().accept(unix, false)),
        }
    }

    /// Stops listening, and waits for the connections to finish their calls.
    pub(super) async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks
            .spawn(self.abort.clone().run_until_cancelled_owned(task));
    }

    async fn accept(self: Arc<Self>, listener: impl Accept + 'static, may_use_tls: bool) {
        let metrics = &self.stack.engine.metrics;
        while let Some(socket) = self.closing.run_until_cancelled(listener.next()).await {
            let tls = may_use_tls.then(|| self.stack.access.tls()).flatten();
            let tls = tls.map(TlsAcceptor::from);
            let permit = self.permits.clone().try_acquire_owned().ok();
            let admitted = permit.and_then(|permit| Some((permit, self.reserve_memory(&tls)?)));
            let Some((permit, (frame_bytes, buffers))) = admitted else {
                metrics.refused_connections.inc();
                continue;
            };
            let held = (permit, buffers, metrics.connections.hold());
            let connection = self.clone().handshake_and_serve(socket, tls, frame_bytes);
            self.spawn(connection.map(|()| drop(held)));
        }
    }

    /// Chooses the largest frame that a new connection may send, and reserves memory for two such
    /// frames: one that is being read, and one that waits for its call.
    fn reserve_memory(&self, tls: &Option<TlsAcceptor>) -> Option<(u32, Reservation)> {
        let transit = &self.stack.engine.transit;
        let tls_bytes = tls.as_ref().map_or(0, |_| TLS_BUFFER_BYTES);
        [LARGE_FRAME_BYTES, SMALL_FRAME_BYTES]
            .into_iter()
            .find_map(|frame_bytes| {
                let bytes = 2 * u64::from(frame_bytes) + tls_bytes;
                let reserved = transit.reserve_connection(bytes, frame_bytes == LARGE_FRAME_BYTES);
                Some((frame_bytes, reserved?))
            })
    }

    async fn handshake_and_serve(
        self: Arc<Self>,
        socket: impl Socket,
        tls: Option<TlsAcceptor>,
        frame_bytes: u32,
    ) {
        let Some(tls) = tls else {
            return self.serve(socket, None, frame_bytes).await;
        };
        let stall = self.stack.engine.limits().stall_timeout;
        let handshake = timeout(stall, tls.accept(socket));
        match self.closing.run_until_cancelled(handshake).await {
            Some(Ok(Ok(socket))) => {
                let certified = identity_of(socket.get_ref().1);
                self.serve(socket, certified, frame_bytes).await;
            }
            Some(Ok(Err(cause))) => tracing::debug!(?cause, "a TLS handshake failed"),
            _ => {}
        }
    }

    async fn serve(&self, socket: impl Socket, certified: Identity, frame_bytes: u32) {
        let engine = &self.stack.engine;
        let limits = engine.limits();
        let unsent = UnsentBytes::default();
        let evicted = CancellationToken::new();
        let socket = BoundedSocket::new(
            socket,
            frame_bytes as usize,
            &engine.transit,
            unsent.clone(),
            evicted.clone(),
        );
        let (socket, reset_budget) = FrameFilter::new(socket);
        let error_resets = ERROR_RESETS_PER_STREAM * limits.max_streams as usize;
        let handshake = h2::server::Builder::new()
            .initial_window_size(INITIAL_STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(frame_bytes)
            .max_header_list_size(MAX_HEADER_LIST_BYTES)
            .max_send_buffer_size(STREAM_WINDOW as usize)
            .max_concurrent_streams(limits.max_streams)
            .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
            .max_local_error_reset_streams(Some(error_resets.max(MIN_ERROR_RESETS)))
            .handshake(socket);

        let first_call_deadline = Instant::now() + limits.stall_timeout;
        let mut connection = tokio::select! {
            biased;
            outcome = handshake => match outcome {
                Ok(connection) => connection,
                Err(cause) => return tracing::debug!(%cause, "an HTTP/2 handshake failed"),
            },
            () = self.closing.cancelled() => return,
            () = sleep_until(first_call_deadline) => return,
        };
        let pings = connection.ping_pong().expect("nothing else has taken it");
        let peer = Arc::new(Peer {
            number: self.last_number.fetch_add(1, Relaxed) + 1,
            certified,
            unsent,
            large_windows: Arc::default(),
            tenants: Default::default(),
            closing: self.closing.child_token(),
        });
        tokio::select! {
            biased;
            () = self.take_calls(connection, reset_budget, peer, first_call_deadline) => {}
            () = ping_until_unanswered(pings, limits.stall_timeout) => {
                tracing::debug!("closed a connection that answers no ping");
            }
            () = evicted.cancelled() => tracing::debug!("closed a connection that reads no reply"),
        }
    }

    /// Starts each call in a task of its own, until the connection closes.
    async fn take_calls(
        &self,
        mut connection: h2::server::Connection<impl Socket, Bytes>,
        reset_budget: ResetBudget,
        peer: Arc<Peer>,
        first_call_deadline: Instant,
    ) {
        let mut has_called = false;
        let mut has_large_windows = false;
        let mut has_sent_goaway = false;
        let mut idle_deadline = first_call_deadline;
        loop {
            let was_idle = !has_called;
            let accepting = poll_fn(|cx| {
                loop {
                    match connection.poll_accept(cx) {
                        Poll::Ready(Some(Ok((request, respond)))) => {
                            has_called = true;
                            // The future is large, and spawning would move it three times.
                            let answering =
                                self.stack.clone().answer(request, respond, peer.clone());
                            tokio::spawn(Box::pin(answering));
                        }
                        Poll::Ready(_) => return Poll::Ready(()),
                        // h2 refuses new settings until the peer has acknowledged the first ones.
                        Poll::Pending
                            if !has_large_windows
                                && peer.large_windows.is_made(cx)
                                && connection.set_initial_window_size(STREAM_WINDOW).is_ok() =>
                        {
                            has_large_windows = true;
                        }
                        Poll::Pending => return Poll::Pending,
                    }
                }
            });
            let is_closing = {
                let accepting = pin!(accepting);
                tokio::select! {
                    biased;
                    () = reset_budget.drive(accepting) => return,
                    () = peer.closing.cancelled(), if !has_sent_goaway => true,
                    () = sleep_until(idle_deadline), if was_idle => false,
                }
            };
            if has_called && !is_closing {
                continue;
            }
            if has_sent_goaway {
                return tracing::debug!("closed a connection that makes no call");
            }
            has_sent_goaway = true;
            idle_deadline = Instant::now() + IDLE_CLOSE_TIMEOUT;
            connection.graceful_shutdown();
        }
    }
}

/// Returns when the peer misses a ping. A ping queues behind earlier writes, so an answer also
/// shows that the peer is reading.
async fn ping_until_unanswered(mut pings: PingPong, interval: Duration) {
    loop {
        sleep(interval).await;
        match timeout(interval, pings.ping(Ping::opaque())).await {
            Ok(Ok(_)) => {}
            // The connection is ending by itself.
            Ok(Err(_)) => return std::future::pending().await,
            Err(_) => return,
        }
    }
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Socket for T {}
