//! One run of a program. It plans each stage in turn, and the caller runs the plans.

use std::sync::Arc;

use foldhash::HashSet;
use tenside_core::backend::Backends;
use tenside_core::error::{Result, error};
use tenside_core::kernel::{Operand, Provenance, Scalar};
use tenside_core::tensor::{DType, Device, Tensor};

use crate::allowance::Allowance;
use crate::cache::{ArgumentType, CachedPlan, PlanKey};
use crate::frames::Frames;
use crate::fusion::fuse;
use crate::lower::{Argument, Destination, Lowerer};
use crate::ops::{Lowered, Op, TableAction};
use crate::plan::{Delivery, Payer, Plan, PlannedValue, Results, StopAt, Watch};
use crate::program::Program;
use crate::stages::Role;
use crate::value::{Dim, Value};

/// How much reusing results may add to a plan's peak memory.
const MAX_BYTES_FOR_REUSE: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Kernels are fused, and a stored program's plans are cached.
    Fast,
    /// Each step runs on its own, and is timed.
    Timed,
    /// As `Fast`, and each kernel is timed.
    Profiled,
    /// Each step runs on its own, and its results are checked. No plan is cached.
    Checked(StopAt),
}

impl Mode {
    /// For a plan that has no checks.
    fn watch(self) -> Watch {
        match self {
            Self::Timed => Watch::StepTimes,
            Self::Profiled => Watch::Profile,
            Self::Fast | Self::Checked(_) => Watch::Nothing,
        }
    }
}

/// A value that the caller wants from the run.
pub struct Wanted {
    /// What errors call it.
    pub name: String,
    pub delivery: Delivery,
    value: Value,
}

pub struct Evaluation {
    frames: Frames,
    /// Where new tensors go, unless their operands are elsewhere.
    device: Device,
    mode: Mode,
    wanted: Vec<Wanted>,
    /// Wanted values that the graph has no part in.
    passed_through: Vec<(Value, Argument)>,
    paid_by_server: HashSet<Value>,
}

/// A stage with its arguments.
pub struct Unplanned {
    evaluation: Evaluation,
    arguments: Vec<(Value, Argument)>,
    outputs: Vec<(Value, Delivery)>,
    cached: Lookup,
}

enum Lookup {
    NoCache,
    Miss(PlanKey),
    Hit(Arc<CachedPlan>),
}

/// A stage's plan.
pub struct Planned {
    pub plan: Plan,
    /// For the last stage, these are the wanted values in their order.
    pub outputs: Arc<[PlannedValue]>,
}

/// An op on a table, with its operands.
pub struct TableCall {
    pub table: Arc<str>,
    pub action: TableAction,
    pub tensors: Vec<Tensor>,
    pub sizes: Vec<i64>,
    pub provenance: Provenance,
}

/// What can be known of a run without running any of it.
pub struct DryRun {
    /// Has the nodes whose shapes depend on no tensor's elements.
    pub plan: Plan,
    /// Whether there are other nodes.
    pub is_partial: bool,
    /// Each wanted value, and where it would be. That is `None` if its shape depends on elements.
    pub wanted: Vec<(Wanted, Option<Operand>)>,
}

impl Evaluation {
    /// There is an argument for each of the graph's inputs.
    pub fn new(
        program: Arc<Program>,
        arguments: impl IntoIterator<Item = Argument>,
        device: Device,
        mode: Mode,
    ) -> Self {
        Self {
            frames: Frames::new(program, arguments),
            device,
            mode,
            wanted: Vec::new(),
            passed_through: Vec::new(),
            paid_by_server: HashSet::default(),
        }
    }

    /// The program whose stage is being planned or run.
    fn program(&self) -> &Arc<Program> {
        &self.frames.current().program
    }

    /// Where that stage's new tensors go, unless their operands are elsewhere.
    fn stage_device(&self) -> Device {
        self.frames.model_device().unwrap_or(self.device)
    }

