//! How the general ops work on strings, and which of them do.

use tenside_core::error::{Result, bail};
use tenside_core::kernel::{BinaryFn, EqualStrings, FindStrings, Operand, PickStrings};
use tenside_core::tensor::{DType, Shape};

use super::Op;
use super::lowering::{Class, Lowering, same_dtype};
use crate::kernels::KernelGraph;
use crate::value::Value;

impl Op {
    /// Whether any of its operands may be strings. The other ops never see one.
    pub(crate) fn takes_strings(&self) -> bool {
        match self {
            Self::Compare(op) => matches!(op.function, BinaryFn::Equal | BinaryFn::NotEqual),
            _ => matches!(
                self,
                Self::SizeOf(_)
                    | Self::Create(_)
                    | Self::CheckSignature(_)
                    | Self::Transpose(_)
                    | Self::Slice(_)
                    | Self::BroadcastTo(_)
                    | Self::Squeeze(_)
                    | Self::ExpandDims(_)
                    | Self::Split(_)
                    | Self::Reshape(_)
                    | Self::Flatten(_)
                    | Self::Unflatten(_)
                    | Self::Copy(_)
                    | Self::Join(_)
                    | Self::Take(_)
                    | Self::IsIn(_)
                    | Self::Tokenize(_)
                    | Self::PadTokens(_)
                    | Self::GroupTokens(_)
                    | Self::UnpackGroup(_)
                    | Self::MeasurePicture(_)
                    | Self::DecodePicture(_)
                    | Self::FitPictures(_)
            ),
        }
    }
}

/// The spans of some strings, which kernels on numbers can move.
pub(super) fn spans_of(strings: &Operand) -> Operand {
    Operand {
        dtype: DType::U64,
        ..strings.clone()
    }
}

/// The strings of `table` that some of its spans refer to.
pub(super) fn pick(kernels: &mut KernelGraph, table: &Operand, spans: Operand) -> Operand {
    let output = kernels.strings_output(spans.shape().clone());
    kernels.emit(PickStrings {
        table: table.clone(),
        spans,
        output: output.clone(),
    });
    output
}

pub(super) fn equal(
    kernels: &mut KernelGraph,
    a: &Operand,
    b: &Operand,
    is_negated: bool,
) -> Result<Operand> {
    same_dtype(a, b)?;
    let shape = Shape::broadcast(a.shape(), b.shape())?;
    let output = kernels.output(DType::Bool, shape.clone())?;
    kernels.emit(EqualStrings {
        a: a.broadcast_to(&shape)?,
        b: b.broadcast_to(&shape)?,
        is_negated,
        output: output.clone(),
    });
    Ok(output)
}

pub(super) fn is_in(kernels: &mut KernelGraph, x: &Operand, members: &Operand) -> Result<Operand> {
    same_dtype(x, members)?;
    let output = kernels.output(DType::Bool, x.shape().clone())?;
    kernels.emit(FindStrings {
        input: x.clone(),
        members: members.clone(),
        output: output.clone(),
    });
    Ok(output)
}

/// A single string counts as a list of one. An empty list may have any dtype, since a client cannot
/// tell what `[]` is a list of.
pub(super) fn as_list(cx: &mut Lowering, value: Value) -> Result<Operand> {
    if cx.input(value).shape()[..] == [0] {
        return Ok(cx.strings_output(Shape::new([0])?));
    }
    let x = cx.typed(value, Class::String)?;
    match x.rank() {
        0 => Ok(x.insert_axis(0)),
        1 => Ok(x.clone()),
        _ => bail!(InvalidShape, "it needs a string or a list of them, not {x}"),
    }
}

/// A list of one counts as a single string.
pub(super) fn as_single(x: &Operand) -> Result<Operand> {
    match x.shape()[..] {
        [] | [1] => Ok(x.clone()),
        _ => bail!(InvalidShape, "it needs one string, not {x}"),
    }
}
