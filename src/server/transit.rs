//! The bodies of requests and replies, which count their bytes and do not wait for ever.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http_body::{Body, Frame};
use parking_lot::Mutex;
use tokio::time::Sleep;
use tonic::Status;

use super::connection::Peer;
use super::record::Record;
use super::status::status;
use crate::engine::Engine;
use crate::error::{Error, Result, error};
use crate::memory::Room;
use crate::transport::Framing;

/// Room for a call's largest request so far. tonic keeps a buffer of that size until the call ends.
pub(super) type Held = Arc<Mutex<Option<Room>>>;

/// Says why a reply must end early.
pub(super) type Interruption = BoxFuture<'static, Error>;

/// When a request's next bytes must come in time.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    /// Until its end.
    Whole,
    /// Until the end of its first message, and then within each.
    AfterFirst,
    /// Within each message.
    Free,
}

/// A request. Each message reserves its length as soon as that has come.
pub(super) struct Inbound {
    body: hyper::body::Incoming,
    engine: Arc<Engine>,
    held: Held,
    pace: Pace,
    framing: Framing,
    /// Runs from the first wait for a message.
    patience: Option<Pin<Box<Sleep>>>,
}

impl Inbound {
    pub(super) fn new(
        body: hyper::body::Incoming,
        engine: Arc<Engine>,
        held: Held,
        pace: Pace,
    ) -> Self {
        Self {
            body,
            engine,
            held,
            pace,
            framing: Framing::default(),
            patience: None,
        }
    }

    fn follow(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.engine
            .metrics
            .received_bytes
            .inc_by(bytes.len() as u64);
        while !bytes.is_empty() {
            let (taken, length) = self.framing.advance(bytes);
            bytes = &bytes[taken..];
            // tonic refuses one that is too long for good.
            if let Some(length) = length.filter(|&n| n <= self.engine.limits().max_message_bytes) {
                let mut held = self.held.lock();
                if length > held.as_ref().map_or(0, Room::bytes) {
                    *held = None;
                    *held = self.engine.transit.reserve(length)?;
                }
            }
            if self.framing.is_between_messages() && self.pace != Pace::Whole {
                (self.pace, self.patience) = (Pace::Free, None);
            }
        }
        Ok(())
    }

    fn wait(&mut self, cx: &mut Context<'_>) -> Poll<Status> {
        if self.pace == Pace::Free && self.framing.is_between_messages() {
            return Poll::Pending;
        }
        let most = self.engine.limits().stall_timeout;
        let patience = self
            .patience
            .get_or_insert_with(|| Box::pin(tokio::time::sleep(most)));
        ready!(patience.as_mut().poll(cx));
        Poll::Ready(status(error!(
            Stalled,
            "the request did not arrive whole within {most:?}"
        )))
    }
}

impl Body for Inbound {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Poll::Ready(next) = Pin::new(&mut self.body).poll_frame(cx) else {
            return self.wait(cx).map(|stalled| Some(Err(stalled)));
        };
        Poll::Ready(next.map(|frame| {
            let frame = frame.map_err(|cause| Status::from_error(cause.into()))?;
            let data = frame.data_ref().map_or(&[][..], |data| data);
            self.follow(data).map_err(status).map(|()| frame)
        }))
    }
}

/// A reply. Its call is on record until it ends, and its bytes count until they have been sent.
pub(super) struct Outbound {
    body: tonic::body::Body,
    record: Record,
    peer: Arc<Peer>,
    interruption: Option<Interruption>,
    /// tonic keeps a buffer of the largest frame's size.
    largest: Room,
}

impl Outbound {
    pub(super) fn new(
        body: tonic::body::Body,
        record: Record,
        peer: Arc<Peer>,
        interruption: Option<Interruption>,
    ) -> Self {
        let largest = record.engine().transit.charge(0);
        Self {
            body,
            record,
            peer,
            interruption,
            largest,
        }
    }

    /// Gives the trailers with which the reply ends, once it is interrupted.
    fn wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame<Bytes>, Status>> {
        let Some(interruption) = &mut self.interruption else {
            return Poll::Pending;
        };
        let (why, mut trailers) = (ready!(interruption.as_mut().poll(cx)), HeaderMap::new());
        (self.body, self.interruption) = (tonic::body::Body::empty(), None);
        Poll::Ready(
            status(why)
                .add_header(&mut trailers)
                .map(|()| Frame::trailers(trailers)),
        )
    }
}

struct Unsent {
    bytes: Bytes,
    _held: (Room, Arc<()>),
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Body for Outbound {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let next = match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(next) => next,
            Poll::Pending => Some(ready!(self.wait(cx))),
        };
        let Some(Ok(frame)) = next else {
            return Poll::Ready(next);
        };
        if let Some(trailers) = frame.trailers_ref() {
            self.record.note_status(trailers);
        }
        let size = frame.data_ref().map_or(0, Bytes::len);
        if size > self.largest.bytes() {
            self.largest = self.record.engine().transit.charge(size);
        }
        let engine = self.record.engine();
        Poll::Ready(Some(Ok(frame.map_data(|bytes| {
            engine.metrics.sent_bytes.inc_by(bytes.len() as u64);
            let _held = (engine.transit.charge(bytes.len()), self.peer.era());
            Bytes::from_owner(Unsent { bytes, _held })
        }))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
