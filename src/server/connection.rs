//! A connection's life: admission, TLS, HTTP/2, and an end that no client can put off.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::identity_of;
use super::frames::{FrameFilter, MAX_PENDING_RESETS};
use super::listener::{Accept, Listener};
use super::stack::Stack;
use crate::arena::Identity;
use crate::transport::{CONNECTION_WINDOW, INBOUND_FRAME_BYTES, STREAM_WINDOW};

/// How long a connection that has made no call gets to answer a request to leave.
const PARTING: Duration = Duration::from_secs(1);
/// h2 closes a connection once it has refused or reset a number of its streams, such as those that
/// sent data long after their calls ended. That number is this many times the limit on streams.
const MAX_ERROR_RESET_ROUNDS: usize = 16;
const MIN_ERROR_RESETS: usize = 1024;

/// What a connection's calls know of it.
pub(super) struct Peer {
    pub(super) certified: Identity,
    has_called: AtomicBool,
    /// Each frame of a reply holds this until it has been sent. It is replaced now and then, so one
    /// that lives on shows a reply that nobody reads.
    era: Mutex<Arc<()>>,
}

impl Peer {
    pub(super) fn era(&self) -> Arc<()> {
        self.era.lock().clone()
    }

    fn end_era(&self) -> Weak<()> {
        Arc::downgrade(&std::mem::take(&mut *self.era.lock()))
    }
}

pub(super) struct Connections {
    stack: Arc<Stack>,
    room: Arc<Semaphore>,
    tasks: TaskTracker,
    /// Once set, listeners close and connections are asked to.
    closing: CancellationToken,
    /// Once set, connections are cut.
    pub(super) cut: CancellationToken,
}

impl Connections {
    pub(super) fn new(stack: Arc<Stack>) -> Arc<Self> {
        Arc::new(Self {
            room: Arc::new(Semaphore::new(stack.engine.limits().max_connections)),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            cut: CancellationToken::new(),
            stack,
        })
    }

    pub(super) fn take_from(self: &Arc<Self>, listener: Listener) {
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
            .spawn(self.cut.clone().run_until_cancelled_owned(task));
    }

    async fn accept(self: Arc<Self>, listener: impl Accept + 'static, may_use_tls: bool) {
        let metrics = &self.stack.engine.metrics;
        while let Some(socket) = self.closing.run_until_cancelled(listener.next()).await {
            let Ok(place) = self.room.clone().try_acquire_owned() else {
                metrics.refused_connections.inc();
                continue;
            };
            let held = (place, metrics.connections.hold());
            self.spawn(self.clone().greet(socket, may_use_tls).map(|()| drop(held)));
        }
    }

    async fn greet(self: Arc<Self>, socket: impl Socket, may_use_tls: bool) {
        let Some(tls) = may_use_tls.then(|| self.stack.access.tls()).flatten() else {
            return self.serve(socket, None).await;
        };
        let stall = self.stack.engine.limits().stall_timeout;
        let handshake = timeout(stall, TlsAcceptor::from(tls).accept(socket));
        match self.closing.run_until_cancelled(handshake).await {
            Some(Ok(Ok(socket))) => {
                let certified = identity_of(socket.get_ref().1);
                self.serve(socket, certified).await;
            }
            Some(Ok(Err(cause))) => tracing::debug!(?cause, "a TLS handshake failed"),
            _ => {}
        }
    }

    async fn serve(&self, socket: impl Socket, certified: Identity) {
        let peer = Arc::new(Peer {
            certified,
            has_called: AtomicBool::new(false),
            era: Mutex::default(),
        });
        let service = hyper::service::service_fn(|request| {
            peer.has_called.store(true, Relaxed);
            self.stack
                .clone()
                .answer(request, peer.clone())
                .map(Ok::<_, Infallible>)
        });
        let limits = self.stack.engine.limits();
        let error_resets = MAX_ERROR_RESET_ROUNDS * limits.max_streams as usize;
        let (socket, reset_budget) = FrameFilter::new(socket);
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(INBOUND_FRAME_BYTES)
            .max_concurrent_streams(limits.max_streams)
            .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
            .max_local_error_reset_streams(error_resets.max(MIN_ERROR_RESETS))
            .keep_alive_interval(limits.stall_timeout)
            .keep_alive_timeout(limits.stall_timeout)
            .serve_connection(TokioIo::new(socket), service);
        let mut connection = std::pin::pin!(connection);

        let (mut next_look, mut last_era, mut is_parting) =
            (Instant::now() + limits.stall_timeout, Weak::new(), false);
        loop {
            let is_due = tokio::select! {
                biased;
                _ = reset_budget.drive(connection.as_mut()) => return,
                () = self.closing.cancelled(), if !is_parting => false,
                () = sleep_until(next_look) => true,
            };
            let is_silent = !peer.has_called.load(Relaxed);
            if is_due && (last_era.strong_count() > 0 || (is_silent && is_parting)) {
                return tracing::debug!("cut a stalled connection");
            }
            last_era = peer.end_era();
            next_look = Instant::now()
                + if is_silent {
                    PARTING
                } else {
                    limits.stall_timeout
                };
            if !is_parting && (is_silent || !is_due) {
                is_parting = true;
                connection.as_mut().graceful_shutdown();
            }
        }
    }
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Socket for T {}
