//! Upload. A cancelled stream can look like one that ended, so only the declared size says that an
//! upload is whole.

use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use ring::digest::{Context, SHA256};
use tenside_core::backend::Backend;
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::memory::{Budget, Buffer, HoldsMemory, Reservation};
use tenside_core::tensor::{DType, Device, Layout, Shape, Storage, Tensor};

use super::resumable::Turn;
use crate::arena::Value;
use crate::engine::handles::tensor_handle;
use crate::engine::{Call, waiting_for};
use crate::proto::WireDType;
use crate::proto::upload_request::Part;
use crate::proto::{TensorHandle, UploadHeader, UploadRequest, UploadResponse};

/// A GPU takes each piece with a wait, so small pieces are gathered up to this size.
const MAX_GATHERED_BYTES: usize = 256 << 10;

type Sha256 = [u8; 32];

fn parse_sha256(text: &str) -> Result<Sha256> {
    hex::FromHex::from_hex(text)
        .map_err(|_| error!(InvalidRequest, "a SHA-256 is 64 hex digits, not {text:?}"))
}

/// A tensor whose bytes are arriving.
pub(super) struct Partial {
    /// With an offset of 0.
    pub(super) header: UploadHeader,
    pub(super) received: usize,
    dtype: DType,
    shape: Shape,
    backend: Arc<dyn Backend>,
    buffer: Buffer,
    reservation: Reservation,
    hasher: Option<Context>,
    /// On a GPU, the last bytes received, which have not been written yet.
    gathered: Vec<u8>,
    _gathering_room: Reservation,
}

impl HoldsMemory for Partial {
    fn held_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}

impl Partial {
    pub(super) fn budget(&self) -> &Arc<Budget> {
        self.reservation.budget()
    }

    pub(super) fn size(&self) -> usize {
        self.buffer.len()
    }

    fn append(&mut self, chunk: &[u8]) -> Result<()> {
        let (dtype, shape, size) = (self.dtype, &self.shape, self.size());
        ensure!(
            chunk.len() <= size - self.received,
            InvalidData,
            "more came than the {size} bytes that {dtype}{shape} takes"
        );
        let is_last = chunk.len() == size - self.received;
        if !is_last && self.gathered.len() + chunk.len() < self.gathered.capacity() {
            self.gathered.extend_from_slice(chunk);
        } else {
            // The connection's own task goes on receiving while a GPU copies.
            waiting_for(self.backend.device(), || {
                let mut queue = self.backend.queue()?;
                if !self.gathered.is_empty() {
                    let start = self.received - self.gathered.len();
                    queue.write(&mut self.buffer, start, &self.gathered)?;
                }
                queue.write(&mut self.buffer, self.received, chunk)?;
                queue.finish(&mut [])
            })?;
            self.gathered.clear();
        }
        self.received += chunk.len();
        if let Some(hasher) = &mut self.hasher {
            hasher.update(chunk);
        }
        Ok(())
    }

    fn check_whole(&self, has_checksum: bool) -> Result<()> {
        let (received, size) = (self.received, self.size());
        ensure!(
            received == size,
            UploadIncomplete,
            "the upload ended after {received} of its {size} bytes"
        );
        ensure!(
            has_checksum || !self.header.checksum,
            UploadIncomplete,
            "the upload ended without its promised SHA-256"
        );
        Ok(())
    }

    fn finish(self, call: &Call, trailing: Option<Sha256>) -> Result<TensorHandle> {
        let leading = Some(&self.header.sha256).filter(|text| !text.is_empty());
        let digest = self.hasher.map(Context::finish);
        for given in leading
            .map(|text| parse_sha256(text))
            .transpose()?
            .into_iter()
            .chain(trailing)
        {
            let found = digest.as_ref().map_or(&[][..], AsRef::as_ref);
            ensure!(
                found == given,
                ChecksumMismatch,
                "the bytes have the SHA-256 {}, not {}",
                hex::encode(found),
                hex::encode(given)
            );
        }
        let storage = Arc::new(Storage::new(
            self.backend.device(),
            self.buffer,
            self.reservation,
        ));
        let tensor = Tensor {
            storage,
            dtype: self.dtype,
            layout: Layout::contiguous(self.shape),
        };
        let (name, binding) = call.scope.bind(
            self.header.name,
            Value::Tensor(tensor.clone()),
            &self.header.if_version,
        )?;
        Ok(tensor_handle(name, binding.version, &tensor))
    }
}

