//! Work that waits on a disk or a device, and so takes no turn at the cores.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tenside_core::backend::Cancel;
use tenside_core::error::{Result, error};
use tenside_core::tensor::Device;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::oneshot;

use super::guarded;
use crate::arena::check_deadline;
use crate::engine::Call;
use crate::engine::phase::shutting_down;

/// Work that has been handed over.
struct Handover<Work> {
    cancel: Cancel,
    unstarted: Mutex<Option<Work>>,
}

/// Stops running work, and frees what waiting work holds without waiting for a thread.
struct StopOnDrop<Work>(Arc<Handover<Work>>);

impl<Work> Drop for StopOnDrop<Work> {
    fn drop(&mut self) {
        self.0.cancel.stop();
        self.0.unstarted.lock().take();
    }
}

impl Call {
    /// Runs work that waits on a disk.
    pub(in crate::engine) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        check_deadline(self.scope.caller.deadline)?;
        let handover = Arc::new(Handover {
            cancel: Cancel::default(),
            unstarted: Mutex::new(Some(work)),
        });
        let _stop = StopOnDrop(handover.clone());
        let (sender, outcome) = oneshot::channel();
        spawn_blocking(move || {
            let work = handover.unstarted.lock().take();
            if let Some(work) = work {
                drop(sender.send(guarded(|| work(&handover.cancel))));
            }
        })?;
        self.work(async { outcome.await.unwrap_or_else(|_| Err(shutting_down())) })
            .await
    }
}

/// tokio panics when it cannot start a thread.
fn spawn_blocking(task: impl FnOnce() + Send + 'static) -> Result<()> {
    catch_unwind(AssertUnwindSafe(|| drop(tokio::task::spawn_blocking(task))))
        .map_err(|_| error!(Overloaded, "cannot start a thread"))
}

/// For work on a thread of the server's that may wait for a device. Other calls move to another thread.
pub(in crate::engine) fn waiting_for<T>(device: Device, work: impl FnOnce() -> T) -> T {
    let has_others = || {
        Handle::try_current()
            .is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
    };
    if device == Device::Cpu || !has_others() {
        return work();
    }
    // If tokio cannot start that other thread, it loses a worker for good, unless it has a blocking
    // thread on which to queue the move. So one is held until the move has been arranged.
    let (release, released) = mpsc::channel::<()>();
    if spawn_blocking(move || released.iter().for_each(drop)).is_err() {
        return work();
    }
    tokio::task::block_in_place(|| {
        drop(release);
        work()
    })
}
