//! Works out each axis's new length and scale from the inputs `roi`, `scales` and `sizes`.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::UnaryFn;
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Dim;

use super::method::Transformation;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

/// A factor that is a multiple of 1 over this is applied in integer arithmetic.
const FACTOR_DENOMINATOR: i64 = 256;

#[derive(Clone)]
pub(super) enum Scale {
    /// A numerator and a denominator.
    Ratio([Dim; 2]),
    Constant(f64),
    /// An f64 of rank 0.
    Computed(Tensor),
}

#[derive(Clone)]
pub(super) struct Axis {
    pub(super) index: i64,
    pub(super) old: Dim,
    pub(super) new: Dim,
    pub(super) scale: Scale,
    /// 1 if the axis stays as it is, and else 0.
    pub(super) is_unchanged: Dim,
    /// Where the part that is kept starts and ends, as f64 fractions of the axis.
    pub(super) region: Option<[Tensor; 2]>,
}

impl Axis {
    pub(super) fn is_known_to_shrink(&self) -> bool {
        matches!(self.scale, Scale::Constant(..1.0))
            || matches!([self.old, self.new], [Dim::Fixed(old), Dim::Fixed(new)] if new < old)
    }
}

/// Whether a factor has so few bits that its products with lengths need no rounding.
pub(super) fn is_short(factor: f64) -> bool {
    (factor * FACTOR_DENOMINATOR as f64).fract() == 0.0
}

/// The axes that may change, in order.
pub(super) fn resized_axes(
    b: &Builder,
    node: &Node,
    x: &Tensor,
    transformation: Transformation,
) -> Result<Vec<Axis>> {
    let indices = match node.ints("axes")? {
        Some(axes) if !axes.is_empty() => Shape::axes_of_rank(axes.iter().copied(), x.rank())?,
        _ => (0..x.rank()).collect(),
    };
    let old: Vec<_> = indices.iter().map(|&axis| x.shape()[axis]).collect();
    let given = |input| (node.optional(input)).filter(|x| x.fixed_count() != Some(0));
    let vector = |x: &Tensor, len: usize| b.reshape(x, &[Dim::Fixed(len as i64)]);
    let (roi, scales) = match node.floats("scales")? {
        Some(scales) => (None, Some(b.float_vector(DType::F32, scales)?)),
        None if node.opset < 11 => (None, given(1).cloned()),
        None => (given(1), given(2).cloned()),
    };
    let policy = node.string_or("keep_aspect_ratio_policy", "stretch")?;
    let changes = match (scales, given(3)) {
        (Some(scales), None) => from_scales(b, &old, &vector(&scales, old.len())?)?,
        (None, Some(sizes)) => from_sizes(b, &old, &b.sizes(&vector(sizes, old.len())?)?, policy)?,
        _ => bail!(InvalidFile, "it needs either scales or sizes"),
    };
    let roi = match roi.filter(|_| transformation == Transformation::TfCropAndResize) {
        Some(roi) => Some(b.cast(&vector(roi, 2 * old.len())?, DType::F64)?),
        None => None,
    };
    let mut axes = Vec::new();
    for (nth, (new, scale, is_unchanged)) in changes.into_iter().enumerate() {
        let region = match &roi {
            Some(roi) => region(b, roi, [nth, old.len() + nth])?,
            None => None,
        };
        axes.push(Axis {
            index: indices[nth] as i64,
            old: old[nth],
            new,
            scale,
            is_unchanged: region.as_ref().map_or(is_unchanged, |_| Dim::Fixed(0)),
            region,
        });
    }
    axes.retain(|axis| axis.is_unchanged != Dim::Fixed(1));
    axes.sort_by_key(|axis| axis.index);
    Ok(axes)
}

/// Gives `None` if it is known to be the whole axis.
fn region(b: &Builder, roi: &Tensor, places: [usize; 2]) -> Result<Option<[Tensor; 2]>> {
    let [start, end] = places.map(|place| b.index(roi, 0, place as i64));
    let [start, end] = [start?, end?];
    let is_whole =
        b.known_scalar(&start)? == Some(0.0.into()) && b.known_scalar(&end)? == Some(1.0.into());
    Ok((!is_whole).then_some([start, end]))
}

/// An axis's `new`, `scale` and `is_unchanged`.
type Change = (Dim, Scale, Dim);

/// Products are rounded as f32s, as in ONNX Runtime, so that 0.7 of 10 is 7.
fn from_scales(b: &Builder, old: &[Dim], scales: &Tensor) -> Result<Vec<Change>> {
    let scales = b.cast(scales, DType::F32)?;
    if let Some(factors) = b.known_floats(&scales)? {
        let change = |(&old, factor): (&Dim, f64)| {
            ensure!(
                factor > 0.0 && factor.is_finite(),
                InvalidAttribute,
                "scales must be positive and finite"
            );
            let new = if factor.fract() == 0.0 {
                b.size_mul(old, factor as i64)?
            } else if is_short(factor) {
                let numerator = (factor * FACTOR_DENOMINATOR as f64) as i64;
                b.size_div(b.size_mul(old, numerator)?, FACTOR_DENOMINATOR)?
            } else {
                b.size_scale(old, factor as f32)?
            };
            Ok((
                new,
                Scale::Constant(factor),
                i64::from(factor == 1.0).into(),
            ))
        };
        return old.iter().zip(factors).map(change).collect();
    }
    let products = b.mul(b.cast(&b.size_vector(old)?, DType::F32)?, &scales)?;
    let new = b.sizes(&b.unary(UnaryFn::Floor, &products)?)?;
    let are_one = b.sizes(&b.cast(&b.equal(&scales, 1)?, DType::I64)?)?;
    let wide = b.cast(&scales, DType::F64)?;
    let change = |(nth, (new, is_one))| Ok((new, Scale::Computed(b.index(&wide, 0, nth)?), is_one));
    (0..)
        .zip(new.into_iter().zip(are_one))
        .map(change)
        .collect()
}

fn from_sizes(b: &Builder, old: &[Dim], sizes: &[Dim], policy: &str) -> Result<Vec<Change>> {
    let ratios = sizes.iter().zip(old).map(|(&new, &old)| [new, old]);
    let change =
        |new, ratio: [Dim; 2]| Ok((new, Scale::Ratio(ratio), b.size_equal(ratio[0], ratio[1])?));
    let takes_smallest = match policy {
        "stretch" => return ratios.map(|ratio| change(ratio[0], ratio)).collect(),
        "not_larger" => true,
        "not_smaller" => false,
        other => return Err(unsupported_setting("keep_aspect_ratio_policy", other)),
    };
    let mut chosen = ratios.clone().next().unwrap_or([Dim::Fixed(1); 2]);
    for [new, old] in ratios.skip(1) {
        let [own, other] = [b.size_mul(new, chosen[1])?, b.size_mul(chosen[0], old)?];
        let wins = match takes_smallest {
            true => b.size_less(own, other)?,
            false => b.size_less(other, own)?,
        };
        chosen = [
            b.size_select(wins, new, chosen[0])?,
            b.size_select(wins, old, chosen[1])?,
        ];
    }
    let [numerator, denominator] = chosen;
    let rounded = |&old: &Dim| {
        let doubled = b.size_add(b.size_product(&[old, numerator, 2.into()])?, denominator)?;
        change(b.size_div(doubled, b.size_mul(denominator, 2)?)?, chosen)
    };
    old.iter().map(rounded).collect()
}
