//! The plain port for probes and metrics. It has its own connections, so overload does not reach it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tonic::body::Body;
use tower::ServiceExt;

use super::health::Health;
use super::listener::Accept;
use crate::engine::Engine;

const MOST_CONNECTIONS: usize = 256;
const LIFETIME: Duration = Duration::from_secs(10);

pub(super) async fn serve(listener: TcpListener, engine: Arc<Engine>, health: Health) {
    let room = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = room.clone().acquire_owned().await {
        let (socket, engine, health) = (listener.next().await, engine.clone(), health.clone());
        let service = hyper::service::service_fn(move |request| {
            answer(request, engine.clone(), health.clone())
        });
        tokio::spawn(async move {
            let mut builder = auto::Builder::new(TokioExecutor::new());
            builder.http1().keep_alive(false).max_buf_size(16 << 10);
            builder
                .http2()
                .max_concurrent_streams(8)
                .initial_connection_window_size(64 << 10);
            let connection = builder.serve_connection(TokioIo::new(socket), service);
            drop((tokio::time::timeout(LIFETIME, connection).await, place));
        });
    }
}

async fn answer(
    request: Request<Incoming>,
    engine: Arc<Engine>,
    health: Health,
) -> Result<Response<Body>, Infallible> {
    let probe = |passes: bool, failure: &str| match passes {
        true => (StatusCode::OK, "ok\n".into()),
        false => (StatusCode::SERVICE_UNAVAILABLE, format!("{failure}\n")),
    };
    let (status, text) = match request.uri().path() {
        "/livez" => probe(!engine.device_lost().is_cancelled(), "a GPU has failed"),
        "/readyz" => probe(health.is_ready(), "not ready"),
        "/metrics" => (StatusCode::OK, engine.report_metrics()),
        path if path.starts_with("/grpc.health.v1.Health/") => {
            return health.routes.oneshot(request).await;
        }
        _ => (
            StatusCode::NOT_FOUND,
            "this port has /livez, /readyz and /metrics\n".into(),
        ),
    };
    let mut response = Response::new(Body::new(text));
    *response.status_mut() = status;
    let kind = HeaderValue::from_static(prometheus::TEXT_FORMAT);
    response.headers_mut().insert(CONTENT_TYPE, kind);
    Ok(response)
}
