//! Checks which results a request wants, and writes them into its response.

use std::collections::{BTreeMap, HashSet};

use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::Transit;
use tenside_core::tensor::DType;

use super::datatype::datatype_of;
use super::framing::{join_strings, joined_len};
use super::parameters::check_parameters;
use super::quoted;
use crate::proto::inference::ModelInferResponse;
use crate::proto::inference::model_infer_request::InferRequestedOutputTensor;
use crate::proto::inference::model_infer_response::InferOutputTensor;
use crate::proto::{TensorData, WireDType};
use crate::stored_program::StoredProgram;

/// Each name once, in order. Only results count, though a run could also fetch any bound tensor.
pub(super) fn requested_names(
    program: &StoredProgram,
    outputs: &[InferRequestedOutputTensor],
) -> Result<Vec<String>> {
    let mut seen = HashSet::new();
    let mut names = Vec::new();
    for InferRequestedOutputTensor { name, parameters } in outputs {
        ensure!(
            program.result_index(name).is_some(),
            InvalidRequest,
            "the model has no output {}, only {:?}",
            quoted(name),
            program.definition.results
        );
        check_parameters(parameters).map_err(|error| in_output(error, name))?;
        if seen.insert(name) {
            names.push(name.clone());
        }
    }
    Ok(names)
}

/// Writes the fetched values in `order`. A version that was bound since the lookup may have other
/// results, which come last.
pub(super) fn write_outputs(
    response: &mut ModelInferResponse,
    mut fetched: BTreeMap<String, TensorData>,
    order: &[String],
    transit: &Transit,
) -> Result<()> {
    let ordered = order.iter().filter_map(|name| fetched.remove_entry(name));
    let ordered: Vec<_> = ordered.collect();
    for (name, tensor) in ordered.into_iter().chain(fetched) {
        let dtype = DType::from_wire(tensor.dtype)?;
        let (datatype, _) = datatype_of(dtype).ok_or_else(|| {
            let error = error!(Unsupported, "KServe has no datatype for {dtype}");
            in_output(error, &name)
        })?;
        response.raw_output_contents.push(match dtype {
            DType::String => {
                let mut buffer = transit.message_buffer(joined_len(&tensor.bytes_values))?;
                join_strings(&tensor.bytes_values, |piece| buffer.append(piece));
                buffer.into_bytes()
            }
            _ => tensor.data,
        });
        response.outputs.push(InferOutputTensor {
            name,
            datatype: datatype.into(),
            shape: tensor.shape,
        });
    }
    Ok(())
}

fn in_output(error: Error, name: &str) -> Error {
    error.context(format!("output {}", quoted(name)))
}
