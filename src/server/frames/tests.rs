//! Checks the filter's output with an independent HPACK decoder, and with hyper itself.

use std::convert::Infallible;
use std::pin::pin;
use std::task::Waker;

use fastrand::Rng;
use http::uri::Authority;
use hyper_util::rt::{TokioExecutor, TokioIo};
use loona_hpack::encoder::encode_integer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::frame::*;
use super::scanner::PREFACE;
use super::*;

const DATA: u8 = 0;
const SETTINGS: u8 = 4;
const END_STREAM: u8 = 0x01;

const AUTHORITIES: [&[u8]; 7] = [
    b"localhost:50051",
    b"[::1]:80",
    b"run%2Ftenside%2Fgrpc.sock",
    b"/run/tenside/grpc.sock",
    b"10.0.0.1:1,10.0.0.2:2",
    "/tmp/\u{30bd}\u{30b1}\u{30c3}\u{30c8} 1".as_bytes(),
    &[b'/'; 300],
];

type Field = (Vec<u8>, Vec<u8>);

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let head = Head {
        payload_len: payload.len(),
        kind,
        flags,
        stream,
    };
    let mut bytes = Vec::new();
    head.write(&mut bytes);
    bytes.extend_from_slice(payload);
    bytes
}

fn integer(pattern: u8, prefix_bits: u8, value: usize) -> Vec<u8> {
    let mut bytes = encode_integer(value, prefix_bits);
    bytes[0] |= pattern;
    bytes
}

fn string(text: &[u8], is_huffman: bool) -> Vec<u8> {
    if !is_huffman {
        return [&integer(0, 7, text.len()), text].concat();
    }
    let mut coded = Vec::new();
    httlib_huffman::encode(text, &mut coded).unwrap();
    [integer(0x80, 7, coded.len()), coded].concat()
}

/// The fields of `POST http://AUTHORITY/`.
fn request(authority: &[u8]) -> Vec<u8> {
    [&[0x83, 0x86, 0x84, 0x01], &string(authority, false)[..]].concat()
}

/// A socket that gives at most `read_len` bytes to each read.
struct Trickle<'a> {
    bytes: &'a [u8],
    read_len: usize,
}

impl AsyncRead for Trickle<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let len = self.read_len.min(self.bytes.len()).min(buffer.remaining());
        buffer.put_slice(self.bytes.split_off(..len).unwrap());
        Poll::Ready(Ok(()))
    }
}

struct Filtered {
    bytes: Vec<u8>,
    /// The most that the filter held between two reads.
    max_held: usize,
}

fn filter(bytes: &[u8], read_len: usize) -> Filtered {
    let (mut filter, budget) = FrameFilter::new(Trickle { bytes, read_len });
    let reading = pin!(async {
        let mut filtered = Filtered {
            bytes: Vec::new(),
            max_held: 0,
        };
        let mut buffer = vec![0; 1 << 14];
        while let len @ 1.. = filter.read(&mut buffer).await.unwrap() {
            filtered.bytes.extend_from_slice(&buffer[..len]);
            let held = filter.scanned.len() + filter.unscanned.len();
            filtered.max_held = filtered.max_held.max(held);
        }
        filtered
    });
    let mut reading = pin!(budget.drive(reading));
    let mut context = Context::from_waker(Waker::noop());
    loop {
        if let Poll::Ready(filtered) = reading.as_mut().poll(&mut context) {
            return filtered;
        }
    }
}

/// A client that draws its fields, and among all the ways in which HTTP/2 lets it send them.
struct RandomClient {
    rng: Rng,
    /// Has decoded all that was sent, and so knows which indices exist.
    table: loona_hpack::Decoder<'static>,
}

impl RandomClient {
    /// An index of the static table or of the dynamic one.
    fn index(&mut self) -> usize {
        loop {
            let index = match self.rng.bool() {
                true => self.rng.usize(62..70),
                false => self.rng.usize(1..190),
            };
            if self.table.decode(&integer(0x80, 7, index)).is_ok() {
                return index;
            }
        }
    }

    fn field(&mut self) -> Vec<u8> {
        let (pattern, prefix_bits) = match self.rng.u8(..5) {
            0 => return integer(0x80, 7, self.index()),
            1 => (0x00, 4),
            2 => (0x10, 4),
            _ => (0x40, 6),
        };
        let name = match self.rng.u8(..6) {
            0 => [vec![pattern], string(b":authority", self.rng.bool())].concat(),
            1 => [vec![pattern], string(b"x-path", self.rng.bool())].concat(),
            2 => integer(pattern, prefix_bits, 1),
            _ => integer(pattern, prefix_bits, self.index()),
        };
        let value: Vec<u8> = match self.rng.u8(..40) {
            0 => vec![b'/'; 5000],
            1..10 => (0..self.rng.u8(1..)).map(|_| self.rng.u8(..)).collect(),
            _ => self.rng.choice(AUTHORITIES).unwrap().to_vec(),
        };
        [name, string(&value, self.rng.bool())].concat()
    }

