//! Shares a kernel's work with whichever threads of the rayon pool are free.
//!
//! rayon's scopes are not used, because a thread that waits at the end of a scope runs other jobs
//! meanwhile. It could start a whole other program, and its own program could then neither finish
//! nor be cancelled until that one ended.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tenside_core::error::{Error, Result};

/// How long to spin for the helper threads before sleeping. They usually have under one tile left,
/// and waking from a sleep takes as long as a short tile.
const SPIN_TIME: Duration = Duration::from_micros(200);

/// How long a thread stays awake for the next kernel or call.
const LINGER_TIME: Duration = Duration::from_micros(300);

type Work<'a> = dyn Fn() -> Result<()> + Sync + 'a;

/// Work that other threads may help with. Each holds a read lock on `work` while it helps.
struct SharedWork {
    work: RwLock<Option<&'static Work<'static>>>,
    failure: OnceLock<Error>,
}

impl SharedWork {
    fn help(&self) {
        let Some(guard) = self.work.try_read() else {
            return;
        };
        let Some(work) = *guard else {
            return;
        };
        let outcome = catch_unwind(AssertUnwindSafe(work));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::panicked())) {
            self.failure.get_or_init(|| error);
        }
    }
}

/// On drop, waits for the threads that are helping, and stops any others from starting.
struct JoinGuard<'a>(&'a SharedWork);

impl Drop for JoinGuard<'_> {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.0.work.is_locked() && start.elapsed() < SPIN_TIME {
            std::thread::yield_now();
        }
        *self.0.work.write() = None;
    }
}

/// Runs `work` on this thread, and at the same time on up to `workers - 1` others. Outside a thread
/// pool it runs on this thread alone, because the scheduler found the program too short to share.
pub(crate) fn on_workers(workers: usize, work: &Work<'_>) -> Result<()> {
    if workers < 2 || rayon::current_thread_index().is_none() {
        return work();
    }
    // SAFETY: other threads use the reference only under the read lock, and the guard removes it
    // under the write lock before this function returns or unwinds.
    let lent = unsafe { std::mem::transmute::<&Work<'_>, &'static Work<'static>>(work) };
    let shared = Arc::new(SharedWork {
        work: RwLock::new(Some(lent)),
        failure: OnceLock::new(),
    });
    let guard = JoinGuard(&shared);
    for shared in std::iter::repeat_n(shared.clone(), workers - 1) {
        rayon::spawn(move || {
            shared.help();
            linger();
        });
    }
    let outcome = work();
    drop(guard);
    shared.failure.get().cloned().map_or(outcome, Err)
}

/// Keeps this thread awake and running the pool's jobs, until none has come for a short while.
///
/// rayon would put it to sleep after less time than waking it takes, above all in a virtual
/// machine. The caller must hold no lock, since any job may run.
pub fn linger() {
    thread_local!(static IS_LINGERING: Cell<bool> = const { Cell::new(false) });
    if IS_LINGERING.replace(true) {
        return;
    }
    let mut idle_since = Instant::now();
    while idle_since.elapsed() < LINGER_TIME {
        match rayon::yield_now() {
            Some(rayon::Yield::Executed) => idle_since = Instant::now(),
            _ => std::thread::yield_now(),
        }
    }
    IS_LINGERING.set(false);
}
