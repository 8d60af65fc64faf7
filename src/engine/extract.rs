//! Gets a tensor's elements out, in row-major order, in the form that a reply wants.

use std::ops::Range;

use bytes::Bytes;
use tenside_core::backend::fetch;
use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::{Graph, Operand};
use tenside_core::tensor::{DType, Device, Layout, Shape, Tensor};

use super::{Call, waiting_for};
use crate::program::{Payer, Plan};
use crate::proto::TensorData;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Bytes,
    /// `values` or `int_values`, whichever fits the dtype.
    Values,
}

impl Form {
    pub(super) fn new(as_values: bool) -> Self {
        if as_values { Self::Values } else { Self::Bytes }
    }

    /// The dtype in which elements of `dtype` go out.
    fn dtype(self, dtype: DType) -> DType {
        match self {
            Self::Bytes => dtype,
            Self::Values if dtype.holds_floats() => DType::F64,
            Self::Values => DType::I64,
        }
    }

    /// The most that `count` elements take in a message.
    pub(super) fn wire_bytes(self, dtype: DType, count: usize) -> usize {
        match self {
            Self::Bytes => dtype.bytes_for(count),
            Self::Values if dtype.holds_floats() => 8 * count,
            Self::Values => 10 * count,
        }
    }

    /// How many copies of the elements are made on their way from a device into a message.
    pub(super) fn copies(self, device: Device) -> usize {
        usize::from(device != Device::Cpu) + usize::from(self == Self::Values)
    }

    /// Whether the storage already holds what goes out. A stored bool may be any byte.
    fn is_ready(self, dtype: DType, layout: &Layout) -> bool {
        self.dtype(dtype) == dtype && dtype != DType::Bool && layout.is_contiguous()
    }

    /// Where a tensor starts in its storage, if its bytes go out as they lie.
    pub(super) fn first_byte(self, Tensor { dtype, layout, .. }: &Tensor) -> Option<usize> {
        let lies_ready = self == Self::Bytes && self.is_ready(*dtype, layout);
        lies_ready.then(|| dtype.bytes_for(layout.offset()))
    }

    /// A contiguous value that [`Self::fill`] can read.
    pub(super) fn stage(self, graph: &mut Graph, value: &Operand) -> Result<Operand> {
        if self.is_ready(value.dtype, &value.layout) {
            return Ok(value.clone());
        }
        if self == Self::Bytes {
            check_rows(value.dtype, &value.layout)?;
        }
        graph.on(graph.device_of(value.slot), |graph| {
            graph.copy_as(value, self.dtype(value.dtype))
        })
    }

    /// Puts staged bytes in the field for this form. They came from elements of `dtype`.
    pub(super) fn fill(self, reply: &mut TensorData, bytes: Bytes, dtype: DType) -> Result<()> {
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
}

/// Cuts a range of a layout's elements into views, in order.
fn boxes(layout: &Layout, range: Range<usize>, found: &mut Vec<Layout>) {
    if range.is_empty() {
        return;
    }
    if range.len() == layout.count() {
        return found.push(layout.clone());
    }
    let inner = layout.count() / layout.shape()[0];
    let (first, end) = (range.start.div_ceil(inner), range.end / inner);
    let row = |nth: usize| layout.narrow(0, nth, 1).remove_axis(0);
    if first > end {
        return boxes(&row(end), range.start % inner..range.end % inner, found);
    }
    if range.start < first * inner {
        boxes(&row(first - 1), range.start % inner..inner, found);
    }
    if first < end {
        found.push(layout.narrow(0, first, end - first));
    }
    if end * inner < range.end {
        boxes(&row(end), 0..range.end % inner, found);
    }
}

/// Refuses a view that has no bytes in row-major order.
pub(super) fn check_rows(dtype: DType, layout: &Layout) -> Result<()> {
    let len = dtype.block_len();
    if len > 1 && layout.count() > 0 && layout.block_axis(len) != Some(layout.rank() - 1) {
        bail!(
            InvalidShape,
            "this view crosses {dtype}'s blocks; transpose it back, or use to_dtype to make it plain"
        );
    }
    Ok(())
}

impl Call {
    /// The elements in a range of the bytes of a tensor that has passed [`check_rows`]. As values,
    /// the range holds whole blocks.
    pub(super) async fn extract(
        &self,
        tensor: &Tensor,
        bytes: Range<usize>,
        form: Form,
    ) -> Result<TensorData> {
        let (dtype, mut part) = (tensor.dtype, TensorData::default());
        if let Some(start) = form.first_byte(tensor) {
            let (backend, range) = (
                self.backend(tensor.storage.device())?,
                start + bytes.start..start + bytes.end,
            );
            let copy = || fetch(&mut *backend.queue()?, &[(&tensor.storage, range)]);
            part.data = waiting_for(backend.device(), copy)?.remove(0);
            return Ok(part);
        }
        let blocks = bytes.start / dtype.block_bytes()..bytes.end.div_ceil(dtype.block_bytes());
        let elements = blocks.start * dtype.block_len()..blocks.end * dtype.block_len();
        let mut graph = Graph::default();
        graph.device = tensor.storage.device();
        let (whole, mut parts) = (graph.resident(tensor.clone()), Vec::new());
        let staged = graph.output(form.dtype(dtype), Shape::new([elements.len()])?)?;
        boxes(&whole.layout, elements, &mut parts);
        let mut done = 0;
        for layout in parts {
            let target = graph.reshape(&staged.narrow(0, done, layout.count()), layout.shape())?;
            done += layout.count();
            graph.assign(&target, &whole.view(layout))?;
        }
        let plan = Plan::new(&self.engine.devices, graph, [(staged.slot, Payer::Caller)])?;
        // A chunk or two at a time must get out even of a session that is full.
        let mut results = self
            .execute(plan, &self.engine.arena.budget, vec![staged], ())
            .await?;
        form.fill(&mut part, results.fetched.remove(0), dtype)?;
        if form == Form::Bytes {
            let skipped = bytes.start % dtype.block_bytes();
            part.data = part.data.slice(skipped..skipped + bytes.len());
        }
        Ok(part)
    }
}
