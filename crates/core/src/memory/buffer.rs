//! Bytes on the heap, in pooled pages, in a workspace, in a mapped file, or on a GPU.

use std::any::Any;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::Mmap;

use super::free_list::Lease;
use super::heap::HeapBuffer;
use super::workspace::{Part, Place, Workspace};

/// Unless it is mapped, a buffer starts on a cache line. A new one may hold another tensor's old
/// bytes, so its owner overwrites all of it before anyone reads it.
pub struct Buffer {
    backing: Backing,
    len: usize,
}

enum Backing {
    Heap(HeapBuffer),
    Pooled(Lease),
    Part(Part),
    Mapped(Arc<MappedFile>, usize),
    /// GPU memory, in a type that only its backend knows.
    Device(Box<dyn Any + Send + Sync>),
}

impl Buffer {
    pub(super) fn heap(len: usize) -> Self {
        let backing = Backing::Heap(HeapBuffer::new(len));
        Self { backing, len }
    }

    pub(super) fn pooled(lease: Lease, len: usize) -> Self {
        let backing = Backing::Pooled(lease);
        Self { backing, len }
    }

    /// Gives up a host buffer, to lend out its parts.
    #[allow(unsafe_code)]
    pub fn into_workspace(self) -> Arc<Workspace> {
        let mut owner = Box::new(self);
        let bytes = owner.bytes_mut().into();
        // SAFETY: a buffer that can be written starts on a cache line, and its bytes do not move with it.
        unsafe { Workspace::new(bytes, owner) }
    }

    /// Part of a workspace, or `None` if that place is not free.
    pub fn part_of(workspace: &Arc<Workspace>, len: usize, place: Place) -> Option<Self> {
        let backing = Backing::Part(workspace.lend(len, place)?);
        Some(Self { backing, len })
    }

    /// Part of a file, or `None` if the file is shorter than that.
    pub fn mapped(file: &Arc<MappedFile>, range: Range<usize>) -> Option<Self> {
        let len = file.map.get(range.clone())?.len();
        let backing = Backing::Mapped(file.clone(), range.start);
        Some(Self { backing, len })
    }

    pub fn on_device(memory: impl Any + Send + Sync, len: usize) -> Self {
        let backing = Backing::Device(Box::new(memory));
        Self { backing, len }
    }

    pub fn device_memory<T: Any>(&self) -> &T {
        match &self.backing {
            Backing::Device(memory) => memory.downcast_ref(),
            _ => None,
        }
        .expect("a backend is shown only its own buffers")
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_on_heap(&self) -> bool {
        matches!(self.backing, Backing::Heap(_))
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.backing, Backing::Mapped(..))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let bytes = match &self.backing {
            Backing::Heap(buffer) => buffer.bytes(),
            Backing::Pooled(lease) => lease.bytes(),
            Backing::Part(part) => part.bytes(),
            Backing::Mapped(file, start) => &file.map[*start..],
            Backing::Device(_) => unreachable!("the host cannot read a GPU's memory"),
        };
        &bytes[..self.len]
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let bytes = match &mut self.backing {
            Backing::Heap(buffer) => buffer.bytes_mut(),
            Backing::Pooled(lease) => lease.bytes_mut(),
            Backing::Part(part) => part.bytes_mut(),
            Backing::Mapped(..) => unreachable!("a mapped buffer goes straight into a Storage"),
            Backing::Device(_) => unreachable!("the host cannot write a GPU's memory"),
        };
        &mut bytes[..self.len]
    }
}

/// A read-only file in the page cache, counted in a gauge for as long as it is mapped.
pub struct MappedFile {
    map: Mmap,
    gauge: Arc<AtomicU64>,
}

impl MappedFile {
    /// # Safety
    /// The file must not be changed or cut short while the result lives.
    #[allow(unsafe_code)]
    pub(super) unsafe fn new(file: &File, gauge: Arc<AtomicU64>) -> std::io::Result<Self> {
        // SAFETY: the caller guarantees it.
        let map = unsafe { Mmap::map(file) }?;
        gauge.fetch_add(map.len() as u64, Relaxed);
        Ok(Self { map, gauge })
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        self.gauge.fetch_sub(self.map.len() as u64, Relaxed);
    }
}
