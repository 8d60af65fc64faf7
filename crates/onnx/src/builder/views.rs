//! Ops that rearrange elements. They follow Tenside's rules, which are NumPy's.

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::Scalar;
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Dim;
use tenside_graph::ops::{self, Border, PadMode, Range};

use super::state::{Builder, MaybeDim};
use super::tensor::{Source, Tensor};

/// In a shape for [`Builder::reshape`], the length that is worked out from the others.
pub(crate) const REST: Dim = Dim::Fixed(-1);

pub(crate) fn known_shape(shape: &[Dim]) -> Vec<MaybeDim> {
    shape.iter().copied().map(Some).collect()
}

/// The length that [`REST`] stands for, if the sizes that are not fixed cancel out.
fn rest_of(from: &[Dim], to: &[Dim]) -> MaybeDim {
    let mut factors = from.to_vec();
    let mut divisor = 1i64;
    for &len in to.iter().filter(|&&len| len != REST) {
        match len {
            Dim::Fixed(len) => divisor = divisor.checked_mul(len)?,
            _ => drop(factors.swap_remove(factors.iter().position(|&other| other == len)?)),
        }
    }
    let mut fixed = factors.iter().filter_map(|len| len.fixed());
    let product = fixed.try_fold(1i64, i64::checked_mul)?;
    factors.retain(|len| len.fixed().is_none());
    match factors[..] {
        [] if product.checked_rem(divisor)? == 0 => Some(Dim::Fixed(product / divisor)),
        [only] if product == divisor => Some(only),
        _ => None,
    }
}

/// The length of a slice whose bounds are fixed.
fn sliced_len(len: Dim, range: &Range) -> MaybeDim {
    let len = len.fixed()?;
    let step = range
        .step
        .map_or(Some(1), Dim::fixed)
        .filter(|&by| by != 0)?;
    let (from, to) = if step > 0 { (0, len) } else { (len - 1, -1) };
    let bound = |given: Option<Dim>, default| {
        let Some(given) = given else {
            return Some(default);
        };
        let index = given.fixed()?;
        let from_start = if index < 0 { index + len } else { index };
        Some(from_start.clamp(from.min(to), from.max(to)))
    };
    let start = bound(range.start, from)?;
    let distance = ((bound(range.stop, to)? - start) * step.signum()).max(0);
    let count = distance.unsigned_abs().div_ceil(step.unsigned_abs());
    Some(Dim::Fixed(count as i64))
}

fn is_whole(len: Dim, range: &Range) -> bool {
    matches!(range.start, None | Some(Dim::Fixed(0)))
        && matches!(range.step, None | Some(Dim::Fixed(1)))
        && (range.stop).is_none_or(|stop| stop == len || stop == Dim::Fixed(i64::MAX))
}

