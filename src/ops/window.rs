//! Convolution and pooling. The one-axis forms run as two-axis ones with a height of 1.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Conv, Operand, Pool, PoolKind, Window};
use tenside_core::tensor::{DType, Dims, Layout, Shape};

use super::matmul::check_weights;
use super::{Class, Lowering, need_rank, need_vector};
use crate::proto;

/// Keeps every product of two attributes within an `isize`.
const LARGEST: i64 = i32::MAX as i64;

/// An attribute with one entry for each of `rank` axes.
fn per_axis(field: &str, given: &[i64], rank: usize, least: i64) -> Result<Dims> {
    ensure!(
        given.len() == 1 || given.len() == rank,
        InvalidAttribute,
        "{field} needs 1 or {rank} entries, not {}",
        given.len()
    );
    ensure!(
        given.iter().all(|value| (least..=LARGEST).contains(value)),
        InvalidAttribute,
        "{field} must be from {least} to {LARGEST}"
    );
    Ok(given
        .iter()
        .cycle()
        .take(rank)
        .map(|&value| value as usize)
        .collect())
}

fn or<'a>(given: &'a [i64], default: &'a [i64]) -> &'a [i64] {
    if given.is_empty() { default } else { given }
}

fn windows(
    sizes: &[usize],
    stride: &[i64],
    padding: &[i64],
    dilation: &[i64],
) -> Result<Vec<Window>> {
    let rank = sizes.len();
    let stride = per_axis("stride", or(stride, &[1]), rank, 1)?;
    let dilation = per_axis("dilation", or(dilation, &[1]), rank, 1)?;
    let ends = if padding.len() == 2 * rank { 2 } else { 1 };
    let padding = per_axis("padding", or(padding, &[0]), ends * rank, 0)?;
    let window = |axis: usize| Window {
        size: sizes[axis],
        stride: stride[axis],
        dilation: dilation[axis],
        before: padding[axis],
        after: padding[(ends - 1) * rank + axis],
    };
    Ok((0..rank).map(window).collect())
}

fn span(window: &Window) -> usize {
    window
        .dilation
        .saturating_mul(window.size - 1)
        .saturating_add(1)
}

/// How many windows fit along each of the last axes of `x`.
fn counts(x: &Operand, windows: &[Window], ceil_mode: bool) -> Result<Dims> {
    let lengths = &x.shape()[x.rank() - windows.len()..];
    let count = |(&len, window): (&usize, &Window)| {
        let (padded, span) = (len + window.before + window.after, span(window));
        if ceil_mode && len > 0 && (1..window.stride).contains(&span.saturating_sub(padded)) {
            return Ok(1);
        }
        ensure!(
            span <= padded,
            InvalidShape,
            "a window that spans {span} does not fit in {padded}"
        );
        let count = (padded - span) / window.stride + 1;
        let overhangs = !(padded - span).is_multiple_of(window.stride);
        Ok(count
            + usize::from(ceil_mode && overhangs && count * window.stride < len + window.before))
    };
    lengths.iter().zip(windows).map(count).collect()
}

fn two_windows(windows: &[Window]) -> [Window; 2] {
    let unit = Window {
        size: 1,
        stride: 1,
        dilation: 1,
        before: 0,
        after: 0,
    };
    [
        if windows.len() == 2 { windows[0] } else { unit },
        windows[windows.len() - 1],
    ]
}

/// `x` with two spatial axes, where it has `rank`.
fn planar(x: &Operand, rank: usize) -> Operand {
    if rank == 2 {
        x.clone()
    } else {
        x.insert_axis(x.rank() - 1)
    }
}

