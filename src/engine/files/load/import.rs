//! Import: reads a model or a tokenizer, translates it, and binds it as one program in one commit.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prost::Message;
use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::memory::Budget;
use tenside_core::tensor::{DType, Device};
use tenside_folders::{Contents, translate};
use tenside_formats::{Charge, Conversion, LocalFiles, Root, Section, Source};
use tenside_onnx::{MAX_NODES, Options, ReadOptions};

use super::{Call, Origin};
use crate::arena::{Role, Value, is_shared};
use crate::engine::Answer;
use crate::proto::{ImportRequest, ImportResponse, WireDType};
use crate::store::{Recorder, StoredFiles};
use crate::stored_program::StoredProgram;

/// Folding constants and narrowing weights can take seconds, so a translation counts as a long
/// program.
const TRANSLATION_COST: f64 = 10e9;

impl Call {
    pub(crate) async fn import(&self, request: ImportRequest) -> Result<Answer<ImportResponse>> {
        let volume = self.engine.volumes.find(&request.volume)?;
        self.import_from(volume, request).await
    }

    /// Imports from any path on this machine, so it is only for the server's own flags.
    pub(in crate::engine) async fn import_local(&self, name: String, path: String) -> Result<()> {
        let request = ImportRequest {
            name,
            path,
            ..ImportRequest::default()
        };
        let imported = self.import_from(Arc::new(LocalFiles), request).await;
        imported.map(drop)
    }

    /// The budget that is charged for the model.
    pub(super) fn import_budget(&self, request: &ImportRequest) -> Arc<Budget> {
        match request.check_only {
            true => self.scope.budget(),
            false => self.scope.budget_for(&request.name),
        }
    }

    pub(super) async fn import_from<O: Origin>(
        &self,
        origin: Arc<O>,
        request: ImportRequest,
    ) -> Result<Answer<ImportResponse>> {
        let device = self.device(&request.device)?;
        Conversion::new(DType::from_optional_wire(request.dtype)?, None)?;
        if !request.check_only {
            self.scope.check_bindable([&request.name])?;
            self.scope.check_room([&request.name].into_iter(), &[])?;
        }
        self.catch_up_if_unmet(&request.if_version).await?;
        self.scope.read(&request.if_version, |_| Ok(()))?;

        let budget = self.import_budget(&request);
        let is_stored = !request.check_only
            && is_shared(&request.name)
            && self.scope.caller.role != Role::Server;
        let store = || {
            self.engine
                .store_of(self.engine.arena.shard_of(&request.name))
        };
        let program = match is_stored.then(store).transpose()?.flatten() {
            Some(store) => {
                let recorder = Arc::new(Recorder::new(origin.clone(), store));
                self.build_and_record(&origin, recorder, &request, device, budget)
                    .await?
            }
            None => {
                self.build_model(&origin, origin.clone(), &request, budget)
                    .await?
            }
        };
        let program = Arc::new(program);
        let name = match request.check_only {
            true => String::new(),
            false => request.name,
        };
        self.check_may_store(&name, &program)?;
        let reply_len = program.handle(name.clone(), u64::MAX).encoded_len();
        let room = self.engine.transit.reserve_reply(reply_len, 0)?;

        origin.confirm(self).await?;
        let handle = match request.check_only {
            true => program.handle(name, 0),
            false => {
                let value = Value::Program(program.clone());
                let (name, binding) = self.bind(name, value, request.if_version).await?;
                program.handle(name, binding.version)
            }
        };
        let message = ImportResponse {
            program: Some(handle),
        };
        Ok(Answer { message, room })
    }

    /// Imports a model again from the files that the store has kept.
    pub(in crate::engine) async fn import_stored(
        &self,
        name: &str,
        files: StoredFiles,
    ) -> Result<Arc<StoredProgram>> {
        let files = Arc::new(files);
        let budget = self.scope.budget_for(name);
        let built = self.build_model(&files, files.clone(), &files.request, budget);
        Ok(Arc::new(built.await?.with_files(files.record.clone())))
    }

    async fn build_and_record<O: Origin>(
        &self,
        origin: &Arc<O>,
        recorder: Arc<Recorder>,
        request: &ImportRequest,
        device: Device,
        budget: Arc<Budget>,
    ) -> Result<StoredProgram> {
        let built = self.build_model(origin, recorder.clone(), request, budget.clone());
        let program = built.await.map_err(|error| recorder.explain(error))?;
        let request = ImportRequest {
            volume: String::new(),
            name: String::new(),
            device: device.to_string(),
            if_version: Default::default(),
            ..request.clone()
        };
        let finish = move |cancel: &Cancel| recorder.finish(request, &budget, cancel);
        Ok(program.with_files(origin.run(self, finish).await?))
    }

