//! What an op works with as it is lowered, and the checks that many ops share.

use std::fmt;
use std::ops::{Deref, DerefMut};

use smallvec::{SmallVec, smallvec};
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Operand, Scalar};
use tenside_core::tensor::{DType, Shape};

use crate::kernels::KernelGraph;
use crate::value::{Dim, Value};

pub(super) trait Operation {
    /// Refuses attributes that no operands could suit. It is called as the op joins a graph.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn result_count(&self) -> usize {
        1
    }

    /// Checks the operands' dtypes and shapes, and adds the kernels that compute the results.
    fn lower(&self, cx: &mut Lowering) -> Result<impl Into<Results>>;
}

/// A value whose dtype and layout are known.
#[derive(Clone)]
pub(crate) struct Lowered {
    pub(crate) operand: Operand,
    /// Is set if the value is a size.
    pub(crate) size: Option<Scalar>,
}

impl Lowered {
    /// A size, with a tensor of it for the ops that take no scalars.
    pub(crate) fn size(kernels: &mut KernelGraph, size: Scalar) -> Self {
        let (dtype, bytes) = match size {
            Scalar::Int(value) => (DType::I64, (value as i64).to_le_bytes()),
            Scalar::Float(value) => (DType::F64, value.to_le_bytes()),
        };
        Self {
            operand: kernels.constant(dtype, Shape::default(), bytes.to_vec().into()),
            size: Some(size),
        }
    }
}

impl From<Operand> for Lowered {
    fn from(operand: Operand) -> Self {
        Self {
            operand,
            size: None,
        }
    }
}

impl fmt::Display for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size {
            Some(size) => write!(f, "the size {size}"),
            None => write!(f, "{}", self.operand),
        }
    }
}

pub(crate) type LoweredValues = foldhash::HashMap<Value, Lowered>;

/// An op's results, in order.
pub(crate) struct Results(pub(crate) SmallVec<[Lowered; 1]>);

impl From<Lowered> for Results {
    fn from(only: Lowered) -> Self {
        Self(smallvec![only])
    }
}

impl From<Operand> for Results {
    fn from(only: Operand) -> Self {
        Lowered::from(only).into()
    }
}

impl From<[Operand; 2]> for Results {
    fn from(both: [Operand; 2]) -> Self {
        Self(both.into_iter().map(Lowered::from).collect())
    }
}

impl<T: Into<Lowered>> From<Vec<T>> for Results {
    fn from(all: Vec<T>) -> Self {
        Self(all.into_iter().map(Into::into).collect())
    }
}

/// The kernels so far, which it dereferences to, and the values that the op can read.
pub(crate) struct Lowering<'a> {
    pub(crate) kernels: &'a mut KernelGraph,
    /// Has all of the op's operands.
    pub(crate) values: &'a LoweredValues,
}

impl Deref for Lowering<'_> {
    type Target = KernelGraph;

    fn deref(&self) -> &KernelGraph {
        self.kernels
    }
}

impl DerefMut for Lowering<'_> {
    fn deref_mut(&mut self) -> &mut KernelGraph {
        self.kernels
    }
}

impl<'a> Lowering<'a> {
    pub(super) fn input(&self, value: Value) -> &'a Operand {
        &self.values[&value].operand
    }

    pub(super) fn optional(&self, value: Option<Value>) -> Option<&'a Operand> {
        value.map(|value| self.input(value))
    }

    /// An operand whose dtype must be in a class.
    pub(super) fn typed(&self, value: Value, class: Class) -> Result<&'a Operand> {
        let operand = self.input(value);
        class.check(operand.dtype)?;
        Ok(operand)
    }

    pub(super) fn optional_typed(
        &self,
        value: Option<Value>,
        class: Class,
    ) -> Result<Option<&'a Operand>> {
        value.map(|value| self.typed(value, class)).transpose()
    }

    /// The value's number, if it is a size.
    pub(super) fn size(&self, value: Value) -> Option<Scalar> {
        self.values[&value].size
    }

    pub(super) fn dim(&self, dim: Dim) -> i64 {
        match dim {
            Dim::Fixed(number) => number,
            Dim::Size(value) => match self.size(value) {
                Some(Scalar::Int(number)) => number as i64,
                _ => unreachable!("a `Dim` refers to a whole size"),
            },
        }
    }

    pub(super) fn dims(&self, dims: &[Dim]) -> SmallVec<[i64; 4]> {
        dims.iter().map(|&dim| self.dim(dim)).collect()
    }

    pub(super) fn shape(&self, dims: &[Dim]) -> Result<Shape> {
        Shape::from_wire(&self.dims(dims))
    }

    /// The shape of an op that has both `shape` and `like`.
    pub(super) fn shape_or_like(&self, dims: &[Dim], like: Option<Value>) -> Result<Shape> {
        match self.optional(like) {
            Some(like) => Ok(like.shape().clone()),
            None => self.shape(dims),
        }
    }
}

