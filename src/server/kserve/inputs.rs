//! Turns a request's tensors, raw or typed, into a run's inputs.

use std::collections::BTreeMap;
use std::fmt::Display;

use bytemuck::NoUninit;
use bytes::Bytes;
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::tensor::{DType, Shape};

use super::datatype::dtype_named;
use super::framing::{LENGTH_BYTES, split_strings};
use super::parameters::check_parameters;
use super::quoted;
use crate::proto::inference::model_infer_request::InferInputTensor;
use crate::proto::inference::{InferTensorContents, ModelInferRequest};
use crate::proto::{TensorData, WireDType};

/// At least as many strings as [`read_inputs`] will slice from the request's raw contents.
pub(super) fn count_raw_strings(request: &ModelInferRequest) -> usize {
    let count = |(input, raw): (&InferInputTensor, &Bytes)| {
        let stated = Shape::from_wire(&input.shape).map_or(0, |shape| shape.count());
        stated.min(raw.len() / LENGTH_BYTES)
    };
    let pairs = request.inputs.iter().zip(&request.raw_input_contents);
    let of_strings = pairs.filter(|(input, _)| input.datatype == "BYTES");
    of_strings.map(count).sum()
}

/// The elements in all of the fields.
pub(super) fn count_typed(contents: &InferTensorContents) -> usize {
    contents.bool_contents.len()
        + contents.int_contents.len()
        + contents.int64_contents.len()
        + contents.uint_contents.len()
        + contents.uint64_contents.len()
        + contents.fp32_contents.len()
        + contents.fp64_contents.len()
        + contents.bytes_contents.len()
}

/// Raw numbers are not copied. Typed ones are, once, which the decoded request has paid for.
pub(crate) fn read_inputs(
    inputs: Vec<InferInputTensor>,
    raw_contents: Vec<Bytes>,
) -> Result<BTreeMap<String, TensorData>> {
    ensure!(
        raw_contents.is_empty() || raw_contents.len() == inputs.len(),
        InvalidRequest,
        "there are {} inputs and {} `raw_input_contents`; give one for each input, or none",
        inputs.len(),
        raw_contents.len()
    );
    let mut raw_contents = raw_contents.into_iter();
    let mut tensors = BTreeMap::new();
    for mut input in inputs {
        let name = std::mem::take(&mut input.name);
        ensure!(
            !tensors.contains_key(&name),
            InvalidRequest,
            "the input {} is given twice",
            quoted(&name)
        );
        let tensor = read_input(input, raw_contents.next());
        let tensor = tensor.map_err(|error| error.context(format!("input {}", quoted(&name))))?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

fn read_input(input: InferInputTensor, raw: Option<Bytes>) -> Result<TensorData> {
    check_parameters(&input.parameters)?;
    let dtype = dtype_named(&input.datatype)?;
    let shape = Shape::from_wire(&input.shape)?;
    let contents = input.contents.unwrap_or_default();
    let mut tensor = TensorData {
        dtype: dtype.to_wire().into(),
        shape: input.shape,
        ..TensorData::default()
    };
    let Some(raw) = raw else {
        fill_from_typed(&mut tensor, dtype, &shape, contents)?;
        return Ok(tensor);
    };
    ensure!(
        count_typed(&contents) == 0,
        InvalidRequest,
        "give `contents` or `raw_input_contents`, not both"
    );
    match dtype {
        DType::String => tensor.bytes_values = split_strings(&raw, shape.count())?,
        _ => tensor.data = raw,
    }
    Ok(tensor)
}

fn fill_from_typed(
    tensor: &mut TensorData,
    dtype: DType,
    shape: &Shape,
    contents: InferTensorContents,
) -> Result<()> {
    let given = count_typed(&contents);
    let (field, data) = match dtype {
        DType::Bool => ("bool_contents", bytes_of(&contents.bool_contents)),
        DType::I8 => ("int_contents", narrow::<_, i8>(&contents.int_contents)?),
        DType::I16 => ("int_contents", narrow::<_, i16>(&contents.int_contents)?),
        DType::I32 => ("int_contents", bytes_of(&contents.int_contents)),
        DType::I64 => ("int64_contents", bytes_of(&contents.int64_contents)),
        DType::U8 => ("uint_contents", narrow::<_, u8>(&contents.uint_contents)?),
        DType::U16 => ("uint_contents", narrow::<_, u16>(&contents.uint_contents)?),
        DType::U32 => ("uint_contents", bytes_of(&contents.uint_contents)),
        DType::U64 => ("uint64_contents", bytes_of(&contents.uint64_contents)),
        DType::F32 => ("fp32_contents", bytes_of(&contents.fp32_contents)),
        DType::F64 => ("fp64_contents", bytes_of(&contents.fp64_contents)),
        DType::String => ("bytes_contents", Vec::new()),
        _ => ("raw_input_contents", Vec::new()),
    };
    let taken = match dtype {
        DType::String => contents.bytes_contents.len(),
        _ => data.len() / dtype.block_bytes(),
    };
    if taken < given {
        bail!(InvalidData, "the elements of {dtype} go only in `{field}`");
    }
    let count = shape.count();
    ensure!(
        taken == count,
        InvalidData,
        "{dtype}{shape} takes {count} elements, and `{field}` has {taken}"
    );
    tensor.data = data.into();
    tensor.bytes_values = contents.bytes_contents;
    Ok(())
}

fn bytes_of<T: NoUninit>(values: &[T]) -> Vec<u8> {
    bytemuck::cast_slice(values).to_vec()
}

/// The bytes of `values` as a narrower type, which must hold each of them.
fn narrow<Wide: Copy + Display, Narrow: TryFrom<Wide> + NoUninit>(
    values: &[Wide],
) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(values.len() * size_of::<Narrow>());
    for &value in values {
        let narrowed = Narrow::try_from(value).map_err(|_| {
            let dtype = std::any::type_name::<Narrow>();
            error!(InvalidData, "{dtype} cannot hold {value}")
        })?;
        bytes.extend_from_slice(bytemuck::bytes_of(&narrowed));
    }
    Ok(bytes)
}
