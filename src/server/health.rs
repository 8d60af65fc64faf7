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

use super::route::{KSERVE_SERVICE, MAX_PUBLIC_REQUEST_BYTES, TENSOR_SERVICE};

#[derive(Clone, Copy, PartialEq)]
enum Readiness {
    NotReady,
    Ready,
    /// Not ready, and about to close its connections.
    Closing,
}

#[derive(Clone)]
pub(super) struct Health {
    readiness: watch::Sender<Readiness>,
    /// A router that has only the health service.
    pub(super) routes: Routes,
}

impl Health {
    pub(super) fn new() -> Self {
        let (readiness, receiver) = watch::channel(Readiness::NotReady);
        let service =
            HealthServer::new(HealthService(receiver)).accept_compressed(CompressionEncoding::Gzip);
        let routes = Routes::new(service.max_decoding_message_size(MAX_PUBLIC_REQUEST_BYTES));
        Self { readiness, routes }
    }

    pub(super) fn is_ready(&self) -> bool {
        *self.readiness.borrow() == Readiness::Ready
    }

    pub(super) fn set_ready(&self, is_ready: bool) {
        self.readiness.send_replace(match is_ready {
            true => Readiness::Ready,
            false => Readiness::NotReady,
        });
    }

    /// Ends each watch once it has sent its last status. An open watch would keep its connection
    /// open.
    pub(super) fn end_watches(&self) {
        self.readiness.send_replace(Readiness::Closing);
    }
}

/// tonic's own service fails a watch of an unknown name, which the protocol says must stay open.
struct HealthService(watch::Receiver<Readiness>);

/// The empty name stands for the whole server.
fn status_of(service: &str, readiness: Readiness) -> ServingStatus {
    match (service, readiness) {
        ("" | TENSOR_SERVICE | KSERVE_SERVICE, Readiness::Ready) => ServingStatus::Serving,
        ("" | TENSOR_SERVICE | KSERVE_SERVICE, _) => ServingStatus::NotServing,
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
    readiness: watch::Receiver<Readiness>,
    last_sent: Option<ServingStatus>,
}

impl Watcher {
    /// Returns the current status on the first call, and waits for a change on later ones.
    async fn next_status(&mut self) -> Option<ServingStatus> {
        loop {
            let readiness = *self.readiness.borrow_and_update();
            let status = status_of(&self.service, readiness);
            if self.last_sent.replace(status) != Some(status) {
                return Some(status);
            }
            if readiness == Readiness::Closing {
                return None;
            }
            self.readiness.changed().await.ok()?;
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
            readiness: self.0.clone(),
            last_sent: None,
        };
        let statuses = stream::unfold(watcher, |mut watcher| async move {
            let status = watcher.next_status().await?;
            Some((Ok(response(status)), watcher))
        });
        Ok(Response::new(statuses.boxed()))
    }
}
