//! What a tensor is: a dtype, and a layout over shared storage.

mod dtype;
mod float_range;
mod layout;
mod shape;
mod storage;

use std::sync::Arc;

pub use dtype::{DType, Kind};
pub use float_range::values_within;
pub use layout::Layout;
pub use shape::{Dims, MAX_RANK, Shape};
pub use storage::{Device, Storage};

/// An immutable view of storage. Cloning it copies no elements.
#[derive(Clone)]
pub struct Tensor {
    pub storage: Arc<Storage>,
    pub dtype: DType,
    pub layout: Layout,
}

impl Tensor {
    /// The size that the view's elements would have if they were contiguous.
    pub fn size_bytes(&self) -> usize {
        self.dtype.bytes_for(self.layout.count())
    }
}
