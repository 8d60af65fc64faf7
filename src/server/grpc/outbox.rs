//! Sends a reply, no faster than its caller reads. h2 gets only what flow control lets it write, so
//! the rest can be freed if the caller stalls.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::future::{BoxFuture, poll_immediate};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use http_body_util::BodyExt;
use tenside_core::error::{Error, Result};
use tenside_core::memory::{HoldsMemory, LARGE_MESSAGE_BYTES};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Status;

use super::{Outgoing, Reply};
use crate::proto::COMMIT_TRAILER;
use crate::server::peer::Peer;
use crate::server::record::Record;
use crate::server::status::status;
use crate::transport::STREAM_WINDOW;

/// The caller has reset the stream, or has stopped reading it.
struct ClientGone;

impl From<h2::Error> for ClientGone {
    fn from(_: h2::Error) -> Self {
        Self
    }
}

/// Nothing is reserved for small messages. So a stream makes no more of them while this many frames
/// of them wait in h2 to be written.
const MAX_QUEUED_SMALL_FRAMES: usize = 2;

/// A frame of small messages, which frees its slot when h2 has written it.
struct SmallFrame {
    bytes: Bytes,
    _slot: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for SmallFrame {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The part of a large message that h2 has not taken yet.
struct Unsent {
    rest: Bytes,
    /// The length of the whole message, whose buffer `rest` keeps alive.
    message_len: usize,
    _tell_sender: DropGuard,
}

impl HoldsMemory for Unsent {
    fn held_bytes(&self) -> u64 {
        self.message_len as u64
    }
}

/// The sending side of a call. It keeps the call's [`Record`] until the reply ends.
pub(in crate::server) struct Outbox {
    respond: SendResponse<Bytes>,
    record: Record,
    peer: Arc<Peer>,
}

fn with_grpc_headers(mut response: Response<()>) -> Response<()> {
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(
        const { HeaderName::from_static("grpc-accept-encoding") },
        HeaderValue::from_static("gzip"),
    );
    response
}

fn trailers(outcome: Result<()>) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    let Err(error) = outcome else {
        trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
        return trailers;
    };
    let added = status(error).add_header(&mut trailers);
    added.expect("a status's message and details are encoded for a header");
    trailers
}

impl Outbox {
    pub(in crate::server) fn new(
        respond: SendResponse<Bytes>,
        record: Record,
        peer: Arc<Peer>,
    ) -> Self {
        Self {
            respond,
            record,
            peer,
        }
    }

    /// Runs a call and sends its reply. The call is dropped if its caller resets the stream.
    pub(in crate::server) async fn answer(
        mut self,
        call: Pin<&mut impl Future<Output = Result<Reply>>>,
    ) {
        let reply = tokio::select! {
            biased;
            _ = poll_fn(|cx| self.respond.poll_reset(cx)) => return,
            reply = call => reply,
        };
        let reply = match reply {
            Err(error) => return self.refuse(trailers(Err(error))),
            Ok(Reply::Http { response, .. })
                if response.headers().contains_key(Status::GRPC_STATUS) =>
            {
                return self.refuse(response.into_parts().0.headers);
            }
            Ok(reply) => reply,
        };
        let head = with_grpc_headers(Response::new(()));
        let Ok(stream) = self.respond.send_response(head, false) else {
            return;
        };
        let mut body = ReplyBody {
            stream,
            record: self.record,
            peer: self.peer,
        };
        let is_tenside = !matches!(reply, Reply::Http { .. });
        match body.send_reply(reply).await {
            Ok(mut trailers) => {
                if let Some(number) = body.record.engine.last_commit().filter(|_| is_tenside) {
                    trailers.insert(COMMIT_TRAILER, number.into());
                }
                body.record.note_status(&trailers);
                drop(body.stream.send_trailers(trailers));
            }
            Err(ClientGone) => body.stream.send_reset(Reason::CANCEL),
        }
    }

