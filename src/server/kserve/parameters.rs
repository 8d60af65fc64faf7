//! Refuses the settings in a `parameters` map that ask for something that Tenside does not do.

use std::collections::BTreeMap;

use tenside_core::error::{Result, bail};

use super::quoted;
use crate::proto::inference::InferParameter;
use crate::proto::inference::infer_parameter::ParameterChoice;

/// For the map of a request, an input or an output.
pub(super) fn check_parameters(parameters: &BTreeMap<String, InferParameter>) -> Result<()> {
    for (key, value) in parameters {
        let advice = match key.as_str() {
            // Every response on a stream is marked as final, so no empty one is ever needed.
            "triton_enable_empty_final_response" => continue,
            // Some clients send these with every request.
            "sequence_id" | "sequence_start" | "sequence_end" | "priority" | "timeout"
            | "classification"
                if is_off(value) =>
            {
                continue;
            }
            "sequence_id" | "sequence_start" | "sequence_end" => {
                "models keep no state for sequences"
            }
            "priority" => "requests have no priorities",
            "timeout" => "give the call a deadline instead",
            "classification" => "store a program that calls the model and then `top_k`",
            "shared_memory_region" | "shared_memory_offset" | "shared_memory_byte_size" => {
                "tensors go in the messages, not in shared memory"
            }
            _ => "a model takes only `inputs`",
        };
        let key = quoted(key);
        bail!(Unsupported, "the setting {key} is not supported; {advice}");
    }
    Ok(())
}

fn is_off(value: &InferParameter) -> bool {
    use ParameterChoice::*;
    match &value.parameter_choice {
        None | Some(BoolParam(false) | Int64Param(0) | Uint64Param(0)) => true,
        Some(StringParam(text)) => text.is_empty(),
        Some(_) => false,
    }
}
