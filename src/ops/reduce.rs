//! Reductions and running sums.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Graph, Operand, Reduce, ReduceKind, Scan};
use tenside_core::tensor::{DType, Dims, Kind, Layout, Shape};

use super::{Class, Lowering};
use crate::proto;

pub(super) fn plain(cx: &mut Lowering, m: &proto::Reduce, kind: ReduceKind) -> Result<Operand> {
    over_axes(cx, &m.input, &m.axes, m.keepdims, kind)
}

pub(super) fn variance(cx: &mut Lowering, m: &proto::Variance) -> Result<Operand> {
    let correction = m.correction;
    ensure!(
        correction.is_finite(),
        InvalidAttribute,
        "correction must be finite"
    );
    over_axes(
        cx,
        &m.input,
        &m.axes,
        m.keepdims,
        ReduceKind::Var { correction },
    )
}

pub(super) fn vector_norm(cx: &mut Lowering, m: &proto::VectorNorm) -> Result<Operand> {
    let p = norm_order(m.p)?;
    over_axes(cx, &m.input, &m.axes, m.keepdims, ReduceKind::Norm { p })
}

pub(super) fn norm_order(p: Option<f64>) -> Result<f64> {
    let p = p.unwrap_or(2.0);
    ensure!(!p.is_nan(), InvalidAttribute, "p must not be NaN");
    Ok(p)
}

pub(super) fn extreme_index(
    cx: &mut Lowering,
    m: &proto::ArgReduce,
    kind: ReduceKind,
) -> Result<Operand> {
    over_axes(cx, &m.input, m.axis.as_slice(), m.keepdims, kind)
}

/// The dtype of a sum or a product.
fn total_dtype(dtype: DType) -> DType {
    match dtype.kind() {
        Kind::Bool | Kind::Signed => DType::I64,
        Kind::Unsigned => DType::U64,
        _ => dtype,
    }
}

fn over_axes(
    cx: &mut Lowering,
    name: &str,
    axes: &[i64],
    keepdims: bool,
    kind: ReduceKind,
) -> Result<Operand> {
    use ReduceKind::*;
    let of_floats = matches!(kind, Mean | Var { .. } | Norm { .. });
    let x = cx.typed(
        name,
        if of_floats {
            Class::Float
        } else {
            Class::Plain
        },
    )?;
    let mut axes = match axes {
        [] => (0..x.rank()).collect(),
        _ => Shape::axes_of_rank(axes.iter().copied(), x.rank())?,
    };
    axes.sort_unstable();
    ensure!(
        !matches!(kind, Max | Min | ArgMax | ArgMin)
            || axes.iter().all(|&axis| x.shape()[axis] > 0),
        InvalidShape,
        "an empty axis has no extreme"
    );
    let dtype = match kind {
        Sum | Prod => total_dtype(x.dtype),
        ArgMax | ArgMin => DType::I64,
        Any | All => DType::Bool,
        _ => x.dtype,
    };
    let output = reduce(cx, x, &axes, kind, dtype)?;
    let kept = axes.iter().filter(|_| keepdims);
    let output = kept.fold(output, |output, &axis| output.insert_axis(axis));
    Ok(output.view(Layout::contiguous(output.shape().clone())))
}

/// Reduces some axes, given in rising order, and drops them.
pub(super) fn reduce(
    graph: &mut Graph,
    x: &Operand,
    axes: &[usize],
    kind: ReduceKind,
    dtype: DType,
) -> Result<Operand> {
    let mut order = Dims::from_slice(axes);
    if !matches!(kind, ReduceKind::ArgMax | ReduceKind::ArgMin) {
        order.sort_by_key(|&axis| std::cmp::Reverse(x.layout.strides()[axis].unsigned_abs()));
    }
    let input = x.move_to_end(&order);
    let shape = input.shape().splice(x.rank() - axes.len()..x.rank(), &[])?;
    let output = graph.output(dtype, shape)?;
    graph.emit(Reduce {
        kind,
        axes: axes.len(),
        input,
        output: output.clone(),
    });
    Ok(output)
}

pub(super) fn cumulative_sum(cx: &mut Lowering, m: &proto::CumulativeSum) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Plain)?;
    let axis = x.shape().axis(m.axis.unwrap_or(-1))?;
    let output = cx.output(total_dtype(x.dtype), x.shape().clone())?;
    cx.emit(Scan {
        input: x.move_to_end(&[axis]),
        output: output.move_to_end(&[axis]),
    });
    Ok(output)
}
