//! Ops that give another view of the same storage, where strides can express it.

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::Operand;
use tenside_core::tensor::{DType, Dims, Shape};

use super::fields::fields;
use super::lowering::{Lowering, Operation, check_shape, need_rank};
use crate::value::{Dim, Value};

fn axes_of(axes: &[i64], rank: usize) -> Result<Dims> {
    Shape::axes_of_rank(axes.iter().copied(), rank)
}

fields! {
    pub struct Transpose {
        pub input: Value,
        /// None swaps the last two.
        pub axes: Vec<i64>,
    }
}

impl Operation for Transpose {
    fn check(&self) -> Result<()> {
        // The input must have as many axes as are listed.
        axes_of(&self.axes, self.axes.len()).map(drop)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let rank = x.rank();
        if self.axes.is_empty() {
            return swap_last_two(x);
        }
        ensure!(
            self.axes.len() == rank,
            InvalidAttribute,
            "axes must list each of the {rank} axes once"
        );
        Ok(x.view(x.layout.permute(&axes_of(&self.axes, rank)?)))
    }
}

pub(super) fn swap_last_two(x: &Operand) -> Result<Operand> {
    need_rank(x, 2)?;
    Ok(x.move_to_end(&[x.rank() - 2]))
}

fields! {
    /// Part of one axis, by Python's slice rules.
    pub struct Range {
        pub axis: i64,
        pub start: Option<Dim>,
        pub stop: Option<Dim>,
        pub step: Option<Dim>,
    }
}

fn check_step(step: i64) -> Result<i64> {
    ensure!(step != 0, InvalidAttribute, "a slice's step must not be 0");
    Ok(step)
}

pub(super) fn check_ranges(ranges: &[Range]) -> Result<()> {
    let mut steps = ranges.iter().filter_map(|range| range.step?.fixed());
    steps.try_for_each(|step| check_step(step).map(drop))
}

pub(super) fn slice(cx: &Lowering, x: &Operand, ranges: &[Range]) -> Result<Operand> {
    let axes = Shape::axes_of_rank(ranges.iter().map(|range| range.axis), x.rank())?;
    let mut layout = x.layout.clone();
    for (range, axis) in ranges.iter().zip(axes) {
        let len = x.shape()[axis] as i64;
        let step = check_step(range.step.map_or(1, |step| cx.dim(step)))?;
        let (from, to) = if step > 0 { (0, len) } else { (len - 1, -1) };
        let bound = |given: Dim| {
            let index = cx.dim(given);
            let from_start = if index < 0 { index + len } else { index };
            from_start.clamp(from.min(to), from.max(to))
        };
        let start = range.start.map_or(from, bound);
        let stop = range.stop.map_or(to, bound);
        let distance = ((stop - start) * step.signum()).max(0);
        let count = distance.unsigned_abs().div_ceil(step.unsigned_abs());
        layout = layout.stride_through(axis, start as usize, count as usize, step as isize);
    }
    Ok(x.view(layout))
}

fields! {
    pub struct Slice {
        pub input: Value,
        pub ranges: Vec<Range>,
    }
}

impl Operation for Slice {
    fn check(&self) -> Result<()> {
        check_ranges(&self.ranges)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        slice(cx, cx.input(self.input), &self.ranges)
    }
}

fields! {
    pub struct BroadcastTo {
        pub input: Value,
        pub shape: Vec<Dim>,
        pub like: Option<Value>,
    }
}

impl Operation for BroadcastTo {
    fn check(&self) -> Result<()> {
        check_shape(&self.shape, self.like)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let shape = cx.shape_or_like(&self.shape, self.like)?;
        cx.input(self.input).broadcast_to(&shape)
    }
}

fields! {
    pub struct Squeeze {
        pub input: Value,
        /// None drops every axis of size 1.
        pub axes: Vec<i64>,
    }
}

impl Operation for Squeeze {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let named = axes_of(&self.axes, x.rank())?;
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
}

fields! {
    pub struct ExpandDims {
        pub input: Value,
        pub axes: Vec<i64>,
    }
}

