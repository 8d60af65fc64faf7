//! Commits what a run keeps and releases, and writes its reply.

use std::sync::Arc;
use std::time::Duration;

use tenside_core::error::Result;
use tenside_core::tensor::DType;
use tenside_graph::{Delivery, DryRun, Origin, PlannedValue, Results, Wanted};
use tenside_tables::Write;

use super::profile::Profiler;
use super::reply_size::described;
use super::request::Request;
use crate::arena::{Changes, Conditions, Value};
use crate::engine::Call;
use crate::engine::handles::{tensor_handle, view_handle};
use crate::engine::info::wire_duration;
use crate::engine::reply_form::ReplyForm;
use crate::proto::{RunRequest, RunResponse};

/// A run whose last stage has ended.
pub(super) struct Finished {
    /// The kept values are in the order of the request's `keep`.
    pub(super) wanted: Vec<Wanted>,
    /// One for each wanted value.
    pub(super) outputs: Arc<[PlannedValue]>,
    pub(super) results: Results,
    pub(super) step_times: Vec<Duration>,
    pub(super) profiler: Option<Box<Profiler>>,
    pub(super) writes: Vec<(Arc<str>, Write)>,
}

impl Call {
    /// `updated` has the versions that the run read of the names that it changes.
    pub(super) async fn commit_and_reply(
        &self,
        request: &Request,
        updated: Conditions,
        mut finished: Finished,
    ) -> Result<RunResponse> {
        let message = &request.message;
        let mut reply = RunResponse::default();
        (reply.step_times).extend(finished.step_times.into_iter().filter_map(wire_duration));
        if let Some(profiler) = &mut finished.profiler {
            reply.kernel_times = std::mem::take(&mut profiler.entries);
            reply.omitted_kernels = profiler.omitted;
        }
        let mut fetched = std::mem::take(&mut finished.results.fetched).into_iter();
        let mut kept = Vec::new();
        for (wanted, PlannedValue { value, .. }) in
            finished.wanted.into_iter().zip(&*finished.outputs)
        {
            match wanted.delivery {
                Delivery::Keep(_) => kept.push(Value::Tensor(finished.results.tensor(value))),
                Delivery::Fetch(form) => {
                    let mut output = described(value);
                    let bytes = fetched.next().unwrap_or_default();
                    match value.dtype {
                        DType::String => (form.fill_strings(&mut output, &bytes, &value.layout))
                            .map_err(|error| {
                                error.context(format!("fetching {:?}", wanted.name))
                            })?,
                        dtype => form.fill(&mut output, bytes, dtype)?,
                    }
                    reply.outputs.insert(wanted.name, output);
                }
            }
        }
        if kept.is_empty() && message.release.is_empty() && finished.writes.is_empty() {
            return Ok(reply);
        }
        // The snapshot met `if_version`, so the two agree on any name that is in both.
        let mut conditions = updated;
        conditions.extend(message.if_version.clone());
        let changes = Changes {
            conditions,
            release: message.release.clone(),
            release_prefix: None,
            bind: message.keep.values().cloned().zip(kept).collect(),
            writes: finished.writes,
        };
        let committed = Box::pin(self.commit(changes)).await?;
        for (name, binding) in &committed.written {
            let table = binding.table(name)?;
            (reply.tables).push(self.brief_table_handle(name.to_string(), binding.version, table));
            self.maintain(name, binding);
        }
        for (key, (name, binding)) in message.keep.keys().cloned().zip(committed.bound) {
            let tensor = binding.tensor(&name)?;
            (reply.tensors).insert(key, tensor_handle(name, binding.version, tensor));
        }
        Ok(reply)
    }
}

pub(super) fn dry_run_response(message: &RunRequest, dry_run: DryRun) -> RunResponse {
    let plan = &dry_run.plan;
    let mut reply = RunResponse {
        peak_bytes: plan.peak_bytes(),
        is_partial: dry_run.is_partial,
        ..RunResponse::default()
    };
    for (Wanted { name, delivery, .. }, value) in dry_run.wanted {
        let Some(value) = value else {
            reply.unknown_values.push(name);
            continue;
        };
        if let Delivery::Fetch(_) = delivery {
            reply.outputs.insert(name, described(&value));
            continue;
        }
        let device = plan.device_of(value.slot);
        let mut handle = view_handle(
            message.keep[&name].clone(),
            value.dtype,
            &value.layout,
            device,
        );
        match plan.origin(value.slot) {
            Origin::Resident(storage) => {
                handle.storage_bytes = storage.buffer().len() as u64;
                handle.mapped = storage.buffer().is_mapped();
            }
            origin => handle.storage_bytes = origin.own_bytes() as u64,
        }
        reply.tensors.insert(name, handle);
    }
    reply.unknown_values.sort_unstable();
    reply.unknown_values.dedup();
    reply
}
