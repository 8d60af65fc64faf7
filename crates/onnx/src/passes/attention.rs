//! Recognises `softmax(query @ key.T * scale + mask) @ value`, so that the scores are never stored.
//!
//! The op differs from those nodes in two cases. A query whose keys are all masked by -infinity gets
//! zeros, not NaN. And a run fails if the mask is longer than the scores on an axis whose length varies.

use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, Scalar};
use tenside_graph::ops::{
    Attention, Classify, Matmul, Op, Predicate, Softmax, Term, Transpose, Where,
};
use tenside_graph::{Dim, Value};

use super::rewriter::{Rewriter, either_order, scaled, values_of, want};
use crate::builder::Tensor;

/// The order that swaps the heads and the positions of `[batch, heads, length, size]`.
const SWAP_HEADS: [i64; 4] = [0, 2, 1, 3];
/// How many views or factors are looked through.
const MAX_STEPS_BACK: usize = 6;

fn plain_product(op: &Op) -> Option<[Value; 2]> {
    match *op {
        Op::Matmul(Matmul {
            a,
            b,
            transpose_a: false,
            transpose_b: false,
            bias: None,
            b_scales: None,
            dtype: None,
            ..
        }) => Some([a, b]),
        _ => None,
    }
}

/// The scores whose softmax a value is. Exporters follow a softmax with `where(isnan(p), 0, p)` for
/// a query that sees no key, which attention gives zeros anyway.
fn scores_of(graph: &Rewriter, weights: Value) -> Option<Value> {
    let softmax = match graph.sole_producer(weights)? {
        Op::Where(Where {
            condition,
            a: Term::Scalar(Scalar::Float(0.0)),
            b: Term::Value(checked),
        }) => match graph.sole_producer(condition)? {
            Op::Classify(Classify {
                predicate: Predicate::IsNan,
                input,
            }) if input == checked => graph.producer(checked)?,
            _ => return None,
        },
        other => other,
    };
    match softmax {
        Op::Softmax(Softmax {
            input,
            axis: -1,
            log: false,
        }) => Some(input),
        _ => None,
    }
}

/// The value without the numbers that it was multiplied by, and their product.
fn unscaled(graph: &Rewriter, mut value: Value) -> (Value, f64) {
    let mut scale = 1.0;
    for _ in 0..MAX_STEPS_BACK {
        let Some((inner, factor)) = graph.sole_producer(value).as_ref().and_then(scaled) else {
            break;
        };
        value = inner;
        scale *= factor;
    }
    (value, scale)
}

/// A product of queries and transposed keys.
struct Scores {
    query: Tensor,
    transposed_key: Tensor,
    shape: Vec<Dim>,
    scale: f64,
}

fn product_of(graph: &Rewriter, scores: Value) -> Option<Scores> {
    let (product, scale) = unscaled(graph, scores);
    let [query, key] = plain_product(&graph.sole_producer(product)?)?.map(|x| unscaled(graph, x));
    Some(Scores {
        query: graph.tensor(query.0)?,
        transposed_key: graph.tensor(key.0)?,
        shape: graph.tensor(product)?.shape().to_vec(),
        scale: scale * query.1 * key.1,
    })
}

fn masked_product_of(graph: &Rewriter, scores: Value) -> Option<(Scores, Option<Tensor>)> {
    let Some(terms) = values_of(&graph.sole_producer(scores)?, BinaryFn::Add) else {
        return Some((product_of(graph, scores)?, None));
    };
    let masked = |[product, mask]: [Value; 2]| {
        Some((product_of(graph, product)?, Some(graph.tensor(mask)?)))
    };
    either_order(terms).into_iter().find_map(masked)
}

/// The condition of a mask `where(condition, 0, -infinity)`, which hides the same keys by itself.
fn visibility_of(graph: &Rewriter, mask: &Tensor) -> Result<Option<Tensor>> {
    want!(
        Some(Op::Where(Where { condition, a, b })) =
            mask.as_value().and_then(|x| graph.producer(x))
    );
    for (term, wanted) in [(a, 0.0), (b, f64::NEG_INFINITY)] {
        let number = match term {
            Term::Scalar(number) => Some(number),
            Term::Value(value) => match graph.constant(value) {
                Some(constant) => graph.builder.known_scalar(&constant)?,
                None => None,
            },
        };
        want!(number.is_some_and(|number| number.to_f64() == wanted));
    }
    Ok(graph.tensor(condition))
}

