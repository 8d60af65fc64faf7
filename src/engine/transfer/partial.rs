//! A tensor whose bytes are still being uploaded.

use std::sync::Arc;

use ring::digest::{Context, SHA256};
use tenside_core::backend::Backend;
use tenside_core::error::{Result, ensure, error};
use tenside_core::memory::{Budget, Buffer, HoldsMemory, Reservation};
use tenside_core::tensor::{DType, Device, Layout, Shape, Storage, Tensor};

use crate::arena::Value;
use crate::engine::handles::tensor_handle;
use crate::engine::{Call, waiting_for};
use crate::proto::{TensorHandle, UploadHeader};

/// Each write to a GPU waits for the device, so small pieces are gathered up to this size.
const MAX_GATHERED_BYTES: usize = 256 << 10;

pub(super) type Sha256 = [u8; 32];

pub(super) fn parse_sha256(text: &str) -> Result<Sha256> {
    hex::FromHex::from_hex(text)
        .map_err(|_| error!(InvalidRequest, "a SHA-256 is 64 hex digits, not {text:?}"))
}

pub(super) struct PartialUpload {
    /// The upload's header, with its offset set to 0.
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

impl HoldsMemory for PartialUpload {
    fn held_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}

impl PartialUpload {
    /// Reserves and allocates the whole tensor.
    pub(super) fn new(
        call: &Call,
        header: UploadHeader,
        dtype: DType,
        shape: Shape,
        backend: Arc<dyn Backend>,
    ) -> Result<Self> {
        let size = dtype.size_bytes(&shape)?;
        let reservation = call
            .scope
            .budget_for(&header.name)
            .on_device(backend.budget())
            .reserve_pooled(size as u64)?;
        let gathered_len = match backend.device() {
            Device::Cpu => 0,
            _ => size.min(MAX_GATHERED_BYTES),
        };
        let gathering_room = call.engine.transit.reserve_working(gathered_len)?;
        let hasher = (header.checksum || !header.sha256.is_empty()).then(|| Context::new(&SHA256));
        let buffer = waiting_for(backend.device(), || backend.queue()?.allocate(size))?;
        Ok(Self {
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
    }

    pub(super) fn budget(&self) -> &Arc<Budget> {
        self.reservation.budget()
    }

    pub(super) fn size(&self) -> usize {
        self.buffer.len()
    }

    pub(super) fn append(&mut self, chunk: &[u8]) -> Result<()> {
        let dtype = self.dtype;
        let shape = &self.shape;
        let size = self.size();
        ensure!(
            chunk.len() <= size - self.received,
            InvalidData,
            "the upload has more than the {size} bytes that {dtype}{shape} takes"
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

    pub(super) fn check_whole(&self, has_checksum: bool) -> Result<()> {
        let received = self.received;
        let size = self.size();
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

    pub(super) async fn finish(self, call: Call, trailing: Option<Sha256>) -> Result<TensorHandle> {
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
        let value = Value::Tensor(tensor.clone());
        let bound = call.bind(self.header.name, value, self.header.if_version);
        let (name, binding) = bound.await?;
        Ok(tensor_handle(name, binding.version, &tensor))
    }
}
