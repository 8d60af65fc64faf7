//! Recognises softmax and its logarithm, written with the largest element subtracted first.

use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, ReduceKind, UnaryFn};
use tenside_graph::Value;
use tenside_graph::ops::{Border, Op, PadMode, Reduce};

use super::rewriter::{Rewriter, values_of, want};
use crate::builder::Tensor;

/// What is reduced, and the one axis.
fn reduced(graph: &Rewriter, value: Value, wanted: ReduceKind) -> Option<(Value, i64)> {
    match graph.producer(value)? {
        Op::Reduce(Reduce {
            kind,
            input,
            axes,
            keepdims: true,
        }) if kind == wanted && axes.len() == 1 => Some((input, axes[0])),
        _ => None,
    }
}

/// Whether `padded` is `x` with -infinity after it on this axis, as a maximum has for an empty one.
fn guards(graph: &Rewriter, padded: Value, x: Value, axis: i64) -> bool {
    let Some((Op::Pad(pad), tensor)) = graph.producer(padded).zip(graph.tensor(x)) else {
        return false;
    };
    let is_on_axis = |border: &Border| tensor.axis(border.axis).ok() == tensor.axis(axis).ok();
    (pad.input, pad.mode, pad.fill) == (x, PadMode::Constant, f64::NEG_INFINITY.into())
        && pad.borders.iter().all(is_on_axis)
}

/// For `sum(exp(x - max(x)))`, gives `x`, the difference and its exponential, and the axis.
fn denominator(graph: &Rewriter, sum: Value) -> Option<([Value; 3], i64)> {
    let (exponential, axis) = reduced(graph, sum, ReduceKind::Sum)?;
    let difference = graph.input_of(exponential, UnaryFn::Exp)?;
    let [x, largest] = values_of(&graph.producer(difference)?, BinaryFn::Subtract)?;
    let (searched, searched_axis) = reduced(graph, largest, ReduceKind::Max)?;
    let is_stable = searched_axis == axis && (searched == x || guards(graph, searched, x, axis));
    is_stable.then_some(([x, difference, exponential], axis))
}

pub(super) fn softmax(graph: &Rewriter, op: &Op, _: &Tensor) -> Result<Option<Tensor>> {
    want!(Some([dividend, sum]) = values_of(op, BinaryFn::Divide));
    want!(Some(([x, _, exponential], axis)) = denominator(graph, sum));
    want!(Some(x) = graph.tensor(x).filter(|_| dividend == exponential));
    graph.builder.softmax(&x, axis, false).map(Some)
}

pub(super) fn log_softmax(graph: &Rewriter, op: &Op, _: &Tensor) -> Result<Option<Tensor>> {
    want!(Some([minuend, logarithm]) = values_of(op, BinaryFn::Subtract));
    want!(Some(sum) = graph.input_of(logarithm, UnaryFn::Log));
    want!(Some(([x, difference, _], axis)) = denominator(graph, sum));
    want!(Some(x) = graph.tensor(x).filter(|_| minuend == difference));
    graph.builder.softmax(&x, axis, true).map(Some)
}
