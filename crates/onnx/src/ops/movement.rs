//! Ops that join, repeat, pad or reorder elements.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::Scalar;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{self, Border, PadMode};

use super::axes::Axes;
use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Arg, Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("Concat", One(concat)),
    ("Tile", One(tile)),
    ("Pad", One(pad)),
    ("CenterCropPad", One(center_crop_pad)),
    ("Trilu", One(trilu)),
    ("DepthToSpace", One(depth_to_space)),
    ("SpaceToDepth", One(space_to_depth)),
    ("ReverseSequence", One(reverse_sequence)),
];

/// Exporters join empty tensors of any shape to others, and ONNX Runtime lets them.
fn concat(b: &Builder, node: &Node) -> Result<Tensor> {
    let axis = node.required("axis", Node::int)?;
    let mut parts = node.inputs()?;
    let is_needed = |x: &Tensor| {
        x.dim(axis)
            .map_or(x.fixed_count() != Some(0), |len| len != 0.into())
    };
    if parts.iter().any(is_needed) {
        parts.retain(is_needed);
    }
    b.concat(&parts, axis)
}

fn tile(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let repetitions = b.sizes(&b.reshape(node.input(1)?, &[Dim::Fixed(x.rank() as i64)])?)?;
    let lens = x.shape().iter().zip(&repetitions);
    let shape: Result<Vec<_>> = lens.map(|(&len, &times)| b.size_mul(len, times)).collect();
    let input = b.value(x)?;
    b.emit(ops::Tile { input, repetitions }, x.dtype(), shape?)
}

fn pad(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let mode = match node.string_or("mode", "constant")? {
        "constant" => PadMode::Constant,
        "reflect" => PadMode::Reflect,
        "edge" => PadMode::Edge,
        "wrap" => PadMode::Wrap,
        other => return Err(unsupported_setting("mode", other)),
    };
    let axes = match node.optional(3) {
        Some(axes) => Axes::from_tensor(b, axes, x.rank())?,
        None => Axes::first(x.rank(), x.rank())?,
    };
    let widths = match node.ints("pads")? {
        Some(widths) => b.int_vector(DType::I64, widths.to_vec())?,
        None => node.input(1)?.clone(),
    };
    let widths = b.sizes(&b.reshape(&widths, &[Dim::Fixed(2 * axes.len() as i64)])?)?;
    let (before, after) = widths.split_at(axes.len());
    let none = vec![Dim::Fixed(0); x.rank()];
    let widths = [
        axes.spread(b, before, &none)?,
        axes.spread(b, after, &none)?,
    ];
    let fill = match node
        .optional(2)
        .filter(|fill| fill.fixed_count() != Some(0))
    {
        Some(fill) => b.reshape(fill, &[])?,
        None => b.scalar(x.dtype(), node.float_or("value", 0.0)?)?,
    };
    if let Some(number) = b.known_scalar(&fill)? {
        return pad_or_crop(b, x, &widths, mode, number);
    }
    let padded = pad_or_crop(b, x, &widths, mode, 0.into())?;
    let everywhere = b.broadcast_to(&b.scalar(DType::Bool, 1)?, x.shape())?;
    let is_inside = pad_or_crop(b, &everywhere, &widths, mode, 0.into())?;
    b.select(&is_inside, padded, fill)
}

/// `widths` has those before each axis, and those after. A negative one removes elements: first, if
/// the border is made of elements, and otherwise last, so that it can remove the other border too.
fn pad_or_crop(
    b: &Builder,
    x: &Tensor,
    widths: &[Vec<Dim>; 2],
    mode: PadMode,
    fill: Scalar,
) -> Result<Tensor> {
    let mut borders = Vec::new();
    let mut cuts = Vec::new();
    for (axis, (&start, &end)) in (0..).zip(widths[0].iter().zip(&widths[1])) {
        let [before, after] = [b.size_max(start, 0)?, b.size_max(end, 0)?];
        borders.push(Border {
            axis,
            before,
            after,
        });
        cuts.push((axis, b.size_sub(before, start)?, b.size_sub(after, end)?));
    }
    let crop = |whole: Tensor| {
        cuts.iter().try_fold(whole, |rest, &(axis, before, after)| {
            let len = b.size_sub(rest.dim(axis)?, b.size_add(before, after)?)?;
            b.narrow(&rest, axis, before, len)
        })
    };
    match mode {
        PadMode::Constant => crop(b.pad(x, borders, mode, fill)?),
        _ => b.pad(&crop(x.clone())?, borders, mode, fill),
    }
}

