//! Numbers and strings that a request spells out: scalars, fills and whole tensors.

use std::fmt::{self, Write};

use bytemuck::Pod;
use bytes::Bytes;
use tenside_core::error::{Error, Reason, Result, ensure};
use tenside_core::kernel::{Node, Operand, Scalar};
use tenside_core::strings;
use tenside_core::tensor::{DType, Device, Kind, Layout, Shape};

use super::fields::Field;
use super::formula::Formula;
use crate::kernels::KernelGraph;

/// The text of an op has no more of its elements than this.
const MAX_PRINTED_BYTES: usize = 256;

/// The scalar as `dtype` takes it. One that an integer dtype cannot hold is refused for `reason`.
pub(super) fn fit(scalar: Scalar, dtype: DType, reason: Reason) -> Result<Scalar> {
    let bits = 8 * dtype.block_bytes();
    let range = match dtype.kind() {
        Kind::Bool => 0..2,
        Kind::Unsigned => 0..1 << bits,
        Kind::Signed => -(1 << (bits - 1))..1 << (bits - 1),
        _ => return Ok(scalar),
    };
    let whole = match scalar {
        Scalar::Int(value) => Some(value),
        Scalar::Float(value) => (value.fract() == 0.0).then_some(value as i128),
    };
    let held = whole.filter(|value| range.contains(value)).map(Scalar::Int);
    held.ok_or_else(|| Error::new(reason, format!("{dtype} cannot hold {scalar}")))
}

/// Sets every element of a view to a scalar that fits its dtype.
pub(super) fn fill(kernels: &mut KernelGraph, output: &Operand, scalar: Scalar) -> Result<()> {
    // The scalar stays exact until its one rounding.
    let exact = match (scalar, output.dtype) {
        (_, DType::F32 | DType::U64) => output.dtype,
        (Scalar::Int(_), _) => DType::I64,
        (Scalar::Float(_), _) => DType::F64,
    };
    let mut formula = Formula::new(exact);
    formula.push(Node::Constant(scalar));
    if output.dtype.is_plain() {
        return formula.write(kernels, output);
    }
    let value = formula.finish(kernels, exact)?;
    kernels.assign(output, &value.broadcast_to(output.shape())?)
}

/// A tensor's elements in row-major order.
#[derive(Clone, Debug)]
pub struct Elements {
    /// `f64` or `i64` for numbers that are still to be converted, or `None` for the tensor's own
    /// little-endian bytes. For `string`, the bytes are a whole [buffer](strings).
    given_as: Option<DType>,
    string_count: usize,
    bytes: Bytes,
}

/// No elements.
impl Default for Elements {
    fn default() -> Self {
        Self::from_integers(Vec::new())
    }
}

impl Elements {
    pub fn from_bytes(bytes: Bytes) -> Self {
        Self {
            given_as: None,
            string_count: 0,
            bytes,
        }
    }

    pub fn from_strings(all: &[impl AsRef<[u8]>]) -> Result<Self> {
        let mut buffer = vec![0; strings::len_for(all)?];
        strings::write_all(all, &mut buffer);
        Ok(Self {
            given_as: Some(DType::String),
            string_count: all.len(),
            bytes: buffer.into(),
        })
    }

    pub(crate) fn empty_string() -> Self {
        Self::from_strings(&[""]).expect("one string is within the limit")
    }

    pub fn from_floats(values: Vec<f64>) -> Self {
        Self::from_numbers(DType::F64, values)
    }

    pub fn from_integers(values: Vec<i64>) -> Self {
        Self::from_numbers(DType::I64, values)
    }

    fn from_numbers<T: Pod + Send>(dtype: DType, mut values: Vec<T>) -> Self {
        struct Owner<T>(Vec<T>);

        impl<T: Pod> AsRef<[u8]> for Owner<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }

        values.shrink_to_fit();
        Self {
            given_as: Some(dtype),
            string_count: 0,
            bytes: Bytes::from_owner(Owner(values)),
        }
    }

    /// Whether its text has all of the elements.
    pub(crate) fn is_printed_whole(&self) -> bool {
        self.bytes.len() <= MAX_PRINTED_BYTES
    }

    /// The numbers that are still to be converted.
    fn numbers(&self) -> impl Iterator<Item = Scalar> {
        let words = self.given_as.map_or(&[][..], |_| self.bytes.as_chunks().0);
        words.iter().map(|&word| match self.given_as {
            Some(DType::F64) => Scalar::Float(f64::from_le_bytes(word)),
            _ => Scalar::Int(i64::from_le_bytes(word).into()),
        })
    }
}

