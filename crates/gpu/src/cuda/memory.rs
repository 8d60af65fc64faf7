//! Device memory, from the driver's stream-ordered pool.

use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUdeviceptr};
use tenside_core::error::Result;
use tenside_core::memory::{Buffer, IdleTrimmer};

use super::context::{Context, Handle, Stream};

pub(super) struct Memory {
    context: Arc<Context>,
    pool: Handle<sys::CUmemoryPool>,
    /// Frees the buffers that no work uses any more. Nothing else is queued on it, so they are
    /// freed at once.
    release_stream: Stream,
    trimmer: IdleTrimmer,
}

/// The stream of a live queue. The queue waits for its work before it drops this.
pub(super) struct QueueStream(pub(super) Stream);

/// The memory behind a buffer. It is shared with the queues that have pending work on it, other than
/// its maker, and is freed when the last of them lets go.
pub(super) struct Allocation {
    address: CUdeviceptr,
    maker: Weak<QueueStream>,
    memory: Arc<Memory>,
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
            release_stream: context.new_stream()?,
            trimmer: IdleTrimmer::default(),
            context,
        }))
    }

    /// The caller must have bound the context.
    pub(super) fn allocate(
        self: &Arc<Self>,
        bytes: usize,
        maker: &Arc<QueueStream>,
    ) -> Result<Buffer> {
        // SAFETY: on success, the call writes the address. The driver refuses a size of 0.
        let address = unsafe {
            self.context
                .query(|address| sys::cuMemAllocAsync(address, bytes.max(1), maker.0.raw()))
        };
        let allocation = Allocation {
            address: address.map_err(|error| error.with_figure("wanted_bytes", bytes as u64))?,
            maker: Arc::downgrade(maker),
            memory: self.clone(),
        };
        Ok(Buffer::on_device(Arc::new(allocation), bytes))
    }

    fn trim(&self) -> Result<()> {
        self.context.bind()?;
        // The pool gives back only memory that the host has seen freed.
        self.context.synchronize(self.release_stream)?;
        // SAFETY: the device's default pool is never destroyed.
        self.context
            .check(unsafe { sys::cuMemPoolTrimTo(self.pool.0, 0) })
    }

    /// Prepares a buffer for work on the stream `user`. Returns what the user must keep until that
    /// work is done. Its own buffers need no keeping, as they are freed in order on its stream.
    ///
    /// Panics if the buffer is on another device.
    pub(super) fn retain(
        &self,
        buffer: &Buffer,
        user: &Arc<QueueStream>,
    ) -> Result<Option<Arc<Allocation>>> {
        let allocation: &Arc<Allocation> = buffer.device_memory();
        assert_eq!(allocation.memory.context.device, self.context.device);
        match allocation.maker.upgrade() {
            Some(maker) if Arc::ptr_eq(&maker, user) => return Ok(None),
            // The memory does not exist until the maker's stream has reached the allocation.
            Some(maker) => {
                self.context.bind()?;
                self.context.synchronize(maker.0)?;
            }
            None => {}
        }
        Ok(Some(allocation.clone()))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let memory = &self.memory;
        let stream = self
            .maker
            .upgrade()
            .map_or(memory.release_stream, |maker| maker.0);
        // A GPU that has been lost has nothing to give back.
        if memory.context.bind().is_ok() {
            // SAFETY: the maker's work on it is ahead of this on the stream, or done. Any other
            // queue keeps the allocation alive until its own work is done.
            let freed = unsafe { sys::cuMemFreeAsync(self.address, stream.raw()) };
            drop(memory.context.check(freed));
            let later = memory.clone();
            memory.trimmer.trim_when_idle(move || drop(later.trim()));
        }
    }
}

pub(super) fn address_of(buffer: &Buffer) -> CUdeviceptr {
    buffer.device_memory::<Arc<Allocation>>().address
}
