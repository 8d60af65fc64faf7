//! The `tenside.v1` messages and the plain gRPC client stub, generated from `proto/`.
//!
//! Messages gain fields over time, so build one from its `Default` and set the fields you need.

use std::sync::LazyLock;

use prost::Name;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};

use crate::error::{Result, error};

pub use generated::*;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/tenside.v1.rs"));

    pub(crate) type Operands<'a> = smallvec::SmallVec<[(&'static str, &'a str); 5]>;
    include!(concat!(env!("OUT_DIR"), "/op_table.rs"));
}

/// Grows with each addition to the API.
pub(crate) const API_REVISION: u32 = 1;

pub(crate) const SESSION_HEADER: &str = "tenside-session";
pub(crate) const MIN_REVISION_HEADER: &str = "tenside-min-revision";
pub(crate) const REASON_TRAILER: &str = "tenside-reason";

/// The protos and their comments, as an encoded `FileDescriptorSet`.
pub(crate) const DESCRIPTOR_BYTES: &[u8] =
    include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub(crate) static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(DESCRIPTOR_BYTES).expect("the build script wrote valid descriptors")
});

pub(crate) fn descriptor<M: Name>() -> MessageDescriptor {
    let found = DESCRIPTORS.get_message_by_name(&M::full_name());
    found.expect("the messages and the descriptors come from the same protos")
}

/// A JSON file's text, without the byte order mark that some editors put first.
pub(crate) fn json_text(bytes: &[u8]) -> Result<&str> {
    let text = str::from_utf8(bytes)
        .map_err(|cause| error!(InvalidFile, "JSON must be saved as UTF-8: {cause}"))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Reads protobuf's JSON form, in which a field has either spelling of its name.
pub(crate) fn from_json<M: Name + Default>(bytes: &[u8]) -> Result<M> {
    let mut json = serde_json::Deserializer::from_str(json_text(bytes)?);
    let message = DynamicMessage::deserialize(descriptor::<M>(), &mut json)
        .and_then(|message| json.end().map(|()| message));
    let message =
        message.map_err(|cause| error!(InvalidFile, "it is not a {} in JSON: {cause}", M::NAME))?;
    message
        .transcode_to()
        .map_err(|cause| error!(Internal, "{cause}"))
}

pub(crate) fn to_json<M: Name>(message: &M) -> Result<String> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic
        .transcode_from(message)
        .map_err(|cause| error!(Internal, "{cause}"))?;
    serde_json::to_string_pretty(&dynamic).map_err(|cause| error!(Internal, "{cause}"))
}