impl Field for Elements {
    fn heap_bytes(&self) -> usize {
        self.bytes.len()
    }

    fn print(&self, text: &mut String) -> fmt::Result {
        if !self.is_printed_whole() {
            return write!(text, "<{} bytes>", self.bytes.len());
        }
        if self.given_as == Some(DType::String) {
            let list = Layout::contiguous(Shape::new([self.string_count]).map_err(|_| fmt::Error)?);
            let all = strings::Strings::new(&self.bytes, &list);
            let quoted = Vec::from_iter(all.iter().map(|x| format!("\"{}\"", x.escape_ascii())));
            return write!(text, "[{}]", quoted.join(", "));
        }
        if self.given_as.is_some() {
            return self.numbers().collect::<Vec<_>>().print(text);
        }
        text.push_str("0x");
        self.bytes
            .iter()
            .try_for_each(|byte| write!(text, "{byte:02x}"))
    }
}

/// Elements that have been checked against a dtype and a shape.
#[derive(Clone)]
pub struct Literal {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    /// The dtype of `bytes`, which a kernel converts from if it is not `dtype`.
    pub(crate) given_as: DType,
    pub(crate) bytes: Bytes,
}

impl Literal {
    pub fn new(dtype: DType, shape: Shape, elements: Elements) -> Result<Self> {
        if [Some(dtype), elements.given_as].contains(&Some(DType::String)) {
            return Self::of_strings(dtype, shape, elements);
        }
        let size = dtype.size_bytes(&shape)?;
        let given = elements.bytes.len();
        if elements.given_as.is_none() {
            ensure!(
                given == size,
                InvalidData,
                "{dtype}{shape} takes {size} bytes, not {given}"
            );
        } else {
            let count = shape.count();
            let given = given / size_of::<f64>();
            ensure!(
                given == count,
                InvalidData,
                "{dtype}{shape} takes {count} values, not {given}"
            );
            for number in elements.numbers() {
                fit(number, dtype, Reason::InvalidData)?;
            }
        }
        Ok(Self {
            dtype,
            shape,
            given_as: elements.given_as.unwrap_or(dtype),
            bytes: elements.bytes,
        })
    }

    fn of_strings(dtype: DType, shape: Shape, elements: Elements) -> Result<Self> {
        ensure!(
            elements.given_as == Some(DType::String) || elements.bytes.is_empty(),
            InvalidData,
            "strings go in `string_values` or `bytes_values`"
        );
        check_string_count(dtype, &shape, elements.string_count)?;
        Ok(Self {
            dtype,
            shape,
            given_as: dtype,
            bytes: elements.bytes,
        })
    }

    /// An i64 or an f64 of rank 0.
    pub(crate) fn scalar(number: Scalar) -> Self {
        let (dtype, bytes) = match number {
            Scalar::Int(value) => (DType::I64, (value as i64).to_le_bytes()),
            Scalar::Float(value) => (DType::F64, value.to_le_bytes()),
        };
        Self {
            dtype,
            shape: Shape::default(),
            given_as: dtype,
            bytes: Bytes::copy_from_slice(&bytes),
        }
    }

    /// Adds a slot that holds the elements as they were given.
    pub(crate) fn as_given(&self, kernels: &mut KernelGraph) -> Operand {
        let device = match self.dtype {
            DType::String => Device::Cpu,
            _ => kernels.device,
        };
        kernels.on(device, |kernels| {
            kernels.constant(self.given_as, self.shape.clone(), self.bytes.clone())
        })
    }

    /// What an optional parameter is when it is left out.
    pub fn empty_string() -> Self {
        Self {
            dtype: DType::String,
            shape: Shape::default(),
            given_as: DType::String,
            bytes: Elements::empty_string().bytes,
        }
    }
}

/// Refuses this many strings as the elements of a tensor, unless they fit it.
pub fn check_string_count(dtype: DType, shape: &Shape, given: usize) -> Result<()> {
    ensure!(
        dtype == DType::String,
        InvalidData,
        "strings cannot be the elements of {dtype}{shape}"
    );
    let count = shape.count();
    ensure!(
        given == count,
        InvalidData,
        "{dtype}{shape} takes {count} strings, not {given}"
    );
    Ok(())
}
