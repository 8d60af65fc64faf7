//! Resizes the last two axes with Tenside's own op, which follows PyTorch, where ONNX agrees with it.

use tenside_core::error::Result;
use tenside_core::kernel;
use tenside_graph::{Dim, ops};

use super::axis::{Axis, Scale, is_short};
use super::method::{Method, Rounding, Transformation};
use crate::builder::{Builder, Tensor};
use crate::ops::interpolation::Filter;

pub(super) struct Kernel {
    filter: kernel::Filter,
    /// A factor for each of the axes, unless the new lengths decide the scales.
    factors: Option<Vec<f64>>,
}

fn has_whole_factor(axis: &Axis) -> bool {
    matches!(axis.scale, Scale::Constant(factor) if factor.fract() == 0.0)
}

/// The factor, if the op gets the same length from it and is sure to resample the axis.
fn usable_factor(axis: &Axis) -> Option<f64> {
    let Scale::Constant(factor) = axis.scale else {
        return None;
    };
    (is_short(factor) && !(1.0..1.5).contains(&factor)).then_some(factor)
}

fn filter_for(method: &Method, axes: &[Axis]) -> Option<kernel::Filter> {
    use Transformation::*;
    let is_centred = matches!(
        method.transformation,
        HalfPixel | HalfPixelSymmetric | PytorchHalfPixel
    );
    // With a whole factor, no position is halfway between two elements.
    let are_whole = axes.iter().all(has_whole_factor);
    if method.filter == Filter::Nearest {
        return match (method.transformation, method.rounding) {
            (Asymmetric, Rounding::Floor) => Some(kernel::Filter::Nearest),
            (Asymmetric, Rounding::ByDirection) if are_whole => Some(kernel::Filter::Nearest),
            (TfHalfPixelForNn, Rounding::Floor) => Some(kernel::Filter::NearestExact),
            (_, Rounding::PreferCeil) if is_centred => Some(kernel::Filter::NearestExact),
            (_, Rounding::PreferFloor) if is_centred && are_whole => {
                Some(kernel::Filter::NearestExact)
            }
            _ => None,
        };
    }
    // The op leaves out what lies outside exactly when it antialiases.
    let (fits, slope) = match method.antialias {
        true => (is_centred && method.exclude_outside, -0.5),
        false => (is_centred || method.transformation == AlignCorners, -0.75),
    };
    match method.filter {
        Filter::Linear if fits => Some(kernel::Filter::Linear),
        Filter::Cubic(own)
            if fits && own == slope && method.exclude_outside == method.antialias =>
        {
            Some(kernel::Filter::Cubic)
        }
        _ => None,
    }
}

/// Gives `None` if there are no axes, or the op would give another result.
pub(super) fn plan(method: &Method, axes: &[Axis]) -> Option<Kernel> {
    let filter = filter_for(method, axes).filter(|_| !axes.is_empty())?;
    let is_by_size = |axis: &Axis| match axis.scale {
        _ if method.transformation == Transformation::AlignCorners => true,
        Scale::Ratio(ratio) => ratio == [axis.new, axis.old],
        _ => has_whole_factor(axis),
    };
    let may_be_single = |axis: &Axis| !matches!(axis.new, Dim::Fixed(2..));
    let singles_differ =
        method.transformation == Transformation::PytorchHalfPixel && axes.iter().any(may_be_single);
    let factors = if axes.iter().all(is_by_size) && !(singles_differ && method.antialias) {
        None
    } else if singles_differ || method.transformation == Transformation::HalfPixelSymmetric {
        return None;
    } else {
        Some(axes.iter().map(usable_factor).collect::<Option<_>>()?)
    };
    Some(Kernel { filter, factors })
}

impl Kernel {
    pub(super) fn apply(
        &self,
        b: &Builder,
        x: &Tensor,
        method: &Method,
        axes: &[Axis],
    ) -> Result<Tensor> {
        let first = x.rank() - 2;
        let mut x = x.clone();
        let mut shape = x.shape().to_vec();
        for axis in axes {
            shape[axis.index as usize] = axis.new;
            if method.transformation == Transformation::PytorchHalfPixel && !has_whole_factor(axis)
            {
                // A single output is the first input.
                let len = b.size_select(b.size_equal(axis.new, 1)?, 1, axis.old)?;
                x = b.narrow(&x, axis.index, 0, len)?;
            }
        }
        let mut resize = ops::Resize {
            input: b.value(&x)?,
            size: shape[first..].to_vec(),
            scale_factor: Vec::new(),
            filter: self.filter,
            align_corners: method.transformation == Transformation::AlignCorners,
            antialias: method.antialias,
        };
        if let Some(factors) = &self.factors {
            resize.size.clear();
            resize.scale_factor = vec![1.0; 2];
            for (axis, &factor) in axes.iter().zip(factors) {
                resize.scale_factor[axis.index as usize - first] = factor;
            }
        }
        b.emit(resize, x.dtype(), shape)
    }
}
