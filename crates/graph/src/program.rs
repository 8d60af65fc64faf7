//! A graph that is ready to run: cut into stages wherever a shape depends on a tensor's elements.

use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use tenside_core::kernel::Provenance;
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;

use crate::cache::PlanCache;
use crate::graph::{Graph, Node};
use crate::ops::{Op, ReadNumber};
use crate::plan::{Delivery, Form, Payer};
use crate::value::Value;

/// What a stored program pays for its first plan: this for each operand, result and input.
const PLAN_BYTES_PER_OPERAND: usize = 320;
/// It pays this on top.
const PLAN_BASE_BYTES: usize = 1536;

pub struct Program {
    graph: Graph,
    /// There is at least one.
    pub(crate) stages: SmallVec<[Stage; 1]>,
    /// Only a stored program has one.
    pub(crate) plans: Option<PlanCache>,
    operand_count: usize,
    target_devices: Vec<Device>,
}

/// Nodes that are planned and reserved together.
#[derive(Default)]
pub(crate) struct Stage {
    pub(crate) nodes: Range<usize>,
    /// What it reads from the arguments and from earlier stages.
    pub(crate) inputs: Vec<StageInput>,
    /// What later stages read from it. A fetched value is a number, which they get as a size.
    pub(crate) outputs: Vec<(Value, Delivery)>,
    pub(crate) operand_count: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct StageInput {
    pub(crate) value: Value,
    /// Whether no later stage needs it.
    pub(crate) is_last_use: bool,
}

impl Program {
    /// For one run. A graph with calls can be looked at, but not run.
    pub fn new(mut graph: Graph) -> Self {
        let operand_count = graph.operand_count();
        let has_to_size = (graph.nodes.iter()).any(|node| matches!(node.op, Op::ToSize(_)));
        let stage_ends = match has_to_size {
            true => insert_reads(&mut graph),
            false => Vec::new(),
        };
        let stages = match stage_ends.is_empty() {
            true => smallvec![only_stage(&graph, operand_count)],
            false => connect_stages(&graph, &stage_ends).into(),
        };
        let mut target_devices = Vec::new();
        for node in &graph.nodes {
            if let Op::ToDevice(to_device) = &node.op {
                target_devices.push(to_device.device);
            }
        }
        target_devices.sort_unstable();
        target_devices.dedup();
        Self {
            graph,
            stages,
            plans: None,
            operand_count,
            target_devices,
        }
    }