    /// Sends a reply that has only a status.
    fn refuse(mut self, status: HeaderMap) {
        self.record.note_status(&status);
        let mut head = Response::new(());
        *head.headers_mut() = status;
        drop(self.respond.send_response(with_grpc_headers(head), true));
    }
}

struct ReplyBody {
    stream: SendStream<Bytes>,
    record: Record,
    peer: Arc<Peer>,
}

impl ReplyBody {
    /// Sends the reply's messages, and returns the trailers that should end it. The larger futures are
    /// boxed, so that a small call does not copy them.
    async fn send_reply(&mut self, reply: Reply) -> Result<HeaderMap, ClientGone> {
        match reply {
            Reply::One(Outgoing::Encoded(mut bytes)) if bytes.len() < LARGE_MESSAGE_BYTES => {
                self.send_bytes(&mut bytes).await.map(|()| trailers(Ok(())))
            }
            Reply::One(message) => {
                let mut never = std::future::pending().boxed();
                Box::pin(self.send(message, &mut never, || ()))
                    .await
                    .map(trailers)
            }
            Reply::Stream {
                messages,
                interruption,
            } => Box::pin(self.send_stream(messages, interruption))
                .await
                .map(trailers),
            Reply::Http {
                response,
                interruption,
            } => Box::pin(self.send_http(response.into_body(), interruption)).await,
        }
    }

