//! Ops that give another look at the same storage.

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::Operand;
use tenside_core::tensor::{Dims, Shape};

use super::{Lowering, Results, need_rank};
use crate::proto::WireDType;
use crate::proto::{self, Range};

fn axes_of(axes: &[i64], rank: usize) -> Result<Dims> {
    Shape::axes_of_rank(axes.iter().copied(), rank)
}

pub(super) fn transpose(cx: &Lowering, m: &proto::Transpose) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    let rank = x.rank();
    if m.axes.is_empty() {
        return swap_last_two(x);
    }
    ensure!(
        m.axes.len() == rank,
        InvalidAttribute,
        "axes must list each of the {rank} axes once"
    );
    Ok(x.view(x.layout.permute(&axes_of(&m.axes, rank)?)))
}

pub(super) fn swap_last_two(x: &Operand) -> Result<Operand> {
    need_rank(x, 2)?;
    Ok(x.move_to_end(&[x.rank() - 2]))
}

pub(super) fn slice(x: &Operand, ranges: &[Range]) -> Result<Operand> {
    let axes = Shape::axes_of_rank(ranges.iter().map(|range| range.axis), x.rank())?;
    let mut layout = x.layout.clone();
    for (range, axis) in ranges.iter().zip(axes) {
        let (len, step) = (x.shape()[axis] as i64, range.step.unwrap_or(1));
        ensure!(step != 0, InvalidAttribute, "a slice's step must not be 0");
        let (from, to) = if step > 0 { (0, len) } else { (len - 1, -1) };
        let bound =
            |at: i64| (if at < 0 { at + len } else { at }).clamp(from.min(to), from.max(to));
        let (start, stop) = (
            range.start.map_or(from, bound),
            range.stop.map_or(to, bound),
        );
        let distance = ((stop - start) * step.signum()).max(0);
        let count = distance.unsigned_abs().div_ceil(step.unsigned_abs());
        layout = layout.stride_through(axis, start as usize, count as usize, step as isize);
    }
    Ok(x.view(layout))
}

pub(super) fn broadcast_to(cx: &Lowering, m: &proto::BroadcastTo) -> Result<Operand> {
    let shape = cx.shape_or_like(&m.shape, &m.like)?;
    cx.input(&m.input)?.broadcast_to(&shape)
}

pub(super) fn squeeze(cx: &Lowering, m: &proto::Squeeze) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    let named = axes_of(&m.axes, x.rank())?;
    let mut layout = x.layout.clone();
    for (axis, &size) in x.shape().iter().enumerate().rev() {
        if named.contains(&axis) || named.is_empty() && size == 1 {
            ensure!(
                size == 1,
                InvalidShape,
                "axis {axis} has size {size}, not 1"
            );
            layout = layout.remove_axis(axis);
        }
    }
    Ok(x.view(layout))
}

pub(super) fn expand_dims(cx: &Lowering, m: &proto::ExpandDims) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    let rank = x.rank() + m.axes.len();
    Shape::check_rank(rank)?;
    let mut axes = axes_of(&m.axes, rank)?;
    axes.sort_unstable();
    Ok(axes.iter().fold(x.clone(), |x, &axis| x.insert_axis(axis)))
}

pub(super) fn split(cx: &Lowering, m: &proto::Split, parts: usize) -> Result<Results> {
    let x = cx.input(&m.input)?;
    let axis = x.shape().axis(m.axis)?;
    let len = x.shape()[axis];
    ensure!(
        parts > 0 && (m.sizes.is_empty() || m.sizes.len() == parts),
        InvalidProgram,
        "it needs an output for each part"
    );
    let sizes: Vec<usize> = if m.sizes.is_empty() {
        vec![len / parts; parts]
    } else {
        let given = m.sizes.iter().map(|&size| size.max(0) as usize);
        let mut rest = Some(len.saturating_sub(given.fold(0, usize::saturating_add)));
        let size_of = |&size: &i64| match size {
            -1 => rest.take(),
            _ => usize::try_from(size).ok(),
        };
        let sizes: Option<_> = m.sizes.iter().map(size_of).collect();
        sizes.ok_or_else(|| error!(InvalidShape, "no size may be negative, but for one -1"))?
    };
    ensure!(
        sizes.iter().copied().fold(0, usize::saturating_add) == len,
        InvalidShape,
        "an axis of {len} does not fall into these {parts} parts"
    );
    let mut end = 0;
    let part = |size| {
        end += size;
        x.narrow(axis, end - size, size)
    };
    Ok(sizes.into_iter().map(part).collect())
}

pub(super) fn as_strided(cx: &Lowering, m: &proto::AsStrided) -> Result<Operand> {
    let (x, shape) = (cx.input(&m.input)?, Shape::from_wire(&m.shape)?);
    Ok(x.view(x.layout.as_strided(shape, &m.strides, m.offset)?))
}

/// A shape of `count` elements from sizes of which one may be -1.
fn shape_holding(count: usize, sizes: &[i64]) -> Result<Shape> {
    Shape::check_rank(sizes.len())?;
    let mut known = sizes.to_vec();
    let open = known.iter().position(|&size| size == -1);
    if let Some(axis) = open {
        known[axis] = 1;
    }
    let known = Shape::from_wire(&known)?;
    let shape = match open {
        Some(axis) => count
            .checked_div(known.count())
            .map(|size| known.with(axis, size)),
        None => Some(Ok(known)),
    };
    let fitting = shape.transpose()?.filter(|shape| shape.count() == count);
    fitting.ok_or_else(|| error!(InvalidShape, "{count} elements do not make shape {sizes:?}"))
}

pub(super) fn reshape(cx: &mut Lowering, m: &proto::Reshape) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    let shape = match m.like.as_str() {
        "" => shape_holding(x.count(), &m.shape)?,
        like => shape_holding(x.count(), &cx.shape_or_like(&m.shape, like)?.to_wire())?,
    };
    cx.reshape(x, &shape)
}

pub(super) fn flatten(cx: &mut Lowering, m: &proto::Flatten) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    let shape = Shape::broadcast(x.shape(), &[1])?;
    let (start, end) = (
        shape.axis(m.start_axis)?,
        shape.axis(m.end_axis.unwrap_or(-1))?,
    );
    ensure!(
        start <= end,
        InvalidAttribute,
        "start_axis comes after end_axis"
    );
    let merged = shape[start..=end].iter().product();
    cx.reshape(x, &shape.splice(start..end + 1, &[merged])?)
}

pub(super) fn unflatten(cx: &mut Lowering, m: &proto::Unflatten) -> Result<Operand> {
    let x = cx.input(&m.input)?;
    let axis = x.shape().axis(m.axis)?;
    let sizes = shape_holding(x.shape()[axis], &m.sizes)?;
    cx.reshape(x, &x.shape().splice(axis..axis + 1, &sizes)?)
}
