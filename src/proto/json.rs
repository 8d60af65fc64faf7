//! Reads and writes JSON.

use prost::Name;
use prost_reflect::DynamicMessage;
use tenside_core::error::{Result, error};
use tenside_formats::json_text;

use super::descriptor;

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
