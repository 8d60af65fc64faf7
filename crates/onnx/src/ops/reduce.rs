//! Reductions and running totals.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{ReduceKind, Scalar, UnaryFn};
use tenside_core::tensor::{DType, Kind};
use tenside_graph::Dim;
use tenside_graph::ops::{self, Border, PadMode, Predicate};

use super::axes::Axes;
use super::elementwise::divide;
use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor, total_dtype};
use crate::node::Node;

pub(super) const OPS: Family = &[
    (
        "ReduceSum",
        One(|b, node| reduce(b, node, |b, x, axes| b.sum(x, axes, true))),
    ),
    ("ReduceProd", One(|b, node| reduce(b, node, product))),
    ("ReduceMean", One(|b, node| reduce(b, node, mean))),
    (
        "ReduceMax",
        One(|b, node| reduce(b, node, |b, x, axes| extreme(b, ReduceKind::Max, x, axes))),
    ),
    (
        "ReduceMin",
        One(|b, node| reduce(b, node, |b, x, axes| extreme(b, ReduceKind::Min, x, axes))),
    ),
    ("ReduceL1", One(|b, node| reduce(b, node, l1))),
    ("ReduceL2", One(|b, node| reduce(b, node, l2))),
    (
        "ReduceSumSquare",
        One(|b, node| reduce(b, node, sum_of_squares)),
    ),
    ("ReduceLogSum", One(|b, node| reduce(b, node, log_sum))),
    (
        "ReduceLogSumExp",
        One(|b, node| reduce(b, node, log_sum_exp)),
    ),
    (
        "ArgMax",
        One(|b, node| arg_extreme(b, node, ReduceKind::ArgMax)),
    ),
    (
        "ArgMin",
        One(|b, node| arg_extreme(b, node, ReduceKind::ArgMin)),
    ),
    (
        "CumSum",
        One(|b, node| scan(b, node, 0, |b, x, axis| b.cumulative_sum(x, axis))),
    ),
    (
        "CumProd",
        One(|b, node| scan(b, node, 1, cumulative_product)),
    ),
];

/// Reduces some axes, which may be none, and keeps them with length 1. Its result may be wider.
type Reduction = fn(&Builder, &Tensor, &[i64]) -> Result<Tensor>;

fn reduce(b: &Builder, node: &Node, reduction: Reduction) -> Result<Tensor> {
    let x = node.input(0)?;
    let keepdims = node.flag("keepdims", true)?;
    let none_means_none = node.flag("noop_with_empty_axes", false)?;
    let axes = match Axes::of(b, node, 1, x.rank())?.filter(|axes| axes.len() > 0) {
        Some(axes) => axes,
        None => Axes::first(if none_means_none { 0 } else { x.rank() }, x.rank())?,
    };
    if let Some(known) = axes.known() {
        let reduced = b.cast(&reduction(b, x, &known)?, x.dtype())?;
        return b.squeeze(&reduced, if keepdims { &[] } else { &known });
    }
    // Each axis becomes two, of which one has length 1. The second of each pair is reduced.
    let mut pairs = Vec::new();
    for (&len, is_reduced) in x.shape().iter().zip(axes.flags(b)?) {
        pairs.push(b.size_select(is_reduced, 1, len)?);
        pairs.push(b.size_select(is_reduced, len, 1)?);
    }
    let seconds: Vec<_> = (1..pairs.len() as i64).step_by(2).collect();
    let reduced = reduction(b, &b.reshape(x, &pairs)?, &seconds)?;
    let shape = match keepdims {
        true => pairs.into_iter().step_by(2).collect(),
        false => axes.drop_from(b, x.shape())?,
    };
    b.reshape(&b.cast(&reduced, x.dtype())?, &shape)
}

fn as_floats(b: &Builder, x: &Tensor) -> Result<Tensor> {
    match x.dtype().is_float() {
        true => b.widen(x),
        false => b.cast(x, DType::F64),
    }
}

fn product(b: &Builder, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    b.reduce(ReduceKind::Prod, x, axes, true)
}

fn mean(b: &Builder, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    if x.dtype().is_float() {
        return b.mean(x, axes, true);
    }
    let lens: Result<Vec<_>> = axes.iter().map(|&axis| x.dim(axis)).collect();
    let sum = b.sum(&b.cast(x, total_dtype(x.dtype()))?, axes, true)?;
    divide(b, &sum, b.size_product(&lens?)?)
}

