//! Recognises layer norm and RMS norm, and then their weights and biases.

use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, ReduceKind, UnaryFn};
use tenside_graph::Value;
use tenside_graph::ops::{Arithmetic, LayerNorm, Op, Reduce, RmsNorm, Term};

use super::rewriter::{Rewriter, either_order, shifted, values_of, want};
use crate::builder::Tensor;

/// What is averaged, and the first of the last axes that it is averaged over.
fn mean_of_last_axes(graph: &Rewriter, value: Value) -> Option<(Value, i64)> {
    let Op::Reduce(Reduce {
        kind: ReduceKind::Mean,
        input,
        axes,
        keepdims: true,
    }) = graph.producer(value)?
    else {
        return None;
    };
    let first = *axes.first()?;
    (axes.into_iter().eq(first..0)).then_some((input, first))
}

/// The `x` of `1 / x`.
fn inverted(graph: &Rewriter, value: Value) -> Option<Value> {
    match graph.producer(value)? {
        Op::Arithmetic(Arithmetic {
            function: BinaryFn::Divide,
            a: Term::Scalar(one),
            b: Term::Value(x),
        }) if one.to_f64() == 1.0 => Some(x),
        _ => graph.input_of(value, UnaryFn::Reciprocal),
    }
}

/// The dividend and the divisor.
fn quotient(graph: &Rewriter, op: &Op) -> Option<[Value; 2]> {
    values_of(op, BinaryFn::Divide).or_else(|| {
        let orders = either_order(values_of(op, BinaryFn::Multiply)?);
        (orders.into_iter()).find_map(|[x, factor]| Some([x, inverted(graph, factor)?]))
    })
}

/// The `x` of `x - mean(x)`, over the axes from `axis` on.
fn uncentred(graph: &Rewriter, value: Value, axis: i64) -> Option<Value> {
    let [x, mean] = values_of(&graph.producer(value)?, BinaryFn::Subtract)?;
    (mean_of_last_axes(graph, mean)? == (x, axis)).then_some(x)
}

fn norm_of(graph: &Rewriter, op: &Op) -> Option<Op> {
    let [dividend, divisor] = quotient(graph, op)?;
    let radicand = graph.input_of(divisor, UnaryFn::Sqrt)?;
    let (mean_square, eps) = shifted(&graph.producer(radicand)?).filter(|(_, eps)| *eps >= 0.0)?;
    let (square, axis) = mean_of_last_axes(graph, mean_square)?;
    let [base, same] = values_of(&graph.producer(square)?, BinaryFn::Multiply)?;
    if base != same {
        return None;
    }
    // Some exporters subtract the mean twice.
    match [base, dividend].map(|value| uncentred(graph, value, axis)) {
        [Some(input), Some(other)] if input == other => Some(Op::LayerNorm(LayerNorm {
            input,
            weight: None,
            bias: None,
            axis,
            eps,
        })),
        _ => (base == dividend).then_some(Op::RmsNorm(RmsNorm {
            input: base,
            weight: None,
            axis,
            eps: Some(eps),
        })),
    }
}

/// `x / sqrt(mean(x * x) + eps)`, where `x` may have had its mean subtracted.
pub(super) fn norm(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(Some(norm) = norm_of(graph, op));
    graph.builder.emit_like(norm, result).map(Some)
}

/// A norm times a weight, or a layer norm plus a bias.
pub(super) fn affine(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    let product = values_of(op, BinaryFn::Multiply);
    want!(Some(operands) = product.or(values_of(op, BinaryFn::Add)));
    for [normalised, parameter] in either_order(operands) {
        let Some(mut norm) = graph.sole_producer(normalised) else {
            continue;
        };
        let (place, axis) = match &mut norm {
            Op::LayerNorm(own) if own.bias.is_some() => continue,
            Op::LayerNorm(own) if product.is_none() => (&mut own.bias, own.axis),
            Op::LayerNorm(own) => (&mut own.weight, own.axis),
            Op::RmsNorm(own) if product.is_some() => (&mut own.weight, own.axis),
            _ => continue,
        };
        if place.is_none()
            && let (Some(x), Some(own)) = (graph.tensor(normalised), graph.tensor(parameter))
            && x.shape()[x.axis(axis)?..].ends_with(own.shape())
        {
            *place = Some(parameter);
            return graph.builder.emit_like(norm, result).map(Some);
        }
    }
    Ok(None)
}
