//! A running load of a caller's files. Its questions go out on a stream, and each answer is checked
//! before the load sees it. A new stream can take over from one that broke.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use ring::digest::{SHA256, digest};
use tenside_core::error::{Error, Reason, Result, bail, ensure, error};
use tenside_core::memory::{Budget, Reservation};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Call;
use super::caller_files::CallerFiles;
use super::file_thread::FileThread;
use super::question::{PathEntry, Purpose, Question, ToCaller};
use crate::engine::Answer;
use crate::proto::load_stream_request::Part as Reply;
use crate::proto::load_stream_response::Part;
use crate::proto::{
    FileRead, LoadProgress, LoadStreamHeader, LoadStreamRequest, LoadStreamResponse, PathInfo,
};

const MAX_CHUNK_BYTES: usize = 1 << 20;
/// How many chunks may stay in their request messages: one that the load reads, and the next.
const MAX_BORROWED_CHUNKS: usize = 2;
/// Messages that may wait for the caller to read them. Reports of progress take at most half.
pub(super) const MAX_UNREAD_MESSAGES: usize = 64;
/// The memory that a string in a list takes beyond its bytes, with the allocator's overhead.
const STRING_BYTES: usize = 64;

const OFFERED_TO_LOAD: &str = "safetensors, GGUF and index files of the folder that was named, or the named file and its shards beside it";
const OFFERED_TO_IMPORT: &str = "a folder's settings and safetensors files, and one ONNX file with the external data that it names, if that is not hidden and no link leads outside the model's folder";

/// Both directions of one stream.
pub(super) struct CallerStream {
    pub(super) requests: BoxStream<'static, Result<LoadStreamRequest>>,
    pub(super) responses: mpsc::Sender<Result<Answer<LoadStreamResponse>>>,
}

pub(super) enum Outcome {
    /// With the stream's last message.
    Finished(Result<Answer<Part>>),
    /// The stream has failed, but a new one could resume the load.
    Broken(Error),
}

pub(super) struct Conversation {
    call: Call,
    header: LoadStreamHeader,
    load: BoxFuture<'static, Result<Answer<Part>>>,
    outgoing: mpsc::UnboundedReceiver<ToCaller>,
    /// The open questions, oldest first.
    unanswered: VecDeque<Question>,
    /// Reserves the memory of the header, and of the paths and folders that were looked up.
    reservations: Vec<Reservation>,
    /// Counts the chunks that are still in their request messages, each of which holds a clone.
    borrowed_chunks: Arc<()>,
    /// The budget that is charged for the tensors.
    pub(super) budget: Arc<Budget>,
    tensor_bytes: Arc<AtomicU64>,
    pub(super) thread_ended: CancellationToken,
}

impl Conversation {
    pub(super) fn start(call: &Call, header: LoadStreamHeader) -> Result<Self> {
        // The load may be resumed after the deadline of the stream that began it.
        let mut call = call.clone();
        call.scope.caller.deadline = None;
        let call = &call;
        let load = header.load.clone().unwrap_or_default();
        let model = header.model.clone();
        let (budget, strings, offered) = match &model {
            // A model is on the host until it has been read whole.
            Some(model) => (
                call.import_budget(model),
                model.if_version.len(),
                OFFERED_TO_IMPORT,
            ),
            None => {
                let backend = call.backend(call.device(&load.device)?)?;
                let budget = call.scope.budget_for(&load.prefix);
                let strings = load.include.len() + load.if_version.len();
                (budget.on_device(backend.budget()), strings, OFFERED_TO_LOAD)
            }
        };
        let server = &call.engine.arena.budget;
        let header_bytes = header.encoded_len() + strings * STRING_BYTES;
        let header_copies = server.reserve(2 * header_bytes as u64)?;

        let thread = FileThread::start(server)?;
        let thread_ended = thread.ended.clone();
        let (sender, outgoing) = mpsc::unbounded_channel();
        let chunk_bytes = (call.limits().max_message_bytes / 2).clamp(1, MAX_CHUNK_BYTES);
        let files = Arc::new(CallerFiles::new(
            sender,
            thread,
            chunk_bytes as u64,
            offered,
        ));
        let tensor_bytes = files.tensor_bytes.clone();
        let loader = call.clone();
        let load = async move {
            Ok(match model {
                Some(model) => loader.import_from(files, model).await?.map(Part::Imported),
                None => loader.load_from(files, load).await?.map(Part::Loaded),
            })
        };
        let load = AssertUnwindSafe(load)
            .catch_unwind()
            .map(|outcome| outcome.unwrap_or_else(|_| Err(Error::panicked())));
        Ok(Self {
            call: call.clone(),
            header,
            load: load.boxed(),
            outgoing,
            unanswered: VecDeque::new(),
            reservations: vec![header_copies],
            borrowed_chunks: Arc::default(),
            budget,
            tensor_bytes,
            thread_ended,
        })
    }

