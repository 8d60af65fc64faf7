//! Shares a kernel with whichever of a pool's threads are free.
//!
//! rayon's scopes would do, but a thread that waits at the end of one takes other jobs meanwhile. It
//! could take a whole program, and its own would be stuck beneath that, cancelled or not.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tenside_core::error::{Error, Result};

/// The others are mostly within a tile of done, and waking from a sleep takes as long as a short one.
const SPIN: Duration = Duration::from_micros(200);

/// How long a thread stays awake for the next kernel or call.
const LINGER: Duration = Duration::from_micros(300);

type Work<'a> = dyn Fn() -> Result<()> + Sync + 'a;

/// A thread reads `work` for as long as it takes part.
struct Offer {
    work: RwLock<Option<&'static Work<'static>>>,
    failure: OnceLock<Error>,
}

impl Offer {
    fn take_part(&self) {
        let Some(offered) = self.work.try_read() else {
            return;
        };
        let outcome = offered.map(|work| catch_unwind(AssertUnwindSafe(work)));
        if let Some(Err(error)) =
            outcome.map(|outcome| outcome.unwrap_or_else(|_| Err(Error::panicked())))
        {
            self.failure.get_or_init(|| error);
        }
    }
}

/// Waits for those who take part, and turns latecomers away.
struct Withdrawal<'a>(&'a Offer);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.0.work.is_locked() && start.elapsed() < SPIN {
            std::thread::yield_now();
        }
        *self.0.work.write() = None;
    }
}

/// Runs `work` on this thread, and at the same time on up to `workers - 1` others. Outside a thread
/// pool the program was judged too short to be worth sharing.
pub(crate) fn on_workers(workers: usize, work: &Work<'_>) -> Result<()> {
    if workers < 2 || rayon::current_thread_index().is_none() {
        return work();
    }
    // SAFETY: the offer is withdrawn before this function returns or unwinds, and the reference is
    // used only under the lock.
    let lent = unsafe { std::mem::transmute::<&Work<'_>, &'static Work<'static>>(work) };
    let offer = Arc::new(Offer {
        work: RwLock::new(Some(lent)),
        failure: OnceLock::new(),
    });
    let withdrawal = Withdrawal(&offer);
    for offer in std::iter::repeat_n(offer.clone(), workers - 1) {
        rayon::spawn(move || {
            offer.take_part();
            linger();
        });
    }
    let outcome = work();
    drop(withdrawal);
    offer.failure.get().cloned().map_or(outcome, Err)
}

/// Does the pool's next jobs, for as long as they come in quick succession. Left to itself, rayon
/// sleeps sooner than a sleeper wakes, above all in a virtual machine. The caller holds nothing.
pub fn linger() {
    thread_local!(static IS_LINGERING: Cell<bool> = const { Cell::new(false) });
    if IS_LINGERING.replace(true) {
        return;
    }
    let mut idle_since = Instant::now();
    while idle_since.elapsed() < LINGER {
        match rayon::yield_now() {
            Some(rayon::Yield::Executed) => idle_since = Instant::now(),
            _ => std::thread::yield_now(),
        }
    }
    IS_LINGERING.set(false);
}
