//! What a device must do: hold bytes, and run kernels on them.

mod cancel;

use std::any::Any;
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

pub use self::cancel::Cancel;
use crate::error::{Error, Result, error};
use crate::kernel::{Fusion, Kernel, Provenance, Slot};
use crate::memory::{Budget, Buffer};
use crate::tensor::{Device, Storage};

/// What can be told of a device without opening it.
#[derive(Clone, Default)]
pub struct Listing {
    pub device: Device,
    /// What its maker calls a GPU, and what keeps it from being used.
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

    /// Whether it runs kernels that are joined in this way.
    fn accepts(&self, _fusion: Fusion) -> bool {
        false
    }

    /// Decides how to run a kernel, once for any number of runs. Refuses one that this device lacks.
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
    /// What each run of the kernel needs on the device, besides its operands.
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

    /// Keeps something for the backend's queue to use. It owns `more_bytes` of the heap.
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

/// Runs work in order, though perhaps not until [`Queue::finish`].
///
/// Any buffer may be dropped at any time, because a queue keeps the memory that its pending work
/// uses. Dropping a queue waits for its pending work, or discards it.
pub trait Queue {
    /// A buffer with unknown contents, for bytes that the caller has reserved.
    fn allocate(&mut self, bytes: usize) -> Result<Buffer>;

    /// A buffer is written from its start to its end: what lies past `bytes` becomes unknown.
    fn write(&mut self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// An error that only [`Queue::finish`] can report says which step the kernel came from.
    fn run(&mut self, kernel: &CompiledKernel, buffers: Buffers<'_>, cancel: &Cancel)
    -> Result<()>;

    /// Waits for all that came before, and copies bytes out.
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
}

/// Finishes a queue, and gives ranges of storage on its device. Those on the CPU are not copies, so
/// each keeps its whole storage alive.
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