impl Builder<'_> {
    /// The shape that two shapes broadcast to. Only the op that broadcasts them checks lengths that
    /// are not fixed.
    pub(crate) fn broadcast_shapes(&self, a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
        let rank = a.len().max(b.len());
        let len_in = |shape: &[Dim], axis: usize| {
            let own = (axis + shape.len()).checked_sub(rank);
            own.map_or(Dim::Fixed(1), |own| shape[own])
        };
        let length = |axis| self.broadcast_lens(len_in(a, axis), len_in(b, axis));
        (0..rank).map(length).collect()
    }

    fn broadcast_lens(&self, a: Dim, b: Dim) -> Result<Dim> {
        use Dim::Fixed;
        match (a, b) {
            (only, Fixed(1)) | (Fixed(1), only) => Ok(only),
            _ if a == b => Ok(a),
            (Fixed(a), Fixed(b)) => Err(error!(
                InvalidShape,
                "lengths of {a} and {b} do not broadcast"
            )),
            (Fixed(len), _) | (_, Fixed(len)) => Ok(Fixed(len)),
            _ if self.state().broadcast_from.contains(&[a, b]) => Ok(a),
            _ if self.state().broadcast_from.contains(&[b, a]) => Ok(b),
            _ => {
                let unless_empty = self.size_min(self.size_min(a, b)?, 1)?;
                let len = self.size_mul(self.size_max(a, b)?, unless_empty)?;
                self.state().broadcast_from.extend([[len, a], [len, b]]);
                Ok(len)
            }
        }
    }

    /// One length may be [`REST`].
    pub(crate) fn reshape(&self, x: &Tensor, shape: &[Dim]) -> Result<Tensor> {
        Shape::check_rank(shape.len())?;
        let length = |&len: &Dim| match len {
            REST => rest_of(x.shape(), shape),
            _ => self.is_never_negative(len).then_some(len),
        };
        let lens: Vec<_> = shape.iter().map(length).collect();
        if lens == known_shape(x.shape()) {
            return Ok(x.clone());
        }
        if let Some(same) = self.sizes_in_shape(x, &lens) {
            return Ok(same);
        }
        let reshape = ops::Reshape {
            input: self.value(x)?,
            shape: shape.to_vec(),
            like: None,
        };
        self.emit(reshape, x.dtype(), lens)
    }

    /// The same sizes in another shape, if `x` holds sizes and they fit it.
    fn sizes_in_shape(&self, x: &Tensor, lens: &[MaybeDim]) -> Option<Tensor> {
        let Source::Sizes(_) = x.source() else {
            return None;
        };
        let shape = lens.iter().copied().collect::<Option<_>>()?;
        let same = Tensor::new(x.dtype(), shape, x.source().clone());
        (same.fixed_count() == x.fixed_count()).then_some(same)
    }

    /// The sizes in their new places, if `x` holds sizes and `rearrange` can be folded.
    fn rearranged_sizes(
        &self,
        x: &Tensor,
        rearrange: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        let Source::Sizes(sizes) = x.source() else {
            return Ok(None);
        };
        let places = self.arange(DType::I64, sizes.len() as i64)?;
        let moved = rearrange(&self.reshape(&places, x.shape())?)?;
        let pick = |places: Vec<i64>| {
            let picked = places.iter().map(|&place| sizes[place as usize]);
            self.tensor_of_sizes(x.dtype(), moved.shape().to_vec(), picked.collect())
        };
        self.known_ints(&moved)?.map(pick).transpose()
    }

    /// The same elements, stored in row-major order.
    pub(crate) fn contiguous(&self, x: &Tensor) -> Result<Tensor> {
        let copy = ops::Copy {
            input: self.value(x)?,
            unless_contiguous: true,
        };
        self.emit_like(copy, x)
    }

    /// All of the elements, as a vector.
    pub(crate) fn flatten(&self, x: &Tensor) -> Result<Tensor> {
        self.reshape(x, &[self.size_product(x.shape())?])
    }

    /// Axis `i` of the result is axis `axes[i]` of `x`.
    pub(crate) fn transpose(&self, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
        ensure!(
            axes.len() == x.rank(),
            InvalidAttribute,
            "{axes:?} is no order of the axes of {x}"
        );
        let order = Shape::axes_of_rank(axes.iter().copied(), x.rank())?;
        if order.is_sorted() {
            return Ok(x.clone());
        }
        if let (
            Source::Dequantized {
                weights,
                is_transposed,
            },
            &[rows, columns],
        ) = (x.source(), x.shape())
        {
            let source = Source::Dequantized {
                weights: weights.clone(),
                is_transposed: !is_transposed,
            };
            return Ok(Tensor::new(x.dtype(), vec![columns, rows], source));
        }
        if let Some(sizes) = self.rearranged_sizes(x, |places| self.transpose(places, axes))? {
            return Ok(sizes);
        }
        let transpose = ops::Transpose {
            input: self.value(x)?,
            axes: order.iter().map(|&axis| axis as i64).collect(),
        };
        let shape = order.iter().map(|&axis| x.shape()[axis]);
        self.emit(transpose, x.dtype(), shape)
    }

    /// Moves one axis, and keeps the others in order.
    pub(crate) fn move_axis(&self, x: &Tensor, from: i64, to: i64) -> Result<Tensor> {
        let mut axes: Vec<_> = (0..x.rank() as i64).collect();
        let moved = axes.remove(x.axis(from)?);
        axes.insert(x.axis(to)?, moved);
        self.transpose(x, &axes)
    }

    /// Inserts axes of length 1, at these places in the result.
    pub(crate) fn unsqueeze(&self, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
        let rank = x.rank() + axes.len();
        Shape::check_rank(rank)?;
        let mut places = Shape::axes_of_rank(axes.iter().copied(), rank)?;
        places.sort_unstable();
        let mut shape = x.shape().to_vec();
        for place in places {
            shape.insert(place, Dim::Fixed(1));
        }
        self.reshape(x, &shape)
    }

    /// Drops these axes, which must have length 1.
    pub(crate) fn squeeze(&self, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
        let dropped = Shape::axes_of_rank(axes.iter().copied(), x.rank())?;
        let kept = (0..x.rank()).filter(|axis| !dropped.contains(axis));
        let shape: Vec<_> = kept.map(|axis| x.shape()[axis]).collect();
        let mut lens = dropped.iter().map(|&axis| x.shape()[axis]);
        if lens.clone().all(|len| len == Dim::Fixed(1)) {
            return self.reshape(x, &shape);
        }
        ensure!(
            lens.all(|len| len.fixed().is_none_or(|len| len == 1)),
            InvalidShape,
            "the axes {axes:?} of {x} must have length 1"
        );
        let squeeze = ops::Squeeze {
            input: self.value(x)?,
            axes: axes.to_vec(),
        };
        self.emit(squeeze, x.dtype(), shape)
    }

    pub(crate) fn broadcast_to(&self, x: &Tensor, shape: &[Dim]) -> Result<Tensor> {
        if x.shape() == shape {
            return Ok(x.clone());
        }
        if let Some(same) = self.sizes_in_shape(x, &known_shape(shape)) {
            return Ok(same);
        }
        let broadcast = ops::BroadcastTo {
            input: self.value(x)?,
            shape: shape.to_vec(),
            like: None,
        };
        self.emit(broadcast, x.dtype(), shape.to_vec())
    }

    /// Slices by Python's rules.
    pub(crate) fn slice(&self, x: &Tensor, mut ranges: Vec<Range>) -> Result<Tensor> {
        Shape::axes_of_rank(ranges.iter().map(|range| range.axis), x.rank())?;
        ranges.retain(|range| x.dim(range.axis).is_ok_and(|len| !is_whole(len, range)));
        if ranges.is_empty() {
            return Ok(x.clone());
        }
        if let Some(sizes) =
            self.rearranged_sizes(x, |places| self.slice(places, ranges.clone()))?
        {
            return Ok(sizes);
        }
        let mut shape = known_shape(x.shape());
        for range in &ranges {
            let axis = x.axis(range.axis)?;
            shape[axis] = sliced_len(x.shape()[axis], range);
        }
        let input = self.value(x)?;
        self.emit(ops::Slice { input, ranges }, x.dtype(), shape)
    }

    /// `len` elements of an axis, from `start` on. They must all exist.
    pub(crate) fn narrow(
        &self,
        x: &Tensor,
        axis: i64,
        start: impl Into<Dim>,
        len: impl Into<Dim>,
    ) -> Result<Tensor> {
        let [start, len] = [start.into(), len.into()];
        ensure!(
            !matches!(len, Dim::Fixed(..0)),
            InvalidShape,
            "axis {axis} of {x} cannot be cut to a negative length"
        );
        let range = Range {
            axis,
            start: Some(start),
            stop: Some(self.size_add(start, len)?),
            step: None,
        };
        let part = self.slice(x, vec![range])?;
        let mut shape = x.shape().to_vec();
        shape[x.axis(axis)?] = len;
        // Reshaping checks the length, and has later ops know it.
        self.reshape(&part, &shape)
    }

    /// One index of an axis, without that axis.
    pub(crate) fn index(&self, x: &Tensor, axis: i64, index: i64) -> Result<Tensor> {
        let start = match index {
            0.. => Dim::Fixed(index),
            _ => self.size_add(x.dim(axis)?, index)?,
        };
        self.squeeze(&self.narrow(x, axis, start, 1)?, &[axis])
    }

    /// Reverses an axis.
    pub(crate) fn flip(&self, x: &Tensor, axis: i64) -> Result<Tensor> {
        let backwards = Range {
            axis,
            start: None,
            stop: None,
            step: Some(Dim::Fixed(-1)),
        };
        let flip = ops::Slice {
            input: self.value(x)?,
            ranges: vec![backwards],
        };
        self.emit_like(flip, x)
    }

    /// Cuts an axis into parts of these lengths.
    pub(crate) fn split(&self, x: &Tensor, axis: i64, lens: &[Dim]) -> Result<Vec<Tensor>> {
        let index = x.axis(axis)?;
        if let Source::Sizes(_) = x.source() {
            let mut parts = Vec::new();
            let mut start = Dim::Fixed(0);
            for &len in lens {
                parts.push(self.narrow(x, axis, start, len)?);
                start = self.size_add(start, len)?;
            }
            if start == x.shape()[index] {
                return Ok(parts);
            }
        }
        let type_of = |&len: &Dim| {
            let mut shape = known_shape(x.shape());
            shape[index] = self.is_never_negative(len).then_some(len);
            (x.dtype(), shape)
        };
        let split = ops::Split {
            input: self.value(x)?,
            axis,
            parts: lens.len(),
            sizes: lens.to_vec(),
        };
        self.emit_all(split, lens.iter().map(type_of).collect())
    }

    pub(crate) fn concat(&self, parts: &[Tensor], axis: i64) -> Result<Tensor> {
        let first = match parts {
            [] => return Err(error!(InvalidShape, "there is nothing to join")),
            [only] => return only.axis(axis).map(|_| only.clone()),
            [first, ..] => first,
        };
        let joined = first.axis(axis)?;
        let mut shape = first.shape().to_vec();
        for part in &parts[1..] {
            ensure!(
                part.dtype() == first.dtype() && part.rank() == first.rank(),
                InvalidShape,
                "{first} and {part} cannot be joined"
            );
            for (axis, &len) in part.shape().iter().enumerate() {
                if axis == joined {
                    shape[axis] = self.size_add(shape[axis], len)?;
                } else if len.fixed().is_some() {
                    shape[axis] = len;
                }
            }
        }
        if first.shape()[..joined].iter().all(|&len| len == 1.into())
            && (parts.iter()).all(|part| part.shape()[joined + 1..] == shape[joined + 1..])
            && let Some(sizes) = self.tracked_sizes(&parts.iter().collect::<Vec<_>>())?
            && (parts.iter()).all(|part| part.shape()[..joined] == first.shape()[..joined])
        {
            return self.tensor_of_sizes(first.dtype(), shape, sizes.concat());
        }
        let join = ops::Join {
            inputs: parts.iter().map(|x| self.value(x)).collect::<Result<_>>()?,
            axis,
            on_new_axis: false,
        };
        self.emit(join, first.dtype(), shape)
    }

    /// Joins tensors of one shape along a new axis.
    pub(crate) fn stack(&self, parts: &[Tensor], axis: i64) -> Result<Tensor> {
        let parts = parts.iter().map(|part| self.unsqueeze(part, &[axis]));
        self.concat(&parts.collect::<Result<Vec<_>>>()?, axis)
    }

    /// No border may be negative. `fill` is for [`PadMode::Constant`].
    pub(crate) fn pad(
        &self,
        x: &Tensor,
        mut borders: Vec<Border>,
        mode: PadMode,
        fill: impl Into<Scalar>,
    ) -> Result<Tensor> {
        borders.retain(|border| [border.before, border.after] != [Dim::Fixed(0); 2]);
        if borders.is_empty() {
            return Ok(x.clone());
        }
        let mut shape = x.shape().to_vec();
        for border in &borders {
            let len = &mut shape[x.axis(border.axis)?];
            *len = self.size_add(*len, self.size_add(border.before, border.after)?)?;
        }
        let pad = ops::Pad {
            input: self.value(x)?,
            borders,
            mode,
            fill: fill.into(),
        };
        self.emit(pad, x.dtype(), shape)
    }
}
