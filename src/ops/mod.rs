//! What each op means. A family's file checks its message against its operands' types, works out
//! its results, and adds the kernels that compute them to a [`Graph`].

mod attention;
mod create;
mod elementwise;
mod formula;
mod index;
mod literal;
mod matmul;
mod movement;
mod normalise;
mod order;
mod reduce;
mod resize;
mod sequence;
mod size;
mod view;
mod window;

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

use smallvec::{SmallVec, smallvec};

use crate::proto::WireDType;

pub(crate) use self::literal::Literal;
pub(crate) use self::size::size_tensor;
use crate::proto::step::Op;
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::kernel::{Graph, Operand, ReduceKind, RowNormKind, Scalar};
use tenside_core::tensor::{DType, Shape};

pub(crate) type Results = SmallVec<[Operand; 1]>;

/// The graph so far, and the values that a step can name.
pub(crate) struct Lowering<'a> {
    pub(crate) graph: &'a mut Graph,
    pub(crate) values: &'a HashMap<&'a str, Operand>,
    /// Those of the values that are sizes.
    pub(crate) sizes: &'a HashMap<&'a str, Scalar>,
    /// Is set if the step's result is one.
    pub(crate) size: Option<Scalar>,
}

impl Deref for Lowering<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.graph
    }
}

impl DerefMut for Lowering<'_> {
    fn deref_mut(&mut self) -> &mut Graph {
        self.graph
    }
}

impl<'a> Lowering<'a> {
    fn input(&self, name: &str) -> Result<&'a Operand> {
        ensure!(!name.is_empty(), InvalidProgram, "an operand is missing");
        let found = self.values.get(name);
        found.ok_or_else(|| error!(NameNotFound, "{name:?} is not bound"))
    }

    fn give_size(&mut self, size: Scalar) -> Operand {
        self.size = Some(size);
        size_tensor(self, size)
    }

    fn optional(&self, name: &str) -> Result<Option<&'a Operand>> {
        (!name.is_empty()).then(|| self.input(name)).transpose()
    }

    /// An operand whose dtype is in a class.
    fn typed(&self, name: &str, class: Class) -> Result<&'a Operand> {
        let operand = self.input(name)?;
        class.check(operand.dtype)?;
        Ok(operand)
    }

    fn optional_typed(&self, name: &str, class: Class) -> Result<Option<&'a Operand>> {
        let given = !name.is_empty();
        given.then(|| self.typed(name, class)).transpose()
    }

    /// The shape in a message that has both `shape` and `like`.
    fn shape_or_like(&self, sizes: &[i64], like: &str) -> Result<Shape> {
        let Some(like) = self.optional(like)? else {
            return Shape::from_wire(sizes);
        };
        ensure!(
            sizes.is_empty(),
            InvalidAttribute,
            "give `shape` or `like`, not both"
        );
        Ok(like.shape().clone())
    }

    /// `outputs` is how many names the step has for its results.
    pub(crate) fn lower(&mut self, op: &Op, outputs: usize) -> Result<Results> {
        let results = self.results_of(op, outputs)?;
        ensure!(
            results.len() == outputs,
            InvalidProgram,
            "it has {} results, but the step names {outputs} outputs",
            results.len()
        );
        for result in &results {
            Shape::check_rank(result.rank())?;
            result.block_axis()?;
        }
        Ok(results)
    }

    fn results_of(&mut self, op: &Op, outputs: usize) -> Result<Results> {
        let cx = self;
        let result = match op {
            Op::Create(m) => create::create(cx, m),
            Op::Arange(m) => create::arange(cx, m),
            Op::Linspace(m) => create::linspace(cx, m),
            Op::Eye(m) => create::eye(cx, m),
            Op::RandomUniform(m) => create::random_uniform(cx, m),
            Op::RandomNormal(m) => create::random_normal(cx, m),
            Op::SizeOf(m) => create::size_of(cx, m),

            Op::Transpose(m) => view::transpose(cx, m),
            Op::Slice(m) => view::slice(cx.input(&m.input)?, &m.ranges),
            Op::BroadcastTo(m) => view::broadcast_to(cx, m),
            Op::Squeeze(m) => view::squeeze(cx, m),
            Op::ExpandDims(m) => view::expand_dims(cx, m),
            Op::Split(m) => return view::split(cx, m, outputs),
            Op::AsStrided(m) => view::as_strided(cx, m),
            Op::Bitcast(m) => cx.input(&m.input)?.bitcast(DType::from_wire(m.dtype)?),
            Op::Reshape(m) => view::reshape(cx, m),
            Op::Flatten(m) => view::flatten(cx, m),
            Op::Unflatten(m) => view::unflatten(cx, m),
            Op::Contiguous(m) => cx.input(&m.input).and_then(|x| cx.contiguous(x)),

            Op::Copy(m) => cx.input(&m.input).and_then(|x| cx.copy_as(x, x.dtype)),
            Op::ToDtype(m) => movement::to_dtype(cx, m),
            Op::ToDevice(m) => movement::to_device(cx, m),
            Op::Concat(m) => movement::concat(cx, m),
            Op::Stack(m) => movement::stack(cx, m),
            Op::Pad(m) => movement::pad(cx, m),
            Op::Tile(m) => movement::tile(cx, m),
            Op::Tril(m) => movement::triangle(cx, m, true),
            Op::Triu(m) => movement::triangle(cx, m, false),

            Op::Take(m) => index::take(cx, m),
            Op::TakeAlongAxis(m) => index::take_along_axis(cx, m),
            Op::Scatter(m) => index::scatter(cx, m),
            Op::SliceUpdate(m) => index::slice_update(cx, m),

            Op::Sum(m) => reduce::plain(cx, m, ReduceKind::Sum),
            Op::Prod(m) => reduce::plain(cx, m, ReduceKind::Prod),
            Op::Mean(m) => reduce::plain(cx, m, ReduceKind::Mean),
            Op::Max(m) => reduce::plain(cx, m, ReduceKind::Max),
            Op::Min(m) => reduce::plain(cx, m, ReduceKind::Min),
            Op::Any(m) => reduce::plain(cx, m, ReduceKind::Any),
            Op::All(m) => reduce::plain(cx, m, ReduceKind::All),
            Op::Var(m) => reduce::variance(cx, m),
            Op::VectorNorm(m) => reduce::vector_norm(cx, m),
            Op::Argmax(m) => reduce::extreme_index(cx, m, ReduceKind::ArgMax),
            Op::Argmin(m) => reduce::extreme_index(cx, m, ReduceKind::ArgMin),
            Op::CumulativeSum(m) => reduce::cumulative_sum(cx, m),

            Op::TopK(m) => return order::top_k(cx, m),
            Op::Sort(m) => order::sort(cx, m, false),
            Op::Argsort(m) => order::sort(cx, m, true),

            Op::Matmul(m) => matmul::matmul(cx, m),
            Op::QuantizeRows(m) => return matmul::quantize_rows(cx, m),

            Op::Softmax(m) => normalise::softmax(cx, m, RowNormKind::Softmax),
            Op::LogSoftmax(m) => normalise::softmax(cx, m, RowNormKind::LogSoftmax),
            Op::LayerNorm(m) => normalise::layer_norm(cx, m),
            Op::RmsNorm(m) => normalise::rms_norm(cx, m),
            Op::BatchNorm(m) => normalise::batch_norm(cx, m),
            Op::Normalize(m) => normalise::normalize(cx, m),

            Op::Attention(m) => attention::attention(cx, m),
            Op::Rope(m) => sequence::rope(cx, m),
            Op::LstmCell(m) => return sequence::lstm_cell(cx, m),

            Op::Conv1d(m) => window::conv(cx, m, 1),
            Op::Conv2d(m) => window::conv(cx, m, 2),
            Op::MaxPool1d(m) => window::max_pool(cx, m, 1),
            Op::MaxPool2d(m) => window::max_pool(cx, m, 2),
            Op::AvgPool1d(m) => window::avg_pool(cx, m, 1),
            Op::AvgPool2d(m) => window::avg_pool(cx, m, 2),
            Op::Resize(m) => resize::resize(cx, m),

            _ => elementwise::lower(cx, op),
        };
        Ok(smallvec![result?])
    }
}

