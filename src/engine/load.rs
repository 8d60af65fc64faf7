//! Load.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use prost::Message;

use super::Call;
use super::handles::tensor_handle;
use crate::arena::{Changes, Value};
use crate::backend::{Backend, Cancel};
use crate::error::{Result, ensure, error};
use crate::formats::{Conversion, Entry, Metadata, Model, file_error};
use crate::kernel::Graph;
use crate::memory::{Budget, Buffer, MappedFile};
use crate::program::{Payer, Plan};
use crate::proto::{LoadRequest, LoadResponse};
use crate::tensor::{DType, Device, Dims, Layout, Storage, Tensor};

/// What stock clients accept in one message.
const REPLY_BYTES: usize = 4 << 20;

/// The files of one model that are mapped so far.
type Mappings = HashMap<RawFd, Arc<MappedFile>>;

impl Call {
    pub(crate) async fn load(&self, request: LoadRequest) -> Result<LoadResponse> {
        let (volume, device) = (
            self.engine.volumes.find(&request.volume)?,
            self.device(&request.device)?,
        );
        let dtypes = [request.dtype, request.fallback_dtype].map(DType::from_optional_wire);
        let [dtype, fallback] = dtypes;
        let conversion = Conversion::new(dtype?, fallback?)?;
        self.scope.read(&request.if_version, |_| Ok(()))?;
        let (backend, may_map) = (
            self.backend(device)?,
            volume.is_mapped() && device == Device::Cpu,
        );
        let (path, include) = (request.path, request.include);
        let header_budget = self.scope.budget_for(&request.prefix);
        let model = self
            .blocking(move |_| Model::open(&*volume, Path::new(&path), &include, &header_budget))
            .await?;

        let names: Vec<_> = model
            .entries
            .iter()
            .map(|entry| format!("{}{}", request.prefix, entry.name))
            .collect();
        ensure!(
            !names.contains(&String::new()),
            InvalidName,
            "a tensor in the file has no name; give a `prefix`"
        );
        self.scope.check_bindable(&names)?;
        self.scope.check_room(names.iter(), &[])?;
        let dtypes: Vec<_> = model
            .entries
            .iter()
            .map(|entry| conversion.dtype_for(entry))
            .collect::<Result<_>>()?;
        // A model that cannot fit is refused before any of it is read.
        let copied =
            model.entries.iter().zip(&dtypes).filter(|(entry, dtype)| {
                !(may_map && entry.dtype == **dtype && is_mappable(entry))
            });
        let size = copied
            .map(|(entry, dtype)| dtype.bytes_for(entry.shape.count()) as u64)
            .fold(0, u64::saturating_add);
        let budget = self
            .scope
            .budget_for(names.first().map_or("", String::as_str));
        drop(budget.on(backend.budget()).reserve(size)?);

        let keys: Vec<_> = model
            .entries
            .iter()
            .map(|entry| entry.name.clone())
            .collect();
        let entries: Vec<_> = model.entries.into_iter().map(Arc::new).collect();
        let (mut mappings, mut bind) = (Mappings::new(), Vec::new());
        for ((entry, dtype), name) in entries.iter().zip(dtypes).zip(names) {
            let budget = self.scope.budget_for(&name);
            let storage = match entry.verbatim().filter(|_| may_map && is_mappable(entry)) {
                Some((file, start)) => self.map(file, start, entry, &budget, &mut mappings)?,
                // Blocks are encoded on the CPU, wherever they end up.
                None if device == Device::Cpu
                    || (dtype != entry.dtype && dtype.block_len() > 1) =>
                {
                    self.read(entry.clone(), &budget).await?
                }
                None => {
                    self.read_to_gpu(entry.clone(), backend.clone(), &budget)
                        .await?
                }
            };
            let mut layout = Layout::contiguous(entry.stored_shape()?);
            if entry.column_major {
                layout = layout.permute(&(0..layout.rank()).rev().collect::<Dims>());
            }
            let stored = Tensor {
                storage: Arc::new(storage),
                dtype: entry.dtype,
                layout,
            };
            bind.push((
                name,
                Value::Tensor(self.contiguous_as(stored, dtype, device, &budget).await?),
            ));
        }

        let committed = self.scope.commit(Changes {
            conditions: Some(&request.if_version),
            bind,
            ..Changes::default()
        })?;
        let mut reply = LoadResponse::default();
        for (key, (name, binding)) in keys.into_iter().zip(committed.bound) {
            let tensor = binding.tensor(&name)?;
            reply
                .tensors
                .insert(key, tensor_handle(name, binding.version, tensor));
        }
        add_metadata(&mut reply, model.metadata);
        Ok(reply)
    }

