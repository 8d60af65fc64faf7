//! Makes a load's reply fit what its caller accepts, and says what was left out.

use std::collections::BTreeMap;

use prost::Message;
use tenside_formats::Metadata;

use crate::engine::answer::STOCK_CLIENT_MAX_BYTES;
use crate::proto::{LoadResponse, TensorHandle};

/// Protobuf's own limit.
const MAX_REPLY_BYTES: u64 = i32::MAX as u64;
/// An upper bound on the tags and lengths of one metadata entry. It also covers the count of
/// omitted values together with the message that LoadStream wraps around the reply.
const FRAMING_BYTES: usize = 20;

/// Builds a reply within `max_bytes`, the request's `max_reply_bytes`. The handles are added first,
/// all or none, and then the metadata.
pub(super) fn fitted(
    tensors: BTreeMap<String, TensorHandle>,
    metadata: Metadata,
    max_bytes: u64,
) -> LoadResponse {
    let max_bytes = match max_bytes {
        0 => STOCK_CLIENT_MAX_BYTES as u64,
        given => given.min(MAX_REPLY_BYTES),
    };
    let room = (max_bytes as usize).saturating_sub(FRAMING_BYTES);
    let mut reply = LoadResponse {
        tensor_count: tensors.len() as u64,
        tensors,
        ..LoadResponse::default()
    };
    if reply.encoded_len() > room {
        reply.omitted_handles = true;
        reply.tensors.values_mut().for_each(Message::clear);
    }
    if reply.encoded_len() > room {
        reply.tensors.clear();
    }
    let room = room.saturating_sub(reply.encoded_len());
    add_metadata(&mut reply, metadata, room);
    reply
}

/// The smallest values go in first, for as long as there is room.
fn add_metadata(reply: &mut LoadResponse, metadata: Metadata, mut room: usize) {
    let key_bytes = |key: &String| key.len() + FRAMING_BYTES;
    let all_keys: usize = metadata.keys().map(key_bytes).sum();
    let all_values: usize = metadata.values().map(String::len).sum();
    if all_keys + all_values <= room {
        reply.metadata = metadata;
        return;
    }
    let room_for_omitted_keys = all_keys.min(room / 2);
    let mut metadata: Vec<_> = metadata.into_iter().collect();
    metadata.sort_by_key(|(_, value)| value.len());
    for (key, value) in metadata {
        let size = key_bytes(&key) + value.len();
        if size + room_for_omitted_keys <= room {
            room -= size;
            reply.metadata.insert(key, value);
            continue;
        }
        reply.omitted_metadata_count += 1;
        if let Some(left) = room.checked_sub(key_bytes(&key)) {
            room = left;
            reply.omitted_metadata.push(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::LoadStreamResponse;
    use crate::proto::load_stream_response::Part;

    #[test]
    fn at_every_limit_the_reply_fits_and_accounts_for_everything() {
        let handle = |nth| TensorHandle {
            name: format!("shared/layer.{nth}"),
            version: u64::MAX,
            ..TensorHandle::default()
        };
        let tensors: BTreeMap<_, _> = (0..9).map(|nth| (format!("t{nth}"), handle(nth))).collect();
        let value = |nth: usize| (format!("key{nth}"), "v".repeat(nth * nth * 5));
        let metadata: Metadata = (0..8).map(value).collect();
        let mut forms = Vec::new();
        for max_bytes in 24..1400 {
            let reply = fitted(tensors.clone(), metadata.clone(), max_bytes);
            assert_eq!(reply.tensor_count, 9);
            assert_eq!(reply.omitted_handles, reply.tensors != tensors);
            assert_eq!(
                reply.metadata.len() as u64 + reply.omitted_metadata_count,
                8
            );
            forms.push((reply.tensors.len(), reply.omitted_handles));
            let part = Some(Part::Loaded(reply));
            assert!(LoadStreamResponse { part }.encoded_len() as u64 <= max_bytes);
        }
        forms.dedup();
        assert_eq!(forms, [(0, true), (9, true), (9, false)]);
        assert_eq!(fitted(tensors, metadata.clone(), 1400).metadata, metadata);
    }
}
