//! Describes a program's parameters and results, for ModelMetadata and ModelConfig.
//!
//! An undeclared datatype is `UNKNOWN`, and an undeclared shape `[-1]`. Only imported models declare their
//! results.

use tenside_core::error::Result;
use tenside_core::tensor::DType;

use super::SERVER_NAME;
use super::datatype::datatype_of;
use super::models::find_model;
use crate::engine::Call;
use crate::proto::inference::model_metadata_response::TensorMetadata;
use crate::proto::inference::*;
use crate::proto::size::Kind;
use crate::proto::{Size, TensorType, WireDType};
use crate::stored_program::Definition;

/// The protocol's size for an axis of any length.
const ANY_LENGTH: i64 = -1;

/// A parameter or a result, in the protocol's terms.
struct Described {
    name: String,
    datatype: (&'static str, DataType),
    /// `None` if the program takes or gives any rank.
    shape: Option<Vec<i64>>,
}

impl Described {
    fn new(name: &str, declared: Option<&TensorType>) -> Self {
        let dtype = declared.and_then(|declared| DType::from_wire(declared.dtype).ok());
        let len = |size: &Size| match size.kind {
            Some(Kind::Value(len)) => len,
            _ => ANY_LENGTH,
        };
        Self {
            name: name.into(),
            datatype: (dtype.and_then(datatype_of)).unwrap_or(("UNKNOWN", DataType::TypeInvalid)),
            shape: axes_of(declared).map(|axes| axes.iter().map(len).collect()),
        }
    }

    /// The shape from this axis on. The protocol has no way to say "any rank".
    fn dims(&self, first_axis: usize) -> Vec<i64> {
        let shape = self.shape.as_ref();
        shape.map_or(vec![ANY_LENGTH], |shape| shape[first_axis..].to_vec())
    }

    fn into_metadata(self) -> TensorMetadata {
        TensorMetadata {
            shape: self.dims(0),
            datatype: self.datatype.0.into(),
            name: self.name,
        }
    }
}

fn axes_of(declared: Option<&TensorType>) -> Option<&[Size]> {
    let declared = declared.filter(|declared| !declared.any_shape)?;
    Some(&declared.shape)
}

/// Triton has no scalar inputs, so its clients give such a parameter the shape `[1]`.
pub(super) fn is_scalar_parameter(definition: &Definition, name: &str) -> bool {
    axes_of(definition.parameter_types.get(name)).is_some_and(<[Size]>::is_empty)
}

/// Whether every parameter, and every result with a declared shape, starts with the same axis of any
/// length. In Triton's configuration each input also needs another axis.
pub(super) fn has_batch_axis(definition: &Definition) -> bool {
    let of_parameter = |name: &String| match axes_of(definition.parameter_types.get(name))? {
        [first, _, ..] => Some(first),
        _ => None,
    };
    let Some(batch) = definition.parameters.first().and_then(of_parameter) else {
        return false;
    };
    let may_be_batch = match batch.kind {
        Some(Kind::Name(_)) => true,
        // Nothing says that two axes without a name have one length.
        None => definition.parameters.len() == 1,
        Some(Kind::Value(_)) => false,
    };
    let mut parameters = (definition.parameters.iter()).chain(&definition.optional_parameters);
    let mut results = (definition.result_types.values()).filter_map(|own| axes_of(Some(own)));
    may_be_batch
        && parameters.all(|name| of_parameter(name) == Some(batch))
        && results.all(|axes| axes.first() == Some(batch))
}

fn inputs(definition: &Definition) -> impl Iterator<Item = Described> {
    let names = (definition.parameters.iter()).chain(&definition.optional_parameters);
    names.map(|name| {
        let mut input = Described::new(name, definition.parameter_types.get(name));
        if is_scalar_parameter(definition, name) {
            input.shape = Some(vec![1]);
        }
        input
    })
}

fn outputs(definition: &Definition) -> impl Iterator<Item = Described> {
    let names = definition.results.iter();
    names.map(|name| Described::new(name, definition.result_types.get(name)))
}

pub(super) fn model_metadata(
    call: &Call,
    request: ModelMetadataRequest,
) -> Result<ModelMetadataResponse> {
    let model = find_model(call, &request.name, &request.version)?;
    let definition = &model.program.definition;
    Ok(ModelMetadataResponse {
        name: request.name,
        versions: vec![model.version.to_string()],
        platform: SERVER_NAME.into(),
        inputs: inputs(definition).map(Described::into_metadata).collect(),
        outputs: outputs(definition).map(Described::into_metadata).collect(),
    })
}

pub(super) fn model_config(
    call: &Call,
    request: ModelConfigRequest,
) -> Result<ModelConfigResponse> {
    let model = find_model(call, &request.name, &request.version)?;
    let definition = &model.program.definition;
    // Only memory limits a batch.
    let (max_batch_size, first_axis) = match has_batch_axis(definition) {
        true => (i32::MAX, 1),
        false => (0, 0),
    };
    let input = |(index, input): (usize, Described)| ModelInput {
        data_type: input.datatype.1.into(),
        dims: input.dims(first_axis),
        optional: index >= definition.parameters.len(),
        name: input.name,
    };
    let output = |output: Described| ModelOutput {
        data_type: output.datatype.1.into(),
        dims: output.dims(first_axis),
        name: output.name,
    };
    let config = Some(ModelConfig {
        name: request.name,
        platform: SERVER_NAME.into(),
        backend: SERVER_NAME.into(),
        max_batch_size,
        input: inputs(definition).enumerate().map(input).collect(),
        output: outputs(definition).map(output).collect(),
    });
    Ok(ModelConfigResponse { config })
}
