//! Load and LoadStream: read a model's tensors, then bind them all in one commit. `import` stores
//! an ONNX model from the same places.

mod caller_files;
mod conversation;
mod detached;
mod file_thread;
mod import;
mod question;
mod read_ahead;
mod reader;
mod reply;
mod resumable;
mod stream;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use prost::Message;
use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure};
use tenside_core::memory::{Budget, HeapCharge, ReplyRoom, Reservation};
use tenside_core::tensor::{DType, Device, Tensor};
use tenside_formats::{Conversion, Entry, LocalFiles, Model, Root};
use tenside_graph::{KernelGraph, Payer, Plan};

use self::reader::{Chosen, Reader};
pub(crate) use self::resumable::ResumableLoads;
use super::volumes::Volume;
use crate::arena::{Changes, Role, Value};
use crate::engine::handles::tensor_handle;
use crate::engine::{Answer, Call};
use crate::proto::{LoadRequest, LoadResponse, WireDType};
use crate::store::StoredFiles;

/// Handing work to another thread takes longer than reading a small tensor, so those go in batches.
const MAX_BATCH_BYTES: usize = 1 << 20;
const MAX_BATCH_TENSORS: usize = 1024;

/// The memory that a load holds for each tensor's entries in the commit and the reply, without
/// names.
const BOOKKEEPING_BYTES: usize = 768;
/// The copies of each name: one in `Chosen`, two for the commit and its outcome, and two in the
/// reply.
const NAME_COPIES: usize = 5;

/// Where a load's files are. The defaults suit files on this machine.
trait Origin: Root + Send + Sync + 'static {
    fn may_be_mapped(&self) -> bool {
        false
    }

    /// Runs work that waits for the files.
    fn run<T: Send + 'static>(
        &self,
        call: &Call,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>> + Send {
        call.blocking(work)
    }

    /// Called with the total size of the chosen tensors, before any is read. An import calls it
    /// again for each file that it opens.
    fn expect_bytes(&self, _total: u64) {}

    /// Called with the memory that a tensor will take, just before it is read.
    fn begin_tensor(&self, _size: u64) {}

    /// Called each time more of the tensors' bytes have been read.
    fn count_bytes(&self, _more: u64) {}

    /// Called just before the commit. An error cancels the load.
    fn confirm(&self, _call: &Call) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

impl Origin for Volume {
    fn may_be_mapped(&self) -> bool {
        self.is_mapped()
    }
}

impl Origin for LocalFiles {}

impl Origin for StoredFiles {}

impl Call {
    pub(crate) async fn load(&self, request: LoadRequest) -> Result<Answer<LoadResponse>> {
        let volume = self.engine.volumes.find(&request.volume)?;
        self.load_from(volume, request).await
    }

    async fn load_from<O: Origin>(
        &self,
        origin: Arc<O>,
        request: LoadRequest,
    ) -> Result<Answer<LoadResponse>> {
        let device = self.device(&request.device)?;
        let conversion = Conversion::new(
            DType::from_optional_wire(request.dtype)?,
            DType::from_optional_wire(request.fallback_dtype)?,
        )?;
        self.limits().check_name(&request.prefix)?;
        self.catch_up_if_unmet(&request.if_version).await?;
        self.scope.read(&request.if_version, |_| Ok(()))?;
        let reader = Reader::new(self, origin.clone(), device)?;

        let root = origin.clone();
        let budget = self.scope.budget_for(&request.prefix);
        let open = move |_: &Cancel| {
            Model::open(&*root, Path::new(&request.path), &request.include, &budget)
        };
        let mut model = origin.run(self, open).await?;
        let entries = std::mem::take(&mut model.entries);
        let _bookkeeping = HeapCharge::from(self.reserve_bookkeeping(&entries, &request.prefix)?);
        let chosen = self.choose(entries, &request.prefix, &conversion)?;
        self.check_fits(&chosen, &reader)?;
        let tensors = self.read_all(&chosen, reader, device).await?;
        let check = move |_: &Cancel| model.check_unchanged().map(|()| model);
        let mut model = origin.run(self, check).await?;

        // The versions are not known yet, so the reply is measured with the longest.
        let handles = chosen.iter().zip(&tensors).map(|(each, tensor)| {
            let handle = tensor_handle(each.name.clone(), u64::MAX, tensor);
            (each.entry.name.clone(), handle)
        });
        let metadata = std::mem::take(&mut model.metadata);
        let mut reply = reply::fitted(handles.collect(), metadata, request.max_reply_bytes);
        let room = self.reserve_load_reply(&reply)?;

        origin.confirm(self).await?;
        let names = chosen.iter().map(|each| each.name.clone());
        let changes = Changes {
            conditions: request.if_version,
            bind: names.zip(tensors.into_iter().map(Value::Tensor)).collect(),
            ..Changes::default()
        };
        let committed = self.commit(changes).await?;
        if !reply.omitted_handles {
            for (each, (_, binding)) in chosen.iter().zip(committed.bound) {
                if let Some(handle) = reply.tensors.get_mut(&each.entry.name) {
                    handle.version = binding.version;
                }
            }
        }
        Ok(Answer {
            message: reply,
            room,
        })
    }

