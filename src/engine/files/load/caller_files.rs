//! Lets a load read files on its caller's machine. Each lookup or read becomes a question to the
//! caller.

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;
use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_formats::{Charge, Root, Section, Source, file_error};
use tokio::sync::mpsc;

use super::file_thread::FileThread;
use super::question::{PathEntry, Question, ToCaller, ask};
use super::read_ahead::ReadAhead;
use super::{Call, Origin};
use crate::proto::LoadProgress;
use crate::proto::path_info::Kind;

/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;
/// Progress is reported about this many times and at the end, at intervals within the sizes below.
const PROGRESS_STEPS: u64 = 64;
const MIN_PROGRESS_STEP_BYTES: u64 = 1 << 20;
const MAX_PROGRESS_STEP_BYTES: u64 = 8 << 20;

pub(super) struct CallerFiles {
    to_caller: mpsc::UnboundedSender<ToCaller>,
    thread: FileThread,
    reads: Arc<Mutex<ReadAhead>>,
    progress: Mutex<LoadProgress>,
    /// Tells the caller which of its files a client offers.
    offered: &'static str,
    /// The memory of the tensors that have been read, or are being read.
    pub(super) tensor_bytes: Arc<AtomicU64>,
}

/// The call has already failed with its own error, so no caller sees this one.
fn call_ended() -> Error {
    error!(Cancelled, "the call has ended")
}

impl CallerFiles {
    /// No read asks for more than `chunk_bytes`.
    pub(super) fn new(
        to_caller: mpsc::UnboundedSender<ToCaller>,
        thread: FileThread,
        chunk_bytes: u64,
        offered: &'static str,
    ) -> Self {
        Self {
            reads: Arc::new(Mutex::new(ReadAhead::new(to_caller.clone(), chunk_bytes))),
            to_caller,
            thread,
            progress: Mutex::default(),
            offered,
            tensor_bytes: Arc::default(),
        }
    }

    fn report(&self, progress: LoadProgress) {
        drop(self.to_caller.send(ToCaller::Progress(progress)));
    }

    fn look_up(&self, path: &Path) -> Result<PathEntry> {
        let path = wire_path(path);
        ensure!(
            path.len() <= MAX_PATH_BYTES,
            InvalidRequest,
            "the path is longer than {MAX_PATH_BYTES} bytes"
        );
        let answer = ask(&self.to_caller, |sender| Question::LookUp(path, sender));
        let found = answer.blocking_recv().map_err(|_| call_ended())?;
        match found.kind {
            Kind::File | Kind::Folder | Kind::Other => Ok(found),
            Kind::Missing => Err(file_error(io::ErrorKind::NotFound.into())),
            Kind::Withheld => bail!(PathOutsideVolume, "the caller sends only {}", self.offered),
            Kind::Unspecified => bail!(InvalidRequest, "the answer to `look_up` has no `kind`"),
        }
    }
}

fn wire_path(path: &Path) -> Bytes {
    Bytes::copy_from_slice(path.as_os_str().as_encoded_bytes())
}

impl Root for CallerFiles {
    fn open(&self, path: &Path) -> Result<Section> {
        let found = self.look_up(path)?;
        ensure!(
            found.kind == Kind::File,
            InvalidFile,
            "it is not a regular file"
        );
        // The format readers add offsets together, which cannot overflow for any real file's size.
        ensure!(
            i64::try_from(found.size_bytes).is_ok(),
            InvalidRequest,
            "no file has {} bytes",
            found.size_bytes
        );
        let file = CallerFile {
            path: wire_path(path),
            len: found.size_bytes,
            reads: self.reads.clone(),
        };
        Ok(Section::new(Arc::new(file), found.size_bytes))
    }

    fn list(&self, path: &Path, _: &mut Charge) -> Result<Option<Vec<OsString>>> {
        let found = self.look_up(path)?;
        Ok((found.kind == Kind::Folder).then_some(found.names))
    }
}

impl Origin for CallerFiles {
    /// Waiting for the caller does not count as running work, so it does not keep the session
    /// alive.
    fn run<T: Send + 'static>(
        &self,
        call: &Call,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>> + Send {
        call.wait(self.thread.run(work))
    }

    fn expect_bytes(&self, total: u64) {
        let mut progress = self.progress.lock();
        progress.total_bytes = total;
        self.report(*progress);
    }

    fn begin_tensor(&self, size: u64) {
        self.tensor_bytes.fetch_add(size, Relaxed);
    }

    fn count_bytes(&self, more: u64) {
        let mut progress = self.progress.lock();
        let step = (progress.total_bytes / PROGRESS_STEPS)
            .clamp(MIN_PROGRESS_STEP_BYTES, MAX_PROGRESS_STEP_BYTES);
        let steps_before = progress.done_bytes / step;
        progress.done_bytes = progress.done_bytes.saturating_add(more);
        if progress.done_bytes / step > steps_before || progress.done_bytes == progress.total_bytes
        {
            self.report(*progress);
        }
    }

    async fn confirm(&self, call: &Call) -> Result<()> {
        let answer = ask(&self.to_caller, Question::Confirm);
        call.wait(async { answer.await.map_err(|_| call_ended()) })
            .await
    }
}

struct CallerFile {
    path: Bytes,
    len: u64,
    reads: Arc<Mutex<ReadAhead>>,
}

impl Source for CallerFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if buffer.is_empty() || offset >= self.len {
            return Ok(0);
        }
        let mut reads = self.reads.lock();
        reads.read_at(&self.path, self.len, buffer, offset)
    }

    fn will_read(&self, range: Range<u64>) {
        let within = range.start..range.end.min(self.len);
        self.reads.lock().plan(&self.path, within);
    }
}
