//! Pooling over windows and over whole images, and its inverse.

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::{PoolKind, ReduceKind, Scalar, ScatterMode, UnaryFn};
use tenside_core::tensor::{DType, Kind};
use tenside_graph::{Dim, ops};

use super::translation::Family;
use super::translation::Translation::{Many, One};
use super::window::{
    AutoPad, Window, apply_padding, counts, explicit_windows, fixed_padding, kernel_shape,
    spatial_lens, windows_over,
};
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("MaxPool", Many(max_pool)),
    (
        "AveragePool",
        One(|b, node| average_pool(b, node, node.input(0)?)),
    ),
    ("LpPool", One(lp_pool)),
    (
        "GlobalMaxPool",
        One(|b, node| global_pool(b, node, ReduceKind::Max)),
    ),
    (
        "GlobalAveragePool",
        One(|b, node| global_pool(b, node, ReduceKind::Mean)),
    ),
    (
        "GlobalLpPool",
        One(|b, node| global_pool(b, node, ReduceKind::Norm { p: order(node)? })),
    ),
    ("MaxUnpool", One(max_unpool)),
    ("LRN", One(local_response_norm)),
];

const MEAN_WITH_PADDING: PoolKind = PoolKind::Mean {
    exclude_padding: false,
};

/// The node's windows over `x`, and whether it uses `ceil_mode`, which `auto_pad` overrules.
fn settings(b: &Builder, node: &Node, x: &Tensor) -> Result<(Vec<Window>, bool)> {
    let sizes = kernel_shape(node, spatial_lens(x)?.len())?;
    let windows = windows_over(b, node, x, &sizes)?;
    for window in &windows {
        let span = window.span(b)?.fixed();
        ensure!(
            window.before.fixed().max(window.after.fixed()) < span,
            Unsupported,
            "its padding must be less than a window spans"
        );
    }
    let ceil_mode = node.flag("ceil_mode", false)? && AutoPad::of(node)? == AutoPad::NotSet;
    Ok((windows, ceil_mode))
}

/// Pools the last axes of `x`, two at once and then one at a time. The padding must be fixed.
fn pool(
    b: &Builder,
    kind: PoolKind,
    x: &Tensor,
    windows: &[Window],
    ceil_mode: bool,
) -> Result<Tensor> {
    let (others, last) = windows.split_at(windows.len().saturating_sub(2));
    let (outer, lens) = x.shape().split_at(x.rank() - last.len());
    let shape = [outer, &counts(b, last, lens, ceil_mode)?].concat();
    let sizes: Option<_> = last.iter().map(|window| window.size.fixed()).collect();
    let (kernel_size, padding) = (sizes.zip(fixed_padding(last)))
        .ok_or_else(|| error!(Internal, "a pool's windows are not fixed"))?;
    let op = ops::Pool {
        kind,
        rank: last.len(),
        input: b.value(x)?,
        kernel_size,
        stride: last.iter().map(|window| window.stride).collect(),
        padding,
        dilation: last.iter().map(|window| window.dilation).collect(),
        ceil_mode,
    };
    let mut y = b.emit(op, x.dtype(), shape)?;
    for (axis, window) in (x.rank() - windows.len()..).zip(others) {
        y = pool_axis(b, kind, &y, axis, *window, ceil_mode)?;
    }
    Ok(y)
}

fn pool_axis(
    b: &Builder,
    kind: PoolKind,
    x: &Tensor,
    axis: usize,
    window: Window,
    ceil_mode: bool,
) -> Result<Tensor> {
    let (outer, inner) = x.shape().split_at(axis + 1);
    let planes = b.reshape(x, &[outer, &[b.size_product(inner)?]].concat())?;
    let y = pool(b, kind, &planes, &[window, Window::UNIT], ceil_mode)?;
    b.reshape(&y, &[&y.shape()[..=axis], inner].concat())
}

