//! Multi-head attention, with or without the projection before it.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use crate::builder::{Builder, Tensor};
use crate::node::Node;
use crate::ops::heads::{Attention, split_heads};
use crate::ops::integer_products::integer_matmul;
use crate::ops::quantization::Codes;
use crate::ops::translation::Family;
use crate::ops::translation::Translation::Many;

pub(in crate::ops) const OPS: Family = &[
    ("Attention", Many(attention)),
    ("QAttention", Many(quantized_attention)),
    ("MultiHeadAttention", Many(multi_head_attention)),
];

fn attention(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let projected = b.linear(x, node.input(1)?, node.optional(2), x.dtype())?;
    let mut attention = self_attention(b, node, &projected)?;
    if let Some(bias) = node.optional(5) {
        attention.add_bias(b, bias)?;
    }
    with_stacked_cache(b, node, attention, node.optional(3), node.optional(4))
}

fn quantized_attention(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let sums = integer_matmul(b, Codes::of(node, 0, 6)?, Codes::of(node, 1, 7)?)?;
    let bias = node.input(2)?;
    let scale = b.mul(b.widen(node.input(3)?)?, b.widen(node.input(4)?)?)?;
    let projected = b.add(b.mul(b.cast(&sums, DType::F32)?, scale)?, b.widen(bias)?)?;
    let attention = self_attention(b, node, &b.cast(&projected, bias.dtype())?)?;
    with_stacked_cache(b, node, attention, node.optional(5), node.optional(8))
}

/// From the query, the key and the value, side by side on the last axis.
fn self_attention(b: &Builder, node: &Node, projected: &Tensor) -> Result<Attention> {
    node.only_supports("do_rotary", 0)?;
    node.only_supports("past_present_share_buffer", 0)?;
    let widths = match node.ints("qkv_hidden_sizes")? {
        None => [b.size_div(projected.dim(-1)?, 3)?; 3],
        Some(&[query, key, value]) => [query, key, value].map(Dim::Fixed),
        Some(_) => bail!(InvalidAttribute, "qkv_hidden_sizes must have three sizes"),
    };
    let parts = b.split(projected, -1, &widths)?;
    let heads = node.required("num_heads", Node::int)?;
    Attention::from_packed(b, [0, 1, 2].map(|nth| parts[nth].clone()), heads, heads)
}

/// Gives the result and the cache, which has the keys and the values on a first axis of two.
fn with_stacked_cache(
    b: &Builder,
    node: &Node,
    mut attention: Attention,
    mask: Option<&Tensor>,
    past: Option<&Tensor>,
) -> Result<Vec<Tensor>> {
    let [keys, values] = [0, 1].map(|nth| past.map(|past| b.index(past, 0, nth)).transpose());
    let past_len = attention.prepend(b, [keys?.as_ref(), values?.as_ref()])?;
    configure(b, node, &mut attention, mask, past_len)?;
    let mut results = vec![attention.packed_output(b)?];
    if node.wants(1) {
        results.push(b.stack(&[attention.key, attention.value], 0)?);
    }
    Ok(results)
}

fn multi_head_attention(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let heads = node.required("num_heads", Node::int)?;
    let (Some(key), Some(value)) = (node.optional(1), node.optional(2)) else {
        bail!(
            Unsupported,
            "a key and a value in one input are not supported"
        );
    };
    let mut operands = [node.input(0)?, key, value].map(Tensor::clone);
    // A key and a value with split heads come from a cache, and have their bias already.
    let is_cached = key.rank() == 4;
    if let Some(bias) = node.optional(3) {
        let mut start = Dim::Fixed(0);
        for x in &mut operands[..if is_cached { 1 } else { 3 }] {
            let width = x.dim(-1)?;
            *x = b.add(&*x, b.narrow(bias, 0, start, width)?)?;
            start = b.size_add(start, width)?;
        }
    }
    let mut attention = if is_cached {
        operands[0] = split_heads(b, &operands[0], heads)?;
        Attention::new(operands)?
    } else {
        Attention::from_packed(b, operands, heads, heads)?
    };
    let past_len = attention.prepend(b, [node.optional(6), node.optional(7)])?;
    if let Some(bias) = node.optional(5) {
        attention.add_bias(b, bias)?;
    }
    configure(b, node, &mut attention, node.optional(4), past_len)?;
    if node.input(0)?.dim(1)? != key.dim(-2)? && attention.causal_offset.take().is_some() {
        // The last query sees every key, even if there are more new keys than queries.
        let queries = attention.query_positions(b)?;
        let is_last = b.equal(b.add(&queries, 1)?, attention.query_count())?;
        let is_earlier = b.less_equal(attention.key_positions(b)?, b.add(queries, past_len)?)?;
        attention.restrict(b, b.or(is_earlier, is_last)?)?;
    }
    let output = attention.packed_output(b)?;
    Ok(vec![output, attention.key, attention.value])
}

/// Applies the attributes that the ops share, and the mask for padding.
fn configure(
    b: &Builder,
    node: &Node,
    attention: &mut Attention,
    mask: Option<&Tensor>,
    past_len: Dim,
) -> Result<()> {
    attention.scale = node.float("scale")?.filter(|&scale| scale != 0.0);
    attention.causal_offset = node.flag("unidirectional", false)?.then_some(past_len);
    // Padding is not hidden: this is added to its scores.
    let penalty = node.float_or("mask_filter_value", -10000.0)?;
    let Some(mask) = mask else {
        return Ok(());
    };
    let is_token = match mask.rank() {
        1 => between_bounds(b, attention, mask)?,
        2 => b.less(0, b.unsqueeze(mask, &[1, 2])?)?,
        3 => b.less(0, b.unsqueeze(mask, &[1])?)?,
        _ => bail!(Unsupported, "the mask {mask} must have rank 1, 2 or 3"),
    };
    let zero = b.scalar(b.widen(&attention.key)?.dtype(), 0)?;
    attention.add_bias(b, &b.select(&is_token, zero, penalty)?)
}

/// `bounds` has where each row's tokens end, and then perhaps where each row's tokens start.
fn between_bounds(b: &Builder, attention: &Attention, bounds: &Tensor) -> Result<Tensor> {
    let batch = attention.batch();
    let missing = b.size_sub(b.size_mul(batch, 2)?, bounds.dim(0)?)?;
    ensure!(
        !matches!(missing, Dim::Fixed(..0)),
        Unsupported,
        "the mask {bounds} must have one or two numbers for each row"
    );
    let starts = Border {
        axis: 0,
        before: Dim::Fixed(0),
        after: missing,
    };
    let both = b.pad(bounds, vec![starts], PadMode::Constant, 0)?;
    let one = Dim::Fixed(1);
    let both = b.reshape(
        &b.cast(&both, DType::I64)?,
        &[2.into(), batch, one, one, one],
    )?;
    let keys = attention.key_positions(b)?;
    let has_started = b.less_equal(b.index(&both, 0, 1)?, &keys)?;
    b.and(has_started, b.less(keys, b.index(&both, 0, 0)?)?)
}
