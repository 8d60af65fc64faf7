//! Numbers that a request spells out: scalars, fills and whole tensors.

use bytes::Bytes;
use tenside_core::error::{Error, Reason, Result, bail, ensure};
use tenside_core::kernel::{Graph, Node, Operand, Scalar};
use tenside_core::tensor::{DType, Kind, Shape};

use super::formula::Formula;
use crate::proto::TensorData;
use crate::proto::WireDType;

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
pub(super) fn fill(graph: &mut Graph, output: &Operand, scalar: Scalar) -> Result<()> {
    // The scalar stays exact until its one rounding.
    let exact = match (scalar, output.dtype) {
        (_, DType::F32 | DType::U64) => output.dtype,
        (Scalar::Int(_), _) => DType::I64,
        (Scalar::Float(_), _) => DType::F64,
    };
    let mut formula = Formula::new(exact);
    formula.push(Node::Constant(scalar));
    if output.dtype.is_plain() {
        return formula.write(graph, output);
    }
    let value = formula.finish(graph, exact)?;
    graph.assign(output, &value.broadcast_to(output.shape())?)
}

/// A tensor's elements in one of the three forms that messages have for them.
pub(crate) struct Literal<'a> {
    pub(super) data: &'a Bytes,
    pub(super) values: &'a [f64],
    pub(super) int_values: &'a [i64],
}

impl Literal<'_> {
    pub(crate) fn from_wire(graph: &mut Graph, tensor: &TensorData) -> Result<Operand> {
        let literal = Literal {
            data: &tensor.data,
            values: &tensor.values,
            int_values: &tensor.int_values,
        };
        let dtype = DType::from_wire(tensor.dtype)?;
        literal.lower(graph, dtype, Shape::from_wire(&tensor.shape)?)
    }

    /// How many of the forms are given.
    pub(super) fn forms(&self) -> usize {
        let lengths = [self.data.len(), self.values.len(), self.int_values.len()];
        lengths.into_iter().filter(|&len| len > 0).count()
    }

    pub(super) fn lower(&self, graph: &mut Graph, dtype: DType, shape: Shape) -> Result<Operand> {
        let (size, count) = (dtype.size_bytes(&shape)?, shape.count());
        ensure!(
            self.forms() <= 1,
            InvalidData,
            "give only one of `data`, `values` and `int_values`"
        );
        if !self.data.is_empty() {
            let given = self.data.len();
            ensure!(
                given == size,
                InvalidData,
                "{dtype}{shape} takes {size} bytes, not {given}"
            );
            return Ok(graph.constant(dtype, shape, self.data.clone()));
        }
        let given = self.values.len() + self.int_values.len();
        if given != count {
            bail!(
                InvalidData,
                "{dtype}{shape} takes {count} values, not {given}"
            );
        }
        let floats = self.values.iter().map(|&value| Scalar::Float(value));
        let integers = self
            .int_values
            .iter()
            .map(|&value| Scalar::Int(value.into()));
        for scalar in floats.chain(integers) {
            fit(scalar, dtype, Reason::InvalidData)?;
        }
        let (typed, bytes) = match self.values {
            [] => (DType::I64, bytemuck::cast_slice(self.int_values)),
            values => (DType::F64, bytemuck::cast_slice(values)),
        };
        let typed = graph.constant(typed, shape, Bytes::copy_from_slice(bytes));
        graph.cast(&typed, dtype)
    }
}
