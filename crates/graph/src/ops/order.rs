//! Sorting, and selecting the best.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Operand};
use tenside_core::tensor::DType;

use super::fields::fields;
use super::lowering::{Class, Lowering, Operation};
use crate::value::{Dim, Value};

fn check_k(k: i64) -> Result<usize> {
    ensure!(k >= 0, InvalidAttribute, "k must not be negative");
    Ok(k as usize)
}

fields! {
    /// Gives values, then indices.
    pub struct TopK {
        pub input: Value,
        pub k: Dim,
        pub axis: i64,
        pub smallest: bool,
        pub mask: Option<Value>,
    }
}

impl Operation for TopK {
    fn check(&self) -> Result<()> {
        check_k(self.k.fixed().unwrap_or(0)).map(drop)
    }

    fn result_count(&self) -> usize {
        2
    }

    fn lower(&self, cx: &mut Lowering) -> Result<[Operand; 2]> {
        let x = cx.typed(self.input, Class::Plain)?;
        let axis = x.shape().axis(self.axis)?;
        let k = check_k(cx.dim(self.k))?;
        let mask = cx.optional_typed(self.mask, Class::Bool)?;
        let mask = mask.map(|mask| mask.broadcast_to(x.shape())).transpose()?;
        let shape = x.shape().with(axis, x.shape()[axis].min(k))?;
        let values = cx.output(x.dtype, shape.clone())?;
        let indices = cx.output(DType::I64, shape)?;
        cx.emit(kernel::Sort {
            input: x.move_to_end(&[axis]),
            mask: mask.map(|mask| mask.move_to_end(&[axis])),
            descending: !self.smallest,
            values: Some(values.move_to_end(&[axis])),
            indices: Some(indices.move_to_end(&[axis])),
        });
        Ok([values, indices])
    }
}

fields! {
    /// `sort` and `argsort`.
    pub struct Sort {
        pub input: Value,
        pub axis: i64,
        pub descending: bool,
        pub gives_indices: bool,
    }
}

impl Operation for Sort {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Plain)?;
        let axis = x.shape().axis(self.axis)?;
        let output = cx.output(
            if self.gives_indices {
                DType::I64
            } else {
                x.dtype
            },
            x.shape().clone(),
        )?;
        let rows = Some(output.move_to_end(&[axis]));
        let (values, indices) = if self.gives_indices {
            (None, rows)
        } else {
            (rows, None)
        };
        cx.emit(kernel::Sort {
            input: x.move_to_end(&[axis]),
            mask: None,
            descending: self.descending,
            values,
            indices,
        });
        Ok(output)
    }
}
