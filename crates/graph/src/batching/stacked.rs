//! Batches of calls with equal shapes: whether they pay, and their plans.

use std::sync::Arc;

use bytes::Bytes;
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::kernel::{Operand, Slot};
use tenside_core::memory::{HeapUse, Reservation};

use super::class::is_stacked;
use super::outline::Outline;
use super::share::Share;
use super::stack::{Report, Stacker};
use super::{Candidate, MAX_LOAD, MAX_MEMBERS, Resources, probe, rows};
use crate::allowance::Allowance;
use crate::cache::{CachedPlan, PlanCache, PlanKey};
use crate::fusion::fuse;
use crate::kernels::{KernelGraph, Origin};
use crate::lower::{Argument, Destination};
use crate::plan::{Delivery, Payer, Plan, PlannedValue, Results};

/// A call that costs fewer nanoseconds would lose more to being handed over than it gains.
const MIN_CALL_COST: f64 = 100e3;
/// A batch's budget, in nanoseconds on one core by the kernels' estimates.
const MAX_BATCH_COST: f64 = 800e6;
/// Its budget of working memory.
const MAX_BATCH_BYTES: f64 = (256 << 20) as f64;
/// Each result is cut and copied for each member.
const MAX_RESULTS: usize = 256;

pub struct Stacked {
    pub(super) load: f64,
    pub(super) lone_bytes: u64,
    /// For each input, whether each member has its own argument.
    is_stacked: Vec<bool>,
    /// A key's `stage` is the number of members.
    plans: PlanCache,
}

/// Where a batch's plan leaves its members' results.
pub struct StackedOutputs {
    /// Views of a member's regions.
    outputs: Arc<[PlannedValue]>,
    members: usize,
    /// Pays for the members' arguments, which were joined for the plan.
    _memory: (Reservation, HeapUse),
}

/// Unfused kernels, and the views of the outputs that are wanted.
struct Lowered {
    kernels: KernelGraph,
    outputs: Vec<Operand>,
}

impl Lowered {
    fn alone(call: &Candidate, resources: Resources) -> Result<Self> {
        let graph = call.program.graph();
        let mut lowerer = probe::lower(graph, call.device, call.arguments, resources)?;
        let view = |&index: &usize| {
            let value = graph.outputs[index].value;
            ensure!(
                lowerer.get(value).is_some(),
                NameNotFound,
                "a result is not bound"
            );
            Ok(lowerer.bring(value, Destination::Owner)?.operand)
        };
        let outputs: Vec<_> = call.outputs.iter().map(view).collect::<Result<_>>()?;
        let mut kernels = lowerer.kernels;
        kernels.remove_dead_kernels(outputs.iter().map(|x| x.slot));
        Ok(Self { kernels, outputs })
    }

    fn stack(&mut self, call: &Candidate, is_stacked: &[bool], members: usize) -> Result<Report> {
        // Every argument has a slot, and those come first.
        let own_slot = |(index, argument): (usize, &Argument)| match argument {
            Argument::Literal(x) if is_stacked[index] => {
                Some((Slot(index), x.given_as.bytes_for(x.shape.count())))
            }
            _ => None,
        };
        let arguments: Vec<_> = (call.arguments.iter().enumerate().filter_map(own_slot)).collect();
        let mut stacker = Stacker::new(&mut self.kernels, &arguments, members);
        let report = stacker.stack_kernels()?;
        for (output, &index) in self.outputs.iter().zip(call.outputs) {
            ensure!(
                stacker.is_stacked(output) && stacker.of_all(output).is_some(),
                Unsupported,
                "the result {:?} is not numbers that are computed from the rows",
                call.program.graph().outputs[index].name
            );
        }
        Ok(report)
    }

    fn cost(&self) -> f64 {
        self.kernels.kernels.iter().map(|(x, _)| x.cost()).sum()
    }

    fn compile(mut self, resources: Resources) -> Result<Plan> {
        let slots = self.outputs.iter().map(|x| x.slot);
        fuse(&mut self.kernels, slots.clone(), resources.backends);
        let kept = slots.map(|slot| (slot, Payer::Caller));
        Plan::new(resources.backends, self.kernels, kept)
    }
}

impl Stacked {
    pub(super) fn prove(call: &Candidate, outline: &Outline, resources: Resources) -> Result<Self> {
        ensure!(
            call.outputs.len() <= MAX_RESULTS,
            Unsupported,
            "a call has more than {MAX_RESULTS} results"
        );
        let (stacked, report) = Self::without_weighing(call, outline, resources)?;
        if let Some((_, step)) = report.dearest_apart
            && 2.0 * report.apart_cost > report.total_cost
        {
            return Err(step.locate(error!(
                Unsupported,
                "its bits could change in a batch, and such steps are most of the work"
            )));
        }
        ensure!(
            report.shares_weights,
            Unsupported,
            "no step reads weights that calls could share"
        );
        ensure!(
            report.total_cost >= MIN_CALL_COST,
            Unsupported,
            "a call is so quick that batching would slow it"
        );
        ensure!(
            stacked.load <= MAX_LOAD,
            Unsupported,
            "one call is as much work as a batch"
        );
        Ok(stacked)
    }

