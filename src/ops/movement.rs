//! Ops that convert, join, pad or repeat elements.

use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_core::kernel::{BinaryFn, Graph, Operand, Scalar};
use tenside_core::tensor::{DType, Layout, Shape};

use super::create::coordinates;
use super::formula::Formula;
use super::literal::{fill, fit};
use super::{Class, Lowering, choice, elementwise, need_rank, same_dtype};
use crate::proto::WireDType;
use crate::proto::{self, PadMode, pad::Constant};

pub(super) fn to_dtype(cx: &mut Lowering, m: &proto::ToDtype) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    let dtype = match (DType::from_optional_wire(m.dtype)?, cx.optional(&m.like)?) {
        (None, Some(like)) => like.dtype,
        (Some(_), Some(_)) => bail!(InvalidAttribute, "give `dtype` or `like`, not both"),
        (_, None) => DType::from_wire(m.dtype)?,
    };
    ensure!(
        !m.saturate || matches!(dtype, DType::F8E4M3 | DType::F8E5M2),
        InvalidAttribute,
        "`saturate` is for 8-bit float results, not {dtype}"
    );
    if x.dtype == dtype && !m.saturate {
        return Ok(x.clone());
    }
    let crosses = |axis| axis + 1 != x.rank() && dtype.block_len() > 1;
    let x = match x.block_axis()? {
        Some(axis) if crosses(axis) => cx.copy_as(x, DType::F32)?,
        _ => x.clone(),
    };
    let output = cx.output(dtype, x.shape().clone())?;
    cx.convert(&output, &x, m.saturate)?;
    Ok(output)
}

pub(super) fn to_device(cx: &mut Lowering, m: &proto::ToDevice) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    cx.transfer(x, m.device.parse()?)
}

fn parts_of(cx: &Lowering, m: &proto::Join) -> Result<Vec<Operand>> {
    ensure!(!m.inputs.is_empty(), InvalidProgram, "it has no inputs");
    m.inputs
        .iter()
        .map(|name| cx.input(name).cloned())
        .collect()
}

pub(super) fn concat(cx: &mut Lowering, m: &proto::Join) -> Result<Operand> {
    let parts = parts_of(cx, m)?;
    join(cx, &parts, parts[0].shape().axis(m.axis)?)
}

pub(super) fn stack(cx: &mut Lowering, m: &proto::Join) -> Result<Operand> {
    let mut parts = parts_of(cx, m)?;
    let shape = parts[0].shape().clone();
    let axis = Shape::axis_of_rank(m.axis, shape.rank() + 1)?;
    for part in &mut parts {
        let other = part.shape();
        ensure!(*other == shape, InvalidShape, "{shape} and {other} differ");
        *part = part.insert_axis(axis);
    }
    join(cx, &parts, axis)
}

fn join(graph: &mut Graph, parts: &[Operand], axis: usize) -> Result<Operand> {
    let (first, mut len) = (parts[0].shape(), 0usize);
    for part in parts {
        same_dtype(&parts[0], part)?;
        let shape = part.shape();
        ensure!(
            shape.rank() == first.rank() && shape.with(axis, 0)? == first.with(axis, 0)?,
            InvalidShape,
            "{first} and {shape} differ on more than axis {axis}"
        );
        len = len.saturating_add(shape[axis]);
    }
    let output = graph.output(parts[0].dtype, first.with(axis, len)?)?;
    let mut start = 0;
    for part in parts {
        graph.assign(&output.narrow(axis, start, part.shape()[axis]), part)?;
        start += part.shape()[axis];
    }
    Ok(output)
}

/// An axis, and how much is added before and after it.
type Border = (usize, usize, usize);

pub(super) fn pad(cx: &mut Lowering, m: &proto::Pad) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Plain)?;
    let axes = Shape::axes_of_rank(m.borders.iter().map(|border| border.axis), x.rank())?;
    let mut borders = Vec::new();
    for (axis, border) in axes.into_iter().zip(&m.borders) {
        let (Ok(before), Ok(after)) = (border.before.try_into(), border.after.try_into()) else {
            bail!(InvalidAttribute, "a border must not be negative");
        };
        borders.push((axis, before, after));
    }
    let scalar = match m.constant {
        None => Scalar::Int(0),
        Some(Constant::Fill(value)) => Scalar::Float(value),
        Some(Constant::IntFill(value)) => Scalar::Int(value.into()),
    };
    match choice(m.mode, "pad mode")? {
        PadMode::Unspecified | PadMode::Constant => {
            let scalar = fit(scalar, x.dtype, Reason::InvalidAttribute)?;
            pad_with(cx, x, &borders, scalar)
        }
        mode => {
            let mut borders = borders.into_iter();
            borders.try_fold(x.clone(), |x, border| extend(cx, &x, border, mode))
        }
    }
}

