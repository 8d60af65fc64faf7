//! Lets the chunks of Upload and Download bypass protobuf's encoder and decoder, whose copies would
//! take a third of a transfer's time. The bytes on the wire are the same.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame};
use parking_lot::Mutex;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};

use super::framing::{Framing, PREFIX_BYTES, prefix};

/// The field number of `chunk`, in both `UploadRequest` and `DownloadResponse`.
const CHUNK_FIELD: u32 = 2;
/// Smaller chunks gain nothing from the bypass, and go through tonic.
const MIN_DIVERTED_BYTES: usize = 64 << 10;
const EMPTY_MESSAGE: &[u8] = &[0; PREFIX_BYTES];

/// The bytes that precede a chunk of `len` bytes in a message with no other field: gRPC's prefix,
/// and the field's key and length.
pub(crate) fn chunk_head(len: usize) -> Bytes {
    let mut head = prefix(1 + encoded_len_varint(len as u64) + len);
    encode_key(CHUNK_FIELD, WireType::LengthDelimited, &mut head);
    encode_varint(len as u64, &mut head);
    head.freeze()
}

/// The [`chunk_head`], less gRPC's prefix, of a message of `message_len` bytes that has only a chunk.
pub(crate) fn chunk_head_of_message(message_len: usize) -> Option<Bytes> {
    // A key of one byte comes before a length of one to five.
    let chunk_lens = (2..=6).filter_map(|head_len| message_len.checked_sub(head_len));
    let mut heads = chunk_lens.map(|len| (chunk_head(len).slice(PREFIX_BYTES..), len));
    let (head, _) = heads.find(|(head, len)| head.len() + len == message_len)?;
    Some(head)
}

/// If `bytes` starts with a [`chunk_head`], returns the lengths of the head and of its chunk.
fn read_chunk_head(bytes: &[u8]) -> Option<(usize, usize)> {
    let len = prost::decode_length_delimiter(bytes.get(PREFIX_BYTES + 1..)?).ok()?;
    let head = u32::try_from(len).ok().map(|_| chunk_head(len))?;
    bytes.starts_with(&head).then_some((head.len(), len))
}

/// Holds a piece of a chunk while tonic decodes an empty message in its place. One slot is enough,
/// because tonic polls a body only when it has no message left.
#[derive(Clone, Default)]
pub(crate) struct Bypass(Arc<Mutex<Option<Bytes>>>);

impl Bypass {
    /// Wraps a body. A message longer than `max_bytes` is passed to tonic, which refuses it.
    pub(crate) fn around<B>(&self, body: B, max_bytes: usize) -> Diverting<B> {
        Diverting {
            body,
            bypass: self.clone(),
            max_bytes,
            unread: Bytes::new(),
            framing: Framing::default(),
            missing: 0,
        }
    }

    /// The piece that the last decoded message stands for, if it bypassed tonic.
    pub(crate) fn take(&self) -> Option<Bytes> {
        self.0.lock().take()
    }
}

/// A body that diverts each piece of a large chunk to its [`Bypass`] as it arrives, and gives tonic
/// an empty message instead.
pub(crate) struct Diverting<B> {
    body: B,
    bypass: Bypass,
    max_bytes: usize,
    unread: Bytes,
    /// Tracks the messages that are passed to tonic.
    framing: Framing,
    /// The bytes still to come of the chunk that is being diverted.
    missing: usize,
}

