//! `tenside run`

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;

use tenside_core::error::{Error, Reason, Result, ensure, error};
use tenside_formats::{file_error, json_text};

use super::Outcome;
use super::inputs::Inputs;
use super::output::{print_json, print_names};
use super::remote::Remote;
use crate::arena::is_shared;
use crate::proto::{
    self, GetProgramResponse, ListResponse, RegisterProgramRequest, RunRequest, from_json,
};
use crate::stored_program::Definition;

#[derive(clap::Args)]
#[command(after_help = "\
A program is run once, and all its results are printed, up to the server's --max-message-size. They
are numbers unless --json is given. A program that writes to a table needs no results.

An intermediate is named by a parameter, a step's output or label, or a model's tensor, node or layer.
CALLEE::NAME is a value in the last call of that program, and STEP::NAME one in the call at that step.
A value in a loop is the last trip's. One in a branch that is not taken is empty.

Examples:
  tenside run search.json --input q=query.npy
  tenside run shared/embed --text texts=hello
  tenside run shared/embed --text texts=hello --stop-at nan
  tenside run shared/ask --sample --intermediate shared/embed::embeddings
  tenside run search.json --store")]
pub(super) struct Run {
    /// A Run request, a program as it is exported or shown, or a stored program's name; - is standard input
    file: PathBuf,

    #[command(flatten)]
    inputs: Inputs,

    /// Make up the inputs that are not given, from a stored program's signature
    #[arg(long, conflicts_with = "store")]
    sample: bool,

    /// Fail at the first step that gives such a number, and name it
    #[arg(long, value_enum, value_name = "NUMBER", conflicts_with = "store")]
    stop_at: Option<StopAt>,

    /// Also print a value inside a stored program, by its name or its step's label; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "store")]
    intermediate: Vec<String>,

    /// Store the program under its "name" rather than run it
    #[arg(long, conflicts_with_all = ["input", "text", "bytes", "argument", "dim"])]
    store: bool,

    #[command(flatten)]
    remote: Remote,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StopAt {
    Nan,
    /// An infinity that an operand already holds, as a mask does, passes
    NanOrInfinity,
}

impl Run {
    pub(super) async fn execute(self) -> Outcome {
        let within = |error: Error| error.context(format!("{:?}", self.file));
        let json = match self.stored_name() {
            Some(name) => serde_json::json!({ "program": name }).to_string().into(),
            None => (self.read().map_err(file_error))
                .map_err(|error| within(self.suggest_stored_name(error)))?,
        };
        if self.store {
            let program = program_from(&json).map_err(within)?;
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
        let is_named = self.stored_name().is_some();
        let (mut request, program) = request_from(&json).map_err(within)?;
        match self.stop_at {
            Some(StopAt::Nan) => request.set_stop_at(proto::StopAt::Nan),
            Some(StopAt::NanOrInfinity) => request.set_stop_at(proto::StopAt::NanOrInfinity),
            None => {}
        }
        if request.program.is_empty() || !request.fetch.is_empty() || !request.keep.is_empty() {
            request.fetch.extend_from_slice(&self.intermediate);
        }
        if !request.program.is_empty() {
            request.intermediates.extend(self.intermediate);
        }
        self.inputs.add_given(&mut request)?;
        let client = self.remote.connect().await?;
        if self.sample || self.inputs.has_sizes() {
            self.inputs.add_samples(&client, &mut request).await?;
        }
        if program.is_some() || is_named {
            request.max_fetch_bytes = client.limits().await?.max_message_bytes;
        }
        if let Some(program) = program {
            let supplied: BTreeSet<_> = request
                .inputs
                .keys()
                .chain(request.arguments.keys())
                .collect();
            program
                .check_supplied(supplied.into_iter().map(String::as_str))
                .map_err(within)?;
        }
        // People read numbers, and a program that asks for JSON gets what its request says.
        request.as_values |= !self.remote.json;
        print_json(&client.run(request).await?)
    }

    /// A file of that name comes first.
    fn stored_name(&self) -> Option<&str> {
        let name = self.file.to_str()?;
        let is_in_session =
            self.remote.session.is_some() && name != "-" && !name.ends_with(".json");
        let is_file = self.store || (self.file.exists() && !self.file.is_dir());
        ((is_shared(name) || is_in_session) && !is_file).then_some(name)
    }

    fn suggest_stored_name(&self, mut error: Error) -> Error {
        if error.reason == Reason::FileNotFound && !self.store && self.file.extension().is_none() {
            error.message += "; a stored program's name starts with shared/, or needs --session";
        }
        error
    }

    fn read(&self) -> std::io::Result<Vec<u8>> {
        if self.file.as_os_str() != "-" {
            return std::fs::read(&self.file);
        }
        let mut json = Vec::new();
        std::io::stdin().read_to_end(&mut json).map(|_| json)
    }
}

fn fields_of(json: &[u8]) -> Result<serde_json::Value> {
    // Whoever reads it as a message says what is wrong with it.
    Ok(serde_json::from_str(json_text(json)?).unwrap_or_default())
}

/// Whether it is what `tenside show --json` prints.
fn is_shown(fields: &serde_json::Value) -> bool {
    fields["program"].is_object()
}

fn program_from(json: &[u8]) -> Result<RegisterProgramRequest> {
    if !is_shown(&fields_of(json)?) {
        return from_json(json);
    }
    let shown: GetProgramResponse = from_json(json)?;
    let handle = shown.program.unwrap_or_default();
    ensure!(
        handle.model.is_none(),
        InvalidProgram,
        "it is an imported model, which has no steps; import its file"
    );
    Ok(RegisterProgramRequest {
        name: handle.name,
        parameters: handle.parameters,
        parameter_types: handle.parameter_types,
        steps: shown.steps,
        results: handle.results,
        result_form: handle.result_form,
        batch_on_gpu: shown.batch_on_gpu,
        ..RegisterProgramRequest::default()
    })
}

/// Also gives the program, if the file is one.
fn request_from(json: &[u8]) -> Result<(RunRequest, Option<Definition>)> {
    let fields = fields_of(json)?;
    let has = |name: &&str| fields.get(name).is_some();
    if !(is_shown(&fields) || ["name", "parameters", "results"].iter().any(has)) {
        return Ok((from_json(json)?, None));
    }
    let program = Definition::new(program_from(json)?);
    program.graph()?;
    let request = RunRequest {
        steps: program.steps(),
        parameter_types: program.parameter_types.clone(),
        fetch: program.results.clone(),
        ..RunRequest::default()
    };
    Ok((request, Some(program)))
}