    fn reserve_load_reply(&self, reply: &LoadResponse) -> Result<Option<ReplyRoom>> {
        // Nobody reads the reply to a preload.
        if self.scope.caller.role == Role::Server {
            return Ok(None);
        }
        let has_names = reply.tensors.len() as u64 == reply.tensor_count;
        ensure!(
            has_names || self.stated_revision != Some(1),
            LimitExceeded,
            "the names of {} tensors do not fit in the reply, which a caller of API revision 1 could not tell; upgrade the client, or load fewer at a time with `include`",
            reply.tensor_count
        );
        self.engine.transit.reserve_reply(reply.encoded_len(), 0)
    }

    fn reserve_bookkeeping(&self, entries: &[Entry], prefix: &str) -> Result<Reservation> {
        let size = |entry: &Entry| {
            (BOOKKEEPING_BYTES + NAME_COPIES * (prefix.len() + entry.name.len())) as u64
        };
        let server = &self.engine.arena.budget;
        server.reserve(entries.iter().map(size).sum())
    }

    /// Gives each tensor its name and its dtype, if all of the names can be bound.
    fn choose(
        &self,
        entries: Vec<Entry>,
        prefix: &str,
        conversion: &Conversion,
    ) -> Result<Arc<Vec<Chosen>>> {
        let names: Vec<_> = entries
            .iter()
            .map(|entry| format!("{prefix}{}", entry.name))
            .collect();
        ensure!(
            !names.contains(&String::new()),
            InvalidName,
            "a tensor in the file has no name; give a `prefix`"
        );
        self.scope.check_bindable(&names)?;
        self.scope.check_room(names.iter(), &[])?;
        let choose = |(entry, name)| {
            let dtype = conversion.dtype_for(&entry)?;
            Ok(Chosen { entry, name, dtype })
        };
        let chosen = entries.into_iter().zip(names).map(choose);
        chosen.collect::<Result<_>>().map(Arc::new)
    }

    /// A model that cannot fit is refused before any of it is read.
    fn check_fits<O: Origin>(&self, chosen: &[Chosen], reader: &Reader<O>) -> Result<()> {
        let size = chosen
            .iter()
            .map(|each| reader.bytes_to_keep(each))
            .fold(0, u64::saturating_add);
        let name = chosen.first().map_or("", |each| &each.name);
        let budget = self
            .scope
            .budget_for(name)
            .on_device(reader.backend.budget());
        budget.reserve(size).map(drop)
    }

    async fn read_all<O: Origin>(
        &self,
        chosen: &Arc<Vec<Chosen>>,
        reader: Reader<O>,
        device: Device,
    ) -> Result<Vec<Tensor>> {
        let origin = reader.origin.clone();
        let sizes = chosen.iter().map(|each| each.entry.size_bytes() as u64);
        origin.expect_bytes(sizes.fold(0, u64::saturating_add));
        let all = chosen.clone();
        let prefetch = move |_: &Cancel| all.iter().try_for_each(|each| each.entry.prefetch());
        origin.run(self, prefetch).await?;

        let reader = Arc::new(reader);
        let mut tensors = Vec::with_capacity(chosen.len());
        while tensors.len() < chosen.len() {
            let batch = next_batch(chosen, tensors.len());
            let read = {
                let reader = reader.clone();
                let chosen = chosen.clone();
                let batch = batch.clone();
                move |cancel: &Cancel| -> Result<Vec<_>> {
                    let read_one = |each| reader.read(each, cancel);
                    chosen[batch].iter().map(read_one).collect()
                }
            };
            let stored = origin.run(self, read).await?;
            for (each, tensor) in chosen[batch].iter().zip(stored) {
                let budget = self.scope.budget_for(&each.name);
                let converted = self.contiguous_as(tensor, each.dtype, device, &budget);
                tensors.push(converted.await?);
            }
        }
        Ok(tensors)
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
        let mut graph = KernelGraph::new(tensor.storage.device());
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

/// The tensors to read next: one of any size, or several small ones.
fn next_batch(chosen: &[Chosen], start: usize) -> Range<usize> {
    let mut bytes = 0usize;
    let candidates = chosen[start..].iter().take(MAX_BATCH_TENSORS);
    let fitting = candidates.take_while(|each| {
        bytes = bytes.saturating_add(each.entry.size_bytes());
        bytes <= MAX_BATCH_BYTES
    });
    start..start + fitting.count().max(1)
}
