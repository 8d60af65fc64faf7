//! `tenside run`

use std::io::Read;
use std::path::PathBuf;

use super::Outcome;
use super::output::{print_json, print_names};
use super::remote::Remote;
use crate::error::Error;
use crate::formats::file_error;
use crate::proto::{ListResponse, RegisterProgramRequest, RunRequest, from_json, json_text};

#[derive(clap::Args)]
pub(super) struct Run {
    /// A Run request, or a program to store, which is one that has "results"; - is standard input
    file: PathBuf,

    #[command(flatten)]
    remote: Remote,
}

impl Run {
    pub(super) async fn execute(self) -> Outcome {
        let within = |error: Error| error.context(format!("{:?}", self.file));
        let json = self.read().map_err(file_error).map_err(within)?;
        let fields = serde_json::from_str::<serde_json::Value>(json_text(&json).map_err(within)?);
        if fields.is_ok_and(|fields| fields.get("results").is_some()) {
            let request: RegisterProgramRequest = from_json(&json).map_err(within)?;
            let reply = self
                .remote
                .connect()
                .await?
                .register_program(request)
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
        let mut request: RunRequest = from_json(&json).map_err(within)?;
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
