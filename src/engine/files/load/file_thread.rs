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

/// The stack that the thread touches, a decompressor's state, and the questions that are open.
const THREAD_BYTES: u64 = 512 << 10;

type Job = Box<dyn FnOnce() + Send>;

/// The thread ends once this has dropped and its last job has returned.
pub(super) struct FileThread {
    jobs: mpsc::Sender<Job>,
    pub(super) ended: CancellationToken,
}

struct StopOnDrop(Arc<Cancel>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl FileThread {
    pub(super) fn start(budget: &Arc<Budget>) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let ended = CancellationToken::new();
        let reservation = budget.reserve(THREAD_BYTES)?;
        let ending = ended.clone().drop_guard();
        let serve = move || {
            queue.into_iter().for_each(|job| job());
            drop(reservation);
            drop(ending);
        };
        let builder = std::thread::Builder::new().name("tenside-load".into());
        builder
            .spawn(serve)
            .map_err(|cause| error!(Overloaded, "the server cannot start a thread: {cause}"))?;
        Ok(Self { jobs, ended })
    }

    /// Dropping the future cancels the work.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cancel = Arc::new(Cancel::default());
        let _stop = StopOnDrop(cancel.clone());
        let (sender, outcome) = oneshot::channel();
        let job = move || {
            if let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| work(&cancel))) {
                drop(sender.send(outcome));
            }
        };
        drop(self.jobs.send(Box::new(job)));
        outcome.await.unwrap_or_else(|_| Err(Error::panicked()))
    }
}