fn lowest(dtype: DType) -> Scalar {
    match dtype.kind() {
        Kind::Signed => Scalar::Int(-1 << (8 * dtype.block_bytes() - 1)),
        Kind::Unsigned | Kind::Bool => Scalar::Int(0),
        _ => Scalar::Float(f64::NEG_INFINITY),
    }
}

fn max_pool(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let (windows, ceil_mode) = settings(b, node, x)?;
    let is_column_major = node.flag("storage_order", false)?;
    let y = if fixed_padding(&windows).is_some() {
        pool(b, PoolKind::Max, x, &windows, ceil_mode)?
    } else {
        let (padded, windows) = apply_padding(b, x, &windows, lowest(x.dtype()))?;
        pool(b, PoolKind::Max, &padded, &windows, ceil_mode)?
    };
    if !node.wants(1) {
        return Ok(vec![y]);
    }
    let mut values = x.clone();
    let mut indices = flat_indices(b, x, is_column_major)?;
    // Going from the last axis back finds the first of equal elements, in row-major order.
    for (nth, window) in windows.iter().enumerate().rev() {
        let axis = nth as i64 + 2;
        let taps = taps_inside(b, window, x.dim(axis)?, y.dim(axis)?)?;
        let candidates = b.take(&values, &taps, axis)?;
        let best = b.reduce(ReduceKind::ArgMax, &candidates, &[axis + 1], true)?;
        let pick = |all| b.squeeze(&b.take_along(all, &best, axis + 1)?, &[axis + 1]);
        values = pick(&candidates)?;
        indices = pick(&b.take(&indices, &taps, axis)?)?;
    }
    Ok(vec![y, indices])
}

/// Each element's index in the flattened tensor. Column-major order reverses only the spatial axes.
fn flat_indices(b: &Builder, x: &Tensor, is_column_major: bool) -> Result<Tensor> {
    let mut order: Vec<_> = (0..x.rank() as i64).collect();
    if is_column_major {
        order[2..].reverse();
    }
    let stored: Vec<_> = order.iter().map(|&axis| x.shape()[axis as usize]).collect();
    let indices = b.arange(DType::I64, b.size_product(&stored)?)?;
    b.transpose(&b.reshape(&indices, &stored)?, &order)
}

/// As [`Window::taps`], but a tap in the padding is moved to the nearest one that is not.
fn taps_inside(b: &Builder, window: &Window, len: Dim, count: Dim) -> Result<Tensor> {
    let starts = window.starts(b, count)?;
    let end = b.size_sub(len, 1)?;
    let first = b.remainder(&starts, window.dilation)?;
    let last = b.sub(end, b.remainder(b.sub(end, &starts)?, window.dilation)?)?;
    // A dilated window may have no tap inside.
    b.clip(&b.clip(&window.taps(b, count)?, first, last)?, 0, end)
}

pub(super) fn average_pool(b: &Builder, node: &Node, x: &Tensor) -> Result<Tensor> {
    let (windows, ceil_mode) = settings(b, node, x)?;
    let exclude_padding = !node.flag("count_include_pad", false)?;
    // ONNX's reference counts the taps that overhang the padding, and ONNX Runtime does not. Without
    // dilations PyTorch, whose exports these are, settles it in ONNX Runtime's favour.
    let is_disputed = |window: &Window| window.dilation > 1 && window.stride > 1;
    ensure!(
        exclude_padding || !ceil_mode || !windows.iter().any(is_disputed),
        Unsupported,
        "runtimes disagree on count_include_pad with both ceil_mode and dilations"
    );
    let is_fixed = fixed_padding(&windows).is_some();
    let kind = PoolKind::Mean { exclude_padding };
    if is_fixed && windows.len() <= 2 {
        return pool(b, kind, x, &windows, ceil_mode);
    }
    let wide = b.widen(x)?;
    let padded_mean = |x: &Tensor| {
        let (padded, windows) = apply_padding(b, x, &windows, 0)?;
        pool(b, kind, &padded, &windows, ceil_mode)
    };
    let y = if is_fixed {
        pool(b, kind, &wide, &windows, ceil_mode)?
    } else if exclude_padding {
        let image = [&[Dim::Fixed(1); 2], spatial_lens(x)?].concat();
        let share_inside = padded_mean(&b.full(wide.dtype(), &image, 1)?)?;
        b.div(padded_mean(&wide)?, share_inside)?
    } else {
        padded_mean(&wide)?
    };
    b.cast(&y, x.dtype())
}

