//! Times each request for its model's statistics, and reports those.
//!
//! Only this service's requests count, each as one execution. Time in the queue is part of `compute_infer`.

use std::time::{Duration, Instant, SystemTime};

use tenside_core::error::{Result, ensure};

use super::models::{describe_models, find_model, model_name};
use crate::engine::{Call, Engine, NamedProgram};
use crate::proto::inference::{
    InferStatistics, ModelStatistics, ModelStatisticsRequest, ModelStatisticsResponse,
    StatisticDuration,
};
use crate::stored_program::StoredProgram;

/// One request, which is counted when this drops. One that has not succeeded by then has failed or
/// was cancelled.
pub(super) struct Attempt<'a> {
    program: &'a StoredProgram,
    started: Instant,
    success: Option<Success>,
}

pub(super) struct Success {
    pub(super) items: u64,
    pub(super) run_started: Instant,
    pub(super) run_ended: Instant,
}

impl<'a> Attempt<'a> {
    pub(super) fn start(program: &'a StoredProgram) -> Self {
        Self {
            program,
            started: Instant::now(),
            success: None,
        }
    }

    pub(super) fn succeed(mut self, success: Success) {
        self.success = Some(success);
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let ended = Instant::now();
        let mut statistics = self.program.statistics.lock();
        statistics.last_ended = Some(SystemTime::now());
        let Some(success) = &self.success else {
            return statistics.failed.add(ended - self.started);
        };
        statistics.succeeded.add(ended - self.started);
        // A batch with no elements can have any length.
        statistics.items = statistics.items.saturating_add(success.items);
        statistics.reading_inputs += success.run_started - self.started;
        statistics.running += success.run_ended - success.run_started;
        statistics.writing_outputs += ended - success.run_ended;
    }
}

pub(super) async fn model_statistics(
    engine: &Engine,
    call: &Call,
    request: ModelStatisticsRequest,
) -> Result<ModelStatisticsResponse> {
    let model_stats = if request.name.is_empty() {
        ensure!(
            request.version.is_empty(),
            InvalidRequest,
            "a version needs a model's name"
        );
        describe_models(engine, call, report).await?
    } else {
        vec![report(&find_model(call, &request.name, &request.version)?)]
    };
    Ok(ModelStatisticsResponse { model_stats })
}

fn report(model: &NamedProgram) -> ModelStatistics {
    let statistics = *model.program.statistics.lock();
    let total = |count, time: Duration| {
        let ns = time.as_nanos().try_into().unwrap_or(u64::MAX);
        Some(StatisticDuration { count, ns })
    };
    let succeeded = statistics.succeeded.count;
    let since_1970 = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok();
    let last_ended = statistics.last_ended.and_then(since_1970);
    ModelStatistics {
        name: model_name(model),
        version: model.version.to_string(),
        last_inference: last_ended.unwrap_or_default().as_millis() as u64,
        inference_count: statistics.items,
        execution_count: succeeded,
        inference_stats: Some(InferStatistics {
            success: total(succeeded, statistics.succeeded.time),
            fail: total(statistics.failed.count, statistics.failed.time),
            // perf_analyzer finds the version that ran by this count.
            queue: total(succeeded, Duration::ZERO),
            compute_input: total(succeeded, statistics.reading_inputs),
            compute_infer: total(succeeded, statistics.running),
            compute_output: total(succeeded, statistics.writing_outputs),
        }),
    }
}
