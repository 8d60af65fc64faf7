//! Ops that read or write elements by index.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Gather, Operand, ScatterMode};
use tenside_core::tensor::{DType, Layout, Shape};

use super::fields::{debug_fields, fields};
use super::lowering::{Class, Lowering, Operation, same_dtype};
use super::strings;
use super::view::{self, Range};
use crate::kernels::KernelGraph;
use crate::value::Value;

fields! {
    pub struct Take {
        pub input: Value,
        pub indices: Value,
        pub axis: i64,
        pub dtype: Option<DType>,
    }
}

impl Operation for Take {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let indices = cx.typed(self.indices, Class::Integer)?;
        let axis = x.shape().axis(self.axis)?;
        let is_narrow = x.dtype.holds_floats() && !x.dtype.is_plain();
        let dtype = (self.dtype).unwrap_or(if is_narrow { DType::F32 } else { x.dtype });
        let table = match x.block_axis()? {
            None if x.dtype == DType::String => {
                Class::String.check(dtype)?;
                strings::spans_of(x)
            }
            None => x.clone(),
            Some(blocks) => {
                ensure!(
                    blocks + 1 == x.rank() && blocks != axis,
                    InvalidShape,
                    "a {} table's blocks must lie along its last axis, which cannot be indexed; use \
                 to_dtype to make them plain first",
                    x.dtype
                );
                x.bitcast(DType::U8)?
            }
        };
        let shape = table.shape().splice(axis..axis + 1, indices.shape())?;
        let length = table.shape()[axis];
        let stride = table.layout.strides()[axis];
        let others = table.view(table.layout.remove_axis(axis));
        let table = (0..indices.rank()).fold(others, |table, _| table.insert_axis(axis));
        let after = axis + 1..x.rank();
        let indices = after.fold(indices.clone(), |all, _| all.insert_axis(all.rank()));
        let picked = gather(cx, &table, &indices, length, stride, shape)?;
        match x.dtype {
            DType::String => Ok(strings::pick(cx, x, picked)),
            _ => cx.cast(&picked.bitcast(x.dtype)?, dtype),
        }
    }
}

/// The shape that `indices` and `x` broadcast to, with the indices' size on `axis`.
fn shape_along(x: &Operand, indices: &Operand, axis: usize) -> Result<Shape> {
    ensure!(
        x.rank() == indices.rank(),
        InvalidShape,
        "the indices must have the input's rank"
    );
    Shape::broadcast(&x.shape().with(axis, 1)?, indices.shape())
}

fields! {
    pub struct TakeAlongAxis {
        pub input: Value,
        pub indices: Value,
        pub axis: i64,
    }
}

impl Operation for TakeAlongAxis {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let indices = cx.typed(self.indices, Class::Integer)?;
        if x.dtype.block_len() > 1 {
            Class::Plain.check(x.dtype)?;
        }
        let axis = x.shape().axis(self.axis)?;
        let shape = shape_along(x, indices, axis)?;
        let length = x.shape()[axis];
        let stride = x.layout.strides()[axis];
        let table = x.view(x.layout.remove_axis(axis).insert_axis(axis));
        gather(cx, &table, indices, length, stride, shape)
    }
}

pub(super) fn gather(
    kernels: &mut KernelGraph,
    table: &Operand,
    indices: &Operand,
    length: usize,
    stride: isize,
    shape: Shape,
) -> Result<Operand> {
    if shape.count() == 0 {
        check_indices(kernels, indices, length)?;
    }
    let output = kernels.output(table.dtype, shape.clone())?;
    kernels.emit(Gather {
        table: table.broadcast_to(&shape)?,
        indices: indices.broadcast_to(&shape)?,
        length,
        stride,
        output: output.clone(),
    });
    Ok(output)
}

/// Fails the run on an index out of range, where there are no elements to move.
pub(super) fn check_indices(
    kernels: &mut KernelGraph,
    indices: &Operand,
    length: usize,
) -> Result<()> {
    if indices.count() > 0 {
        let table = kernels.constant(DType::U8, Shape::default(), [0][..].into());
        gather(kernels, &table, indices, length, 0, indices.shape().clone())?;
    }
    Ok(())
}

debug_fields!(ScatterMode);

fields! {
    pub struct Scatter {
        pub input: Value,
        pub indices: Value,
        pub updates: Value,
        pub axis: i64,
        pub mode: ScatterMode,
    }
}

impl Operation for Scatter {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let sets = self.mode == ScatterMode::Set;
        let x = cx.typed(self.input, if sets { Class::Plain } else { Class::Number })?;
        let indices = cx.typed(self.indices, Class::Integer)?;
        let updates = cx.input(self.updates);
        same_dtype(x, updates)?;
        let axis = x.shape().axis(self.axis)?;
        let shape = x.shape().with(axis, shape_along(x, indices, axis)?[axis])?;
        let along = |operand: &Operand| Ok(operand.broadcast_to(&shape)?.move_to_end(&[axis]));
        let updates = along(updates)?;
        let all_indices = along(indices)?;
        if x.count() == 0 {
            check_indices(cx, indices, x.shape()[axis])?;
            return Ok(x.view(Layout::contiguous(x.shape().clone())));
        }
        let halves = !sets && matches!(x.dtype, DType::F16 | DType::Bf16);
        let target = cx.copy_as(x, if halves { DType::F32 } else { x.dtype })?;
        cx.emit(kernel::Scatter {
            updates,
            indices: all_indices,
            mode: self.mode,
            target: target.move_to_end(&[axis]),
        });
        cx.cast(&target, x.dtype)
    }
}

fields! {
    pub struct SliceUpdate {
        pub input: Value,
        pub update: Value,
        pub ranges: Vec<Range>,
    }
}

impl Operation for SliceUpdate {
    fn check(&self) -> Result<()> {
        view::check_ranges(&self.ranges)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let update = cx.input(self.update);
        same_dtype(x, update)?;
        let output = cx.copy_as(x, x.dtype)?;
        let part = view::slice(cx, &output, &self.ranges)?;
        cx.assign(&part, &update.broadcast_to(part.shape())?)?;
        Ok(output)
    }
}
