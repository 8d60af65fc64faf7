//! Describes a stored program's handle for people.

use std::collections::BTreeMap;

use tenside_core::tensor::DType;

use super::output::size;
use crate::proto::size::Kind;
use crate::proto::{ProgramHandle, Size, TensorType, WireDType};

/// A row for each fact. A model that was only checked has no name and no version.
pub(super) fn program_facts(program: &ProgramHandle) -> Vec<[String; 2]> {
    let mut facts = Vec::new();
    if program.version != 0 {
        facts.push(("name", program.name.clone()));
        facts.push(("version", program.version.to_string()));
    }
    facts.push((
        "parameters",
        typed(&program.parameters, &program.parameter_types),
    ));
    if !program.optional_parameters.is_empty() {
        let optional = typed(&program.optional_parameters, &program.parameter_types);
        facts.push(("optional", optional));
    }
    if !program.results.is_empty() {
        facts.push(("results", typed(&program.results, &program.result_types)));
    }
    if let Some(model) = &program.model {
        facts.push(("nodes", program.step_count.to_string()));
        facts.push(("weights", size(model.weight_bytes)));
        if model.tokenizer_bytes > 0 {
            facts.push(("tokenizer", size(model.tokenizer_bytes)));
        }
        facts.push(("device", model.device.clone()));
    }
    let row = |(label, value): (&str, String)| [label.into(), value];
    facts.into_iter().map(row).collect()
}

fn typed(names: &[String], types: &BTreeMap<String, TensorType>) -> String {
    let describe = |name: &String| match types.get(name) {
        Some(declared) => format!("{name}: {}", describe_type(declared)),
        None => name.clone(),
    };
    names.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// As in `i64[batch, length]`.
fn describe_type(declared: &TensorType) -> String {
    let dtype = DType::from_wire(declared.dtype).map_or("", DType::name);
    if declared.any_shape {
        return format!("{dtype}[...]");
    }
    let axis = |size: &Size| match &size.kind {
        Some(Kind::Value(len)) => len.to_string(),
        Some(Kind::Name(name)) => name.clone(),
        None => "?".into(),
    };
    let axes: Vec<_> = declared.shape.iter().map(axis).collect();
    format!("{dtype}[{}]", axes.join(", "))
}
