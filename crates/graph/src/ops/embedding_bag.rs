//! Sums, means and maxima of bags of a table's rows.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::{self, BagMode, Operand, Scalar};
use tenside_core::tensor::{DType, Shape};

use super::create::steps;
use super::fields::{debug_fields, fields};
use super::index::check_indices;
use super::lowering::{Class, Lowering, Operation};
use crate::value::Value;

debug_fields!(BagMode);

fields! {
    pub struct EmbeddingBag {
        /// `[rows, width]`
        pub table: Value,
        /// A vector that `offsets` cuts into bags, or else a matrix with a bag in each row.
        pub indices: Value,
        pub offsets: Option<Value>,
        /// A factor for each index's row.
        pub weights: Option<Value>,
        pub mode: BagMode,
        /// A row that is left out of every bag.
        pub padding_index: Option<i64>,
    }
}

impl EmbeddingBag {
    /// Where each bag starts among the flattened indices.
    fn offsets(&self, cx: &mut Lowering, indices: &Operand) -> Result<Operand> {
        let given = cx.optional_typed(self.offsets, Class::Integer)?;
        match (given, &indices.shape()[..]) {
            (Some(offsets), [_]) if offsets.rank() == 1 => Ok(offsets.clone()),
            (None, &[bags, len]) => {
                let start_and_step = [0, len as i128].map(Scalar::Int);
                steps(cx, DType::I64, start_and_step, bags)
            }
            _ => bail!(
                InvalidShape,
                "it needs indices and offsets of rank 1, or indices of rank 2 and no offsets"
            ),
        }
    }

    fn padding_row(&self, rows: usize) -> Result<Option<usize>> {
        let Some(index) = self.padding_index else {
            return Ok(None);
        };
        let rows = rows as i64;
        ensure!(
            (-rows..rows).contains(&index),
            InvalidAttribute,
            "padding_index {index} is out of range for {rows} rows"
        );
        Ok(Some(index.rem_euclid(rows) as usize))
    }
}

impl Operation for EmbeddingBag {
    fn check(&self) -> Result<()> {
        ensure!(
            self.weights.is_none() || self.mode == BagMode::Sum,
            InvalidAttribute,
            "only a sum takes weights"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let table = cx.input(self.table);
        let is_narrow = table.dtype.holds_floats() && !table.dtype.is_plain();
        let dtype = Class::Float.check(if is_narrow { DType::F32 } else { table.dtype })?;
        let &[rows, width] = &table.shape()[..] else {
            bail!(InvalidShape, "the table must have rank 2");
        };
        ensure!(
            table.block_axis()?.is_none_or(|axis| axis == 1),
            InvalidShape,
            "a {} table's blocks must lie along its rows; use to_dtype to make them plain first",
            table.dtype
        );
        let indices = cx.typed(self.indices, Class::Integer)?;
        let weights = cx.optional_typed(self.weights, Class::Float)?;
        ensure!(
            weights.is_none_or(|weights| weights.shape() == indices.shape()),
            InvalidShape,
            "the weights must have the indices' shape"
        );
        let offsets = self.offsets(cx, indices)?;
        let flat = Shape::new([indices.count()])?;
        let output = cx.output(dtype, Shape::new([offsets.count(), width])?)?;
        if output.count() == 0 {
            check_indices(cx, indices, rows)?;
        }
        let kernel = kernel::EmbeddingBag {
            mode: self.mode,
            table: table.clone(),
            indices: cx.reshape(indices, &flat)?,
            offsets,
            weights: weights.map(|all| cx.reshape(all, &flat)).transpose()?,
            padding_row: self.padding_row(rows)?,
            output: output.clone(),
        };
        cx.emit(kernel);
        Ok(output)
    }
}