pub(super) fn conv(cx: &mut Lowering, m: &proto::Conv, rank: usize) -> Result<Operand> {
    let (x, weight) = (
        cx.typed(&m.input, Class::Float)?,
        cx.typed(&m.weight, Class::Number)?,
    );
    let scales = cx.optional_typed(&m.weight_scales, Class::Float)?;
    let bias = cx.optional_typed(&m.bias, Class::Float)?;
    check_weights(weight, scales, "weight_scales")?;
    ensure!(
        (rank + 1..=rank + 2).contains(&x.rank()) && weight.rank() == rank + 2,
        InvalidShape,
        "it needs an input of rank {} or {}, and a weight of rank {1}",
        rank + 1,
        rank + 2
    );
    let groups = per_axis("groups", &[m.groups.unwrap_or(1)], 1, 1)?[0];
    let (channels, filters) = (x.size_from_end(rank), weight.shape()[0]);
    ensure!(
        weight.shape()[1].checked_mul(groups) == Some(channels) && filters.is_multiple_of(groups),
        InvalidShape,
        "the weight does not fit {channels} channels in {groups} groups"
    );
    let sizes = &weight.shape()[2..];
    ensure!(!sizes.contains(&0), InvalidShape, "the kernel is empty");
    for vector in scales.into_iter().chain(bias) {
        need_vector(vector, filters, "a bias or scales")?;
    }
    let windows = windows(sizes, &m.stride, &m.padding, &m.dilation)?;
    let mut sizes = counts(x, &windows, false)?;
    sizes.insert(0, filters);
    let shape = x.shape().splice(x.rank() - rank - 1..x.rank(), &sizes)?;
    let output = cx.output(x.dtype, shape)?;
    let batched = |y: &Operand| {
        let y = planar(y, rank);
        if y.rank() == 4 { y } else { y.insert_axis(0) }
    };
    let weight = planar(&cx.contiguous(weight)?, rank);
    cx.emit(Conv {
        input: batched(x),
        weight,
        scales: scales.cloned(),
        bias: bias.cloned(),
        windows: two_windows(&windows),
        groups,
        output: batched(&output),
    });
    Ok(output)
}

pub(super) fn max_pool(cx: &mut Lowering, m: &proto::MaxPool, rank: usize) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Number)?;
    let sizes = per_axis("kernel_size", &m.kernel_size, rank, 1)?;
    let windows = windows(
        &sizes,
        or(&m.stride, &m.kernel_size),
        &m.padding,
        &m.dilation,
    )?;
    pool(cx, x, &windows, m.ceil_mode, PoolKind::Max)
}

pub(super) fn avg_pool(cx: &mut Lowering, m: &proto::AvgPool, rank: usize) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Float)?;
    let sizes = per_axis("kernel_size", &m.kernel_size, rank, 1)?;
    let windows = windows(
        &sizes,
        or(&m.stride, &m.kernel_size),
        &m.padding,
        &m.dilation,
    )?;
    let exclude_padding = m.exclude_padding;
    pool(
        cx,
        x,
        &windows,
        m.ceil_mode,
        PoolKind::Mean { exclude_padding },
    )
}

fn pool(
    cx: &mut Lowering,
    x: &Operand,
    windows: &[Window],
    ceil_mode: bool,
    kind: PoolKind,
) -> Result<Operand> {
    let rank = windows.len();
    need_rank(x, rank)?;
    ensure!(
        windows
            .iter()
            .all(|window| window.before.max(window.after) < span(window)),
        InvalidAttribute,
        "padding must be less than the window spans"
    );
    let sizes = counts(x, windows, ceil_mode)?;
    let shape: Shape = x.shape().splice(x.rank() - rank..x.rank(), &sizes)?;
    let output = cx.output(x.dtype, shape)?;
    // Every window meets only padding, however long the input's other axes are.
    if x.count() == 0 {
        let value = match kind {
            PoolKind::Max => f64::NEG_INFINITY,
            PoolKind::Mean { exclude_padding } if exclude_padding => f64::NAN,
            PoolKind::Mean { .. } => 0.0,
        };
        let element = cx.constant(
            DType::F64,
            Shape::default(),
            value.to_le_bytes().to_vec().into(),
        );
        cx.assign(&output, &element.broadcast_to(output.shape())?)?;
        return Ok(output);
    }
    let planes = planar(&output, rank);
    cx.emit(Pool {
        kind,
        input: planar(x, rank),
        windows: two_windows(windows),
        output: planes.view(Layout::contiguous(planes.shape().clone())),
    });
    Ok(output)
}
