//! Ops that read or write elements by index.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Gather, Graph, Operand, Scatter};
use tenside_core::tensor::{DType, Layout, Shape};

use super::{Class, Lowering, choice, same_dtype, view};
use crate::proto::WireDType;
use crate::proto::{self, ScatterMode};

pub(super) fn take(cx: &mut Lowering, m: &proto::Take) -> Result<Operand> {
    let (x, indices) = (cx.input(&m.input)?, cx.typed(&m.indices, Class::Integer)?);
    let axis = x.shape().axis(m.axis)?;
    let default = if x.dtype.is_plain() {
        x.dtype
    } else {
        DType::F32
    };
    let dtype = DType::from_optional_wire(m.dtype)?.unwrap_or(default);
    let table = match x.block_axis()? {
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
    let (length, stride) = (table.shape()[axis], table.layout.strides()[axis]);
    let others = table.view(table.layout.remove_axis(axis));
    let table = (0..indices.rank()).fold(others, |table, _| table.insert_axis(axis));
    let after = axis + 1..x.rank();
    let indices = after.fold(indices.clone(), |all, _| all.insert_axis(all.rank()));
    let picked = gather(cx, &table, &indices, length, stride, shape)?;
    cx.cast(&picked.bitcast(x.dtype)?, dtype)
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

pub(super) fn take_along_axis(cx: &mut Lowering, m: &proto::TakeAlongAxis) -> Result<Operand> {
    let (x, indices) = (cx.input(&m.input)?, cx.typed(&m.indices, Class::Integer)?);
    if x.dtype.block_len() > 1 {
        Class::Plain.check(x.dtype)?;
    }
    let axis = x.shape().axis(m.axis.unwrap_or(-1))?;
    let shape = shape_along(x, indices, axis)?;
    let (length, stride) = (x.shape()[axis], x.layout.strides()[axis]);
    let table = x.view(x.layout.remove_axis(axis).insert_axis(axis));
    gather(cx, &table, indices, length, stride, shape)
}

fn gather(
    graph: &mut Graph,
    table: &Operand,
    indices: &Operand,
    length: usize,
    stride: isize,
    shape: Shape,
) -> Result<Operand> {
    if shape.count() == 0 {
        check_indices(graph, indices, length)?;
    }
    let output = graph.output(table.dtype, shape.clone())?;
    graph.emit(Gather {
        table: table.broadcast_to(&shape)?,
        indices: indices.broadcast_to(&shape)?,
        length,
        stride,
        output: output.clone(),
    });
    Ok(output)
}

/// Fails the run on an index out of range, where there are no elements to move.
fn check_indices(graph: &mut Graph, indices: &Operand, length: usize) -> Result<()> {
    if indices.count() > 0 {
        let table = graph.constant(DType::U8, Shape::default(), [0][..].into());
        gather(graph, &table, indices, length, 0, indices.shape().clone())?;
    }
    Ok(())
}

pub(super) fn scatter(cx: &mut Lowering, m: &proto::Scatter) -> Result<Operand> {
    let add = choice::<ScatterMode>(m.mode, "scatter mode")? == ScatterMode::Add;
    let x = cx.typed(&m.input, if add { Class::Number } else { Class::Plain })?;
    let (indices, updates) = (cx.typed(&m.indices, Class::Integer)?, cx.input(&m.updates)?);
    same_dtype(x, updates)?;
    let axis = x.shape().axis(m.axis.unwrap_or(-1))?;
    let shape = x.shape().with(axis, shape_along(x, indices, axis)?[axis])?;
    let along = |operand: &Operand| Ok(operand.broadcast_to(&shape)?.move_to_end(&[axis]));
    let (updates, all_indices) = (along(updates)?, along(indices)?);
    if x.count() == 0 {
        check_indices(cx, indices, x.shape()[axis])?;
        return Ok(x.view(Layout::contiguous(x.shape().clone())));
    }
    let halves = add && matches!(x.dtype, DType::F16 | DType::Bf16);
    let target = cx.copy_as(x, if halves { DType::F32 } else { x.dtype })?;
    cx.emit(Scatter {
        updates,
        indices: all_indices,
        add,
        target: target.move_to_end(&[axis]),
    });
    cx.cast(&target, x.dtype)
}

pub(super) fn slice_update(cx: &mut Lowering, m: &proto::SliceUpdate) -> Result<Operand> {
    let (x, update) = (cx.input(&m.input)?, cx.input(&m.update)?);
    same_dtype(x, update)?;
    let output = cx.copy_as(x, x.dtype)?;
    let part = view::slice(&output, &m.ranges)?;
    cx.assign(&part, &update.broadcast_to(part.shape())?)?;
    Ok(output)
}
