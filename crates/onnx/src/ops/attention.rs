//! ONNX's own attention ops.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::Scalar;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use super::heads::{Attention, pack_heads};
use super::translation::Family;
use super::translation::Translation::Many;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[("Attention", Many(attention))];

fn attention(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let is_packed = node.input(0)?.rank() == 3;
    let mut attention = operands(b, node, is_packed)?;
    attention.scale = node.float("scale")?;
    attention.softcap = node.float_or("softcap", 0.0)?.max(0.0);
    // Softmax never runs in less than f32.
    attention.in_f64 = node.dtype("softmax_precision")? == Some(DType::F64);
    let past_len = attention.prepend(b, [node.optional(4), node.optional(5)])?;
    if let Some(mask) = node.optional(3) {
        apply_mask(b, node, &mut attention, mask)?;
    }
    hide_by_position(b, node, &mut attention, past_len)?;

    let present = [attention.key.clone(), attention.value.clone()];
    let mode = node.int_or("qk_matmul_output_mode", 0)?;
    if !node.wants(3) {
        let output = match is_packed {
            true => attention.packed_output(b)?,
            false => attention.output(b)?,
        };
        return Ok([&[output], &present[..]].concat());
    }
    let stages = attention.stages(b)?;
    let stage = usize::try_from(mode).ok().and_then(|mode| stages.get(mode));
    let stage = stage.ok_or_else(|| unsupported_setting("qk_matmul_output_mode", mode))?;
    let mut output = attention.output_of(b, &stages[3])?;
    if is_packed {
        output = pack_heads(b, &output)?;
    }
    let stage = b.cast(stage, output.dtype())?;
    Ok([&[output], &present[..], &[stage]].concat())
}

fn operands(b: &Builder, node: &Node, is_packed: bool) -> Result<Attention> {
    let operands = [node.input(0)?, node.input(1)?, node.input(2)?].map(Tensor::clone);
    let names = ["q_num_heads", "kv_num_heads"];
    if is_packed {
        let [heads, key_heads] = names.map(|name| node.required(name, Node::int));
        return Attention::from_packed(b, operands, heads?, key_heads?);
    }
    for (name, x) in names.into_iter().zip(&operands) {
        if let (Some(given), Some(heads)) = (node.int(name)?, x.dim(1)?.fixed()) {
            ensure!(
                given == heads,
                InvalidAttribute,
                "{name} = {given} does not match {x}"
            );
        }
    }
    Attention::new(operands)
}

/// From opset 24 on, a mask with too few columns hides the remaining keys.
fn apply_mask(b: &Builder, node: &Node, attention: &mut Attention, mask: &Tensor) -> Result<()> {
    let missing = Border {
        axis: -1,
        before: Dim::Fixed(0),
        after: match node.opset >= 24 && mask.rank() > 0 {
            true => b.size_sub(attention.key_count(), mask.dim(-1)?)?,
            false => Dim::Fixed(0),
        },
    };
    let padded = |mask: &Tensor, fill: Scalar| b.pad(mask, vec![missing], PadMode::Constant, fill);
    if mask.dtype() == DType::Bool {
        return attention.restrict(b, padded(mask, 0.into())?);
    }
    let bias = match mask.dtype().is_float() {
        true => mask.clone(),
        false => b.cast(mask, DType::F32)?,
    };
    attention.add_bias(b, &padded(&bias, f64::NEG_INFINITY.into())?)
}

/// Applies `is_causal`, the windows, and the lengths of a cache that the model keeps itself.
fn hide_by_position(
    b: &Builder,
    node: &Node,
    attention: &mut Attention,
    past_len: Dim,
) -> Result<()> {
    let is_causal = node.flag("is_causal", false)?;
    let keys = attention.key_positions(b)?;
    let queries = attention.query_positions(b)?;
    let queries = match node.optional(6) {
        None => {
            attention.causal_offset = is_causal.then_some(past_len);
            b.add(queries, past_len)?
        }
        Some(lens) => {
            ensure!(
                node.optional(4).is_none(),
                InvalidFile,
                "nonpad_kv_seqlen cannot be given with past keys"
            );
            let lens = b.unsqueeze(&b.reshape(lens, &[attention.batch()])?, &[1, 2, 3])?;
            let queries = b.add(queries, b.sub(&lens, attention.query_count())?)?;
            // No query lies past the last valid key.
            let visible = match is_causal {
                true => b.less_equal(&keys, &queries)?,
                false => b.less(&keys, lens)?,
            };
            attention.restrict(b, visible)?;
            queries
        }
    };
    let sides = [
        ("left_window_size", &queries, &keys),
        ("right_window_size", &keys, &queries),
    ];
    for (name, later, earlier) in sides {
        match node.int_or(name, -1)? {
            -1 => {}
            size @ 0.. => attention.restrict(b, b.less_equal(b.sub(later, earlier)?, size)?)?,
            other => return Err(unsupported_setting(name, other)),
        }
    }
    Ok(())
}

/// `modify` applies the subgraph in the attribute of that name.
pub(crate) fn flex_attention(
    b: &Builder,
    node: &Node,
    mut modify: impl FnMut(&str, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let operands = [node.input(0)?, node.input(1)?, node.input(2)?].map(Tensor::clone);
    let mut attention = Attention::new(operands)?;
    attention.scale = node.float("scale")?;
    let precision = node.dtype("softmax_precision")?;
    attention.in_f64 = precision == Some(DType::F64);
    let is_given = |name| node.attribute(name).is_some();
    if !is_given("score_mod") && !is_given("prob_mod") {
        return attention.output(b);
    }
    let mut modified = |name, x: Tensor| match is_given(name) {
        true => b.reshape(&modify(name, x.clone())?, x.shape()),
        false => Ok(x),
    };
    let scores = attention.scores(b)?;
    let scores = b.cast(&scores, precision.unwrap_or(scores.dtype()))?;
    let weights = b.softmax(&modified("score_mod", scores)?, -1, false)?;
    attention.output_of(b, &modified("prob_mod", weights)?)
}
