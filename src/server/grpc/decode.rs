//! Decodes a request, after estimating its weight: the memory that it will take once decoded.
//!
//! prost allocates every repeated element before anything can count them, and two bytes on the wire
//! are enough for a whole empty step.

use bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{DecodeError, Name};
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::{LARGE_MESSAGE_BYTES, Reservation};

use crate::engine::Engine;
use crate::proto::{Step, descriptor};

/// Roughly what an element of a list or a map takes, unless it is a step, a string or a number.
const ELEMENT_BYTES: usize = 128;
/// The same in a KServe request, whose tensors each have eight lists and a map of their own.
const KSERVE_ELEMENT_BYTES: usize = 1024;

/// The memory that a decoded request holds, until this drops.
#[derive(Default)]
pub(in crate::server) struct RequestMemory {
    /// The request's `bytes` fields are slices of the encoded message, which has its own
    /// reservation.
    message_len: usize,
    lists: Option<Reservation>,
}

impl RequestMemory {
    /// Records in an error how much memory this request holds, which decides whether a retry can
    /// help.
    pub(in crate::server) fn note_in(&self, error: Error) -> Error {
        let lists = self.lists.as_ref().map_or(0, Reservation::bytes);
        error.while_holding(self.message_len as u64 + lists)
    }
}

pub(in crate::server) type Decoded<Request> = (Request, RequestMemory);

pub(super) fn decode<Request: Name + Default>(
    engine: &Engine,
    bytes: Bytes,
) -> Result<Decoded<Request>> {
    if bytes.len() < LARGE_MESSAGE_BYTES {
        return Ok((
            Request::decode(bytes).map_err(malformed::<Request>)?,
            RequestMemory::default(),
        ));
    }
    let limits = engine.limits();
    let max_weight = 2 * limits.max_message_bytes + 2 * limits.max_steps * size_of::<Step>();
    // A list grows by doubling, and its old and new blocks are both held while it does.
    let reserve = |weight: usize| engine.transit.reserve_working(2 * weight);
    let mut held = RequestMemory {
        message_len: bytes.len(),
        lists: None,
    };
    let decoded = decode_within(bytes, max_weight, reserve);
    let (request, mut reservation) = decoded.map_err(|error| held.note_in(error))?;
    // From here on, the lists' memory is measured as heap overhead. Half of the reservation stays,
    // for the copies that the call makes of them.
    drop(reservation.split_off(reservation.bytes() / 2));
    held.lists = Some(reservation);
    Ok((request, held))
}

fn malformed<Request: Name>(cause: DecodeError) -> Error {
    let name = Request::NAME;
    error!(InvalidRequest, "the bytes are not a {name}: {cause}")
}

/// Decodes a request, unless its lists and maps would take more than `max_weight` bytes, or `reserve`
/// refuses their weight.
pub(crate) fn decode_within<Request: Name + Default, Room>(
    bytes: Bytes,
    max_weight: usize,
    reserve: impl FnOnce(usize) -> Result<Room>,
) -> Result<(Request, Room)> {
    let weight = weigh(&descriptor::<Request>(), &bytes, max_weight);
    let weight = weight.map_err(malformed::<Request>)?;
    ensure!(
        weight <= max_weight,
        LimitExceeded,
        "the request's steps, names and numbers would take more than the limit of {max_weight} bytes; send large tensors as `data` or with Upload"
    );
    let room = reserve(weight)?;
    Ok((Request::decode(bytes).map_err(malformed::<Request>)?, room))
}

/// Estimates the bytes that a message's lists and maps take once decoded, and stops counting past
/// `room`. No message type contains itself, so the schema bounds the recursion.
fn weigh(message: &MessageDescriptor, mut bytes: &[u8], room: usize) -> Result<usize, DecodeError> {
    let mut weight = 0;
    while !bytes.is_empty() && weight <= room {
        let (number, wire_type) = decode_key(&mut bytes)?;
        let start = bytes;
        skip_field(wire_type, number, &mut bytes, DecodeContext::default())?;
        let Some(field) = message.get_field(number) else {
            continue;
        };
        weight += match wire_type {
            WireType::LengthDelimited => {
                let mut content = &start[..start.len() - bytes.len()];
                decode_varint(&mut content)?;
                weigh_delimited(&field, content, room - weight)?
            }
            _ => size_of::<u64>(),
        };
    }
    Ok(weight)
}

fn weigh_delimited(
    field: &FieldDescriptor,
    content: &[u8],
    room: usize,
) -> Result<usize, DecodeError> {
    Ok(match field.kind() {
        Kind::Message(inner) => {
            let own = if inner.name() == Step::NAME {
                size_of::<Step>()
            } else if inner.package_name() == "inference" {
                KSERVE_ELEMENT_BYTES
            } else {
                ELEMENT_BYTES
            };
            let is_element = field.is_list() || field.is_map();
            weigh(&inner, content, room)? + if is_element { own } else { 0 }
        }
        Kind::Bytes if field.is_list() => size_of::<Bytes>(),
        Kind::Bytes => 0,
        Kind::String => size_of::<String>() + content.len(),
        Kind::Double | Kind::Float | Kind::Bool => content.len(),
        // Packed integers, each of which ends in a byte with its top bit clear.
        _ => size_of::<u64>() * content.iter().filter(|&&byte| byte < 0x80).count(),
    })
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::proto::inference::InferTensorContents;

    #[test]
    fn packed_floats_weigh_their_size_whatever_their_bits() {
        for bits in [0, 0xbfbf_bfbf] {
            let contents = InferTensorContents {
                fp32_contents: vec![f32::from_bits(bits); 100],
                ..InferTensorContents::default()
            };
            let bytes = contents.encode_to_vec().into();
            let decoded = decode_within::<InferTensorContents, _>(bytes, usize::MAX, Ok);
            assert_eq!(decoded.unwrap().1, 400);
        }
    }
}
