//! What a device must do: hold bytes, and run kernels on them.

use std::any::Any;
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use smallvec::SmallVec;

pub use crate::cancel::{Cancel, Pacer};
use crate::error::{Error, Result, error};
use crate::kernel::{Fusion, Kernel, Provenance, Slot};
use crate::memory::{Budget, Buffer, Workspace};
use crate::tensor::{Device, Storage};

/// What is known about a device without opening it.
#[derive(Clone, Default)]
pub struct DeviceInfo {
    pub device: Device,
    /// A GPU's product name, and any reason why it cannot be used.
    pub description: String,
    pub is_unusable: bool,
    /// Whether it is a driver that imitates a GPU on the CPU.
    pub is_software: bool,
    pub max_tensor_bytes: Option<u64>,
}

pub trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// The limit on all that the server holds on this device.
    fn budget(&self) -> &Arc<Budget>;

    /// Whether the backend can run kernels that are fused in this way.
    fn accepts(&self, _fusion: Fusion) -> bool {
        false
    }

    /// Roughly the size of a tensor that is still in the device's fast caches when the next kernel reads it.
    fn cache_bytes(&self) -> usize {
        0
    }

    /// Decides how to run a kernel, once for any number of runs. Fails if the device cannot run it.
    fn compile(&self, kernel: &Kernel) -> Result<Compiled>;

    fn queue(&self) -> Result<Box<dyn Queue + '_>>;
}

/// Opens the devices that a program uses.
pub trait Backends {
    fn open(&self, device: Device) -> Result<Arc<dyn Backend>>;
}

/// What a backend has decided about one kernel.
#[derive(Default)]
pub struct Compiled {
    /// The device memory that each run of the kernel needs, besides its operands.
    pub scratch_bytes: usize,
    /// Roughly what `choices` takes on the heap.
    pub heap_bytes: usize,
    choices: Option<Box<dyn Any + Send + Sync>>,
}

impl Compiled {
    pub fn with_scratch(scratch_bytes: usize) -> Self {
        Self {
            scratch_bytes,
            ..Self::default()
        }
    }

    /// Stores the backend's decisions for its queue. `choices` owns `more_bytes` of the heap.
    pub fn with_choices<T: Any + Send + Sync>(self, choices: T, more_bytes: usize) -> Self {
        Self {
            heap_bytes: size_of::<T>() + more_bytes,
            choices: Some(Box::new(choices)),
            ..self
        }
    }

    /// What was given to [`Self::with_choices`]. Panics if that had another type.
    pub fn choices<T: Any>(&self) -> &T {
        let choices = self.choices.as_ref().and_then(|any| any.downcast_ref());
        choices.expect("the kernel was compiled by the backend that runs it")
    }
}

/// A kernel that is ready to run.
pub struct CompiledKernel {
    pub kernel: Kernel,
    pub compiled: Compiled,
    pub provenance: Provenance,
}

impl CompiledKernel {
    /// The address and the length of the kernel's description, and of the backend's choices.
    #[inline]
    pub fn heap_parts(&self) -> [(*const u8, usize); 2] {
        let choices = self.compiled.choices.as_deref();
        let of_choices =
            |any: &(dyn Any + Send + Sync)| (std::ptr::from_ref(any).cast(), size_of_val(any));
        [
            (self.kernel.address(), self.kernel.own_bytes()),
            choices.map_or((std::ptr::null(), 0), of_choices),
        ]
    }
}

/// Runs work in order, though perhaps not until [`Queue::finish`].
///
/// Any buffer may be dropped at any time, because a queue keeps the memory that its pending work
/// uses. Dropping a queue waits for its pending work, or discards it.
pub trait Queue {
    /// Allocates a buffer with unspecified contents. The caller has reserved the bytes.
    fn allocate(&mut self, bytes: usize) -> Result<Buffer>;

    /// Copies `bytes` to `offset`. Write a buffer from start to end, because a write leaves the
    /// bytes after it unspecified.
    fn write(&mut self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Runs or queues a kernel. If it fails later, [`Queue::finish`] gives an error that names its
    /// step.
    fn run(&mut self, kernel: &CompiledKernel, buffers: Buffers<'_>, cancel: &Cancel)
    -> Result<()>;

    /// Hints that these kernels are about to be run, in this order.
    fn expect(&self, _kernels: &[CompiledKernel]) {}

    /// Waits for all queued work, and copies the bytes of `reads` to the host.
    fn finish(&mut self, reads: &mut [Read<'_>]) -> Result<()>;
}

pub struct Read<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
    pub into: &'a mut [u8],
}

/// The buffers behind one kernel's operands.
#[derive(Default)]
pub struct Buffers<'a> {
    pub inputs: SmallVec<[(Slot, &'a Buffer); 4]>,
    pub outputs: SmallVec<[(Slot, &'a mut Buffer); 2]>,
    /// An input whose buffer the first output has taken over, so that the kernel runs in place.
    pub donor: Option<Slot>,
    /// Where the CPU takes scratch space from, as far as it fits.
    pub scratch: Option<&'a Arc<Workspace>>,
    /// Is set for a kernel that reads or writes strings.
    pub unplanned: Option<&'a UnplannedMemory>,
}

/// Memory whose size depends on the bytes of strings, so that a kernel must reserve it as it runs.
pub struct UnplannedMemory {
    /// Pays for working memory.
    pub budget: Arc<Budget>,
    /// Pays for `strings`.
    pub strings_budget: Arc<Budget>,
    /// The kernel leaves the storage of its output of strings here.
    pub strings: OnceLock<Storage>,
}

/// Returns ranges of storage on the queue's device. A GPU's are copied, which finishes the queue.
/// The CPU's are not copied, so each keeps its whole storage alive.
pub fn fetch(queue: &mut dyn Queue, parts: &[(&Arc<Storage>, Range<usize>)]) -> Result<Vec<Bytes>> {
    if parts
        .first()
        .is_some_and(|(storage, _)| storage.device() == Device::Cpu)
    {
        let lend = |(storage, range): &(&Arc<Storage>, Range<usize>)| {
            storage.host_bytes().slice(range.clone())
        };
        return Ok(parts.iter().map(lend).collect());
    }
    let mut copies: Vec<_> = parts
        .iter()
        .map(|(_, range)| vec![0; range.len()])
        .collect();
    let reads = parts
        .iter()
        .zip(&mut copies)
        .map(|((storage, range), into)| Read {
            buffer: storage.buffer(),
            offset: range.start,
            into,
        });
    queue.finish(&mut reads.collect::<Vec<_>>())?;
    Ok(copies.into_iter().map(Bytes::from).collect())
}

pub fn index_out_of_range(index: impl Display, length: impl Display) -> Error {
    error!(
        IndexOutOfRange,
        "index {index} is out of range for an axis of {length}"
    )
}
