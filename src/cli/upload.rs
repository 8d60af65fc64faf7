//! `tenside upload`

use std::path::PathBuf;

use tenside_core::error::{Result, ensure};
use tenside_core::tensor::DType;

use super::Outcome;
use super::local::check_exists;
use super::output::{file_progress, print_tensors};
use super::remote::Remote;
use crate::proto::{LoadRequest, WireDType};

#[derive(clap::Args)]
#[command(after_help = "\
All names are bound in one commit, once every tensor has arrived. A file that is written to meanwhile
is refused.

The server parses the files, and asks for the bytes that it needs. It may read only PATH and these:
  for a folder                   its listing, config.json and indexes, and the .safetensors and .gguf
                                 files in it and in its subfolders
  for an index (.json)           the .safetensors files beside it
  for a numbered .safetensors    the .safetensors files and the indexes beside it, if there is an index
  for a name with -of- in it     the files beside it whose names differ only in their numbers
It may read no hidden file, and no path that is absolute or has `..`. Links are followed wherever they
lead, so a Hugging Face snapshot works.

Examples:
  tenside upload model.safetensors --prefix shared/minilm/
  tenside upload model.safetensors --include 'encoder.*' --dtype q8_0 --fallback-dtype f16")]
pub(super) struct Upload {
    /// The file, shard index or model folder
    path: PathBuf,

    /// Goes before each tensor's name in the file
    #[arg(long, default_value = "shared/")]
    prefix: String,

    /// Only tensors whose name in the file matches, where * is any text and ? any character; may be repeated
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,

    /// Convert floats to this dtype, such as f16 or q8_0
    #[arg(long)]
    dtype: Option<DType>,

    /// For tensors whose rows are not whole blocks of --dtype
    #[arg(long, value_name = "DTYPE")]
    fallback_dtype: Option<DType>,

    /// Where the tensors go [default: the session's or the server's]
    #[arg(long)]
    device: Option<String>,

    #[command(flatten)]
    remote: Remote,
}

impl Upload {
    pub(super) async fn execute(self) -> Outcome {
        check_exists(&self.path)?;
        let client = self.remote.connect().await?;
        if client.session_id().is_none() {
            ensure_shared(&self.prefix)?;
        }
        let to_wire = |dtype: Option<DType>| dtype.map(DType::to_wire).unwrap_or_default().into();
        let request = LoadRequest {
            prefix: self.prefix,
            include: self.include,
            dtype: to_wire(self.dtype),
            fallback_dtype: to_wire(self.fallback_dtype),
            device: self.device.unwrap_or_default(),
            ..LoadRequest::default()
        };
        let loaded = client
            .upload_file(&self.path, request, file_progress(&self.path))
            .await?;
        print_tensors(loaded.tensors.into_values().collect(), self.remote.json)
    }
}

fn ensure_shared(prefix: &str) -> Result<()> {
    ensure!(
        prefix.starts_with("shared/"),
        SessionRequired,
        "--prefix must start with shared/, unless --session gives a session"
    );
    Ok(())
}
