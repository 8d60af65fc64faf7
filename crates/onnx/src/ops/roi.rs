//! Pooling over regions of interest. Each bin of each region is a bag of pixels, and a pixel is a
//! row of channels in a table.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::{BagMode, ReduceKind, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{self, Border, PadMode};

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("RoiAlign", One(roi_align)),
    ("MaxRoiPool", One(max_roi_pool)),
];

/// Joins what is known for the rows and for the columns, each as `[regions, bins, taps]`, to give
/// `[regions * bins * bins, taps * taps]`.
fn cross(
    b: &Builder,
    [rows, columns]: [&Tensor; 2],
    join: impl FnOnce(Tensor, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let pairs = join(b.unsqueeze(rows, &[2, 4])?, b.unsqueeze(columns, &[1, 3])?)?;
    let (bags, taps) = pairs.shape().split_at(3);
    b.reshape(&pairs, &[b.size_product(bags)?, b.size_product(taps)?])
}

/// The table of pixels, and the rows in each bag. `images` has each region's index in the batch.
/// Among the `[regions, bins, taps]` indices for an axis, the axis's length stands for a zero.
fn bags(b: &Builder, x: &Tensor, images: &Tensor, taps: [&Tensor; 2]) -> Result<[Tensor; 2]> {
    let border = |axis| Border {
        axis,
        before: Dim::Fixed(0),
        after: Dim::Fixed(1),
    };
    let pixels = b.move_axis(&b.widen(x)?, 1, -1)?;
    let pixels = b.pad(&pixels, vec![border(1), border(2)], PadMode::Constant, 0)?;
    let [batch, height, width, channels] = pixels.dims()?;
    let table = b.reshape(
        &pixels,
        &[b.size_product(&[batch, height, width])?, channels],
    )?;
    // Looking the images up refuses an index that is out of range.
    let first_rows = b.take(&b.mul(b.arange(DType::I64, batch)?, height)?, images, 0)?;
    let rows = b.mul(b.add(taps[0], b.unsqueeze(&first_rows, &[1, 2])?)?, width)?;
    let indices = cross(b, [&rows, taps[1]], |rows, columns| b.add(rows, columns))?;
    Ok([table, indices])
}

fn reduce_bags(
    b: &Builder,
    [table, indices]: &[Tensor; 2],
    weights: Option<&Tensor>,
    mode: BagMode,
) -> Result<Tensor> {
    let bag = ops::EmbeddingBag {
        table: b.value(table)?,
        indices: b.value(indices)?,
        offsets: None,
        weights: b.optional_value(weights)?,
        mode,
        padding_index: None,
    };
    b.emit(bag, table.dtype(), [indices.dim(0)?, table.dim(1)?])
}

/// Turns a row for each bag into `[regions, channels, bins, bins]`.
fn to_images(b: &Builder, rows: &Tensor, x: &Tensor, taps: [&Tensor; 2]) -> Result<Tensor> {
    let shape = [taps[0].dim(0)?, taps[0].dim(1)?, taps[1].dim(1)?, x.dim(1)?];
    b.move_axis(&b.reshape(&b.cast(rows, x.dtype())?, &shape)?, -1, 1)
}

/// One coordinate of each region, as `[regions, 1, 1]`.
fn coordinate(b: &Builder, rois: &Tensor, column: i64) -> Result<Tensor> {
    b.unsqueeze(&b.index(rois, 1, column)?, &[1, 2])
}

/// The largest of these whole numbers, and at least 1. A stage of the run ends here.
fn largest(b: &Builder, counts: &Tensor) -> Result<Dim> {
    let all = [b.flatten(counts)?, b.full(counts.dtype(), &[1.into()], 1)?];
    b.size(&b.reduce(ReduceKind::Max, &b.concat(&all, 0)?, &[0], false)?)
}

fn bin_numbers(b: &Builder, dtype: DType, bins: i64) -> Result<Tensor> {
    ensure!(bins > 0, InvalidAttribute, "the output must not be empty");
    b.unsqueeze(&b.arange(dtype, bins)?, &[1])
}

fn roi_align(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [_, _, height, width] = x.dims()?;
    let is_mean = match node.string_or("mode", "avg")? {
        mode @ ("avg" | "max") => mode == "avg",
        other => return Err(unsupported_setting("mode", other)),
    };
    let images = node.input(2)?;
    let [regions] = images.dims()?;
    let rois = b.reshape(&b.widen(node.input(1)?)?, &[regions, Dim::Fixed(4)])?;
    let rois = b.mul(rois, node.float_or("spatial_scale", 1.0)?)?;
    let along = |column, bins, len| {
        let ends = [
            coordinate(b, &rois, column)?,
            coordinate(b, &rois, column + 2)?,
        ];
        aligned_taps(b, node, ends, node.int_or(bins, 1)?, len, is_mean)
    };
    let [rows, row_weights] = along(1, "output_height", height)?;
    let [columns, column_weights] = along(0, "output_width", width)?;
    let bags = bags(b, x, images, [&rows, &columns])?;
    let weights = cross(b, [&row_weights, &column_weights], |a, c| b.mul(a, c))?;
    let pooled = if is_mean {
        reduce_bags(b, &bags, Some(&weights), BagMode::Sum)?
    } else {
        // ONNX takes the largest of the weighted pixels, not of the interpolated samples.
        let pixels = b.take(&bags[0], &bags[1], 0)?;
        let weighted = b.mul(pixels, b.unsqueeze(&weights, &[2])?)?;
        b.reduce(ReduceKind::Max, &weighted, &[1], false)?
    };
    to_images(b, &pooled, x, [&rows, &columns])
}

/// The indices and the weights of the two pixels around each sample on one axis. All regions get as
/// many samples as the one with most: the spare ones repeat the last, and weigh nothing in a mean.
fn aligned_taps(
    b: &Builder,
    node: &Node,
    [start, end]: [Tensor; 2],
    bins: i64,
    len: Dim,
    is_mean: bool,
) -> Result<[Tensor; 2]> {
    let dtype = start.dtype();
    let name = "coordinate_transformation_mode";
    let (start, extent) = match node.string(name)? {
        None if node.opset < 16 => (start.clone(), b.maximum(b.sub(end, start)?, 1)?),
        Some("output_half_pixel") => (start.clone(), b.maximum(b.sub(end, start)?, 1)?),
        None | Some("half_pixel") => {
            let start = b.sub(start, 0.5)?;
            (start.clone(), b.sub(b.sub(end, 0.5)?, start)?)
        }
        Some(other) => return Err(unsupported_setting(name, other)),
    };
    let bin_starts = bin_numbers(b, dtype, bins)?;
    let bin_len = b.div(extent, bins)?;
    let (counts, max_count) = match node.int_or("sampling_ratio", 0)? {
        count @ 1.. => (b.full(dtype, bin_len.shape(), count)?, Dim::Fixed(count)),
        _ => {
            let counts = b.unary(UnaryFn::Ceil, &bin_len)?;
            (counts.clone(), largest(b, &counts)?)
        }
    };
    let numbers = b.arange(dtype, max_count)?;
    let divisor = b.maximum(&counts, 1)?;
    let centres = b.add(b.minimum(&numbers, b.sub(&divisor, 1)?)?, 0.5)?;
    let within_bin = b.div(b.mul(centres, &bin_len)?, &divisor)?;
    let position = b.add(b.add(start, b.mul(bin_starts, bin_len)?)?, within_bin)?;
    let (is_used, share) = match is_mean {
        true => (b.less(numbers, counts)?, b.div(1, divisor)?),
        false => (b.less(0, counts)?, b.scalar(dtype, 1)?),
    };
    let is_inside = b.and(b.less_equal(-1, &position)?, b.less_equal(&position, len)?)?;
    let is_used = b.and(is_used, is_inside)?;

    let last = b.size_sub(len, 1)?;
    let position = b.clip(&position, 0, last)?;
    let below = b.unary(UnaryFn::Floor, &position)?;
    let above = b.minimum(b.add(&below, 1)?, last)?;
    let fraction = b.sub(position, &below)?;
    let index = |pixel| b.select(&is_used, b.cast(pixel, DType::I64)?, len);
    let weight = |part| b.select(&is_used, b.mul(part, &share)?, 0);
    Ok([
        b.concat(&[index(&below)?, index(&above)?], 2)?,
        b.concat(&[weight(b.sub(1, &fraction)?)?, weight(fraction)?], 2)?,
    ])
}

fn max_roi_pool(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [_, _, height, width] = x.dims()?;
    let &[row_bins, column_bins] = node.required("pooled_shape", Node::ints)? else {
        bail!(InvalidAttribute, "pooled_shape must have 2 entries");
    };
    let rois = b.widen(node.input(1)?)?;
    let rois = b.reshape(&rois, &[rois.dim(0)?, Dim::Fixed(5)])?;
    let images = b.cast(&b.index(&rois, 1, 0)?, DType::I64)?;
    let scaled = b.mul(rois, node.float_or("spatial_scale", 1.0)?)?;
    // Halves are rounded away from zero.
    let nudged = b.add(b.unary(UnaryFn::Abs, &scaled)?, 0.5)?;
    let signs = b.unary(UnaryFn::Sign, &scaled)?;
    let corners = b.mul(b.unary(UnaryFn::Floor, &nudged)?, signs)?;
    let along = |column, bins, len| {
        let first = coordinate(b, &corners, column)?;
        whole_taps(b, [first, coordinate(b, &corners, column + 2)?], bins, len)
    };
    let taps = [&along(2, row_bins, height)?, &along(1, column_bins, width)?];
    let pooled = reduce_bags(b, &bags(b, x, &images, taps)?, None, BagMode::Max)?;
    to_images(b, &pooled, x, taps)
}

/// The indices of each bin's pixels on one axis. A bin with fewer than others repeats its last.
fn whole_taps(b: &Builder, [first, last]: [Tensor; 2], bins: i64, len: Dim) -> Result<Tensor> {
    let numbers = bin_numbers(b, first.dtype(), bins)?;
    let bin_len = b.div(b.maximum(b.add(b.sub(last, &first)?, 1)?, 1)?, bins)?;
    let edge = |rounding, numbers: &Tensor| {
        let pixel = b.add(b.unary(rounding, &b.mul(numbers, &bin_len)?)?, &first)?;
        b.clip(&b.cast(&pixel, DType::I64)?, 0, len)
    };
    let start = edge(UnaryFn::Floor, &numbers)?;
    let end = edge(UnaryFn::Ceil, &b.add(&numbers, 1)?)?;
    let offsets = b.arange(DType::I64, largest(b, &b.sub(&end, &start)?)?)?;
    let taps = b.minimum(b.add(&start, offsets)?, b.sub(&end, 1)?)?;
    b.select(&b.less(start, end)?, taps, len)
}