    /// Succeeds if such calls can be stacked, whether or not that pays.
    pub(super) fn without_weighing(
        call: &Candidate,
        outline: &Outline,
        resources: Resources,
    ) -> Result<(Self, Report)> {
        let inputs = call.arguments.iter().zip(&outline.row_axes);
        let row_axes: Vec<_> = inputs
            .map(|(argument, &axis)| axis.filter(|_| is_stacked(argument, axis)))
            .collect();
        let graph = call.program.graph();
        rows::check(graph, call.device, call.arguments, &row_axes, resources)?;
        ensure!(
            call.arguments.iter().all(Argument::has_origin),
            NameNotFound,
            "a name is not bound"
        );
        let is_stacked: Vec<_> = row_axes.iter().map(Option::is_some).collect();
        let mut of_two = Lowered::alone(call, resources)?;
        let report = of_two.stack(call, &is_stacked, 2)?;
        let added_cost = of_two.cost() - report.total_cost;
        let lone_bytes = (Lowered::alone(call, resources)?.compile(resources)?).peak_bytes();
        let stacked = Self {
            load: (added_cost / MAX_BATCH_COST).max(lone_bytes as f64 / MAX_BATCH_BYTES),
            lone_bytes,
            is_stacked,
            plans: PlanCache::new(call.owner.clone(), 0, MAX_MEMBERS / 2),
        };
        Ok((stacked, report))
    }

    /// The members are calls of the class that this was proven for.
    pub fn plan(
        &self,
        members: &[Candidate],
        resources: Resources,
    ) -> Result<(Plan, StackedOutputs)> {
        let first = super::first_of_one_class(members)?;
        let own_bytes = |call: &Candidate, index: usize| match &call.arguments[index] {
            Argument::Literal(literal) => literal.bytes.clone(),
            _ => Bytes::new(),
        };
        let indices = || (0..self.is_stacked.len()).filter(|&index| self.is_stacked[index]);
        let each: usize = indices().map(|index| own_bytes(first, index).len()).sum();
        let bytes = (each * members.len()) as u64;
        let memory = (resources.budget.reserve(bytes)?, HeapUse::new(bytes));
        let mut origins: Vec<_> = first
            .arguments
            .iter()
            .filter_map(|x| x.clone().into_origin())
            .collect();
        for index in indices() {
            let parts: Vec<_> = members.iter().map(|call| own_bytes(call, index)).collect();
            origins[index] = Origin::Constant(parts.concat().into());
        }

        let key = PlanKey {
            stage: members.len(),
            device: first.device,
            is_timed: false,
            arguments: Vec::new(),
            outputs: Vec::new(),
        };
        let (plan, outputs) = match self.plans.get(&key) {
            Some(cached) => {
                origins.extend_from_slice(&cached.own_origins);
                let plan = Plan {
                    executable: cached.executable.clone(),
                    origins,
                    watch: crate::plan::Watch::Nothing,
                    _allowance: Allowance::default(),
                };
                (plan, cached.outputs.clone())
            }
            None => self.plan_afresh(first, origins, key, resources)?,
        };
        let outputs = StackedOutputs {
            outputs,
            members: members.len(),
            _memory: memory,
        };
        Ok((plan, outputs))
    }

    fn plan_afresh(
        &self,
        call: &Candidate,
        arguments: Vec<Origin>,
        key: PlanKey,
        resources: Resources,
    ) -> Result<(Plan, Arc<[PlannedValue]>)> {
        let mut lowered = Lowered::alone(call, resources)?;
        lowered.stack(call, &self.is_stacked, key.stage)?;
        let argument_count = arguments.len();
        for (slot, origin) in lowered.kernels.slots.iter_mut().zip(arguments) {
            if slot.own_bytes() != origin.own_bytes() {
                bail!(Internal, "the members' arguments do not fill their slots");
            }
            *slot = origin;
        }
        let planned = |value: &Operand| PlannedValue {
            value: value.clone(),
            device: lowered.kernels.device_of(value.slot),
            delivery: Delivery::Keep(Payer::Caller),
            delivered: value.clone(),
            size: None,
        };
        let outputs: Arc<[_]> = lowered.outputs.iter().map(planned).collect();
        let plan = lowered.compile(resources)?;
        self.plans.insert(CachedPlan {
            key,
            executable: plan.executable.clone(),
            own_origins: plan.origins[argument_count..].to_vec(),
            outputs: outputs.clone(),
        });
        Ok((plan, outputs))
    }
}

impl StackedOutputs {
    /// One for each member, with its outputs in the order in which it listed them.
    pub fn shares(&self, results: &Results) -> Result<Vec<Share>> {
        let share_of = |member| {
            let mut share = Share::default();
            for PlannedValue { value, .. } in &*self.outputs {
                let all = results.tensor(value);
                let len = all.storage.buffer().len() / self.members / all.dtype.block_bytes();
                share.add(all, member * len..(member + 1) * len)?;
            }
            Ok(share)
        };
        (0..self.members).map(share_of).collect()
    }
}