    /// Asks for one of the graph's outputs.
    pub fn want_output(&mut self, name: String, index: usize, delivery: Delivery) {
        let value = self.program().graph().outputs[index].value;
        if self.program().has_several_stages() && delivery == Delivery::Keep(Payer::Server) {
            self.paid_by_server.insert(value);
        }
        self.wanted.push(Wanted {
            name,
            delivery,
            value,
        });
    }

    /// Asks for something that is not the graph's to be delivered along with its outputs.
    pub fn want_argument(&mut self, name: String, argument: Argument, delivery: Delivery) {
        let index = self.program().graph().value_count() + self.passed_through.len();
        let value = Value(index as u32);
        self.passed_through.push((value, argument));
        self.wanted.push(Wanted {
            name,
            delivery,
            value,
        });
    }

    pub fn wanted(&self) -> &[Wanted] {
        &self.wanted
    }

    pub fn into_wanted(self) -> Vec<Wanted> {
        self.wanted
    }

    /// No less than what the results of earlier stages take.
    pub fn carried_bytes(&self) -> u64 {
        self.frames.carried_bytes()
    }

    /// Whether the stage that is being planned or run is the last.
    pub fn is_at_last_stage(&self) -> bool {
        !self.frames.is_nested() && self.frames.outermost.is_at_last_stage()
    }

    /// Gathers the next stage's arguments, and looks for a cached plan.
    pub fn begin_stage(mut self) -> Unplanned {
        let mut arguments = self.frames.current_mut().take_arguments();
        let outputs = if self.is_at_last_stage() {
            arguments.append(&mut self.passed_through);
            self.wanted_outputs()
        } else {
            self.carried_outputs()
        };
        let is_timed = self.mode == Mode::Timed;
        let cached = match &self.program().plans {
            _ if matches!(self.mode, Mode::Checked(_)) => Lookup::NoCache,
            // A subprogram may run many times in one timed run.
            Some(plans) if !is_timed || self.frames.is_nested() => {
                let key = PlanKey {
                    stage: self.frames.current().stage_index,
                    device: self.stage_device(),
                    is_timed,
                    arguments: arguments.iter().map(|(_, x)| ArgumentType::of(x)).collect(),
                    outputs: outputs.clone(),
                };
                plans
                    .get(&key)
                    .map_or_else(|| Lookup::Miss(key), Lookup::Hit)
            }
            _ => Lookup::NoCache,
        };
        Unplanned {
            evaluation: self,
            arguments,
            outputs,
            cached,
        }
    }

    /// What later stages read, and then the handover. The server pays from the start for a value
    /// that it will pay for in the end.
    fn carried_outputs(&self) -> Vec<(Value, Delivery)> {
        let stage = self.frames.current().stage();
        let is_servers = |value| !self.frames.is_nested() && self.paid_by_server.contains(&value);
        let carry = |&(value, delivery)| match is_servers(value) {
            true => (value, Delivery::Keep(Payer::Server)),
            false => (value, delivery),
        };
        let hand_over = |&(value, role): &(Value, Role)| (value, role.delivery());
        let handover = stage.handover.iter().map(hand_over);
        stage.outputs.iter().map(carry).chain(handover).collect()
    }

    /// Where the stage leaves a value that it carries over, or hands over in this role.
    fn destination(&self, lowerer: &Lowerer<'_>, value: Value, role: Option<Role>) -> Destination {
        let is_size = lowerer.get(value).is_some_and(|x| x.size.is_some());
        match role {
            None | Some(Role::Captured) if is_size => Destination::Cpu,
            Some(Role::Number) => Destination::Unmoved,
            Some(_) if self.frames.table_node().is_some() => Destination::Cpu,
            // It is a subgraph's output, whose readers are in another graph.
            Some(_) if self.frames.current().is_at_last_stage() => Destination::Unmoved,
            _ => self.program().graph().readers_of(value).into(),
        }
    }

    fn wanted_outputs(&self) -> Vec<(Value, Delivery)> {
        let wanted = self.wanted.iter();
        wanted.map(|each| (each.value, each.delivery)).collect()
    }

