//! Scaled dot-product attention, with heads split or packed.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Operand};
use tenside_core::tensor::{DType, Shape};

use super::fields::fields;
use super::lowering::{Class, Lowering, Operation, need_rank, same_dtype};
use crate::kernels::KernelGraph;
use crate::memory_order::MemoryOrder;
use crate::value::Value;

/// `[.., length, heads * size]` as `[.., heads, length, size]`, which never needs a copy.
fn split_heads(kernels: &mut KernelGraph, x: &Operand, heads: usize) -> Result<Operand> {
    let width = x.size_from_end(0);
    let last = x.rank() - 1;
    ensure!(
        heads > 0 && width.is_multiple_of(heads),
        InvalidShape,
        "a width of {width} does not fall into {heads} heads"
    );
    let shape = x.shape().splice(last..last + 1, &[heads, width / heads])?;
    Ok(kernels
        .reshape(x, &shape)?
        .move_to_end(&[last - 1, last + 1]))
}

fields! {
    pub struct Attention {
        pub query: Value,
        pub key: Value,
        pub value: Value,
        pub mask: Option<Value>,
        /// The number of query heads if they are packed, else 0.
        pub heads: i64,
        pub causal: bool,
        pub causal_offset: Option<i64>,
        pub scale: Option<f64>,
        /// As in [`kernel::Attention`]. Only a front end that packs texts gives them.
        pub segments: Option<Value>,
    }
}

impl Operation for Attention {
    fn check(&self) -> Result<()> {
        ensure!(
            self.heads >= 0,
            InvalidAttribute,
            "heads must not be negative"
        );
        ensure!(
            self.causal || self.causal_offset.is_none(),
            InvalidAttribute,
            "causal_offset needs `causal`"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let mut query = cx.typed(self.query, Class::Float)?.clone();
        let mut key = cx.input(self.key).clone();
        let mut value = cx.input(self.value).clone();
        let packed = self.heads > 0;
        for x in [&query, &key, &value] {
            same_dtype(&query, x)?;
            need_rank(x, if packed { 2 } else { 3 })?;
        }
        if packed {
            query = split_heads(cx, &query, self.heads as usize)?;
            let key_heads = key.size_from_end(0).checked_div(query.size_from_end(0));
            let key_heads = key_heads.unwrap_or(self.heads as usize);
            (key, value) = (
                split_heads(cx, &key, key_heads)?,
                split_heads(cx, &value, key_heads)?,
            );
        }

        let sizes = |x: &Operand| [2, 1, 0].map(|axis| x.size_from_end(axis));
        let [heads, queries, size] = sizes(&query);
        let [key_heads, keys, key_size] = sizes(&key);
        let [value_heads, values, value_size] = sizes(&value);
        ensure!(
            size == key_size,
            InvalidShape,
            "head sizes {size} and {key_size} differ"
        );
        ensure!(
            (key_heads, keys) == (value_heads, values),
            InvalidShape,
            "key and value must have the same heads and length"
        );
        ensure!(
            heads.is_multiple_of(key_heads),
            InvalidShape,
            "{key_heads} key heads cannot share {heads} query heads equally"
        );
        let mut batch = Shape::default();
        for x in [&query, &key, &value] {
            batch = Shape::broadcast(&batch, &x.shape()[..x.rank() - 3])?;
        }
        let stack_of = |sizes: &[usize]| batch.splice(batch.rank()..batch.rank(), sizes);
        let stacked = |x: &Operand| x.broadcast_to(&stack_of(&sizes(x))?);

        let mask = cx.optional(self.mask).map(|mask| {
            if mask.dtype != DType::Bool {
                Class::Float.check(mask.dtype)?;
            }
            mask.broadcast_to(&stack_of(&[heads, queries, keys])?)
        });
        let segments = cx.optional_typed(self.segments, Class::Integer)?;
        ensure!(
            segments.is_none_or(|offsets| offsets.count() > 1
                && (batch.count(), queries) == (1, keys)
                && mask.is_none()
                && !self.causal),
            Internal,
            "packed texts need one item that attends to itself, with no mask"
        );
        let offset = self.causal_offset.unwrap_or(keys as i64 - queries as i64);
        let offset = offset.clamp(-(queries as i64), keys as i64) as isize;

        let shape = if packed {
            stack_of(&[queries, heads.saturating_mul(value_size)])?
        } else {
            stack_of(&[heads, queries, value_size])?
        };
        // With the heads inside the queries in memory, joining the heads afterwards needs no copy.
        let output = if !packed && cx.is_ordered(&query) {
            let order = MemoryOrder::heads_inside(shape.rank());
            cx.ordered_output(query.dtype, &shape, &order)?
        } else {
            cx.output(query.dtype, shape)?
        };
        let kernel = kernel::Attention {
            query: stacked(&query)?,
            key: stacked(&key)?,
            value: stacked(&value)?,
            mask: mask.transpose()?,
            causal_offset: self.causal.then_some(offset),
            scale: self.scale.unwrap_or(1.0 / (size.max(1) as f64).sqrt()),
            segments: segments.cloned(),
            output: if packed {
                split_heads(cx, &output, heads)?
            } else {
                output.clone()
            },
        };
        cx.emit(kernel);
        Ok(output)
    }
}
