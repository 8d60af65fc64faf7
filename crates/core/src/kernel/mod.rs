//! The few kernels that every op lowers to, and that backends run.
//!
//! Shapes are settled and operands are broadcast before a kernel is made, so a backend only follows
//! strides. Unless a kernel says otherwise:
//!
//! - Operands are on one device.
//! - Operands have plain dtypes and any strides, negative and zero ones included.
//! - An output is not empty and never visits a position twice. An input may be empty.
//! - Arithmetic is in the input's [`Compute`] type or wider, and rounds once to the output's dtype.
//! - The result's bits depend on the operands alone, never on the thread count or on timing.

mod cost;
mod expr;
mod fit;
mod fusion;
mod lookup;
mod nearest;
mod operand;
mod packed;
mod product;
mod provenance;
mod quantized;
mod strings;
mod text;
mod tokenizer;
mod walk;
mod window;

use smallvec::SmallVec;

pub use expr::{BinaryFn, Compute, Expr, Node, NodeId, Scalar, UnaryFn};
pub use fit::{Fit, PictureFilter, PictureSize, Scaling};
pub use fusion::{Epilogue, Fusion, MAX_FUSED_NODES};
pub use lookup::{BagMode, EmbeddingBag, Nms, Search, SearchKind};
pub use nearest::{EncodeBits, Metric, Nearest, SearchedSegment, Selection};
pub use operand::{Operand, Slot};
pub use packed::{ConvChain, PANEL_WIDTH, PackedConv};
pub use product::Product;
pub use provenance::{CallSite, Provenance};
pub use quantized::{DynamicQuantize, IntegerConv, Requantization, ResidualSum, Rounding};
pub use strings::{
    DecodePicture, EqualStrings, FindStrings, FitPictures, JoinStrings, MeasurePicture, PickStrings,
};
pub use text::{Detokenize, GroupTokens, Grouping, PadTokens, Prompts, Tokenize, UnpackGroup};
pub use tokenizer::{EncodeOptions, Padding, PairEncoder, Token, Tokenizer};
pub use walk::Walk;
pub use window::{Conv, Filter, Pool, PoolKind, Resample, Window};

/// 2⁻⁶⁴. A sum that overflows is computed again with each term multiplied by this. The scaling is
/// exact, and leaves room for any number of terms.
pub const SHRINK: f64 = 1.0 / (1u128 << 64) as f64;

/// Evaluates an expression on inputs of the output's shape. May run in place.
#[derive(Debug)]
pub struct Map {
    pub expr: Expr,
    pub compute: Compute,
    pub inputs: SmallVec<[Operand; 2]>,
    pub output: Operand,
}

/// Copies between views of one shape, converting by `to_dtype`'s rules. Within one dtype it copies
/// bits unchanged, except that a bool becomes 0 or 1. Either side may have any dtype. Blocks lie
/// whole along the last axis, are never converted to their own dtype, and are written only on the
/// CPU. May run in place.
#[derive(Debug)]
pub struct Convert {
    pub input: Operand,
    pub output: Operand,
    pub saturate: bool,
}

/// Copies the bytes of a contiguous view to a whole slot on another device.
#[derive(Debug)]
pub struct Transfer {
    pub input: Operand,
    pub output: Operand,
}

/// Reduces the input's last `axes` axes, which may be none. The output is contiguous and has the
/// other axes.
///
/// A sum, mean, variance or norm of floats overflows or underflows only if its result does.
#[derive(Debug)]
pub struct Reduce {
    pub kind: ReduceKind,
    pub axes: usize,
    pub input: Operand,
    pub output: Operand,
}

/// `Max`, `Min`, `ArgMax` and `ArgMin` never get an empty input. The last two count the reduced
/// elements in row-major order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReduceKind {
    Sum,
    Prod,
    Mean,
    Var {
        correction: f64,
    },
    Norm {
        p: f64,
    },
    /// `max(norm, eps)` in the input's compute type, as [`BinaryFn::DivideByWide`] takes it.
    Divisor {
        p: f64,
        eps: f64,
    },
    Max,
    Min,
    ArgMax,
    ArgMin,
    Any,
    All,
}

