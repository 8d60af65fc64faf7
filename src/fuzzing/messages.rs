//! Reads gRPC messages, compressed or not, from a request's body.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

use crate::server::grpc::BodyReader;

static READER: LazyLock<BodyReader> = LazyLock::new(BodyReader::new);
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let built = Builder::new_current_thread().enable_time().build();
    built.expect("a runtime with no threads starts")
});

/// The first byte gives the frames' length. The second says how many KiB of zeros follow the rest,
/// so that a short input can hold a large message.
pub fn read_messages(bytes: &[u8]) {
    let [frame_len, zeros_kib, start @ ..] = bytes else {
        return;
    };
    let mut body = start.to_vec();
    body.resize(body.len() + usize::from(zeros_kib % 32) * 1024, 0);
    RUNTIME.block_on(READER.read_both_ways(&body, usize::from(*frame_len) + 1));
}
