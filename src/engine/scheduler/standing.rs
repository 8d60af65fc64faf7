//! Tells the calls that wait for another's run whether they should.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;
use tokio::sync::Notify;

use super::Scheduler;
use super::flow::Flow;

/// How a run that others may wait for stands in the queue.
pub(in crate::engine) struct Standing {
    flows: SmallVec<[Flow; 1]>,
    /// While its job is queued, how many levels its flows share with the work that it waits behind.
    /// Only a call that shares as many would wait behind that work too.
    backlog_levels: AtomicUsize,
    held_up: Notify,
}

impl Standing {
    pub(in crate::engine) fn new(flows: impl IntoIterator<Item = Flow>) -> Self {
        Self {
            flows: flows.into_iter().collect(),
            backlog_levels: AtomicUsize::new(0),
            held_up: Notify::new(),
        }
    }

    pub(in crate::engine) fn set_backlog(&self, levels: usize) {
        self.backlog_levels.store(levels, Relaxed);
        if levels > 0 {
            self.held_up.notify_one();
        }
    }

    /// Says that the run computes no more, so that nobody should wait for it.
    pub(in crate::engine) fn step_aside(&self) {
        self.set_backlog(Flow::DEPTH + 1);
    }

    /// Waits until fewer calls may have to wait for the run.
    pub(in crate::engine) async fn held_up(&self) {
        self.held_up.notified().await;
    }

    /// Whether a call of `flow` should wait for the run. It should not if the run is queued behind its
    /// own callers' work, or if `is_far_behind` all of them.
    pub(in crate::engine) fn holds(
        &self,
        flow: &Flow,
        is_far_behind: impl FnOnce(&Flow, &[Flow]) -> bool,
    ) -> bool {
        let shared = self.flows.iter().map(|own| own.levels_shared_with(flow));
        let shared = shared.max().unwrap_or(0);
        shared >= self.backlog_levels.load(Relaxed)
            && (shared == Flow::DEPTH || !is_far_behind(flow, &self.flows))
    }
}

impl Scheduler {
    /// Whether `flow` has had much less compute than each of the others.
    pub(in crate::engine) fn is_far_behind(&self, flow: &Flow, others: &[Flow]) -> bool {
        self.cpu.is_far_behind(flow, others) || self.gpu.is_far_behind(flow, others)
    }
}
