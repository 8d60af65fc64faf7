//! `tenside download`

use std::collections::BTreeMap;
use std::path::PathBuf;

use tenside_core::error::{Result, error};
use tenside_core::memory::Budget;
use tenside_core::tensor::{DType, Shape};
use tenside_formats::{Charge, Item, Outline, Replacement, file_error};

use super::Outcome;
use super::list::list_all;
use super::local::folder_for;
use super::output::{print_tensors, printable, progress_bar};
use super::remote::{Remote, pair};
use crate::client::Client;
use crate::proto::{DownloadRequest, GetTensorRequest, TensorHandle, WireDType};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside download shared/minilm/pooler.dense.weight -o w.npy
  tenside download --prefix shared/minilm/ -o copy.safetensors")]
pub(super) struct Download {
    /// Tensors to write, each under its whole name
    #[arg(value_name = "NAME", required_unless_present = "prefix")]
    names: Vec<String>,

    /// Also write the tensors whose names start with this, under the rest of their names
    #[arg(long)]
    prefix: Option<String>,

    /// The file to write, which ends in .safetensors, .gguf or .npy
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// Stored with the tensors; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,

    #[command(flatten)]
    remote: Remote,
}

impl Download {
    pub(super) async fn execute(self) -> Outcome {
        let client = self.remote.connect().await?;
        let (keys, tensors): (Vec<_>, Vec<_>) = self.choose(&client).await?.into_iter().unzip();
        let describe = |(name, tensor): (String, &TensorHandle)| {
            Ok(Item {
                name,
                dtype: DType::from_wire(tensor.dtype)?,
                shape: Shape::from_wire(&tensor.shape)?,
            })
        };
        let items: Vec<_> = keys
            .into_iter()
            .zip(&tensors)
            .map(describe)
            .collect::<Result<_>>()?;
        let outline = Outline::new(
            &self.output,
            &items,
            &self.metadata.iter().cloned().collect(),
            Charge::new(&Budget::server(u64::MAX)),
        )?;
        self.write(&client, outline, &tensors).await?;
        print_tensors(tensors, self.remote.json)
    }

    /// The tensors that the flags select, keyed by their names in the file.
    async fn choose(&self, client: &Client) -> Outcome<BTreeMap<String, TensorHandle>> {
        let mut chosen = BTreeMap::new();
        if let Some(prefix) = &self.prefix {
            let tensors = list_all(client, prefix).await?.tensors.into_iter();
            chosen.extend(
                tensors.filter_map(|tensor| {
                    Some((tensor.name.strip_prefix(prefix)?.to_owned(), tensor))
                }),
            );
            if chosen.is_empty() {
                return Err(error!(NameNotFound, "no tensor's name starts with {prefix:?}").into());
            }
        }
        for name in &self.names {
            let tensor = client
                .get_tensor(GetTensorRequest { name: name.clone() })
                .await?
                .tensor
                .unwrap_or_default();
            if chosen
                .insert(name.clone(), tensor)
                .is_some_and(|earlier| earlier.name != *name)
            {
                return Err(
                    error!(InvalidName, "two tensors would be {name:?} in the file").into(),
                );
            }
        }
        Ok(chosen)
    }

    async fn write(&self, client: &Client, outline: Outline, tensors: &[TensorHandle]) -> Outcome {
        let output_error = |cause| file_error(cause).context(format!("{:?}", self.output));
        let folder = folder_for(&self.output).map_err(output_error)?;
        let mut file = Replacement::new(&folder).map_err(output_error)?;
        file.append(&outline.header).map_err(output_error)?;
        let bar = progress_bar(tensors.iter().map(|tensor| tensor.size_bytes).sum());
        for (index, padding) in outline.parts {
            let TensorHandle { name, version, .. } = tensors[index].clone();
            bar.set_message(printable(&name));
            // If the name were rebound meanwhile, its tensor might not match the file's header.
            let if_version = [(name.clone(), version)].into();
            let mut download = client
                .download_chunks(DownloadRequest {
                    name,
                    if_version,
                    ..DownloadRequest::default()
                })
                .await?;
            while let Some(chunk) = download.next_chunk().await? {
                file.append(&chunk).map_err(output_error)?;
                bar.inc(chunk.len() as u64);
            }
            file.append(&vec![0; padding]).map_err(output_error)?;
        }
        file.commit(self.output.file_name().unwrap_or_default())
            .map_err(output_error)?;
        Ok(())
    }
}
