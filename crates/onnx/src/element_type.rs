//! ONNX's element types, and the dtypes that hold them.

use std::fmt;

use tenside_core::error::{Result, error};
use tenside_core::tensor::DType;

/// A number from `TensorProto.DataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElementType(pub i64);

/// Indexed by the number.
const TYPES: &[(&str, Option<DType>)] = &[
    ("UNDEFINED", None),
    ("FLOAT", Some(DType::F32)),
    ("UINT8", Some(DType::U8)),
    ("INT8", Some(DType::I8)),
    ("UINT16", Some(DType::U16)),
    ("INT16", Some(DType::I16)),
    ("INT32", Some(DType::I32)),
    ("INT64", Some(DType::I64)),
    ("STRING", None),
    ("BOOL", Some(DType::Bool)),
    ("FLOAT16", Some(DType::F16)),
    ("DOUBLE", Some(DType::F64)),
    ("UINT32", Some(DType::U32)),
    ("UINT64", Some(DType::U64)),
    ("COMPLEX64", None),
    ("COMPLEX128", None),
    ("BFLOAT16", Some(DType::Bf16)),
    ("FLOAT8E4M3FN", Some(DType::F8E4M3)),
    ("FLOAT8E4M3FNUZ", None),
    ("FLOAT8E5M2", Some(DType::F8E5M2)),
    ("FLOAT8E5M2FNUZ", None),
    ("UINT4", None),
    ("INT4", None),
    ("FLOAT4E2M1", None),
    ("FLOAT8E8M0", None),
    ("UINT2", None),
    ("INT2", None),
];

impl ElementType {
    pub const UINT4: Self = Self(21);
    pub const INT4: Self = Self(22);

    fn entry(self) -> Option<&'static (&'static str, Option<DType>)> {
        TYPES.get(usize::try_from(self.0).ok()?)
    }

    /// The dtype with the same values.
    pub fn dtype(self) -> Result<DType> {
        let dtype = self.entry().and_then(|(_, dtype)| *dtype);
        dtype.ok_or_else(|| error!(Unsupported, "the element type {self} is not supported"))
    }

    /// The dtype that a constant of this type is read as. Each 4-bit integer gets a byte.
    pub fn stored_dtype(self) -> Option<DType> {
        match self {
            Self::UINT4 => Some(DType::U8),
            Self::INT4 => Some(DType::I8),
            _ => self.dtype().ok(),
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "number {}", self.0),
        }
    }
}
