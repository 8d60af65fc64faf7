//! The gather and scatter families, and ops that pick or order elements.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BinaryFn, ScatterMode};
use tenside_core::tensor::DType;
use tenside_graph::ops::{self, Range};

use super::translation::Family;
use super::translation::Translation::{Many, One};
use crate::builder::{Builder, Tensor, known_shape, total_dtype};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    (
        "Gather",
        One(|b, node| b.take(node.input(0)?, node.input(1)?, node.int_or("axis", 0)?)),
    ),
    ("GatherElements", One(gather_elements)),
    ("GatherND", One(gather_nd)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
    ("TensorScatter", One(tensor_scatter)),
    ("Compress", One(compress)),
    (
        "NonZero",
        One(|b, node| b.transpose(&b.nonzero(node.input(0)?)?, &[1, 0])),
    ),
    ("TopK", Many(top_k)),
    ("Unique", Many(unique)),
];

/// On every other axis than `axis`, the indices cover only the start of `x`, and do not broadcast.
fn covered_part(b: &Builder, x: &Tensor, indices: &Tensor, axis: i64) -> Result<Tensor> {
    ensure!(
        x.rank() == indices.rank(),
        InvalidShape,
        "the indices {indices} must have the rank of {x}"
    );
    let indexed = x.axis(axis)? as i64;
    let mut others = (0..)
        .zip(indices.shape())
        .filter(|(own, _)| *own != indexed);
    others.try_fold(x.clone(), |part, (own, &len)| b.narrow(&part, own, 0, len))
}

fn gather_elements(b: &Builder, node: &Node) -> Result<Tensor> {
    let indices = node.input(1)?;
    let axis = node.int_or("axis", 0)?;
    b.take_along(
        &covered_part(b, node.input(0)?, indices, axis)?,
        indices,
        axis,
    )
}

/// Scatters with the node's `reduction`.
fn scatter(
    b: &Builder,
    node: &Node,
    [x, indices, updates]: [&Tensor; 3],
    axis: i64,
) -> Result<Tensor> {
    let mode = match node.string_or("reduction", "none")? {
        "none" => ScatterMode::Set,
        "add" => ScatterMode::Add,
        "mul" => ScatterMode::Multiply,
        "max" => ScatterMode::Max,
        "min" => ScatterMode::Min,
        "mean" => return scatter_mean(b, [x, indices, updates], axis),
        other => return Err(unsupported_setting("reduction", other)),
    };
    b.scatter(x, indices, updates, axis, mode)
}

/// The element that was there counts too. A mean of integers is rounded down.
fn scatter_mean(b: &Builder, [x, indices, updates]: [&Tensor; 3], axis: i64) -> Result<Tensor> {
    let (wide, divide) = match x.dtype() {
        dtype if dtype.is_float() => (DType::F64, BinaryFn::Divide),
        dtype => (total_dtype(dtype), BinaryFn::FloorDivide),
    };
    let add = |to: &Tensor, terms: &Tensor| b.scatter(to, indices, terms, axis, ScatterMode::Add);
    let sums = add(&b.cast(x, wide)?, &b.cast(updates, wide)?)?;
    let counts = add(&b.full(wide, x.shape(), 1)?, &b.scalar(wide, 1)?)?;
    b.cast(&b.arithmetic(divide, sums, counts)?, x.dtype())
}

fn scatter_elements(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let indices = node.input(1)?;
    let axis = node.int_or("axis", 0)?;
    let part = covered_part(b, x, indices, axis)?;
    let updated = scatter(b, node, [&part, indices, node.input(2)?], axis)?;
    if part.shape() == x.shape() {
        return Ok(updated);
    }
    let start_of = |(axis, &len)| Range {
        axis,
        start: None,
        stop: Some(len),
        step: None,
    };
    let update = ops::SliceUpdate {
        input: b.value(x)?,
        update: b.value(&updated)?,
        ranges: (0..).zip(part.shape()).map(start_of).collect(),
    };
    b.emit_like(update, x)
}

/// The last axis of `indices` has coordinates for the axes of `x` after the first `batch_axes`. Gives
/// `x` with all of those axes merged into its first, and the places on that axis.
fn merge_indexed_axes(
    b: &Builder,
    x: &Tensor,
    indices: &Tensor,
    batch_axes: i64,
) -> Result<[Tensor; 2]> {
    let indexed_end = indices.fixed_dim(-1)?.saturating_add(batch_axes);
    ensure!(
        (0..indices.rank() as i64).contains(&batch_axes) && indexed_end <= x.rank() as i64,
        InvalidShape,
        "the indices {indices} do not suit {x}"
    );
    let (indexed, rest) = x.shape().split_at(indexed_end as usize);
    let zero = b.scalar(DType::I64, 0)?;
    let mut places = b.broadcast_to(&zero, &indices.shape()[..indices.rank() - 1])?;
    for (axis, &len) in (0..).zip(indexed) {
        let coordinate = match axis - batch_axes {
            ..0 => b.positions(&places, axis)?,
            nth => b.index(indices, -1, nth)?,
        };
        // Looking it up refuses one that is out of range, and resolves a negative one.
        let from_start = b.take(&b.arange(DType::I64, len)?, &coordinate, 0)?;
        places = b.add(b.mul(places, len)?, from_start)?;
    }
    let merged = b.reshape(x, &[&[b.size_product(indexed)?], rest].concat())?;
    Ok([merged, places])
}

