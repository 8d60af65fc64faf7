//! Elements that a message spells out.

use bytes::Bytes;
use tenside_core::error::{Result, ensure};
use tenside_core::tensor::{DType, Shape};
use tenside_graph::ops::{Elements, Literal, check_string_count};

use crate::proto::{TensorData, WireDType};

/// The elements from whichever of their fields is given.
pub(super) enum Given {
    Nothing,
    Numbers(Elements),
    Strings(Vec<Bytes>),
}

impl Given {
    pub(super) fn new(
        data: Bytes,
        values: Vec<f64>,
        int_values: Vec<i64>,
        string_values: Vec<String>,
        bytes_values: Vec<Bytes>,
    ) -> Result<Self> {
        let lens = [
            data.len(),
            values.len(),
            int_values.len(),
            string_values.len(),
            bytes_values.len(),
        ];
        ensure!(
            lens.iter().filter(|&&len| len > 0).count() <= 1,
            InvalidData,
            "give only one of `data`, `values`, `int_values`, `string_values` and `bytes_values`"
        );
        Ok(match lens.iter().position(|&len| len > 0) {
            Some(0) => Self::Numbers(Elements::from_bytes(data)),
            Some(1) => Self::Numbers(Elements::from_floats(values)),
            Some(2) => Self::Numbers(Elements::from_integers(int_values)),
            Some(3) => Self::Strings(string_values.into_iter().map(Bytes::from).collect()),
            Some(_) => Self::Strings(bytes_values),
            None => Self::Nothing,
        })
    }

    /// Fills in what strings may leave out. One is a single string, and any other number a list.
    pub(super) fn complete_strings(&self, dtype: &mut Option<DType>, shape: &mut Vec<i64>) {
        let count = match self {
            Self::Strings(all) => all.len(),
            Self::Nothing if *dtype == Some(DType::String) => 0,
            _ => return,
        };
        dtype.get_or_insert(DType::String);
        if shape.is_empty() && count != 1 {
            shape.push(count as i64);
        }
    }

    pub(super) fn into_elements(self) -> Result<Option<Elements>> {
        match self {
            Self::Nothing => Ok(None),
            Self::Numbers(elements) => Ok(Some(elements)),
            Self::Strings(all) => Elements::from_strings(&all).map(Some),
        }
    }
}

/// A tensor whose elements fit its dtype and shape.
pub(crate) enum GivenTensor {
    Numbers(Literal),
    Strings(Shape, Vec<Bytes>),
}

pub(crate) fn read_tensor(tensor: TensorData) -> Result<GivenTensor> {
    let given = Given::new(
        tensor.data,
        tensor.values,
        tensor.int_values,
        tensor.string_values,
        tensor.bytes_values,
    )?;
    let mut dtype = DType::from_optional_wire(tensor.dtype)?;
    let mut shape = tensor.shape;
    // An empty list of strings, with no dtype and no shape, is a message with no field set.
    if matches!(given, Given::Nothing) && shape.is_empty() {
        dtype.get_or_insert(DType::String);
    }
    given.complete_strings(&mut dtype, &mut shape);
    let dtype = dtype.map_or_else(|| DType::from_wire(tensor.dtype), Ok)?;
    let shape = Shape::from_wire(&shape)?;
    match given {
        Given::Strings(all) => {
            check_string_count(dtype, &shape, all.len())?;
            Ok(GivenTensor::Strings(shape, all))
        }
        _ => {
            let elements = given.into_elements()?.unwrap_or_default();
            Literal::new(dtype, shape, elements).map(GivenTensor::Numbers)
        }
    }
}
