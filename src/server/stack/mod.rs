//! The layers that every call passes through on its way from a connection to a service.
//!
//! [`Stack::start`] has the chain. A service that is added in [`router`] is behind all of it.

mod admission;
mod authentication;
mod check;
mod deadline;
mod router;
#[cfg(test)]
mod tests;

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::Request;
use http::request::Parts;
use tenside_core::error::Result;
use tower::{Service, ServiceBuilder};
use tracing::{Instrument, Span};

use self::admission::Admission;
use self::authentication::authenticate;
use self::check::CheckLayer;
use self::deadline::Deadline;
use self::router::Router;
use super::Error;
use super::access::Access;
use super::grpc::{Inbox, Outbox, Reply};
use super::health::Health;
use super::peer::Peer;
use super::record::Record;
use super::route::{KSERVE_SERVICE, Route, TENSOR_SERVICE};
use super::service::catch_panic;
use super::traces::Traces;
use crate::engine::Engine;

pub(super) struct Stack {
    pub(super) engine: Arc<Engine>,
    pub(super) access: Arc<Access>,
    pub(super) traces: Option<Traces>,
    admission: Admission,
    router: Router,
}

/// A call whose headers have arrived. No layer reads its body.
struct Incoming<'a> {
    route: Route,
    head: Parts,
    inbox: Inbox,
    peer: &'a Peer,
    record: &'a mut Record,
}

impl Stack {
    pub(super) fn new(
        engine: Arc<Engine>,
        access: Access,
        traces: Option<Traces>,
        health: &Health,
    ) -> Result<Self, Error> {
        Ok(Self {
            admission: Admission::new(engine.clone()),
            router: Router::new(engine.clone(), health)?,
            access: Arc::new(access),
            traces,
            engine,
        })
    }

    /// Passes a call through the layers, from top to bottom.
    ///
    /// The layers only borrow, so building the chain for each call allocates nothing. They are
    /// always ready: an overloaded server refuses calls and never queues them.
    fn start(&self, call: Incoming<'_>) -> impl Future<Output = Result<Reply>> + use<> {
        let deadline = Deadline::from_headers(&call.head.headers);
        ServiceBuilder::new()
            .map_future(move |reply| deadline.enforce(reply))
            .layer(CheckLayer(|call| {
                authenticate(&self.access, call, deadline)
            }))
            .layer(CheckLayer(|call| self.admission.admit(call)))
            .map_future(catch_panic)
            .service(&self.router)
            .call(call)
    }

    /// Serves one call, from its headers to its status. Each layer borrows the future below it, which
    /// it would otherwise copy.
    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request<RecvStream>,
        respond: SendResponse<Bytes>,
        peer: Arc<Peer>,
    ) {
        let (head, body) = request.into_parts();
        let route = Route::of(head.uri.path());
        let span = match (&self.traces, route) {
            (Some(traces), Route::Tensors(method)) => {
                traces.span(TENSOR_SERVICE, method, &head.headers)
            }
            (Some(traces), Route::KServe(method)) => {
                traces.span(KSERVE_SERVICE, method, &head.headers)
            }
            _ => Span::none(),
        };
        let mut record = Record::new(self.engine.clone(), route.label(), span.clone());
        let inbox = Inbox::new(body, peer.large_windows.clone());
        let reply = self.start(Incoming {
            route,
            head,
            inbox: inbox.clone(),
            peer: &peer,
            record: &mut record,
        });
        let reply = pin!(reply);
        let answering = pin!(Outbox::new(respond, record, peer).answer(reply));
        inbox
            .receive_during(&self.engine, answering)
            .instrument(span)
            .await;
    }
}
