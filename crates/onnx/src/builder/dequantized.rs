//! Floats that remember the 8-bit codes that they were dequantised from.
//!
//! A product of two such tensors reads the codes. So weights are dequantised only once another op
//! needs their numbers, which take four times the memory.

use std::cell::OnceCell;
use std::rc::Rc;

use tenside_core::error::Result;
use tenside_core::tensor::DType;

use super::state::Builder;
use super::tensor::{Dequantized, Quantized, Source, Tensor};

impl Builder<'_> {
    /// `(codes - zero_point) * scale`, in f32.
    pub(crate) fn dequantize(&self, quantized: Quantized) -> Result<Tensor> {
        let Quantized {
            codes,
            scale,
            zero_point,
        } = &quantized;
        let is_scalar_or_aligned = |own: &Tensor| {
            let mut lens = own.shape().iter().zip(codes.shape());
            own.rank() == 0
                || own.rank() == codes.rank()
                    && lens.all(|(&own, &len)| own == 1.into() || own == len)
        };
        let may_be_multiplied = self.is_for_cpu()
            && matches!(codes.dtype(), DType::I8 | DType::U8)
            && scale.dtype() == DType::F32
            && zero_point.iter().all(|own| own.dtype() == codes.dtype())
            && zero_point.iter().chain([scale]).all(is_scalar_or_aligned);
        if !may_be_multiplied {
            return self.numbers_of(&quantized);
        }
        let is_constant = |own: &Tensor| own.as_constant().is_some();
        let is_weight = codes.rank() >= 2
            && codes.fixed_count() > Some(1)
            && zero_point.iter().chain([codes, scale]).all(is_constant);
        let shape = codes.shape().to_vec();
        if !is_weight {
            return Ok(self.numbers_of(&quantized)?.with_codes(quantized));
        }
        let weights = Dequantized {
            quantized,
            numbers: OnceCell::new(),
        };
        let source = Source::Dequantized {
            weights: Rc::new(weights),
            is_transposed: false,
        };
        Ok(Tensor::new(DType::F32, shape, source))
    }

    /// What `x` was dequantised from. The scale and the zero point are scalars, or have its rank.
    pub(crate) fn codes_of(&self, x: &Tensor) -> Result<Option<Quantized>> {
        let Source::Dequantized {
            weights,
            is_transposed,
        } = x.source()
        else {
            return Ok(x.codes().cloned());
        };
        let turn = |own: &Tensor| match *is_transposed && own.rank() == 2 {
            true => self.transpose(own, &[1, 0]),
            false => Ok(own.clone()),
        };
        let stored = &weights.quantized;
        Ok(Some(Quantized {
            codes: turn(&stored.codes)?,
            scale: turn(&stored.scale)?,
            zero_point: stored.zero_point.as_ref().map(turn).transpose()?,
        }))
    }

    /// Dequantises weights, unless that has been done before.
    pub(super) fn numbers_of_weights(&self, weights: &Dequantized) -> Result<Tensor> {
        if let Some(numbers) = weights.numbers.get() {
            return Ok(numbers.clone());
        }
        let numbers = self.numbers_of(&weights.quantized)?;
        // What was not folded may belong to a subgraph.
        if numbers.as_constant().is_some() {
            weights.numbers.get_or_init(|| numbers.clone());
        }
        Ok(numbers)
    }

    fn numbers_of(&self, quantized: &Quantized) -> Result<Tensor> {
        let mut steps = self.cast(&quantized.codes, DType::F32)?;
        if let Some(zero_point) = &quantized.zero_point {
            steps = self.sub(steps, self.cast(zero_point, DType::F32)?)?;
        }
        self.mul(steps, self.cast(&quantized.scale, DType::F32)?)
    }
}
