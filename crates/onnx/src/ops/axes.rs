//! Axes that are an op's input. Usually they are constants. If they are not, they become sizes, and
//! the op works on all axes at once in a way that those sizes steer.

use tenside_core::error::Result;
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Dim;

use crate::builder::{Builder, Tensor};
use crate::node::Node;

/// Axes of a tensor, counted from its start.
pub(super) struct Axes {
    indices: Vec<Dim>,
    rank: usize,
}

impl Axes {
    pub(super) fn new(axes: &[i64], rank: usize) -> Result<Self> {
        let indices = Shape::axes_of_rank(axes.iter().copied(), rank)?;
        let indices = indices.iter().map(|&axis| Dim::Fixed(axis as i64));
        Ok(Self {
            indices: indices.collect(),
            rank,
        })
    }

    pub(super) fn first(count: usize, rank: usize) -> Result<Self> {
        Self::new(&(0..count as i64).collect::<Vec<_>>(), rank)
    }

    pub(super) fn from_tensor(b: &Builder, axes: &Tensor, rank: usize) -> Result<Self> {
        if let Some(known) = b.known_ints(axes)? {
            return Self::new(&known, rank);
        }
        // Looking them up refuses one that is out of range, and resolves a negative one.
        let from_start = b.take(&b.arange(DType::I64, rank as i64)?, axes, 0)?;
        Shape::check_rank(axes.fixed_count().unwrap_or(0) as usize)?;
        let indices = b.sizes(&from_start)?;
        Ok(Self { indices, rank })
    }

    /// The attribute `axes`, or else the input that took its place in later opsets.
    pub(super) fn of(b: &Builder, node: &Node, input: usize, rank: usize) -> Result<Option<Self>> {
        match node.ints("axes")? {
            Some(axes) => Self::new(axes, rank).map(Some),
            None => (node.optional(input))
                .map(|axes| Self::from_tensor(b, axes, rank))
                .transpose(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.indices.len()
    }

    pub(super) fn known(&self) -> Option<Vec<i64>> {
        self.indices.iter().map(|axis| axis.fixed()).collect()
    }

    /// A size for each of the tensor's axes: `given[i]` for the ith of these, and else `default`.
    pub(super) fn spread(&self, b: &Builder, given: &[Dim], default: &[Dim]) -> Result<Vec<Dim>> {
        let of_axis = |(axis, &default): (i64, &Dim)| {
            let mut listed = self.indices.iter().zip(given);
            listed.try_fold(default, |otherwise, (&index, &size)| {
                b.size_select(b.size_equal(index, axis)?, size, otherwise)
            })
        };
        (0..).zip(default).map(of_axis).collect()
    }

    /// For each of the tensor's axes, 1 if it is among these, and else 0.
    pub(super) fn flags(&self, b: &Builder) -> Result<Vec<Dim>> {
        let ones = vec![Dim::Fixed(1); self.len()];
        self.spread(b, &ones, &vec![Dim::Fixed(0); self.rank])
    }

    /// For each of the tensor's axes, how many before it are not among these.
    fn others_before(&self, b: &Builder) -> Result<Vec<Dim>> {
        let mut counts = vec![Dim::Fixed(0)];
        for flag in self.flags(b)? {
            counts.push(b.size_add(counts[counts.len() - 1], b.size_sub(1, flag)?)?);
        }
        Ok(counts)
    }

    /// The shape without these axes.
    pub(super) fn drop_from(&self, b: &Builder, shape: &[Dim]) -> Result<Vec<Dim>> {
        let places = self.others_before(b)?;
        // Of the axes that would land on one place, the last is the one that is kept.
        let length = |place: usize| {
            let mut candidates = places.iter().zip(shape);
            candidates.try_fold(Dim::Fixed(1), |otherwise, (&own, &len)| {
                b.size_select(b.size_equal(own, place as i64)?, len, otherwise)
            })
        };
        (0..self.rank.saturating_sub(self.len()))
            .map(length)
            .collect()
    }

    /// The shape with a 1 at each of these axes, which are the result's.
    pub(super) fn insert_into(&self, b: &Builder, shape: &[Dim]) -> Result<Vec<Dim>> {
        let length = |(flag, place): (Dim, Dim)| {
            let mut candidates = (0..).zip(shape);
            let len = candidates.try_fold(Dim::Fixed(1), |otherwise, (axis, &len): (i64, _)| {
                b.size_select(b.size_equal(place, axis)?, len, otherwise)
            })?;
            b.size_select(flag, 1, len)
        };
        let flags = self.flags(b)?.into_iter();
        flags.zip(self.others_before(b)?).map(length).collect()
    }

    /// The product of the lengths before the first of these axes, its length, and the product of
    /// those after it.
    pub(super) fn around(&self, b: &Builder, shape: &[Dim]) -> Result<[Dim; 3]> {
        let mut parts = [Dim::Fixed(1); 3];
        for (axis, &len) in (0..).zip(shape) {
            let own = self.indices[0];
            let sides = [
                b.size_less(Dim::Fixed(axis), own)?,
                b.size_equal(axis, own)?,
                b.size_less(own, axis)?,
            ];
            for (part, is_on_side) in parts.iter_mut().zip(sides) {
                *part = b.size_mul(*part, b.size_select(is_on_side, len, 1)?)?;
            }
        }
        Ok(parts)
    }
}
