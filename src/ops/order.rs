//! Sorting and selection.

use smallvec::smallvec;
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Operand, Sort};
use tenside_core::tensor::DType;

use super::{Class, Lowering, Results};
use crate::proto;

pub(super) fn top_k(cx: &mut Lowering, m: &proto::TopK) -> Result<Results> {
    let x = cx.typed(&m.input, Class::Plain)?;
    let axis = x.shape().axis(m.axis.unwrap_or(-1))?;
    ensure!(m.k >= 0, InvalidAttribute, "k must not be negative");
    let mask = cx.optional_typed(&m.mask, Class::Bool)?;
    let mask = mask.map(|mask| mask.broadcast_to(x.shape())).transpose()?;
    let shape = x.shape().with(axis, x.shape()[axis].min(m.k as usize))?;
    let values = cx.output(x.dtype, shape.clone())?;
    let indices = cx.output(DType::I64, shape)?;
    cx.emit(Sort {
        input: x.move_to_end(&[axis]),
        mask: mask.map(|mask| mask.move_to_end(&[axis])),
        descending: !m.smallest,
        values: Some(values.move_to_end(&[axis])),
        indices: Some(indices.move_to_end(&[axis])),
    });
    Ok(smallvec![values, indices])
}

pub(super) fn sort(cx: &mut Lowering, m: &proto::Sort, indices: bool) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Plain)?;
    let axis = x.shape().axis(m.axis.unwrap_or(-1))?;
    let output = cx.output(
        if indices { DType::I64 } else { x.dtype },
        x.shape().clone(),
    )?;
    let rows = Some(output.move_to_end(&[axis]));
    let (values, indices) = if indices { (None, rows) } else { (rows, None) };
    cx.emit(Sort {
        input: x.move_to_end(&[axis]),
        mask: None,
        descending: m.descending,
        values,
        indices,
    });
    Ok(output)
}