impl Operation for ExpandDims {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let rank = x.rank() + self.axes.len();
        Shape::check_rank(rank)?;
        let mut axes = axes_of(&self.axes, rank)?;
        axes.sort_unstable();
        Ok(axes.iter().fold(x.clone(), |x, &axis| x.insert_axis(axis)))
    }
}

fields! {
    pub struct Split {
        pub input: Value,
        pub axis: i64,
        pub parts: usize,
        /// None makes the parts equal. One may be -1, for the rest.
        pub sizes: Vec<Dim>,
    }
}

impl Operation for Split {
    fn check(&self) -> Result<()> {
        ensure!(
            self.parts > 0 && (self.sizes.is_empty() || self.sizes.len() == self.parts),
            InvalidProgram,
            "it needs an output for each part"
        );
        Ok(())
    }

    fn result_count(&self) -> usize {
        self.parts
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Vec<Operand>> {
        let x = cx.input(self.input);
        let axis = x.shape().axis(self.axis)?;
        let len = x.shape()[axis];
        let parts = self.parts;
        let asked = cx.dims(&self.sizes);
        let sizes: Vec<usize> = if asked.is_empty() {
            vec![len / parts; parts]
        } else {
            let given = asked.iter().map(|&size| size.max(0) as usize);
            let mut rest = Some(len.saturating_sub(given.fold(0, usize::saturating_add)));
            let size_of = |&size: &i64| match size {
                -1 => rest.take(),
                _ => usize::try_from(size).ok(),
            };
            let sizes: Option<_> = asked.iter().map(size_of).collect();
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
}

fields! {
    pub struct AsStrided {
        pub input: Value,
        pub shape: Vec<Dim>,
        pub strides: Vec<i64>,
        pub offset: i64,
    }
}

impl Operation for AsStrided {
    fn check(&self) -> Result<()> {
        check_shape(&self.shape, None)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let shape = cx.shape(&self.shape)?;
        Ok(x.view(x.layout.as_strided(shape, &self.strides, self.offset)?))
    }
}

fields! {
    pub struct Bitcast {
        pub input: Value,
        pub dtype: DType,
    }
}

impl Operation for Bitcast {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        cx.input(self.input).bitcast(self.dtype)
    }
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

fields! {
    pub struct Reshape {
        pub input: Value,
        /// One may be -1, to be worked out.
        pub shape: Vec<Dim>,
        pub like: Option<Value>,
    }
}

impl Operation for Reshape {
    fn check(&self) -> Result<()> {
        match self.like {
            Some(_) => check_shape(&self.shape, self.like),
            None => {
                let mut given = self.shape.clone();
                if let Some(open) = given.iter_mut().find(|dim| dim.fixed() == Some(-1)) {
                    *open = Dim::Fixed(1);
                }
                check_shape(&given, None)
            }
        }
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let shape = match cx.optional(self.like) {
            Some(like) => shape_holding(x.count(), &like.shape().to_wire())?,
            None => shape_holding(x.count(), &cx.dims(&self.shape))?,
        };
        cx.reshape_in_order(x, &shape)
    }
}

fields! {
    pub struct Flatten {
        pub input: Value,
        pub start_axis: i64,
        pub end_axis: i64,
    }
}

impl Operation for Flatten {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let shape = Shape::broadcast(x.shape(), &[1])?;
        let start = shape.axis(self.start_axis)?;
        let end = shape.axis(self.end_axis)?;
        ensure!(
            start <= end,
            InvalidAttribute,
            "start_axis comes after end_axis"
        );
        let merged = shape[start..=end].iter().product();
        cx.reshape(x, &shape.splice(start..end + 1, &[merged])?)
    }
}

fields! {
    pub struct Unflatten {
        pub input: Value,
        pub axis: i64,
        /// One may be -1, to be worked out.
        pub sizes: Vec<Dim>,
    }
}

impl Operation for Unflatten {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let axis = x.shape().axis(self.axis)?;
        let sizes = shape_holding(x.shape()[axis], &cx.dims(&self.sizes))?;
        cx.reshape(x, &x.shape().splice(axis..axis + 1, &sizes)?)
    }
}
