//! The layout of HTTP/2 frames, and of the header blocks that they carry (RFC 9113, sections 4 and 6).

use std::borrow::Cow;

pub(super) const HEAD_LEN: usize = 9;

pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const CONTINUATION: u8 = 9;

pub(super) const END_HEADERS: u8 = 0x04;
pub(super) const PADDED: u8 = 0x08;
pub(super) const PRIORITY: u8 = 0x20;

const PRIORITY_LEN: usize = 5;
/// The longest payload that every HTTP/2 peer takes.
const MAX_PAYLOAD_LEN: usize = 16 << 10;
/// The limit on the bytes buffered for one header block. h2 refuses a header list a quarter this
/// size.
pub(super) const MAX_BLOCK_BYTES: usize = 64 << 10;
/// The limit on the frames of one header block. h2 refuses half as many.
const MAX_BLOCK_FRAMES: usize = 16;

/// The nine bytes that start a frame.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub(super) payload_len: usize,
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) stream: u32,
}

impl Head {
    /// `None` if `bytes` is too short.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let &[l0, l1, l2, kind, flags, stream @ ..] = bytes.first_chunk::<HEAD_LEN>()?;
        Some(Self {
            payload_len: u32::from_be_bytes([0, l0, l1, l2]) as usize,
            kind,
            flags,
            // The first bit is reserved.
            stream: u32::from_be_bytes(stream) & (u32::MAX >> 1),
        })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&(self.payload_len as u32).to_be_bytes()[1..]);
        out.extend_from_slice(&[self.kind, self.flags]);
        out.extend_from_slice(&self.stream.to_be_bytes());
    }

    pub(super) fn frame_len(&self) -> usize {
        HEAD_LEN + self.payload_len
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// Why a header block could not be parsed.
pub(super) enum BlockError {
    /// At least this many more bytes are needed.
    Incomplete { missing: usize },
    /// The frames break HTTP/2's rules, or are too large to hold.
    Refused,
}

/// A HEADERS frame and its CONTINUATION frames.
pub(super) struct HeaderBlock<'a> {
    /// The head of the HEADERS frame.
    head: Head,
    priority: &'a [u8],
    /// The HPACK bytes of all the frames.
    pub(super) fields: Cow<'a, [u8]>,
    /// The length of all the frames.
    pub(super) wire_len: usize,
}

impl<'a> HeaderBlock<'a> {
    /// `bytes` starts with the HEADERS frame whose head is `head`.
    pub(super) fn parse(head: Head, bytes: &'a [u8]) -> Result<Self, BlockError> {
        let wire_len = measure_block(head, bytes)?;
        let payload = &bytes[HEAD_LEN..head.frame_len()];
        let (priority, first) = split_payload(head, payload).ok_or(BlockError::Refused)?;
        let mut fields = Cow::Borrowed(first);
        let mut rest = &bytes[head.frame_len()..wire_len];
        while let Some(next) = Head::parse(rest) {
            let (frame, after) = rest.split_at(next.frame_len());
            fields.to_mut().extend_from_slice(&frame[HEAD_LEN..]);
            rest = after;
        }
        Ok(Self {
            head,
            priority,
            fields,
            wire_len,
        })
    }

    /// Frames like this block's, but with other HPACK bytes and no padding.
    pub(super) fn frames_with(&self, fields: &[u8]) -> Vec<u8> {
        let payload = [self.priority, fields].concat();
        let count = payload.len().div_ceil(MAX_PAYLOAD_LEN);
        let mut frames = Vec::with_capacity(payload.len() + count * HEAD_LEN);
        let mut head = self.head;
        head.flags &= !(PADDED | END_HEADERS);
        for (index, piece) in payload.chunks(MAX_PAYLOAD_LEN).enumerate() {
            if index > 0 {
                head.kind = CONTINUATION;
                head.flags = 0;
            }
            if index + 1 == count {
                head.flags |= END_HEADERS;
            }
            head.payload_len = piece.len();
            head.write(&mut frames);
            frames.extend_from_slice(piece);
        }
        frames
    }
}

/// The length of a block's frames, if they are all in `bytes`.
fn measure_block(first: Head, bytes: &[u8]) -> Result<usize, BlockError> {
    let incomplete = |needed: usize| BlockError::Incomplete {
        missing: needed - bytes.len(),
    };
    let mut head = first;
    let mut end = 0;
    for _ in 0..MAX_BLOCK_FRAMES {
        end += head.frame_len();
        if end > MAX_BLOCK_BYTES {
            break;
        }
        let rest = bytes.get(end..).ok_or_else(|| incomplete(end))?;
        if head.has(END_HEADERS) {
            return Ok(end);
        }
        head = Head::parse(rest).ok_or_else(|| incomplete(end + HEAD_LEN))?;
        if head.kind != CONTINUATION || head.stream != first.stream {
            break;
        }
    }
    Err(BlockError::Refused)
}

/// Splits a HEADERS frame's payload into its priority and its HPACK bytes, and drops its padding.
fn split_payload(head: Head, mut payload: &[u8]) -> Option<(&[u8], &[u8])> {
    if head.has(PADDED) {
        let (&padding, rest) = payload.split_first()?;
        payload = &rest[..rest.len().checked_sub(padding.into())?];
    }
    payload.split_at_checked(if head.has(PRIORITY) { PRIORITY_LEN } else { 0 })
}
