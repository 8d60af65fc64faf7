//! How fetched elements go into a message: as `data` or `bytes_values`, or as the other `values`.

use bytes::Bytes;
use tenside_core::error::{Error, Result, ensure};
use tenside_core::strings::Strings;
use tenside_core::tensor::{DType, Device, Layout, Tensor};
use tenside_graph::Form;

use crate::proto::TensorData;

pub(super) trait ReplyForm {
    /// The form for a request's `as_values`.
    fn new(as_values: bool) -> Self;

    /// The most that `count` elements take in a message.
    fn wire_bytes(self, dtype: DType, count: usize) -> usize;

    /// How many copies of the elements are made on their way from a device into a message.
    fn copies(self, device: Device) -> usize;

    /// Where a tensor starts in its storage, if its bytes can be sent as they are.
    fn first_byte(self, tensor: &Tensor) -> Option<usize>;

    /// Puts fetched bytes in the field for this form. They came from elements of `dtype`.
    fn fill(self, reply: &mut TensorData, bytes: Bytes, dtype: DType) -> Result<()>;

    /// Puts a view of a buffer of strings in the field for this form.
    fn fill_strings(self, reply: &mut TensorData, buffer: &Bytes, layout: &Layout) -> Result<()>;
}

impl ReplyForm for Form {
    fn new(as_values: bool) -> Self {
        if as_values { Self::Values } else { Self::Bytes }
    }

    fn wire_bytes(self, dtype: DType, count: usize) -> usize {
        match self {
            Self::Bytes => dtype.bytes_for(count),
            Self::Values if dtype.holds_floats() => 8 * count,
            Self::Values => 10 * count,
        }
    }

    fn copies(self, device: Device) -> usize {
        usize::from(device != Device::Cpu) + usize::from(self == Self::Values)
    }

    fn first_byte(self, Tensor { dtype, layout, .. }: &Tensor) -> Option<usize> {
        let is_ready = self == Self::Bytes && self.is_ready(*dtype, layout);
        is_ready.then(|| dtype.bytes_for(layout.offset()))
    }

    fn fill(self, reply: &mut TensorData, bytes: Bytes, dtype: DType) -> Result<()> {
        match (self, self.dtype(dtype)) {
            (Self::Bytes, _) => reply.data = bytes,
            (Self::Values, DType::F64) => reply.values = bytemuck::pod_collect_to_vec(&bytes),
            (Self::Values, _) => reply.int_values = bytemuck::pod_collect_to_vec(&bytes),
        }
        let wrapped = dtype == DType::U64 && reply.int_values.iter().any(|&value| value < 0);
        ensure!(
            !wrapped,
            InvalidData,
            "a u64 is too large for `int_values`; leave `as_values` off"
        );
        Ok(())
    }

    fn fill_strings(self, reply: &mut TensorData, buffer: &Bytes, layout: &Layout) -> Result<()> {
        let strings = Strings::new(buffer, layout);
        let indices = 0..strings.count();
        let as_bytes = |index| buffer.slice(strings.range(index));
        let as_text = |index| {
            let explain = |error: Error| {
                let error = error.context(format!("item {index} cannot be sent with `as_values`"));
                error.with_figure("item", index as u64)
            };
            strings.text(index).map(String::from).map_err(explain)
        };
        match self {
            Self::Bytes => reply.bytes_values = indices.map(as_bytes).collect(),
            Self::Values => reply.string_values = indices.map(as_text).collect::<Result<_>>()?,
        }
        Ok(())
    }
}
