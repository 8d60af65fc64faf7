//! Download. Each message is made only when the caller can take it. So an unread download holds at
//! most one chunk, and none if its chunks are sent straight from the tensor's storage.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::stream::{once, try_unfold};
use futures_util::{Stream, StreamExt};
use ring::digest::{Context, SHA256};
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::{Evictable, HoldsMemory, ReplyRoom, STALL_GRACE};
use tenside_core::tensor::{Device, Storage, Tensor};
use tenside_graph::{Form, check_rows};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::engine::handles::tensor_handle;
use crate::engine::reply_form::ReplyForm;
use crate::engine::{Answer, Call};
use crate::proto::{DownloadHeader, DownloadRequest, DownloadResponse};

/// How often a running download retries reserving memory for its next chunk.
const ROOM_RETRY_INTERVAL: Duration = Duration::from_millis(20);

struct Download {
    call: Call,
    tensor: Tensor,
    form: Form,
    /// The bytes that are still to be sent.
    unsent: Range<usize>,
    /// Set until the checksum has been sent, if one was asked for.
    hasher: Option<Context>,
    claim: Evictable<StorageClaim>,
}

/// Lets a stalled download be evicted, if it alone keeps a released tensor alive.
struct StorageClaim {
    storage: Arc<Storage>,
    interrupt: Option<DropGuard>,
}

impl Drop for Download {
    /// Disarms the eviction signal, so that a download that ends normally does not report an
    /// eviction.
    fn drop(&mut self) {
        self.claim
            .touch(|claim| claim.interrupt.take().map(DropGuard::disarm));
    }
}

impl HoldsMemory for StorageClaim {
    fn held_bytes(&self) -> u64 {
        self.storage.nameless_bytes()
    }
}

/// One message of a download.
pub(crate) enum DownloadPart {
    Made(Box<Answer<DownloadResponse>>),
    /// A chunk that is a slice of its tensor's storage, and so takes no extra memory.
    Lent(Bytes),
}

impl Call {
    /// Returns the messages, and a future that completes with an error if the download must stop.
    /// That future works even while nobody polls the messages.
    pub(crate) async fn download(
        &self,
        request: DownloadRequest,
    ) -> Result<(
        impl Stream<Item = Result<DownloadPart>> + use<>,
        impl Future<Output = Error> + use<>,
    )> {
        self.catch_up_if_unmet(&request.if_version).await?;
        let binding = self.find(&request.name, &request.if_version)?;
        let tensor = binding.tensor(&request.name)?.clone();
        check_rows(tensor.dtype, &tensor.layout)?;
        let size = tensor.size_bytes() as u64;
        let offset = request.offset;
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
        let evicted = CancellationToken::new();
        let claim = StorageClaim {
            storage: tensor.storage.clone(),
            interrupt: Some(evicted.clone().drop_guard()),
        };
        let download = Download {
            claim: Evictable::new(claim, &tensor.storage.budget(), STALL_GRACE),
            call: self.clone(),
            tensor,
            form: Form::new(request.as_values),
            unsent: offset as usize..(offset + length) as usize,
            hasher: request.checksum.then(|| Context::new(&SHA256)),
        };
        // An overloaded server refuses a new download, whereas a running one waits for memory.
        drop(download.reserve_chunk(download.next_chunk().len())?);
        let first = DownloadResponse {
            header: Some(header),
            ..DownloadResponse::default()
        };
        let rest = try_unfold(download, async |mut download| {
            let message = download.next_message().await?;
            Ok(message.map(|message| (message, download)))
        });
        let messages = once(async { Ok(DownloadPart::Made(Box::new(first.into()))) }).chain(rest);
        let call = self.clone();
        let interruption = async move {
            let interrupted = evicted.run_until_cancelled(call.interrupted()).await;
            interrupted.unwrap_or_else(|| {
                error!(
                    Overloaded,
                    "the download stalled, and its tensor was released while other calls needed the memory"
                )
            })
        };
        Ok((messages, interruption))
    }
}

impl Download {
    /// The bytes of the tensor that the next message has.
    fn next_chunk(&self) -> Range<usize> {
        let dtype = self.tensor.dtype;
        let chunk_bytes = self.call.limits().chunk_bytes;
        let max_len = match self.form {
            Form::Bytes => chunk_bytes,
            Form::Values => {
                let blocks = chunk_bytes / self.form.wire_bytes(dtype, dtype.block_len());
                blocks.max(1) * dtype.block_bytes()
            }
        };
        self.unsent.start..self.unsent.end.min(self.unsent.start + max_len)
    }

    /// Whether chunks can be sent straight from the tensor's storage.
    fn is_lent(&self) -> bool {
        self.tensor.storage.device() == Device::Cpu && self.form.first_byte(&self.tensor).is_some()
    }

    /// Reserves the memory for a message that has `len` bytes of the tensor.
    fn reserve_chunk(&self, len: usize) -> Result<Option<ReplyRoom>> {
        if self.is_lent() {
            return Ok(None);
        }
        let Self { tensor, form, .. } = self;
        let dtype = tensor.dtype;
        let count = len.div_ceil(dtype.block_bytes()) * dtype.block_len();
        let size = form.wire_bytes(dtype, count);
        let copies = form.copies(tensor.storage.device());
        self.call.engine.transit.reserve_reply(size, copies * size)
    }

    async fn wait_for_room(&self, len: usize) -> Result<Option<ReplyRoom>> {
        let started = Instant::now();
        loop {
            match self.reserve_chunk(len) {
                Err(error)
                    if error.is_temporary()
                        && started.elapsed() < self.call.limits().stall_timeout =>
                {
                    tokio::time::sleep(ROOM_RETRY_INTERVAL).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn next_message(&mut self) -> Result<Option<DownloadPart>> {
        self.call.renew();
        self.claim.touch(|_| ());
        let range = self.next_chunk();
        if range.is_empty() {
            let checksum = self.hasher.take().map(|hasher| DownloadResponse {
                sha256: hex::encode(hasher.finish()),
                ..DownloadResponse::default()
            });
            return Ok(checksum.map(|message| DownloadPart::Made(Box::new(message.into()))));
        }
        self.unsent.start = range.end;
        let room = self.wait_for_room(range.len()).await?;
        let extract = |form| self.call.extract(&self.tensor, range.clone(), form);
        let part = extract(self.form).await?;
        match (&mut self.hasher, self.form) {
            (None, _) => {}
            (Some(hasher), Form::Bytes) => hasher.update(&part.data),
            (Some(hasher), Form::Values) => hasher.update(&extract(Form::Bytes).await?.data),
        }
        if self.is_lent() {
            return Ok(Some(DownloadPart::Lent(part.data)));
        }
        let message = DownloadResponse {
            chunk: part.data,
            values: part.values,
            int_values: part.int_values,
            ..DownloadResponse::default()
        };
        Ok(Some(DownloadPart::Made(Box::new(Answer { message, room }))))
    }
}