    fn block(&mut self) -> Vec<u8> {
        let mut block = Vec::new();
        if self.rng.u8(..8) == 0 {
            block = integer(0x20, 5, self.rng.usize(..=4096));
        }
        // The decoder refuses a block that ends with a change of size.
        block.push(0x83);
        self.table.decode(&block).unwrap();
        for _ in 0..self.rng.u8(..8) {
            let field = self.field();
            self.table.decode(&field).unwrap();
            block.extend(field);
        }
        block
    }

    fn call(&mut self, stream: u32) -> Vec<u8> {
        let block = self.block();
        let mut rest = &block[..];
        let mut pieces = Vec::new();
        for _ in 0..self.rng.u8(..4) {
            pieces.push(rest.split_off(..self.rng.usize(..=rest.len())).unwrap());
        }
        pieces.push(rest);

        let mut flags = self.rng.u8(..) & (END_STREAM | PADDED | PRIORITY);
        let mut payload = pieces[0].to_vec();
        if flags & PRIORITY != 0 {
            payload.splice(..0, [0x80, 0, 0, 0, self.rng.u8(..)]);
        }
        if flags & PADDED != 0 {
            let padding = self.rng.u8(..);
            payload.insert(0, padding);
            payload.resize(payload.len() + usize::from(padding), 0);
        }
        let mut kind = HEADERS;
        let mut frames = Vec::new();
        for piece in &pieces[1..] {
            frames.extend(frame(kind, flags, stream, &payload));
            kind = CONTINUATION;
            flags = 0;
            payload = piece.to_vec();
        }
        frames.extend(frame(kind, flags | END_HEADERS, stream, &payload));
        // Data that looks like a header block must not be taken for one.
        let data = frame(HEADERS, END_HEADERS, stream, &request(b"/"));
        frames.extend(frame(DATA, 0, stream, &data));
        frames.extend(frame(RST_STREAM, 0, stream, &[0, 0, 0, 8]));
        frames
    }
}

/// What a server learns from a header block or from another frame.
#[derive(Debug, PartialEq)]
struct Event {
    kind: u8,
    flags: u8,
    stream: u32,
    /// A header block's priority, or another frame's payload.
    bytes: Vec<u8>,
    fields: Vec<Field>,
}

fn decode(connection: &[u8]) -> Vec<Event> {
    let mut input = connection.strip_prefix(PREFACE).unwrap();
    let mut decoder = loona_hpack::Decoder::new();
    let mut events: Vec<Event> = Vec::new();
    let mut block = Vec::new();
    while let Some(head) = Head::parse(input) {
        let mut payload = &input.split_off(..head.frame_len()).unwrap()[HEAD_LEN..];
        if head.flags & PADDED != 0 {
            payload = &payload[1..payload.len() - usize::from(payload[0])];
        }
        let kept = match head.kind {
            HEADERS if head.flags & PRIORITY != 0 => 5,
            HEADERS | CONTINUATION => 0,
            _ => payload.len(),
        };
        block.extend_from_slice(&payload[kept..]);
        if head.kind != CONTINUATION {
            events.push(Event {
                kind: head.kind,
                flags: head.flags & !(PADDED | END_HEADERS),
                stream: head.stream,
                bytes: payload[..kept].to_vec(),
                fields: Vec::new(),
            });
        }
        if head.flags & END_HEADERS != 0 {
            events.last_mut().unwrap().fields = decoder.decode(&block).unwrap();
            block.clear();
        }
    }
    assert!(input.is_empty());
    events
}

#[test]
fn only_invalid_authorities_change_however_they_are_coded_and_split() {
    let mut replaced = 0;
    for seed in 0..12 {
        let mut client = RandomClient {
            rng: Rng::with_seed(seed),
            table: loona_hpack::Decoder::new(),
        };
        let mut sent = PREFACE.to_vec();
        for call in 0..50 {
            sent.extend(client.call(2 * call + 1));
        }
        let mut expected = decode(&sent);
        for (name, value) in expected.iter_mut().flat_map(|event| &mut event.fields) {
            if name == b":authority" && Authority::try_from(&value[..]).is_err() {
                let others = value
                    .iter_mut()
                    .filter(|byte| !byte.is_ascii_alphanumeric());
                others.for_each(|byte| *byte = b'-');
                replaced += usize::from(Authority::try_from(&value[..]).is_ok());
            }
        }
        let whole = filter(&sent, usize::MAX).bytes;
        assert!(decode(&whole) == expected, "seed {seed}");
        for read_len in [1, 7, 100] {
            let split = filter(&sent, read_len).bytes;
            assert!(split == whole, "seed {seed}, reads of {read_len}");
        }
    }
    assert!(replaced > 500, "{replaced}");
}

