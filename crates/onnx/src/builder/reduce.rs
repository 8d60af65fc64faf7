//! Reductions, and the matrix product.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::ReduceKind;
use tenside_core::tensor::{DType, Kind, Shape};
use tenside_graph::{Dim, Value, ops};

use super::state::Builder;
use super::tensor::{Source, Tensor};

/// The dtype in which Tenside gives a sum or a product.
pub(crate) fn total_dtype(dtype: DType) -> DType {
    match dtype.kind() {
        Kind::Bool | Kind::Signed => DType::I64,
        Kind::Unsigned => DType::U64,
        _ => dtype,
    }
}

impl Builder<'_> {
    /// Reduces these axes, which may be none. A sum or a product keeps the dtype. An extreme over an
    /// empty axis fails the run. The op's axes count from the end.
    pub(crate) fn reduce(
        &self,
        kind: ReduceKind,
        x: &Tensor,
        axes: &[i64],
        keepdims: bool,
    ) -> Result<Tensor> {
        use ReduceKind::*;
        if axes.is_empty() {
            return self.reduce(kind, &self.unsqueeze(x, &[-1])?, &[-1], false);
        }
        let mut reduced = Shape::axes_of_rank(axes.iter().copied(), x.rank())?;
        reduced.sort_unstable();
        let length = |(axis, &len)| match reduced.contains(&axis) {
            true => keepdims.then_some(Dim::Fixed(1)),
            false => Some(len),
        };
        let shape: Vec<_> = x.shape().iter().enumerate().filter_map(length).collect();
        if let (Prod, Source::Sizes(sizes), 1) = (kind, x.source(), x.rank()) {
            return self.tensor_of_sizes(x.dtype(), shape, vec![self.size_product(sizes)?]);
        }
        let from_end = |&axis: &usize| axis as i64 - x.rank() as i64;
        let reduce = ops::Reduce {
            kind,
            input: self.value(x)?,
            axes: reduced.iter().map(from_end).collect(),
            keepdims,
        };
        match kind {
            Sum | Prod => self.cast(
                &self.emit(reduce, total_dtype(x.dtype()), shape)?,
                x.dtype(),
            ),
            ArgMax | ArgMin => self.emit(reduce, DType::I64, shape),
            Any | All => self.emit(reduce, DType::Bool, shape),
            _ => self.emit(reduce, x.dtype(), shape),
        }
    }

    pub(crate) fn sum(&self, x: &Tensor, axes: &[i64], keepdims: bool) -> Result<Tensor> {
        self.reduce(ReduceKind::Sum, x, axes, keepdims)
    }

    pub(crate) fn mean(&self, x: &Tensor, axes: &[i64], keepdims: bool) -> Result<Tensor> {
        self.reduce(ReduceKind::Mean, x, axes, keepdims)
    }

    /// Running sums, which keep the dtype.
    pub(crate) fn cumulative_sum(&self, x: &Tensor, axis: i64) -> Result<Tensor> {
        let input = self.value(x)?;
        let scan = ops::CumulativeSum { input, axis };
        let sums = self.emit(scan, total_dtype(x.dtype()), x.shape().to_vec())?;
        self.cast(&sums, x.dtype())
    }

    /// The op's axis counts from the end.
    pub(crate) fn softmax(&self, x: &Tensor, axis: i64, log: bool) -> Result<Tensor> {
        let softmax = ops::Softmax {
            input: self.value(x)?,
            axis: x.axis(axis)? as i64 - x.rank() as i64,
            log,
        };
        self.emit_like(softmax, x)
    }

    pub(crate) fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.linear(a, b, None, a.dtype())
    }

    /// `a @ b + bias` by NumPy's rules, as `dtype`. The bias broadcasts to the product's shape.
    pub(crate) fn linear(
        &self,
        a: &Tensor,
        b: &Tensor,
        bias: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Tensor> {
        let depths = [a.dim(-1)?, b.dim(if b.rank() == 1 { 0 } else { -2 })?];
        ensure!(
            !matches!(depths, [Dim::Fixed(left), Dim::Fixed(right)] if left != right),
            InvalidShape,
            "{a} and {b} cannot be multiplied"
        );
        let batch = |x: &Tensor| x.shape()[..x.rank().saturating_sub(2)].to_vec();
        let mut shape = self.broadcast_shapes(&batch(a), &batch(b))?;
        shape.extend(a.dim(-2).ok());
        if b.rank() > 1 {
            shape.push(b.dim(-1)?);
        }
        let matmul = ops::Matmul {
            a: self.value(a)?,
            b: self.value(b)?,
            transpose_a: false,
            transpose_b: false,
            bias: self.optional_value(bias)?,
            b_scales: self.unit_scales(a, b, -1)?,
            dtype: ([a.dtype(), b.dtype()] != [dtype; 2] || dtype == DType::I8).then_some(dtype),
            fast: false,
        };
        self.emit(matmul, dtype, shape)
    }

    /// Where a float input meets i8 weights, the scales that leave those as they are: a 1 for each
    /// output channel, which lie along `axis`.
    pub(crate) fn unit_scales(
        &self,
        x: &Tensor,
        weights: &Tensor,
        axis: i64,
    ) -> Result<Option<Value>> {
        if !x.dtype().is_float() || weights.dtype() != DType::I8 {
            return Ok(None);
        }
        let channels = match weights.rank() {
            1 => Dim::Fixed(1),
            _ => weights.dim(axis)?,
        };
        self.value(&self.full(DType::F32, &[channels], 1)?)
            .map(Some)
    }
}
