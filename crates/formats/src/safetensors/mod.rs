//! safetensors: the length of a JSON header, the header, then the tensors' bytes.

mod read;
mod write;

use serde::{Deserialize, Serialize};
use tenside_core::tensor::DType;

pub(crate) use self::read::read;
pub(crate) use self::write::lay_out;

/// The header's length comes first, in this many bytes.
const LENGTH_BYTES: usize = 8;
const METADATA_KEY: &str = "__metadata__";

const DTYPES: [(DType, &str); 16] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "U8"),
    (DType::U16, "U16"),
    (DType::U32, "U32"),
    (DType::U64, "U64"),
    (DType::I8, "I8"),
    (DType::I16, "I16"),
    (DType::I32, "I32"),
    (DType::I64, "I64"),
    (DType::F16, "F16"),
    (DType::Bf16, "BF16"),
    (DType::F32, "F32"),
    (DType::F64, "F64"),
    (DType::F8E4M3, "F8_E4M3"),
    (DType::F8E5M2, "F8_E5M2"),
    (DType::F4E2M1, "F4"),
];

/// A tensor's entry in the header.
#[derive(Deserialize, Serialize)]
struct Description {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}
