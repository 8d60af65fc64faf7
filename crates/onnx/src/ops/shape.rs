//! Ops that read a shape, or give the same elements another one.

use tenside_core::error::{Result, ensure};
use tenside_core::tensor::Shape;
use tenside_graph::Dim;
use tenside_graph::ops::{self, Range};

use super::axes::Axes;
use super::translation::Family;
use super::translation::Translation::{Many, One};
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("Shape", One(shape)),
    (
        "Size",
        One(|b, node| b.size_scalar(b.size_product(node.input(0)?.shape())?)),
    ),
    ("Reshape", One(reshape)),
    ("Flatten", One(flatten)),
    ("Squeeze", One(squeeze)),
    ("Unsqueeze", One(unsqueeze)),
    ("Transpose", One(transpose)),
    ("Expand", One(expand)),
    ("Slice", One(slice)),
    ("Split", Many(split)),
];

fn shape(b: &Builder, node: &Node) -> Result<Tensor> {
    let shape = node.input(0)?.shape();
    let rank = shape.len() as i64;
    let bound = |index: i64| (if index < 0 { index + rank } else { index }).clamp(0, rank) as usize;
    let start = bound(node.int_or("start", 0)?);
    let end = bound(node.int_or("end", rank)?);
    b.size_vector(&shape[start..end.max(start)])
}

/// A length of 0 means the input's, unless `allowzero` is set.
fn reshape(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let mut shape = b.sizes(node.input(1)?)?;
    if !node.flag("allowzero", false)? {
        for (len, &own) in shape.iter_mut().zip(x.shape()) {
            if *len != own {
                *len = b.size_select(b.size_equal(*len, 0)?, own, *len)?;
            }
        }
    }
    b.reshape(x, &shape)
}

fn flatten(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = match node.int_or("axis", 1)? {
        last if last == x.rank() as i64 => x.rank(),
        axis => x.axis(axis)?,
    };
    let (outer, inner) = x.shape().split_at(axis);
    b.reshape(x, &[b.size_product(outer)?, b.size_product(inner)?])
}

fn squeeze(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let Some(axes) = Axes::of(b, node, 1, x.rank())?.filter(|axes| axes.len() > 0) else {
        return squeeze_all(b, x);
    };
    match axes.known() {
        Some(known) => b.squeeze(x, &known),
        None => b.reshape(x, &axes.drop_from(b, x.shape())?),
    }
}

/// The result's rank must be known now, so a run fails if an axis that may vary has length 1.
fn squeeze_all(b: &Builder, x: &Tensor) -> Result<Tensor> {
    let mut shape = x.shape().to_vec();
    shape.retain(|&len| len != Dim::Fixed(1));
    if shape.iter().all(|len| len.fixed().is_some()) {
        return b.reshape(x, &shape);
    }
    let squeeze = ops::Squeeze {
        input: b.value(x)?,
        axes: Vec::new(),
    };
    let same_rank = ops::Transpose {
        input: b.value(&b.emit(squeeze, x.dtype(), shape.clone())?)?,
        axes: (0..shape.len() as i64).collect(),
    };
    // The lengths are read from the result, so that it is also checked if only its shape is used.
    let lens = shape.iter().map(|len| len.fixed().map(Dim::Fixed));
    b.emit(same_rank, x.dtype(), lens)
}

fn unsqueeze(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    if let Some(axes) = node.ints("axes")? {
        return b.unsqueeze(x, axes);
    }
    let given = b.flatten(node.input(1)?)?;
    let rank = x.rank().saturating_add(given.fixed_dim(0)? as usize);
    Shape::check_rank(rank)?;
    let axes = Axes::from_tensor(b, &given, rank)?;
    match axes.known() {
        Some(known) => b.unsqueeze(x, &known),
        None => b.reshape(x, &axes.insert_into(b, x.shape())?),
    }
}

fn transpose(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let reversed: Vec<_> = (0..x.rank() as i64).rev().collect();
    b.transpose(x, node.ints("perm")?.unwrap_or(&reversed))
}

