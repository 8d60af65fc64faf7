//! `tenside import`

use std::path::{Path, PathBuf};

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure};
use tenside_core::memory::{Budget, Pool};
use tenside_core::tensor::{DType, Device};
use tenside_cpu::{Cpu, InstructionSet};
use tenside_formats::{Conversion, LocalFiles};
use tenside_onnx::{MAX_NODES, Options};

use super::Outcome;
use super::local::check_exists;
use super::output::{file_progress, print_json, print_table};
use super::remote::Remote;
use super::signature::program_facts;
use crate::devices::Devices;
use crate::proto::{ImportRequest, ImportResponse, WireDType};
use crate::server::default_memory_limit;
use crate::stored_program::StoredProgram;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside import model.onnx --name shared/detector
  tenside import ./all-MiniLM-L6-v2 --name shared/embed --dtype f16
  tenside import tokenizer.json --name shared/tokenizer
  tenside import model.onnx --check")]
pub(super) struct Import {
    /// A model's folder, an ONNX file, or a tokenizer.json
    path: PathBuf,

    /// The program's name, such as shared/detector
    #[arg(long, required_unless_present = "check")]
    name: Option<String>,

    /// Bind nothing, and print the signature or every unsupported op; needs no server, unless --device is given
    #[arg(long)]
    check: bool,

    /// Narrow the weights to this dtype, such as f16 or q8_0
    #[arg(long)]
    dtype: Option<DType>,

    /// Where the weights go, and the model runs [default: the session's or the server's]
    #[arg(long)]
    device: Option<String>,

    /// Batch concurrent calls on a GPU too, where that can change how results are rounded
    #[arg(long)]
    batch_on_gpu: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Import {
    pub(super) async fn execute(self) -> Outcome {
        check_exists(&self.path)?;
        let reply = match self.check && self.device.is_none() {
            true => check_here(&self.path, self.dtype)?,
            false => self.send().await?,
        };
        match self.remote.json {
            true => print_json(&reply),
            false => print_table(program_facts(&reply.program.unwrap_or_default())),
        }
    }

    async fn send(&self) -> Outcome<ImportResponse> {
        let client = self.remote.connect().await?;
        let request = ImportRequest {
            name: self.name.clone().unwrap_or_default(),
            dtype: self.dtype.map(DType::to_wire).unwrap_or_default().into(),
            device: self.device.clone().unwrap_or_default(),
            check_only: self.check,
            batch_on_gpu: self.batch_on_gpu,
            ..ImportRequest::default()
        };
        if client.session_id().is_none() && !self.check {
            ensure_shared(&request.name)?;
        }
        let progress = file_progress(&self.path);
        Ok(client.import_file(&self.path, request, progress).await?)
    }
}

fn ensure_shared(name: &str) -> Result<()> {
    ensure!(
        name.starts_with("shared/"),
        SessionRequired,
        "--name must start with shared/, unless --session gives a session"
    );
    Ok(())
}

/// Gives what a server of this command's release would, on the CPU.
fn check_here(path: &Path, dtype: Option<DType>) -> Result<ImportResponse> {
    Conversion::new(dtype, None)?;
    let budget = Budget::server(default_memory_limit().unwrap_or(u64::MAX));
    let cpu = Cpu::new(InstructionSet::Avx512, 1, Pool::new(budget.clone()));
    let devices = Devices::new(cpu, None);
    let options = Options {
        dtype,
        device: Device::Cpu,
        max_nodes: MAX_NODES,
        backends: &devices,
        budget: &budget,
        cancel: &Cancel::default(),
    };
    let imported = tenside_folders::import(&LocalFiles, path, &options)?;
    let stored = StoredProgram::of_model(imported, Device::Cpu, &devices, budget);
    Ok(ImportResponse {
        program: Some(stored.handle(String::new(), 0)),
    })
}
