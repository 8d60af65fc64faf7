//! Rotary position embedding, from tables of cosines and sines.

use tenside_core::error::{Result, ensure};
use tenside_graph::Dim;

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[("RotaryEmbedding", One(rotary_embedding))];

/// A cosine and a sine for each pair of elements that is rotated, as `[batch, length, pairs]`.
pub(super) struct Rotation {
    cos: Tensor,
    sin: Tensor,
    /// Whether a pair is two neighbours, rather than one element from each half.
    interleaved: bool,
}

impl Rotation {
    /// With `positions`, the two tables have a row for each position.
    pub(super) fn new(
        b: &Builder,
        tables: [&Tensor; 2],
        positions: Option<&Tensor>,
        interleaved: bool,
    ) -> Result<Self> {
        let [cos, sin] = tables.map(|table| match positions {
            Some(positions) => b.widen(&b.take(table, positions, 0)?),
            None => b.widen(table),
        });
        Ok(Self {
            cos: cos?,
            sin: sin?,
            interleaved,
        })
    }

    /// How many elements of a head it rotates.
    pub(super) fn width(&self, b: &Builder) -> Result<Dim> {
        b.size_mul(self.cos.dim(-1)?, 2)
    }

    /// Rotates the first `width` elements of each head, or all of them if it is `None`. `x` is
    /// `[batch, heads, length, size]`, or else `[batch, length, heads * size]`.
    pub(super) fn apply(
        &self,
        b: &Builder,
        x: &Tensor,
        heads: Dim,
        width: Option<Dim>,
    ) -> Result<Tensor> {
        if x.rank() == 4 {
            return self.rotate_heads(b, x, 1, width);
        }
        let [batch, length, all] = x.dims()?;
        ensure!(
            !matches!(heads, Dim::Fixed(..=0)),
            InvalidAttribute,
            "{x} needs a positive num_heads"
        );
        let split = b.reshape(x, &[batch, length, heads, b.size_div(all, heads)?])?;
        b.reshape(&self.rotate_heads(b, &split, 2, width)?, x.shape())
    }

    fn rotate_heads(
        &self,
        b: &Builder,
        x: &Tensor,
        head_axis: i64,
        width: Option<Dim>,
    ) -> Result<Tensor> {
        let size = x.dim(3)?;
        let width = width.unwrap_or(size);
        let pairs = b.size_div(width, 2)?;
        let (split, member_axis) = match self.interleaved {
            true => ([pairs, 2.into()], 4),
            false => ([2.into(), pairs], 3),
        };
        let part = b.narrow(x, 3, 0, width)?;
        let members = b.reshape(&part, &[&x.shape()[..3], &split].concat())?;
        let [first, second] = [0, 1].map(|nth| b.widen(&b.index(&members, member_axis, nth)?));
        let [cos, sin] = [&self.cos, &self.sin].map(|wave| {
            let [batch, length, _] = wave.dims()?;
            b.unsqueeze(&b.reshape(wave, &[batch, length, pairs])?, &[head_axis])
        });
        let [first, second, cos, sin] = [first?, second?, cos?, sin?];
        let real = b.sub(b.mul(&first, &cos)?, b.mul(&second, &sin)?)?;
        let imaginary = b.add(b.mul(first, sin)?, b.mul(second, cos)?)?;
        let rotated = [b.cast(&real, x.dtype())?, b.cast(&imaginary, x.dtype())?];
        let rotated = b.reshape(&b.stack(&rotated, member_axis)?, part.shape())?;
        if width == size {
            return Ok(rotated);
        }
        let rest = b.narrow(x, 3, width, b.size_sub(size, width)?)?;
        b.reshape(&b.concat(&[rotated, rest], 3)?, x.shape())
    }
}

/// The attribute `rotary_embedding_dim`, unless it stands for whole heads.
pub(super) fn rotated_width(node: &Node) -> Result<Option<Dim>> {
    let width = node.int_or("rotary_embedding_dim", 0)?;
    ensure!(
        width >= 0 && width % 2 == 0,
        InvalidAttribute,
        "rotary_embedding_dim = {width} must be even, and not negative"
    );
    Ok((width != 0).then_some(width.into()))
}

fn rotary_embedding(b: &Builder, node: &Node) -> Result<Tensor> {
    let tables = [node.input(1)?, node.input(2)?];
    let interleaved = node.flag("interleaved", false)?;
    let rotation = Rotation::new(b, tables, node.optional(3), interleaved)?;
    let heads = node.int_or("num_heads", 0)?.into();
    rotation.apply(b, node.input(0)?, heads, rotated_width(node)?)
}
