//! gRPC's framing: a flag and a length come before each message.

use bytes::{BufMut, Bytes, BytesMut};
use prost::Message;
use smallvec::SmallVec;

pub(crate) const PREFIX_BYTES: usize = 5;

/// Tracks the boundaries of the messages in a body.
#[derive(Default)]
pub(super) struct Framing {
    prefix: SmallVec<[u8; PREFIX_BYTES]>,
    /// The bytes still to come of the current message, once its prefix is complete.
    missing: usize,
}

impl Framing {
    pub(super) fn is_between_messages(&self) -> bool {
        self.prefix.is_empty()
    }

    /// Consumes `bytes` up to the end of the current message, and returns how many that is.
    pub(super) fn advance(&mut self, bytes: &[u8]) -> usize {
        let of_prefix = bytes.len().min(PREFIX_BYTES - self.prefix.len());
        self.prefix.extend_from_slice(&bytes[..of_prefix]);
        let [_, a, b, c, d] = self.prefix[..] else {
            return of_prefix;
        };
        let length = (of_prefix > 0).then(|| u32::from_be_bytes([a, b, c, d]) as usize);
        self.missing = length.unwrap_or(self.missing);
        let of_message = self.missing.min(bytes.len() - of_prefix);
        self.missing -= of_message;
        if self.missing == 0 {
            self.prefix.clear();
        }
        of_prefix + of_message
    }
}

/// The prefix of an uncompressed message.
pub(super) fn prefix(length: usize) -> BytesMut {
    let mut bytes = BytesMut::new();
    bytes.put_u8(0);
    bytes.put_u32(length.try_into().unwrap_or(u32::MAX));
    bytes
}

pub(crate) fn framed(message: &impl Message) -> Bytes {
    let mut bytes = prefix(message.encoded_len());
    bytes.extend(message.encode_to_vec());
    bytes.freeze()
}
