//! Passes a connection's bytes through the server's frame filter.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use crate::server::FrameFilter;

/// A socket that gives at most `read_len` bytes to a read, and is not ready for every other read.
struct Socket<'a> {
    bytes: &'a [u8],
    read_len: usize,
    is_ready: bool,
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.is_ready = !self.is_ready;
        if !self.is_ready {
            return Poll::Pending;
        }
        let len = self.read_len.min(self.bytes.len()).min(buffer.remaining());
        let (given, rest) = self.bytes.split_at(len);
        buffer.put_slice(given);
        self.bytes = rest;
        Poll::Ready(Ok(()))
    }
}

/// What h2 would get of `bytes`, if they came `read_len` at a time.
pub fn filter_frames(bytes: &[u8], read_len: usize) -> Vec<u8> {
    let (mut filter, budget) = FrameFilter::new(Socket {
        bytes,
        read_len,
        is_ready: false,
    });
    let reading = pin!(async {
        let mut filtered = Vec::new();
        filter.read_to_end(&mut filtered).await.map(|_| filtered)
    });
    let mut reading = pin!(budget.drive(reading));
    let mut context = Context::from_waker(Waker::noop());
    loop {
        if let Poll::Ready(filtered) = reading.as_mut().poll(&mut context) {
            return filtered.expect("the socket never fails");
        }
    }
}
