//! Moves a bias into a matrix product. Folds what scales a product's columns, or scales or shifts a
//! convolution's channels, batch norm included, into its weights.

use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::ops::{Conv, Matmul, Op};
use tenside_graph::{Dim, Value};

use super::rewriter::{Rewriter, either_order, values_of, want};
use crate::builder::Tensor;

/// A matrix exists twice while it is scaled, so a larger one is left as it is.
const MAX_SCALED_WEIGHTS: i64 = 4 << 20;

pub(super) fn matmul_bias(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(Some(terms) = values_of(op, BinaryFn::Add));
    for [product, bias] in either_order(terms) {
        if let Some(Op::Matmul(matmul @ Matmul { bias: None, .. })) = graph.sole_producer(product)
            && let (Some(sums), Some(own)) = (graph.tensor(product), graph.constant(bias))
            && own.rank() == 1
            && sums.shape().ends_with(own.shape())
        {
            let bias = Some(bias);
            return (graph.builder.emit_like(Matmul { bias, ..matmul }, result)).map(Some);
        }
    }
    Ok(None)
}

/// A product with constant weights, times a constant with an element for each column.
pub(super) fn column_scale(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(Some(factors) = values_of(op, BinaryFn::Multiply));
    let b = graph.builder;
    for [product, scale] in either_order(factors) {
        if let Some(Op::Matmul(mut matmul)) = graph.sole_producer(product)
            && matmul.dtype.is_none()
            && result.dtype() == DType::F32
            && let Some(scale) = graph.constant(scale)
            && let Some(weight) = graph.constant(matmul.b)
            && weight.rank() == 2
            && weight
                .fixed_count()
                .is_some_and(|count| count <= MAX_SCALED_WEIGHTS)
            && scale.shape() == &weight.shape()[1..]
            && matmul
                .bias
                .is_none_or(|bias| graph.constant(bias).is_some())
            && may_scale_weights(graph, &scale)
            && let Some(weight) = graph.take_constant(matmul.b)?
        {
            matmul.b = b.value(&b.mul(&weight, &scale)?)?;
            let bias = matmul.bias.and_then(|bias| graph.constant(bias));
            let bias = bias.map(|bias| b.mul(bias, &scale)).transpose()?;
            matmul.bias = b.optional_value(bias.as_ref())?;
            return b.emit_like(matmul, result).map(Some);
        }
    }
    Ok(None)
}

/// An infinite scale would make NaNs of weights that are 0. A finite one could take them out of the
/// range of a narrower dtype.
fn may_scale_weights(graph: &Rewriter, scale: &Tensor) -> bool {
    let factors = graph.builder.known_floats(scale).ok().flatten();
    !graph.builder.narrows_weights()
        && factors.is_some_and(|all| all.iter().all(|factor| factor.is_finite()))
}

/// A convolution of a batch, whose result only one operand reads, and whose weights are constants.
fn foldable_conv(graph: &Rewriter, value: Value, result: &Tensor) -> Option<Conv> {
    let Op::Conv(conv) = graph.sole_producer(value)? else {
        return None;
    };
    let is_foldable = matches!(graph.sole_producer(conv.weight), Some(Op::Constant(_)))
        && conv.weight_scales.is_none()
        && conv.bias.is_none_or(|bias| graph.constant(bias).is_some())
        // A half's weights would be rounded a second time.
        && matches!(result.dtype(), DType::F32 | DType::F64)
        && result.rank() == conv.rank + 2
        && graph.tensor(value)?.shape() == result.shape();
    is_foldable.then_some(conv)
}

/// `conv * scale + shift`, where each is a vector with an element for each channel.
fn fold(
    graph: &Rewriter,
    mut conv: Conv,
    [scale, shift]: [Option<Tensor>; 2],
    result: &Tensor,
) -> Result<Option<Tensor>> {
    let b = graph.builder;
    let mut bias = conv.bias.and_then(|bias| graph.constant(bias));
    if let Some(scale) = scale {
        want!(may_scale_weights(graph, &scale));
        want!(Some(weight) = graph.take_constant(conv.weight)?);
        conv.weight = b.value(&b.mul(&weight, b.along_axis_of(&scale, &weight, 0)?)?)?;
        bias = bias.map(|bias| b.mul(bias, scale)).transpose()?;
    }
    bias = match (bias, shift) {
        (Some(bias), Some(shift)) => Some(b.add(bias, shift)?),
        (bias, shift) => bias.or(shift),
    };
    conv.bias = b.optional_value(bias.as_ref())?;
    b.emit_like(conv, result).map(Some)
}

pub(super) fn batch_norm(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(Op::BatchNorm(norm) = op);
    want!(Some(conv) = foldable_conv(graph, norm.input, result));
    let b = graph.builder;
    let vector = |value: Option<Value>, default: f64| {
        let own = match value {
            Some(value) => graph.constant(value)?,
            None => b.full(DType::F64, &result.shape()[1..2], default).ok()?,
        };
        (own.shape() == &result.shape()[1..2]).then(|| b.cast(&own, DType::F64).ok())?
    };
    want!(Some(mean) = vector(Some(norm.mean), 0.0));
    want!(Some(variance) = vector(Some(norm.variance), 1.0));
    want!(Some(weight) = vector(norm.weight, 1.0));
    want!(Some(bias) = vector(norm.bias, 0.0));
    let scale = b.div(weight, b.unary(UnaryFn::Sqrt, &b.add(variance, norm.eps)?)?)?;
    let shift = b.sub(bias, b.mul(mean, &scale)?)?;
    let both = [
        b.cast(&scale, result.dtype())?,
        b.cast(&shift, result.dtype())?,
    ];
    fold(graph, conv, both.map(Some), result)
}

/// A convolution times, or plus, a constant with an element for each channel.
pub(super) fn channel_affine(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    let product = values_of(op, BinaryFn::Multiply);
    want!(Some(operands) = product.or(values_of(op, BinaryFn::Add)));
    for [convolved, other] in either_order(operands) {
        if let Some(conv) = foldable_conv(graph, convolved, result)
            && let Some(own) = graph.constant(other)
            && own.dim(-1 - conv.rank as i64).ok() == Some(result.dim(1)?)
            && own.fixed_count().map(Dim::Fixed) == Some(result.dim(1)?)
        {
            let vector = Some(graph.builder.flatten(&own)?);
            let parts = match product {
                Some(_) => [vector, None],
                None => [None, vector],
            };
            return fold(graph, conv, parts, result);
        }
    }
    Ok(None)
}
