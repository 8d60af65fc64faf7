//! Reads a call's request messages. Memory for a message is reserved as soon as its length is
//! known, and the whole message must arrive within the stall timeout.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{BoxStream, try_unfold};
use futures_util::{StreamExt, TryStreamExt};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Name;
use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_core::memory::LARGE_MESSAGE_BYTES;
use tokio::time::{Instant, timeout_at};

use super::decode::{Decoded, RequestMemory, decode};
use super::gzip::inflate;
use super::inbox::{Inbox, evicted};
use crate::engine::Engine;
use crate::proto::UploadRequest;
use crate::proto::upload_request::Part;
use crate::server::status::status;
use crate::server::windows::INITIAL_STREAM_WINDOW;
use crate::transport::{PREFIX_BYTES, chunk_head_of_message};

pub(in crate::server) struct Requests {
    inbox: Inbox,
    engine: Arc<Engine>,
    may_be_gzip: bool,
    /// When the current message must have arrived. It is `None` between a stream's messages.
    deadline: Option<Instant>,
}

/// The five bytes that gRPC puts before each message.
#[derive(Clone, Copy)]
struct Prefix {
    is_compressed: bool,
    len: usize,
}

fn cut_short() -> Error {
    error!(InvalidRequest, "the request ends within a message")
}

impl Requests {
    /// Starts the stall timeout for the first message.
    pub(in crate::server) fn new(
        inbox: Inbox,
        engine: Arc<Engine>,
        headers: &HeaderMap,
    ) -> Result<Self> {
        let may_be_gzip = match headers.get("grpc-encoding") {
            None => false,
            Some(encoding) if encoding == "identity" => false,
            Some(encoding) if encoding == "gzip" => true,
            Some(encoding) => bail!(
                Unsupported,
                "requests may be compressed with gzip, not {encoding:?}"
            ),
        };
        let deadline = Some(Instant::now() + engine.limits().stall_timeout);
        Ok(Self {
            inbox,
            engine,
            may_be_gzip,
            deadline,
        })
    }

    /// Lets the first message, like a stream's later ones, start at any time.
    pub(in crate::server) fn allow_idle_start(&mut self) {
        self.deadline = None;
    }

    /// The only message of a call that takes one.
    pub(in crate::server) async fn only<T: Name + Default>(mut self) -> Result<Decoded<T>> {
        let Some(prefix) = self.read_prefix().await? else {
            bail!(InvalidRequest, "the call has no request message");
        };
        let bytes = self.read_message(prefix, &[], true).await?;
        decode(&self.engine, bytes)
    }

    /// A stream's next message, or `None` at its end.
    pub(in crate::server) async fn next<T: Name + Default>(
        &mut self,
    ) -> Result<Option<Decoded<T>>> {
        let Some(prefix) = self.read_prefix().await? else {
            return Ok(None);
        };
        let bytes = self.read_message(prefix, &[], false).await?;
        decode(&self.engine, bytes).map(Some)
    }

