//! Scaled dot-product attention, which the attention ops of every domain come down to.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{ReduceKind, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use crate::builder::{Builder, Tensor};

/// `[batch, length, heads * size]` as `[batch, heads, length, size]`.
pub(super) fn split_heads(b: &Builder, x: &Tensor, heads: i64) -> Result<Tensor> {
    let [batch, length, width] = x.dims()?;
    ensure!(
        heads > 0 && width.fixed().is_none_or(|width| width % heads == 0),
        InvalidAttribute,
        "{x} does not fall into {heads} heads"
    );
    let shape = [batch, length, heads.into(), b.size_div(width, heads)?];
    b.transpose(&b.reshape(x, &shape)?, &[0, 2, 1, 3])
}

/// The inverse of [`split_heads`].
pub(super) fn pack_heads(b: &Builder, x: &Tensor) -> Result<Tensor> {
    let [batch, heads, length, size] = x.dims()?;
    let shape = [batch, length, b.size_mul(heads, size)?];
    b.reshape(&b.transpose(x, &[0, 2, 1, 3])?, &shape)
}

/// Masks broadcast to the scores, which are `[batch, heads, queries, keys]`.
pub(super) struct Attention {
    query: Tensor,
    pub(super) key: Tensor,
    pub(super) value: Tensor,
    /// The same three with packed heads, from which the op can write a packed result.
    packed: Option<[Tensor; 3]>,
    pub(super) scale: Option<f64>,
    /// Scores are squashed to within this of zero, unless it is 0.
    pub(super) softcap: f64,
    /// Query `i` sees the keys up to `i` plus this.
    pub(super) causal_offset: Option<Dim>,
    /// Whether to compute in f64, whatever the operands are.
    pub(super) in_f64: bool,
    bias: Option<Tensor>,
    visible: Option<Tensor>,
}

impl Attention {
    /// From a query, a key and a value that are `[batch, heads, length, size]`.
    pub(super) fn new(operands: [Tensor; 3]) -> Result<Self> {
        for x in &operands {
            x.dims::<4>()?;
            ensure!(x.dtype().is_float(), InvalidDtype, "{x} must be of floats");
        }
        let [query, key, value] = operands;
        Ok(Self {
            query,
            key,
            value,
            packed: None,
            scale: None,
            softcap: 0.0,
            causal_offset: None,
            in_f64: false,
            bias: None,
            visible: None,
        })
    }

    /// From a query, a key and a value that are `[batch, length, heads * size]`.
    pub(super) fn from_packed(
        b: &Builder,
        operands: [Tensor; 3],
        heads: i64,
        key_heads: i64,
    ) -> Result<Self> {
        let split = [
            split_heads(b, &operands[0], heads)?,
            split_heads(b, &operands[1], key_heads)?,
            split_heads(b, &operands[2], key_heads)?,
        ];
        // The op works the number of key heads out from the widths.
        let sizes_agree = split[0].shape()[3] == split[1].shape()[3];
        Ok(Self {
            packed: sizes_agree.then_some(operands),
            ..Self::new(split)?
        })
    }

    pub(super) fn batch(&self) -> Dim {
        self.query.shape()[0]
    }

    pub(super) fn query_count(&self) -> Dim {
        self.query.shape()[2]
    }

    pub(super) fn key_count(&self) -> Dim {
        self.key.shape()[2]
    }

    /// Puts earlier keys and values before its own, and gives how many there are.
    pub(super) fn prepend(&mut self, b: &Builder, past: [Option<&Tensor>; 2]) -> Result<Dim> {
        let [Some(key), Some(value)] = past else {
            ensure!(
                past.iter().all(Option::is_none),
                InvalidFile,
                "past keys and past values must be given together"
            );
            return Ok(Dim::Fixed(0));
        };
        self.key = b.concat(&[key.clone(), self.key.clone()], 2)?;
        self.value = b.concat(&[value.clone(), self.value.clone()], 2)?;
        self.packed = None;
        key.dim(2)
    }

    pub(super) fn add_bias(&mut self, b: &Builder, bias: &Tensor) -> Result<()> {
        self.bias = Some(match &self.bias {
            Some(earlier) => b.add(b.widen(earlier)?, b.widen(bias)?)?,
            None => bias.clone(),
        });
        Ok(())
    }

    /// Hides the keys for which `visible` is false.
    pub(super) fn restrict(&mut self, b: &Builder, visible: Tensor) -> Result<()> {
        self.visible = Some(match &self.visible {
            Some(earlier) => b.and(earlier, visible)?,
            None => visible,
        });
        Ok(())
    }

    /// The i64 index of each key.
    pub(super) fn key_positions(&self, b: &Builder) -> Result<Tensor> {
        b.arange(DType::I64, self.key_count())
    }

    /// The i64 index of each query, as a column.
    pub(super) fn query_positions(&self, b: &Builder) -> Result<Tensor> {
        b.unsqueeze(&b.arange(DType::I64, self.query_count())?, &[1])
    }

    /// One mask for the bias, the hidden keys and, if it is given, a causal offset.
    fn mask(&self, b: &Builder, causal_offset: Option<Dim>) -> Result<Option<Tensor>> {
        let mut visible = self.visible.clone();
        if let Some(offset) = causal_offset {
            let last = b.add(self.query_positions(b)?, offset)?;
            let causal = b.less_equal(self.key_positions(b)?, last)?;
            visible = Some(visible.map_or(Ok(causal.clone()), |other| b.and(other, causal))?);
        }
        match (visible, &self.bias) {
            (Some(visible), Some(bias)) => b.select(&visible, bias, f64::NEG_INFINITY).map(Some),
            (visible, bias) => Ok(visible.or(bias.clone())),
        }
    }

