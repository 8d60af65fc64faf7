//! Scaled dot-product attention, with heads split or packed.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Attention, Graph, Operand};
use tenside_core::tensor::{DType, Shape};

use super::{Class, Lowering, need_rank, same_dtype};
use crate::proto;

/// `[.., length, heads * size]` as `[.., heads, length, size]`, which never needs a copy.
fn split_heads(graph: &mut Graph, x: &Operand, heads: usize) -> Result<Operand> {
    let (width, last) = (x.size_from_end(0), x.rank() - 1);
    ensure!(
        heads > 0 && width.is_multiple_of(heads),
        InvalidShape,
        "a width of {width} does not fall into {heads} heads"
    );
    let shape = x.shape().splice(last..last + 1, &[heads, width / heads])?;
    Ok(graph.reshape(x, &shape)?.move_to_end(&[last - 1, last + 1]))
}

pub(super) fn attention(cx: &mut Lowering, m: &proto::Attention) -> Result<Operand> {
    let mut query = cx.typed(&m.query, Class::Float)?.clone();
    let (mut key, mut value) = (cx.input(&m.key)?.clone(), cx.input(&m.value)?.clone());
    ensure!(m.heads >= 0, InvalidAttribute, "heads must not be negative");
    let packed = m.heads > 0;
    for x in [&query, &key, &value] {
        same_dtype(&query, x)?;
        need_rank(x, if packed { 2 } else { 3 })?;
    }
    if packed {
        query = split_heads(cx, &query, m.heads as usize)?;
        let key_heads = key.size_from_end(0).checked_div(query.size_from_end(0));
        let key_heads = key_heads.unwrap_or(m.heads as usize);
        (key, value) = (
            split_heads(cx, &key, key_heads)?,
            split_heads(cx, &value, key_heads)?,
        );
    }

    let sizes = |x: &Operand| [2, 1, 0].map(|axis| x.size_from_end(axis));
    let ([heads, queries, size], [key_heads, keys, key_size]) = (sizes(&query), sizes(&key));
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

    let mask = cx.optional(&m.mask)?.map(|mask| {
        if mask.dtype != DType::Bool {
            Class::Float.check(mask.dtype)?;
        }
        mask.broadcast_to(&stack_of(&[heads, queries, keys])?)
    });
    ensure!(
        m.causal || m.causal_offset.is_none(),
        InvalidAttribute,
        "causal_offset needs `causal`"
    );
    let offset = m.causal_offset.unwrap_or(keys as i64 - queries as i64);
    let offset = offset.clamp(-(queries as i64), keys as i64) as isize;

    let shape = if packed {
        stack_of(&[queries, heads.saturating_mul(value_size)])?
    } else {
        stack_of(&[heads, queries, value_size])?
    };
    let output = cx.output(query.dtype, shape)?;
    let kernel = Attention {
        query: stacked(&query)?,
        key: stacked(&key)?,
        value: stacked(&value)?,
        mask: mask.transpose()?,
        causal_offset: m.causal.then_some(offset),
        scale: m.scale.unwrap_or(1.0 / (size.max(1) as f64).sqrt()),
        output: if packed {
            split_heads(cx, &output, heads)?
        } else {
            output.clone()
        },
    };
    cx.emit(kernel);
    Ok(output)
}
