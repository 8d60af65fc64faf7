//! A call's reply, encoded and ready to send.

use bytes::{BufMut, Bytes};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use prost::Message;
use tenside_core::error::{Error, Result, error};
use tenside_core::memory::{LARGE_MESSAGE_BYTES, Transit};

use crate::engine::{Answer, DownloadPart};
use crate::transport::{PREFIX_BYTES, chunk_head};

pub(in crate::server) enum Reply {
    One(Outgoing),
    Stream {
        messages: BoxStream<'static, Result<Outgoing>>,
        /// Ends the stream with an error, even while nobody reads it.
        interruption: BoxFuture<'static, Error>,
    },
    /// The response of a service that tonic serves.
    Http {
        response: http::Response<tonic::body::Body>,
        interruption: BoxFuture<'static, Error>,
    },
}

/// A message with its prefix.
pub(in crate::server) enum Outgoing {
    Encoded(Bytes),
    /// A download's chunk, which is sent from its tensor's storage and so takes no memory.
    Lent {
        head: Bytes,
        chunk: Bytes,
    },
}

impl Outgoing {
    pub(in crate::server) fn encode(
        transit: &Transit,
        answer: Answer<impl Message>,
    ) -> Result<Self> {
        let Answer { message, mut room } = answer;
        let message_len = message.encoded_len();
        let len = PREFIX_BYTES + message_len;
        let stated_len = u32::try_from(message_len)
            .map_err(|_| error!(LimitExceeded, "the reply would have {len} bytes"))?;
        let write = |mut bytes: &mut [u8]| {
            bytes.put_u8(0);
            bytes.put_u32(stated_len);
            let encoded = message.encode(&mut bytes);
            encoded.map_err(|cause| error!(Internal, "cannot encode the reply: {cause}"))?;
            Ok::<_, Error>(len - bytes.len())
        };
        if len < LARGE_MESSAGE_BYTES {
            let mut bytes = vec![0; len];
            write(&mut bytes)?;
            return Ok(Self::Encoded(bytes.into()));
        }
        let mut buffer = transit.reply_buffer(room.as_mut(), len)?;
        buffer.fill(write)?;
        Ok(Self::Encoded(buffer.into_bytes()))
    }

    pub(in crate::server) fn of_download(transit: &Transit, part: DownloadPart) -> Result<Self> {
        match part {
            DownloadPart::Made(answer) => Self::encode(transit, *answer),
            DownloadPart::Lent(chunk) => Ok(Self::Lent {
                head: chunk_head(chunk.len()),
                chunk,
            }),
        }
    }
}
