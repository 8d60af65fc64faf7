//! A stream, and the pinned memory through which it exchanges bytes with the host.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUevent_flags};
use tenside_core::error::Result;

use super::context::{Context, Handle, Stream};

/// The host fills one half of the pinned memory while the GPU empties the other. Together they hold
/// a `fetch` of the default size, with a report.
const HALF_BYTES: usize = (2 << 20) + 64;

/// The stream, the events and the pinned memory are never destroyed. Callers bind the context
/// first.
pub(super) struct StagedStream {
    context: Arc<Context>,
    pub(super) stream: Stream,
    pinned: Handle<*mut u8>,
    /// For each half, an event that is recorded after the copies out of it.
    emptied: [Handle<sys::CUevent>; 2],
    half: usize,
    filled: usize,
}

impl StagedStream {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        // Waits sleep and do not spin, which leaves the cores to other processes.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: on success, the call writes the event.
        let event =
            || unsafe { context.query(|event| sys::cuEventCreate(event, flags)) }.map(Handle);
        // SAFETY: on success, the call writes the address.
        let pinned =
            unsafe { context.query(|address| sys::cuMemHostAlloc(address, 2 * HALF_BYTES, 0)) }?;
        Ok(Self {
            stream: context.new_stream()?,
            pinned: Handle(pinned.cast()),
            emptied: [event()?, event()?],
            half: 0,
            filled: 0,
            context,
        })
    }

    /// Queues a copy to the device. `bytes` are staged before this returns.
    ///
    /// # Safety
    /// `to` has room for them until the stream has done it.
    pub(super) unsafe fn write(&mut self, mut to: CUdeviceptr, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.filled == HALF_BYTES {
                self.record()?;
                self.half = 1 - self.half;
                self.filled = 0;
                self.wait_for_record()?;
            }
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(HALF_BYTES - self.filled));
            // SAFETY: the piece fits in the rest of this half, which no queued copy reads.
            self.context.check(unsafe {
                let stage = self.pinned.0.add(self.half * HALF_BYTES + self.filled);
                stage.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                sys::cuMemcpyHtoDAsync_v2(to, stage.cast(), piece.len(), self.stream.raw())
            })?;
            self.filled += piece.len();
            to += piece.len() as u64;
        }
        Ok(())
    }

    /// Waits for the stream's work, and fills each slice from its address. It waits once for each
    /// time that the reads fill the pinned memory.
    ///
    /// # Safety
    /// Each address has as many bytes as its slice.
    pub(super) unsafe fn finish<'a>(
        &mut self,
        reads: impl Iterator<Item = (CUdeviceptr, &'a mut [u8])>,
    ) -> Result<()> {
        let mut pieces = Vec::new();
        let mut used = 0;
        for (mut from, mut rest) in reads {
            while !rest.is_empty() {
                if used == 2 * HALF_BYTES {
                    self.collect(&mut pieces)?;
                    used = 0;
                }
                let piece;
                (piece, rest) = rest.split_at_mut(rest.len().min(2 * HALF_BYTES - used));
                // SAFETY: the piece fits, and copies out of the pinned memory are ahead of this one.
                self.context.check(unsafe {
                    sys::cuMemcpyDtoHAsync_v2(
                        self.pinned.0.add(used).cast(),
                        from,
                        piece.len(),
                        self.stream.raw(),
                    )
                })?;
                from += piece.len() as u64;
                used += piece.len();
                pieces.push(piece);
            }
        }
        self.collect(&mut pieces)
    }

    /// Waits for the stream, and copies out pieces that lie end to end in the pinned memory.
    fn collect(&mut self, pieces: &mut Vec<&mut [u8]>) -> Result<()> {
        self.record()?;
        self.wait_for_record()?;
        self.filled = 0;
        let mut stage = self.pinned.0;
        for piece in pieces.drain(..) {
            // SAFETY: the stream has written these bytes, and has nothing more to do.
            unsafe {
                stage.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len());
                stage = stage.add(piece.len());
            }
        }
        Ok(())
    }

    fn record(&self) -> Result<()> {
        // SAFETY: both handles are valid, and never destroyed.
        self.context
            .check(unsafe { sys::cuEventRecord(self.emptied[self.half].0, self.stream.raw()) })
    }

    /// An event that was never recorded has nothing to wait for.
    fn wait_for_record(&self) -> Result<()> {
        // SAFETY: the handle is valid, and never destroyed.
        self.context
            .check(unsafe { sys::cuEventSynchronize(self.emptied[self.half].0) })
    }
}