fn gather_nd(b: &Builder, node: &Node) -> Result<Tensor> {
    let batch_axes = node.int_or("batch_dims", 0)?;
    let [rows, places] = merge_indexed_axes(b, node.input(0)?, node.input(1)?, batch_axes)?;
    b.take(&rows, &places, 0)
}

fn scatter_nd(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [rows, places] = merge_indexed_axes(b, x, node.input(1)?, 0)?;
    let places = b.along_axis_of(&b.flatten(&places)?, &rows, 0)?;
    let shape = [&places.shape()[..1], &rows.shape()[1..]].concat();
    let updates = b.reshape(node.input(2)?, &shape)?;
    let updated = scatter(b, node, [&rows, &places, &updates], 0)?;
    b.reshape(&updated, x.shape())
}

fn tensor_scatter(b: &Builder, node: &Node) -> Result<Tensor> {
    let cache = node.input(0)?;
    let update = node.input(1)?;
    let axis = node.int_or("axis", -2)?;
    let mut places = b.positions(update, axis)?;
    if let Some(starts) = node.optional(2) {
        places = b.add(places, b.along_axis_of(starts, update, 0)?)?;
    }
    match node.string_or("mode", "linear")? {
        "linear" => {}
        "circular" => places = b.remainder(places, cache.dim(axis)?)?,
        other => return Err(unsupported_setting("mode", other)),
    }
    b.scatter(cache, &places, update, axis, ScatterMode::Set)
}

fn compress(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let places = b.squeeze(&b.nonzero(node.input(1)?)?, &[1])?;
    match node.int("axis")? {
        Some(axis) => b.take(x, &places, axis),
        None => b.take(&b.flatten(x)?, &places, 0),
    }
}

fn top_k(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    // The results are always in order, which is also allowed where it is not asked for.
    node.has_no_effect("sorted");
    let x = node.input(0)?;
    let axis = node.int_or("axis", -1)?;
    let k = match node.int("k")? {
        Some(k) => k.into(),
        None => b.size(node.input(1)?)?,
    };
    let mut shape = known_shape(x.shape());
    shape[x.axis(axis)?] = None;
    let top_k = ops::TopK {
        input: b.value(x)?,
        k,
        axis,
        smallest: !node.flag("largest", true)?,
        mask: None,
    };
    let best = b.emit_all(top_k, vec![(x.dtype(), shape.clone()), (DType::I64, shape)])?;
    // This refuses a `k` past the axis's length.
    best.iter().map(|own| b.narrow(own, axis, 0, k)).collect()
}

fn argsort(b: &Builder, x: &Tensor) -> Result<Tensor> {
    let sort = ops::Sort {
        input: b.value(x)?,
        axis: -1,
        descending: false,
        gives_indices: true,
    };
    b.emit(sort, DType::I64, x.shape().to_vec())
}

/// A vector's distinct values in rising order, their first places, each element's place among them,
/// and their counts.
fn unique_of_vector(b: &Builder, x: &Tensor) -> Result<Vec<Tensor>> {
    let vector = |dtype, len| (dtype, vec![Some(len)]);
    let len = x.dim(0)?;
    let types = [x.dtype(), DType::I64, DType::Bool].map(|dtype| vector(dtype, len));
    let runs = b.emit_all(ops::SortRuns { input: b.value(x)? }, types.into())?;
    let count = b.size(&b.sum(&b.cast(&runs[2], DType::I64)?, &[0], false)?)?;
    let unique = ops::UniqueOfRuns {
        like: b.value(x)?,
        sorted: b.value(&runs[0])?,
        order: b.value(&runs[1])?,
        starts: b.value(&runs[2])?,
        count,
        result_count: 4,
    };
    let mut types = vec![vector(x.dtype(), count)];
    types.extend([count, len, count].map(|len| vector(DType::I64, len)));
    b.emit_all(unique, types)
}

/// For each slice along an axis, a number that orders it as its elements do, first element first.
fn slice_keys(b: &Builder, x: &Tensor, axis: i64) -> Result<Tensor> {
    const MAX_SLICE_ELEMENTS: i64 = 256;
    let slices = b.move_axis(x, axis, 0)?;
    let len = slices.dim(0)?;
    let rows = b.reshape(&slices, &[len, b.size_product(&slices.shape()[1..])?])?;
    let width = rows.fixed_dim(1)?;
    ensure!(
        width <= MAX_SLICE_ELEMENTS,
        Unsupported,
        "a slice along `axis` may have at most {MAX_SLICE_ELEMENTS} elements"
    );
    let ranks = |vector: &Tensor| Ok(unique_of_vector(b, vector)?.swap_remove(2));
    (0..width).try_fold(b.full(DType::I64, &[len], 0)?, |keys, column| {
        let next: Result<Tensor> = ranks(&b.index(&rows, 1, column)?);
        ranks(&b.add(b.mul(keys, len)?, next?)?)
    })
}

fn unique(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let (x, axis, keys) = match node.int("axis")? {
        Some(axis) => (x.clone(), axis, slice_keys(b, x, axis)?),
        None => (b.flatten(x)?, 0, b.flatten(x)?),
    };
    let mut results = unique_of_vector(b, &keys)?;
    if !node.flag("sorted", true)? {
        let order = argsort(b, &results[1])?;
        results[1] = b.take(&results[1], &order, 0)?;
        results[2] = b.take(&argsort(b, &order)?, &results[2], 0)?;
        results[3] = b.take(&results[3], &order, 0)?;
    }
    results[0] = b.take(&x, &results[1], axis)?;
    Ok(results)
}
