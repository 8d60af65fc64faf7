//! Whether the server should be sent calls, for gRPC's health service and for probes.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::watch;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{self, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::route::{MAX_PUBLIC_REQUEST_BYTES, TENSOR_SERVICE};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    NotReady,
    Ready,
    /// Not ready, and about to close its connections.
    Closing,
}

#[derive(Clone)]
pub(super) struct Health {
    phase: watch::Sender<Phase>,
    /// With the health service alone.
    pub(super) routes: Routes,
}

impl Health {
    pub(super) fn new() -> Self {
        let (phase, receiver) = watch::channel(Phase::NotReady);
        let service =
            HealthServer::new(HealthService(receiver)).accept_compressed(CompressionEncoding::Gzip);
        let routes = Routes::new(service.max_decoding_message_size(MAX_PUBLIC_REQUEST_BYTES));
        Self { phase, routes }
    }

    pub(super) fn is_ready(&self) -> bool {
        *self.phase.borrow() == Phase::Ready
    }

    pub(super) fn set_ready(&self, is_ready: bool) {
        self.phase.send_replace(match is_ready {
            true => Phase::Ready,
            false => Phase::NotReady,
        });
    }

    /// Ends each watch after its last status, since a watch would keep its connection open.
    pub(super) fn dismiss_watchers(&self) {
        self.phase.send_replace(Phase::Closing);
    }
}

/// tonic's own service fails a watch of an unknown name, which the protocol says must stay open.
struct HealthService(watch::Receiver<Phase>);

/// The empty name stands for the whole server.
fn status_of(service: &str, phase: Phase) -> ServingStatus {
    match (service, phase) {
        ("" | TENSOR_SERVICE, Phase::Ready) => ServingStatus::Serving,
        ("" | TENSOR_SERVICE, _) => ServingStatus::NotServing,
        _ => ServingStatus::ServiceUnknown,
    }
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse {
        status: status.into(),
    }
}

struct Watcher {
    service: String,
    phase: watch::Receiver<Phase>,
    last_sent: Option<ServingStatus>,
}

impl Watcher {
    /// The status at first, and then each change of it.
    async fn next_status(&mut self) -> Option<ServingStatus> {
        loop {
            let phase = *self.phase.borrow_and_update();
            let status = status_of(&self.service, phase);
            if self.last_sent.replace(status) != Some(status) {
                return Some(status);
            }
            if phase == Phase::Closing {
                return None;
            }
            self.phase.changed().await.ok()?;
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for HealthService {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match status_of(&request.get_ref().service, *self.0.borrow()) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("there is no such service")),
            status => Ok(Response::new(response(status))),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let watcher = Watcher {
            service: request.into_inner().service,
            phase: self.0.clone(),
            last_sent: None,
        };
        let statuses = stream::unfold(watcher, |mut watcher| async move {
            let status = watcher.next_status().await?;
            Some((Ok(response(status)), watcher))
        });
        Ok(Response::new(statuses.boxed()))
    }
}