impl<B> Diverting<B> {
    /// Consumes some of the unread bytes, and returns what tonic should see in their place.
    fn next(&mut self) -> Option<Bytes> {
        if self.missing == 0
            && self.framing.is_between_messages()
            && let Some((head, len)) = read_chunk_head(&self.unread)
            && len >= MIN_DIVERTED_BYTES
            && head + len - PREFIX_BYTES <= self.max_bytes
        {
            self.unread.advance(head);
            self.missing = len;
        }
        if self.unread.is_empty() {
            return None;
        } else if self.missing == 0 {
            let taken = self.framing.advance(&self.unread);
            return Some(self.unread.split_to(taken));
        }
        let piece = self.unread.split_to(self.missing.min(self.unread.len()));
        self.missing -= piece.len();
        *self.bypass.0.lock() = Some(piece);
        Some(Bytes::from_static(EMPTY_MESSAGE))
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Diverting<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        loop {
            if let Some(bytes) = self.next() {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
            // An empty slice would still keep its frame's buffer.
            self.unread = Bytes::new();
            match ready!(Pin::new(&mut self.body).poll_frame(cx)?).map(Frame::into_data) {
                Some(Ok(bytes)) => self.unread = bytes,
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                // Part of a prefix shows tonic that the body ended within a message.
                None if std::mem::take(&mut self.missing) > 0 => {
                    self.unread = Bytes::from_static(&[0]);
                }
                None => return Poll::Ready(None),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::StreamBody;
    use tonic::codec::BufferSettings;
    use tonic::{Status, Streaming};
    use tonic_prost::ProstDecoder;

    use super::*;
    use crate::proto::upload_request::Part;
    use crate::proto::{DownloadResponse, UploadRequest};
    use crate::transport::framed;

    fn message(chunk: &[u8]) -> DownloadResponse {
        DownloadResponse {
            chunk: Bytes::copy_from_slice(chunk),
            ..DownloadResponse::default()
        }
    }

    /// The chunks' bytes, and how many of them went around tonic.
    async fn receive(
        wire: &[u8],
        frame: usize,
        max_bytes: usize,
    ) -> Result<(Vec<u8>, usize), Status> {
        let frames = wire.chunks(frame).map(Bytes::copy_from_slice);
        let frames: Vec<Result<_, Status>> = frames.map(Frame::data).map(Ok).collect();
        let bypass = Bypass::default();
        let body = bypass.around(StreamBody::new(stream::iter(frames)), max_bytes);
        let decoder = ProstDecoder::<DownloadResponse>::new(BufferSettings::default());
        let mut messages = Streaming::new_request(decoder, body, None, Some(max_bytes));
        let mut bytes = Vec::new();
        let mut diverted = 0;
        while let Some(message) = messages.message().await? {
            let piece = bypass.take();
            diverted += piece.as_ref().map_or(0, Bytes::len);
            bytes.extend(piece.unwrap_or(message.chunk));
        }
        Ok((bytes, diverted))
    }

    #[test]
    fn a_head_and_its_chunk_are_what_prost_writes() {
        for len in [1, 127, 128, 16_384, 3 << 20] {
            let chunk = vec![7; len];
            let ours = [&chunk_head(len)[..], &chunk].concat();
            assert_eq!(ours, framed(&message(&chunk)));
            let head = chunk_head_of_message(ours.len() - PREFIX_BYTES).unwrap();
            assert_eq!(head, ours[PREFIX_BYTES..ours.len() - len]);
            let part = Some(Part::Chunk(chunk.into()));
            assert_eq!(ours, framed(&UploadRequest { part }));
        }
    }

    #[tokio::test]
    async fn the_bytes_are_the_same_wherever_frames_end() {
        // Contents that look like heads must not be taken for them.
        let lookalikes = chunk_head(MIN_DIVERTED_BYTES).to_vec().into_iter().cycle();
        let sizes = [
            MIN_DIVERTED_BYTES,
            0,
            9,
            70_001,
            MIN_DIVERTED_BYTES - 1,
            200_000,
        ];
        let chunks = sizes.map(|len| lookalikes.clone().take(len).collect::<Vec<_>>());
        let wire = chunks
            .each_ref()
            .map(|chunk| framed(&message(chunk)))
            .concat();
        let around_a_head = MIN_DIVERTED_BYTES..MIN_DIVERTED_BYTES + 50;
        for frame in (1..12).chain([16_384, 30_000]).chain(around_a_head) {
            let (bytes, _) = receive(&wire, frame, 1 << 20).await.unwrap();
            assert!(bytes == chunks.concat(), "frames of {frame}");
        }
        let (_, diverted) = receive(&wire, wire.len(), 1 << 20).await.unwrap();
        assert_eq!(diverted, MIN_DIVERTED_BYTES + 70_001 + 200_000);
    }

    #[tokio::test]
    async fn a_chunk_that_is_too_long_or_cut_short_is_refused() {
        let wire = framed(&message(&vec![1; 100_000]));
        let length = wire.len() - PREFIX_BYTES;
        assert!(receive(&wire, wire.len(), length).await.is_ok());
        assert!(receive(&wire, wire.len(), length - 1).await.is_err());
        assert!(receive(&wire[..90_000], 50_000, length).await.is_err());
    }
}