    async fn send_stream(
        &mut self,
        mut messages: BoxStream<'static, Result<Outgoing>>,
        mut interruption: BoxFuture<'static, Error>,
    ) -> Result<Result<()>, ClientGone> {
        let stall_timeout = self.record.engine().limits().stall_timeout;
        let frame_slots = Arc::new(Semaphore::new(MAX_QUEUED_SMALL_FRAMES));
        let mut taken_early = None;
        loop {
            let next = async {
                let slot = timeout(stall_timeout, frame_slots.clone().acquire_owned()).await;
                let slot = slot.ok().and_then(Result::ok).ok_or(ClientGone)?;
                Ok::<_, ClientGone>(match taken_early.take() {
                    Some(next) => (slot, next),
                    None => (slot, messages.next().await),
                })
            };
            let (slot, next) = tokio::select! {
                biased;
                _ = poll_fn(|cx| self.stream.poll_reset(cx)) => return Err(ClientGone),
                why = &mut interruption => return Ok(Err(why)),
                next = next => next?,
            };
            let message = match next {
                None => return Ok(Ok(())),
                Some(Err(error)) => return Ok(Err(error)),
                Some(Ok(Outgoing::Encoded(first))) if first.len() < LARGE_MESSAGE_BYTES => {
                    let mut gathered = first;
                    if frame_slots.available_permits() > 0 {
                        (gathered, taken_early) = self.gather(gathered, &mut messages).await;
                    }
                    Outgoing::Encoded(Bytes::from_owner(SmallFrame {
                        bytes: gathered,
                        _slot: slot,
                    }))
                }
                Some(Ok(message)) => message,
            };
            let stop = || messages = futures_util::stream::empty().boxed();
            if let Err(why) = self.send(message, &mut interruption, stop).await? {
                return Ok(Err(why));
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Joins small messages that are ready at the same time, so that they share a frame. Also
    /// returns the item after them, if that was ready too.
    ///
    /// Polling for a message starts its request, which then holds memory and name locks and must
    /// not be left unpolled. So this polls only while the earlier messages can be sent at once, and
    /// is called only while there is a slot for another frame.
    async fn gather(
        &mut self,
        first: Bytes,
        messages: &mut BoxStream<'static, Result<Outgoing>>,
    ) -> (Bytes, Option<Option<Result<Outgoing>>>) {
        let mut gathered = BytesMut::from(first);
        loop {
            self.stream.reserve_capacity(gathered.len());
            if self.stream.capacity() < gathered.len() {
                return (gathered.freeze(), None);
            }
            match poll_immediate(messages.next()).await {
                Some(Some(Ok(Outgoing::Encoded(next))))
                    if gathered.len() + next.len() < LARGE_MESSAGE_BYTES =>
                {
                    gathered.extend_from_slice(&next);
                }
                other => return (gathered.freeze(), other),
            }
        }
    }

    async fn send_http(
        &mut self,
        mut body: tonic::body::Body,
        mut interruption: BoxFuture<'static, Error>,
    ) -> Result<HeaderMap, ClientGone> {
        loop {
            let frame = tokio::select! {
                biased;
                _ = poll_fn(|cx| self.stream.poll_reset(cx)) => return Err(ClientGone),
                frame = body.frame() => frame,
                why = &mut interruption => return Ok(trailers(Err(why))),
            };
            match frame
                .ok_or(ClientGone)?
                .map_err(|_| ClientGone)?
                .into_data()
            {
                Ok(mut bytes) => self.send_bytes(&mut bytes).await?,
                Err(frame) => return frame.into_trailers().map_err(|_| ClientGone),
            }
        }
    }

    /// Sends a whole message, even if the call is interrupted meanwhile. In that case `stop` frees
    /// the call's resources at once, and the interruption's error is returned after the message is
    /// sent.
    async fn send(
        &mut self,
        message: Outgoing,
        interruption: &mut BoxFuture<'static, Error>,
        stop: impl FnOnce(),
    ) -> Result<Result<()>, ClientGone> {
        let (mut head, mut chunk) = match message {
            Outgoing::Encoded(bytes) => {
                let mut sending = std::pin::pin!(self.send_encoded(bytes));
                let why = tokio::select! {
                    biased;
                    sent = &mut sending => return sent.map(Ok),
                    why = interruption => why,
                };
                stop();
                return sending.await.map(|()| Err(why));
            }
            Outgoing::Lent { head, chunk } => (head, chunk),
        };
        let sending = async {
            self.send_bytes(&mut head).await?;
            self.send_bytes(&mut chunk).await
        };
        let why = tokio::select! {
            biased;
            sent = sending => return sent.map(Ok),
            why = interruption => why,
        };
        stop();
        // The rest of the chunk is copied, so that its tensor can be freed.
        let transit = &self.record.engine().transit;
        let rest = transit.message_buffer(head.len() + chunk.len());
        let mut rest = rest.map_err(|_| ClientGone)?;
        rest.append(&head);
        rest.append(&chunk);
        drop(chunk);
        self.send_encoded(rest.into_bytes()).await?;
        Ok(Err(why))
    }

    /// Sends a message. A large one is evicted if its client stalls while other calls need the
    /// memory.
    async fn send_encoded(&mut self, mut bytes: Bytes) -> Result<(), ClientGone> {
        let mut left = bytes.len();
        if left < LARGE_MESSAGE_BYTES {
            return self.send_bytes(&mut bytes).await;
        }
        let evicted = CancellationToken::new();
        let unsent = self.record.engine().transit.evictable(Unsent {
            message_len: left,
            rest: self.peer.unsent.count(bytes),
            _tell_sender: evicted.clone().drop_guard(),
        });
        while left > 0 {
            let len = evicted.run_until_cancelled(self.capacity(left)).await;
            let len = len.ok_or(ClientGone)??;
            let piece = unsent.touch(|unsent| unsent.rest.split_to(len));
            self.send_piece(piece.ok_or(ClientGone)?)?;
            left -= len;
        }
        Ok(())
    }

    /// If the future is dropped, `bytes` holds the part that was not sent.
    async fn send_bytes(&mut self, bytes: &mut Bytes) -> Result<(), ClientGone> {
        while !bytes.is_empty() {
            let len = self.capacity(bytes.len()).await?;
            self.send_piece(bytes.split_to(len))?;
        }
        Ok(())
    }

    fn send_piece(&mut self, piece: Bytes) -> Result<(), ClientGone> {
        let metrics = &self.record.engine().metrics;
        metrics.sent_bytes.inc_by(piece.len() as u64);
        Ok(self.stream.send_data(piece, false)?)
    }

    /// Waits until flow control allows some of `wanted` bytes, and returns how many.
    async fn capacity(&mut self, wanted: usize) -> Result<usize, ClientGone> {
        let stall_timeout = self.record.engine().limits().stall_timeout;
        let stream = &mut self.stream;
        stream.reserve_capacity(wanted.min(STREAM_WINDOW as usize));
        while stream.capacity() == 0 {
            let granted = timeout(stall_timeout, poll_fn(|cx| stream.poll_capacity(cx))).await;
            granted.ok().flatten().ok_or(ClientGone)??;
        }
        Ok(stream.capacity().min(wanted))
    }
}
