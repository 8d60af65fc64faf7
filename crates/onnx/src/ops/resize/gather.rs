//! Resamples one axis by any method, as a weighted sum of gathered elements.

use tenside_core::error::Result;
use tenside_core::kernel::UnaryFn;
use tenside_core::tensor::DType;
use tenside_graph::Dim;

use super::axis::{Axis, Scale};
use super::method::{Method, Rounding, Transformation};
use crate::builder::{Builder, Tensor};
use crate::ops::interpolation::Filter;

pub(super) fn resample(b: &Builder, x: &Tensor, method: &Method, axis: &Axis) -> Result<Tensor> {
    let positions = positions(b, method, axis)?;
    let last = b.size_sub(axis.old, 1)?;
    let take = |indices: &Tensor| {
        let inside = b.clip(&b.cast(indices, DType::I64)?, 0, last)?;
        b.take(x, &inside, axis.index)
    };
    let y = if method.filter == Filter::Nearest {
        take(&nearest(b, &positions, method.rounding, axis)?)?
    } else {
        let [indices, weights] = taps(b, &positions, method, axis)?;
        let mut shape = weights.shape().to_vec();
        shape.resize(x.rank() + 1 - axis.index as usize, Dim::Fixed(1));
        let weights = b.reshape(&b.cast(&weights, x.dtype())?, &shape)?;
        b.sum(&b.mul(take(&indices)?, weights)?, &[axis.index], false)?
    };
    if axis.region.is_none() {
        return Ok(y);
    }
    let is_outside = b.or(b.less(&positions, 0)?, b.less(last, &positions)?)?;
    let fill = b.cast(
        &b.scalar(DType::F64, method.extrapolation_value)?,
        y.dtype(),
    )?;
    b.select(&b.along_axis_of(&is_outside, &y, axis.index)?, fill, y)
}

fn scale(b: &Builder, axis: &Axis) -> Result<Tensor> {
    match &axis.scale {
        Scale::Ratio([new, old]) => b.div(b.cast(&b.size_scalar(*new)?, DType::F64)?, *old),
        Scale::Constant(factor) => b.scalar(DType::F64, *factor),
        Scale::Computed(factor) => Ok(factor.clone()),
    }
}

/// Where each output lies in the input, as f64s.
fn positions(b: &Builder, method: &Method, axis: &Axis) -> Result<Tensor> {
    let outputs = b.arange(DType::F64, axis.new)?;
    let unscale = |x: Tensor| match axis.scale {
        Scale::Ratio([new, old]) => b.div(b.mul(x, old)?, new),
        // A factor such as 0.6 is not exact, and an f32 quotient still finds that 3 / 0.6 is 5.
        _ if method.filter == Filter::Nearest => b.cast(
            &b.cast(&b.div(x, scale(b, axis)?)?, DType::F32)?,
            DType::F64,
        ),
        _ => b.div(x, scale(b, axis)?),
    };
    let centres = || unscale(b.add(&outputs, 0.5)?);
    let half_pixel = || b.sub(centres()?, 0.5);
    let last = b.size_sub(axis.old, 1)?;
    let gaps = b.size_max(b.size_sub(axis.new, 1)?, 1)?;
    let has_gaps = b.size_less(1, axis.new)?;
    match method.transformation {
        Transformation::Asymmetric => unscale(outputs.clone()),
        Transformation::TfHalfPixelForNn => centres(),
        Transformation::HalfPixel => half_pixel(),
        Transformation::PytorchHalfPixel => b.mul(half_pixel()?, has_gaps),
        Transformation::HalfPixelSymmetric => {
            let from_middle = b.sub(b.add(b.mul(&outputs, 2)?, 1)?, axis.new)?;
            b.mul(b.add(unscale(from_middle)?, last)?, 0.5)
        }
        Transformation::AlignCorners => b.div(b.mul(&outputs, last)?, gaps),
        Transformation::TfCropAndResize => {
            // A single output lies halfway.
            let doubled = b.add(b.mul(&outputs, 2)?, b.size_sub(1, has_gaps)?)?;
            let steps = b.mul(b.mul(doubled, 0.5)?, last)?;
            let Some([start, end]) = &axis.region else {
                return b.div(steps, gaps);
            };
            let offsets = b.div(b.mul(steps, b.sub(end, start)?)?, gaps)?;
            b.add(offsets, b.mul(start, last)?)
        }
    }
}

fn nearest(b: &Builder, positions: &Tensor, rounding: Rounding, axis: &Axis) -> Result<Tensor> {
    let floor = |x: &Tensor| b.unary(UnaryFn::Floor, x);
    let ceil = |x: &Tensor| b.unary(UnaryFn::Ceil, x);
    match rounding {
        Rounding::PreferFloor => ceil(&b.sub(positions, 0.5)?),
        Rounding::PreferCeil => floor(&b.add(positions, 0.5)?),
        Rounding::Floor => floor(positions),
        Rounding::Ceil => ceil(positions),
        Rounding::ByDirection => {
            let shrinks = b.less(scale(b, axis)?, 1)?;
            b.select(&shrinks, ceil(positions)?, floor(positions)?)
        }
    }
}

/// The indices that each output reads and their weights, as `f64[taps, outputs]`.
fn taps(b: &Builder, positions: &Tensor, method: &Method, axis: &Axis) -> Result<[Tensor; 2]> {
    let mut reach = Dim::Fixed(method.filter.radius());
    if method.antialias {
        // The new length was rounded, so the scale is at least `(new - 1/2) / old`.
        let doubled = b.size_max(b.size_sub(b.size_mul(axis.new, 2)?, 1)?, 1)?;
        let stretched = b.size_product(&[reach, axis.old, Dim::Fixed(2)])?;
        reach = b.size_max(b.size_div_ceil(stretched, doubled)?, reach)?;
    }
    // An axis that turns out not to change, as a batch usually does, needs one tap.
    let count = b.size_select(axis.is_unchanged, 1, b.size_mul(reach, 2)?)?;
    let first = b.size_select(axis.is_unchanged, 0, b.size_sub(1, reach)?)?;
    let offsets = b.unsqueeze(&b.add(b.arange(DType::F64, count)?, first)?, &[1])?;
    let indices = b.add(offsets, b.unary(UnaryFn::Floor, positions)?)?;
    let mut distances = b.sub(&indices, positions)?;
    if method.antialias {
        distances = b.mul(distances, b.minimum(scale(b, axis)?, 1)?)?;
    }
    let mut weights = method.filter.weights(b, &distances)?;
    if method.exclude_outside {
        let is_inside = b.and(b.less_equal(0, &indices)?, b.less(&indices, axis.old)?)?;
        weights = b.select(&is_inside, weights, 0)?;
    }
    if method.antialias || method.exclude_outside {
        let totals = b.sum(&weights, &[0], true)?;
        weights = b.div(weights, b.select(&b.equal(&totals, 0)?, 1, &totals)?)?;
    }
    Ok([indices, weights])
}
