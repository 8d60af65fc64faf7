//! Changes one field of a protobuf message and mends the lengths around it. libFuzzer alone can
//! hardly make a nested number longer, since each enclosing length would have to grow with it.

use std::ops::Range;

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, encode_varint, skip_field,
};

const FLOATS: [f64; 8] = [
    0.0,
    -1.0,
    0.5,
    5e-324,
    1e19,
    f64::MAX,
    f64::INFINITY,
    f64::NAN,
];

/// For `fuzz_mutator!`. Now and then it leaves the bytes to libFuzzer, which breaks the framing too.
pub fn mutate_message(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let changed = (rng.u8(..4) > 0).then(|| change_field(&data[..size], &mut rng));
    match changed.flatten().filter(|bytes| bytes.len() <= max_size) {
        Some(bytes) => {
            data[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
}

struct Field {
    start: usize,
    kind: WireType,
    /// All that follows the key.
    value: Range<usize>,
}

fn fields_of(message: &[u8]) -> Option<Vec<Field>> {
    let (mut rest, mut fields) = (message, Vec::new());
    let position = |rest: &[u8]| message.len() - rest.len();
    while !rest.is_empty() {
        let start = position(rest);
        let (number, kind) = decode_key(&mut rest).ok()?;
        let after_key = position(rest);
        skip_field(kind, number, &mut rest, DecodeContext::default()).ok()?;
        let value = after_key..position(rest);
        fields.push(Field { start, kind, value });
    }
    Some(fields)
}

/// `None` if the bytes are not a message with a field.
fn change_field(message: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let Field { start, kind, value } = rng.choice(fields_of(message)?)?;
    let whole = start..value.end;
    let (place, new) = match (rng.u8(..16), kind) {
        (0, _) => (whole, Vec::new()),
        (1, _) => (whole.clone(), message[whole].repeat(2)),
        (_, WireType::Varint) => (value, varint(integer(rng))),
        (_, WireType::SixtyFourBit) => (value, rng.choice(FLOATS)?.to_le_bytes().into()),
        (_, WireType::LengthDelimited) => {
            let mut content = &message[value.clone()];
            decode_varint(&mut content).ok()?;
            let new = change_field(content, rng).unwrap_or_else(|| change_packed(content, rng));
            (value, [varint(new.len() as u64), new].concat())
        }
        _ => return None,
    };
    Some([&message[..place.start], &new, &message[place.end..]].concat())
}

/// Replaces or appends one of a list of integers.
fn change_packed(list: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut numbers: Vec<_> = list.split_inclusive(|&byte| byte < 0x80).collect();
    numbers.push(&[]);
    let (nth, new) = (rng.usize(..numbers.len()), varint(integer(rng)));
    numbers[nth] = &new;
    numbers.concat()
}

/// Small, or beside a power of two, and sometimes negative.
fn integer(rng: &mut Rng) -> u64 {
    let magnitude = match rng.u8(..3) {
        0 => rng.u64(..4),
        1 => rng.u64(..33),
        _ => (1 << rng.u32(..64)) - 1 + rng.u64(..3),
    };
    match rng.u8(..5) {
        0 => magnitude.wrapping_neg(),
        _ => magnitude,
    }
}

fn varint(value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(value, &mut bytes);
    bytes
}
