//! Gets a tensor from its file into storage: by mapping it, or by reading it to the host or a GPU.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use tenside_core::backend::{Backend, Cancel};
use tenside_core::error::{Result, error};
use tenside_core::memory::{Budget, Buffer, MappedFile};
use tenside_core::tensor::{DType, Device, Dims, Layout, Storage, Tensor};
use tenside_formats::{Elements, Entry, file_error};

use super::{Call, Origin};

const PIECE_BYTES: usize = 1 << 20;

/// A tensor of the file, with the name and the dtype that it is to have.
pub(super) struct Chosen {
    pub(super) entry: Entry,
    pub(super) name: String,
    pub(super) dtype: DType,
}

pub(super) struct Reader<O> {
    call: Call,
    pub(super) origin: Arc<O>,
    /// Where the tensors end up.
    pub(super) backend: Arc<dyn Backend>,
    /// The model's files that are mapped so far.
    mappings: Mutex<HashMap<RawFd, Arc<MappedFile>>>,
}

impl<O: Origin> Reader<O> {
    pub(super) fn new(call: &Call, origin: Arc<O>, device: Device) -> Result<Self> {
        Ok(Self {
            call: call.clone(),
            origin,
            backend: call.backend(device)?,
            mappings: Mutex::default(),
        })
    }

    /// The memory that the tensor takes once it is bound.
    pub(super) fn bytes_to_keep(&self, chosen: &Chosen) -> u64 {
        let Chosen { entry, dtype, .. } = chosen;
        if entry.dtype == *dtype && self.place_to_map(entry).is_some() {
            return 0;
        }
        dtype.bytes_for(entry.shape.count()) as u64
    }

    /// The tensor as the file has it: in the file's dtype, and perhaps column-major.
    pub(super) fn read(&self, chosen: &Chosen, cancel: &Cancel) -> Result<Tensor> {
        let Chosen { entry, name, dtype } = chosen;
        let budget = self.call.scope.budget_for(name);
        self.origin.begin_tensor(self.bytes_to_keep(chosen));
        // Blocks are encoded on the CPU, wherever they end up.
        let becomes_blocks = *dtype != entry.dtype && dtype.block_len() > 1;
        let storage = match self.place_to_map(entry) {
            Some((file, start)) => self.map(file, start, entry, &budget)?,
            None if self.backend.device() == Device::Cpu || becomes_blocks => {
                self.read_to_host(entry, &budget, cancel)?
            }
            None => self.read_to_gpu(entry, &budget, cancel)?,
        };
        let mut layout = Layout::contiguous(entry.stored_shape()?);
        if entry.column_major {
            layout = layout.permute(&(0..layout.rank()).rev().collect::<Dims>());
        }
        Ok(Tensor {
            storage: Arc::new(storage),
            dtype: entry.dtype,
            layout,
        })
    }

    /// The file and offset from which a tensor can be mapped, if any. A misaligned tensor cannot
    /// be.
    fn place_to_map<'a>(&self, entry: &'a Entry) -> Option<(&'a File, u64)> {
        let may_map = self.origin.may_be_mapped() && self.backend.device() == Device::Cpu;
        let alignment = entry.dtype.alignment() as u64;
        entry.local_range().filter(|(_, start)| {
            may_map && entry.size_bytes() > 0 && start.is_multiple_of(alignment)
        })
    }

    /// The file is one that [`Self::place_to_map`] gave.
    #[allow(unsafe_code)]
    fn map(&self, file: &File, start: u64, entry: &Entry, budget: &Arc<Budget>) -> Result<Storage> {
        let mut mappings = self.mappings.lock();
        let mapping = match mappings.get(&file.as_raw_fd()) {
            Some(mapping) => mapping.clone(),
            // SAFETY: the volume is marked `mmap`, which is the operator's promise that its files
            // never change, and the server never writes to such a volume.
            None => unsafe { self.call.engine.pool.map(file) }.map_err(file_error)?,
        };
        let start = start as usize;
        let buffer = Buffer::mapped(&mapping, start..start + entry.size_bytes());
        let buffer = buffer.ok_or_else(|| {
            error!(
                InvalidFile,
                "tensor {:?}: the file is cut short", entry.name
            )
        })?;
        mappings.insert(file.as_raw_fd(), mapping);
        Ok(Storage::new(Device::Cpu, buffer, budget.reserve(0)?))
    }

    fn read_to_host(
        &self,
        entry: &Entry,
        budget: &Arc<Budget>,
        cancel: &Cancel,
    ) -> Result<Storage> {
        let engine = &self.call.engine;
        let reservation = budget.reserve(entry.size_bytes() as u64)?;
        let mut buffer = engine.pool.allocate(entry.size_bytes())?;
        if entry.local_range().is_some() {
            let threads = engine.scheduler.threads();
            entry.read_into(buffer.bytes_mut(), threads, || cancel.check())?;
        } else {
            let mut pieces = buffer.bytes_mut().chunks_mut(PIECE_BYTES);
            entry
                .read(|elements| pieces.try_for_each(|piece| self.fill(elements, piece, cancel)))?;
        }
        Ok(Storage::new(Device::Cpu, buffer, reservation))
    }

    /// Reads a piece at a time, so that the host needs no memory for the whole tensor.
    fn read_to_gpu(&self, entry: &Entry, budget: &Arc<Budget>, cancel: &Cancel) -> Result<Storage> {
        let size = entry.size_bytes();
        let reservation = budget
            .on_device(self.backend.budget())
            .reserve(size as u64)?;
        let server = &self.call.engine.arena.budget;
        let _stage_room = server.reserve(size.min(PIECE_BYTES) as u64)?;
        let mut stage = vec![0; size.min(PIECE_BYTES)];
        let mut queue = self.backend.queue()?;
        let mut buffer = queue.allocate(size)?;
        entry.read(|elements| {
            (0..size).step_by(PIECE_BYTES).try_for_each(|start| {
                let piece = &mut stage[..PIECE_BYTES.min(size - start)];
                self.fill(elements, piece, cancel)?;
                queue.write(&mut buffer, start, piece)
            })
        })?;
        queue.finish(&mut [])?;
        Ok(Storage::new(self.backend.device(), buffer, reservation))
    }

    fn fill(&self, elements: &mut Elements<'_>, piece: &mut [u8], cancel: &Cancel) -> Result<()> {
        cancel.check()?;
        elements.fill(piece)?;
        self.origin.count_bytes(piece.len() as u64);
        Ok(())
    }
}
