//! `tenside show`

use std::collections::BTreeSet;

use prost_reflect::{DynamicMessage, MapKey, Value};
use tenside_core::error::Reason;
use tenside_core::memory::{Budget, Pool};
use tenside_core::tensor::DType;
use tenside_cpu::{Cpu, InstructionSet};

use super::Outcome;
use super::output::{print_json, print_table, size};
use super::preview::preview;
use super::remote::Remote;
use crate::client::Client;
use crate::devices::Devices;
use crate::proto::size::Kind;
use crate::proto::{
    GetProgramRequest, GetProgramResponse, GetTensorRequest, RegisterProgramRequest, Size, Step,
    TensorHandle, TensorType, WireDType, descriptor,
};
use crate::stored_program::{Definition, StoredProgram};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside show shared/minilm/pooler.dense.weight
  tenside show shared/search --json")]
pub(super) struct Show {
    /// A tensor or a stored program
    name: String,

    /// Print a stored program's graph, after the passes that optimise it
    #[arg(long, conflicts_with = "json")]
    graph: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Show {
    pub(super) async fn execute(self) -> Outcome {
        let (client, name) = (self.remote.connect().await?, self.name);
        if self.graph {
            return print_graph(client.get_program(GetProgramRequest { name }).await?);
        }
        let request = GetTensorRequest { name: name.clone() };
        match client.get_tensor(request).await {
            Ok(reply) if self.remote.json => print_json(&reply),
            Ok(reply) => print_tensor(&client, &reply.tensor.unwrap_or_default()).await,
            Err(error) if error.reason() == Some(Reason::WrongKind.as_str()) => {
                match client.get_program(GetProgramRequest { name }).await? {
                    reply if self.remote.json => print_json(&reply),
                    reply => print_program(reply),
                }
            }
            Err(error) => Err(error.into()),
        }
    }
}

async fn print_tensor(client: &Client, tensor: &TensorHandle) -> Outcome {
    let dtype = DType::from_wire(tensor.dtype)?;
    let holder = if tensor.mapped { "mapped" } else { "stored" };
    let (own, held) = (size(tensor.size_bytes), size(tensor.storage_bytes));
    let facts = [
        ("name", tensor.name.clone()),
        ("version", tensor.version.to_string()),
        ("dtype", dtype.to_string()),
        ("shape", format!("{:?}", tensor.shape)),
        ("strides", format!("{:?}", tensor.strides)),
        ("device", tensor.device.clone()),
        ("size", format!("{own} of {held} {holder}")),
    ];
    print_sections(facts, preview(client, tensor, dtype).await?)
}

fn print_program(reply: GetProgramResponse) -> Outcome {
    let program = reply.program.unwrap_or_default();
    let parameter = |name: &String| match program.parameter_types.get(name) {
        Some(declared) => format!("{name}: {}", describe_type(declared)),
        None => name.clone(),
    };
    let parameters: Vec<_> = program.parameters.iter().map(parameter).collect();
    let facts = [
        ("name", program.name.clone()),
        ("version", program.version.to_string()),
        ("parameters", parameters.join(", ")),
        ("results", program.results.join(", ")),
    ];
    let width = reply.steps.len().to_string().len();
    let line = |(nth, step)| format!("{nth:width$}  {}", describe_step(step));
    print_sections(facts, reply.steps.iter().enumerate().map(line).collect())
}

/// Runs the server's passes here, so it shows what a server of this command's release would run.
fn print_graph(reply: GetProgramResponse) -> Outcome {
    let handle = reply.program.unwrap_or_default();
    let definition = Definition::new(RegisterProgramRequest {
        parameters: handle.parameters,
        parameter_types: handle.parameter_types,
        steps: reply.steps,
        results: handle.results,
        ..RegisterProgramRequest::default()
    });
    let budget = Budget::server(u64::MAX);
    let cpu = Cpu::new(InstructionSet::Avx512, 1, Pool::new(budget.clone()));
    let stored = StoredProgram::new(definition, &Devices::new(cpu, None), budget)?;
    let text = stored.program.graph().to_string();
    print_table(text.lines().map(|line| [line.to_owned()]))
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

fn describe_step(step: &Step) -> String {
    let outputs = step.outputs.join(", ");
    let Some(op) = &step.op else {
        return format!("{outputs} = an op that is newer than this command");
    };
    let mut message = DynamicMessage::new(descriptor::<Step>());
    message
        .transcode_from(step)
        .expect("the descriptor is that of the step");
    let mut names = Vec::new();
    if let Some(fields) = message.get_field_by_name(op.name()) {
        collect_texts(&fields, &mut names);
    }
    let line = format!("{outputs} = {}({})", op.name(), names.join(", "));
    match step.label.as_str() {
        "" => line,
        label => format!("{line}  # {label}"),
    }
}

/// The texts in a field, which name an op's operands, its device or the program that it calls.
fn collect_texts(field: &Value, texts: &mut Vec<String>) {
    match field {
        Value::String(text) => texts.push(text.clone()),
        Value::List(items) => items.iter().for_each(|item| collect_texts(item, texts)),
        Value::Message(message) => message
            .fields()
            .for_each(|(_, field)| collect_texts(field, texts)),
        Value::Map(entries) => {
            let entry = |(key, value): (&MapKey, &Value)| {
                Some(format!("{}={}", key.as_str()?, value.as_str()?))
            };
            let sorted: BTreeSet<_> = entries.iter().filter_map(entry).collect();
            texts.extend(sorted);
        }
        _ => {}
    }
}

fn print_sections<const N: usize>(facts: [(&str, String); N], lines: Vec<String>) -> Outcome {
    print_table(facts.map(|(label, value)| [label.into(), value]))?;
    let lines = [String::new()].into_iter().chain(lines);
    print_table(lines.map(|line| [line]))
}
