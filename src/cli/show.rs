//! `tenside show`

use std::collections::BTreeSet;

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, Value};
use tenside_core::error::Reason;
use tenside_core::tensor::DType;

use super::Outcome;
use super::output::{print_json, print_rows, print_table, size};
use super::preview::preview;
use super::remote::Remote;
use super::signature::program_facts;
use super::table;
use crate::client::{self, Client};
use crate::proto::{
    GetProgramRequest, GetProgramResponse, GetTableRequest, GetTensorRequest, ProgramPart, Step,
    TensorHandle, WireDType, descriptor,
};

/// How many of a part's ops are named.
const MAX_SHOWN_OPS: usize = 6;

#[derive(clap::Args)]
#[command(after_help = "\
It fetches only what it prints: up to 8 columns of 6 rows of 2 matrices, or a table's 6 oldest rows.
Long strings are cut short. --json gives the handle, or a whole program.

Examples:
  tenside show shared/minilm/pooler.dense.weight
  tenside show shared/search --json")]
pub(super) struct Show {
    /// A tensor, a stored program or a table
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
        let as_program = GetProgramRequest {
            name: name.clone(),
            with_graph: self.graph,
            with_batching: !self.graph,
            with_parts: !self.graph,
            ..GetProgramRequest::default()
        };
        if self.graph {
            let text = client.get_program(as_program).await?.graph;
            return print_table(text.lines().map(|line| [line.to_owned()]));
        }
        let json = self.remote.json;
        let as_tensor = GetTensorRequest { name: name.clone() };
        match unless_wrong_kind(client.get_tensor(as_tensor).await)? {
            Some(reply) if json => return print_json(&reply),
            Some(reply) => return print_tensor(&client, &reply.tensor.unwrap_or_default()).await,
            None => {}
        }
        match unless_wrong_kind(client.get_program(as_program).await)? {
            Some(reply) if json => return print_json(&reply),
            Some(reply) => return print_program(reply),
            None => {}
        }
        let reply = client.get_table(GetTableRequest { name }).await?;
        if json {
            return print_json(&reply);
        }
        let handle = reply.table.unwrap_or_default();
        let rows = table::preview(&client, &handle).await?;
        print_table(table::table_facts(&handle))?;
        let gap = (!rows.is_empty()).then(Vec::new);
        print_rows(gap.into_iter().chain(rows))
    }
}

fn unless_wrong_kind<T>(reply: Result<T, client::Error>) -> Outcome<Option<T>> {
    match reply {
        Err(error) if error.reason() == Some(Reason::WrongKind.as_str()) => Ok(None),
        reply => Ok(Some(reply?)),
    }
}

async fn print_tensor(client: &Client, tensor: &TensorHandle) -> Outcome {
    let dtype = DType::from_wire(tensor.dtype)?;
    let holder = if tensor.mapped { "mapped" } else { "stored" };
    let held = size(tensor.storage_bytes);
    let size = match dtype {
        DType::String => format!("{held} {holder}"),
        _ => format!("{} of {held} {holder}", size(tensor.size_bytes)),
    };
    let facts = [
        ("name", tensor.name.clone()),
        ("version", tensor.version.to_string()),
        ("dtype", dtype.to_string()),
        ("shape", format!("{:?}", tensor.shape)),
        ("strides", format!("{:?}", tensor.strides)),
        ("device", tensor.device.clone()),
        ("size", size),
    ];
    let facts = facts.map(|(label, value)| [label.into(), value]);
    print_sections(facts.into(), preview(client, tensor, dtype).await?)
}

fn print_program(reply: GetProgramResponse) -> Outcome {
    let width = reply.steps.len().to_string().len();
    let line = |(nth, step)| format!("{nth:width$}  {}", describe_step(step));
    let lines = reply.steps.iter().enumerate().map(line).collect();
    let handle = reply.program.unwrap_or_default();
    let mut facts = program_facts(&handle);
    let of_model = handle.model.iter().map(|model| &model.device);
    let mut devices = reply.parts.iter().map(|part| &part.device).chain(of_model);
    if devices.any(|device| device != "cpu") {
        let row = |part: &ProgramPart| [format!("on {}", part.device), describe_part(part)];
        facts.extend(reply.parts.iter().map(row));
    }
    facts.extend(reply.batching.map(|batching| match batching.batches {
        true => ["batches".into(), "yes".into()],
        false => ["batches".into(), format!("no: {}", batching.obstacle)],
    }));
    print_sections(facts, lines)
}

/// As in `steps 2-40: Gather, Add, LayerNormalization`.
fn describe_part(part: &ProgramPart) -> String {
    let steps = match part.first_step == part.last_step {
        true => format!("step {}", part.first_step),
        false => format!("steps {}-{}", part.first_step, part.last_step),
    };
    let (shown, others) = part.ops.split_at(part.ops.len().min(MAX_SHOWN_OPS));
    match others.len() {
        0 => format!("{steps}: {}", shown.join(", ")),
        count => format!("{steps}: {} and {count} more", shown.join(", ")),
    }
}

fn describe_step(step: &Step) -> String {
    let outputs = match &step.outputs[..] {
        [] => String::new(),
        names => format!("{} = ", names.join(", ")),
    };
    let Some(op) = &step.op else {
        return format!("{outputs}an op that is newer than this command");
    };
    let mut message = DynamicMessage::new(descriptor::<Step>());
    message
        .transcode_from(step)
        .expect("the descriptor is that of the step");
    let mut names = Vec::new();
    if let Some(fields) = message.get_field_by_name(op.name()) {
        collect_texts(&fields, &mut names);
    }
    let line = format!("{outputs}{}({})", op.name(), names.join(", "));
    match step.label.as_str() {
        "" => line,
        label => format!("{line}  # {label}"),
    }
}

/// The texts in a field, which name an op's operands, its device or the program that it calls, and
/// the scalars that stand in place of an operand.
fn collect_texts(field: &Value, texts: &mut Vec<String>) {
    match field {
        Value::String(text) => texts.push(text.clone()),
        Value::List(items) => items.iter().for_each(|item| collect_texts(item, texts)),
        Value::Message(message) => message
            .fields()
            .filter(|(declared, _)| declared.name() != "string_values")
            .for_each(|(declared, field)| match field {
                Value::F64(number) if is_operand(&declared) => texts.push(format!("{number:?}")),
                Value::I64(number) if is_operand(&declared) => texts.push(number.to_string()),
                _ => collect_texts(field, texts),
            }),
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

/// Whether it is one of several forms of a field, of which another is a tensor's name.
fn is_operand(field: &FieldDescriptor) -> bool {
    let forms = field.containing_oneof();
    forms.is_some_and(|forms| {
        forms
            .fields()
            .any(|form| matches!(form.kind(), Kind::String))
    })
}

fn print_sections(facts: Vec<[String; 2]>, lines: Vec<String>) -> Outcome {
    print_table(facts)?;
    if lines.is_empty() {
        return Ok(());
    }
    let lines = [String::new()].into_iter().chain(lines);
    print_table(lines.map(|line| [line]))
}