    /// For many runs. `owner` pays for the plans after the first, while it has room.
    pub fn with_plan_cache(graph: Graph, owner: Arc<Budget>) -> Self {
        let mut program = Self::new(graph);
        program.graph.shrink_to_fit();
        let Graph {
            inputs, outputs, ..
        } = &program.graph;
        let operands = program.operand_count + inputs.len() + outputs.len();
        let prepaid_bytes = PLAN_BASE_BYTES + operands * PLAN_BYTES_PER_OPERAND;
        program.plans = Some(PlanCache::new(owner, prepaid_bytes));
        program
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// As [`Graph::operand_count`].
    pub fn operand_count(&self) -> usize {
        self.operand_count
    }

    /// The devices that its `to_device` nodes name.
    pub fn target_devices(&self) -> &[Device] {
        &self.target_devices
    }

    /// Whether a shape depends on a tensor's elements.
    pub fn has_several_stages(&self) -> bool {
        self.stages.len() > 1
    }

    /// Roughly the memory that it holds, with its first plan.
    pub fn size_bytes(&self) -> usize {
        let of_stage = |stage: &Stage| {
            size_of::<Stage>() + 2 * (size_of_val(&*stage.inputs) + size_of_val(&*stage.outputs))
        };
        size_of::<Self>()
            + self.graph.size_bytes()
            + self.stages.iter().map(of_stage).sum::<usize>()
            + self.plans.as_ref().map_or(0, |plans| plans.prepaid_bytes)
    }
}

fn only_stage(graph: &Graph, operand_count: usize) -> Stage {
    let inputs = graph.inputs.iter().map(|input| StageInput {
        value: input.value,
        is_last_use: true,
    });
    Stage {
        nodes: 0..graph.nodes.len(),
        inputs: inputs.collect(),
        outputs: Vec::new(),
        operand_count,
    }
}

/// Ends a stage wherever a `ToSize` needs a tensor that has not been read yet. The stage reads every
/// tensor so far that any `ToSize` needs, and ends with the last of them, so that the nodes since
/// then can be fused with what follows. Gives the index of the node after each such stage.
fn insert_reads(graph: &mut Graph) -> Vec<usize> {
    let mut is_size = vec![false; graph.value_count()];
    // For each tensor that must be read, the step that first needs it.
    let mut readers: Vec<Option<Provenance>> = vec![None; graph.value_count()];
    for node in &graph.nodes {
        if let Op::ToSize(to_size) = &node.op
            && !is_size[to_size.input.index()]
        {
            readers[to_size.input.index()].get_or_insert_with(|| node.provenance.clone());
        }
        if node.op.gives_sizes(|value| is_size[value.index()]) {
            node.results
                .iter()
                .for_each(|value| is_size[value.index()] = true);
        }
    }

    let mut numbers: Vec<Option<Value>> = vec![None; graph.value_count()];
    let is_read = |value: &Value| readers[value.index()].is_some();
    let inputs = graph.inputs.iter().map(|input| input.value);
    let mut unread: Vec<Value> = inputs.filter(is_read).collect();
    // The arguments are checked before anything runs.
    let first_op = graph.nodes.first().map(|node| &node.op);
    let mut earliest_end = usize::from(matches!(first_op, Some(Op::CheckSignature(_))));
    let mut stage_ends = Vec::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        if let Op::ToSize(to_size) = &mut node.op
            && !is_size[to_size.input.index()]
        {
            if numbers[to_size.input.index()].is_none() {
                let next_stage = graph.nodes.split_off(earliest_end);
                for input in unread.drain(..) {
                    let number = graph.new_value("");
                    numbers[input.index()] = Some(number);
                    graph.nodes.push(Node {
                        op: ReadNumber { input }.into(),
                        results: smallvec![number],
                        provenance: readers[input.index()].clone().unwrap_or_default(),
                    });
                }
                stage_ends.push(graph.nodes.len());
                graph.nodes.extend(next_stage);
            }
            to_size.input = numbers[to_size.input.index()].expect("it has just been read");
        }
        if node.results.iter().any(is_read) {
            unread.extend(node.results.iter().copied().filter(is_read));
            earliest_end = graph.nodes.len() + 1;
        }
        graph.nodes.push(node);
    }
    stage_ends
}

/// Works out which values pass between the stages.
fn connect_stages(graph: &Graph, stage_ends: &[usize]) -> Vec<Stage> {
    /// Where a value comes from, and the last stage so far that has it as an input.
    #[derive(Clone, Copy, Default)]
    struct Flow {
        /// `None` for an argument.
        defined_in: Option<usize>,
        is_number: bool,
        last_read_in: Option<usize>,
    }

    let starts = [0].into_iter().chain(stage_ends.iter().copied());
    let ends = stage_ends.iter().copied().chain([graph.nodes.len()]);
    let mut stages: Vec<_> = (starts.zip(ends))
        .map(|(start, end)| Stage {
            nodes: start..end,
            ..Stage::default()
        })
        .collect();
    let mut flows = vec![Flow::default(); graph.value_count()];
    let read = |stages: &mut [Stage], flows: &mut [Flow], stage: usize, value: Value| {
        let flow = &mut flows[value.index()];
        stages[stage].operand_count += 1;
        if flow.defined_in == Some(stage) || flow.last_read_in == Some(stage) {
            return;
        }
        if let (Some(producer), None) = (flow.defined_in, flow.last_read_in) {
            let delivery = match flow.is_number {
                true => Delivery::Fetch(Form::Bytes),
                false => Delivery::Keep(Payer::Caller),
            };
            stages[producer].outputs.push((value, delivery));
        }
        flow.last_read_in = Some(stage);
        stages[stage].inputs.push(StageInput {
            value,
            is_last_use: false,
        });
    };
    for stage in 0..stages.len() {
        for node in &graph.nodes[stages[stage].nodes.clone()] {
            (node.op).for_each_operand(|_, value| read(&mut stages, &mut flows, stage, value));
            stages[stage].operand_count += node.results.len();
            for value in &node.results {
                flows[value.index()].defined_in = Some(stage);
                flows[value.index()].is_number = matches!(node.op, Op::ReadNumber(_));
            }
        }
    }
    for output in &graph.outputs {
        read(&mut stages, &mut flows, stage_ends.len(), output.value);
    }
    for (index, stage) in stages.iter_mut().enumerate() {
        for input in &mut stage.inputs {
            input.is_last_use = flows[input.value.index()].last_read_in == Some(index);
        }
    }
    stages
}

#[cfg(test)]
mod tests {
    use tenside_core::kernel::{BinaryFn, UnaryFn};

    use super::*;
    use crate::ops::{Rounding, SizeOf, ToSize};

    fn to_size(graph: &mut Graph, input: Value) -> Value {
        graph.step(ToSize {
            input,
            rounding: Rounding::Floor,
        })
    }

    #[test]
    fn arithmetic_on_sizes_needs_no_stage() {
        let mut graph = Graph::default();
        let input = graph.parameter("x");
        let len = graph.step(SizeOf { input, axis: 0 });
        let half = graph.binary(BinaryFn::Divide, len, 2.0);
        let whole = to_size(&mut graph, half);
        assert!(!Program::new(graph.returning(&[whole])).has_several_stages());
    }

    #[test]
    fn a_stage_ends_early_with_every_number_that_exists_and_passes_on_only_what_is_needed() {
        let mut graph = Graph::default();
        let [a, b] = ["a", "b"].map(|name| graph.parameter(name));
        let passing = graph.unary(UnaryFn::Exp, a);
        let kept = graph.unary(UnaryFn::Sin, passing);
        let sizes = [a, b].map(|input| to_size(&mut graph, input));
        let later = graph.binary(BinaryFn::Add, kept, sizes[1]);
        let last = to_size(&mut graph, later);
        let program = Program::new(graph.returning(&[last, sizes[0]]));
        insta::assert_snapshot!(program.graph(), @r#"
    %0 = parameter "a"
    %1 = parameter "b"
    %8 = ReadNumber(input=%0)
    %9 = ReadNumber(input=%1)
    %2 = Unary(function=Exp, input=%0)
    %3 = Unary(function=Sin, input=%2)
    %4 = ToSize(input=%8, rounding=Floor)
    %5 = ToSize(input=%9, rounding=Floor)
    %6 = Arithmetic(function=Add, a=%3, b=%5)
    %10 = ReadNumber(input=%6)
    %7 = ToSize(input=%10, rounding=Floor)
    result "y0" = %7
    result "y1" = %4
    "#);
        let passed_on = |stage: &Stage| stage.outputs.iter().map(|(value, _)| value.0).collect();
        let passed_on: Vec<Vec<_>> = program.stages.iter().map(passed_on).collect();
        assert_eq!(passed_on, [&[8, 9][..], &[10, 4], &[]]);
    }
}