/// Whether broadcasting with `other` could make an axis of length 1 longer.
fn may_stretch(shape: &[Dim], other: &[Dim]) -> bool {
    let mut lens = shape.iter().rev().zip(other.iter().rev());
    other.len() > shape.len() || lens.any(|(own, other)| own.fixed() == Some(1) && own != other)
}

pub(super) fn attention(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(Some([weights, value]) = plain_product(op));
    want!(Some(scores) = scores_of(graph, weights));
    want!(Some((scores, mask)) = masked_product_of(graph, scores));
    want!(Some(value) = graph.tensor(value));
    let b = graph.builder;
    let Scores {
        query,
        transposed_key,
        shape,
        scale,
    } = scores;
    let rank = result.rank();
    want!([&query, &transposed_key, &value].map(Tensor::rank) == [rank; 3] && rank >= 3);
    want!(
        scale.is_finite()
            && !mask
                .as_ref()
                .is_some_and(|own| may_stretch(&shape, own.shape()))
    );
    let [query_heads, key_heads, value_heads] =
        [&query, &transposed_key, &value].map(|x| x.shape()[rank - 3]);
    want!(!may_stretch(&[query_heads], &[key_heads]));
    want!(!may_stretch(&[key_heads], &[value_heads]) && !may_stretch(&[value_heads], &[key_heads]));
    // A number of heads that varies may be 1 in a run, and the products would then broadcast it.
    let with_all_heads = |x: &Tensor| {
        let mut shape = x.shape().to_vec();
        if shape[rank - 3].fixed().is_none() {
            shape[rank - 3] = result.shape()[rank - 3];
        }
        b.value(&b.broadcast_to(x, &shape)?)
    };
    let mask = match mask {
        Some(mask) => Some(visibility_of(graph, &mask)?.unwrap_or(mask)),
        None => None,
    };
    let attention = Attention {
        query: with_all_heads(&query)?,
        key: with_all_heads(&b.move_axis(&transposed_key, -1, -2)?)?,
        value: with_all_heads(&value)?,
        mask: b.optional_value(mask.as_ref())?,
        heads: 0,
        causal: false,
        causal_offset: None,
        scale: Some(scale),
        segments: None,
    };
    b.emit_like(attention, result).map(Some)
}

/// Whether a value is a view that comes from a transposition, as heads that were split are.
fn is_transposed(graph: &Rewriter, mut value: Value) -> bool {
    for _ in 0..MAX_STEPS_BACK {
        value = match graph.producer(value) {
            Some(Op::Transpose(_)) => return true,
            Some(Op::Reshape(view)) => view.input,
            Some(Op::BroadcastTo(view)) => view.input,
            Some(Op::Slice(view)) => view.input,
            Some(Op::Split(view)) => view.input,
            _ => break,
        };
    }
    false
}

/// Attention whose heads were split before it, and are joined after it, needs no copy for either.
pub(super) fn packed_heads(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(Op::Transpose(Transpose { input, axes }) = op);
    want!(Some(Op::Attention(split @ Attention { heads: 0, .. })) = graph.sole_producer(*input));
    want!(axes[..] == SWAP_HEADS);
    want!([_, _, Dim::Fixed(heads @ 1..), _] = *result.shape());
    let b = graph.builder;
    let mut packed = Vec::new();
    for value in [split.query, split.key, split.value] {
        want!(Some(x) = graph.tensor(value).filter(|_| is_transposed(graph, value)));
        want!([batch, own_heads, length, size @ Dim::Fixed(1..)] = *x.shape());
        let shape = [batch, length, b.size_mul(own_heads, size)?];
        packed.push(b.value(&b.reshape(&b.transpose(&x, &SWAP_HEADS)?, &shape)?)?);
    }
    let attention = Attention {
        query: packed[0],
        key: packed[1],
        value: packed[2],
        heads,
        ..split
    };
    let [batch, length, heads, size] = result.dims()?;
    let shape = [batch, length, b.size_mul(heads, size)?];
    let joined = b.emit(attention, result.dtype(), shape)?;
    b.reshape(&joined, result.shape()).map(Some)
}
