//! Gives unused memory back on a background thread, which exists only while there is some to give.
//! An idle server therefore never wakes.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long freed memory is kept for reuse.
pub(super) const IDLE_TIME: Duration = Duration::from_secs(5);

/// The trimming thread of one pool of memory. The pool calls it each time that memory is freed.
#[derive(Default)]
pub struct IdleTrimmer {
    /// `Some` while the thread is running.
    state: Arc<Mutex<Option<Running>>>,
}

struct Running {
    last_freed: Instant,
    /// Whether memory has been freed since the thread last read `last_freed`.
    has_new_frees: bool,
}

impl IdleTrimmer {
    /// Records that memory was freed, and calls `trim` once nothing more has been for five seconds.
    /// If a trim is already pending, this postpones it and drops `trim`.
    pub fn trim_when_idle(&self, trim: impl FnMut() + Send + 'static) {
        self.trim_after(IDLE_TIME, trim);
    }

    fn trim_after(&self, delay: Duration, mut trim: impl FnMut() + Send + 'static) {
        self.trim_in_steps(move |last_freed| {
            let due = last_freed + delay;
            if Instant::now() < due {
                return Some(due);
            }
            trim();
            None
        });
    }

    /// Records that memory was freed, and starts a thread that calls `step`, unless one is running.
    ///
    /// `step` gets the time of the last free. It trims what is due, and returns when to call it
    /// next, or `None` if nothing is left.
    pub(super) fn trim_in_steps(
        &self,
        step: impl FnMut(Instant) -> Option<Instant> + Send + 'static,
    ) {
        let running = Running {
            last_freed: Instant::now(),
            has_new_frees: true,
        };
        let was_running = self.state.lock().replace(running).is_some();
        if was_running {
            return;
        }
        let state = self.state.clone();
        let builder = thread::Builder::new().name("tenside-trim".into());
        if builder.spawn(move || run(&state, step)).is_err() {
            // The next free tries again.
            *self.state.lock() = None;
        }
    }
}

fn run(state: &Mutex<Option<Running>>, mut step: impl FnMut(Instant) -> Option<Instant>) {
    loop {
        let last_freed = {
            let mut state = state.lock();
            let running = state.as_mut().expect("only this thread clears the state");
            running.has_new_frees = false;
            running.last_freed
        };
        match step(last_freed) {
            Some(next) => thread::sleep(next.saturating_duration_since(Instant::now())),
            None => {
                // Memory that was freed during `step` started no thread, so it is this one's to trim.
                let stopped = state.lock().take_if(|running| !running.has_new_frees);
                if stopped.is_some() {
                    return;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, RecvTimeoutError};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    #[test]
    fn the_thread_ends_after_a_trim_and_the_next_free_starts_another() {
        let trimmer = IdleTrimmer::default();
        let delay = Duration::from_millis(10);
        for _ in 0..2 {
            let (sender, trims) = mpsc::channel();
            let start = Instant::now();
            trimmer.trim_after(delay, move || sender.send(Instant::now()).unwrap());
            assert!(trims.recv_timeout(TIMEOUT).unwrap() >= start + delay);
            // The sender drops as the thread ends.
            assert_eq!(
                trims.recv_timeout(TIMEOUT),
                Err(RecvTimeoutError::Disconnected)
            );
        }
    }

    #[test]
    fn a_free_during_a_trim_gets_a_later_trim_from_the_same_thread() {
        let trimmer = IdleTrimmer::default();
        let delay = Duration::from_millis(10);
        let (sender, trims) = mpsc::channel();
        let (resume, resumed) = mpsc::channel::<()>();
        trimmer.trim_after(delay, move || {
            sender.send(Instant::now()).unwrap();
            let _ = resumed.recv();
        });
        trims.recv_timeout(TIMEOUT).unwrap();

        let second_free = Instant::now();
        trimmer.trim_after(delay, || panic!("a second thread started"));
        drop(resume);
        assert!(trims.recv_timeout(TIMEOUT).unwrap() >= second_free + delay);
        assert_eq!(
            trims.recv_timeout(TIMEOUT),
            Err(RecvTimeoutError::Disconnected)
        );
    }
}
