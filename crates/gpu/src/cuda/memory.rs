//! Device memory, from the driver's stream-ordered pool. Freed blocks are kept, so that a run like an
//! earlier one asks the driver for none, and mostly gets the same addresses.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUdeviceptr};
use parking_lot::Mutex;
use tenside_core::error::Result;
use tenside_core::memory::{Buffer, IdleTrimmer};

use super::context::{Context, Handle, Stream};

/// Past either of these, spare blocks go back to the driver when none of them fits. Its pool can
/// split and join them.
const MAX_SPARE_BYTES: u64 = 256 << 20;
const MAX_SPARE_BLOCKS: usize = 4096;
/// The same for the blocks that a queue has dropped, which no other queue can free. They are also
/// at most the memory limit over the second.
const MAX_DROPPED_BYTES: u64 = 1 << 30;
const DROPPED_DIVISOR: u64 = 16;
/// A block may be larger than its tensor by the tensor's size over this.
const HEADROOM_DIVISOR: usize = 4;
/// All headroom together is at most the memory limit over this.
const ALL_HEADROOM_DIVISOR: u64 = 32;

/// One of the driver's allocations.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Block {
    size: usize,
    address: CUdeviceptr,
}

#[derive(Default)]
struct FreeBlocks {
    blocks: BTreeSet<Block>,
    bytes: u64,
}

impl FreeBlocks {
    fn put(&mut self, block: Block) {
        self.bytes += block.size as u64;
        self.blocks.insert(block);
    }

    /// The smallest first, and of those the lowest.
    fn with_sizes(&self, sizes: RangeInclusive<usize>) -> impl Iterator<Item = Block> {
        let first = Block {
            size: *sizes.start(),
            address: 0,
        };
        let from_first = self.blocks.range(first..).copied();
        from_first.take_while(move |block| block.size <= *sizes.end())
    }

    fn take(
        &mut self,
        sizes: RangeInclusive<usize>,
        is_busy: impl Fn(CUdeviceptr) -> bool,
    ) -> Option<Block> {
        let block = self.with_sizes(sizes).find(|each| !is_busy(each.address))?;
        self.blocks.remove(&block);
        self.bytes -= block.size as u64;
        Some(block)
    }
}

pub(super) struct Memory {
    context: Arc<Context>,
    pool: Handle<sys::CUmemoryPool>,
    limit: u64,
    /// The size of all blocks, in use or not.
    held: AtomicU64,
    /// By how much the blocks in use are larger than their tensors.
    headroom: AtomicU64,
    /// Blocks that no work uses any more.
    spare: Mutex<FreeBlocks>,
    /// Frees the spare blocks of an idle GPU. Nothing else is queued on it.
    release_stream: Stream,
    trimmer: IdleTrimmer,
}

impl Memory {
    pub(super) fn new(context: Arc<Context>, mut limit: u64) -> Result<Arc<Self>> {
        // By default the pool gives its spare memory back at every wait, and getting it again takes
        // longer than most programs.
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the first call writes the pool, and the threshold is a u64.
        let pool = unsafe {
            let pool =
                context.query(|pool| sys::cuDeviceGetDefaultMemPool(pool, context.raw_device))?;
            context.check(sys::cuMemPoolSetAttribute(
                pool,
                threshold,
                (&raw mut limit).cast(),
            ))?;
            Handle(pool)
        };
        Ok(Arc::new(Self {
            pool,
            limit,
            held: AtomicU64::new(0),
            headroom: AtomicU64::new(0),
            spare: Mutex::default(),
            release_stream: context.new_stream()?,
            trimmer: IdleTrimmer::default(),
            context,
        }))
    }

    /// Gives a list's blocks to the driver. The caller must have bound the context.
    ///
    /// # Safety
    /// All work on them is done, or is queued on the stream.
    unsafe fn free(&self, list: &Mutex<FreeBlocks>, stream: Stream) -> Result<()> {
        let FreeBlocks { blocks, bytes } = std::mem::take(&mut *list.lock());
        self.held.fetch_sub(bytes, Relaxed);
        blocks.into_iter().try_for_each(|block| {
            // SAFETY: the caller guarantees it.
            let freed = unsafe { sys::cuMemFreeAsync(block.address, stream.raw()) };
            self.context.check(freed)
        })
    }

    fn trim(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: no work uses a spare block.
        unsafe { self.free(&self.spare, self.release_stream) }?;
        // The pool gives back only memory that the host has seen freed.
        self.context.synchronize(self.release_stream)?;
        // SAFETY: the device's default pool is never destroyed.
        self.context
            .check(unsafe { sys::cuMemPoolTrimTo(self.pool.0, 0) })
    }

    fn release(self: &Arc<Self>, blocks: impl IntoIterator<Item = Block>) {
        let mut spare = self.spare.lock();
        blocks.into_iter().for_each(|block| spare.put(block));
        let memory = self.clone();
        self.trimmer.trim_when_idle(move || drop(memory.trim()));
    }
}

/// One queue's view of the memory. Its work may still use a block that it made and dropped, so only
/// that queue may reuse the block until the work is done.
pub(super) struct QueueMemory {
    memory: Arc<Memory>,
    stream: Stream,
    dropped: Mutex<FreeBlocks>,
    /// The size of the last tensor that was found to grow.
    grown_bytes: AtomicUsize,
}

impl QueueMemory {
    pub(super) fn new(memory: Arc<Memory>, stream: Stream) -> Arc<Self> {
        Arc::new(Self {
            memory,
            stream,
            dropped: Mutex::default(),
            grown_bytes: AtomicUsize::new(0),
        })
    }

