//! Run, which every computation goes through: read the request, look its names up, run each stage,
//! and commit.

mod batching;
mod link;
mod one_step;
mod parts;
mod profile;
mod reply;
mod reply_size;
mod request;
mod resolve;
mod stages;
mod step_events;

use std::ops::ControlFlow;
use std::time::Instant;

use futures_util::{FutureExt, TryFutureExt};
use tenside_core::error::{Reason, Result, error};
use tokio::time::timeout;

pub(super) use self::batching::Gates;
use self::batching::Key;
pub(crate) use self::one_step::OneStep;
use self::request::Request;
pub(super) use self::resolve::check_table_count;
use super::program_metrics::RunRecord;
use super::{Answer, Call};
use crate::arena::{Changes, NameLocks, is_shared};
use crate::proto::{RunRequest, RunResponse};

/// How often an update starts again because a plain write came between its read and its commit.
const MAX_RESTARTS: u32 = 16;

impl Call {
    /// A future is copied as it is set up, and a small call's time shows that. So what is large or
    /// seldom needed is boxed, here and in all that this awaits.
    pub(crate) fn run(
        &self,
        message: RunRequest,
    ) -> impl Future<Output = Result<Answer<RunResponse>>> {
        self.run_boxed(Box::new(message))
    }

    async fn run_boxed(&self, mut message: Box<RunRequest>) -> Result<Answer<RunResponse>> {
        if !message.discard.is_empty() {
            let discard = Changes {
                release: std::mem::take(&mut message.discard),
                ..Changes::default()
            };
            Box::pin(self.commit(discard)).await?;
        }
        if !message.if_version.is_empty() {
            Box::pin(self.catch_up_if_unmet(&message.if_version)).await?;
        }
        let input_bytes = message.inputs.values().map(|input| input.data.len() as u64);
        let input_bytes = input_bytes.sum();
        let request = &*self.read_request(message)?.await?;
        let program = &request.message.program;
        let mut record = (is_shared(program) && !request.message.dry_run)
            .then(|| RunRecord::new(&self.engine.metrics.programs, program));
        let facts = record.as_ref().map(|record| &record.facts);
        let run = |mut call: Call| {
            call.facts = facts.cloned();
            async move { call.run_request(request).await }
        };
        let outcome = self.waiting_for_memory(input_bytes, run).await;
        if let Some(record) = &mut record {
            record.failure = outcome.as_ref().err().map(|error| error.reason);
        }
        outcome
    }

    /// Runs that read a name and change it take turns, and each starts from the last one's result.
    async fn run_request(&self, request: &Request) -> Result<Answer<RunResponse>> {
        let mut locks = NameLocks::default();
        let mut restarts = 0;
        let mut first_restart = None;
        // Its place at a gate, if it ran alone and was recalled to join a batch.
        let mut recalled = None;
        loop {
            let resolved = self.resolve(request)?;
            let is_update = !resolved.locks.is_empty();
            if is_update {
                recalled = None;
            }
            if is_update && !locks.cover(&resolved.locks) {
                drop(locks);
                let mut locking = Box::pin(self.scope.lock_names(resolved.locks.clone()));
                let Some(acquired) = (&mut locking).now_or_never() else {
                    // The snapshot will be out of date by the time that the locks are free.
                    drop(resolved);
                    locks = Box::pin(self.wait_for_locks(locking, request)).await?;
                    continue;
                };
                locks = acquired;
            }
            let linked = self.link(resolved, request).await?;
            if !is_update && let Some(key) = Key::of(request, &linked.resolved) {
                let run = self.run_or_batch(request, linked, key, recalled.take());
                match Box::pin(run).await? {
                    ControlFlow::Break(answer) => return Ok(answer),
                    ControlFlow::Continue(turn) => recalled = Some(turn),
                }
                continue;
            }
            recalled = None;
            match self.run_linked(request, linked).await {
                // A plain write, which takes no lock, replaced a name, so the run starts again. If it
                // was the caller's own `if_version` that failed, resolving the names again says so.
                Err(error) if is_update && error.reason == Reason::VersionMismatch => {
                    restarts += 1;
                    // Other replicas' runs take none of this server's locks, so they are waited out.
                    let waited = first_restart.get_or_insert_with(Instant::now).elapsed();
                    let may_wait =
                        self.engine.is_replicated() && waited < self.limits().max_run_time;
                    if restarts >= MAX_RESTARTS && !may_wait {
                        return Err(error
                            .context("plain writes kept replacing a name that the run updates"));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Pays for the request while it waits.
    async fn wait_for_locks(
        &self,
        locking: impl Future<Output = NameLocks>,
        request: &Request,
    ) -> Result<NameLocks> {
        let _request = self.scope.budget().reserve(request.size_bytes() as u64)?;
        let allowed = self.limits().max_run_time;
        let out_of_time = |_| {
            error!(
                RunTimeLimit,
                "other runs were still updating the same names after the limit of {allowed:?}"
            )
        };
        self.work(timeout(allowed, locking).map_err(out_of_time))
            .await
    }
}
