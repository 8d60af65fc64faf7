//! Linear quantisation, in which a code stands for `(code - zero_point) * scale`.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{ReduceKind, UnaryFn};
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Dim;
use tenside_graph::ops::{self, Border, PadMode};

use super::reduce::extreme;
use crate::builder::{Builder, Quantized, Tensor, known_shape};
use crate::node::Node;

/// 8-bit integers, and what is subtracted from them.
#[derive(Clone, Copy)]
pub(super) struct Codes<'t> {
    pub(super) codes: &'t Tensor,
    pub(super) zero_point: Option<&'t Tensor>,
}

impl<'t> Codes<'t> {
    pub(super) fn new(codes: &'t Tensor, zero_point: Option<&'t Tensor>) -> Result<Self> {
        ensure!(
            matches!(codes.dtype(), DType::I8 | DType::U8)
                && zero_point.is_none_or(|own| own.dtype() == codes.dtype()),
            InvalidDtype,
            "{codes} and its zero point must both be of i8, or both of u8"
        );
        Ok(Self { codes, zero_point })
    }

    /// From two of a node's inputs, of which the second is optional.
    pub(super) fn of(node: &'t Node, codes: usize, zero_point: usize) -> Result<Self> {
        Self::new(node.input(codes)?, node.optional(zero_point))
    }
}

/// Both broadcast to the codes.
pub(super) struct Quantization {
    pub(super) scale: Tensor,
    pub(super) zero_point: Option<Tensor>,
}

impl Quantization {
    /// From the node's input `first`, which is the scale, and the one after it.
    pub(super) fn of(node: &Node, first: usize) -> Result<Self> {
        Ok(Self {
            scale: node.input(first)?.clone(),
            zero_point: node.optional(first + 1).cloned(),
        })
    }

    /// As [`Self::of`], where each must have one element.
    pub(super) fn per_tensor(b: &Builder, node: &Node, first: usize) -> Result<Self> {
        Self::of(node, first)?.map(|x| b.reshape(x, &[]))
    }

    /// The u8 codes of `x` that span its elements and zero, and how they are quantised.
    pub(super) fn dynamic(b: &Builder, x: &Tensor) -> Result<(Tensor, Self)> {
        if !b.is_for_cpu() || x.dtype() != DType::F32 {
            let quantization = Self::spanning(b, x)?;
            return Ok((quantization.quantize(b, x, DType::U8)?, quantization));
        }
        let types = vec![
            (DType::U8, known_shape(x.shape())),
            (DType::F32, Vec::new()),
            (DType::U8, Vec::new()),
        ];
        let results = b.emit_all(ops::DynamicQuantize { input: b.value(x)? }, types)?;
        let quantization = Self {
            scale: results[1].clone(),
            zero_point: Some(results[2].clone()),
        };
        Ok((results[0].clone(), quantization))
    }

    /// The one whose u8 codes span the elements of `x`, and zero.
    fn spanning(b: &Builder, x: &Tensor) -> Result<Self> {
        // An axis that may be empty is padded, so the others are reduced first.
        let is_never_empty = |&axis: &i64| matches!(x.dim(axis), Ok(Dim::Fixed(1..)));
        let first_axes: Vec<_> = (0..x.rank() as i64).filter(is_never_empty).collect();
        let [low, high] = [ReduceKind::Min, ReduceKind::Max].map(|kind| {
            let rest = b.flatten(&b.reduce(kind, x, &first_axes, false)?)?;
            b.reshape(&extreme(b, kind, &rest, &[0])?, &[])
        });
        let low = b.minimum(low?, 0)?;
        let span = b.sub(b.maximum(high?, 0)?, &low)?;
        let scale = b.select(&b.equal(&span, 0)?, 1, b.div(&span, 255)?)?;
        let zero_point = b.unary(UnaryFn::Round, &b.sub(0, b.div(low, &scale)?)?)?;
        Ok(Self {
            scale,
            zero_point: Some(b.cast(&zero_point, DType::U8)?),
        })
    }

