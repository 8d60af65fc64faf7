//! Ops that scale elements by a statistic of their row, channel or group.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{ReduceKind, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use super::translation::Family;
use super::translation::Translation::{Many, One};
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("BatchNormalization", Many(batch_norm)),
    ("InstanceNormalization", One(instance_norm)),
    ("GroupNormalization", One(group_norm)),
    ("LayerNormalization", Many(layer_norm)),
    ("RMSNormalization", One(rms_norm)),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
];

const VARIANCE: ReduceKind = ReduceKind::Var { correction: 0.0 };

fn epsilon(node: &Node) -> Result<f64> {
    node.float_or("epsilon", 1e-5)
}

fn batch_norm(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    if !node.flag("spatial", true)? {
        return Err(unsupported_setting("spatial", 0));
    }
    let given = node.input(0)?;
    let x = match given.rank() {
        1 => b.unsqueeze(given, &[1])?,
        _ => given.clone(),
    };
    let momentum = node.float_or("momentum", 0.9)?;
    let mut statistics = [node.input(3)?.clone(), node.input(4)?.clone()];
    let mut running = Vec::new();
    if node.flag("training_mode", false)? {
        let axes: Vec<_> = (0..x.rank() as i64).filter(|&axis| axis != 1).collect();
        let wide = b.widen(&x)?;
        for (statistic, kind) in statistics.iter_mut().zip([ReduceKind::Mean, VARIANCE]) {
            let current = b.reduce(kind, &wide, &axes, false)?;
            let kept = b.mul(b.cast(statistic, wide.dtype())?, momentum)?;
            let updated = b.add(kept, b.mul(&current, 1.0 - momentum)?)?;
            running.push(b.cast(&updated, statistic.dtype())?);
            *statistic = current;
        }
    }
    let norm = ops::BatchNorm {
        input: b.value(&x)?,
        mean: b.value(&statistics[0])?,
        variance: b.value(&statistics[1])?,
        weight: Some(b.value(node.input(1)?)?),
        bias: Some(b.value(node.input(2)?)?),
        eps: epsilon(node)?,
    };
    let y = b.reshape(&b.emit_like(norm, &x)?, given.shape())?;
    Ok([vec![y], running].concat())
}

fn instance_norm(b: &Builder, node: &Node) -> Result<Tensor> {
    let channels = node.input(0)?.dim(1)?;
    normalise_groups(b, node, [channels, Dim::Fixed(1)], channels)
}

fn group_norm(b: &Builder, node: &Node) -> Result<Tensor> {
    // Halves are always widened.
    node.has_no_effect("stash_type");
    let groups = node.required("num_groups", Node::int)?;
    ensure!(groups > 0, InvalidAttribute, "num_groups must be positive");
    let channels = node.input(0)?.dim(1)?;
    let split = [groups.into(), b.size_div(channels, groups)?];
    let weights = if node.opset < 21 { split[0] } else { channels };
    normalise_groups(b, node, split, weights)
}

/// Normalises each of `groups` groups of `each` channels. The scale and the bias have `weights`
/// entries, which is the number of either the groups or the channels.
fn normalise_groups(
    b: &Builder,
    node: &Node,
    [groups, each]: [Dim; 2],
    weights: Dim,
) -> Result<Tensor> {
    let x = node.input(0)?;
    let area = b.size_product(&x.shape()[2..])?;
    let grouped = b.reshape(&b.widen(x)?, &[x.dim(0)?, groups, each, area])?;
    let norm = ops::LayerNorm {
        input: b.value(&grouped)?,
        weight: None,
        bias: None,
        axis: -2,
        eps: epsilon(node)?,
    };
    let y = b.emit_like(norm, &grouped)?;
    let one = Dim::Fixed(1);
    let shape = [groups, if weights == groups { one } else { each }, one];
    let parameter = |input| b.reshape(&b.cast(node.input(input)?, y.dtype())?, &shape);
    let y = b.add(b.mul(&y, parameter(1)?)?, parameter(2)?)?;
    b.reshape(&b.cast(&y, x.dtype())?, x.shape())
}

