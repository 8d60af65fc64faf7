//! Download.

use std::ops::Range;

use ring::digest::{Context, SHA256};
use tokio::sync::mpsc;

use super::Call;
use super::extract::{Form, check_rows};
use super::handles::tensor_handle;
use crate::error::{Result, ensure, error};
use crate::proto::{DownloadHeader, DownloadRequest, DownloadResponse};
use crate::tensor::Tensor;

type Messages = mpsc::Sender<Result<DownloadResponse>>;

impl Call {
    /// The messages are made one ahead of the reader.
    pub(crate) fn download(
        &self,
        request: DownloadRequest,
    ) -> Result<mpsc::Receiver<Result<DownloadResponse>>> {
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
        Ok(receiver)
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
        for start in range.clone().step_by(step) {
            let bytes = start..range.end.min(start + step);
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
            None => Ok(()),
        }
    }

    async fn send(&self, messages: &Messages, message: DownloadResponse) -> Result<()> {
        let sent = async {
            messages
                .send(Ok(message))
                .await
                .map_err(|_| error!(Cancelled, "the reader has gone"))
        };
        self.wait(sent).await.inspect(|()| self.renew())
    }
}
