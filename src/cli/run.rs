//! `tenside run`

use std::io::Read;
use std::path::{Path, PathBuf};

use super::Outcome;
use super::local::Local;
use super::output::{print_json, print_names};
use super::remote::{Remote, pair};
use crate::error::{Error, Result, bail};
use crate::formats::{Model, file_error};
use crate::proto::step::Op;
use crate::proto::{
    ListResponse, RegisterProgramRequest, RunRequest, Step, TensorData, Transpose, from_json,
    json_text,
};

#[derive(clap::Args)]
pub(super) struct Run {
    /// A Run request, or a program, which is what has "results"; - is standard input
    file: PathBuf,

    /// A value from a file that holds one tensor, such as a .npy; may be repeated
    #[arg(long, value_name = "PARAMETER=FILE", value_parser = pair)]
    input: Vec<(String, String)>,

    /// A value from a tensor on the server; may be repeated
    #[arg(long, value_name = "PARAMETER=NAME", value_parser = pair)]
    argument: Vec<(String, String)>,

    /// Store the program under its "name" rather than run it
    #[arg(long, conflicts_with_all = ["input", "argument"])]
    store: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Run {
    pub(super) async fn execute(self) -> Outcome {
        let within = |error: Error| error.context(format!("{:?}", self.file));
        let json = self.read().map_err(file_error).map_err(within)?;
        if self.store {
            let program = from_json(&json).map_err(within)?;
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
        let mut request = request_from(&json).map_err(within)?;
        request.arguments.extend(self.argument);
        for (name, path) in self.input {
            add_input(&mut request, name, Path::new(&path))?;
        }
        // People read numbers, and a program that asks for JSON gets what its request says.
        request.as_values |= !self.remote.json;
        print_json(&self.remote.connect().await?.run(request).await?)
    }

    fn read(&self) -> std::io::Result<Vec<u8>> {
        if self.file.as_os_str() != "-" {
            return std::fs::read(&self.file);
        }
        let mut json = Vec::new();
        std::io::stdin().read_to_end(&mut json).map(|_| json)
    }
}

fn request_from(json: &[u8]) -> Result<RunRequest> {
    let fields = serde_json::from_str::<serde_json::Value>(json_text(json)?);
    if !fields.is_ok_and(|fields| fields.get("results").is_some()) {
        return from_json(json);
    }
    let RegisterProgramRequest { steps, results, .. } = from_json(json)?;
    Ok(RunRequest {
        steps,
        fetch: results,
        ..RunRequest::default()
    })
}

fn add_input(request: &mut RunRequest, name: String, path: &Path) -> Result<()> {
    let entries = Model::open(&Local, path, &[])?.entries;
    let [entry] = &entries[..] else {
        bail!(
            InvalidFile,
            "{path:?} holds {} tensors, and an input is one",
            entries.len()
        );
    };
    let Ok(mut data) = bytemuck::try_zeroed_vec::<u8>(entry.size_bytes()) else {
        bail!(
            LimitExceeded,
            "{path:?} is too large for an input; use `tenside upload` and --argument"
        );
    };
    entry.read_into(&mut data, 1, || Ok(()))?;
    if entry.column_major {
        if !request.program.is_empty() {
            bail!(
                InvalidFile,
                "{path:?} is in Fortran order; use `tenside upload` and --argument"
            );
        }
        let axes = (0..entry.shape.rank() as i64).rev().collect();
        let op = Some(Op::Transpose(Transpose {
            input: name.clone(),
            axes,
        }));
        request.steps.insert(
            0,
            Step {
                outputs: vec![name.clone()],
                op,
            },
        );
    }
    let (dtype, shape) = (
        entry.dtype.to_wire().into(),
        entry.stored_shape()?.to_wire(),
    );
    request.inputs.insert(
        name,
        TensorData {
            dtype,
            shape,
            data: data.into(),
            ..TensorData::default()
        },
    );
    Ok(())
}
