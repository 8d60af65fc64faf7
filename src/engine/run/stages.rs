//! Plans, reserves and runs a program's stages in turn. Nothing is committed before the last ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenside_core::error::{Result, ensure};
use tenside_core::memory::{HeapUse, ReplyRoom, Reservation};
use tenside_core::tensor::Device;
use tenside_graph::{Allowance, Evaluation, Planned, PlannedValue};

use super::link::Linked;
use super::profile::Profiler;
use super::reply::{Finished, dry_run_response};
use super::request::{BYTES_PER_OPERAND, Request, preparation_cost};
use super::resolve::{Resolved, Source, stored_callees};
use super::step_events::add_step_events;
use crate::arena::is_shared;
use crate::engine::tables::RunTables;
use crate::engine::{Answer, Call};
use crate::proto::RunResponse;

/// Roughly the nanoseconds that planning takes for each operand and result.
pub(super) const COST_PER_OPERAND: f64 = 500.0;

/// Pays for a run's request, graph and plan. Work on another thread holds it until that ends.
struct Bookkeeping {
    plan: Reservation,
    graph: Option<Reservation>,
    _on_heap: HeapUse,
}

impl Bookkeeping {
    fn allowance(&self) -> Allowance {
        Allowance::new(self.plan.budget().clone(), self.plan.bytes() as usize)
    }

    fn bytes(&self) -> u64 {
        self.plan.bytes() + self.graph.as_ref().map_or(0, Reservation::bytes)
    }
}

impl Call {
    pub(super) async fn run_linked(
        &self,
        request: &Request,
        linked: Linked,
    ) -> Result<Answer<RunResponse>> {
        let mut resolved = linked.resolved;
        let message = &request.message;
        self.check_filters(request, &resolved)?;
        let program = resolved.program.clone();
        for &device in program.target_devices() {
            // Opening a GPU takes too long for planning, which reports any failure.
            if self.backend(device).is_err() {
                break;
            }
        }
        let own_operands = request
            .steps
            .as_ref()
            .map_or(0, |steps| steps.program.operand_count());
        let other_operands = program.operand_count().saturating_sub(own_operands);
        let plan_bytes = request.size_bytes() + other_operands * BYTES_PER_OPERAND;
        let bookkeeping = Arc::new(Bookkeeping {
            plan: self.scope.budget().reserve(plan_bytes as u64)?,
            _on_heap: HeapUse::new(plan_bytes as u64),
            graph: linked.graph_memory,
        });
        let updated = std::mem::take(&mut resolved.updated);
        let tables = std::mem::take(&mut resolved.tables);
        let program_version = resolved.stored.as_ref().map_or(0, |&(_, version)| version);
        let step_count = resolved.step_count(request);
        let evaluation = resolved.into_evaluation(request);

        let mut answer = if message.dry_run {
            self.allowed_fetch_bytes(message)?;
            let cost = preparation_cost(program.operand_count() as f64 * COST_PER_OPERAND);
            let plan = move |call: &Call, _: &_| {
                evaluation.dry_run(&call.engine.devices, bookkeeping.allowance())
            };
            let dry_run = Box::pin(self.compute_with_call(cost, plan)).await?;
            dry_run_response(message, dry_run).into()
        } else {
            let (finished, room) = if program.has_several_stages() {
                let mut call = self.clone();
                call.run_started = Some(Instant::now());
                let stages = Box::pin(async move {
                    (call.run_stages(request, evaluation, tables, step_count, bookkeeping)).await
                });
                // The session's lease must not lapse between two stages.
                Box::pin(self.work(stages)).await?
            } else {
                self.run_stages(request, evaluation, tables, step_count, bookkeeping)
                    .await?
            };
            add_step_events(program.graph(), &finished.step_times);
            // A commit to `shared/` may wait for the disk.
            if let Some(standing) = &self.standing
                && (message.keep.values().chain(&message.release)).any(|name| is_shared(name))
            {
                standing.step_aside();
            }
            let message = self.commit_and_reply(request, updated, finished).await?;
            Answer { message, room }
        };
        answer.message.program_version = program_version;
        Ok(answer)
    }

