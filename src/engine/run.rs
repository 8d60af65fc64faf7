//! Run: the road that every computation takes.

use std::collections::{BTreeMap, HashSet};
use std::pin::pin;
use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use tenside_core::error::{Reason, Result, bail, ensure, error};
use tenside_core::kernel::Origin;
use tenside_core::memory::ReplyRoom;
use tenside_core::tensor::Device;
use tokio::time::timeout;

use super::extract::Form;
use super::handles::{tensor_handle, view_handle};
use super::info::wire_duration;
use super::planning::{Planned, Resolved, wanted};
use super::reply_size::described;
use super::{Answer, Call};
use crate::arena::{Binding, Changes, Conditions, NameLocks, Value};
use crate::program::{BYTES_PER_OPERAND, Outputs, Results, free_names};
use crate::proto::step::Op;
use crate::proto::{RunRequest, RunResponse};

/// Roughly the nanoseconds that checking takes, for each operand and output.
const COST_PER_OPERAND: f64 = 500.0;
/// Checking of up to this many nanoseconds is not handed over, since the run will be.
const INLINE_CHECKING: f64 = 1e6;
/// How often an update starts again because a plain write came between its read and its commit.
const MAX_RESTARTS: u32 = 16;

fn supplied(request: &RunRequest) -> impl Iterator<Item = &str> {
    request
        .inputs
        .keys()
        .chain(request.arguments.keys())
        .map(String::as_str)
}

/// The names that a run both reads and changes, with the versions that it read.
type UpdatedNames = Conditions;