/// The lowest and the highest value of a dtype.
fn limits(dtype: DType) -> [Scalar; 2] {
    let bits = 8 * dtype.block_bytes();
    match dtype.kind() {
        Kind::Bool => [0, 1].map(Scalar::Int),
        Kind::Unsigned => [0, (1 << bits) - 1].map(Scalar::Int),
        Kind::Signed => [-1 << (bits - 1), (1 << (bits - 1)) - 1].map(Scalar::Int),
        _ => [f64::NEG_INFINITY, f64::INFINITY].map(Scalar::Float),
    }
}

/// The extreme of no elements is the dtype's worst value, so an empty axis gets one of those.
pub(super) fn extreme(b: &Builder, kind: ReduceKind, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let border = |&axis: &i64| {
        Ok(Border {
            axis,
            before: Dim::Fixed(0),
            after: b.size_less(x.dim(axis)?, 1)?,
        })
    };
    let borders = axes.iter().map(border).collect::<Result<_>>()?;
    let worst = limits(x.dtype())[usize::from(kind == ReduceKind::Min)];
    b.reduce(
        kind,
        &b.pad(x, borders, PadMode::Constant, worst)?,
        axes,
        true,
    )
}

fn l1(b: &Builder, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    b.sum(&b.unary(UnaryFn::Abs, x)?, axes, true)
}

fn l2(b: &Builder, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    b.reduce(ReduceKind::Norm { p: 2.0 }, &as_floats(b, x)?, axes, true)
}

fn sum_of_squares(b: &Builder, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let wide = b.widen(x)?;
    b.sum(&b.mul(&wide, &wide)?, axes, true)
}

fn log_sum(b: &Builder, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    b.unary(UnaryFn::Log, &b.sum(&as_floats(b, x)?, axes, true)?)
}

fn log_sum_exp(b: &Builder, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let x = as_floats(b, x)?;
    let largest = extreme(b, ReduceKind::Max, &x, axes)?;
    let shift = b.select(&b.classify(Predicate::IsFinite, &largest)?, &largest, 0)?;
    let terms = b.unary(UnaryFn::Exp, &b.sub(x, &shift)?)?;
    b.add(log_sum(b, &terms, axes)?, shift)
}

fn arg_extreme(b: &Builder, node: &Node, kind: ReduceKind) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = node.int_or("axis", 0)?;
    let keepdims = node.flag("keepdims", true)?;
    if !node.flag("select_last_index", false)? {
        return b.reduce(kind, x, &[axis], keepdims);
    }
    let from_end = b.reduce(kind, &b.flip(x, axis)?, &[axis], keepdims)?;
    b.sub(b.size_sub(x.dim(axis)?, 1)?, from_end)
}

fn cumulative_product(b: &Builder, x: &Tensor, axis: i64) -> Result<Tensor> {
    let input = b.value(x)?;
    let scan = ops::CumulativeProd { input, axis };
    let products = b.emit(scan, total_dtype(x.dtype()), x.shape().to_vec())?;
    b.cast(&products, x.dtype())
}

/// `identity` is the total of no elements.
fn scan(
    b: &Builder,
    node: &Node,
    identity: i64,
    accumulate: fn(&Builder, &Tensor, i64) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = node.input(0)?;
    let axes = Axes::from_tensor(b, node.input(1)?, x.rank())?;
    ensure!(axes.len() == 1, InvalidShape, "it takes one axis");
    let (mut lines, axis) = match axes.known() {
        Some(known) => (x.clone(), known[0]),
        None => (b.reshape(x, &axes.around(b, x.shape())?)?, 1),
    };
    let reverse = node.flag("reverse", false)?;
    let turn = |x: Tensor| if reverse { b.flip(&x, axis) } else { Ok(x) };
    lines = turn(lines)?;
    if node.flag("exclusive", false)? {
        let border = Border {
            axis,
            before: Dim::Fixed(1),
            after: Dim::Fixed(0),
        };
        let shifted = b.pad(&lines, vec![border], PadMode::Constant, identity)?;
        lines = b.narrow(&shifted, axis, 0, lines.dim(axis)?)?;
    }
    b.reshape(&turn(accumulate(b, &lines, axis)?)?, x.shape())
}