    /// The memory of the tensors that have been read, or are being read.
    pub(super) fn tensor_bytes(&self) -> u64 {
        self.tensor_bytes.load(Relaxed)
    }

    /// Whether this is the load that `call` asks for with `header`.
    pub(super) fn is_resumed_by(&self, call: &Call, header: &LoadStreamHeader) -> bool {
        self.call.scope.caller == call.scope.caller && self.header == *header
    }

    /// Stops the load, and returns once its memory is free.
    pub(super) async fn end(self) {
        let thread_ended = self.thread_ended.clone();
        drop(self);
        thread_ended.cancelled().await;
    }

    /// Continues the load over `stream`. The future can be dropped without losing progress.
    pub(super) async fn continue_on(&mut self, stream: &mut CallerStream) -> Outcome {
        self.exchange(stream)
            .await
            .unwrap_or_else(|error| Outcome::Finished(Err(error)))
    }

    async fn exchange(&mut self, stream: &mut CallerStream) -> Result<Outcome> {
        for question in &self.unanswered {
            stream.ask(question)?;
        }
        let stall_timeout = self.call.limits().stall_timeout;
        let mut waiting_since = Instant::now();
        loop {
            let is_waiting = !self.unanswered.is_empty();
            tokio::select! {
                biased;
                outcome = &mut self.load => return Ok(Outcome::Finished(outcome)),
                Some(message) = self.outgoing.recv() => {
                    if !is_waiting {
                        waiting_since = Instant::now();
                    }
                    self.pass_on(message, stream)?;
                }
                request = stream.requests.next() => {
                    let request = match request.unwrap_or_else(|| Err(ended_early())) {
                        Err(error) if may_resume_after(&error) => return Ok(Outcome::Broken(error)),
                        request => request?,
                    };
                    let is_confirmed = request.part == Some(Reply::Confirmed(true));
                    self.take_answer(request)?;
                    if is_confirmed {
                        return Ok(Outcome::Finished((&mut self.load).await));
                    }
                    waiting_since = Instant::now();
                }
                () = stream.responses.closed() => return Ok(Outcome::Broken(ended_early())),
                () = sleep_until(waiting_since + stall_timeout), if is_waiting => {
                    bail!(Stalled, "the caller gave no answer within {stall_timeout:?}");
                }
            }
        }
    }

    fn pass_on(&mut self, message: ToCaller, stream: &CallerStream) -> Result<()> {
        match message {
            ToCaller::Question(question) => {
                stream.ask(&question)?;
                self.unanswered.push_back(question);
            }
            ToCaller::Progress(progress) => {
                self.call.renew();
                stream.report(progress)?;
            }
        }
        Ok(())
    }

    fn take_answer(&mut self, request: LoadStreamRequest) -> Result<()> {
        self.call.renew();
        // A load that has ended no longer waits for its answers, so sending may fail.
        match (self.unanswered.pop_front(), request.part) {
            (_, Some(Reply::Cancel(_) | Reply::Confirmed(false))) => {
                bail!(Cancelled, "the caller cancelled the load")
            }
            (Some(question), Some(Reply::Failure(cause))) => {
                let path = match &question {
                    Question::LookUp(path, _) | Question::Read(FileRead { path, .. }, ..) => path,
                    Question::Confirm(_) => bail!(FileAccessFailed, "the caller says {cause:?}"),
                };
                let path = OsStr::from_bytes(path);
                bail!(FileAccessFailed, "{path:?}: the caller says {cause:?}")
            }
            (Some(Question::LookUp(path, answer)), Some(Reply::PathInfo(info))) => {
                drop(answer.send(self.keep_path_info(&path, &info)?));
            }
            (Some(Question::Read(read, purpose, answer)), Some(Reply::Chunk(chunk))) => {
                self.check_chunk(&read, &chunk, &request.sha256)
                    .map_err(|error| {
                        error.context(format!("{:?}", OsStr::from_bytes(&read.path)))
                    })?;
                drop(answer.send(self.keep_chunk(chunk, purpose)?));
            }
            (Some(Question::Confirm(answer)), Some(Reply::Confirmed(true))) => {
                let _ = answer.send(());
            }
            _ => bail!(
                InvalidRequest,
                "after the header, each message answers the oldest open question: `path_info` for `look_up`, `chunk` for `read`, and `confirmed` for `confirm`"
            ),
        }
        Ok(())
    }

