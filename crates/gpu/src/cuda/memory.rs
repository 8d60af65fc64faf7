//! Device memory, from the driver's stream-ordered pool.

use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUdeviceptr};
use tenside_core::error::Result;
use tenside_core::memory::Buffer;

use super::context::{Context, Handle};
use crate::launches::Idle;

pub(super) struct Memory {
    context: Arc<Context>,
    pool: Handle<sys::CUmemoryPool>,
    /// For buffers that no work uses any more. Nothing else is queued on it, so they are free at once.
    releases: Handle<sys::CUstream>,
    idle: Idle,
}

/// A stream that may have work in flight. Whoever holds this waits for that work before dropping it.
pub(super) struct InFlight(pub(super) Handle<sys::CUstream>);

struct Allocation {
    address: CUdeviceptr,
    maker: Weak<InFlight>,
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
                context.ask(|pool| sys::cuDeviceGetDefaultMemPool(pool, context.raw_device))?;
            context.check(sys::cuMemPoolSetAttribute(
                pool,
                threshold,
                (&raw mut limit).cast(),
            ))?;
            Handle(pool)
        };
        Ok(Arc::new(Self {
            pool,
            releases: context.new_stream()?,
            idle: Idle::new(),
            context,
        }))
    }

    /// The context is bound.
    pub(super) fn allocate(
        self: &Arc<Self>,
        bytes: usize,
        maker: &Arc<InFlight>,
    ) -> Result<Buffer> {
        // SAFETY: it writes the address. The driver refuses a size of 0.
        let address = unsafe {
            self.context
                .ask(|address| sys::cuMemAllocAsync(address, bytes.max(1), maker.0.0))
        };
        let allocation = Allocation {
            address: address.map_err(|error| error.with_figure("wanted_bytes", bytes as u64))?,
            maker: Arc::downgrade(maker),
            memory: self.clone(),
        };
        Ok(Buffer::on_device(allocation, bytes))
    }

    fn trim(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: both handles last as long as the context. The pool lets go only of memory whose
        // release the host has seen done.
        unsafe {
            self.context
                .check(sys::cuStreamSynchronize(self.releases.0))?;
            self.context.check(sys::cuMemPoolTrimTo(self.pool.0, 0))
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let memory = &self.memory;
        let stream = self
            .maker
            .upgrade()
            .map_or(memory.releases, |maker| maker.0);
        // A GPU that has been lost has nothing to give back.
        if memory.context.bind().is_ok() {
            // SAFETY: work that uses it is either ahead of this on the stream, or done.
            drop(
                memory
                    .context
                    .check(unsafe { sys::cuMemFreeAsync(self.address, stream.0) }),
            );
            let later = memory.clone();
            memory.idle.then(move || drop(later.trim()));
        }
    }
}

pub(super) fn address_of(buffer: &Buffer) -> CUdeviceptr {
    buffer.device_memory::<Allocation>().address
}
