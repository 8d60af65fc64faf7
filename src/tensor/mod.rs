//! What a tensor is: a dtype, and a layout over shared storage.

mod dtype;
mod layout;
mod shape;
mod storage;

use std::sync::Arc;

pub(crate) use dtype::{DType, Kind};
pub(crate) use layout::Layout;
pub(crate) use shape::{Dims, MAX_RANK, Shape};
pub(crate) use storage::{Device, Storage};

/// An immutable view of storage. Cloning it copies no elements.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) storage: Arc<Storage>,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
}

impl Tensor {
    /// The size of its own elements, laid end to end.
    pub(crate) fn size_bytes(&self) -> usize {
        self.dtype.bytes_for(self.layout.count())
    }
}