    /// Changes the scale and the zero point in the same way.
    pub(super) fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            scale: change(&self.scale)?,
            zero_point: self.zero_point.as_ref().map(change).transpose()?,
        })
    }

    /// The numbers that the codes stand for, in f32.
    pub(super) fn dequantize(&self, b: &Builder, codes: &Tensor) -> Result<Tensor> {
        b.dequantize(Quantized {
            codes: codes.clone(),
            scale: self.scale.clone(),
            zero_point: unless_zero(b, self.zero_point.as_ref())?.cloned(),
        })
    }

    /// The nearest codes, for an integer dtype.
    pub(super) fn quantize(&self, b: &Builder, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.codes_of(b, &b.div(x, b.cast(&self.scale, x.dtype())?)?, dtype)
    }

    /// The nearest codes to floats that have been divided by the scale.
    pub(super) fn codes_of(&self, b: &Builder, steps: &Tensor, dtype: DType) -> Result<Tensor> {
        let rounded = b.unary(UnaryFn::Round, &b.widen(steps)?)?;
        // The conversion saturates.
        b.cast(&self.plus_zero_point(b, rounded)?, dtype)
    }

    pub(super) fn plus_zero_point(&self, b: &Builder, steps: Tensor) -> Result<Tensor> {
        match unless_zero(b, self.zero_point.as_ref())? {
            Some(zero_point) => b.add(&steps, b.cast(zero_point, steps.dtype())?),
            None => Ok(steps),
        }
    }

    /// Applies `function` to `x`, where each `block_len` elements of an axis share a scale. The
    /// function sees that axis as two: the blocks, and the elements of each.
    pub(super) fn in_blocks(
        &self,
        b: &Builder,
        x: &Tensor,
        axis: i64,
        block_len: i64,
        function: impl FnOnce(&Self, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        ensure!(
            block_len > 0,
            InvalidAttribute,
            "block_size must be positive"
        );
        let (outer, rest) = x.shape().split_at(x.axis(axis)?);
        let len = rest[0];
        let shape = |middle: &[Dim]| [outer, middle, &rest[1..]].concat();
        let blocks = b.size_div_ceil(len, block_len)?;
        let block_len = b.size_min(block_len, len)?;
        let padded_len = b.size_mul(blocks, block_len)?;
        let missing = Border {
            axis,
            before: Dim::Fixed(0),
            after: b.size_sub(padded_len, len)?,
        };
        let plain = match x.dtype().is_plain() {
            true => x.clone(),
            false => b.widen(x)?,
        };
        let padded = b.pad(&plain, vec![missing], PadMode::Constant, 0)?;
        let each = self.map(|own| b.reshape(own, &shape(&[blocks, 1.into()])))?;
        let results = function(&each, &b.reshape(&padded, &shape(&[blocks, block_len]))?)?;
        b.narrow(&b.reshape(&results, &shape(&[padded_len]))?, axis, 0, len)
    }
}

/// Whether a bool tensor is a constant that is false everywhere.
pub(super) fn is_never_true(b: &Builder, x: &Tensor) -> Result<bool> {
    if x.as_constant().is_none() {
        return Ok(false);
    }
    let any = b.reduce(ReduceKind::Any, &b.flatten(x)?, &[0], false)?;
    Ok(b.known_scalar(&any)? == Some(0.into()))
}

/// Drops a zero point that is a constant of zeros.
pub(super) fn unless_zero<'t>(b: &Builder, x: Option<&'t Tensor>) -> Result<Option<&'t Tensor>> {
    match x {
        Some(x) if x.as_constant().is_some() && is_never_true(b, &b.cast(x, DType::Bool)?)? => {
            Ok(None)
        }
        _ => Ok(x),
    }
}

/// `codes - zero_point`, in `dtype`.
pub(super) fn centered(
    b: &Builder,
    codes: &Tensor,
    zero_point: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let wide = b.cast(codes, dtype)?;
    match unless_zero(b, zero_point)? {
        Some(zero_point) => b.sub(wide, b.cast(zero_point, dtype)?),
        None => Ok(wide),
    }
}

/// Lines a scale or a zero point up with an axis of a tensor of this rank, unless it has one element.
pub(super) fn along_axis(b: &Builder, own: &Tensor, rank: usize, axis: i64) -> Result<Tensor> {
    if own.fixed_count() == Some(1) {
        return b.reshape(own, &[]);
    }
    let mut shape = vec![Dim::Fixed(1); rank];
    [shape[Shape::axis_of_rank(axis, rank)?]] = own.dims()?;
    b.reshape(own, &shape)
}