    /// Takes the results of a stage that is not the last.
    pub fn end_stage(&mut self, outputs: &[PlannedValue], results: &Results) {
        let mut fetched = results.fetched.iter();
        let mut argument_of = |output: &PlannedValue, may_be_size: bool| {
            let tensor = results.tensor(&output.delivered);
            let device = output.device;
            match (output.delivery, output.size) {
                (Delivery::Fetch(_), _) => {
                    let bytes = fetched.next().expect("the number was fetched");
                    Argument::Size(number_from(bytes, tensor.dtype), device)
                }
                (_, Some(size)) if may_be_size => Argument::Size(size, device),
                _ => Argument::belonging_to(tensor, device),
            }
        };
        let frame = self.frames.current_mut();
        let stage = &frame.program.stages[frame.stage_index];
        let (carried, handed_over) = outputs.split_at(stage.outputs.len());
        for (&(value, _), output) in stage.outputs.iter().zip(carried) {
            let argument = argument_of(output, true);
            frame.carried_bytes += argument.nameless_bytes();
            frame.available.insert(value, argument);
        }
        let handover = stage.handover.iter().zip(handed_over);
        let handover = handover.map(|(&(_, role), x)| argument_of(x, role == Role::Captured));
        let handover = handover.collect();
        self.frames.advance(handover);
    }

    /// The op on a table that the last stage ended with, if any. No stage can begin before
    /// [`Self::end_table_call`] has its results.
    pub fn take_table_call(&mut self) -> Option<TableCall> {
        let mut operands = self.frames.table_operands.take()?.into_iter();
        let (op, provenance) = self.frames.table_node()?;
        let tensor = |argument| match argument {
            Argument::Tensor(tensor) | Argument::Offloaded(tensor, _) => tensor,
            _ => unreachable!("it was handed over as a tensor"),
        };
        let tensors = operands.by_ref().take(op.tensors.len()).map(tensor);
        let tensors = tensors.collect();
        let size = |dim: &Dim| {
            let computed = || operands.next().map(|size| size.number() as i64);
            dim.fixed().or_else(computed).expect("it was handed over")
        };
        Some(TableCall {
            table: op.table.clone(),
            action: op.action.clone(),
            tensors,
            sizes: op.sizes.iter().map(size).collect(),
            provenance: provenance.clone(),
        })
    }

    /// The results lie on the CPU, and belong to the run's device.
    pub fn end_table_call(&mut self, results: Vec<Tensor>) {
        let results = (results.into_iter()).map(|x| Argument::belonging_to(x, self.device));
        self.frames.end_table_op(results.collect());
    }

    /// Plans as much as can be planned before anything has run.
    pub fn dry_run(mut self, backends: &dyn Backends, allowance: Allowance) -> Result<DryRun> {
        let mut arguments = std::mem::take(&mut self.frames.outermost.given);
        let graph = self.frames.outermost.program.graph();
        arguments.append(&mut self.passed_through);
        let (plan, places) = self.best_plan(&arguments, allowance, |mut lowerer| {
            let mut numbers = Vec::new();
            for node in &graph.nodes {
                lowerer.lower_all([node].into_iter())?;
                if matches!(node.op, Op::ReadNumber(_)) {
                    numbers.extend(lowerer.forget(node.results[0]));
                }
            }
            let mut outputs = Vec::new();
            let mut places = Vec::new();
            for wanted in &self.wanted {
                check_bound(&lowerer, wanted)?;
                let is_known = lowerer.get(wanted.value).is_some();
                let output = is_known
                    .then(|| deliver_wanted(&mut lowerer, wanted))
                    .transpose()?;
                places.push(output.as_ref().map(|known| known.value.clone()));
                outputs.extend(output);
            }
            for number in numbers {
                let delivery = Delivery::Keep(Payer::Caller);
                outputs.push(deliver(&mut lowerer, number, self.device, delivery, "")?);
            }
            Ok((self.compile(lowerer, &outputs, backends)?, places))
        })?;
        Ok(DryRun {
            plan,
            is_partial: self.program().has_several_stages(),
            wanted: self.wanted.into_iter().zip(places).collect(),
        })
    }

