//! The small expressions that a map kernel evaluates for each element.

use std::fmt;

use smallvec::SmallVec;

use crate::tensor::{DType, Kind};

/// The type in which a kernel does its arithmetic. Inputs convert to it and results from it, by
/// `to_dtype`'s rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compute {
    F32,
    F64,
    I64,
    U64,
}

impl Compute {
    /// The compute type that holds every value of `dtype` exactly.
    pub fn of(dtype: DType) -> Self {
        match (dtype, dtype.kind()) {
            (DType::F64, _) => Self::F64,
            (DType::U64, _) => Self::U64,
            (_, Kind::Bool | Kind::Unsigned | Kind::Signed) => Self::I64,
            _ => Self::F32,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I64 => DType::I64,
            Self::U64 => DType::U64,
        }
    }

    /// The smallest positive normal number of `f32`, or else of `f64`.
    pub fn min_normal(self) -> f64 {
        match self {
            Self::F32 => f32::MIN_POSITIVE.into(),
            _ => f64::MIN_POSITIVE,
        }
    }

    /// The machine epsilon of `f32`, or else of `f64`.
    pub fn epsilon(self) -> f64 {
        match self {
            Self::F32 => f32::EPSILON.into(),
            _ => f64::EPSILON,
        }
    }

    /// The largest finite number of `f32`, or else of `f64`.
    pub fn max_finite(self) -> f64 {
        match self {
            Self::F32 => f32::MAX.into(),
            _ => f64::MAX,
        }
    }
}

/// A constant, which converts to the compute type as `as` would convert it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Float(f64),
    Int(i128),
}

impl Scalar {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
        }
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Int(value) => write!(f, "{value}"),
        }
    }
}

/// Functions of one value. Predicates give 0 or 1. Those from `Sqrt` on take only floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnaryFn {
    Negative,
    Abs,
    Sign,
    IsFinite,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Floor,
    Ceil,
    Round,
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
}

/// Functions of two values, with NumPy's results. Comparisons give 0 or 1. On integers, overflow
/// wraps, division by 0 gives 0, and a negative power truncates. `Divide`, `DivideByWide` and
/// `Atan2` take only floats, and those from `BitwiseAnd` on only integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryFn {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// Divides by a magnitude that may be outside the compute type's range. A divisor in the normal
    /// range is passed as it is. Any other is encoded as a negative number: a larger one is
    /// multiplied by `-min_normal`, which puts it below -2, and a smaller one is divided by
    /// `-min_normal`, which puts it between -1 and 0.
    DivideByWide,
    FloorDivide,
    Remainder,
    /// The remainder of a truncated division, which has the sign of the first value.
    Fmod,
    Pow,
    Atan2,
    Maximum,
    Minimum,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    And,
    Or,
    Xor,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    /// A shift by a negative count, or by 64 or more, moves every bit out.
    ShiftLeft,
    /// Keeps the sign. Counts are as for `ShiftLeft`.
    ShiftRight,
}

/// The index of an earlier node.
pub type NodeId = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    /// The element of the map's nth input.
    Input(usize),
    Constant(Scalar),
    /// The element's row-major index in the output's shape.
    Position,
    Unary(UnaryFn, NodeId),
    Binary(BinaryFn, NodeId, NodeId),
    /// `Select(condition, a, b)` is `a` where the condition is not 0, and `b` elsewhere.
    Select(NodeId, NodeId, NodeId),
}

/// Nodes in the order of their evaluation. The last is the result.
pub type Expr = SmallVec<[Node; 3]>;
