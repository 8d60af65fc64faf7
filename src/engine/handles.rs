//! Describes a tensor, for a reply.

use tenside_core::tensor::{DType, Device, Layout, Tensor};

use crate::proto::{TensorHandle, WireDType};

/// The most that a handle takes in a reply besides its contents: a key and a length.
pub(super) const HANDLE_HEAD_BYTES: usize = 5;

/// Without a version, or anything about the storage.
pub(super) fn view_handle(
    name: String,
    dtype: DType,
    layout: &Layout,
    device: Device,
) -> TensorHandle {
    TensorHandle {
        name,
        dtype: dtype.to_wire().into(),
        shape: layout.shape().to_wire(),
        strides: layout
            .strides()
            .iter()
            .map(|&stride| stride as i64)
            .collect(),
        offset: layout.offset() as i64,
        contiguous: layout.is_contiguous(),
        device: device.to_string(),
        size_bytes: dtype.bytes_for(layout.count()) as u64,
        ..TensorHandle::default()
    }
}

pub(super) fn tensor_handle(name: String, version: u64, tensor: &Tensor) -> TensorHandle {
    let buffer = tensor.storage.buffer();
    TensorHandle {
        version,
        storage_bytes: buffer.len() as u64,
        mapped: buffer.is_mapped(),
        ..view_handle(name, tensor.dtype, &tensor.layout, tensor.storage.device())
    }
}