    /// Where nodes repeat, it plans both with their results reused and with them computed again.
    /// Reuse is chosen unless it takes more memory.
    fn best_plan<'g, T>(
        &'g self,
        arguments: &[(Value, Argument)],
        allowance: Allowance,
        plan: impl Fn(Lowerer<'g>) -> Result<(Plan, T)>,
    ) -> Result<(Plan, T)> {
        let graph = self.program().graph();
        let device = self.stage_device();
        if graph.earlier_equals.is_empty() {
            return plan(Lowerer::new(graph, device, arguments, allowance)?);
        }
        let mut reusing = Lowerer::new(graph, device, arguments, allowance.another())?;
        reusing.reuses_results = true;
        let as_written = plan(Lowerer::new(graph, device, arguments, allowance)?)?;
        let max_peak = as_written
            .0
            .peak_bytes()
            .saturating_add(MAX_BYTES_FOR_REUSE);
        let with_reuse = plan(reusing).ok();
        Ok(with_reuse
            .filter(|(plan, _)| plan.peak_bytes() <= max_peak)
            .unwrap_or(as_written))
    }

    fn compile(
        &self,
        lowerer: Lowerer<'_>,
        outputs: &[PlannedValue],
        backends: &dyn Backends,
    ) -> Result<Plan> {
        let mut kernels = lowerer.kernels;
        let results = outputs.iter().map(|output| match output.delivery {
            Delivery::Keep(payer) => (output.delivered.slot, payer),
            Delivery::Fetch(_) => (output.delivered.slot, Payer::Caller),
        });
        let result_slots = results.clone().map(|(slot, _)| slot);
        if matches!(self.mode, Mode::Fast | Mode::Profiled) {
            if self.program().plans.is_some() {
                kernels.remove_dead_kernels(result_slots.clone());
            }
            fuse(&mut kernels, result_slots, backends);
        }
        let magnitudes = lowerer.checks.iter().flat_map(|check| check.magnitudes());
        let results = results.chain(magnitudes.map(|number| (number.slot, Payer::Caller)));
        let mut plan = Plan::new(backends, kernels, results)?;
        plan.watch = match self.mode {
            Mode::Checked(_) => Watch::Finite(lowerer.checks),
            mode => mode.watch(),
        };
        Ok(plan)
    }
}

/// The bytes are those of an i64, a u64 or an f64.
fn number_from(bytes: &[u8], dtype: DType) -> Scalar {
    match dtype {
        DType::I64 => Scalar::Int(bytemuck::pod_read_unaligned::<i64>(bytes).into()),
        DType::U64 => Scalar::Int(bytemuck::pod_read_unaligned::<u64>(bytes).into()),
        _ => Scalar::Float(bytemuck::pod_read_unaligned(bytes)),
    }
}

fn check_bound(lowerer: &Lowerer<'_>, Wanted { name, value, .. }: &Wanted) -> Result<()> {
    match lowerer.is_unbound(*value) {
        true => Err(error!(
            NameNotFound,
            "{name:?} is neither a result nor bound"
        )),
        false => Ok(()),
    }
}

fn deliver_wanted(lowerer: &mut Lowerer<'_>, wanted: &Wanted) -> Result<PlannedValue> {
    let destination = match wanted.delivery {
        Delivery::Keep(_) => Destination::Owner,
        Delivery::Fetch(_) => Destination::CpuIfThere,
    };
    let lowered = lowerer.bring(wanted.value, destination)?;
    let owner = lowerer.owner_of(wanted.value);
    deliver(lowerer, lowered, owner, wanted.delivery, &wanted.name)
}