fn center_crop_pad(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let axes = match node.ints("axes")? {
        Some(axes) => Axes::new(axes, x.rank())?,
        None => Axes::first(x.rank(), x.rank())?,
    };
    let given = b.sizes(&b.reshape(node.input(1)?, &[Dim::Fixed(axes.len() as i64)])?)?;
    let mut widths = [Vec::new(), Vec::new()];
    for (&len, target) in x.shape().iter().zip(axes.spread(b, &given, x.shape())?) {
        let change = b.size_sub(target, len)?;
        // An odd element is added to the end, or taken from it.
        let before = b.size_div(b.size_add(change, b.size_less(change, 0)?)?, 2)?;
        widths[0].push(before);
        widths[1].push(b.size_sub(change, before)?);
    }
    pad_or_crop(b, x, &widths, PadMode::Constant, 0.into())
}

fn trilu(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let diagonal = match node.optional(1) {
        Some(k) => Arg::from(b.reshape(k, &[])?),
        None => Arg::from(0),
    };
    let above = b.sub(b.positions(x, -1)?, b.positions(x, -2)?)?;
    let is_kept = match node.flag("upper", true)? {
        true => b.less_equal(diagonal, above)?,
        false => b.less_equal(above, diagonal)?,
    };
    b.select(&is_kept, x, 0)
}

/// The block's side, and whether a channel's index varies faster than the place in the block.
fn block_settings(node: &Node) -> Result<(Dim, bool)> {
    let side = node.required("blocksize", Node::int)?;
    ensure!(side > 0, InvalidAttribute, "blocksize must be positive");
    match node.string_or("mode", "DCR")? {
        mode @ ("DCR" | "CRD") => Ok((side.into(), mode == "DCR")),
        other => Err(unsupported_setting("mode", other)),
    }
}

fn depth_to_space(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [batch, depth, height, width] = x.dims()?;
    let (side, is_depth_last) = block_settings(node)?;
    let channels = b.size_div(depth, b.size_mul(side, side)?)?;
    let (parts, order) = match is_depth_last {
        true => ([side, side, channels], [0, 3, 4, 1, 5, 2]),
        false => ([channels, side, side], [0, 1, 4, 2, 5, 3]),
    };
    let blocks = b.reshape(x, &[&[batch][..], &parts, &[height, width]].concat())?;
    let shape = [
        batch,
        channels,
        b.size_mul(height, side)?,
        b.size_mul(width, side)?,
    ];
    b.reshape(&b.transpose(&blocks, &order)?, &shape)
}

fn space_to_depth(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [batch, channels, height, width] = x.dims()?;
    let (side, is_depth_last) = block_settings(node)?;
    let [rows, columns] = [b.size_div(height, side)?, b.size_div(width, side)?];
    let blocks = b.reshape(x, &[batch, channels, rows, side, columns, side])?;
    let order = match is_depth_last {
        true => [0, 3, 5, 1, 2, 4],
        false => [0, 1, 3, 5, 2, 4],
    };
    let depth = b.size_product(&[channels, side, side])?;
    b.reshape(
        &b.transpose(&blocks, &order)?,
        &[batch, depth, rows, columns],
    )
}

fn reverse_sequence(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let time_axis = node.int_or("time_axis", 0)?;
    let lens = b.along_axis_of(node.input(1)?, x, node.int_or("batch_axis", 1)?)?;
    let times = b.positions(x, time_axis)?;
    let mirrored = b.sub(b.sub(&lens, 1)?, &times)?;
    let sources = b.select(&b.less(&times, lens)?, mirrored, &times)?;
    b.take_along(x, &sources, time_axis)
}
