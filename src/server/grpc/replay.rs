//! Reads a request's body from memory, for tests and the fuzzer.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::{HeaderMap, HeaderValue};
use tenside_core::error::{Reason, Result};

use super::{Inbox, Requests};
use crate::engine::Engine;
use crate::proto::UploadRequest;
use crate::proto::upload_request::Part;
use crate::server::Config;

/// Reads bodies of messages of up to 64 KiB, with an engine but no server.
pub(crate) struct BodyReader(Arc<Engine>);

/// The chunks' bytes, joined, and why the body was refused, if it was.
type Outcome = (Vec<u8>, Option<Reason>);

impl BodyReader {
    pub(crate) fn new() -> Self {
        let flags = ["--memory-limit=16MiB", "--max-message-size=64KiB"];
        let Config(flags) = Config::from_flags(flags).expect("the flags are valid");
        let settings = flags.settings().expect("the flags are valid");
        Self(Engine::new(settings).expect("the CPU needs no driver"))
    }

    /// Reads `body` as an upload's messages, in two ways, and panics unless they agree: whole
    /// messages from one frame, and chunks as they come in frames of `frame_len` bytes.
    pub(crate) async fn read_both_ways(&self, body: &[u8], frame_len: usize) -> Outcome {
        let whole = collect(self.requests(body, usize::MAX).messages()).await;
        let in_pieces = collect(self.requests(body, frame_len).upload_messages()).await;
        assert_eq!(whole.1, in_pieces.1);
        assert_ne!(whole.1, Some(Reason::Internal));
        // The first pieces of a chunk that is cut short have already been given.
        assert!(in_pieces.0.starts_with(&whole.0));
        assert!(whole.1.is_some() || whole.0 == in_pieces.0);
        assert_eq!(self.0.transit.used(), 0, "room is still reserved");
        whole
    }

    fn requests(&self, body: &[u8], frame_len: usize) -> Requests {
        let frames = body.chunks(frame_len).map(Bytes::copy_from_slice);
        let mut headers = HeaderMap::new();
        headers.insert("grpc-encoding", HeaderValue::from_static("gzip"));
        let requests = Requests::new(Inbox::of_frames(frames), self.0.clone(), &headers);
        requests.expect("gzip is accepted")
    }
}

async fn collect(mut messages: BoxStream<'_, Result<UploadRequest>>) -> Outcome {
    let mut bytes = Vec::new();
    while let Some(message) = messages.next().await {
        match message.map(|message| message.part) {
            Ok(Some(Part::Chunk(chunk))) => bytes.extend(chunk),
            Ok(_) => {}
            Err(error) => return (bytes, Some(error.reason)),
        }
    }
    (bytes, None)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::GzEncoder;
    use prost::Message;

    use super::*;
    use crate::transport::framed;

    fn chunk(bytes: &[u8]) -> UploadRequest {
        UploadRequest {
            part: Some(Part::Chunk(Bytes::copy_from_slice(bytes))),
        }
    }

    fn compressed(message: &UploadRequest) -> Bytes {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&message.encode_to_vec()).unwrap();
        let gzip = encoder.finish().unwrap();
        [&[1][..], &(gzip.len() as u32).to_be_bytes(), &gzip]
            .concat()
            .into()
    }

    #[tokio::test]
    async fn the_chunks_are_the_same_wherever_frames_end() {
        let reader = BodyReader::new();
        // These lie around the size of a large message, where a length also gains a third byte.
        let sizes = [0, 9, 16_380, 16_381, 16_383, 16_384, 60_000];
        let chunks = sizes.map(|len| (0..len).map(|at| (at % 251) as u8).collect::<Vec<_>>());
        for encode in [framed, compressed] {
            let body = chunks
                .each_ref()
                .map(|bytes| encode(&chunk(bytes)))
                .concat();
            for frame_len in [1, 2, 7, 16_384, 70_000] {
                let outcome = reader.read_both_ways(&body, frame_len).await;
                assert!(outcome == (chunks.concat(), None), "frames of {frame_len}");
            }
        }
    }

    #[tokio::test]
    async fn a_message_that_is_cut_short_or_too_long_is_refused() {
        let reader = BodyReader::new();
        for encode in [framed, compressed] {
            let body = encode(&chunk(&[7; 20_000]));
            for len in [1, 5, 6, 9, 10, body.len() - 1] {
                let (_, reason) = reader.read_both_ways(&body[..len], 100).await;
                assert_eq!(reason, Some(Reason::InvalidRequest));
            }
            let too_long = encode(&chunk(&vec![7; 64 << 10]));
            let (_, reason) = reader.read_both_ways(&too_long, 100).await;
            assert_eq!(reason, Some(Reason::LimitExceeded));
        }
    }
}