fn order(node: &Node) -> Result<f64> {
    let p = node.int_or("p", 2)?;
    ensure!(p > 0, InvalidAttribute, "p must be positive");
    Ok(p as f64)
}

/// With zeros wherever a window leaves the input, each sum is a mean times the number of taps.
fn lp_pool(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let p = order(node)?;
    let (mut windows, ceil_mode) = settings(b, node, x)?;
    let mut taps = Dim::Fixed(1);
    for (window, &len) in windows.iter_mut().zip(spatial_lens(x)?) {
        let last = b.size_sub(window.count(b, len, ceil_mode)?, 1)?;
        let end = b.size_add(b.size_mul(last, window.stride)?, window.span(b)?)?;
        window.after = b.size_max(b.size_sub(end, b.size_add(len, window.before)?)?, 0)?;
        taps = b.size_mul(taps, window.size)?;
    }
    let powers = b.pow(b.unary(UnaryFn::Abs, &b.widen(x)?)?, p)?;
    let (padded, windows) = apply_padding(b, &powers, &windows, 0)?;
    let means = pool(b, MEAN_WITH_PADDING, &padded, &windows, false)?;
    b.cast(&b.pow(b.mul(means, taps)?, p.recip())?, x.dtype())
}

fn global_pool(b: &Builder, node: &Node, kind: ReduceKind) -> Result<Tensor> {
    let x = node.input(0)?;
    b.reduce(kind, x, &(2..x.rank() as i64).collect::<Vec<_>>(), true)
}

fn max_unpool(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let lens = spatial_lens(x)?;
    let windows = explicit_windows(node, &kernel_shape(node, lens.len())?)?;
    let mut shape = x.shape()[..2].to_vec();
    if let Some(given) = node.optional(2) {
        shape = b.sizes(&b.reshape(given, &[Dim::Fixed(x.rank() as i64)])?)?;
    } else {
        for (window, &len) in windows.iter().zip(lens) {
            let last = b.size_mul(b.size_sub(len, 1)?, window.stride)?;
            let padding = b.size_add(window.before, window.after)?;
            shape.push(b.size_sub(b.size_add(last, window.span(b)?)?, padding)?);
        }
    }
    let zeros = b.broadcast_to(&b.scalar(x.dtype(), 0)?, &[b.size_product(&shape)?])?;
    let values = b.flatten(x)?;
    let indices = b.reshape(node.input(1)?, values.shape())?;
    let y = b.scatter(&zeros, &indices, &values, 0, ScatterMode::Set)?;
    b.reshape(&y, &shape)
}

/// Divides by a power of the mean square over neighbouring channels.
fn local_response_norm(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let size = node.required("size", Node::int)?;
    ensure!(size > 0, InvalidAttribute, "size must be positive");
    let window = Window {
        size: size.into(),
        before: ((size - 1) / 2).into(),
        after: (size / 2).into(),
        ..Window::UNIT
    };
    let wide = b.widen(x)?;
    let squares = b.mul(&wide, &wide)?;
    let means = pool_axis(b, MEAN_WITH_PADDING, &squares, x.axis(1)?, window, false)?;
    let scaled = b.mul(means, node.float_or("alpha", 1e-4)?)?;
    let base = b.add(scaled, node.float_or("bias", 1.0)?)?;
    let divisor = b.pow(base, node.float_or("beta", 0.75)?)?;
    b.cast(&b.div(wide, divisor)?, x.dtype())
}
