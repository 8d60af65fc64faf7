//! Everything between a connection and a service: access, admission, the deadline and the record.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request, Response};
use hyper::body::Incoming;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout_at};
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
use crate::transport::Bypass;

/// The most that health and reflection read, which take calls from anyone.
pub(super) const SMALL_REQUEST_BYTES: usize = 4 << 10;
const MOST_HEALTH_CHECKS: usize = 4096;
/// Each may hold a few hundred KiB of replies.
const MOST_REFLECTIONS: usize = 128;

pub(super) struct Stack {
    pub(super) engine: Arc<Engine>,
    pub(super) access: Arc<Access>,
    pub(super) traces: Option<Traces>,
    tensors: TensorServiceServer<Service>,
    /// Health and reflection.
    others: Routes,
    calls: Arc<Semaphore>,
    health_checks: Arc<Semaphore>,
    reflections: Arc<Semaphore>,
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
            health_checks: Arc::new(Semaphore::new(MOST_HEALTH_CHECKS)),
            reflections: Arc::new(Semaphore::new(MOST_REFLECTIONS)),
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
        let label = match (method, service) {
            (Some(method), _) => method,
            (None, "grpc.health.v1.Health") => "health",
            (None, _) => "other",
        };
        let traces = self.traces.as_ref().filter(|_| method.is_some());
        let span = traces.map(|traces| traces.start(label, request.headers()));
        let mut record = Record::new(self.engine.clone(), label, span);

        let deadline =
            time_allowed(request.headers()).and_then(|allowed| Instant::now().checked_add(allowed));
        let call = self.call(label, request, &peer, &mut record);
        let outcome = match deadline {
            None => call.await,
            Some(deadline) => timeout_at(deadline, call)
                .await
                .unwrap_or_else(|_| Err(too_late())),
        };
        let response = outcome.unwrap_or_else(|error| status::status(error).into_http());
        record.note_status(response.headers());
        let interruption = match (label, deadline) {
            ("other", _) => Some(self.engine.clone().drained().boxed()),
            ("RunStream" | "Download" | "LoadStream", Some(deadline)) => {
                Some(sleep_until(deadline).map(|()| too_late()).boxed())
            }
            _ => None,
        };
        response.map(|body| Outbound::new(body, record, peer, interruption))
    }

    /// Nothing of the request's body is read until the call has been let in. `method` is its label.
    async fn call(
        &self,
        method: &str,
        mut request: Request<Incoming>,
        peer: &Peer,
        record: &mut Record,
    ) -> Result<Response<Body>> {
        let limits = self.engine.limits();
        let (places, kind, pace) = match method {
            "health" => (&self.health_checks, "health checks", Pace::Whole),
            "other" => (&self.reflections, "reflection calls", Pace::Whole),
            "RunStream" => (&self.calls, "calls", Pace::Free),
            "Upload" | "LoadStream" => (&self.calls, "calls", Pace::AfterFirst),
            _ => (&self.calls, "calls", Pace::Whole),
        };
        let is_for_anyone = !Arc::ptr_eq(places, &self.calls);
        if !is_for_anyone {
            let credentials = Credentials {
                access: self.access.clone(),
                certified: peer.certified.clone(),
                authorization: request.headers().get(AUTHORIZATION).cloned(),
            };
            request
                .extensions_mut()
                .insert((credentials.caller()?, credentials));
        }
        let place = places.clone().try_acquire_owned();
        record.place =
            Some(place.map_err(|_| error!(Overloaded, "the server has as many {kind} as it may"))?);

        let held = Held::default();
        let bypass = (method == "Upload").then(Bypass::default);
        let mut request = request.map(|body| {
            let body = Inbound::new(body, self.engine.clone(), held.clone(), pace);
            match &bypass {
                Some(bypass) => Body::new(bypass.around(body, limits.max_message_bytes)),
                None => Body::new(body),
            }
        });
        if let Some(bypass) = bypass {
            request.extensions_mut().insert(bypass);
        }
        let Ok(response) = match is_for_anyone {
            true => self.others.clone().oneshot(request).await,
            false => {
                DecodingRoom::new(limits)
                    .around(self.tensors.clone().oneshot(request))
                    .await
            }
        };
        Ok(if is_for_anyone {
            response
        } else {
            status::explain_unread_request(response)
        })
    }
}

fn too_late() -> crate::error::Error {
    error!(DeadlinePassed, "the call's deadline has passed")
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
