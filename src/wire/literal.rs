//! Elements that a message spells out.

use bytes::Bytes;
use tenside_core::error::{Result, bail};
use tenside_core::tensor::{DType, Shape};
use tenside_graph::ops::{Elements, Literal};

use crate::proto::{TensorData, WireDType};

/// The elements from whichever of their three fields is given.
pub(super) fn elements(
    data: Bytes,
    values: Vec<f64>,
    int_values: Vec<i64>,
) -> Result<Option<Elements>> {
    Ok(
        match (data.is_empty(), values.is_empty(), int_values.is_empty()) {
            (true, true, true) => None,
            (false, true, true) => Some(Elements::from_bytes(data)),
            (true, false, true) => Some(Elements::from_floats(values)),
            (true, true, false) => Some(Elements::from_integers(int_values)),
            _ => bail!(
                InvalidData,
                "give only one of `data`, `values` and `int_values`"
            ),
        },
    )
}

pub(crate) fn literal(tensor: TensorData) -> Result<Literal> {
    let dtype = DType::from_wire(tensor.dtype)?;
    let shape = Shape::from_wire(&tensor.shape)?;
    let elements = elements(tensor.data, tensor.values, tensor.int_values)?;
    Literal::new(dtype, shape, elements.unwrap_or_default())
}