/// Running sums or products along the last axis.
#[derive(Debug)]
pub struct Scan {
    pub kind: ScanKind,
    pub input: Operand,
    pub output: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanKind {
    Sum,
    Prod,
}

/// Each output element is read `index * stride` positions past the table's matching element. A
/// negative index counts back from `length`. An index out of range is an error that names it.
///
/// The table, the indices and the output have the same shape. The output is contiguous. Elements
/// are whole bytes, and are copied unchanged.
#[derive(Debug)]
pub struct Gather {
    pub table: Operand,
    pub indices: Operand,
    pub length: usize,
    pub stride: isize,
    pub output: Operand,
}

/// Applies `updates[.., j]` to `target[.., indices[.., j]]`, in the order of `j`. Indices are as in
/// [`Gather`]. The target keeps its other elements. Unless the mode is `Set`, the target is not
/// bool, f16 or bf16.
#[derive(Debug)]
pub struct Scatter {
    pub updates: Operand,
    pub indices: Operand,
    pub mode: ScatterMode,
    pub target: Operand,
}

/// What an update does to its element. NaN wins in `Max` and `Min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScatterMode {
    Set,
    Add,
    Multiply,
    Max,
    Min,
}

/// Sorts the last axis stably, NaN as largest, and keeps as many as the outputs' last axis holds.
/// Elements where the mask is false are skipped. If too few remain, the rest of the output gets
/// index -1 and the value that would sort last. At least one output is given.
#[derive(Debug)]
pub struct Sort {
    pub input: Operand,
    pub mask: Option<Operand>,
    pub descending: bool,
    pub values: Option<Operand>,
    pub indices: Option<Operand>,
}

impl Sort {
    /// How many elements of each line the outputs hold.
    pub fn kept(&self) -> usize {
        let output = self.values.as_ref().or(self.indices.as_ref());
        output.unwrap_or(&self.input).size_from_end(0)
    }
}

/// `(a @ b) * scales + bias` for `a` of `[batch.., m, k]` and `b` of `[batch.., k, n]`. The scales,
/// the bias and the contiguous output are `[batch.., m, n]`.
///
/// A float `a` takes a `b` of any dtype that holds floats, with blocks whole along `k` or `n`, or
/// of i8. Otherwise `a` and `b` have one integer dtype, there are no scales, the bias and the
/// output are integers, and sums wrap.
#[derive(Debug)]
pub struct Matmul {
    pub a: Operand,
    pub b: Operand,
    pub scales: Option<Operand>,
    pub bias: Option<Operand>,
    /// Whether `a` may be rounded to int8 or bf16.
    pub fast: bool,
    pub output: Operand,
    pub epilogue: Option<Box<Epilogue>>,
}

/// The determinants of float matrices, which are square and not empty. The output has the input's
/// other axes.
#[derive(Debug)]
pub struct Det {
    pub input: Operand,
    pub output: Operand,
}

/// Normalises floats along the last axis, then applies the weight and the bias, which are vectors
/// of any float dtype. No statistic of a row overflows or underflows. May run in place.
#[derive(Debug)]
pub struct RowNorm {
    pub kind: RowNormKind,
    pub input: Operand,
    pub weight: Option<Operand>,
    pub bias: Option<Operand>,
    pub output: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowNormKind {
    Softmax,
    LogSoftmax,
    Layer { eps: f64 },
    Rms { eps: f64 },
}

/// Attention on floats, in memory that does not grow with `queries * keys`. A query that sees no
/// key gives zeros. A key or a value that a query does not see has no effect on its result.
#[derive(Debug)]
pub struct Attention {
    /// `[batch.., heads, queries, size]`
    pub query: Operand,
    /// `[batch.., key heads, keys, size]`; each head serves `heads / key heads` consecutive query
    /// heads.
    pub key: Operand,
    /// `[batch.., key heads, keys, value size]`
    pub value: Operand,
    /// `[batch.., heads, queries, keys]`; a bool is true where the query sees the key. Floats are
    /// added, and -infinity hides a key.
    pub mask: Option<Operand>,
    /// Query `i` sees key `j` only if `j <= i + offset`. It lies in `-queries..=keys`.
    pub causal_offset: Option<isize>,
    pub scale: f64,
    /// Rising `i64` offsets from 0 to the number of queries, which cut the queries and the keys alike
    /// into texts that do not see each other. The batch is then one item, with no mask of either kind.
    /// A text gets the bits that it would get alone.
    pub segments: Option<Operand>,
    /// `[batch.., heads, queries, value size]`
    pub output: Operand,
}

/// Fills a contiguous float output. Element `i` depends on the seed and `i` alone.
#[derive(Debug)]
pub struct Random {
    pub distribution: Distribution,
    pub seed: u64,
    pub output: Operand,
}

#[derive(Clone, Copy, Debug)]
pub enum Distribution {
    /// `high` is never reached, even by rounding to the output's dtype.
    Uniform {
        low: f64,
        high: f64,
    },
    Normal {
        mean: f64,
        std: f64,
    },
}

pub type Operands<'a> = SmallVec<[&'a Operand; 4]>;

/// A kernel's field that holds any number of operands.
trait Field {
    fn operands(&self) -> &[Operand];
}

impl Field for Operand {
    fn operands(&self) -> &[Operand] {
        std::slice::from_ref(self)
    }
}

