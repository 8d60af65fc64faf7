//! `tenside run`

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use tenside_core::error::{Error, Result, bail, error};
use tenside_formats::{file_error, json_text};

use super::Outcome;
use super::local::read_tensor;
use super::output::{print_json, print_names};
use super::remote::{Remote, pair};
use super::steps::reverse_axes;
use crate::proto::{ListResponse, RegisterProgramRequest, RunRequest, TensorData, from_json};
use crate::stored_program::Definition;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside run search.json --input q=query.npy
  tenside run search.json --store")]
pub(super) struct Run {
    /// A Run request, or a program, which is what has "name", "parameters" or "results"; - is standard input
    file: PathBuf,

    /// A value from a file that holds one tensor, such as a .npy; may be repeated
    #[arg(long, value_name = "PARAMETER=FILE", value_parser = pair)]
    input: Vec<(String, String)>,

    /// A string; repeat a parameter to give it a list
    #[arg(long, value_name = "PARAMETER=TEXT", value_parser = pair)]
    text: Vec<(String, String)>,

    /// A string with the bytes of a file, such as a picture; repeat a parameter to give it a list
    #[arg(long, value_name = "PARAMETER=FILE", value_parser = pair)]
    bytes: Vec<(String, String)>,

    /// A value from a tensor on the server; may be repeated
    #[arg(long, value_name = "PARAMETER=NAME", value_parser = pair)]
    argument: Vec<(String, String)>,

    /// Store the program under its "name" rather than run it
    #[arg(long, conflicts_with_all = ["input", "text", "bytes", "argument"])]
    store: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Run {
    pub(super) async fn execute(self) -> Outcome {
        let within = |error: Error| error.context(format!("{:?}", self.file));
        let json = self.read().map_err(file_error).map_err(within)?;
        if self.store {
            let program: RegisterProgramRequest = from_json(&json).map_err(within)?;
            if program.name.is_empty() {
                let advice = r#"it has no "name" to be stored under; in Python, use to_json(name="shared/...")"#;
                return Err(within(error!(InvalidProgram, "{advice}")).into());
            }
            let reply = self
                .remote
                .connect()
                .await?
                .register_program(program)
                .await?;
            let programs = reply.program.into_iter().collect();
            return print_names(
                &ListResponse {
                    programs,
                    ..ListResponse::default()
                },
                self.remote.json,
            );
        }
        let (mut request, program) = request_from(&json).map_err(within)?;
        request.arguments.extend(self.argument);
        for (name, path) in self.input {
            add_input(&mut request, name, Path::new(&path))?;
        }
        request.inputs.extend(string_inputs(self.text, self.bytes)?);
        let client = self.remote.connect().await?;
        if let Some(program) = program {
            let supplied: BTreeSet<_> = request
                .inputs
                .keys()
                .chain(request.arguments.keys())
                .collect();
            program
                .check_supplied(supplied.into_iter().map(String::as_str))
                .map_err(within)?;
            request.max_fetch_bytes = client.limits().await?.max_message_bytes;
        }
        // People read numbers, and a program that asks for JSON gets what its request says.
        request.as_values |= !self.remote.json;
        print_json(&client.run(request).await?)
    }

    fn read(&self) -> std::io::Result<Vec<u8>> {
        if self.file.as_os_str() != "-" {
            return std::fs::read(&self.file);
        }
        let mut json = Vec::new();
        std::io::stdin().read_to_end(&mut json).map(|_| json)
    }
}

/// Also gives the program, if the file is one.
fn request_from(json: &[u8]) -> Result<(RunRequest, Option<Definition>)> {
    let fields = serde_json::from_str::<serde_json::Value>(json_text(json)?);
    let of_programs = ["name", "parameters", "results"];
    if !fields.is_ok_and(|fields| of_programs.iter().any(|name| fields.get(name).is_some())) {
        return Ok((from_json(json)?, None));
    }
    let program: RegisterProgramRequest = from_json(json)?;
    let program = Definition::new(program);
    program.graph()?;
    let request = RunRequest {
        steps: program.steps(),
        parameter_types: program.parameter_types.clone(),
        fetch: program.results.clone(),
        ..RunRequest::default()
    };
    Ok((request, Some(program)))
}

fn string_inputs(
    texts: Vec<(String, String)>,
    files: Vec<(String, String)>,
) -> Result<BTreeMap<String, TensorData>> {
    let mut inputs = BTreeMap::<_, TensorData>::new();
    for (name, text) in texts {
        inputs.entry(name).or_default().string_values.push(text);
    }
    for (name, path) in files {
        let bytes = std::fs::read(&path).map_err(file_error);
        let bytes = bytes.map_err(|error| error.context(format!("{path:?}")))?;
        inputs
            .entry(name)
            .or_default()
            .bytes_values
            .push(bytes.into());
    }
    Ok(inputs)
}

fn add_input(request: &mut RunRequest, name: String, path: &Path) -> Result<()> {
    let (tensor, is_column_major) = read_tensor(path)?;
    if is_column_major {
        if !request.program.is_empty() || request.parameter_types.contains_key(&name) {
            bail!(
                InvalidFile,
                "{path:?} is in Fortran order; use `tenside upload` and --argument"
            );
        }
        request
            .steps
            .insert(0, reverse_axes(&name, tensor.shape.len()));
    }
    request.inputs.insert(name, tensor);
    Ok(())
}