fn pad_with(graph: &mut Graph, x: &Operand, borders: &[Border], scalar: Scalar) -> Result<Operand> {
    let mut shape = x.shape().clone();
    for &(axis, before, after) in borders {
        shape = shape.with(axis, shape[axis].saturating_add(before + after))?;
    }
    let output = graph.output(x.dtype, shape)?;
    let mut inside = output.clone();
    for &(axis, before, after) in borders {
        let len = x.shape()[axis];
        fill(graph, &inside.narrow(axis, 0, before), scalar)?;
        fill(graph, &inside.narrow(axis, before + len, after), scalar)?;
        inside = inside.narrow(axis, before, len);
    }
    graph.assign(&inside, x)?;
    Ok(output)
}

/// Pads one axis with the tensor's own elements.
fn extend(graph: &mut Graph, x: &Operand, border: Border, mode: PadMode) -> Result<Operand> {
    let (axis, before, after) = border;
    let (len, widest) = (x.shape()[axis], before.max(after));
    let fits = match mode {
        PadMode::Reflect => widest < len,
        PadMode::Wrap => widest <= len,
        _ => len > 0,
    };
    if widest == 0 {
        return Ok(x.clone());
    }
    ensure!(
        fits,
        InvalidShape,
        "an axis of {len} is too short for a border of {widest} in this mode"
    );
    let mirrored = |start, count| x.view(x.layout.stride_through(axis, start, count, -1));
    let edge = |at, count| {
        x.narrow(axis, at, 1)
            .broadcast_to(&x.shape().with(axis, count)?)
    };
    let (head, tail) = match mode {
        PadMode::Reflect => (mirrored(before, before), mirrored(len - 2, after)),
        PadMode::Wrap => (
            x.narrow(axis, len - before, before),
            x.narrow(axis, 0, after),
        ),
        _ => (edge(0, before)?, edge(len - 1, after)?),
    };
    join(graph, &[head, x.clone(), tail], axis)
}

pub(super) fn tile(cx: &mut Lowering, m: &proto::Tile) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    ensure!(
        m.repetitions.iter().all(|&times| times >= 0),
        InvalidAttribute,
        "repetitions must not be negative"
    );
    let repetitions = Shape::from_wire(&m.repetitions)?;
    let ones = vec![1; x.rank().max(repetitions.rank())];
    let repetitions = Shape::broadcast(&repetitions, &ones)?;
    let shape = Shape::broadcast(x.shape(), &ones)?;
    // Before each axis goes one along which the tensor repeats.
    let axes = 0..ones.len();
    let spaced = axes.fold(x.broadcast_to(&shape)?, |x, axis| x.insert_axis(2 * axis));
    let pairs = || repetitions.iter().zip(shape.iter());
    let repeated = Shape::new(pairs().flat_map(|(&times, &size)| [times, size]))?;
    let tiled = Shape::new(pairs().map(|(times, size)| times * size))?;
    let copy = cx.copy_as(&spaced.broadcast_to(&repeated)?, x.dtype)?;
    Ok(copy.view(Layout::contiguous(tiled)))
}

pub(super) fn triangle(cx: &mut Lowering, m: &proto::Triangle, lower: bool) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Plain)?;
    need_rank(x, 2)?;
    let size = [x.size_from_end(1), x.size_from_end(0)];
    let [row, column] = coordinates(cx, size, m.diagonal)?;
    let (less, more) = if lower { (column, row) } else { (row, column) };
    let mut f = Formula::new(DType::I64);
    let less = f.input(&less);
    f.with_input(BinaryFn::LessEqual, less, &more);
    let kept = f.finish(cx, DType::Bool)?;
    let zero = cx.output(x.dtype, Shape::default())?;
    fill(cx, &zero, Scalar::Int(0))?;
    elementwise::select(cx, &kept, x, &zero)
}
