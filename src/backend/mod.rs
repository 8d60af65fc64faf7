//! What a device must do: hold bytes, and run kernels on them.

mod cancel;
pub(crate) mod cpu;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

pub(crate) use cancel::Cancel;

use crate::error::Result;
use crate::kernel::{Kernel, Slot};
use crate::memory::Buffer;
use crate::tensor::{Device, Storage};

pub(crate) trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// A buffer with unknown contents, for bytes that the caller has reserved.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    fn write(&self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// The result may keep the storage alive rather than copy from it.
    fn read(&self, storage: &Arc<Storage>, range: Range<usize>) -> Result<Bytes>;

    /// Refuses a kernel that this device lacks, or gives the bytes of scratch space that it needs.
    fn prepare(&self, kernel: &Kernel) -> Result<usize>;

    fn run(&self, kernel: &Kernel, buffers: Buffers<'_>, cancel: &Cancel) -> Result<()>;
}

/// The buffers behind one kernel's operands.
#[derive(Default)]
pub(crate) struct Buffers<'a> {
    pub(crate) inputs: SmallVec<[(Slot, &'a Buffer); 4]>,
    pub(crate) outputs: SmallVec<[(Slot, &'a mut Buffer); 2]>,
    /// An input whose buffer the first output has taken over, so that the kernel runs in place.
    pub(crate) donor: Option<Slot>,
}
