//! What a device must do: hold bytes, and run kernels on them.

mod cancel;

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

pub use self::cancel::Cancel;
use crate::error::{Error, Result, error};
use crate::kernel::{Blame, Kernel, Slot};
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

    /// Refuses a kernel that this device lacks, or gives the bytes of scratch space that it needs.
    fn prepare(&self, kernel: &Kernel) -> Result<usize>;

    fn queue(&self) -> Result<Box<dyn Queue + '_>>;
}

/// Work that is done in order, though perhaps not until [`Queue::finish`]. A buffer that it made may
/// drop at any time; any other that it has been shown must outlive it. Dropping it waits too.
pub trait Queue {
    /// A buffer with unknown contents, for bytes that the caller has reserved.
    fn allocate(&mut self, bytes: usize) -> Result<Buffer>;

    /// A buffer is written from its start to its end: what lies past `bytes` becomes unknown.
    fn write(&mut self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// `blame` is for an error that only [`Queue::finish`] can report.
    fn run(
        &mut self,
        kernel: &Kernel,
        buffers: Buffers<'_>,
        cancel: &Cancel,
        blame: Blame,
    ) -> Result<()>;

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