    async fn run_stages(
        &self,
        request: &Request,
        mut evaluation: Evaluation,
        mut tables: RunTables,
        step_count: usize,
        bookkeeping: Arc<Bookkeeping>,
    ) -> Result<(Finished, Option<ReplyRoom>)> {
        let budget = self.scope.budget();
        let timed_steps = if request.message.time_steps {
            step_count
        } else {
            0
        };
        let mut step_times = vec![Duration::ZERO; timed_steps];
        let mut profiler = (request.message.profile).then(|| Profiler::new(budget.clone()));
        loop {
            let planned;
            (evaluation, planned) = self.plan_stage(evaluation, bookkeeping.clone()).await?;
            let is_last = evaluation.is_at_last_stage();
            let fetch = planned.views_to_fetch();
            let Planned { plan, outputs } = planned;
            let reserve_reply = |fetched: &[_]| {
                let wanted = evaluation.wanted();
                self.reserve_reply(request, wanted, &outputs, fetched, step_count, &tables)
            };
            let mut room = match is_last {
                true => reserve_reply(&[])?,
                false => None,
            };
            let held = bookkeeping.bytes()
                + request.string_bytes()
                + room.as_ref().map_or(0, ReplyRoom::bytes)
                + evaluation.carried_bytes();
            let results = self
                .execute(plan, &budget, fetch, bookkeeping.clone())
                .await;
            let results = results.map_err(|error| error.while_holding(held))?;
            for &(step, time) in &results.kernel_times {
                step_times[step] += time;
            }
            if let (Some(profiler), Some(profile)) = (&mut profiler, &results.profile) {
                profiler.add_stage(profile)?;
            }
            if is_last {
                if outputs.iter().any(PlannedValue::fetches_strings) {
                    drop(room);
                    room = reserve_reply(&results.fetched)?;
                }
                let finished = Finished {
                    wanted: evaluation.into_wanted(),
                    outputs,
                    results,
                    step_times,
                    profiler,
                    writes: tables.writes,
                };
                return Ok((finished, room));
            }
            evaluation.end_stage(&outputs, &results);
            drop(results);
            if let Some(call) = evaluation.take_table_call() {
                let from = call.provenance.clone();
                let step = from.outermost_step();
                let started = Instant::now();
                let results = Box::pin(self.table_step(&mut tables, call)).await?;
                evaluation.end_table_call(results);
                if let Some(time) = step.and_then(|step| step_times.get_mut(step)) {
                    *time += started.elapsed();
                }
                if let Some(profiler) = &mut profiler {
                    profiler.add(None, &from, started, started.elapsed())?;
                }
            }
            // Small stages run on this thread, where nothing else checks the time or takes turns.
            self.check_run_time()?;
            tokio::task::consume_budget().await;
        }
    }

    fn plan_stage(
        &self,
        evaluation: Evaluation,
        bookkeeping: Arc<Bookkeeping>,
    ) -> impl Future<Output = Result<(Evaluation, Planned)>> {
        let stage = evaluation.begin_stage();
        let cost = preparation_cost(stage.operands_to_lower() as f64 * COST_PER_OPERAND);
        let plan =
            move |call: &Call, _: &_| stage.plan(&call.engine.devices, bookkeeping.allowance());
        self.compute_with_call(cost, plan)
    }

    pub(super) fn check_run_time(&self) -> Result<()> {
        let limit = self.limits().max_run_time;
        ensure!(
            self.run_started
                .is_none_or(|started| started.elapsed() < limit),
            RunTimeLimit,
            "the program ran out of time; the limit is {limit:?}"
        );
        Ok(())
    }
}

impl Resolved {
    /// As the program was written.
    fn step_count(&self, request: &Request) -> usize {
        let of_stored = self
            .stored
            .as_ref()
            .map(|(stored, _)| stored.definition.step_count);
        let of_request = request.steps.as_ref().map(|steps| steps.count);
        of_stored.or(of_request).unwrap_or(0)
    }

    /// A model runs where it was imported to. So does a program that calls models, if they agree and
    /// the request names no device.
    pub(super) fn device(&self, request: &Request) -> Device {
        let own = self
            .stored
            .as_ref()
            .and_then(|(stored, _)| Some(stored.model.as_ref()?.device));
        let models = stored_callees(&self.callees).filter_map(|stored| stored.model.as_ref());
        let mut called = models.filter(|x| !x.is_only_tokenizer).map(|x| x.device);
        let common = called.next().filter(|&first| {
            request.message.device.is_empty() && called.all(|other| other == first)
        });
        own.or(common).unwrap_or(request.device)
    }

    fn into_evaluation(self, request: &Request) -> Evaluation {
        let mode = request.mode();
        let device = self.device(request);
        let mut evaluation = Evaluation::new(self.program, self.arguments, device, mode);
        for (name, delivery, source) in self.wanted {
            match source {
                Source::Output(index) => evaluation.want_output(name, index, delivery),
                Source::Given(argument) => evaluation.want_argument(name, argument, delivery),
            }
        }
        evaluation
    }
}