/// Adds any kernel that it takes to deliver a value, which belongs to `device`.
fn deliver(
    lowerer: &mut Lowerer<'_>,
    Lowered { operand, size }: Lowered,
    device: Device,
    delivery: Delivery,
    name: &str,
) -> Result<PlannedValue> {
    let delivered = match delivery {
        Delivery::Keep(_) => operand.clone(),
        Delivery::Fetch(form) => (form.convert(&mut lowerer.kernels, &operand))
            .map_err(|error| error.context(format!("fetching {name:?}")))?,
    };
    Ok(PlannedValue {
        device,
        value: operand,
        delivery,
        delivered,
        size,
    })
}

impl Unplanned {
    /// How many operands and results there are to lower. That is none if a plan is cached.
    pub fn operands_to_lower(&self) -> usize {
        match self.cached {
            Lookup::Hit(_) => 0,
            _ => self.evaluation.frames.current().stage().operand_count,
        }
    }

    pub fn plan(
        self,
        backends: &dyn Backends,
        allowance: Allowance,
    ) -> Result<(Evaluation, Planned)> {
        if let Lookup::Hit(cached) = self.cached {
            let mut origins = Vec::with_capacity(self.arguments.len() + cached.own_origins.len());
            origins.extend((self.arguments.into_iter()).filter_map(|(_, x)| x.into_origin()));
            origins.extend_from_slice(&cached.own_origins);
            let plan = Plan {
                executable: cached.executable.clone(),
                origins,
                watch: self.evaluation.mode.watch(),
                _allowance: Allowance::default(),
            };
            let outputs = cached.outputs.clone();
            return Ok((self.evaluation, Planned { plan, outputs }));
        }
        let planned = self.plan_afresh(backends, allowance)?;
        if let (Lookup::Miss(key), Some(plans)) = (self.cached, &self.evaluation.program().plans) {
            let given = self.arguments.iter().filter(|(_, x)| x.has_origin());
            plans.insert(CachedPlan {
                key,
                executable: planned.plan.executable.clone(),
                own_origins: planned.plan.origins[given.count()..].to_vec(),
                outputs: planned.outputs.clone(),
            });
        }
        Ok((self.evaluation, planned))
    }

    fn plan_afresh(&self, backends: &dyn Backends, allowance: Allowance) -> Result<Planned> {
        let evaluation = &self.evaluation;
        let stage = evaluation.frames.current().stage();
        let nodes = &evaluation.program().graph().nodes[stage.nodes.clone()];
        let wanted = match evaluation.is_at_last_stage() {
            true => &evaluation.wanted[..],
            false => &[],
        };
        let (plan, outputs) = evaluation.best_plan(&self.arguments, allowance, |mut lowerer| {
            match evaluation.mode {
                Mode::Checked(stop_at) => lowerer.lower_checked(nodes, stop_at)?,
                _ => lowerer.lower_all(nodes.iter())?,
            }
            wanted
                .iter()
                .try_for_each(|each| check_bound(&lowerer, each))?;
            let plan_output = |(nth, &(value, delivery)): (usize, &(Value, Delivery))| {
                if let Some(wanted) = wanted.get(nth) {
                    return deliver_wanted(&mut lowerer, wanted);
                }
                let handed_over = nth.checked_sub(stage.outputs.len());
                let handed_over = handed_over.and_then(|nth| stage.handover.get(nth));
                let role = handed_over.map(|&(_, role)| role);
                let destination = evaluation.destination(&lowerer, value, role);
                let mut lowered = lowerer.bring(value, destination)?;
                if role == Some(Role::Piece) {
                    lowered = lowerer.kernels.alone_in_slot(&lowered.operand)?.into();
                }
                let owner = lowerer.owner_of(value);
                deliver(&mut lowerer, lowered, owner, delivery, "")
            };
            let outputs = self.outputs.iter().enumerate().map(plan_output);
            let outputs: Vec<_> = outputs.collect::<Result<_>>()?;
            Ok((evaluation.compile(lowerer, &outputs, backends)?, outputs))
        })?;
        Ok(Planned {
            plan,
            outputs: outputs.into(),
        })
    }
}

