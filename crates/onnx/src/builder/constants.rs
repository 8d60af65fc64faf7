//! Makes tensors from numbers, reads numbers from constants, and gives any tensor a value.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::Scalar;
use tenside_core::tensor::DType;
use tenside_graph::ops::{self, Elements, Op, Term};
use tenside_graph::{Dim, Value};

use super::state::Builder;
use super::tensor::{Source, Tensor};

/// The most elements that an op may take from a constant as its settings.
const MAX_READ_ELEMENTS: usize = 1 << 16;
/// How far back the node that made a tensor is looked for.
const MAX_NODES_SEARCHED: usize = 256;

impl Builder<'_> {
    /// What an op's operand holds for this tensor. It is valid during the present step.
    pub(crate) fn value(&self, x: &Tensor) -> Result<Value> {
        match x.source() {
            Source::Value(value) => Ok(*value),
            Source::Constant(tensor) => self.value_of_constant(tensor),
            Source::Sizes(sizes) => self.value(&self.store_sizes(sizes, x)?),
            Source::Dequantized {
                weights,
                is_transposed,
            } => {
                let numbers = self.numbers_of_weights(weights)?;
                match is_transposed {
                    true => self.value(&self.transpose(&numbers, &[1, 0])?),
                    false => self.value(&numbers),
                }
            }
        }
    }

    pub(crate) fn optional_value(&self, x: Option<&Tensor>) -> Result<Option<Value>> {
        x.map(|x| self.value(x)).transpose()
    }

    /// Has kernels write sizes to a tensor with the dtype and the shape of `like`.
    fn store_sizes(&self, sizes: &[Dim], like: &Tensor) -> Result<Tensor> {
        let value_of = |size: &Dim| match *size {
            Dim::Fixed(number) => self.value(&self.scalar(DType::I64, number)?),
            Dim::Size(value) => Ok(value),
        };
        let stack = ops::Join {
            inputs: sizes.iter().map(value_of).collect::<Result<_>>()?,
            axis: 0,
            on_new_axis: true,
        };
        let vector = self.emit(stack, DType::I64, [Dim::Fixed(sizes.len() as i64)])?;
        let reshape = ops::Reshape {
            input: self.value(&self.convert(&vector, like.dtype())?)?,
            shape: like.shape().to_vec(),
            like: None,
        };
        self.emit_like(reshape, like)
    }

    /// As `cast`, but always by an op.
    pub(super) fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        if x.dtype() == dtype {
            return Ok(x.clone());
        }
        let convert = ops::ToDtype {
            input: self.value(x)?,
            dtype: Some(dtype),
            like: None,
            saturate: false,
        };
        self.emit(convert, dtype, x.shape().to_vec())
    }

    /// A tensor with one number everywhere. An integer dtype must be able to hold it.
    pub(crate) fn full(
        &self,
        dtype: DType,
        shape: &[Dim],
        number: impl Into<Scalar>,
    ) -> Result<Tensor> {
        let create = ops::Create {
            dtype: Some(dtype),
            shape: shape.to_vec(),
            like: None,
            elements: None,
            fill: Some(number.into()),
        };
        self.emit(create, dtype, shape.to_vec())
    }

    pub(crate) fn scalar(&self, dtype: DType, number: impl Into<Scalar>) -> Result<Tensor> {
        self.full(dtype, &[], number)
    }

    pub(crate) fn int_vector(&self, dtype: DType, numbers: Vec<i64>) -> Result<Tensor> {
        self.vector(dtype, numbers.len(), Elements::from_integers(numbers))
    }

    pub(crate) fn float_vector(&self, dtype: DType, numbers: Vec<f64>) -> Result<Tensor> {
        self.vector(dtype, numbers.len(), Elements::from_floats(numbers))
    }

    fn vector(&self, dtype: DType, len: usize, elements: Elements) -> Result<Tensor> {
        let shape = [Dim::Fixed(len as i64)];
        let create = ops::Create {
            dtype: Some(dtype),
            shape: shape.to_vec(),
            like: None,
            elements: Some(elements),
            fill: None,
        };
        self.emit(create, dtype, shape)
    }

    /// The vector 0, 1, 2 and so on.
    pub(crate) fn arange(&self, dtype: DType, len: impl Into<Dim>) -> Result<Tensor> {
        let len = len.into();
        let arange = ops::Arange {
            dtype,
            start: Term::Scalar(Scalar::Int(0)),
            step: Scalar::Int(1),
            stop: None,
            length: Some(len),
        };
        self.emit(arange, dtype, [len])
    }

    /// The elements in row-major order, if it is a constant.
    pub(crate) fn known_ints(&self, x: &Tensor) -> Result<Option<Vec<i64>>> {
        self.read(x, DType::I64, i64::from_le_bytes)
    }

    /// The elements in row-major order, if it is a constant.
    pub(crate) fn known_floats(&self, x: &Tensor) -> Result<Option<Vec<f64>>> {
        self.read(x, DType::F64, f64::from_le_bytes)
    }

    /// The element, if it is a constant with exactly one.
    pub(crate) fn known_scalar(&self, x: &Tensor) -> Result<Option<Scalar>> {
        if x.fixed_count() != Some(1) {
            return Ok(None);
        }
        let numbers = match x.dtype() {
            dtype if dtype.holds_floats() => {
                self.read(x, DType::F64, |word| f64::from_le_bytes(word).into())
            }
            DType::U64 => self.read(x, DType::U64, |word| {
                Scalar::Int(u64::from_le_bytes(word).into())
            }),
            _ => self.read(x, DType::I64, |word| i64::from_le_bytes(word).into()),
        };
        Ok(numbers?.map(|numbers| numbers[0]))
    }

    /// The number that every element is, if it is a short constant or has just been broadcast from one.
    pub(crate) fn known_fill(&self, x: &Tensor) -> Result<Option<i64>> {
        let mut source = x.clone();
        if let Source::Value(value) = *x.source() {
            let state = self.state();
            let producer = |value| {
                let mut recent = state.graph.nodes().iter().rev().take(MAX_NODES_SEARCHED);
                Some(&recent.find(|node| node.results[..] == [value])?.op)
            };
            if let Some(Op::BroadcastTo(broadcast)) = producer(value)
                && let Some(Op::Constant(constant)) = producer(broadcast.input)
            {
                source = Tensor::from_constant(constant.tensor.clone());
            }
        }
        if !matches!(source.fixed_count(), Some(count) if count as usize <= MAX_READ_ELEMENTS) {
            return Ok(None);
        }
        let all = self.known_ints(&source)?.unwrap_or_default();
        Ok(all
            .first()
            .copied()
            .filter(|first| all.iter().all(|other| other == first)))
    }

    fn read<T>(
        &self,
        x: &Tensor,
        dtype: DType,
        decode: fn([u8; 8]) -> T,
    ) -> Result<Option<Vec<T>>> {
        let Some(tensor) = x.as_constant() else {
            return Ok(None);
        };
        let count = tensor.layout.count();
        ensure!(
            count <= MAX_READ_ELEMENTS,
            LimitExceeded,
            "{x} is past the limit of {MAX_READ_ELEMENTS} elements for an op's settings"
        );
        let mut wide = self.convert(x, dtype)?;
        if (wide.as_constant()).is_some_and(|tensor| !tensor.layout.is_contiguous()) {
            let copy = ops::Copy {
                input: self.value(&wide)?,
                unless_contiguous: false,
            };
            wide = self.emit_like(copy, &wide)?;
        }
        Ok(wide.as_constant().map(|tensor| {
            let words = tensor.storage.buffer().bytes().as_chunks().0;
            let own = words.iter().skip(tensor.layout.offset()).take(count);
            own.copied().map(decode).collect()
        }))
    }
}