    /// The result, as `[batch, heads, queries, size]`.
    pub(super) fn output(&self, b: &Builder) -> Result<Tensor> {
        if self.softcap != 0.0 {
            return self.output_of(b, &self.stages(b)?[3]);
        }
        let shape = [&self.query.shape()[..3], &self.value.shape()[3..]].concat();
        self.fused(b, [&self.query, &self.key, &self.value], 0, shape)
    }

    /// The result, as `[batch, queries, heads * size]`.
    pub(super) fn packed_output(&self, b: &Builder) -> Result<Tensor> {
        let Some(packed) = self.packed.as_ref().filter(|_| self.softcap == 0.0) else {
            return pack_heads(b, &self.output(b)?);
        };
        let heads = self.query.fixed_dim(1)?;
        let width = b.size_mul(heads, self.value.dim(3)?)?;
        let shape = vec![self.batch(), self.query_count(), width];
        self.fused(b, packed.each_ref(), heads, shape)
    }

    fn fused(
        &self,
        b: &Builder,
        operands: [&Tensor; 3],
        heads: i64,
        shape: Vec<Dim>,
    ) -> Result<Tensor> {
        let own = self.query.dtype();
        let dtype = match self.in_f64 || self.value.dtype() != own {
            true => self.compute_dtype(),
            false => own,
        };
        // The op takes an offset that is fixed, or that lines the last query up with the last key.
        let causal = match self.causal_offset {
            Some(Dim::Fixed(offset)) => Some(Some(offset)),
            Some(offset) if b.size_add(offset, self.query_count())? == self.key_count() => {
                Some(None)
            }
            _ => None,
        };
        let mask = self.mask(b, self.causal_offset.filter(|_| causal.is_none()))?;
        let [query, key, value] = operands.map(|x| b.value(&b.cast(x, dtype)?));
        let attention = ops::Attention {
            query: query?,
            key: key?,
            value: value?,
            mask: b.optional_value(mask.as_ref())?,
            heads,
            causal: causal.is_some(),
            causal_offset: causal.flatten(),
            scale: self.scale,
            segments: None,
        };
        b.cast(&b.emit(attention, dtype, shape)?, own)
    }

    fn compute_dtype(&self) -> DType {
        let given = [self.query.dtype(), self.value.dtype()];
        match self.in_f64 || given.contains(&DType::F64) {
            true => DType::F64,
            false => DType::F32,
        }
    }

    /// `left @ right`, where consecutive heads of `left` share one of `right`.
    fn grouped_product(&self, b: &Builder, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let [batch, heads, rows, depth] = left.dims()?;
        let [_, groups, _, columns] = right.dims()?;
        let rows_of_group = b.size_mul(b.size_div(heads, groups)?, rows)?;
        let left = b.reshape(left, &[batch, groups, rows_of_group, depth])?;
        let [left, right] = [&left, right].map(|x| b.cast(x, self.compute_dtype()));
        b.reshape(&b.matmul(&left?, &right?)?, &[batch, heads, rows, columns])
    }

    /// The scaled products of the queries and the keys, in f32 or f64.
    pub(super) fn scores(&self, b: &Builder) -> Result<Tensor> {
        let products = self.grouped_product(b, &self.query, &b.move_axis(&self.key, 2, 3)?)?;
        if let Some(scale) = self.scale {
            return b.mul(products, scale);
        }
        let size = b.cast(&b.size_scalar(self.query.dim(3)?)?, products.dtype())?;
        b.div(products, b.unary(UnaryFn::Sqrt, &size)?)
    }

    /// The scores as they first are, after the soft cap, after the mask, and after softmax.
    pub(super) fn stages(&self, b: &Builder) -> Result<[Tensor; 4]> {
        let scores = self.scores(b)?;
        let capped = match self.softcap {
            0.0 => scores.clone(),
            cap => b.mul(b.unary(UnaryFn::Tanh, &b.div(&scores, cap)?)?, cap)?,
        };
        let mask = self.mask(b, self.causal_offset)?;
        let mask = mask.map(|mask| b.broadcast_to(&mask, scores.shape()));
        let masked = match mask.transpose()? {
            None => capped.clone(),
            Some(mask) if mask.dtype() == DType::Bool => {
                b.select(&mask, &capped, f64::NEG_INFINITY)?
            }
            Some(mask) => b.add(&capped, b.cast(&mask, capped.dtype())?)?,
        };
        let is_seen = b.not_equal(&masked, f64::NEG_INFINITY)?;
        let sees_any = b.reduce(ReduceKind::Any, &is_seen, &[-1], true)?;
        let weights = b.select(&sees_any, b.softmax(&masked, -1, false)?, 0)?;
        Ok([scores, capped, masked, weights])
    }

    /// The result for these weights of the values, as `[batch, heads, queries, size]`.
    pub(super) fn output_of(&self, b: &Builder, weights: &Tensor) -> Result<Tensor> {
        let sums = self.grouped_product(b, weights, &self.value)?;
        b.cast(&sums, self.query.dtype())
    }
}