/// The first normalised axis, counted from the end.
fn first_axis(node: &Node, x: &Tensor) -> Result<i64> {
    Ok(x.axis(node.int_or("axis", -1)?)? as i64 - x.rank() as i64)
}

/// A scale or a bias as the kernels take it, unless it varies along an axis before `axis`.
fn row_parameter(b: &Builder, parameter: &Tensor, axis: i64) -> Result<Option<Tensor>> {
    let outer_rank = (parameter.rank() as i64 + axis).max(0) as usize;
    let (outer, own) = parameter.shape().split_at(outer_rank);
    let is_shared = outer.iter().all(|&len| len == Dim::Fixed(1));
    is_shared.then(|| b.reshape(parameter, own)).transpose()
}

fn layer_norm(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let axis = first_axis(node, x)?;
    let eps = epsilon(node)?;
    let stash_type = node.dtype("stash_type")?.unwrap_or(DType::F32);
    let scale = node.input(1)?;
    let bias = node.optional(2);
    let row_scale = row_parameter(b, scale, axis)?;
    let row_bias = match (&row_scale, bias) {
        (Some(_), Some(bias)) => row_parameter(b, bias, axis)?,
        _ => None,
    };
    let norm = ops::LayerNorm {
        input: b.value(x)?,
        weight: b.optional_value(row_scale.as_ref())?,
        bias: b.optional_value(row_bias.as_ref())?,
        axis,
        eps,
    };
    let mut y = b.emit_like(norm, x)?;
    if row_scale.is_none() {
        y = b.mul(y, scale)?;
    }
    if let (Some(bias), None) = (bias, row_bias) {
        y = b.add(y, bias)?;
    }
    if !node.wants(1) && !node.wants(2) {
        return Ok(vec![y]);
    }
    let axes: Vec<_> = (axis..0).collect();
    let wide = b.widen(x)?;
    let mean = b.cast(&b.mean(&wide, &axes, true)?, stash_type)?;
    let variance = b.reduce(VARIANCE, &wide, &axes, true)?;
    let inverse = b.unary(UnaryFn::Rsqrt, &b.add(variance, eps)?)?;
    Ok(vec![y, mean, b.cast(&inverse, stash_type)?])
}

/// The result has the scale's dtype.
fn rms_norm(b: &Builder, node: &Node) -> Result<Tensor> {
    // Halves are always widened.
    node.has_no_effect("stash_type");
    let scale = node.input(1)?;
    let x = match node.input(0)? {
        x if x.dtype() == scale.dtype() => x.clone(),
        x => b.widen(x)?,
    };
    let axis = first_axis(node, &x)?;
    let row_scale = row_parameter(b, scale, axis)?;
    let norm = ops::RmsNorm {
        input: b.value(&x)?,
        weight: b.optional_value(row_scale.as_ref())?,
        axis,
        eps: Some(epsilon(node)?),
    };
    let y = b.cast(&b.emit_like(norm, &x)?, scale.dtype())?;
    match row_scale {
        Some(_) => Ok(y),
        None => b.mul(y, scale),
    }
}

fn lp_norm(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let p = match node.int_or("p", 2)? {
        p @ (1 | 2) => p as f64,
        other => return Err(unsupported_setting("p", other)),
    };
    let norm = ops::Normalize {
        input: b.value(x)?,
        axis: first_axis(node, x)?,
        p,
        // A vector of zeros stays as it is.
        eps: f64::MIN_POSITIVE,
    };
    b.emit_like(norm, x)
}

fn mean_variance_norm(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let axes = match node.ints("axes")?.unwrap_or(&[0, 2, 3]) {
        [] => (0..x.rank() as i64).collect(),
        axes => axes.to_vec(),
    };
    let wide = b.widen(x)?;
    let centred = b.sub(&wide, b.mean(&wide, &axes, true)?)?;
    let deviation = b.unary(UnaryFn::Sqrt, &b.reduce(VARIANCE, &wide, &axes, true)?)?;
    let divisor = b.add(deviation, node.float_or("epsilon", 1e-9)?)?;
    b.cast(&b.div(centred, divisor)?, x.dtype())
}
