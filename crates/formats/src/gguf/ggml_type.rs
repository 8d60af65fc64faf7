//! ggml's tensor types, with the sizes of those that Tenside lacks, which a file's layout depends on.

use tenside_core::tensor::{DType, Shape};

/// The number of each type that is a dtype. Numbers that ggml has withdrawn are in neither list.
const SUPPORTED: [(u32, DType); 20] = [
    (0, DType::F32),
    (1, DType::F16),
    (2, DType::Q4_0),
    (3, DType::Q4_1),
    (6, DType::Q5_0),
    (7, DType::Q5_1),
    (8, DType::Q8_0),
    (9, DType::Q8_1),
    (10, DType::Q2K),
    (11, DType::Q3K),
    (12, DType::Q4K),
    (13, DType::Q5K),
    (14, DType::Q6K),
    (15, DType::Q8K),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::Bf16),
];

/// For each type that Tenside lacks: its number, its name, and a block's elements and bytes.
const UNSUPPORTED: [(u32, &str, usize, usize); 14] = [
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (29, "IQ1_M", 256, 56),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
];

#[derive(Clone, Copy)]
pub(super) struct GgmlType(pub(super) u32);

impl GgmlType {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let found = SUPPORTED.iter().find(|(_, known)| *known == dtype);
        found.map(|&(number, _)| Self(number))
    }

    pub(super) fn dtype(self) -> Option<DType> {
        let found = SUPPORTED.iter().find(|(number, _)| *number == self.0);
        found.map(|&(_, dtype)| dtype)
    }

    /// The name of a type that Tenside lacks.
    pub(super) fn unsupported_name(self) -> String {
        match UNSUPPORTED.iter().find(|(number, ..)| *number == self.0) {
            Some((_, name, ..)) => name.to_string(),
            None => format!("number {}", self.0),
        }
    }

    /// The size of a tensor whose type Tenside lacks, or `None` if the type is unknown.
    pub(super) fn unsupported_size(self, shape: &Shape) -> Option<usize> {
        let found = UNSUPPORTED.iter().find(|(number, ..)| *number == self.0);
        found.map(|&(_, _, block_len, block_bytes)| shape.count() / block_len * block_bytes)
    }
}
