//! The ops. Each is a struct of operands and attributes, in its family's file, with the code that
//! checks it and lowers it to kernels.

// Each `lower` returns a concrete type in place of `impl Into<Results>`.
#![allow(refining_impl_trait_internal)]

mod attention;
mod call;
mod constant;
mod control;
mod create;
mod det;
mod elementwise;
mod embedding_bag;
mod fields;
mod formula;
mod index;
mod literal;
mod lowering;
mod matmul;
mod movement;
mod nms;
mod normalise;
mod order;
mod ordered;
mod packed;
mod pictures;
mod quantized;
mod reduce;
mod resize;
mod search;
mod select;
mod sequence;
mod signature;
mod size;
mod strings;
mod table;
mod text;
mod view;
mod window;

use std::fmt;

use tenside_core::error::Result;

pub use self::attention::*;
pub use self::call::*;
pub use self::constant::*;
pub use self::control::*;
pub use self::create::*;
pub use self::det::*;
pub use self::elementwise::*;
pub use self::embedding_bag::*;
use self::fields::Field;
pub use self::index::*;
pub use self::literal::{Elements, Literal, check_string_count};
use self::lowering::Operation;
pub(crate) use self::lowering::{Lowered, LoweredValues, Lowering, Results};
pub use self::matmul::*;
pub use self::movement::*;
pub use self::nms::*;
pub use self::normalise::*;
pub use self::order::*;
pub use self::packed::*;
pub use self::pictures::*;
pub use self::quantized::*;
pub use self::reduce::*;
pub use self::resize::*;
pub use self::search::*;
pub use self::select::*;
pub use self::sequence::*;
pub use self::signature::*;
pub use self::size::*;
pub use self::table::*;
pub use self::text::*;
pub use self::view::*;
pub use self::window::*;
use crate::value::Value;

macro_rules! ops {
    ($($name:ident)+) => {
        #[derive(Clone, Debug)]
        pub enum Op {
            $($name($name),)+
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })+

        impl Op {
            fn name(&self) -> &'static str {
                match self { $(Self::$name(_) => stringify!($name),)+ }
            }

            fn fields(&self) -> &dyn Field {
                match self { $(Self::$name(op) => op,)+ }
            }

            fn fields_mut(&mut self) -> &mut dyn Field {
                match self { $(Self::$name(op) => op,)+ }
            }

            pub fn check(&self) -> Result<()> {
                match self { $(Self::$name(op) => op.check(),)+ }
            }

            pub fn result_count(&self) -> usize {
                match self { $(Self::$name(op) => op.result_count(),)+ }
            }

            pub(crate) fn lower(&self, cx: &mut Lowering) -> Result<Results> {
                match self { $(Self::$name(op) => op.lower(cx).map(Into::into),)+ }
            }
        }
    };
}

ops! {
    Constant Create Arange Linspace Eye RandomUniform RandomNormal
    SizeOf ToSize ReadNumber CheckSignature Call
    Transpose Slice BroadcastTo Squeeze ExpandDims Split AsStrided Bitcast Reshape Flatten Unflatten
    Copy ToDtype ToDevice Join Pad Tile Triangle
    Take TakeAlongAxis Scatter SliceUpdate EmbeddingBag
    TrueIndices SortRuns UniqueOfRuns SearchSorted IsIn Nms
    Unary BitwiseInvert Classify Relu Rectifier Arithmetic Compare Where Clip
    Reduce CumulativeSum CumulativeProd TopK Sort
    Matmul QuantizeRows Det
    Softmax LayerNorm RmsNorm BatchNorm Normalize
    Attention Rope LstmCell
    Conv Pool Resize
    PrepareWeights PackedMatmul PackedConv
    IntegerProduct DynamicQuantize Quantize Dequantize
    Tokenize PadTokens GroupTokens UnpackGroup Detokenize
    MeasurePicture DecodePicture FitPictures
    If Loop Fail
    TableOp
}

impl Op {
    /// Calls `visit` with each operand and the name of its field.
    pub fn for_each_operand(&self, mut visit: impl FnMut(&'static str, Value)) {
        self.fields().visit("", &mut visit);
    }

    pub fn replace_operands(&mut self, mut replace: impl FnMut(Value) -> Value) {
        self.fields_mut()
            .visit_mut(&mut |value| *value = replace(*value));
    }

    pub fn all_operands(&self, mut test: impl FnMut(Value) -> bool) -> bool {
        let mut holds = true;
        self.for_each_operand(|_, value| holds &= test(value));
        holds
    }

    pub fn heap_bytes(&self) -> usize {
        self.fields().heap_bytes()
    }

    /// Whether its results are sizes, given which of its operands are.
    pub(crate) fn gives_sizes(&self, is_size: impl FnMut(Value) -> bool) -> bool {
        match self {
            Self::SizeOf(_) | Self::ToSize(_) | Self::CheckSignature(_) => true,
            Self::Arithmetic(_) => self.all_operands(is_size),
            _ => false,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = String::new();
        self.fields().print(&mut fields)?;
        write!(f, "{}{fields}", self.name())
    }
}