/// The input and the given shape broadcast against each other.
fn expand(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let given = b.sizes(node.input(1)?)?;
    let rank = x.rank().max(given.len());
    Shape::check_rank(rank)?;
    let padded = |shape: &[Dim]| [&vec![Dim::Fixed(1); rank - shape.len()], shape].concat();
    let length = |(own, given): (Dim, Dim)| match own {
        Dim::Fixed(1) => Ok(given),
        _ => b.size_select(b.size_equal(given, 1)?, own, given),
    };
    let lens = padded(x.shape()).into_iter().zip(padded(&given));
    let expanded = b.broadcast_to(x, &lens.map(length).collect::<Result<Vec<_>>>()?)?;
    // A fixed length other than 1 cannot have changed, and later ops may need to know it.
    let known =
        |(own, &len): (Dim, &Dim)| own.fixed().filter(|&own| own != 1).map_or(len, Dim::Fixed);
    let lens = padded(x.shape()).into_iter().zip(expanded.shape());
    b.reshape(&expanded, &lens.map(known).collect::<Vec<_>>())
}

/// Before opset 10, the bounds are attributes.
fn slice(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let bounds = |name, input| match node.ints(name)? {
        Some(numbers) => Ok(numbers.iter().copied().map(Dim::Fixed).collect()),
        None => b.sizes(node.input(input)?),
    };
    let starts = bounds("starts", 1)?;
    let stops = bounds("ends", 2)?;
    let axes = match Axes::of(b, node, 3, x.rank())? {
        Some(axes) => axes,
        None => Axes::first(starts.len(), x.rank())?,
    };
    let steps = match node.optional(4) {
        Some(steps) => b.sizes(steps)?,
        None => vec![Dim::Fixed(1); starts.len()],
    };
    ensure!(
        [stops.len(), steps.len(), axes.len()] == [starts.len(); 3],
        InvalidShape,
        "starts, ends, axes and steps must have one length"
    );
    let spread =
        |given: &[Dim], default| axes.spread(b, given, &vec![Dim::Fixed(default); x.rank()]);
    let [starts, stops, steps] = [
        spread(&starts, 0)?,
        spread(&stops, i64::MAX)?,
        spread(&steps, 1)?,
    ];
    let mut ranges = Vec::new();
    for (axis, &len) in x.shape().iter().enumerate() {
        let start = match steps[axis] {
            Dim::Fixed(1..) => starts[axis],
            // Going backwards from before the first element gives that element, not nothing.
            _ => b.size_max(starts[axis], b.size_sub(0, len)?)?,
        };
        ranges.push(Range {
            axis: axis as i64,
            start: Some(start),
            stop: Some(stops[axis]),
            step: Some(steps[axis]),
        });
    }
    b.slice(x, ranges)
}

/// Without lengths the parts are equal, but since opset 18 the last ones may be shorter.
fn split(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let axis = node.int_or("axis", 0)?;
    let count = node.output_count() as i64;
    ensure!(
        node.int_or("num_outputs", count)? == count,
        InvalidFile,
        "num_outputs is not the number of outputs"
    );
    let lens = match (node.ints("split")?, node.optional(1)) {
        (Some(lens), _) => lens.iter().copied().map(Dim::Fixed).collect(),
        (None, Some(lens)) => b.sizes(lens)?,
        (None, None) => {
            let total = x.dim(axis)?;
            let each = b.size_div_ceil(total, count)?;
            let part = |nth| match node.opset {
                ..18 => Ok(each),
                _ => b.size_max(
                    b.size_min(b.size_sub(total, b.size_mul(each, nth)?)?, each)?,
                    0,
                ),
            };
            (0..count).map(part).collect::<Result<_>>()?
        }
    };
    ensure!(
        lens.len() == node.output_count(),
        InvalidShape,
        "it needs a length for each output"
    );
    b.split(x, axis, &lens)
}
