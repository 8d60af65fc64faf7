//! Ops that sample an image at places that another tensor gives.

use tenside_core::error::{Result, ensure};
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Dim;

use super::interpolation::{Filter, Outside, sample, to_float};
use super::translation::Family;
use super::translation::Translation::One;
use super::window::{counts, explicit_windows, group_count, kernel_sizes, spatial_lens, tap_grid};
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("GridSample", One(grid_sample)),
    ("AffineGrid", One(affine_grid)),
    ("DeformConv", One(deform_conv)),
];

const ONE: Dim = Dim::Fixed(1);

fn grid_sample(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let grid = b.widen(node.input(1)?)?;
    let lens = spatial_lens(x)?;
    ensure!(
        grid.rank() == x.rank(),
        InvalidShape,
        "the grid {grid} must have the rank of {x}"
    );
    let filter = match node.string_or("mode", "linear")? {
        "nearest" => Filter::Nearest,
        "linear" | "bilinear" => Filter::Linear,
        "cubic" | "bicubic" => Filter::Cubic(-0.75),
        other => return Err(unsupported_setting("mode", other)),
    };
    let align_corners = node.flag("align_corners", false)?;
    let outside = match node.string_or("padding_mode", "zeros")? {
        "zeros" => Outside::Zeros,
        "border" => Outside::Edge,
        "reflection" if align_corners => Outside::Reflection,
        "reflection" => Outside::Symmetric,
        other => return Err(unsupported_setting("padding_mode", other)),
    };
    let out_lens = &grid.shape()[1..grid.rank() - 1];
    let rank = Dim::Fixed(lens.len() as i64);
    let points = b.reshape(&grid, &[x.dim(0)?, ONE, b.size_product(out_lens)?, rank])?;
    // A point lists the last axis first, and goes from -1 to 1 across the image.
    let position = |(axis, &len): (i64, &Dim)| {
        let doubled = b.add(b.index(&points, -1, -1 - axis)?, 1)?;
        match align_corners {
            true => b.mul(b.mul(doubled, 0.5)?, b.size_sub(len, 1)?),
            false => b.mul(b.sub(b.mul(doubled, len)?, 1)?, 0.5),
        }
    };
    let positions: Vec<_> = (0..).zip(lens).map(position).collect::<Result<_>>()?;
    let image = match filter {
        Filter::Nearest => x.clone(),
        _ => to_float(b, x)?,
    };
    let y = b.cast(&sample(b, &image, &positions, filter, outside)?, x.dtype())?;
    b.reshape(&y, &[&x.shape()[..2], out_lens].concat())
}

fn affine_grid(b: &Builder, node: &Node) -> Result<Tensor> {
    let theta = node.input(0)?;
    let size = b.sizes(node.input(1)?)?;
    ensure!(
        matches!(size.len(), 4 | 5),
        InvalidShape,
        "size must have 4 or 5 entries"
    );
    let (batch, lens) = (size[0], &size[2..]);
    let rank = lens.len() as i64;
    let align_corners = node.flag("align_corners", false)?;
    let mut coordinates = Vec::new();
    for (axis, &len) in lens.iter().enumerate().rev() {
        let doubled = b.mul(b.arange(DType::F64, len)?, 2)?;
        let from_edge = match align_corners {
            true => b.div(doubled, b.size_max(b.size_sub(len, 1)?, 1)?)?,
            false => b.div(b.add(doubled, 1)?, len)?,
        };
        let mut shape = vec![ONE; lens.len()];
        shape[axis] = len;
        let along_axis = b.reshape(&b.sub(from_edge, 1)?, &shape)?;
        coordinates.push(b.broadcast_to(&along_axis, lens)?);
    }
    coordinates.push(b.broadcast_to(&b.scalar(DType::F64, 1)?, lens)?);
    let width = Dim::Fixed(rank + 1);
    let points = b.reshape(&b.stack(&coordinates, -1)?, &[b.size_product(lens)?, width])?;
    let matrices = b.reshape(&b.cast(theta, DType::F64)?, &[batch, rank.into(), width])?;
    let moved = b.matmul(&points, &b.transpose(&matrices, &[0, 2, 1])?)?;
    let shape = [&[batch], lens, &[rank.into()]].concat();
    b.reshape(&b.cast(&moved, theta.dtype())?, &shape)
}

/// Samples every tap of every window, and multiplies by the weights as a matrix.
fn deform_conv(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let weight = node.input(1)?;
    let sizes = kernel_sizes(node, x, weight)?;
    Shape::check_rank(2 * sizes.len() + 2)?;
    let windows = explicit_windows(node, &sizes)?;
    let lens = spatial_lens(x)?;
    let counts = counts(b, &windows, lens, false)?;
    let [batch, channels, filters] = [x.dim(0)?, x.dim(1)?, weight.dim(0)?];
    let [taps, places] = [b.size_product(&sizes)?, b.size_product(&counts)?];

    let offset_groups = group_count(node, "offset_group")?;
    let images = b.size_mul(batch, offset_groups)?;
    let image_shape = [&[images, b.size_div(channels, offset_groups)?], lens].concat();
    let image = b.reshape(&b.widen(x)?, &image_shape)?;
    let offsets_shape = [images, taps, Dim::Fixed(lens.len() as i64), places];
    let offsets = b.reshape(&b.cast(node.input(2)?, image.dtype())?, &offsets_shape)?;
    let by_tap = [&[images], &sizes[..], &counts].concat();
    let by_point = [images, ONE, b.size_mul(taps, places)?];
    let position = |(axis, regular): (i64, Tensor)| {
        let offset = b.reshape(&b.index(&offsets, 2, axis)?, &by_tap)?;
        b.reshape(&b.add(offset, b.cast(&regular, image.dtype())?)?, &by_point)
    };
    let grid = tap_grid(b, &windows, &counts)?;
    let positions: Vec<_> = (0..).zip(grid).map(position).collect::<Result<_>>()?;
    let mut patches = sample(b, &image, &positions, Filter::Linear, Outside::Zeros)?;
    if let Some(mask) = node.optional(4) {
        patches = b.mul(patches, b.reshape(&b.widen(mask)?, &by_point)?)?;
    }

    let groups = Dim::Fixed(group_count(node, "group")?);
    let rows = b.size_div(filters, groups)?;
    let depth = b.size_mul(weight.dim(1)?, taps)?;
    let matrices = b.reshape(&b.widen(weight)?, &[groups, rows, depth])?;
    let patches = b.reshape(&patches, &[batch, groups, depth, places])?;
    let bias = (node.optional(3)).map(|bias| b.reshape(bias, &[groups, rows, ONE]));
    let y = b.linear(
        &matrices,
        &patches,
        bias.transpose()?.as_ref(),
        image.dtype(),
    )?;
    b.reshape(
        &b.cast(&y, x.dtype())?,
        &[&[batch, filters], &counts[..]].concat(),
    )
}
