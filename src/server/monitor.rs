//! The plain HTTP port for probes and metrics. It has its own connection limit, so it still answers
//! when the server is overloaded.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tenside_core::error::error;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::body::Body;
use tower::ServiceExt;

use super::frames::{FrameFilter, MAX_PENDING_RESETS};
use super::health::Health;
use super::listener::Accept;
use super::status::status;
use crate::engine::Engine;

const MAX_WATCHES: usize = 256;
/// Only a watch keeps a connection open, so watchers leave at least 256 connections to probes.
const MAX_CONNECTIONS: usize = MAX_WATCHES + 256;
const MAX_STREAMS: u32 = 8;
/// How often a connection is asked to close, unless it has a watch.
const LIFETIME: Duration = Duration::from_secs(9);
/// How long a connection has to finish its calls after it is asked to close.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// Serves the port until it drops.
pub(super) struct Monitor {
    pub(super) address: SocketAddr,
    port: Arc<Port>,
}

struct Port {
    engine: Arc<Engine>,
    health: Health,
    watches: Arc<Semaphore>,
    tasks: TaskTracker,
    /// Cancelling this closes the listener, and asks each connection to close.
    closing: CancellationToken,
    /// Cancelling this drops every connection at once.
    abort: CancellationToken,
}

/// Counts a connection's open health watches, each of which holds a clone.
#[derive(Clone, Default)]
struct OpenWatches(Arc<()>);

impl OpenWatches {
    fn is_empty(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Monitor {
    pub(super) async fn start(
        address: &str,
        engine: Arc<Engine>,
        health: Health,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let address = listener.local_addr()?;
        let port = Arc::new(Port {
            engine,
            health,
            watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            abort: CancellationToken::new(),
        });
        let accepting = port.clone().accept(listener);
        port.spawn(port.closing.clone().run_until_cancelled_owned(accepting));
        Ok(Self { address, port })
    }

    /// Stops listening, and waits for the connections to send what they have.
    pub(super) async fn close(&self) {
        self.port.closing.cancel();
        self.port.tasks.close();
        self.port.tasks.wait().await;
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.port.abort.cancel();
    }
}

impl Port {
    fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.tasks
            .spawn(self.abort.clone().run_until_cancelled_owned(task));
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let socket = listener.next().await;
            self.spawn(self.clone().serve(socket).map(|()| drop(permit)));
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream) {
        let open_watches = OpenWatches::default();
        let service = hyper::service::service_fn(|request| {
            let watch = is_watch(&request).then(|| open_watches.clone());
            self.clone().answer(request, watch).map(Ok::<_, Infallible>)
        });
        let stall_timeout = self.engine.limits().stall_timeout;
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().keep_alive(false).max_buf_size(16 << 10);
        builder
            .http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
            .initial_connection_window_size(64 << 10)
            .keep_alive_interval(stall_timeout)
            .keep_alive_timeout(stall_timeout);
        let (socket, reset_budget) = FrameFilter::new(socket);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));

        tokio::select! {
            _ = reset_budget.drive(connection.as_mut()) => return,
            () = self.closing.cancelled() => {}
            () = until_unwatched(&open_watches, LIFETIME) => {}
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            _ = reset_budget.drive(connection) => {}
            () = until_unwatched(&open_watches, CLOSING_TIME) => {}
        }
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        watch: Option<OpenWatches>,
    ) -> Response<Body> {
        let path = request.uri().path();
        if !path.starts_with("/grpc.health.v1.Health/") {
            return page(path, &self.engine, &self.health);
        }
        let mut held = None;
        if let Some(watch) = watch {
            let Ok(permit) = self.watches.clone().try_acquire_owned() else {
                let refusal = error!(
                    Overloaded,
                    "this port has its limit of {MAX_WATCHES} watches"
                );
                return status(refusal).into_http();
            };
            held = Some((permit, watch));
        }
        let Ok(response) = self.health.routes.clone().oneshot(request).await;
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _until_the_body_drops = &held;
                frame
            }))
        })
    }
}

/// A watch may stay open only over HTTP/2, whose pings detect a client that has gone.
fn is_watch(request: &Request<Incoming>) -> bool {
    request.version() == Version::HTTP_2 && request.uri().path() == "/grpc.health.v1.Health/Watch"
}

/// Checks once every `period`, and returns when the connection has no watch.
async fn until_unwatched(open_watches: &OpenWatches, period: Duration) {
    sleep(period).await;
    while !open_watches.is_empty() {
        sleep(period).await;
    }
}

fn page(path: &str, engine: &Engine, health: &Health) -> Response<Body> {
    let probe = |passes: bool, failure: &str| match passes {
        true => (StatusCode::OK, "ok\n".into()),
        false => (StatusCode::SERVICE_UNAVAILABLE, format!("{failure}\n")),
    };
    let (status, text) = match path {
        "/livez" => probe(!engine.device_lost().is_cancelled(), "a GPU has failed"),
        "/readyz" => probe(health.is_ready(), "not ready"),
        "/metrics" => (StatusCode::OK, engine.report_metrics()),
        _ => (
            StatusCode::NOT_FOUND,
            "this port has /livez, /readyz and /metrics\n".into(),
        ),
    };
    let mut response = Response::new(Body::new(text));
    *response.status_mut() = status;
    let kind = HeaderValue::from_static(prometheus::TEXT_FORMAT);
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}
