//! Device memory. Freed buffers are kept for reuse, since wgpu clears each new one.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tenside_core::error::Result;
use tenside_core::memory::{Buffer, IdleTrimmer};
use wgpu::BufferUsages;

use super::context::Context;

/// Free buffers by their size.
#[derive(Default)]
struct FreeBuffers {
    by_size: BTreeMap<u64, Vec<wgpu::Buffer>>,
    bytes: u64,
}

impl FreeBuffers {
    fn put(&mut self, raw: wgpu::Buffer) {
        self.bytes += raw.size();
        self.by_size.entry(raw.size()).or_default().push(raw);
    }

    fn take(&mut self, size: u64) -> Option<wgpu::Buffer> {
        let (&size, alike) = self.by_size.range_mut(size..=size + size / 16).next()?;
        let raw = alike.pop();
        if alike.is_empty() {
            self.by_size.remove(&size);
        }
        self.bytes -= size;
        raw
    }
}

pub(super) struct Memory {
    context: Arc<Context>,
    limit: u64,
    /// The size of all buffers, in use or spare.
    held: AtomicU64,
    /// Buffers that no work uses any more.
    spare: Mutex<FreeBuffers>,
    trimmer: IdleTrimmer,
}

impl Memory {
    pub(super) fn new(context: Arc<Context>, limit: u64) -> Arc<Self> {
        Arc::new(Self {
            context,
            limit,
            held: AtomicU64::new(0),
            spare: Mutex::default(),
            trimmer: IdleTrimmer::default(),
        })
    }

    /// Whether a new buffer would take what is held past the limit.
    pub(super) fn would_exceed_limit(&self, size: u64) -> bool {
        self.held.load(Relaxed) + size > self.limit
    }

    pub(super) fn create(&self, size: u64) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let raw = self.context.buffer(size, usage)?;
        self.held.fetch_add(size, Relaxed);
        Ok(raw)
    }

    /// Gives every spare buffer back to the driver.
    pub(super) fn trim(&self) {
        let spare = std::mem::take(&mut *self.spare.lock());
        self.held.fetch_sub(spare.bytes, Relaxed);
    }

    fn release(self: &Arc<Self>, buffers: impl IntoIterator<Item = wgpu::Buffer>) {
        let mut spare = self.spare.lock();
        buffers.into_iter().for_each(|raw| spare.put(raw));
        let memory = self.clone();
        self.trimmer.trim_when_idle(move || memory.trim());
    }
}

/// One queue's view of the memory. Recorded work may still use a buffer that the queue made and
/// dropped, so only that queue may reuse it until the work is done.
pub(super) struct QueueMemory {
    memory: Arc<Memory>,
    dropped: Mutex<FreeBuffers>,
}

impl QueueMemory {
    pub(super) fn new(memory: Arc<Memory>) -> Arc<Self> {
        let dropped = Mutex::default();
        Arc::new(Self { memory, dropped })
    }

    pub(super) fn reuse(&self, size: u64) -> Option<wgpu::Buffer> {
        let own = self.dropped.lock().take(size);
        own.or_else(|| self.memory.spare.lock().take(size))
    }

    pub(super) fn dropped_bytes(&self) -> u64 {
        self.dropped.lock().bytes
    }

    /// Lets other queues reuse the dropped buffers. The queue must have no pending work.
    pub(super) fn release_dropped(&self) {
        let dropped = std::mem::take(&mut *self.dropped.lock());
        if dropped.bytes > 0 {
            self.memory.release(dropped.by_size.into_values().flatten());
        }
    }

    /// Returns what the queue must keep until its work on a buffer is done. Its own buffers need no
    /// keeping, as they wait in `dropped` until then.
    pub(super) fn retain(&self, buffer: &Buffer) -> Option<Arc<Allocation>> {
        let allocation: &Arc<Allocation> = buffer.device_memory();
        let is_own = std::ptr::eq(allocation.maker.as_ptr(), self);
        (!is_own).then(|| allocation.clone())
    }

    pub(super) fn wrap(self: &Arc<Self>, raw: wgpu::Buffer, bytes: usize) -> Buffer {
        let allocation = Allocation {
            raw,
            maker: Arc::downgrade(self),
            memory: self.memory.clone(),
        };
        Buffer::on_device(Arc::new(allocation), bytes)
    }
}

impl Drop for QueueMemory {
    fn drop(&mut self) {
        self.release_dropped();
    }
}

/// The memory behind a buffer. It is shared with the queues that have pending work on it, other than
/// its maker, and is freed when the last of them lets go.
pub(super) struct Allocation {
    raw: wgpu::Buffer,
    maker: Weak<QueueMemory>,
    memory: Arc<Memory>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        match self.maker.upgrade() {
            Some(maker) => maker.dropped.lock().put(self.raw.clone()),
            None => self.memory.release([self.raw.clone()]),
        }
    }
}

pub(super) fn raw_of(buffer: &Buffer) -> &wgpu::Buffer {
    &buffer.device_memory::<Arc<Allocation>>().raw
}
