//! A decoder's attention: grouped queries, rotary embedding, and a cache whose rows differ in length.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::ScatterMode;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};
use crate::ops::heads::{Attention, split_heads};
use crate::ops::rotary::{Rotation, rotated_width};
use crate::ops::translation::Family;
use crate::ops::translation::Translation::{Many, One};

pub(in crate::ops) const OPS: Family = &[
    ("GroupQueryAttention", Many(group_query_attention)),
    ("RotaryEmbedding", One(rotary_embedding)),
];

fn rotary_embedding(b: &Builder, node: &Node) -> Result<Tensor> {
    node.only_supports("is_packed_batching", 0)?;
    let scale = node.float_or("scale", 1.0)?;
    if scale != 1.0 {
        return Err(unsupported_setting("scale", scale));
    }
    let x = node.input(0)?;
    let mut positions = node.input(1)?.clone();
    if positions.rank() < 2 {
        let first = b.reshape(&positions, &[1.into(), 1.into()])?;
        positions = b.add(first, b.arange(DType::I64, x.dim(-2)?)?)?;
    }
    let tables = [node.input(2)?, node.input(3)?];
    let interleaved = node.flag("interleaved", false)?;
    let rotation = Rotation::new(b, tables, Some(&positions), interleaved)?;
    let width = rotated_width(node)?;
    // Where whole heads are rotated, the tables give their size.
    let heads = match (node.int_or("num_heads", 0)?, width) {
        (_, None) => b.size_div(x.dim(-1)?, rotation.width(b)?)?,
        (heads, Some(_)) => heads.into(),
    };
    rotation.apply(b, x, heads, width)
}

fn group_query_attention(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let [mut query, mut key, value] = operands(b, node)?;
    let [batch, heads, length, _] = query.dims()?;
    let total_len = b.size(node.input(6)?)?;
    let last = b.reshape(&b.cast(node.input(5)?, DType::I64)?, &[batch, 1.into()])?;
    // A prompt starts at 0, and may have padding after it. Later tokens end at each row's last place.
    let is_prompt = b.cast(
        &b.size_scalar(b.size_equal(length, total_len)?)?,
        DType::Bool,
    )?;
    let first = b.select(&is_prompt, 0, b.sub(&last, b.size_sub(length, 1)?)?)?;
    let steps = b.arange(DType::I64, length)?;
    let places = b.add(first, &steps)?;

    let interleaved = node.flag("rotary_interleaved", false)?;
    let tables = [node.optional(7), node.optional(8)];
    let given_positions = node.optional(9);
    if node.flag("do_rotary", false)? {
        let positions = match given_positions {
            None => places.clone(),
            Some(given) => {
                let from_first = b.add(steps, b.index(&b.flatten(given)?, 0, 0)?)?;
                b.select(&is_prompt, from_first, given)?
            }
        };
        ensure!(
            tables.iter().all(Option::is_some),
            InvalidFile,
            "do_rotary needs cos_cache and sin_cache"
        );
        let tables = [node.input(7)?, node.input(8)?];
        let rotation = Rotation::new(b, tables, Some(&positions), interleaved)?;
        let width = Some(rotation.width(b)?);
        query = rotation.apply(b, &query, heads, width)?;
        key = rotation.apply(b, &key, heads, width)?;
    }

    let places = b.unsqueeze(&places, &[1, 3])?;
    let keys = cache_with(b, node.optional(3), &key, &places, total_len)?;
    let values = cache_with(b, node.optional(4), &value, &places, total_len)?;
    let [used_keys, used_values] = [&keys, &values].map(|x| b.narrow(x, 2, 0, total_len));
    let mut attention = Attention::new([query, used_keys?, used_values?])?;
    configure(b, node, &mut attention, &places, &last)?;
    Ok(vec![attention.packed_output(b)?, keys, values])
}

/// The query, the key and the value, with their heads split.
fn operands(b: &Builder, node: &Node) -> Result<[Tensor; 3]> {
    let heads = node.required("num_heads", Node::int)?;
    let key_heads = node.required("kv_num_heads", Node::int)?;
    let query = node.input(0)?;
    if let Some(key) = node.optional(1) {
        return Ok([
            split_heads(b, query, heads)?,
            split_heads(b, key, key_heads)?,
            split_heads(b, node.input(2)?, key_heads)?,
        ]);
    }
    let all_heads = heads.saturating_add(key_heads.saturating_mul(2));
    let counts = [heads, key_heads, key_heads].map(Dim::Fixed);
    let parts = b.split(&split_heads(b, query, all_heads)?, 1, &counts)?;
    Ok([0, 1, 2].map(|nth| parts[nth].clone()))
}

/// The cache, grown to `total_len` if it is shorter, with `new` written at `places`.
fn cache_with(
    b: &Builder,
    past: Option<&Tensor>,
    new: &Tensor,
    places: &Tensor,
    total_len: Dim,
) -> Result<Tensor> {
    let [batch, heads, _, size] = new.dims()?;
    let grown = match past {
        None => b.full(new.dtype(), &[batch, heads, total_len, size], 0)?,
        Some(past) => {
            ensure!(
                past.dtype() == new.dtype(),
                Unsupported,
                "the cache {past} must have the element type of {new}"
            );
            let room = Border {
                axis: 2,
                before: Dim::Fixed(0),
                after: b.size_max(b.size_sub(total_len, past.dim(2)?)?, 0)?,
            };
            b.pad(past, vec![room], PadMode::Constant, 0)?
        }
    };
    b.scatter(&grown, places, new, 2, ScatterMode::Set)
}

/// `places` has each query's place in the cache, and `last` each row's last valid one.
fn configure(
    b: &Builder,
    node: &Node,
    attention: &mut Attention,
    places: &Tensor,
    last: &Tensor,
) -> Result<()> {
    node.only_supports("qk_output", 0)?;
    node.only_supports("sliding_window_cache", 0)?;
    if node.int("smooth_softmax")? == Some(1) {
        return Err(unsupported_setting("smooth_softmax", 1));
    }
    for name in ["k_quant_type", "v_quant_type"] {
        match node.string_or(name, "NONE")? {
            "NONE" => {}
            other => return Err(unsupported_setting(name, other)),
        }
    }
    // It is for inputs that are refused.
    node.has_no_effect("qk_norm_epsilon");
    attention.scale = node.float("scale")?.filter(|&scale| scale != 0.0);
    attention.softcap = node.float_or("softcap", 0.0)?.max(0.0);
    if let Some(bias) = node.optional(10) {
        attention.add_bias(b, &b.narrow(bias, -1, 0, attention.key_count())?)?;
    }
    let mut last_seen = b.unsqueeze(last, &[2, 3])?;
    if node.flag("causal", true)? {
        last_seen = b.minimum(last_seen, places)?;
    }
    let distance = b.sub(last_seen, attention.key_positions(b)?)?;
    attention.restrict(b, b.less_equal(0, &distance)?)?;
    match node.int_or("local_window_size", -1)? {
        -1 => Ok(()),
        size @ 1.. => attention.restrict(b, b.less(distance, size)?),
        other => Err(unsupported_setting("local_window_size", other)),
    }
}
