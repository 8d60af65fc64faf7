//! Keeps uploads between their streams, and lets one stream at a time write to each.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::Evictable;
use tokio_util::sync::CancellationToken;

use super::partial::PartialUpload;
use crate::arena::Identity;
use crate::engine::Call;
use crate::proto::{GetUploadRequest, GetUploadResponse, TensorHandle, UploadHeader};

/// Roughly the memory that tracking an upload takes, besides its header.
const RECORD_BYTES: usize = 2048;

/// Identifies an upload. Ids are private to their caller and session.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    identity: Identity,
    session_id: Option<String>,
    upload_id: String,
}

pub(crate) type Resumables = Mutex<HashMap<Key, Arc<Upload>>>;

pub(crate) struct Upload {
    state: Mutex<State>,
    forgotten: CancellationToken,
}

struct State {
    progress: Progress,
    /// The stream that may write.
    writer: Arc<StopSignal>,
    touched: Instant,
}

enum Progress {
    Receiving(Box<PartialUpload>),
    /// Its stream has broken. It is kept for a resume, unless live work needs its memory.
    Detached(Evictable<Box<PartialUpload>>),
    /// All of its bytes have come, and are being committed. The token is cancelled when that ends.
    Binding(u64, CancellationToken),
    Bound(TensorHandle),
    Gone,
}

/// Tells a stream that it may no longer write, and why. It is set while the state is locked.
#[derive(Default)]
struct StopSignal {
    why: OnceLock<Error>,
    signal: CancellationToken,
}

impl StopSignal {
    fn end(&self, why: Error) {
        self.why.get_or_init(|| why);
        self.signal.cancel();
    }
}

fn superseded() -> Error {
    error!(UploadSuperseded, "a newer stream has taken the upload over")
}

fn not_found() -> Error {
    error!(
        UploadNotFound,
        "there is no such upload, or it was idle for too long or was evicted to free memory; start again at offset 0"
    )
}

impl Upload {
    /// Ends the upload and frees its memory at once, even if a stream still refers to it.
    fn forget(&self, why: Error) {
        let mut state = self.state.lock();
        state.writer.end(why);
        state.progress = Progress::Gone;
        self.forgotten.cancel();
    }
}

/// One stream's right to write to an upload.
pub(super) struct UploadWriter {
    upload: Arc<Upload>,
    stop: Arc<StopSignal>,
    is_resumable: bool,
}

impl UploadWriter {
    pub(super) async fn ended(&self) -> Error {
        self.stop.signal.cancelled().await;
        self.stop.why.wait().clone()
    }

    fn lock(&self) -> Result<parking_lot::MutexGuard<'_, State>> {
        let mut state = self.upload.state.lock();
        state.touched = Instant::now();
        self.stop.why.get().cloned().map_or(Ok(state), Err)
    }

    pub(super) fn with(&self, change: impl FnOnce(&mut PartialUpload) -> Result<()>) -> Result<()> {
        match &mut self.lock()?.progress {
            Progress::Receiving(partial) => change(partial),
            _ => Err(not_found()),
        }
    }

    /// Binds the tensor. If that fails the upload is forgotten, since resending its last bytes
    /// would not help.
    pub(super) async fn finish<F>(
        &self,
        bind: impl FnOnce(PartialUpload) -> F,
    ) -> Result<TensorHandle>
    where
        F: Future<Output = Result<TensorHandle>> + Send + 'static,
    {
        let settled = CancellationToken::new();
        let binding = bind(self.begin_binding(settled.clone())?);
        if !self.is_resumable {
            return binding.await;
        }
        // The commit outlives a stream that breaks, so that GetUpload can say how it ended.
        let upload = self.upload.clone();
        let finish = async move {
            let _settled = settled.drop_guard();
            let outcome = binding.await;
            let mut state = upload.state.lock();
            match (&state.progress, &outcome) {
                (Progress::Binding(..), Ok(handle)) => {
                    state.progress = Progress::Bound(handle.clone())
                }
                _ => {
                    state.progress = Progress::Gone;
                    upload.forgotten.cancel();
                }
            }
            outcome
        };
        let finished = tokio::spawn(finish).await;
        finished.unwrap_or_else(|_| Err(Error::panicked()))
    }

    fn begin_binding(&self, settled: CancellationToken) -> Result<PartialUpload> {
        let mut state = self.lock()?;
        let Progress::Receiving(partial) = std::mem::replace(&mut state.progress, Progress::Gone)
        else {
            return Err(not_found());
        };
        state.progress = Progress::Binding(partial.size() as u64, settled);
        Ok(*partial)
    }
}

impl Drop for UploadWriter {
    fn drop(&mut self) {
        if !self.is_resumable {
            return self.upload.forget(not_found());
        }
        let Ok(mut state) = self.lock() else { return };
        state.progress = match std::mem::replace(&mut state.progress, Progress::Gone) {
            Progress::Receiving(partial) => {
                let budget = partial.budget().clone();
                Progress::Detached(Evictable::new(partial, &budget, Duration::ZERO))
            }
            other => other,
        };
    }
}

impl Call {
    fn key(&self, upload_id: &str) -> Key {
        Key {
            identity: self.scope.caller.identity.clone(),
            session_id: self.scope.session.as_ref().map(|open| open.id.clone()),
            upload_id: upload_id.into(),
        }
    }

