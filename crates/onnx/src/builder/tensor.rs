//! A tensor of the graph that is being built, and what is known about it before any run.

use std::cell::OnceCell;
use std::fmt;
use std::rc::Rc;

use tenside_core::error::{Result, error};
use tenside_core::tensor::{self, DType, Shape};
use tenside_graph::{Dim, Value};

/// Its dtype and rank are always known. A clone is cheap, and a constant's elements are freed with
/// the last one, unless the graph reads them.
#[derive(Clone)]
pub(crate) struct Tensor(Rc<Known>);

#[derive(Clone)]
struct Known {
    dtype: DType,
    shape: Vec<Dim>,
    source: Source,
    is_four_bit: bool,
    /// What it was dequantised from, unless the source says that.
    codes: Option<Quantized>,
}

#[derive(Clone)]
pub(super) enum Source {
    /// Kernels compute it in each run.
    Value(Value),
    Constant(tensor::Tensor),
    /// A few integers or bools, in row-major order, that follow from shapes. They need no kernel.
    Sizes(Vec<Dim>),
    /// Weights whose numbers are computed when an op first reads them. Only a matrix is transposed.
    Dequantized {
        weights: Rc<Dequantized>,
        is_transposed: bool,
    },
}

/// Codes that stand for `(codes - zero_point) * scale`.
#[derive(Clone)]
pub(crate) struct Quantized {
    pub(crate) codes: Tensor,
    pub(crate) scale: Tensor,
    pub(crate) zero_point: Option<Tensor>,
}

pub(super) struct Dequantized {
    pub(super) quantized: Quantized,
    pub(super) numbers: OnceCell<Tensor>,
}

/// Weights as an integer product takes them. Those that were u8 have had 128 subtracted.
#[derive(Clone)]
pub(crate) struct PackedCodes {
    pub(crate) weight: Tensor,
    pub(crate) sums: Tensor,
    pub(crate) has_small_weights: bool,
}

impl Tensor {
    pub(super) fn new(dtype: DType, shape: Vec<Dim>, source: Source) -> Self {
        Self(Rc::new(Known {
            dtype,
            shape,
            source,
            is_four_bit: false,
            codes: None,
        }))
    }

    pub(crate) fn from_value(value: Value, dtype: DType, shape: Vec<Dim>) -> Self {
        Self::new(dtype, shape, Source::Value(value))
    }

    pub(crate) fn from_constant(tensor: tensor::Tensor) -> Self {
        let lens = tensor.layout.shape().iter();
        let shape = lens.map(|&len| Dim::Fixed(len as i64)).collect();
        Self::new(tensor.dtype, shape, Source::Constant(tensor))
    }

    /// Marks an i8 or u8 tensor as one that the model sees as 4-bit integers.
    pub(crate) fn into_four_bit(self) -> Self {
        Self(Rc::new(Known {
            is_four_bit: true,
            ..Rc::unwrap_or_clone(self.0)
        }))
    }

    pub(super) fn with_codes(self, codes: Quantized) -> Self {
        Self(Rc::new(Known {
            codes: Some(codes),
            ..Rc::unwrap_or_clone(self.0)
        }))
    }

    pub(super) fn codes(&self) -> Option<&Quantized> {
        self.0.codes.as_ref()
    }

    pub(crate) fn is_four_bit(&self) -> bool {
        self.0.is_four_bit
    }

    pub(super) fn source(&self) -> &Source {
        &self.0.source
    }

    /// Is `None` unless kernels compute it.
    pub(crate) fn as_value(&self) -> Option<Value> {
        match self.source() {
            Source::Value(value) => Some(*value),
            _ => None,
        }
    }

    /// The values of the graph that its elements and its lengths are.
    pub(crate) fn values(&self) -> impl Iterator<Item = Value> {
        let elements = match self.source() {
            Source::Sizes(sizes) => &sizes[..],
            _ => &[],
        };
        let sizes = (elements.iter().chain(self.shape())).filter_map(|size| match size {
            Dim::Size(value) => Some(*value),
            Dim::Fixed(_) => None,
        });
        sizes.chain(self.as_value())
    }

    pub(crate) fn as_constant(&self) -> Option<&tensor::Tensor> {
        match self.source() {
            Source::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Two lengths that are the same `Dim` are equal in every run. Others may be equal too.
    pub(crate) fn shape(&self) -> &[Dim] {
        &self.0.shape
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The index of an axis, which counts from the end if it is negative.
    pub(crate) fn axis(&self, axis: i64) -> Result<usize> {
        Shape::axis_of_rank(axis, self.rank())
    }

    /// The length of an axis.
    pub(crate) fn dim(&self, axis: i64) -> Result<Dim> {
        Ok(self.shape()[self.axis(axis)?])
    }

    /// The length of an axis, for an op that must know it at import.
    pub(crate) fn fixed_dim(&self, axis: i64) -> Result<i64> {
        self.dim(axis)?.fixed().ok_or_else(|| {
            error!(
                Unsupported,
                "the length of axis {axis} of {self} must be known before a run"
            )
        })
    }

    /// The shape, which must have `N` axes.
    pub(crate) fn dims<const N: usize>(&self) -> Result<[Dim; N]> {
        (self.shape().try_into()).map_err(|_| error!(InvalidShape, "{self} must have rank {N}"))
    }

    /// How many elements it has, if that is known.
    pub(crate) fn fixed_count(&self) -> Option<i64> {
        let mut lens = self.shape().iter();
        lens.try_fold(1i64, |count, len| count.checked_mul(len.fixed()?))
    }
}

/// As in `f32[?,384]`.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = |dim: &Dim| dim.fixed().map_or("?".into(), |len| len.to_string());
        let lens: Vec<_> = self.shape().iter().map(len).collect();
        write!(f, "{}[{}]", self.dtype(), lens.join(","))
    }
}