impl Call {
    pub(crate) async fn upload(
        &self,
        mut messages: impl Stream<Item = Result<UploadRequest>> + Unpin,
    ) -> Result<UploadResponse> {
        let Some(Part::Header(header)) = self.next_part(&mut messages).await? else {
            bail!(InvalidRequest, "an upload starts with a header");
        };
        let promises_checksum = header.checksum;
        let turn = self.take_turn(header)?;
        let mut trailing = None;
        loop {
            let part = tokio::select! {
                biased;
                error = turn.ended() => return Err(error),
                part = self.next_part(&mut messages) => part?,
            };
            match part {
                None => break,
                Some(_) if trailing.is_some() => {
                    bail!(InvalidRequest, "the SHA-256 must be the last message")
                }
                Some(Part::Chunk(chunk)) => turn.with(|partial| partial.append(&chunk))?,
                Some(Part::Sha256(text)) if promises_checksum => {
                    trailing = Some(parse_sha256(&text)?)
                }
                Some(Part::Sha256(_)) => bail!(
                    InvalidRequest,
                    "a last message with the SHA-256 needs `checksum` in the header"
                ),
                Some(Part::Header(_)) => bail!(InvalidRequest, "an upload has only one header"),
            }
        }
        turn.with(|partial| partial.check_whole(trailing.is_some()))?;
        let tensor = turn.finish(|partial| partial.finish(self, trailing))?;
        Ok(UploadResponse {
            tensor: Some(tensor),
        })
    }

    async fn next_part(
        &self,
        messages: &mut (impl Stream<Item = Result<UploadRequest>> + Unpin),
    ) -> Result<Option<Part>> {
        let Some(message) = self.wait(messages.try_next()).await? else {
            return Ok(None);
        };
        self.renew();
        // JSON may leave an empty chunk out.
        Ok(Some(
            message.part.unwrap_or(Part::Chunk(Default::default())),
        ))
    }

    fn take_turn(&self, mut header: UploadHeader) -> Result<Turn> {
        self.limits().check_name(&header.upload_id)?;
        let offset = std::mem::take(&mut header.offset);
        ensure!(
            offset == 0 || !header.upload_id.is_empty(),
            InvalidRequest,
            "an upload with an offset needs its `upload_id`"
        );
        if offset > 0 {
            return self.resume(&header, offset);
        }
        let (dtype, shape) = (
            DType::from_wire(header.dtype)?,
            Shape::from_wire(&header.shape)?,
        );
        let (size, backend) = (
            dtype.size_bytes(&shape)?,
            self.backend(self.device(&header.device)?)?,
        );
        if !header.sha256.is_empty() {
            parse_sha256(&header.sha256)?;
        }
        self.scope.check_bindable([&header.name])?;
        self.scope.check_room([&header.name].into_iter(), &[])?;
        self.scope.read(&header.if_version, |_| Ok(()))?;
        self.begin(header, |header| {
            let reservation = self
                .scope
                .budget_for(&header.name)
                .on(backend.budget())
                .reserve_pooled(size as u64)?;
            let gathered_len = match backend.device() {
                Device::Cpu => 0,
                _ => size.min(MAX_GATHERED_BYTES),
            };
            let gathering_room = self.engine.transit.reserve_working(gathered_len)?;
            let hasher =
                (header.checksum || !header.sha256.is_empty()).then(|| Context::new(&SHA256));
            let buffer = waiting_for(backend.device(), || backend.queue()?.allocate(size))?;
            Ok(Partial {
                header,
                received: 0,
                dtype,
                shape,
                backend,
                buffer,
                reservation,
                hasher,
                gathered: Vec::with_capacity(gathered_len),
                _gathering_room: gathering_room,
            })
        })
    }
}
