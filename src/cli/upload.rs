//! `tenside upload`

use std::path::PathBuf;

use bytes::Bytes;
use futures_util::StreamExt;
use indicatif::ProgressBar;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::Outcome;
use super::local::open_model;
use super::output::{print_tensors, printable, progress_bar};
use super::remote::Remote;
use super::steps::{reverse_axes, step, to_dtype};
use crate::client::{CHUNK_BYTES, Client};
use crate::error::{Error, Result, ensure, error};
use crate::formats::{Conversion, Entry};
use crate::proto::step::Op;
use crate::proto::{RunRequest, TensorHandle, Unary, UploadHeader};
use crate::tensor::DType;

#[derive(clap::Args)]
#[command(after_help = "\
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
        let conversion = Conversion::new(self.dtype, self.fallback_dtype)?;
        let entries = open_model(&self.path, &self.include)?.entries;
        let dtypes: Vec<_> = entries
            .iter()
            .map(|entry| conversion.dtype_for(entry))
            .collect::<Result<_>>()?;
        let client = self.remote.connect().await?;

        // A tensor that the server must convert waits for that in a session.
        let converts = entries
            .iter()
            .zip(&dtypes)
            .any(|(entry, &dtype)| needs_converting(entry, dtype));
        let borrows_session = converts && client.session_id().is_none();
        if client.session_id().is_none() {
            ensure_shared(&self.prefix)?;
        }
        let client = if borrows_session {
            client.create_session(Default::default()).await?
        } else {
            client
        };
        let tensors = self.send_all(&client, entries, dtypes).await;
        if borrows_session {
            // Its lease ends it otherwise.
            drop(client.close_session().await);
        }
        print_tensors(tensors?, self.remote.json)
    }

    async fn send_all(
        &self,
        client: &Client,
        entries: Vec<Entry>,
        dtypes: Vec<DType>,
    ) -> Outcome<Vec<TensorHandle>> {
        let bar = progress_bar(entries.iter().map(|entry| entry.size_bytes() as u64).sum());
        let mut handles = Vec::new();
        for (entry, dtype) in entries.into_iter().zip(dtypes) {
            let name = format!("{}{}", self.prefix, entry.name);
            bar.set_message(printable(&name));
            handles.push(if needs_converting(&entry, dtype) {
                let reversed = entry.column_major;
                let stored = self.send(client, entry, String::new(), &bar).await?;
                convert(client, stored, reversed, dtype, name).await?
            } else {
                self.send(client, entry, name, &bar).await?
            });
        }
        Ok(handles)
    }

    async fn send(
        &self,
        client: &Client,
        entry: Entry,
        name: String,
        bar: &ProgressBar,
    ) -> Outcome<TensorHandle> {
        let header = UploadHeader {
            name,
            dtype: entry.dtype.to_wire().into(),
            shape: entry.stored_shape()?.to_wire(),
            device: self.device.clone().unwrap_or_default(),
            ..UploadHeader::default()
        };
        let (sender, chunks) = mpsc::channel(2);
        let reading = tokio::task::spawn_blocking(move || read_chunks(&entry, &sender));
        let chunks =
            ReceiverStream::new(chunks).inspect(|chunk: &Bytes| bar.inc(chunk.len() as u64));
        let sent = client.upload_chunks(header, chunks).await;
        match reading.await.unwrap_or_else(|_| Err(Error::panicked())) {
            Err(error) if error.reason != crate::error::Reason::Cancelled => {
                Err(error.context(format!("{:?}", self.path)).into())
            }
            _ => Ok(sent?),
        }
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

fn needs_converting(entry: &Entry, dtype: DType) -> bool {
    entry.column_major || entry.dtype != dtype
}

/// The last chunk waits until the reader has checked the whole, so a damaged tensor is never bound.
fn read_chunks(entry: &Entry, chunks: &mpsc::Sender<Bytes>) -> Result<()> {
    let send = |chunk: Vec<u8>| {
        chunks
            .blocking_send(chunk.into())
            .map_err(|_| error!(Cancelled, "the upload has ended"))
    };
    let (size, mut last) = (entry.size_bytes(), None);
    entry.read(|elements| {
        for start in (0..size).step_by(CHUNK_BYTES) {
            last.take().map_or(Ok(()), send)?;
            elements.fill(last.insert(vec![0; CHUNK_BYTES.min(size - start)]))?;
        }
        Ok(())
    })?;
    last.map_or(Ok(()), send)
}

/// Binds `name` to a contiguous tensor of `dtype`, in place of what was uploaded.
async fn convert(
    client: &Client,
    stored: TensorHandle,
    reversed: bool,
    dtype: DType,
    name: String,
) -> Outcome<TensorHandle> {
    let input = stored.name;
    let steps = [
        reversed.then(|| reverse_axes(&input, stored.shape.len())),
        Some(to_dtype(&input, dtype)),
        Some(step(
            &input,
            Op::Contiguous(Unary {
                input: input.clone(),
            }),
        )),
    ];
    let request = RunRequest {
        steps: steps.into_iter().flatten().collect(),
        keep: [(input.clone(), name)].into(),
        release: vec![input.clone()],
        ..RunRequest::default()
    };
    let converted = client.run(request).await?.tensors.remove(&input);
    Ok(converted.unwrap_or_default())
}
