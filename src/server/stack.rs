//! Everything between a connection and a service: access, admission, the deadline and the record.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, Request, Response};
use hyper::body::Incoming;
use tokio::sync::Semaphore;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::access::{Access, Credentials};
use super::codec::DecodingRoom;
use super::connection::Peer;
use super::health::Health;
use super::record::Record;
use super::service::{SERVICE_NAME, Service, TensorServiceServer};
use super::traces::Traces;
use super::transit::{Held, Inbound, Outbound, Pace};
use super::{Error, status};
use crate::engine::Engine;
use crate::error::{Result, error};
use crate::proto::{DESCRIPTOR_BYTES, METHODS};

/// The most that health and reflection read, which take calls from anyone.
pub(super) const SMALL_REQUEST_BYTES: usize = 4 << 10;

pub(super) struct Stack {
    pub(super) engine: Arc<Engine>,
    pub(super) access: Arc<Access>,
    pub(super) traces: Option<Traces>,
    tensors: TensorServiceServer<Service>,
    /// Health and reflection.
    others: Routes,
    calls: Arc<Semaphore>,
}

impl Stack {
    pub(super) fn new(
        engine: Arc<Engine>,
        access: Access,
        traces: Option<Traces>,
        health: &Health,
    ) -> Result<Self, Error> {
        // google.rpc is there so that tools can show an error's details.
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTOR_BYTES)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let v1 = reflection().build_v1().map_err(Error::new)?;
        let v1alpha = reflection().build_v1alpha().map_err(Error::new)?;
        let others = (health.routes.clone())
            .add_service(v1.max_decoding_message_size(SMALL_REQUEST_BYTES))
            .add_service(v1alpha.max_decoding_message_size(SMALL_REQUEST_BYTES));
        let (limits, service) = (
            engine.limits(),
            Service {
                engine: engine.clone(),
            },
        );
        Ok(Self {
            tensors: TensorServiceServer::new(service)
                .max_decoding_message_size(limits.max_message_bytes),
            others: others.prepare(),
            calls: Arc::new(Semaphore::new(limits.max_calls)),
            access: Arc::new(access),
            traces,
            engine,
        })
    }

    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: Arc<Peer>,
    ) -> Response<Outbound> {
        let (service, method) = request
            .uri()
            .path()
            .trim_start_matches('/')
            .split_once('/')
            .unwrap_or_default();
        let method = METHODS
            .iter()
            .find(|&&known| service == SERVICE_NAME && known == method);
        let (mut record, response);
        if let Some(method) = method {
            let span = self
                .traces
                .as_ref()
                .map(|traces| traces.start(method, request.headers()));
            record = Record::new(self.engine.clone(), method, span);
            let outcome = self.call(method, request, &peer, &mut record).await;
            response = outcome.unwrap_or_else(|error| status::status(error).into_http());
        } else {
            let label = if service == "grpc.health.v1.Health" {
                "health"
            } else {
                "other"
            };
            record = Record::new(self.engine.clone(), label, None);
            let Ok(answer) = self.others.clone().oneshot(request).await;
            response = answer;
        }
        record.note_status(response.headers());
        response.map(|body| Outbound { body, record, peer })
    }

    /// Nothing of the request's body is read until the call has been let in.
    async fn call(
        &self,
        method: &str,
        mut request: Request<Incoming>,
        peer: &Peer,
        record: &mut Record,
    ) -> Result<Response<Body>> {
        let credentials = Credentials {
            access: self.access.clone(),
            certified: peer.certified.clone(),
            authorization: request.headers().get(AUTHORIZATION).cloned(),
        };
        let caller = credentials.caller()?;
        request.extensions_mut().insert((caller, credentials));

        let limits = self.engine.limits();
        let place = self.calls.clone().try_acquire_owned();
        record.place = Some(place.map_err(|_| {
            error!(
                Overloaded,
                "the server has its limit of {} calls", limits.max_calls
            )
        })?);

        let pace = match method {
            "RunStream" => Pace::Free,
            "Upload" => Pace::AfterFirst,
            _ => Pace::Whole,
        };
        let (allowed, held) = (time_allowed(request.headers()), Held::default());
        let request =
            request.map(|body| Inbound::new(body, self.engine.clone(), held.clone(), pace));
        let reply = DecodingRoom::new(limits).around(self.tensors.clone().oneshot(request));
        let Ok(response) = match allowed {
            None => reply.await,
            Some(allowed) => tokio::time::timeout(allowed, reply)
                .await
                .map_err(|_| error!(DeadlinePassed, "the call's deadline has passed"))?,
        };
        Ok(status::explain_unread_request(response))
    }
}

/// The caller's deadline. gRPC writes it as up to eight digits and a unit.
fn time_allowed(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
