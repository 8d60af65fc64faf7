//! `tenside show`

use tenside_core::error::Reason;
use tenside_core::tensor::DType;

use super::Outcome;
use super::output::{print_json, print_table, size};
use super::preview::preview;
use super::remote::Remote;
use crate::client::Client;
use crate::proto::WireDType;
use crate::proto::{GetProgramRequest, GetProgramResponse, GetTensorRequest, Step, TensorHandle};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside show shared/minilm/pooler.dense.weight
  tenside show shared/search --json")]
pub(super) struct Show {
    /// A tensor or a stored program
    name: String,

    #[command(flatten)]
    remote: Remote,
}

impl Show {
    pub(super) async fn execute(self) -> Outcome {
        let (client, name) = (self.remote.connect().await?, self.name);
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
    let facts = [
        ("name", program.name),
        ("version", program.version.to_string()),
        ("parameters", program.parameters.join(", ")),
        ("results", program.results.join(", ")),
    ];
    let width = reply.steps.len().to_string().len();
    let line = |(nth, step)| format!("{nth:width$}  {}", describe(step));
    print_sections(facts, reply.steps.iter().enumerate().map(line).collect())
}

fn describe(step: &Step) -> String {
    let outputs = step.outputs.join(", ");
    let Some(op) = &step.op else {
        return format!("{outputs} = an op that is newer than this command");
    };
    let operands: Vec<_> = op.operands().iter().map(|(_, name)| *name).collect();
    format!("{outputs} = {}({})", op.name(), operands.join(", "))
}

fn print_sections<const N: usize>(facts: [(&str, String); N], lines: Vec<String>) -> Outcome {
    print_table(facts.map(|(label, value)| [label.into(), value]))?;
    let lines = [String::new()].into_iter().chain(lines);
    print_table(lines.map(|line| [line]))
}
