//! The protocol's names and numbers for dtypes.

use tenside_core::error::{Result, error};
use tenside_core::tensor::DType;

use super::quoted;
use crate::proto::inference::DataType;

const DATATYPES: [(DType, &str, DataType); 14] = [
    (DType::Bool, "BOOL", DataType::TypeBool),
    (DType::U8, "UINT8", DataType::TypeUint8),
    (DType::U16, "UINT16", DataType::TypeUint16),
    (DType::U32, "UINT32", DataType::TypeUint32),
    (DType::U64, "UINT64", DataType::TypeUint64),
    (DType::I8, "INT8", DataType::TypeInt8),
    (DType::I16, "INT16", DataType::TypeInt16),
    (DType::I32, "INT32", DataType::TypeInt32),
    (DType::I64, "INT64", DataType::TypeInt64),
    (DType::F16, "FP16", DataType::TypeFp16),
    (DType::Bf16, "BF16", DataType::TypeBf16),
    (DType::F32, "FP32", DataType::TypeFp32),
    (DType::F64, "FP64", DataType::TypeFp64),
    (DType::String, "BYTES", DataType::TypeString),
];

pub(super) fn dtype_named(datatype: &str) -> Result<DType> {
    let found = DATATYPES.iter().find(|&&(_, name, _)| name == datatype);
    found.map(|&(dtype, ..)| dtype).ok_or_else(|| {
        let names = DATATYPES.map(|(_, name, _)| name).join(", ");
        let given = quoted(datatype);
        error!(InvalidDtype, "the datatype {given} is not one of {names}")
    })
}

/// `None` for small floats and blocks, which the protocol lacks.
pub(super) fn datatype_of(dtype: DType) -> Option<(&'static str, DataType)> {
    let found = DATATYPES.iter().find(|&&(own, ..)| own == dtype);
    found.map(|&(_, name, number)| (name, number))
}
