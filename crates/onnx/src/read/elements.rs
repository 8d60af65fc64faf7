//! Holds a tensor's bytes while they are read, and turns them into storage.

use std::sync::Arc;

use tenside_core::error::{Result, ensure};
use tenside_core::memory::{Buffer, Reservation};
use tenside_core::tensor::{DType, Device, Layout, Shape, Storage, Tensor};

use super::options::ReadOptions;
use crate::element_type::ElementType;

/// A buffer on the CPU whose first `len` bytes have been written.
pub(super) struct Elements {
    // Declared first so that it is freed before its reservation is.
    buffer: Buffer,
    reservation: Reservation,
    len: usize,
}

/// All about a tensor but its elements.
#[derive(Clone)]
pub(super) struct Description {
    pub(super) element_type: ElementType,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
}

impl Description {
    fn has_nibbles(&self) -> bool {
        [ElementType::INT4, ElementType::UINT4].contains(&self.element_type)
    }

    /// The size of the elements in a file, where two 4-bit integers share a byte.
    pub(super) fn packed_bytes(&self) -> usize {
        match self.has_nibbles() {
            true => self.shape.count().div_ceil(2),
            false => self.dtype.bytes_for(self.shape.count()),
        }
    }

    pub(super) fn check_size(&self, bytes: u64) -> Result<()> {
        ensure!(
            bytes == self.packed_bytes() as u64,
            InvalidFile,
            "it has {bytes} bytes of elements, but {}{} takes {}",
            self.element_type,
            self.shape,
            self.packed_bytes()
        );
        Ok(())
    }

    pub(super) fn tensor(&self, storage: Arc<Storage>) -> Tensor {
        Tensor {
            storage,
            dtype: self.dtype,
            layout: Layout::contiguous(self.shape.clone()),
        }
    }
}

impl Elements {
    pub(super) fn with_capacity(capacity: usize, options: &ReadOptions) -> Result<Self> {
        let reservation = options.budget.reserve(capacity as u64)?;
        Ok(Self {
            buffer: options.cpu.queue()?.allocate(capacity)?,
            reservation,
            len: 0,
        })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer.bytes()[..self.len]
    }

    /// Adds `count` bytes, which the caller must overwrite.
    pub(super) fn extend(&mut self, count: usize, options: &ReadOptions) -> Result<&mut [u8]> {
        let start = self.len;
        let end = start.saturating_add(count);
        if end > self.buffer.len() {
            self.move_to(end.max(2 * self.buffer.len()), options)?;
        }
        self.len = end;
        Ok(&mut self.buffer.bytes_mut()[start..end])
    }

    fn move_to(&mut self, capacity: usize, options: &ReadOptions) -> Result<()> {
        let mut moved = Self::with_capacity(capacity, options)?;
        moved.buffer.bytes_mut()[..self.len].copy_from_slice(self.bytes());
        moved.len = self.len;
        *self = moved;
        Ok(())
    }

    /// Keeps the low `to` bytes of each little-endian integer of `from` bytes.
    pub(super) fn narrow(&mut self, from: usize, to: usize) {
        let count = self.len / from;
        let bytes = self.buffer.bytes_mut();
        for index in 0..count {
            bytes.copy_within(index * from..index * from + to, index * to);
        }
        self.len = count * to;
    }

    pub(super) fn into_storage(mut self, options: &ReadOptions) -> Result<Arc<Storage>> {
        if self.len < self.buffer.len() {
            self.move_to(self.len, options)?;
        }
        let storage = Storage::new(Device::Cpu, self.buffer, self.reservation);
        Ok(Arc::new(storage))
    }

    /// The bytes are as `raw_data` has them.
    pub(super) fn into_tensor(
        mut self,
        description: &Description,
        options: &ReadOptions,
    ) -> Result<Tensor> {
        description.check_size(self.len as u64)?;
        if description.has_nibbles() {
            self = self.widen_nibbles(description, options)?;
        }
        if description.dtype == DType::Bool {
            for byte in &mut self.buffer.bytes_mut()[..self.len] {
                *byte = u8::from(*byte != 0);
            }
        }
        Ok(description.tensor(self.into_storage(options)?))
    }

    /// The first element of each byte is in its low bits.
    fn widen_nibbles(&self, description: &Description, options: &ReadOptions) -> Result<Self> {
        let count = description.shape.count();
        let is_signed = description.element_type == ElementType::INT4;
        let from_high_bits = |byte: u8| match is_signed {
            true => (byte as i8 >> 4) as u8,
            false => byte >> 4,
        };
        let mut wide = Self::with_capacity(count, options)?;
        for (pair, &byte) in wide.extend(count, options)?.chunks_mut(2).zip(self.bytes()) {
            pair[0] = from_high_bits(byte << 4);
            if let Some(second) = pair.get_mut(1) {
                *second = from_high_bits(byte);
            }
        }
        Ok(wide)
    }
}
