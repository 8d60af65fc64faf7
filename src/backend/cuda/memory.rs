//! Device memory, from the driver's stream-ordered pool.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUdeviceptr};
use parking_lot::Mutex;

use super::context::{Context, Handle};
use crate::error::Result;
use crate::memory::Buffer;

/// After this long with nothing freed, the pool's spare memory goes back to the card's other users.
const IDLE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Memory {
    context: Arc<Context>,
    pool: Handle<sys::CUmemoryPool>,
    /// For buffers that no work uses any more. Nothing else is queued on it, so they are free at once.
    releases: Handle<sys::CUstream>,
    last_release: Mutex<Instant>,
    trimming: AtomicBool,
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
            last_release: Mutex::new(Instant::now()),
            trimming: AtomicBool::new(false),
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

    /// A thread runs only until the pool is trimmed, so that an idle server never wakes.
    fn trim_when_idle(self: &Arc<Self>) {
        *self.last_release.lock() = Instant::now();
        if self.trimming.swap(true, SeqCst) {
            return;
        }
        let memory = self.clone();
        let thread = std::thread::Builder::new().name("tenside-trim".into());
        if thread.spawn(move || memory.wait_and_trim()).is_err() {
            self.trimming.store(false, SeqCst);
        }
    }

    fn wait_and_trim(&self) -> Result<()> {
        let rest = || IDLE_TIME.checked_sub(self.last_release.lock().elapsed());
        std::iter::from_fn(rest).for_each(std::thread::sleep);
        self.trimming.store(false, SeqCst);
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
            memory.trim_when_idle();
        }
    }
}

pub(super) fn address_of(buffer: &Buffer) -> CUdeviceptr {
    buffer.device_memory::<Allocation>().address
}
