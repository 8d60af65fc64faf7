//! How the client and the server both set up and use a connection.

mod chunks;
mod framing;

use std::path::Path;

use tokio::net::UnixStream;

pub(crate) use self::chunks::{Bypass, chunk_head, chunk_head_of_message};
pub(crate) use self::framing::{PREFIX_BYTES, framed};

/// HTTP/2's defaults hold a transfer near 1 GB/s, and larger windows only hold more memory. The
/// connection's window is several streams' worth, so that a stalled transfer leaves room for others.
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

/// For programs that use the library with glibc's allocator. Frames are allocated and freed a
/// window's worth at a time, and glibc gives each lot back to the kernel, which makes a transfer
/// several times slower. Once it has seen a block freed, it keeps up to twice that much: see "dynamic
/// mmap threshold" in mallopt(3). The block is never touched.
pub(crate) fn keep_freed_frames() {
    let block = Vec::<u8>::with_capacity(2 * CONNECTION_WINDOW as usize);
    drop(std::hint::black_box(block));
}
