//! Everything between a connection and a service: access, admission, the deadline and the record.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending, select};
use h2::RecvStream;
use h2::server::SendResponse;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, Request};
use tenside_core::error::{Result, error};
use tenside_core::memory::CallKind;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout_at};
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tower::ServiceExt;

use super::Error;
use super::access::{Access, Credentials};
use super::connection::Peer;
use super::grpc::{Inbox, Outbox, Reply, Requests};
use super::health::Health;
use super::record::Record;
use super::service::{Admitted, SERVICE_NAME, dispatch, guarded, kind_of};
use super::traces::Traces;
use crate::engine::Engine;
use crate::proto::{DESCRIPTOR_BYTES, METHODS};

/// The most that health and reflection read, which take calls from anyone.
pub(super) const SMALL_REQUEST_BYTES: usize = 4 << 10;
const MOST_HEALTH_CHECKS: usize = 4096;
/// Each may hold a few hundred KiB of replies.
const MOST_REFLECTIONS: usize = 128;

pub(super) struct Stack {
    pub(super) engine: Arc<Engine>,
    pub(super) access: Arc<Access>,
    pub(super) traces: Option<Traces>,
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
            .add_service(
                v1.accept_compressed(CompressionEncoding::Gzip)
                    .max_decoding_message_size(SMALL_REQUEST_BYTES),
            )
            .add_service(
                v1alpha
                    .accept_compressed(CompressionEncoding::Gzip)
                    .max_decoding_message_size(SMALL_REQUEST_BYTES),
            );
        let limits = engine.limits();
        Ok(Self {
            others: others.prepare(),
            calls: Arc::new(Semaphore::new(limits.max_calls)),
            health_checks: Arc::new(Semaphore::new(MOST_HEALTH_CHECKS)),
            reflections: Arc::new(Semaphore::new(MOST_REFLECTIONS)),
            access: Arc::new(access),
            traces,
            engine,
        })
    }

    /// Carries out one call, from its headers to its status.
    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request<RecvStream>,
        respond: SendResponse<Bytes>,
        peer: Arc<Peer>,
    ) {
        let (head, body) = request.into_parts();
        let route = Route::of(head.uri.path());
        let traces = self.traces.as_ref();
        let traces = traces.filter(|_| matches!(route, Route::Tensors(_)));
        let span = traces.map(|traces| traces.start(route.label(), &head.headers));
        let mut record = Record::new(self.engine.clone(), route.label(), span);
        let deadline =
            time_allowed(&head.headers).and_then(|allowed| Instant::now().checked_add(allowed));

        let inbox = Inbox::new(body, peer.large_windows.clone());
        let started = self.start(route, head, inbox.clone(), &peer, &mut record);
        let call = async {
            let call = guarded(started?);
            match deadline {
                None => call.await,
                Some(deadline) => {
                    let reply = timeout_at(deadline, call).await;
                    reply
                        .map_err(|_| too_late())?
                        .map(|reply| ending_at(deadline, reply))
                }
            }
        };
        let answering = Outbox::new(respond, record, peer).answer(call);
        inbox.receive_during(&self.engine, answering).await;
    }

    /// Nothing of the request's body is read until the call has been let in.
    fn start(
        &self,
        route: Route,
        head: Parts,
        inbox: Inbox,
        peer: &Peer,
        record: &mut Record,
    ) -> Result<BoxFuture<'static, Result<Reply>>> {
        let engine = self.engine.clone();
        let Route::Tensors(method) = route else {
            record.place = Some(self.admit(route)?);
            let body = Requests::new(inbox, engine.clone(), &head.headers)?.into_body();
            let call = self.others.clone().oneshot(Request::from_parts(head, body));
            // A health watch ends by itself, after its last status.
            let interruption = match route {
                Route::HealthCheck | Route::HealthWatch => pending().boxed(),
                _ => engine.drained().boxed(),
            };
            let reply = |Ok(response)| {
                Ok(Reply::Http {
                    response,
                    interruption,
                })
            };
            return Ok(call.map(reply).boxed());
        };
        let credentials = Credentials {
            access: self.access.clone(),
            certified: peer.certified.clone(),
            authorization: head.headers.get(AUTHORIZATION).cloned(),
        };
        let caller = credentials.caller()?;
        record.place = Some(self.admit(route)?);
        let requests = Requests::new(inbox, engine.clone(), &head.headers)?;
        let admitted = Admitted {
            engine,
            headers: head.headers,
            caller,
            credentials,
        };
        Ok(dispatch(method, admitted, requests))
    }

    /// Gives the call its place among those that may be in flight.
    fn admit(&self, route: Route) -> Result<OwnedSemaphorePermit> {
        let (places, what, kind) = match route {
            Route::Tensors(method) => (&self.calls, "calls", kind_of(method)),
            Route::HealthCheck => (&self.health_checks, "health checks", CallKind::Vital),
            Route::HealthWatch => (&self.health_checks, "health checks", CallKind::Stream),
            Route::Other => (&self.reflections, "reflection calls", CallKind::Short),
        };
        let place = places.clone().try_acquire_owned();
        let place =
            place.map_err(|_| error!(Overloaded, "the server has as many {what} as it may"))?;
        self.engine.transit.admit_call(kind)?;
        Ok(place)
    }
}

#[derive(Clone, Copy)]
enum Route {
    /// A method of `TensorService`.
    Tensors(&'static str),
    HealthCheck,
    HealthWatch,
    /// Reflection, or nothing that the server has.
    Other,
}

impl Route {
    fn of(path: &str) -> Self {
        let parts = path.trim_start_matches('/').split_once('/');
        match parts.unwrap_or_default() {
            (SERVICE_NAME, method) => {
                let known = METHODS.iter().find(|&&known| known == method);
                known.map_or(Self::Other, |&method| Self::Tensors(method))
            }
            ("grpc.health.v1.Health", "Watch") => Self::HealthWatch,
            ("grpc.health.v1.Health", _) => Self::HealthCheck,
            _ => Self::Other,
        }
    }

    /// What metrics and logs call it.
    fn label(self) -> &'static str {
        match self {
            Self::Tensors(method) => method,
            Self::HealthCheck | Self::HealthWatch => "health",
            Self::Other => "other",
        }
    }
}

/// Makes a stream of replies end at the call's deadline.
fn ending_at(deadline: Instant, reply: Reply) -> Reply {
    let Reply::Stream {
        messages,
        interruption,
    } = reply
    else {
        return reply;
    };
    let passed = sleep_until(deadline).map(|()| too_late()).boxed();
    let earlier = select(interruption, passed).map(|either| either.factor_first().0);
    Reply::Stream {
        messages,
        interruption: earlier.boxed(),
    }
}

fn too_late() -> tenside_core::error::Error {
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