    /// The sizes that a block for so many bytes may have, if it may have headroom.
    pub(super) fn roomy_sizes(&self, bytes: usize) -> RangeInclusive<usize> {
        let memory = &self.memory;
        let more = bytes / HEADROOM_DIVISOR;
        let all = memory.headroom.load(Relaxed) + more as u64;
        let is_allowed = all <= memory.limit / ALL_HEADROOM_DIVISOR;
        bytes..=bytes.saturating_add(if is_allowed { more } else { 0 })
    }

    /// A free block of one of these sizes, other than those that the queue still counts as busy.
    pub(super) fn reuse(
        &self,
        sizes: RangeInclusive<usize>,
        is_busy: impl Fn(CUdeviceptr) -> bool,
    ) -> Option<Block> {
        let own = self.dropped.lock().take(sizes.clone(), is_busy);
        own.or_else(|| self.memory.spare.lock().take(sizes, |_| false))
    }

    /// Whether an earlier run has left a block that is just too small, as when a cache of keys gains
    /// a row with each run.
    pub(super) fn is_growing(&self, bytes: usize) -> bool {
        let smaller = bytes - bytes / HEADROOM_DIVISOR..=bytes - 1;
        let is_growing = self.grown_bytes.load(Relaxed) == bytes
            || (self.memory.spare.lock().with_sizes(smaller).next()).is_some();
        if is_growing {
            self.grown_bytes.store(bytes, Relaxed);
        }
        is_growing
    }

    /// Whether the free blocks should go back to the driver before a new one of this size is made.
    pub(super) fn needs_room(&self, size: usize) -> bool {
        let memory = &self.memory;
        memory.held.load(Relaxed).saturating_add(size as u64) > memory.limit
            || self.dropped.lock().bytes > MAX_DROPPED_BYTES.min(memory.limit / DROPPED_DIVISOR)
    }

    /// The caller must have bound the context.
    ///
    /// # Safety
    /// All of the queue's work has been queued on its stream.
    pub(super) unsafe fn free_unused(&self) -> Result<()> {
        // SAFETY: the caller guarantees it, and no work uses a spare block.
        unsafe {
            self.memory.free(&self.dropped, self.stream)?;
            self.memory.free(&self.memory.spare, self.stream)
        }
    }

    /// The caller must have bound the context. The driver refuses a size of 0.
    pub(super) fn create(&self, size: usize) -> Result<Block> {
        let memory = &self.memory;
        let spare = memory.spare.lock();
        let has_too_many = spare.bytes > MAX_SPARE_BYTES || spare.blocks.len() > MAX_SPARE_BLOCKS;
        drop(spare);
        // SAFETY: no work uses a spare block. On success, the allocation writes the address.
        let address = unsafe {
            if has_too_many {
                memory.free(&memory.spare, self.stream)?;
            }
            (memory.context).query(|address| sys::cuMemAllocAsync(address, size, self.stream.raw()))
        }?;
        memory.held.fetch_add(size as u64, Relaxed);
        Ok(Block { size, address })
    }

    pub(super) fn wrap(self: &Arc<Self>, block: Block, bytes: usize) -> Buffer {
        let headroom = (block.size - bytes) as u64;
        self.memory.headroom.fetch_add(headroom, Relaxed);
        let allocation = Allocation {
            block,
            headroom,
            maker: Arc::downgrade(self),
            is_ready: AtomicBool::new(false),
            memory: self.memory.clone(),
        };
        Buffer::on_device(Arc::new(allocation), bytes)
    }

    /// Prepares a buffer for this queue's work. Returns what the queue must keep until that work is
    /// done. Its own buffers need no keeping, as they wait in `dropped` until then.
    ///
    /// Panics if the buffer is on another device.
    pub(super) fn retain(&self, buffer: &Buffer) -> Result<Option<Arc<Allocation>>> {
        let allocation: &Arc<Allocation> = buffer.device_memory();
        if std::ptr::eq(allocation.maker.as_ptr(), self) {
            return Ok(None);
        }
        assert!(Arc::ptr_eq(&allocation.memory, &self.memory));
        // The memory does not exist until the maker's stream has reached the allocation.
        if !allocation.is_ready.load(Relaxed) {
            if let Some(maker) = allocation.maker.upgrade() {
                self.memory.context.bind()?;
                self.memory.context.synchronize(maker.stream)?;
            }
            allocation.is_ready.store(true, Relaxed);
        }
        Ok(Some(allocation.clone()))
    }

    /// Lets other queues reuse the dropped blocks. The queue must have no pending work.
    pub(super) fn release_dropped(&self) {
        let dropped = std::mem::take(&mut *self.dropped.lock());
        if !dropped.blocks.is_empty() {
            self.memory.release(dropped.blocks);
        }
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
    block: Block,
    headroom: u64,
    maker: Weak<QueueMemory>,
    /// Whether another queue has found that the maker's stream has reached the allocation.
    is_ready: AtomicBool,
    memory: Arc<Memory>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.memory.headroom.fetch_sub(self.headroom, Relaxed);
        match self.maker.upgrade() {
            Some(maker) => maker.dropped.lock().put(self.block),
            None => self.memory.release([self.block]),
        }
    }
}

pub(super) fn address_of(buffer: &Buffer) -> CUdeviceptr {
    buffer.device_memory::<Arc<Allocation>>().block.address
}
