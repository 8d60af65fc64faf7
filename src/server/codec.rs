//! Protobuf for the server, which weighs a request before it decodes it.
//!
//! prost builds every repeated element before anything can count them, and two bytes on the wire
//! make a whole empty step.

use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{DecodeError, Message, Name};
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use tonic::Status;
use tonic::codec::{BufferSettings, DecodeBuf, Decoder};
use tonic_prost::{ProstCodec, ProstEncoder};

use super::status::status;
use crate::arena::Limits;
use crate::error::{Result, ensure, error};
use crate::proto::{Step, descriptor};

/// Roughly what an element of a list or a map takes, unless it is a step, a string or a number.
const ELEMENT_BYTES: usize = 128;

/// How many bytes of lists and maps one request may decode to.
#[derive(Clone, Copy)]
pub(super) struct DecodingRoom(usize);

tokio::task_local! {
    /// Generated code makes its codecs with no arguments.
    static ROOM: DecodingRoom;
}

impl DecodingRoom {
    pub(super) fn new(limits: &Limits) -> Self {
        Self(2 * limits.max_message_bytes + 2 * limits.max_steps * size_of::<Step>())
    }

    /// Applies to the codecs that `call` makes.
    pub(super) fn around<F: Future>(self, call: F) -> impl Future<Output = F::Output> {
        ROOM.scope(self, call)
    }
}

pub(crate) struct Codec<Reply, Request>(PhantomData<(Reply, Request)>);

impl<Reply, Request> Default for Codec<Reply, Request> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Reply, Request> tonic::codec::Codec for Codec<Reply, Request>
where
    Reply: Message + Send + 'static,
    Request: Name + Default + Send + 'static,
{
    type Encode = Reply;
    type Decode = Request;
    type Encoder = ProstEncoder<Reply>;
    type Decoder = Weigher<Request>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<Reply, Request>::raw_encoder(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        Weigher(ROOM.get(), PhantomData)
    }
}

pub(crate) struct Weigher<Request>(DecodingRoom, PhantomData<Request>);

impl<Request: Name + Default> Decoder for Weigher<Request> {
    type Item = Request;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Request>, Status> {
        let (bytes, DecodingRoom(room)) = (source.copy_to_bytes(source.remaining()), self.0);
        decode_within(bytes, room).map(Some).map_err(status)
    }
}

/// Decodes a request, unless its lists and maps would take more than `room` bytes.
pub(crate) fn decode_within<Request: Name + Default>(bytes: Bytes, room: usize) -> Result<Request> {
    let malformed = |cause| {
        error!(
            InvalidRequest,
            "the bytes are not a {}: {cause}",
            Request::NAME
        )
    };
    if bytes.len() > room / size_of::<Step>() {
        let weight = weigh(&descriptor::<Request>(), &bytes, room).map_err(malformed)?;
        ensure!(
            weight <= room,
            LimitExceeded,
            "the request's steps, names and numbers would take more than the limit of {room} bytes; send large tensors as `data` or with Upload"
        );
    }
    Request::decode(bytes).map_err(malformed)
}

/// Roughly what a message's lists and maps decode to. It stops counting once past `room`. No message
/// contains its own kind, so the schema bounds the recursion.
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
            } else {
                ELEMENT_BYTES
            };
            let is_element = field.is_list() || field.is_map();
            weigh(&inner, content, room)? + if is_element { own } else { 0 }
        }
        Kind::Bytes => 0,
        Kind::String => size_of::<String>() + content.len(),
        Kind::Double => content.len(),
        // Packed integers, each of which ends in a byte with its top bit clear.
        _ => size_of::<u64>() * content.iter().filter(|&&byte| byte < 0x80).count(),
    })
}