    /// `root` is `origin`, or stands before it.
    async fn build_model<O: Origin>(
        &self,
        origin: &Arc<O>,
        root: Arc<dyn Root + Send + Sync>,
        request: &ImportRequest,
        budget: Arc<Budget>,
    ) -> Result<StoredProgram> {
        let device = self.device(&request.device)?;
        let dtype = DType::from_optional_wire(request.dtype)?;
        let read = self.read_model(origin, root, request.path.clone(), budget.clone());
        let model = read.await?;
        let mut program = self.translate_model(model, dtype, device, budget).await?;
        program.definition.batches_on_gpu = request.batch_on_gpu;
        Ok(program)
    }

    async fn read_model<O: Origin>(
        &self,
        origin: &Arc<O>,
        root: Arc<dyn Root + Send + Sync>,
        path: String,
        budget: Arc<Budget>,
    ) -> Result<Contents> {
        let engine = self.engine.clone();
        let root = CountedFiles {
            origin: origin.clone(),
            root,
            total_bytes: AtomicU64::new(0),
            done_bytes: Arc::default(),
        };
        let read = move |cancel: &Cancel| {
            let options = ReadOptions {
                cpu: &*engine.devices.cpu,
                budget: &budget,
                cancel,
                max_nodes: MAX_NODES,
                threads: engine.scheduler.threads(),
            };
            let contents = tenside_folders::read(&root, Path::new(&path), &options)?;
            root.count_unread();
            Ok(contents)
        };
        origin.run(self, read).await
    }

    async fn translate_model(
        &self,
        model: Contents,
        dtype: Option<DType>,
        device: Device,
        budget: Arc<Budget>,
    ) -> Result<StoredProgram> {
        let engine = self.engine.clone();
        let store = move |cancel: &Cancel| {
            let options = Options {
                dtype,
                device,
                max_nodes: MAX_NODES,
                backends: &engine.devices,
                budget: &budget,
                cancel,
            };
            let imported = translate(model, &options)?;
            // The passes copy the graph's nodes.
            let _graph = budget.reserve(2 * imported.graph.size_bytes() as u64)?;
            let stored = StoredProgram::of_model(imported, device, &engine.devices, budget);
            // The pool has the buffers of the weights from before they were packed.
            engine.pool.release_idle();
            cancel.check().map(|()| stored)
        };
        self.compute(TRANSLATION_COST, store).await
    }
}

/// Tells an origin how far the import has come, since a model's size is known only file by file.
struct CountedFiles<O> {
    origin: Arc<O>,
    root: Arc<dyn Root + Send + Sync>,
    total_bytes: AtomicU64,
    done_bytes: Arc<AtomicU64>,
}

impl<O: Origin> CountedFiles<O> {
    /// Brings the count to its total, which includes weights that the model does not use.
    fn count_unread(&self) {
        let total = self.total_bytes.load(Relaxed);
        let unread = total.saturating_sub(self.done_bytes.load(Relaxed));
        if unread > 0 {
            self.origin.count_bytes(unread);
        }
    }
}

impl<O: Origin> Root for CountedFiles<O> {
    fn open(&self, path: &Path) -> Result<Section> {
        let file = self.root.open(path)?;
        let len = file.file_len();
        let total = self.total_bytes.load(Relaxed).saturating_add(len);
        self.total_bytes.store(total, Relaxed);
        self.origin.expect_bytes(total);
        let counted = CountedFile {
            origin: self.origin.clone(),
            source: file.source().clone(),
            counted_to: AtomicU64::new(0),
            done_bytes: self.done_bytes.clone(),
        };
        Ok(Section::new(Arc::new(counted), len))
    }

    fn list(&self, path: &Path, charge: &mut Charge) -> Result<Option<Vec<OsString>>> {
        self.root.list(path, charge)
    }

    fn follow_links(&self, path: &Path) -> Result<PathBuf> {
        self.root.follow_links(path)
    }
}

struct CountedFile<O> {
    origin: Arc<O>,
    source: Arc<dyn Source>,
    /// The furthest that any read has reached.
    counted_to: AtomicU64,
    /// For all of the import's files.
    done_bytes: Arc<AtomicU64>,
}

impl<O: Origin> Source for CountedFile<O> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let count = self.source.read_at(buffer, offset)?;
        let end = offset + count as u64;
        let more = end.saturating_sub(self.counted_to.fetch_max(end, Relaxed));
        if more > 0 {
            self.origin.begin_tensor(count as u64);
            self.origin.count_bytes(more);
            self.done_bytes.fetch_add(more, Relaxed);
        }
        Ok(count)
    }

    fn will_read(&self, range: Range<u64>) {
        self.source.will_read(range);
    }

    fn local_file(&self) -> Option<&File> {
        self.source.local_file()
    }

    fn has_changed(&self) -> io::Result<bool> {
        self.source.has_changed()
    }
}