    fn check_chunk(&self, read: &FileRead, chunk: &[u8], sha256: &str) -> Result<()> {
        let wanted: u64 = read.ranges.iter().map(|range| range.length).sum();
        let sent = chunk.len() as u64;
        ensure!(sent >= wanted, InvalidFile, "the file is cut short");
        ensure!(
            sent == wanted,
            InvalidData,
            "{sent} bytes came for a `read` of {wanted}"
        );
        ensure!(
            self.header.checksum != sha256.is_empty(),
            InvalidRequest,
            "a chunk has a `sha256` if, and only if, the header has `checksum`"
        );
        if self.header.checksum {
            let found = hex::encode(digest(&SHA256, chunk));
            ensure!(
                found.eq_ignore_ascii_case(sha256),
                ChecksumMismatch,
                "a chunk has the SHA-256 {found}, not {sha256:?}"
            );
        }
        Ok(())
    }

    /// A chunk keeps its whole request message alive, in transit memory that all requests share. So
    /// a chunk that may be held for long is copied out.
    fn keep_chunk(&self, chunk: Bytes, purpose: Purpose) -> Result<Bytes> {
        let borrowed = Arc::strong_count(&self.borrowed_chunks) - 1;
        if purpose == Purpose::Tensors && borrowed < MAX_BORROWED_CHUNKS {
            return Ok(holding(chunk, self.borrowed_chunks.clone()));
        }
        let reservation = self.reserve(chunk.len())?;
        Ok(holding(Bytes::copy_from_slice(&chunk), reservation))
    }

    fn keep_path_info(&mut self, path: &Bytes, info: &PathInfo) -> Result<PathEntry> {
        let strings = info.names.iter().chain([path]);
        let size = strings.map(|string| string.len() + STRING_BYTES).sum();
        self.reservations.push(self.reserve(size)?);
        let names = info.names.iter().map(|name| OsStr::from_bytes(name).into());
        Ok(PathEntry {
            kind: info.kind(),
            size_bytes: info.size_bytes,
            names: names.collect(),
        })
    }

    fn reserve(&self, bytes: usize) -> Result<Reservation> {
        self.call.engine.arena.budget.reserve(bytes as u64)
    }
}

/// The error for a stream that ends too soon. It may really have been cancelled, or its proxy may
/// have lost the caller, so the load can be resumed.
fn ended_early() -> Error {
    error!(
        UploadIncomplete,
        "the caller's stream ended before it had confirmed the load"
    )
}

fn may_resume_after(error: &Error) -> bool {
    matches!(
        error.reason,
        Reason::Cancelled | Reason::Overloaded | Reason::UploadIncomplete
    )
}

/// The same bytes, which keep `held` for as long as any slice of them lives.
fn holding(bytes: Bytes, held: impl Send + 'static) -> Bytes {
    struct Holder<T> {
        bytes: Bytes,
        _held: T,
    }

    impl<T> AsRef<[u8]> for Holder<T> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    Bytes::from_owner(Holder { bytes, _held: held })
}

impl CallerStream {
    fn ask(&self, question: &Question) -> Result<()> {
        self.send(match question {
            Question::LookUp(path, _) => Part::LookUp(path.clone()),
            Question::Read(read, ..) => Part::Read(read.clone()),
            Question::Confirm(_) => Part::Confirm(true),
        })
    }

    /// Sends a progress report. If the caller is behind with its reading, only the last report is
    /// sent.
    fn report(&self, progress: LoadProgress) -> Result<()> {
        let is_last = progress.done_bytes == progress.total_bytes;
        if is_last || self.responses.capacity() > MAX_UNREAD_MESSAGES / 2 {
            self.send(Part::Progress(progress))?;
        }
        Ok(())
    }

    /// A closed stream is not an error here, because `exchange` watches for that.
    fn send(&self, part: Part) -> Result<()> {
        let message = LoadStreamResponse { part: Some(part) };
        let outcome = self.responses.try_send(Ok(message.into()));
        ensure!(
            !matches!(outcome, Err(mpsc::error::TrySendError::Full(_))),
            InvalidRequest,
            "the caller answers questions that it has not read"
        );
        Ok(())
    }
}