impl Call {
    /// Runs that read a name and change it take turns, and each starts from the last one's result.
    pub(crate) async fn run(&self, request: RunRequest) -> Result<Answer<RunResponse>> {
        if !request.discard.is_empty() {
            self.scope.commit(Changes {
                release: &request.discard,
                ..Changes::default()
            })?;
        }
        let device = self.device(&request.device)?;
        self.check_form(&request)?;
        let request = Arc::new(request);
        let mut locks = NameLocks::default();
        let mut restarts = 0;
        loop {
            let (resolved, updated) = self.resolve(&request, device)?;
            if updated.is_empty() {
                return self.run_resolved(&request, resolved, &updated).await;
            }
            if !locks.cover(updated.keys()) {
                drop(locks);
                let mut locking = pin!(self.scope.lock_names(updated.keys().cloned()));
                let Some(acquired) = (&mut locking).now_or_never() else {
                    locks = self.wait_for_locks(locking, resolved).await?;
                    continue;
                };
                locks = acquired;
            }
            match self.run_resolved(&request, resolved, &updated).await {
                // A plain write, which takes no lock, replaced a name, so the run starts again. If it
                // was the caller's own `if_version` that failed, resolving the names again says so.
                Err(error) if error.reason == Reason::VersionMismatch => {
                    restarts += 1;
                    if restarts == MAX_RESTARTS {
                        return Err(error
                            .context("plain writes kept replacing a name that the run updates"));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Drops the snapshot, which will be old by then, and pays for the request while it waits.
    async fn wait_for_locks(
        &self,
        locking: impl Future<Output = NameLocks>,
        resolved: Resolved,
    ) -> Result<NameLocks> {
        let [size, _] = resolved.sizes();
        drop(resolved);
        let _request = self
            .scope
            .budget()
            .reserve((size * BYTES_PER_OPERAND) as u64)?;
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

    async fn run_resolved(
        &self,
        request: &RunRequest,
        resolved: Resolved,
        updated: &UpdatedNames,
    ) -> Result<Answer<RunResponse>> {
        for step in resolved.steps_to_check() {
            // Opening a GPU takes too long for planning, which reports any failure with its step.
            if let Some(Op::ToDevice(target)) = &step.op
                && self.device(&target.device).is_err()
            {
                break;
            }
        }
        let (budget, [size, unchecked]) = (self.scope.budget(), resolved.sizes());
        let bookkeeping = budget.reserve((size * BYTES_PER_OPERAND) as u64)?;
        let cost = Some(unchecked as f64 * COST_PER_OPERAND).filter(|&cost| cost > INLINE_CHECKING);
        let call = self.clone();
        let planning = move |_: &_| Ok((call.plan(resolved)?, bookkeeping));
        let (planned, bookkeeping) = self.compute(cost.unwrap_or(0.0), planning).await?;
        if request.dry_run {
            return Ok(dry_run_response(request, &planned).into());
        }
        let Planned {
            plan,
            mut outputs,
            room,
        } = planned;
        let staged = std::mem::take(&mut outputs.staged);
        let held = bookkeeping.bytes() + room.as_ref().map_or(0, ReplyRoom::bytes);
        let results = self.execute(plan, &budget, staged, bookkeeping).await;
        let results = results.map_err(|error| error.while_holding(held))?;
        let message = self.deliver(request, updated, results, outputs)?;
        Ok(Answer { message, room })
    }

    fn check_form(&self, request: &RunRequest) -> Result<()> {
        self.limits().check_steps(request.steps.len())?;
        self.scope.check_bindable(request.keep.values())?;
        if !request.dry_run {
            self.scope.check_releasable(&request.release)?;
        }
        self.scope
            .check_room(request.keep.values(), &request.release)?;
        ensure!(
            request.program.is_empty() || request.steps.is_empty(),
            InvalidRequest,
            "give `steps` or `program`, not both"
        );
        if let Some(name) = request
            .arguments
            .keys()
            .find(|name| request.inputs.contains_key(*name))
        {
            bail!(
                InvalidProgram,
                "{name:?} is in both `inputs` and `arguments`"
            );
        }
        Ok(())
    }

    /// Looks the request's names up in one snapshot.
    fn resolve(
        &self,
        request: &Arc<RunRequest>,
        device: Device,
    ) -> Result<(Resolved, UpdatedNames)> {
        let free = free_names(supplied(request), &request.steps, wanted(request))?;
        let changed = request.keep.values().chain(&request.release);
        let changed: HashSet<&str> = changed.map(String::as_str).collect();
        let mut updated = UpdatedNames::new();
        let mut note_read = |name: &str, binding: &Binding| {
            if changed.contains(name) && !request.dry_run {
                updated.insert(name.into(), binding.version);
            }
        };
        let (program, tensors) = self.scope.read(&request.if_version, |names| {
            let named = Some(&request.program).filter(|name| !name.is_empty());
            let program = named
                .map(|name| names.find(name)?.program(name).cloned())
                .transpose()?;
            let mut tensors = BTreeMap::new();
            for (parameter, name) in &request.arguments {
                let binding = names.find(name)?;
                note_read(name, binding);
                tensors.insert(parameter.clone(), binding.tensor(name)?.clone());
            }
            // One that is not bound is reported by the step that needs it.
            let of_program = program
                .iter()
                .flat_map(|program| &program.free_names)
                .map(String::as_str);
            let is_result = |name: &&str| {
                program
                    .as_ref()
                    .is_some_and(|program| program.has_result(name))
            };
            for name in free
                .into_iter()
                .filter(|name| !is_result(name))
                .chain(of_program)
            {
                if let Some(binding) = names.get(name) {
                    note_read(name, binding);
                    tensors.insert(name.into(), binding.tensor(name)?.clone());
                }
            }
            Ok((program, tensors))
        })?;
        program
            .as_ref()
            .map_or(Ok(()), |program| program.check_supplied(supplied(request)))?;
        let resolved = Resolved::new(request.clone(), device, program, tensors);
        Ok((resolved, updated))
    }

    fn deliver(
        &self,
        request: &RunRequest,
        updated: &UpdatedNames,
        mut results: Results,
        Outputs { fetched, kept, .. }: Outputs,
    ) -> Result<RunResponse> {
        let mut reply = RunResponse::default();
        reply
            .step_times
            .extend(results.step_times.drain(..).filter_map(wire_duration));
        for ((name, value), bytes) in fetched.into_iter().zip(results.fetched.drain(..)) {
            let mut output = described(&value);
            Form::new(request.as_values).fill(&mut output, bytes, value.dtype)?;
            reply.outputs.insert(name, output);
        }
        if kept.is_empty() && request.release.is_empty() {
            return Ok(reply);
        }
        // The snapshot met `if_version`, so the two agree on any name that is in both.
        let mut conditions = request.if_version.clone();
        conditions.extend(updated.clone());
        let values = kept
            .iter()
            .map(|value| Value::Tensor(results.tensor(value)));
        let committed = self.scope.commit(Changes {
            conditions: Some(&conditions),
            release: &request.release,
            release_prefix: None,
            bind: request.keep.values().cloned().zip(values).collect(),
        })?;
        for (key, (name, binding)) in request.keep.keys().cloned().zip(committed.bound) {
            let tensor = binding.tensor(&name)?;
            reply
                .tensors
                .insert(key, tensor_handle(name, binding.version, tensor));
        }
        Ok(reply)
    }
}

/// A dry run's answer.
fn dry_run_response(request: &RunRequest, Planned { plan, outputs, .. }: &Planned) -> RunResponse {
    let kept = request.keep.iter().zip(&outputs.kept);
    let handles = kept.map(|((key, name), value)| {
        let device = plan.device_of(value.slot);
        let mut handle = view_handle(name.clone(), value.dtype, &value.layout, device);
        (handle.storage_bytes, handle.mapped) = match plan.origin(value.slot) {
            Origin::Resident(storage) => {
                (storage.buffer().len() as u64, storage.buffer().is_mapped())
            }
            origin => (origin.own_bytes() as u64, false),
        };
        (key.clone(), handle)
    });
    let fetched = outputs.fetched.iter();
    RunResponse {
        tensors: handles.collect(),
        outputs: fetched
            .map(|(name, value)| (name.clone(), described(value)))
            .collect(),
        peak_bytes: plan.peak_bytes(),
        ..RunResponse::default()
    }
}