/// The dtypes that an operand may have.
#[derive(Clone, Copy)]
enum Class {
    Plain,
    Number,
    Float,
    Integer,
    Bool,
}

impl Class {
    fn check(self, dtype: DType) -> Result<DType> {
        let (fits, wanted) = match self {
            Self::Plain => (dtype.is_plain(), "a plain dtype"),
            Self::Number => (dtype.is_float() || dtype.is_integer(), "a plain number"),
            Self::Float => (dtype.is_float(), "f16, bf16, f32 or f64"),
            Self::Integer => (dtype.is_integer(), "an integer dtype"),
            Self::Bool => (dtype == DType::Bool, "bool"),
        };
        ensure!(
            fits,
            InvalidDtype,
            "it needs {wanted}, not {dtype}; convert with to_dtype"
        );
        Ok(dtype)
    }

    /// Reads a dtype field that has a default.
    fn dtype_or(self, field: i32, default: DType) -> Result<DType> {
        self.check(DType::from_optional_wire(field)?.unwrap_or(default))
    }
}

fn same_dtype(a: &Operand, b: &Operand) -> Result<()> {
    ensure!(
        a.dtype == b.dtype,
        InvalidDtype,
        "{} and {} differ; convert one with to_dtype",
        a.dtype,
        b.dtype
    );
    Ok(())
}

fn need_rank(operand: &Operand, least: usize) -> Result<()> {
    ensure!(
        operand.rank() >= least,
        InvalidShape,
        "it needs rank {least} or more, not {}",
        operand.rank()
    );
    Ok(())
}

/// Refuses an operand that is not a vector of this length.
fn need_vector(operand: &Operand, len: usize, what: &str) -> Result<()> {
    ensure!(
        operand.shape()[..] == [len],
        InvalidShape,
        "{what} must have shape [{len}]"
    );
    Ok(())
}

/// Reads an enum field.
fn choice<T: TryFrom<i32>>(number: i32, field: &str) -> Result<T> {
    match T::try_from(number) {
        Ok(value) => Ok(value),
        Err(_) => bail!(InvalidAttribute, "there is no {field} number {number}"),
    }
}