    fn map(
        &self,
        file: &std::fs::File,
        start: u64,
        entry: &Entry,
        budget: &Arc<Budget>,
        mappings: &mut Mappings,
    ) -> Result<Storage> {
        let mapping = match mappings.get(&file.as_raw_fd()) {
            Some(mapping) => mapping.clone(),
            None => self.engine.pool.map(file).map_err(file_error)?,
        };
        let buffer = Buffer::mapped(
            &mapping,
            start as usize..start as usize + entry.size_bytes(),
        );
        let buffer = buffer.ok_or_else(|| {
            error!(
                InvalidFile,
                "tensor {:?}: the file is cut short", entry.name
            )
        })?;
        mappings.insert(file.as_raw_fd(), mapping);
        Ok(Storage::new(Device::Cpu, buffer, budget.reserve(0)?))
    }

    async fn read(&self, entry: Arc<Entry>, budget: &Arc<Budget>) -> Result<Storage> {
        let (reservation, pool) = (
            budget.reserve(entry.size_bytes() as u64)?,
            self.engine.pool.clone(),
        );
        let threads = self.engine.scheduler.threads();
        let work = move |cancel: &Cancel| {
            let mut buffer = pool.allocate(entry.size_bytes())?;
            entry.read_into(buffer.bytes_mut(), threads, || cancel.check())?;
            Ok(Storage::new(Device::Cpu, buffer, reservation))
        };
        self.blocking(work).await
    }

    /// A piece at a time, so that the host needs no room for the tensor.
    async fn read_to_gpu(
        &self,
        entry: Arc<Entry>,
        backend: Arc<dyn Backend>,
        budget: &Arc<Budget>,
    ) -> Result<Storage> {
        const PIECE_BYTES: usize = 1 << 20;
        let size = entry.size_bytes();
        let reservation = budget.on(backend.budget()).reserve(size as u64)?;
        let work = move |cancel: &Cancel| {
            let (mut queue, mut stage) = (backend.queue()?, vec![0; size.min(PIECE_BYTES)]);
            let mut buffer = queue.allocate(size)?;
            entry.read(|elements| {
                (0..size).step_by(PIECE_BYTES).try_for_each(|start| {
                    let piece = &mut stage[..PIECE_BYTES.min(size - start)];
                    cancel.check().and_then(|()| elements.fill(piece))?;
                    queue.write(&mut buffer, start, piece)
                })
            })?;
            queue.finish(&mut [])?;
            Ok(Storage::new(backend.device(), buffer, reservation))
        };
        self.blocking(work).await
    }

    async fn contiguous_as(
        &self,
        tensor: Tensor,
        dtype: DType,
        device: Device,
        budget: &Arc<Budget>,
    ) -> Result<Tensor> {
        if tensor.dtype == dtype && tensor.layout.is_contiguous() {
            return Ok(tensor);
        }
        let mut graph = Graph::default();
        graph.device = tensor.storage.device();
        let stored = graph.resident(tensor);
        let converted = graph.copy_as(&stored, dtype)?;
        let placed = graph.transfer(&converted, device)?;
        let plan = Plan::new(&self.engine.devices, graph, [(placed.slot, Payer::Caller)])?;
        Ok(self
            .execute(plan, budget, Vec::new(), ())
            .await?
            .tensor(&placed))
    }
}

/// A tensor that is misaligned in its file is copied.
fn is_mappable(entry: &Entry) -> bool {
    let is_aligned = |(_, start): (_, u64)| start.is_multiple_of(entry.dtype.alignment() as u64);
    entry.size_bytes() > 0 && entry.verbatim().is_some_and(is_aligned)
}

/// The smallest values go in first, for as long as there is room.
fn add_metadata(reply: &mut LoadResponse, metadata: Metadata) {
    // Tags and lengths take at most this for each key.
    const FRAMING: usize = 16;
    let keys: usize = metadata.keys().map(|key| key.len() + FRAMING).sum();
    let mut room = REPLY_BYTES.saturating_sub(reply.encoded_len() + keys);
    let mut metadata: Vec<_> = metadata.into_iter().collect();
    metadata.sort_by_key(|(_, value)| value.len());
    for (key, value) in metadata {
        match room.checked_sub(value.len()) {
            Some(left) => {
                room = left;
                reply.metadata.insert(key, value);
            }
            None => reply.omitted_metadata.push(key),
        }
    }
}
