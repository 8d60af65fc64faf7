//! Inflates a compressed request, within the message limit and the memory limit.

use std::io::Read;

use bytes::Bytes;
use flate2::bufread::GzDecoder;
use tenside_core::error::{Result, ensure, error};

use crate::engine::Engine;

/// How much is inflated before the task yields to other calls.
const PIECE_BYTES: usize = 256 << 10;

/// gzip ends with the inflated length, so a message that is too large is refused without any work.
/// One that understates its length is refused when it passes that.
pub(super) async fn inflate(engine: &Engine, compressed: Bytes) -> Result<Bytes> {
    let damaged = |cause| error!(InvalidRequest, "the message is not valid gzip: {cause}");
    let mut decoder = GzDecoder::new(&compressed[..]);
    let stated_len = match compressed.last_chunk() {
        Some(&len) if decoder.header().is_some() => u32::from_le_bytes(len) as usize,
        _ => return Err(error!(InvalidRequest, "the message has no gzip header")),
    };
    engine.limits().check_message_size(stated_len)?;
    let mut buffer = engine.transit.message_buffer(stated_len)?;
    while buffer.missing() > 0 {
        let piece_len = buffer.missing().min(PIECE_BYTES);
        let inflated = buffer.fill(|missing| decoder.read(&mut missing[..piece_len]));
        if inflated.map_err(damaged)? == 0 {
            break;
        }
        if buffer.missing() > 0 {
            tokio::task::yield_now().await;
        }
    }
    // The checksum is tested at the end.
    let is_at_end = decoder.read(&mut [0]).map_err(damaged)? == 0;
    ensure!(
        is_at_end && buffer.missing() == 0 && decoder.into_inner().is_empty(),
        InvalidRequest,
        "the gzip message does not inflate to the {stated_len} bytes that it states"
    );
    Ok(buffer.into_bytes())
}
