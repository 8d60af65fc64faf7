//! Keeps uploads between their streams, and lets one stream at a time write to each.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::Evictable;
use tokio_util::sync::CancellationToken;

use super::partial::Partial;
use crate::arena::Identity;
use crate::engine::Call;
use crate::proto::{GetUploadRequest, GetUploadResponse, TensorHandle, UploadHeader};

/// Roughly what remembering an upload takes, besides its header.
const RECORD_BYTES: usize = 2048;

/// The caller, the session's id, empty for none, and the upload's.
type Key = (Identity, String, String);

pub(crate) type Resumables = Mutex<HashMap<Key, Arc<Upload>>>;

pub(crate) struct Upload {
    state: Mutex<State>,
    forgotten: CancellationToken,
}

struct State {
    progress: Progress,
    /// The stream that may write.
    writer: Arc<Ending>,
    touched: Instant,
}

enum Progress {
    Receiving(Box<Partial>),
    /// Its stream has broken. It is kept for a resume, unless live work needs its memory.
    Detached(Evictable<Box<Partial>>),
    Bound(TensorHandle),
    Gone,
}

/// Tells a stream that its turn is over. Set while the state is locked.
#[derive(Default)]
struct Ending {
    why: OnceLock<Error>,
    signal: CancellationToken,
}

impl Ending {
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
        "there is no such upload, or it stood still for too long or gave way to other work; start again at offset 0"
    )
}

impl Upload {
    /// Frees its memory at once, whoever still holds it.
    fn forget(&self, why: Error) {
        let mut state = self.state.lock();
        state.writer.end(why);
        state.progress = Progress::Gone;
        self.forgotten.cancel();
    }
}

/// One stream's right to write to an upload.
pub(super) struct Turn {
    upload: Arc<Upload>,
    ending: Arc<Ending>,
    is_resumable: bool,
}

impl Turn {
    pub(super) async fn ended(&self) -> Error {
        self.ending.signal.cancelled().await;
        self.ending.why.wait().clone()
    }

    fn lock(&self) -> Result<parking_lot::MutexGuard<'_, State>> {
        let mut state = self.upload.state.lock();
        state.touched = Instant::now();
        self.ending.why.get().cloned().map_or(Ok(state), Err)
    }

    pub(super) fn with(&self, change: impl FnOnce(&mut Partial) -> Result<()>) -> Result<()> {
        match &mut self.lock()?.progress {
            Progress::Receiving(partial) => change(partial),
            _ => Err(not_found()),
        }
    }

    /// An upload that fails here is forgotten, since sending its last bytes again would not help.
    pub(super) fn finish(
        &self,
        bind: impl FnOnce(Partial) -> Result<TensorHandle>,
    ) -> Result<TensorHandle> {
        let mut state = self.lock()?;
        let Progress::Receiving(partial) = std::mem::replace(&mut state.progress, Progress::Gone)
        else {
            return Err(not_found());
        };
        let handle = bind(*partial).inspect_err(|_| self.upload.forgotten.cancel())?;
        state.progress = Progress::Bound(handle.clone());
        Ok(handle)
    }
}

impl Drop for Turn {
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
        let session = self
            .scope
            .session
            .as_ref()
            .map(|session| session.id.clone());
        (
            self.scope.caller.identity.clone(),
            session.unwrap_or_default(),
            upload_id.into(),
        )
    }

    fn find_upload(&self, upload_id: &str) -> Result<Arc<Upload>> {
        self.engine
            .resumables
            .lock()
            .get(&self.key(upload_id))
            .cloned()
            .ok_or_else(not_found)
    }

    /// Starts at offset 0. An older upload with this id is freed before `make` reserves.
    pub(super) fn begin(
        &self,
        header: UploadHeader,
        make: impl FnOnce(UploadHeader) -> Result<Partial>,
    ) -> Result<Turn> {
        let (key, is_resumable) = (self.key(&header.upload_id), !header.upload_id.is_empty());
        if let Ok(older) = self.find_upload(&header.upload_id) {
            older.forget(superseded());
        }
        let record_bytes = if is_resumable {
            RECORD_BYTES + header.encoded_len()
        } else {
            0
        };
        let record = self.scope.budget().reserve(record_bytes as u64)?;
        let ending = Arc::new(Ending::default());
        let state = State {
            progress: Progress::Receiving(Box::new(make(header)?)),
            writer: ending.clone(),
            touched: Instant::now(),
        };
        let upload = Arc::new(Upload {
            state: Mutex::new(state),
            forgotten: CancellationToken::new(),
        });
        let racing = is_resumable.then(|| {
            self.engine
                .resumables
                .lock()
                .insert(key.clone(), upload.clone())
        });
        racing
            .flatten()
            .inspect(|racing| racing.forget(superseded()));

        let (call, watched) = (self.clone(), upload.clone());
        tokio::spawn(async move {
            call.forget_when_idle(&key, &watched).await;
            drop(record);
        });
        Ok(Turn {
            upload,
            ending,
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

    pub(super) fn resume(&self, header: &UploadHeader, offset: u64) -> Result<Turn> {
        let upload = self.find_upload(&header.upload_id)?;
        let mut state = upload.state.lock();
        let mismatch = |error: Error, offset: u64| Err(error.with_figure("offset", offset));
        let progress = |partial: &Partial| (partial.header == *header, partial.received as u64);
        let (is_same_header, received) = match &state.progress {
            Progress::Receiving(partial) => progress(partial),
            Progress::Detached(held) => held.touch(|p| progress(p)).ok_or_else(not_found)?,
            Progress::Bound(handle) => {
                return mismatch(
                    error!(
                        OffsetMismatch,
                        "the upload has finished; GetUpload gives its handle"
                    ),
                    handle.size_bytes,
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
                    "the upload goes on at offset {received}, not {offset}"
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
        let ending = Arc::new(Ending::default());
        std::mem::replace(&mut state.writer, ending.clone()).end(superseded());
        state.touched = Instant::now();
        drop(state);
        Ok(Turn {
            upload,
            ending,
            is_resumable: true,
        })
    }

    pub(crate) fn get_upload(&self, request: GetUploadRequest) -> Result<GetUploadResponse> {
        let upload = self.find_upload(&request.upload_id)?;
        let progress = |partial: &Partial| (partial.received as u64, partial.size() as u64, None);
        let (offset, size_bytes, tensor) = match &upload.state.lock().progress {
            Progress::Receiving(partial) => progress(partial),
            Progress::Detached(held) => held.touch(|p| progress(p)).ok_or_else(not_found)?,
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
