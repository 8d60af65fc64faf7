//! A thread on which one load waits for its caller.
//!
//! The readers of the file formats block. On tokio's blocking threads, which are few, callers that
//! stall could leave none for the other calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result, error};
use tenside_core::memory::Budget;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::engine::stop::StopOnDrop;

/// Roughly the thread's memory: the stack that it touches, a decompressor, and its open questions.
const THREAD_BYTES: u64 = 512 << 10;

type FileTask = Box<dyn FnOnce() + Send>;

/// A handle to the thread, which ends once this has dropped and its last task has returned.
pub(super) struct FileThread {
    tasks: mpsc::Sender<FileTask>,
    pub(super) ended: CancellationToken,
}

impl FileThread {
    pub(super) fn start(budget: &Arc<Budget>) -> Result<Self> {
        let (tasks, queue) = mpsc::channel::<FileTask>();
        let ended = CancellationToken::new();
        let reservation = budget.reserve(THREAD_BYTES)?;
        let ending = ended.clone().drop_guard();
        let serve = move || {
            queue.into_iter().for_each(|task| task());
            drop(reservation);
            drop(ending);
        };
        let builder = std::thread::Builder::new().name("tenside-load".into());
        builder
            .spawn(serve)
            .map_err(|cause| error!(Overloaded, "the server cannot start a thread: {cause}"))?;
        Ok(Self { tasks, ended })
    }

    /// Dropping the future cancels the work.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cancel = Arc::new(Cancel::default());
        let _stop = StopOnDrop(cancel.clone());
        let (sender, outcome) = oneshot::channel();
        let task = move || {
            if let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| work(&cancel))) {
                drop(sender.send(outcome));
            }
        };
        drop(self.tasks.send(Box::new(task)));
        outcome.await.unwrap_or_else(|_| Err(Error::panicked()))
    }
}