impl Planned {
    /// The views whose elements are copied out after the run, in the order of `outputs`.
    pub fn views_to_fetch(&self) -> Vec<Operand> {
        let fetched = self.outputs.iter();
        let fetched = fetched.filter(|output| matches!(output.delivery, Delivery::Fetch(_)));
        fetched.map(|output| output.delivered.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::backend::Backend;
    use tenside_core::kernel::UnaryFn;

    use super::*;
    use crate::Graph;
    use crate::testing::{TestCpu, fetching_all, floats, sample};

    #[test]
    fn a_cached_stage_follows_the_elements_of_each_run() {
        let cpu = TestCpu::new();
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let indices = graph.nonzero(x);
        let program = Program::with_plan_cache(graph.returning(&[indices]), cpu.budget().clone());
        let program = Arc::new(program);
        for (elements, want) in [
            ([0.0, 2.0, 0.0, f32::NAN], &[0, 1, 1, 1][..]),
            ([0.0, -0.0, 0.0, 0.0], &[]),
            ([3.0, 0.0, 1.0, 0.0], &[0, 0, 1, 0]),
        ] {
            let got = cpu
                .run(&program, &[floats(&[2, 2], elements)], Mode::Fast)
                .unwrap();
            assert_eq!(got[0].shape, [want.len() / 2, 2]);
            assert_eq!(got[0].elements::<i64>(), want);
        }
    }

    #[test]
    fn a_dry_run_knows_all_but_what_depends_on_elements() {
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let indices = graph.nonzero(x);
        let dependent = graph.unary(UnaryFn::Abs, indices);
        let independent = graph.unary(UnaryFn::Exp, x);
        let program = Arc::new(Program::new(graph.returning(&[dependent, independent])));
        let dry_run = fetching_all(&program, &[sample(&[5])], Mode::Fast)
            .dry_run(&TestCpu::new(), Allowance::default())
            .unwrap();
        let known = dry_run
            .wanted
            .iter()
            .map(|(_, place)| place.as_ref().map(Operand::to_string));
        assert_eq!(known.collect::<Vec<_>>(), [None, Some("f32[5]".into())]);
        assert!(dry_run.is_partial);
    }

    #[test]
    fn a_stored_program_computes_only_the_results_that_are_wanted() {
        let cpu = TestCpu::new();
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let results = [graph.unary(UnaryFn::Exp, x), graph.matmul(x, x)];
        let program = Program::with_plan_cache(graph.returning(&results), cpu.budget().clone());
        let mut evaluation =
            Evaluation::new(program.into(), [sample(&[4, 4])], Device::Cpu, Mode::Fast);
        evaluation.want_output("y0".into(), 0, Delivery::Keep(Payer::Caller));
        let (_, planned) = evaluation
            .begin_stage()
            .plan(&cpu, Allowance::default())
            .unwrap();
        assert_eq!(planned.plan.executable.kernels().count(), 1);
    }

    /// How many kernels a stored program runs that takes the best of one product twice.
    fn kernels_of_repeated_search(rows: usize) -> usize {
        let cpu = TestCpu::new();
        let mut graph = Graph::default();
        let [query, table] = ["query", "table"].map(|name| graph.parameter(name));
        let results = [1, 2].map(|k| {
            let scores = graph.matmul(query, table);
            graph.top_k(scores, k)[0]
        });
        let mut graph = graph.returning(&results);
        crate::passes::optimise(&mut graph, &cpu, cpu.budget());
        let program = Arc::new(Program::with_plan_cache(graph, cpu.budget().clone()));
        let planned = cpu
            .plan(&program, &[sample(&[rows, 2]), sample(&[2, 4000])])
            .unwrap();
        planned.plan.executable.kernels().count()
    }

    #[test]
    fn a_repeated_result_is_reused_unless_that_takes_more_memory() {
        // One product and two sorts, or two products that store no scores.
        assert_eq!(kernels_of_repeated_search(1), 3);
        assert_eq!(kernels_of_repeated_search(200), 2);
    }
}