impl Field for Option<Operand> {
    fn operands(&self) -> &[Operand] {
        self.as_slice()
    }
}

impl Field for SmallVec<[Operand; 2]> {
    fn operands(&self) -> &[Operand] {
        self
    }
}

macro_rules! kernels {
    ($($name:ident($($input:ident),*) -> ($($output:ident),+);)+) => {
        #[derive(Debug)]
        pub enum Kernel {
            $($name(Box<$name>),)+
        }

        $(impl From<$name> for Kernel {
            fn from(kernel: $name) -> Self {
                Self::$name(Box::new(kernel))
            }
        })+

        impl Kernel {
            fn own_inputs(&self) -> Operands<'_> {
                let mut all = Operands::new();
                match self {
                    $(Self::$name(_kernel) => { $(_kernel.$input.operands().iter().for_each(|x| all.push(x));)* })+
                }
                all
            }

            fn own_outputs(&self) -> Operands<'_> {
                let mut all = Operands::new();
                match self {
                    $(Self::$name(kernel) => { $(kernel.$output.operands().iter().for_each(|x| all.push(x));)+ })+
                }
                all
            }

            /// Where its [`Self::own_bytes`] start.
            #[inline]
            pub(crate) fn address(&self) -> *const u8 {
                match self {
                    $(Self::$name(kernel) => (&raw const **kernel).cast(),)+
                }
            }

            /// What the kernel takes on the heap, leaving out any epilogue.
            pub fn own_bytes(&self) -> usize {
                match self {
                    $(Self::$name(_) => size_of::<$name>(),)+
                }
            }
        }
    };
}

kernels! {
    Map(inputs) -> (output);
    Convert(input) -> (output);
    Transfer(input) -> (output);
    Reduce(input) -> (output);
    Scan(input) -> (output);
    Gather(table, indices) -> (output);
    Scatter(updates, indices) -> (target);
    Sort(input, mask) -> (values, indices);
    Search(sorted, values) -> (output);
    EmbeddingBag(table, indices, offsets, weights) -> (output);
    Nms(boxes, classes, order, iou_threshold, max_count) -> (output);
    Nearest(queries) -> (scores, positions);
    EncodeBits(vectors) -> (codes);
    Matmul(a, b, scales, bias) -> (output);
    Det(input) -> (output);
    RowNorm(input, weight, bias) -> (output);
    Attention(query, key, value, mask, segments) -> (output);
    Conv(input, weight, scales, bias) -> (output);
    PackedConv(input, weight, bias) -> (output);
    ConvChain(inputs) -> (output);
    Pool(input) -> (output);
    Resample(input) -> (output);
    Random() -> (output);
    IntegerConv(
        input, zero_point, weight, weight_sums, weight_zero_points, offsets, scales, bias, residual
    ) -> (output);
    DynamicQuantize(input) -> (codes, scale, zero_point);
    JoinStrings(inputs) -> (output);
    PickStrings(table, spans) -> (output);
    EqualStrings(a, b) -> (output);
    FindStrings(input, members) -> (output);
    Tokenize(texts, pairs, prompt_name) -> (rows, longest);
    PadTokens(rows) -> (ids, mask, type_ids);
    GroupTokens(rows) -> (groups, sizes, count, places);
    UnpackGroup(group) -> (ids, type_ids, positions, offsets);
    Detokenize(ids) -> (texts);
    MeasurePicture(file) -> (size);
    DecodePicture(file) -> (pixels);
    FitPictures(files) -> (pixels, sizes);
}

impl Kernel {
    pub fn epilogue(&self) -> Option<&Epilogue> {
        match self {
            Self::Matmul(matmul) => matmul.epilogue.as_deref(),
            Self::Conv(conv) => conv.epilogue.as_deref(),
            Self::IntegerConv(conv) => conv.epilogue.as_deref(),
            Self::PackedConv(conv) => conv.epilogue.as_deref(),
            _ => None,
        }
    }

    /// The views that the kernel reads.
    pub fn inputs(&self) -> Operands<'_> {
        let mut inputs = self.own_inputs();
        if let Some(epilogue) = self.epilogue() {
            inputs.extend(epilogue.inputs(self.own_outputs()[0].slot));
        }
        inputs
    }

    /// The views that the kernel writes, each in a slot of its own.
    pub fn outputs(&self) -> Operands<'_> {
        match self.epilogue() {
            Some(epilogue) => epilogue.outputs().collect(),
            None => self.own_outputs(),
        }
    }

    /// Whether the output may share a buffer with an input that has the same positions. Such a
    /// kernel never reads a position after it has written it.
    pub fn may_run_in_place(&self) -> bool {
        matches!(self, Self::Map(_) | Self::Convert(_) | Self::RowNorm(_))
    }
}