    fn find_upload(&self, upload_id: &str) -> Result<Arc<Upload>> {
        self.engine
            .resumables
            .lock()
            .get(&self.key(upload_id))
            .cloned()
            .ok_or_else(not_found)
    }

    /// Starts an upload at offset 0. Any older upload with its id is freed before `make` reserves
    /// memory.
    pub(super) fn begin(
        &self,
        header: UploadHeader,
        make: impl FnOnce(UploadHeader) -> Result<PartialUpload>,
    ) -> Result<UploadWriter> {
        let key = self.key(&header.upload_id);
        let is_resumable = !header.upload_id.is_empty();
        if let Ok(older) = self.find_upload(&header.upload_id) {
            older.forget(superseded());
        }
        let record_bytes = if is_resumable {
            RECORD_BYTES + header.encoded_len()
        } else {
            0
        };
        let record = self.scope.budget().reserve(record_bytes as u64)?;
        let stop = Arc::new(StopSignal::default());
        let state = State {
            progress: Progress::Receiving(Box::new(make(header)?)),
            writer: stop.clone(),
            touched: Instant::now(),
        };
        let upload = Arc::new(Upload {
            state: Mutex::new(state),
            forgotten: CancellationToken::new(),
        });
        if is_resumable {
            let replaced = self
                .engine
                .resumables
                .lock()
                .insert(key.clone(), upload.clone());
            // Another stream may have begun the same upload since the check above.
            if let Some(replaced) = replaced {
                replaced.forget(superseded());
            }
        }

        let call = self.clone();
        let watched = upload.clone();
        tokio::spawn(async move {
            call.forget_when_idle(&key, &watched).await;
            drop(record);
        });
        Ok(UploadWriter {
            upload,
            stop,
            is_resumable,
        })
    }

    async fn forget_when_idle(&self, key: &Key, upload: &Arc<Upload>) {
        let time_left = || {
            self.limits()
                .upload_ttl
                .saturating_sub(upload.state.lock().touched.elapsed())
        };
        let idle = async {
            while let Some(left) = Some(time_left()).filter(|left| !left.is_zero()) {
                tokio::time::sleep(left).await;
            }
            Err::<(), _>(not_found())
        };
        if let Some(Err(why)) = upload.forgotten.run_until_cancelled(self.wait(idle)).await {
            upload.forget(why);
        }
        let mut all = self.engine.resumables.lock();
        if all.get(key).is_some_and(|found| Arc::ptr_eq(found, upload)) {
            all.remove(key);
        }
    }

    pub(super) fn resume(&self, header: &UploadHeader, offset: u64) -> Result<UploadWriter> {
        let upload = self.find_upload(&header.upload_id)?;
        let mut state = upload.state.lock();
        let mismatch = |error: Error, offset: u64| Err(error.with_figure("offset", offset));
        let progress =
            |partial: &PartialUpload| (partial.header == *header, partial.received as u64);
        let (is_same_header, received) = match &state.progress {
            Progress::Receiving(partial) => progress(partial),
            Progress::Detached(held) => held.touch(|p| progress(p)).ok_or_else(not_found)?,
            &Progress::Binding(size_bytes, _)
            | &Progress::Bound(TensorHandle { size_bytes, .. }) => {
                return mismatch(
                    error!(
                        OffsetMismatch,
                        "the upload has finished; GetUpload gives its handle"
                    ),
                    size_bytes,
                );
            }
            Progress::Gone => return Err(not_found()),
        };
        ensure!(
            is_same_header,
            InvalidRequest,
            "a resumed upload must repeat its header, with only the offset changed"
        );
        if offset != received {
            return mismatch(
                error!(
                    OffsetMismatch,
                    "the upload resumes at offset {received}, not {offset}"
                ),
                received,
            );
        }
        state.progress = match std::mem::replace(&mut state.progress, Progress::Gone) {
            Progress::Detached(held) => {
                Progress::Receiving(held.into_inner().ok_or_else(not_found)?)
            }
            other => other,
        };
        let stop = Arc::new(StopSignal::default());
        std::mem::replace(&mut state.writer, stop.clone()).end(superseded());
        state.touched = Instant::now();
        drop(state);
        Ok(UploadWriter {
            upload,
            stop,
            is_resumable: true,
        })
    }

    pub(crate) async fn get_upload(&self, request: GetUploadRequest) -> Result<GetUploadResponse> {
        let upload = self.find_upload(&request.upload_id)?;
        let binding = match &upload.state.lock().progress {
            Progress::Binding(_, settled) => Some(settled.clone()),
            _ => None,
        };
        if let Some(settled) = binding {
            settled.cancelled().await;
        }
        let progress =
            |partial: &PartialUpload| (partial.received as u64, partial.size() as u64, None);
        let (offset, size_bytes, tensor) = match &upload.state.lock().progress {
            Progress::Receiving(partial) => progress(partial),
            Progress::Detached(held) => held.touch(|p| progress(p)).ok_or_else(not_found)?,
            &Progress::Binding(size_bytes, _) => (size_bytes, size_bytes, None),
            Progress::Bound(handle) => (handle.size_bytes, handle.size_bytes, Some(handle.clone())),
            Progress::Gone => return Err(not_found()),
        };
        Ok(GetUploadResponse {
            offset,
            size_bytes,
            tensor,
        })
    }
}