#[test]
fn every_pair_of_bytes_is_read_from_its_huffman_code() {
    let mut reader = hpack::FieldReader::default();
    for pair in (0..=u16::MAX).map(u16::to_be_bytes) {
        let block = [vec![0x01], string(&pair, true)].concat();
        let mut found = Vec::new();
        let read =
            reader.find_authorities(&block, |span, value| found.push((span, value.to_vec())));
        assert!(read.is_ok());
        assert_eq!(found, [(1..block.len(), pair.to_vec())]);
    }
}

#[test]
fn valid_calls_pass_without_being_copied() {
    let mut sent = PREFACE.to_vec();
    sent.extend(frame(HEADERS, END_HEADERS, 1, &request(b"localhost")));
    for _ in 0..100 {
        sent.extend(frame(DATA, 0, 1, &[7; (1 << 14) - 10]));
    }
    let filtered = filter(&sent, usize::MAX);
    assert!(filtered.bytes == sent);
    assert!(filtered.max_held < HEAD_LEN, "{}", filtered.max_held);
}

#[test]
fn a_replacement_that_outgrows_a_frame_is_continued() {
    let block = [vec![0x01], string(&[b'/'; 20_000], true)].concat();
    let sent = [PREFACE, &frame(HEADERS, END_HEADERS, 1, &block)].concat();
    let received = filter(&sent, usize::MAX).bytes;
    let first = Head::parse(&received[PREFACE.len()..]).unwrap();
    assert_eq!(first.payload_len, 1 << 14);
    assert!(decode(&received)[0].fields == [(b":authority".to_vec(), vec![b'-'; 20_000])]);
}

#[test]
fn what_cannot_be_read_passes_unchanged_for_h2_to_refuse() {
    let call = request(b"/");
    let whole = |block: &[u8]| frame(HEADERS, END_HEADERS, 1, &[&call, block].concat());
    let open = frame(HEADERS, 0, 1, &call);
    let cases = [
        // A cut string, an index past the table, a table too large, an endless integer, a bad code.
        whole(&[0x01, 5, b'a']),
        whole(&[0x7e, 1, b'a']),
        whole(&integer(0x20, 5, 4097)),
        whole(&[0xff; 9]),
        whole(&[0x01, 0x84, 0xff, 0xff, 0xff, 0xff]),
        frame(HEADERS, END_HEADERS | PADDED, 1, &[200, 0x83]),
        frame(HEADERS, END_HEADERS | PRIORITY, 1, &[0x83]),
        [open.clone(), frame(DATA, END_HEADERS, 1, &[])].concat(),
        [open.clone(), frame(CONTINUATION, END_HEADERS, 3, &[])].concat(),
        [open.clone(), frame(CONTINUATION, 0, 1, &[]).repeat(9999)].concat(),
        [open, frame(CONTINUATION, 0, 1, &[0x83; 9999]).repeat(99)].concat(),
        whole(&[0x83; MAX_BLOCK_BYTES]),
    ];
    for (index, case) in cases.iter().enumerate() {
        let sent = [PREFACE, case, &whole(&[])].concat();
        let filtered = filter(&sent, 1000);
        assert!(filtered.bytes == sent, "case {index}");
        assert!(filtered.max_held <= MAX_BLOCK_BYTES, "case {index}");
    }
}

#[test]
fn other_protocols_and_cut_frames_pass_unchanged() {
    let call = frame(HEADERS, END_HEADERS, 1, &request(b"/"));
    let http1 = [b"POST / HTTP/1.1\r\n\r\n12345", &call[..]].concat();
    assert_eq!(filter(&http1, 1).bytes, http1);
    for len in 0..call.len() {
        let cut = [PREFACE, &call[..len]].concat();
        assert_eq!(filter(&cut, 3).bytes, cut);
    }
}

#[tokio::test]
async fn hyper_serves_the_call_behind_a_backlog_of_resets() {
    const RESETS: u32 = 5000;
    let mut sent = [PREFACE, &frame(SETTINGS, 0, 0, &[])].concat();
    for stream in (0..RESETS).map(|call| 2 * call + 1) {
        sent.extend(frame(HEADERS, END_HEADERS, stream, &request(b"reset")));
        sent.extend(frame(RST_STREAM, 0, stream, &[0, 0, 0, 8]));
    }
    let last = request(b"/run/a.sock");
    sent.extend(frame(HEADERS, END_HEADERS, 2 * RESETS + 1, &last));
    let (mut client, socket) = tokio::io::duplex(sent.len());
    client.write_all(&sent).await.unwrap();

    let (sender, mut authorities) = tokio::sync::mpsc::unbounded_channel();
    let service = hyper::service::service_fn(move |request: http::Request<_>| {
        sender.send(request.uri().authority().cloned()).unwrap();
        async { Ok::<_, Infallible>(http::Response::new(String::new())) }
    });
    let (socket, budget) = FrameFilter::new(socket);
    let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
        .serve_connection(TokioIo::new(socket), service);
    let connection = pin!(connection);
    tokio::select! {
        outcome = budget.drive(connection) => panic!("the connection ended: {outcome:?}"),
        () = async { while authorities.recv().await.flatten().unwrap() != "-run-a-sock" {} } => {}
    }
}