    /// The messages of a bulk transfer. Each one's memory stays reserved until the next is polled
    /// for.
    pub(in crate::server) fn messages<T: Name + Default + 'static>(
        self,
    ) -> BoxStream<'static, Result<T>> {
        self.inbox.widen_windows();
        let next = async |(mut requests, held): (Self, _)| {
            drop(held);
            let next = requests.next().await?;
            Ok(next.map(|(message, held)| (message, (requests, held))))
        };
        try_unfold((self, RequestMemory::default()), next).boxed()
    }

    /// An upload's messages. A large chunk is delivered as one message for each HTTP/2 frame, so it
    /// needs no buffer and is copied only once, into its tensor.
    pub(in crate::server) fn upload_messages(self) -> BoxStream<'static, Result<UploadRequest>> {
        self.inbox.widen_windows();
        let next = async |(mut requests, mut chunk_left, held): (Self, usize, _)| {
            drop(held);
            let next = requests.next_upload_message(&mut chunk_left).await?;
            Ok(next.map(|(message, held)| (message, (requests, chunk_left, held))))
        };
        try_unfold((self, 0, RequestMemory::default()), next).boxed()
    }

    async fn next_upload_message(
        &mut self,
        chunk_left: &mut usize,
    ) -> Result<Option<Decoded<UploadRequest>>> {
        if *chunk_left == 0 {
            let Some(prefix) = self.read_prefix().await? else {
                return Ok(None);
            };
            let mut start = Vec::new();
            if !prefix.is_compressed
                && prefix.len >= LARGE_MESSAGE_BYTES
                && let Some(head) = chunk_head_of_message(prefix.len)
            {
                self.read_onto(&mut start, head.len()).await?;
                if start == head {
                    *chunk_left = prefix.len - head.len();
                }
            }
            if *chunk_left == 0 {
                let bytes = self.read_message(prefix, &start, false).await?;
                return decode(&self.engine, bytes).map(Some);
            }
        }
        let piece = self.read_some(*chunk_left).await?;
        *chunk_left -= piece.len();
        if *chunk_left == 0 {
            self.deadline = None;
        }
        let part = Some(Part::Chunk(piece));
        Ok(Some((UploadRequest { part }, RequestMemory::default())))
    }

    /// The whole body, for one of tonic's services.
    pub(in crate::server) fn into_body(self) -> tonic::body::Body {
        let next = async |requests: Self| {
            let bytes = requests.read(usize::MAX).await?;
            Ok(bytes.map(|bytes| (Frame::data(bytes), requests)))
        };
        tonic::body::Body::new(StreamBody::new(try_unfold(self, next).map_err(status)))
    }

    /// Returns `None` at the body's end.
    async fn read_prefix(&mut self) -> Result<Option<Prefix>> {
        let mut prefix = [0; PREFIX_BYTES];
        let mut filled = 0;
        while filled < PREFIX_BYTES {
            let bytes = match self.read(PREFIX_BYTES - filled).await? {
                Some(bytes) => bytes,
                None if filled == 0 => return Ok(None),
                None => return Err(cut_short()),
            };
            prefix[filled..][..bytes.len()].copy_from_slice(&bytes);
            filled += bytes.len();
            let allowed = self.engine.limits().stall_timeout;
            self.deadline
                .get_or_insert_with(|| Instant::now() + allowed);
        }
        let [flag, len @ ..] = prefix;
        let is_compressed = match flag {
            0 => false,
            1 if self.may_be_gzip => true,
            1 => bail!(
                InvalidRequest,
                "a message is compressed, but the call has no grpc-encoding"
            ),
            _ => bail!(InvalidRequest, "a message starts with the flag {flag}"),
        };
        let len = u32::from_be_bytes(len) as usize;
        self.engine.limits().check_message_size(len)?;
        if len > INITIAL_STREAM_WINDOW as usize {
            self.inbox.widen_windows();
        }
        Ok(Some(Prefix { is_compressed, len }))
    }

    /// Reads the message that follows `prefix`. `start` is its first bytes, which were already
    /// read.
    async fn read_message(&mut self, prefix: Prefix, start: &[u8], is_last: bool) -> Result<Bytes> {
        let bytes = if prefix.len < LARGE_MESSAGE_BYTES {
            let mut bytes = start.to_vec();
            self.read_onto(&mut bytes, prefix.len - start.len()).await?;
            self.finish_message(is_last).await?;
            bytes.into()
        } else {
            Box::pin(self.read_large_message(prefix.len, start, is_last)).await?
        };
        match prefix.is_compressed {
            true => Box::pin(inflate(&self.engine, bytes)).await,
            false => Ok(bytes),
        }
    }

    async fn read_large_message(
        &mut self,
        len: usize,
        start: &[u8],
        is_last: bool,
    ) -> Result<Bytes> {
        let mut buffer = self.engine.transit.message_buffer(len)?;
        buffer.append(start);
        let mut missing = buffer.missing();
        let buffer = self.engine.transit.evictable(buffer);
        while missing > 0 {
            let bytes = self.read_some(missing).await?;
            missing -= bytes.len();
            let appended = buffer.touch(|buffer| buffer.append(&bytes));
            appended.ok_or_else(evicted)?;
        }
        self.finish_message(is_last).await?;
        Ok(buffer.into_inner().ok_or_else(evicted)?.into_bytes())
    }

    async fn finish_message(&mut self, is_last: bool) -> Result<()> {
        ensure!(
            !is_last || self.read(1).await?.is_none(),
            InvalidRequest,
            "the call takes only one request message"
        );
        self.deadline = None;
        Ok(())
    }

    /// Appends exactly `len` bytes.
    async fn read_onto(&self, bytes: &mut Vec<u8>, len: usize) -> Result<()> {
        let end = bytes.len() + len;
        bytes.reserve_exact(len);
        while bytes.len() < end {
            let piece = self.read_some(end - bytes.len()).await?;
            bytes.extend_from_slice(&piece);
        }
        Ok(())
    }

    async fn read_some(&self, max_len: usize) -> Result<Bytes> {
        self.read(max_len).await?.ok_or_else(cut_short)
    }

    async fn read(&self, max_len: usize) -> Result<Option<Bytes>> {
        let Some(deadline) = self.deadline else {
            return self.inbox.read(max_len).await;
        };
        let read = timeout_at(deadline, self.inbox.read(max_len)).await;
        read.unwrap_or_else(|_| {
            let allowed = self.engine.limits().stall_timeout;
            bail!(
                Stalled,
                "the request did not arrive whole within {allowed:?}"
            )
        })
    }
}
