//! Convolutions with any number of spatial axes.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::UnaryFn;
use tenside_graph::{Dim, ops};

use super::packed_products::dequantized_conv;
use super::translation::Family;
use super::translation::Translation::{Many, One};
use super::window::{
    self, Window, apply_padding, fixed_padding, group_count, kernel_sizes, spatial_lens,
    windows_over,
};
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("Conv", One(conv)),
    ("CausalConvWithState", Many(causal_conv_with_state)),
];

fn conv(b: &Builder, node: &Node) -> Result<Tensor> {
    match dequantized_conv(b, node)? {
        Some(y) => Ok(y),
        None => convolve(b, node, node.input(0)?, node.input(1)?, node.optional(2)),
    }
}

/// Convolves floats as the node's attributes say. The weights may be of i8.
pub(super) fn convolve(
    b: &Builder,
    node: &Node,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let windows = windows_over(b, node, x, &kernel_sizes(node, x, weight)?)?;
    slide(b, x, weight, bias, &windows, group_count(node, "group")?)
}

/// `x` and `weight` have a spatial axis for each window.
pub(super) fn slide(
    b: &Builder,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    windows: &[Window],
    groups: i64,
) -> Result<Tensor> {
    if windows.len() > 2 {
        return slide_by_planes(b, x, weight, bias, windows, groups);
    }
    let Some(padding) = fixed_padding(windows) else {
        let (padded, windows) = apply_padding(b, x, windows, 0)?;
        return slide(b, &padded, weight, bias, &windows, groups);
    };
    if let [Dim::Fixed(channels), Dim::Fixed(each)] = [x.dim(1)?, weight.dim(1)?] {
        ensure!(
            each.checked_mul(groups) == Some(channels),
            InvalidShape,
            "{weight} does not fit {x} in {groups} groups"
        );
    }
    let mut shape = vec![x.dim(0)?, weight.dim(0)?];
    shape.extend(window::counts(b, windows, spatial_lens(x)?, false)?);
    let conv = ops::Conv {
        rank: windows.len(),
        input: b.value(x)?,
        weight: b.value(weight)?,
        bias: b.optional_value(bias)?,
        weight_scales: b.unit_scales(x, weight, 0)?,
        stride: windows.iter().map(|window| window.stride).collect(),
        padding,
        dilation: windows.iter().map(|window| window.dilation).collect(),
        groups,
    };
    b.emit(conv, x.dtype(), shape)
}

/// Removes the first spatial axis: its windows join the batch, and their taps join the channels.
fn slide_by_planes(
    b: &Builder,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    windows: &[Window],
    groups: i64,
) -> Result<Tensor> {
    let (first, others) = (windows[0], &windows[1..]);
    let batch = x.dim(0)?;
    let count = first.count(b, x.dim(2)?, false)?;
    let (padded, _) = apply_padding(b, x, &[first], 0)?;
    let planes = b.take(&padded, &first.unpadded().taps(b, count)?, 2)?;
    let with_taps = |rows, whole: &Tensor| {
        let channels = b.size_mul(whole.dim(1)?, first.size)?;
        Result::Ok([&[rows, channels], &whole.shape()[3..]].concat())
    };
    let planes = b.move_axis(&planes, 2, 1)?;
    let planes = b.reshape(&planes, &with_taps(b.size_mul(batch, count)?, x)?)?;
    let weight = b.reshape(weight, &with_taps(weight.dim(0)?, weight)?)?;
    let y = slide(b, &planes, &weight, bias, others, groups)?;
    let y = b.reshape(&y, &[&[batch, count], &y.shape()[1..]].concat())?;
    b.move_axis(&y, 1, 2)
}

fn causal_conv_with_state(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let weight = node.input(1)?;
    let [batch, channels, len] = x.dims()?;
    let [_, _, size] = weight.dims()?;
    let window = Window {
        size,
        dilation: node.int_or("dilation", 1)?,
        // One more output is made and dropped, so that a window fits even if the input is empty.
        after: Dim::Fixed(1),
        ..Window::UNIT
    };
    ensure!(
        window.dilation > 0,
        InvalidAttribute,
        "dilation must be positive"
    );
    let kept = b.size_sub(window.span(b)?, 1)?;
    let past = match node.optional(3) {
        Some(past) => b.reshape(past, &[batch, channels, kept])?,
        None => b.full(x.dtype(), &[batch, channels, kept], 0)?,
    };
    let history = b.concat(&[past, x.clone()], 2)?;
    let groups = weight.fixed_dim(0)?;
    let bias = node.optional(2);
    let y = slide(b, &b.widen(&history)?, weight, bias, &[window], groups)?;
    let y = b.narrow(&y, 2, 0, len)?;
    let y = match node.string_or("activation", "none")? {
        "none" => y,
        "silu" | "swish" => b.unary(UnaryFn::Silu, &y)?,
        other => return Err(unsupported_setting("activation", other)),
    };
    let present = b.narrow(&history, 2, len, kept)?;
    Ok(vec![b.cast(&y, x.dtype())?, present])
}
