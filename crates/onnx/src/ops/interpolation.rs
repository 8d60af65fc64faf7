//! Filters, and sampling an image between its pixels.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::UnaryFn;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use crate::builder::{Builder, Tensor};

/// The most pixels that one sample may read, since each takes its own nodes.
const MAX_CORNERS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    Nearest,
    Linear,
    /// Keys's filter, with its slope at a distance of 1.
    Cubic(f64),
}

impl Filter {
    /// How many pixels it reads on each side.
    pub(super) fn radius(self) -> i64 {
        match self {
            Self::Nearest => 0,
            Self::Linear => 1,
            Self::Cubic(_) => 2,
        }
    }

    /// The weight of a pixel at each offset, for a filter that interpolates.
    pub(super) fn weights(self, b: &Builder, offsets: &Tensor) -> Result<Tensor> {
        let distance = b.unary(UnaryFn::Abs, offsets)?;
        let distance = b.minimum(distance, self.radius())?;
        let Self::Cubic(slope) = self else {
            return b.sub(1, distance);
        };
        let polynomial = |[first, others @ ..]: [f64; 4]| {
            let [second, third, fourth] = others;
            let linear = b.add(b.mul(&distance, first)?, second)?;
            let square = b.add(b.mul(linear, &distance)?, third)?;
            b.add(b.mul(square, &distance)?, fourth)
        };
        let near = polynomial([slope + 2.0, -(slope + 3.0), 0.0, 1.0])?;
        let far = b.mul(polynomial([1.0, -5.0, 8.0, -4.0])?, slope)?;
        b.select(&b.less(&distance, 1)?, near, far)
    }
}

/// What lies beyond an image's edges.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outside {
    Zeros,
    Edge,
    /// The image mirrored about the centres of its outermost pixels.
    Reflection,
    /// The image mirrored about its edges, so that the outermost pixels repeat.
    Symmetric,
}

impl Outside {
    /// Where an index on an axis of `len` is stored. For `Zeros`, the axis has a zero at each end.
    fn resolve(self, b: &Builder, index: &Tensor, len: Dim) -> Result<Tensor> {
        let last = b.size_sub(len, 1)?;
        let mirror = |period: Dim, twice_axis: Dim| {
            let wrapped = b.remainder(index, b.size_max(period, 1)?)?;
            b.minimum(b.sub(twice_axis, &wrapped)?, wrapped)
        };
        match self {
            Self::Zeros => b.add(b.clip(index, -1, len)?, 1),
            Self::Edge => b.clip(index, 0, last),
            Self::Reflection => mirror(b.size_mul(last, 2)?, b.size_mul(last, 2)?),
            Self::Symmetric => mirror(b.size_mul(len, 2)?, b.size_add(last, len)?),
        }
    }
}

/// The pixels that a filter reads on one axis, with their weights if it interpolates.
fn taps(b: &Builder, position: &Tensor, filter: Filter) -> Result<Vec<(Tensor, Option<Tensor>)>> {
    if filter == Filter::Nearest {
        return Ok(vec![(b.unary(UnaryFn::Round, position)?, None)]);
    }
    let below = b.unary(UnaryFn::Floor, position)?;
    let fraction = b.sub(position, &below)?;
    let tap = |offset: i64| {
        let weights = filter.weights(b, &b.sub(&fraction, offset)?)?;
        Ok((b.add(&below, offset)?, Some(weights)))
    };
    (1 - filter.radius()..=filter.radius()).map(tap).collect()
}

/// Samples `[batch, channels, lens...]` to give `[batch, channels, points]`. Each spatial axis has
/// float positions in pixels, of shape `[batch, 1, points]`. An image to interpolate has floats.
pub(super) fn sample(
    b: &Builder,
    image: &Tensor,
    positions: &[Tensor],
    filter: Filter,
    outside: Outside,
) -> Result<Tensor> {
    let mut stored = image.clone();
    if outside == Outside::Zeros {
        let border = |axis| Border {
            axis,
            before: Dim::Fixed(1),
            after: Dim::Fixed(1),
        };
        let borders = (2..image.rank() as i64).map(border).collect();
        stored = b.pad(image, borders, PadMode::Constant, 0)?;
    }
    let mut corners = vec![(b.scalar(DType::I64, 0)?, None)];
    for (axis, position) in (2..).zip(positions) {
        let mut finer = Vec::new();
        for (index, weight) in taps(b, position, filter)? {
            let index = outside.resolve(b, &b.cast(&index, DType::I64)?, image.dim(axis)?)?;
            for (outer, outer_weight) in &corners {
                let place = b.add(b.mul(outer, stored.dim(axis)?)?, &index)?;
                let weight = match (outer_weight, &weight) {
                    (Some(outer), Some(own)) => Some(b.mul(outer, own)?),
                    _ => weight.clone(),
                };
                finer.push((place, weight));
            }
        }
        ensure!(
            finer.len() <= MAX_CORNERS,
            Unsupported,
            "each sample would read more than {MAX_CORNERS} pixels"
        );
        corners = finer;
    }
    let area = b.size_product(&stored.shape()[2..])?;
    let pixels = b.reshape(&stored, &[image.dim(0)?, image.dim(1)?, area])?;
    let term = |(place, weight): &(Tensor, Option<Tensor>)| {
        let values = b.take_along(&pixels, place, 2)?;
        match weight {
            Some(weight) => b.mul(values, b.cast(weight, image.dtype())?),
            None => Ok(values),
        }
    };
    (corners[1..].iter()).try_fold(term(&corners[0])?, |sum, corner| b.add(sum, term(corner)?))
}

/// The tensor in the dtype in which it is interpolated.
pub(super) fn to_float(b: &Builder, x: &Tensor) -> Result<Tensor> {
    match x.dtype().holds_floats() {
        true => b.widen(x),
        false => b.cast(x, DType::F64),
    }
}
