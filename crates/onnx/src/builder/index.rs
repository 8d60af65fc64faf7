//! Ops that read or write elements by index. A negative index counts from the end, and one that is
//! out of range fails the run.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::ScatterMode;
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use super::state::Builder;
use super::tensor::{Source, Tensor};

impl Builder<'_> {
    /// Replaces an axis by the shape of `indices`, as `numpy.take` does.
    pub(crate) fn take(&self, x: &Tensor, indices: &Tensor, axis: i64) -> Result<Tensor> {
        let index = x.axis(axis)?;
        if let (Source::Sizes(sizes), 1) = (x.source(), x.rank())
            && self.tracked_sizes(&[x, indices])?.is_some()
            && let Some(places) = self.known_ints(indices)?
        {
            let len = sizes.len() as i64;
            if places.iter().all(|place| (-len..len).contains(place)) {
                let picked = places.iter().map(|at| sizes[at.rem_euclid(len) as usize]);
                return self.tensor_of_sizes(x.dtype(), indices.shape().to_vec(), picked.collect());
            }
        }
        // One known index needs only a view.
        if indices.rank() == 0
            && let Some([only]) = self.known_ints(indices)?.as_deref()
            && (x.shape()[index].fixed()).is_some_and(|len| (-len..len).contains(only))
        {
            return self.index(x, axis, *only);
        }
        let shape = [
            &x.shape()[..index],
            indices.shape(),
            &x.shape()[index + 1..],
        ];
        let take = ops::Take {
            input: self.value(x)?,
            indices: self.value(indices)?,
            axis,
            dtype: Some(x.dtype()),
        };
        self.emit(take, x.dtype(), shape.concat())
    }

    /// As `numpy.take_along_axis`: on the other axes, the two broadcast.
    pub(crate) fn take_along(&self, x: &Tensor, indices: &Tensor, axis: i64) -> Result<Tensor> {
        ensure!(
            x.rank() == indices.rank(),
            InvalidShape,
            "the indices {indices} must have the rank of {x}"
        );
        let mut others = x.shape().to_vec();
        others[x.axis(axis)?] = Dim::Fixed(1);
        let take = ops::TakeAlongAxis {
            input: self.value(x)?,
            indices: self.value(indices)?,
            axis,
        };
        self.emit(
            take,
            x.dtype(),
            self.broadcast_shapes(&others, indices.shape())?,
        )
    }

    /// `x` with elements changed, as `numpy.put_along_axis` would change them. On the other axes, the
    /// indices and the updates broadcast to `x`.
    pub(crate) fn scatter(
        &self,
        x: &Tensor,
        indices: &Tensor,
        updates: &Tensor,
        axis: i64,
        mode: ScatterMode,
    ) -> Result<Tensor> {
        let scatter = ops::Scatter {
            input: self.value(x)?,
            indices: self.value(indices)?,
            updates: self.value(updates)?,
            axis,
            mode,
        };
        self.emit_like(scatter, x)
    }

    /// A vector with the rank of `like`, so that it broadcasts along every axis but this one.
    pub(crate) fn along_axis_of(
        &self,
        vector: &Tensor,
        like: &Tensor,
        axis: i64,
    ) -> Result<Tensor> {
        let mut shape = vec![Dim::Fixed(1); like.rank()];
        [shape[like.axis(axis)?]] = vector.dims()?;
        self.reshape(vector, &shape)
    }

    /// The i64 index of each element of `x` on one axis. It broadcasts to `x`.
    pub(crate) fn positions(&self, x: &Tensor, axis: i64) -> Result<Tensor> {
        self.along_axis_of(&self.arange(DType::I64, x.dim(axis)?)?, x, axis)
    }

    /// The indices of the elements that are not zero, as `i64[count, rank]`.
    pub(crate) fn nonzero(&self, x: &Tensor) -> Result<Tensor> {
        let mask = self.cast(x, DType::Bool)?;
        let axes: Vec<_> = (0..x.rank() as i64).collect();
        let count = self.size(&self.sum(&self.cast(&mask, DType::I64)?, &axes, false)?)?;
        let mask = self.value(&mask)?;
        let shape = [count, Dim::Fixed(x.rank() as i64)];
        self.emit(ops::TrueIndices { mask, count }, DType::I64, shape)
    }
}