/// The dtypes that an operand may have.
#[derive(Clone, Copy)]
pub(super) enum Class {
    /// Bool, integers, and floats of 16 bits or more.
    Plain,
    /// Those but bool.
    Number,
    Float,
    Integer,
    /// Bool and integers.
    Bits,
    Bool,
    String,
}

impl Class {
    pub(super) fn check(self, dtype: DType) -> Result<DType> {
        let (fits, wanted) = match self {
            Self::Plain => (dtype.is_plain(), "a plain dtype"),
            Self::Number => (dtype.is_float() || dtype.is_integer(), "a plain number"),
            Self::Float => (dtype.is_float(), "f16, bf16, f32 or f64"),
            Self::Integer => (dtype.is_integer(), "an integer dtype"),
            Self::Bits => (
                dtype.is_integer() || dtype == DType::Bool,
                "bool or an integer dtype",
            ),
            Self::Bool => (dtype == DType::Bool, "bool"),
            Self::String => (dtype == DType::String, "strings"),
        };
        let advice = match (self, dtype) {
            (Self::String, _) | (_, DType::String) => "",
            _ => "; convert with to_dtype",
        };
        ensure!(fits, InvalidDtype, "it needs {wanted}, not {dtype}{advice}");
        Ok(dtype)
    }
}

/// Refuses a shape that is wrong whatever its sizes turn out to be, or that comes with a `like`.
pub(super) fn check_shape(dims: &[Dim], like: Option<Value>) -> Result<()> {
    ensure!(
        dims.is_empty() || like.is_none(),
        InvalidAttribute,
        "give `shape` or `like`, not both"
    );
    let smallest = dims.iter().map(|&dim| dim.fixed().unwrap_or(0));
    Shape::from_wire(&smallest.collect::<SmallVec<[i64; 4]>>()).map(drop)
}

pub(super) fn same_dtype(a: &Operand, b: &Operand) -> Result<()> {
    let advice = match [a.dtype, b.dtype].contains(&DType::String) {
        true => "",
        false => "; convert one with to_dtype",
    };
    ensure!(
        a.dtype == b.dtype,
        InvalidDtype,
        "{} and {} differ{advice}",
        a.dtype,
        b.dtype
    );
    Ok(())
}

/// A caller's plain integers arrive as i64, so those can be compared with any integers that fit in one.
pub(super) fn compare_as_i64(a: &Operand, b: &Operand) -> bool {
    let is_narrower = |x: &Operand| x.dtype.is_integer() && x.dtype.block_bytes() < 8;
    (a.dtype == DType::I64 && is_narrower(b)) || (b.dtype == DType::I64 && is_narrower(a))
}

pub(super) fn need_rank(operand: &Operand, min_rank: usize) -> Result<()> {
    ensure!(
        operand.rank() >= min_rank,
        InvalidShape,
        "it needs rank {min_rank} or more, not {}",
        operand.rank()
    );
    Ok(())
}

/// Refuses an operand that is not a vector of this length.
pub(super) fn need_vector(operand: &Operand, len: usize, what: &str) -> Result<()> {
    ensure!(
        operand.shape()[..] == [len],
        InvalidShape,
        "{what} must have shape [{len}]"
    );
    Ok(())
}
