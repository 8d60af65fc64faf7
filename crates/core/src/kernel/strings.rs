//! The kernels that copy and compare strings, and those that decode pictures from them.
//!
//! Like the [text kernels](super::Tokenize), these run only on the CPU. The memory that they need depends
//! on the strings' bytes, so they reserve it as they run. At most one output has strings. It is all of
//! its slot, and the kernel makes its storage.

use smallvec::SmallVec;

use super::{Fit, Operand};
use crate::tensor::Layout;

/// Copies each input to its place in the output. The places cover the output once.
#[derive(Debug)]
pub struct JoinStrings {
    pub inputs: SmallVec<[Operand; 2]>,
    pub places: Vec<Layout>,
    pub output: Operand,
}

/// Copies the strings that some of the table's spans refer to. `spans` is `u64`, and has the output's
/// shape.
#[derive(Debug)]
pub struct PickStrings {
    pub table: Operand,
    pub spans: Operand,
    pub output: Operand,
}

/// Compares strings of the output's shape, byte for byte.
#[derive(Debug)]
pub struct EqualStrings {
    pub a: Operand,
    pub b: Operand,
    pub is_negated: bool,
    pub output: Operand,
}

/// Whether each of the input's strings is one of the members.
#[derive(Debug)]
pub struct FindStrings {
    pub input: Operand,
    pub members: Operand,
    pub output: Operand,
}

/// Reads one picture's upright height and width from its header, as a contiguous `i64[2]`.
#[derive(Debug)]
pub struct MeasurePicture {
    pub file: Operand,
    pub size: Operand,
}

/// Decodes one picture to a contiguous `u8[height, width, 3]` of the size that [`MeasurePicture`] gave.
#[derive(Debug)]
pub struct DecodePicture {
    pub file: Operand,
    pub pixels: Operand,
}

/// Decodes pictures and brings them to one size. Both outputs are contiguous.
#[derive(Debug)]
pub struct FitPictures {
    pub files: Operand,
    pub fit: Fit,
    /// `u8[pictures, height, width, 3]`
    pub pixels: Operand,
    /// `i64[pictures, 2]`: each one's own upright height and width.
    pub sizes: Operand,
}
