//! Layer and RMS normalisation, fused with the sums that come before them in a transformer.

use tenside_core::error::{Result, ensure};
use tenside_core::tensor::DType;
use tenside_graph::ops;

use crate::builder::{Builder, Tensor};
use crate::node::Node;
use crate::ops::translation::Family;
use crate::ops::translation::Translation::{Many, One};

pub(in crate::ops) const OPS: Family = &[
    ("SkipLayerNormalization", Many(skip_layer_norm)),
    ("SkipSimplifiedLayerNormalization", Many(skip_rms_norm)),
    ("EmbedLayerNormalization", Many(embed_layer_norm)),
];

/// ONNX Runtime writes this one in the default domain.
pub(in crate::ops) const DEFAULT_DOMAIN_OPS: Family =
    &[("SimplifiedLayerNormalization", One(simplified_layer_norm))];

const DEFAULT_EPSILON: f32 = 1e-12;

fn layer_norm(
    b: &Builder,
    node: &Node,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let norm = ops::LayerNorm {
        input: b.value(x)?,
        weight: Some(b.value(weight)?),
        bias: b.optional_value(bias)?,
        axis: -1,
        eps: node.float_or("epsilon", DEFAULT_EPSILON)?,
    };
    b.emit_like(norm, x)
}

fn rms_norm(b: &Builder, x: &Tensor, weight: &Tensor, axis: i64, eps: f64) -> Result<Tensor> {
    let norm = ops::RmsNorm {
        input: b.value(x)?,
        weight: Some(b.value(weight)?),
        axis,
        eps: Some(eps),
    };
    b.emit_like(norm, x)
}

fn simplified_layer_norm(b: &Builder, node: &Node) -> Result<Tensor> {
    // It is the type of an output that is refused.
    node.has_no_effect("stash_type");
    let weight = node.input(1)?;
    let mut x = node.input(0)?.clone();
    if x.dtype() != weight.dtype() {
        x = b.widen(&x)?;
    }
    let eps = node.float_or("epsilon", 1e-5)?;
    let normal = rms_norm(b, &x, weight, node.int_or("axis", -1)?, eps)?;
    b.cast(&normal, weight.dtype())
}

/// Gives the normalised sum of the first two inputs and the bias, two statistics, and that sum.
fn with_skip(
    b: &Builder,
    node: &Node,
    bias: Option<&Tensor>,
    normalise: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    ensure!(
        !node.wants(1) && !node.wants(2),
        Unsupported,
        "the outputs mean and inv_std_var are not supported"
    );
    let x = node.input(0)?;
    let mut sum = b.add(b.widen(x)?, b.widen(node.input(1)?)?)?;
    if let Some(bias) = bias {
        sum = b.add(sum, b.widen(bias)?)?;
    }
    let sum = b.reshape(&sum, x.shape())?;
    let normal = b.cast(&normalise(&sum)?, x.dtype())?;
    let unwanted = b.scalar(x.dtype(), 0)?;
    let sum = b.cast(&sum, x.dtype())?;
    Ok(vec![normal, unwanted.clone(), unwanted, sum])
}

fn skip_layer_norm(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    with_skip(b, node, node.optional(4), |sum| {
        layer_norm(b, node, sum, node.input(2)?, node.optional(3))
    })
}

fn skip_rms_norm(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let eps = node.float_or("epsilon", DEFAULT_EPSILON)?;
    with_skip(b, node, node.optional(3), |sum| {
        rms_norm(b, sum, node.input(2)?, -1, eps)
    })
}

/// Gives the normalised sum of the embeddings, each row's count of tokens, and that sum.
fn embed_layer_norm(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    // It only tells shape inference whether the second output is used.
    node.has_no_effect("mask_index_type");
    let tokens = node.input(0)?;
    let [batch, length] = tokens.dims()?;
    let positions = match node.optional(8) {
        Some(given) => given.clone(),
        None => b.arange(DType::I64, length)?,
    };
    let embed = |table, ids| b.widen(&b.take(node.input(table)?, ids, 0)?);
    let words = embed(2, tokens)?;
    let mut sum = b.add(&words, embed(3, &positions)?)?;
    if let Some(segments) = node.optional(1) {
        sum = b.add(sum, embed(4, segments)?)?;
    }
    let sum = b.reshape(&sum, words.shape())?;
    let normal = layer_norm(b, node, &sum, node.input(5)?, Some(node.input(6)?))?;
    let counts = match node.optional(7) {
        Some(mask) => b.sum(&b.cast(&b.equal(mask, 1)?, DType::I32)?, &[1], false)?,
        None => b.full(DType::I32, &[batch], 0)?,
    };
    let dtype = node.input(2)?.dtype();
    Ok(vec![b.cast(&normal, dtype)?, counts, b.cast(&sum, dtype)?])
}
