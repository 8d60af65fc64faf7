//! The `tenside` command.

mod backup;
mod bench;
mod completions;
mod download;
mod failure;
mod health;
mod hints;
mod import;
mod info;
mod inputs;
mod list;
mod local;
mod output;
mod preview;
mod profile;
mod remote;
mod remove;
mod run;
mod samples;
mod serve;
mod show;
mod signature;
mod steps;
mod table;
mod upload;
mod workload;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::failure::Outcome;

/// A tensor-compute service that runs beside model servers, and the commands that call it.
#[derive(Parser)]
#[command(
    name = "tenside",
    version,
    after_help = "\
Examples:
  tenside serve
  tenside import model.onnx --name shared/detector
  tenside upload model.safetensors --prefix shared/minilm/
  tenside show shared/minilm/pooler.dense.weight

`tenside help COMMAND` has each command's flags and examples."
)]
enum Command {
    /// Run the server
    Serve(Box<serve::Serve>),
    /// Store a model folder, an ONNX file or a tokenizer on a server as a program, or check that it can run
    Import(import::Import),
    /// Stream the tensors of a safetensors, GGUF, .npy or .npz file, or a model folder, to a server
    Upload(upload::Upload),
    /// Write a server's tensors to a safetensors, GGUF or .npy file
    Download(download::Download),
    /// Make a table, fill it from a file, search it, or save it
    Table(table::Table),
    /// List tensors, programs and tables
    Ls(list::List),
    /// Describe a tensor or a table and print its start, or list a program's steps
    Show(show::Show),
    /// Release names
    Rm(remove::Remove),
    /// Run a stored program, or run or store what a JSON file holds
    Run(run::Run),
    /// Show where a stored program's time goes
    Profile(profile::Profile),
    /// Copy a running server's store to a folder that a server can start from
    Backup(backup::Backup),
    /// Show a server's version, devices, memory, store and limits
    Info(info::Info),
    /// Succeed if a server is ready for calls
    Health(health::Health),
    /// Put load on a server, check its answers, and report the latencies
    Bench(bench::Bench),
    /// Print a script with which a shell completes these commands
    Completions(completions::Completions),
}

impl Command {
    fn execute(self) -> Outcome {
        // A server's threads only move bytes, and a client's do little else.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(cores.min(8)).enable_all().build()?;
        let outcome = runtime.block_on(async {
            match self {
                Self::Serve(command) => command.execute().await,
                Self::Import(command) => command.execute().await,
                Self::Upload(command) => command.execute().await,
                Self::Download(command) => command.execute().await,
                Self::Table(command) => command.execute().await,
                Self::Ls(command) => command.execute().await,
                Self::Show(command) => command.execute().await,
                Self::Rm(command) => command.execute().await,
                Self::Run(command) => command.execute().await,
                Self::Profile(command) => command.execute().await,
                Self::Backup(command) => command.execute().await,
                Self::Info(command) => command.execute().await,
                Self::Health(command) => command.execute().await,
                Self::Bench(command) => command.execute().await,
                Self::Completions(command) => command.execute(Self::command()),
            }
        });
        // A read from a stuck disk must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    match Command::parse().execute() {
        Err(failure) if !failure.is_broken_pipe() => {
            output::print_failure(&failure);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
