//! Gets a tensor's elements out, in row-major order, in the form that a reply wants.

use std::ops::Range;

use tenside_core::backend::fetch;
use tenside_core::error::Result;
use tenside_core::tensor::{Layout, Shape, Tensor};
use tenside_graph::{Form, KernelGraph, Payer, Plan};

use crate::engine::reply_form::ReplyForm;
use crate::engine::{Call, waiting_for};
use crate::proto::TensorData;

/// Appends to `found` the rectangular views that cover a row-major range of a layout, in order.
fn cover_with_views(layout: &Layout, range: Range<usize>, found: &mut Vec<Layout>) {
    if range.is_empty() {
        return;
    }
    if range.len() == layout.count() {
        return found.push(layout.clone());
    }
    let inner = layout.count() / layout.shape()[0];
    let first = range.start.div_ceil(inner);
    let end = range.end / inner;
    let row = |nth: usize| layout.narrow(0, nth, 1).remove_axis(0);
    if first > end {
        return cover_with_views(&row(end), range.start % inner..range.end % inner, found);
    }
    if range.start < first * inner {
        cover_with_views(&row(first - 1), range.start % inner..inner, found);
    }
    if first < end {
        found.push(layout.narrow(0, first, end - first));
    }
    if end * inner < range.end {
        cover_with_views(&row(end), 0..range.end % inner, found);
    }
}

impl Call {
    /// Returns a byte range of a tensor that has passed `check_rows`. For `Form::Values`, the range
    /// must hold whole blocks.
    pub(in crate::engine) async fn extract(
        &self,
        tensor: &Tensor,
        bytes: Range<usize>,
        form: Form,
    ) -> Result<TensorData> {
        let dtype = tensor.dtype;
        let mut part = TensorData::default();
        if let Some(start) = form.first_byte(tensor) {
            let backend = self.backend(tensor.storage.device())?;
            let range = start + bytes.start..start + bytes.end;
            let copy = || fetch(&mut *backend.queue()?, &[(&tensor.storage, range)]);
            part.data = waiting_for(backend.device(), copy)?.remove(0);
            return Ok(part);
        }
        let blocks = bytes.start / dtype.block_bytes()..bytes.end.div_ceil(dtype.block_bytes());
        let elements = blocks.start * dtype.block_len()..blocks.end * dtype.block_len();
        let mut graph = KernelGraph::new(tensor.storage.device());
        let whole = graph.resident(tensor.clone());
        let mut parts = Vec::new();
        let staged = graph.output(form.dtype(dtype), Shape::new([elements.len()])?)?;
        cover_with_views(&whole.layout, elements, &mut parts);
        let mut done = 0;
        for layout in parts {
            let target = graph.reshape(&staged.narrow(0, done, layout.count()), layout.shape())?;
            done += layout.count();
            graph.assign(&target, &whole.view(layout))?;
        }
        let plan = Plan::new(&self.engine.devices, graph, [(staged.slot, Payer::Caller)])?;
        // The server's budget is charged, so that a session at its memory limit can still download.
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
