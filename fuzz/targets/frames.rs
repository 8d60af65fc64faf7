//! A byte that gives the length of the reads, and then the HTTP/2 frames of a connection.

#![no_main]

use http::uri::Authority;
use loona_hpack::Decoder;
use tenside::fuzzing::filter_frames;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// h2 refuses a block of more frames, and a larger table.
const MAX_CONTINUATIONS: usize = 6;
const MAX_TABLE_SIZE: usize = 4096;

/// A frame, or a whole header block with its fields taken out of the payload.
#[derive(Debug, PartialEq)]
struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
    fields: Vec<(Vec<u8>, Vec<u8>)>,
}

fn next_frame(input: &mut &[u8]) -> Option<Frame> {
    let &[l0, l1, l2, kind, flags, stream @ ..] = input.first_chunk::<9>()?;
    let len = u32::from_be_bytes([0, l0, l1, l2]) as usize;
    Some(Frame {
        kind,
        flags,
        stream: u32::from_be_bytes(stream) & (u32::MAX >> 1),
        payload: input.split_off(..9 + len)?[9..].to_vec(),
        fields: Vec::new(),
    })
}

/// `None` at the end of the input, or at anything malformed.
fn next_decoded(input: &mut &[u8], decoder: &mut Decoder) -> Option<Frame> {
    let mut frame = next_frame(input)?;
    if frame.kind != HEADERS {
        return Some(frame);
    }
    let mut payload = &frame.payload[..];
    if frame.flags & PADDED != 0 {
        let padding = usize::from(*payload.split_off_first()?);
        payload = &payload[..payload.len().checked_sub(padding)?];
    }
    let priority = payload.split_off(..if frame.flags & PRIORITY != 0 { 5 } else { 0 })?;
    let mut block = payload.to_vec();
    let mut flags = frame.flags;
    let mut continuations = std::iter::from_fn(|| next_frame(input)).take(MAX_CONTINUATIONS);
    while flags & END_HEADERS == 0 {
        let next = continuations.next()?;
        if next.kind != CONTINUATION || next.stream != frame.stream {
            return None;
        }
        block.extend(next.payload);
        flags = next.flags;
    }
    frame.fields = decoder.decode(&block).ok()?;
    frame.flags &= !(PADDED | END_HEADERS);
    frame.payload = priority.to_vec();
    Some(frame)
}

fn decode(connection: &[u8]) -> impl Iterator<Item = Frame> {
    let mut input = &connection[PREFACE.len()..];
    let mut decoder = Decoder::new();
    decoder.set_max_allowed_table_size(MAX_TABLE_SIZE);
    std::iter::from_fn(move || next_decoded(&mut input, &mut decoder))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&read_len, frames)) = bytes.split_first() else {
        return;
    };
    let sent = [PREFACE, frames].concat();
    let filtered = filter_frames(&sent, usize::MAX);
    assert_eq!(filtered, filter_frames(&sent, usize::from(read_len) + 1));

    let mut received = decode(&filtered);
    for mut expected in decode(&sent) {
        for (name, value) in &mut expected.fields {
            if name == b":authority" && Authority::try_from(&value[..]).is_err() {
                let others = value
                    .iter_mut()
                    .filter(|byte| !byte.is_ascii_alphanumeric());
                others.for_each(|byte| *byte = b'-');
                assert!(value.is_empty() || Authority::try_from(&value[..]).is_ok());
            }
        }
        assert_eq!(received.next(), Some(expected));
    }
});
