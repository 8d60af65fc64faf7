//! Where a job's threads wait while it is paused, and where they are counted.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Numbers every count of every gate, so that a thread can tell whether it is in this one.
static LAST_COUNT: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub(super) struct Gate {
    is_closed: AtomicBool,
    /// Is set once the job must run to its end, and is locked while the gate opens.
    is_removed: Mutex<bool>,
    opened: Condvar,
    count_number: AtomicU64,
    threads: AtomicUsize,
}

impl Gate {
    pub(super) fn close(&self) {
        let is_removed = self.is_removed.lock();
        self.is_closed.store(!*is_removed, Relaxed);
    }

    pub(super) fn open(&self) {
        let _opening = self.is_removed.lock();
        self.is_closed.store(false, Relaxed);
        self.opened.notify_all();
    }

    /// Opens the gate for good, so that a job that has been stopped can end.
    pub(super) fn remove(&self) {
        *self.is_removed.lock() = true;
        self.open();
    }

    /// Waits for up to `patience` if the gate is closed. Returns whether it is open.
    pub(super) fn pass(&self, patience: Duration) -> bool {
        if self.is_closed.load(Relaxed) {
            let mut lock = self.is_removed.lock();
            let is_closed = |_: &mut bool| self.is_closed.load(Relaxed);
            self.opened.wait_while_for(&mut lock, is_closed, patience);
        }
        !self.is_closed.load(Relaxed)
    }

    /// Counts the calling thread, unless it has been counted since [`Self::restart_count`].
    pub(super) fn count_thread(&self) {
        thread_local!(static COUNTED_IN: Cell<u64> = const { Cell::new(0) });
        let number = self.count_number.load(Relaxed);
        if COUNTED_IN.replace(number) != number {
            self.threads.fetch_add(1, Relaxed);
        }
    }

    /// Gives the count that ends.
    pub(super) fn restart_count(&self) -> usize {
        let threads = self.threads.swap(0, Relaxed);
        let number = LAST_COUNT.fetch_add(1, Relaxed) + 1;
        self.count_number.store(number, Relaxed);
        threads
    }

    #[cfg(test)]
    pub(super) fn set_count(&self, threads: usize) {
        self.threads.store(threads, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thread_counts_once() {
        let gate = Gate::default();
        gate.restart_count();
        for _ in 0..2 {
            gate.count_thread();
            gate.count_thread();
            std::thread::scope(|scope| drop(scope.spawn(|| gate.count_thread())));
            assert_eq!(gate.restart_count(), 2);
        }
    }

    #[test]
    fn a_stopped_job_cannot_be_paused_again() {
        let gate = Gate::default();
        gate.close();
        assert!(!gate.pass(Duration::ZERO));
        gate.remove();
        gate.close();
        assert!(gate.pass(Duration::ZERO));
    }
}
