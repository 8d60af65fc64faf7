//! Download.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use ring::digest::{Context, SHA256};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};

use super::Call;
use super::extract::{Form, check_rows};
use super::handles::tensor_handle;
use crate::error::{Result, ensure, error};
use crate::proto::{DownloadHeader, DownloadRequest, DownloadResponse};
use crate::tensor::{Device, Storage, Tensor};

type Messages = mpsc::Sender<Result<Waiting>>;

/// A message that waits for the reader.
enum Waiting {
    Made(Box<DownloadResponse>),
    /// A chunk that is read where it lies, when its turn comes. A reader that has stopped must not
    /// keep the storage alive.
    Stored(Weak<Storage>, Range<usize>),
    /// Once this is taken, every chunk before it has been read.
    Nothing,
}

struct Lent(Arc<Storage>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.buffer().bytes()
    }
}

impl Waiting {
    /// Storage is gone only if the download has failed, and that error comes next.
    fn take(self) -> Option<DownloadResponse> {
        match self {
            Self::Made(message) => Some(*message),
            Self::Stored(storage, range) => Some(DownloadResponse {
                chunk: Bytes::from_owner(Lent(storage.upgrade()?)).slice(range),
                ..DownloadResponse::default()
            }),
            Self::Nothing => None,
        }
    }
}

impl From<DownloadResponse> for Waiting {
    fn from(message: DownloadResponse) -> Self {
        Self::Made(Box::new(message))
    }
}

impl Call {
    /// The messages are made one ahead of the reader.
    pub(crate) fn download(
        &self,
        request: DownloadRequest,
    ) -> Result<impl Stream<Item = Result<DownloadResponse>> + use<>> {
        let binding = self.find(&request.name, &request.if_version)?;
        let tensor = binding.tensor(&request.name)?.clone();
        check_rows(tensor.dtype, &tensor.layout)?;
        let (size, offset) = (tensor.size_bytes() as u64, request.offset);
        let length = request.length.unwrap_or(size.saturating_sub(offset));
        ensure!(
            offset <= size && length <= size - offset,
            InvalidRequest,
            "{length} bytes from offset {offset} pass the end of the tensor's {size}"
        );
        let unit = tensor.dtype.block_bytes() as u64;
        ensure!(
            !request.as_values || (offset.is_multiple_of(unit) && length.is_multiple_of(unit)),
            InvalidRequest,
            "with `as_values`, the offset and the length of {} must be multiples of {unit} bytes",
            tensor.dtype
        );

        let handle = tensor_handle(request.name, binding.version, &tensor);
        let header = DownloadHeader {
            tensor: Some(handle),
            offset,
            length,
        };
        let range = offset as usize..(offset + length) as usize;
        let ahead = self
            .engine
            .transit
            .reserve(range.len().min(2 * self.limits().chunk_bytes))?;
        let (call, (messages, receiver)) = (self.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            let form = Form::new(request.as_values);
            if let Err(error) = call
                .send_all(header, tensor, range, form, request.checksum, &messages)
                .await
            {
                drop(messages.send(Err(error)).await);
            }
            drop(ahead);
        });
        Ok(ReceiverStream::new(receiver).filter_map(|next| next.map(Waiting::take).transpose()))
    }

    async fn send_all(
        &self,
        header: DownloadHeader,
        tensor: Tensor,
        range: Range<usize>,
        form: Form,
        checksum: bool,
        messages: &Messages,
    ) -> Result<()> {
        let empty = DownloadResponse::default;
        self.send(
            messages,
            DownloadResponse {
                header: Some(header),
                ..empty()
            },
        )
        .await?;
        let (dtype, chunk) = (tensor.dtype, self.limits().chunk_bytes);
        let step = match form {
            Form::Bytes => chunk,
            Form::Values => {
                (chunk / form.wire_bytes(dtype, dtype.block_len())).max(1) * dtype.block_bytes()
            }
        };
        let mut hasher = checksum.then(|| Context::new(&SHA256));
        let lies_ready = tensor.storage.device() == Device::Cpu && !checksum;
        let first_byte = form.first_byte(&tensor).filter(|_| lies_ready);
        for start in range.clone().step_by(step) {
            let bytes = start..range.end.min(start + step);
            if let Some(first) = first_byte {
                let (storage, bytes) = (&tensor.storage, first + bytes.start..first + bytes.end);
                self.send(messages, Waiting::Stored(Arc::downgrade(storage), bytes))
                    .await?;
                continue;
            }
            let part = self.extract(&tensor, bytes.clone(), form).await?;
            match (&mut hasher, form) {
                (None, _) => {}
                (Some(hasher), Form::Bytes) => hasher.update(&part.data),
                (Some(hasher), Form::Values) => {
                    hasher.update(&self.extract(&tensor, bytes, Form::Bytes).await?.data)
                }
            }
            let message = DownloadResponse {
                chunk: part.data,
                values: part.values,
                int_values: part.int_values,
                ..empty()
            };
            self.send(messages, message).await?;
        }
        match hasher.map(|hasher| hex::encode(hasher.finish())) {
            Some(sha256) => {
                self.send(messages, DownloadResponse { sha256, ..empty() })
                    .await
            }
            None if first_byte.is_some() => {
                // There is room for the second only when the first has been taken.
                self.send(messages, Waiting::Nothing).await?;
                self.send(messages, Waiting::Nothing).await
            }
            None => Ok(()),
        }
    }

    async fn send(&self, messages: &Messages, message: impl Into<Waiting>) -> Result<()> {
        let sent = async {
            messages
                .send(Ok(message.into()))
                .await
                .map_err(|_| error!(Cancelled, "the reader has gone"))
        };
        self.wait(sent).await.inspect(|()| self.renew())
    }
}
