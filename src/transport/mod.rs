//! The connection settings and message framing that the client and the server share.

mod chunks;
mod framing;

use std::path::Path;

use tokio::net::UnixStream;

pub(crate) use self::chunks::{Bypass, chunk_head, chunk_head_of_message};
pub(crate) use self::framing::{PREFIX_BYTES, framed};

/// HTTP/2's default windows limit a transfer to about 1 GB/s. Windows larger than these only use
/// more memory. The connection's window covers several streams, so a stalled transfer does not
/// block others.
pub(crate) const STREAM_WINDOW: u32 = 2 << 20;
pub(crate) const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;
pub(crate) const FRAME_BYTES: u32 = 1 << 20;

/// The path in `unix:///absolute` or `unix:relative`.
pub(crate) fn unix_path(address: &str) -> Option<&Path> {
    let path = address
        .strip_prefix("unix://")
        .or_else(|| address.strip_prefix("unix:"));
    path.map(Path::new)
}

/// Unlike TCP, a Unix socket does not grow its buffer by itself. The system may allow less.
pub(crate) fn widen_send_buffer(socket: &UnixStream) {
    drop(socket2::SockRef::from(socket).set_send_buffer_size(FRAME_BYTES as usize));
}

/// Makes glibc's allocator keep freed frames, for programs that use this library with it.
///
/// Frames are allocated and freed a window's worth at a time. glibc returns each batch to the
/// kernel, which makes a transfer several times slower. After it frees a large block, it keeps up
/// to twice that size: see "dynamic mmap threshold" in mallopt(3). The block's pages are never
/// touched.
pub(crate) fn keep_freed_frames() {
    let block = Vec::<u8>::with_capacity(2 * CONNECTION_WINDOW as usize);
    drop(std::hint::black_box(block));
}
