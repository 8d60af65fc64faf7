//! Turns a graph's nodes into kernels for given arguments, and says which step is at fault when
//! that fails.

mod devices;
mod probes;

use foldhash::{HashMap, HashMapExt, HashSet};
use smallvec::SmallVec;
use tenside_core::error::{Error, Result, ensure};
use tenside_core::kernel::{Operand, Scalar};
use tenside_core::tensor::{DType, Device, Shape, Tensor};

pub(crate) use self::devices::Destination;
use crate::allowance::Allowance;
use crate::graph::{Graph, Node};
use crate::kernels::{KernelGraph, Origin};
use crate::ops::{Literal, Lowered, LoweredValues, Lowering, Op};
use crate::plan::FiniteCheck;
use crate::value::Value;

/// How many of a step's operands an error describes.
const MAX_DESCRIBED_OPERANDS: usize = 6;

/// What a value is at the start of a stage.
#[derive(Clone)]
pub enum Argument {
    Tensor(Tensor),
    /// A tensor that an earlier stage left on the CPU, and the GPU that it belongs to.
    Offloaded(Tensor, Device),
    /// Elements that came with the request.
    Literal(Literal),
    /// A size from an earlier stage, and the device of the tensor that it stands for.
    Size(Scalar, Device),
    /// A name that refers to nothing. The first step that reads it fails.
    Unbound,
}

impl Argument {
    /// `tensor` lies on that device, or on the CPU.
    pub(crate) fn belonging_to(tensor: Tensor, owner: Device) -> Self {
        match tensor.storage.device() == owner || tensor.dtype == DType::String {
            true => Self::Tensor(tensor),
            false => Self::Offloaded(tensor, owner),
        }
    }

    /// Whether it has a slot whose contents change from run to run.
    pub(crate) fn has_origin(&self) -> bool {
        !matches!(self, Self::Size(..) | Self::Unbound)
    }

    /// The contents of that slot.
    pub(crate) fn into_origin(self) -> Option<Origin> {
        match self {
            Self::Tensor(tensor) | Self::Offloaded(tensor, _) => {
                Some(Origin::Resident(tensor.storage))
            }
            Self::Literal(literal) => Some(Origin::Constant(literal.bytes)),
            Self::Size(..) | Self::Unbound => None,
        }
    }

    /// The number that a stage has read.
    pub(crate) fn number(&self) -> f64 {
        match self {
            Self::Size(number, _) => number.to_f64(),
            _ => unreachable!("a number is handed over as a size"),
        }
    }

    /// The memory that only runs in flight keep alive.
    pub fn nameless_bytes(&self) -> u64 {
        match self {
            Self::Tensor(tensor) | Self::Offloaded(tensor, _) => tensor.storage.nameless_bytes(),
            _ => 0,
        }
    }
}

pub(crate) struct Lowerer<'g> {
    graph: &'g Graph,
    pub(crate) kernels: KernelGraph,
    values: LoweredValues,
    /// The values that lie on the CPU but belong to a GPU, with that GPU.
    offloaded: HashMap<Value, Device>,
    /// The copies of values on devices other than those that hold them.
    copies: HashMap<(Value, Device), Operand>,
    unbound: HashSet<Value>,
    /// Whether a node that repeats an earlier one takes that one's results.
    pub(crate) reuses_results: bool,
    /// Only [`Self::lower_checked`] adds any.
    pub(crate) checks: Vec<FiniteCheck>,
}

impl<'g> Lowerer<'g> {
    /// The first slots are those of the arguments that [have an origin](Argument::has_origin), in order. New
    /// tensors go to `device`, unless their operands are elsewhere.
    pub(crate) fn new(
        graph: &'g Graph,
        device: Device,
        arguments: &[(Value, Argument)],
        allowance: Allowance,
    ) -> Result<Self> {
        let mut kernels = KernelGraph::new(device);
        kernels.allowance = allowance;
        let mut values = LoweredValues::with_capacity(arguments.len());
        let mut offloaded = HashMap::default();
        let mut unbound = HashSet::default();
        for (value, argument) in arguments {
            let operand = match argument {
                Argument::Tensor(tensor) => kernels.resident(tensor.clone()),
                Argument::Offloaded(tensor, owner) => {
                    offloaded.insert(*value, *owner);
                    kernels.resident(tensor.clone())
                }
                Argument::Literal(literal)
                    if device != Device::Cpu && graph.readers_of(*value).on_cpu =>
                {
                    offloaded.extend((literal.dtype != DType::String).then_some((*value, device)));
                    kernels.on(Device::Cpu, |on| literal.as_given(on))
                }
                Argument::Literal(literal) => literal.as_given(&mut kernels),
                Argument::Size(..) | Argument::Unbound => continue,
            };
            values.insert(*value, operand.into());
        }
        for &(value, ref argument) in arguments {
            match *argument {
                Argument::Literal(Literal {
                    dtype, given_as, ..
                }) if dtype != given_as => {
                    let given = &values[&value].operand;
                    let converted =
                        kernels.on(kernels.device_of(given.slot), |on| on.copy_as(given, dtype))?;
                    values.insert(value, converted.into());
                }
                Argument::Size(size, device) => {
                    values.insert(value, kernels.on(device, |on| Lowered::size(on, size)));
                }
                Argument::Unbound => drop(unbound.insert(value)),
                _ => {}
            }
        }
        Ok(Self {
            graph,
            kernels,
            values,
            offloaded,
            copies: HashMap::default(),
            unbound,
            reuses_results: false,
            checks: Vec::new(),
        })
    }

    /// `None` for a value that comes from a node which was left out.
    pub(crate) fn get(&self, value: Value) -> Option<&Lowered> {
        self.values.get(&value)
    }

    /// Leaves out any later node that depends on this value.
    pub(crate) fn forget(&mut self, value: Value) -> Option<Lowered> {
        self.values.remove(&value)
    }

    pub(crate) fn is_unbound(&self, value: Value) -> bool {
        self.unbound.contains(&value)
    }

    /// Lowers nodes in order. A node is left out if one that it depends on was.
    pub(crate) fn lower_all<'n>(&mut self, nodes: impl Iterator<Item = &'n Node>) -> Result<()> {
        self.values.reserve(nodes.size_hint().0);
        for node in nodes {
            self.lower(node)
                .map_err(|error| node.provenance.locate(self.describe_operands(error, node)))?;
        }
        Ok(())
    }

    fn lower(&mut self, node: &Node) -> Result<()> {
        if self.reuses_results && self.reuse_earlier_results(node).is_some() {
            return Ok(());
        }
        let operands = operands_of(&node.op);
        // A control node's results are known only once its subgraphs have run.
        if !self.are_known(&operands)? || node.op.ends_stage() {
            return Ok(());
        }
        let is_string =
            |(_, value): &(&str, Value)| self.values[value].operand.dtype == DType::String;
        ensure!(
            !operands.iter().any(is_string) || node.op.takes_strings(),
            InvalidDtype,
            "it does not take strings"
        );
        let devices = self.devices_for(node, &operands)?;
        // An op with many operands may make a kernel for each.
        self.kernels.cover(operands.len())?;
        let first_kernel = self.kernels.kernels.len();
        let originals = self.swap_in_copies(node, &operands, devices)?;
        let values = &self.values;
        let results = self.kernels.on(devices.runs_on, |kernels| {
            node.op.lower(&mut Lowering { kernels, values })
        })?;
        self.values.extend(originals);
        for (_, provenance) in &mut self.kernels.kernels[first_kernel..] {
            provenance.clone_from(&node.provenance);
        }
        for (&value, result) in node.results.iter().zip(results.0) {
            Shape::check_rank(result.operand.rank())?;
            result.operand.block_axis()?;
            if devices.runs_on != devices.owner && result.operand.dtype != DType::String {
                self.offloaded.insert(value, devices.owner);
            }
            self.values.insert(value, result);
        }
        self.kernels.cover(0)
    }

    /// Gives `None` unless the node repeats one that has been lowered.
    fn reuse_earlier_results(&mut self, node: &Node) -> Option<()> {
        for value in &node.results {
            let earlier = *self.graph.earlier_equals.get(value)?;
            self.values.insert(*value, self.get(earlier)?.clone());
            if let Some(&owner) = self.offloaded.get(&earlier) {
                self.offloaded.insert(*value, owner);
            }
        }
        node.results.first().map(drop)
    }

    /// Whether all of the operands have been lowered. Refuses one that is not bound.
    fn are_known(&self, operands: &[(&str, Value)]) -> Result<bool> {
        let mut are_known = true;
        for &(_, value) in operands
            .iter()
            .filter(|(_, value)| self.get(*value).is_none())
        {
            let name = self.graph.name_of(value);
            ensure!(
                !self.is_unbound(value),
                NameNotFound,
                "{name:?} is not bound"
            );
            are_known = false;
        }
        Ok(are_known)
    }

    /// Puts the operands' dtypes and shapes before an error's message.
    fn describe_operands(&self, error: Error, node: &Node) -> Error {
        if matches!(node.op, Op::CheckSignature(_)) {
            return error;
        }
        let operands = operands_of(&node.op);
        let first_few = &operands[..operands.len().min(MAX_DESCRIBED_OPERANDS)];
        let describe = |&(field, value): &(&str, Value)| {
            let lowered = self.get(value)?;
            let name = self.graph.name_of(value);
            let in_field = first_few.iter().filter(|(other, _)| *other == field);
            Some(match in_field.count() > 1 && !name.is_empty() {
                true => format!("{name:?} is {lowered}"),
                false => format!("{field} is {lowered}"),
            })
        };
        let mut parts: Vec<_> = first_few.iter().filter_map(describe).collect();
        if operands.len() > first_few.len() {
            parts.push(format!("{} more follow", operands.len() - first_few.len()));
        }
        match &parts[..] {
            [] => error,
            [only] => error.context(only),
            [most @ .., last] => error.context(format!("{} and {last}", most.join(", "))),
        }
    }
}

fn operands_of(op: &Op) -> SmallVec<[(&'static str, Value); 5]> {
    let mut operands = SmallVec::new();
    op.for_each_operand(|field, value| operands.push((field, value)));
    operands
}

/// Refuses a graph with a node that would fail for any arguments. Only nodes that depend on nothing
/// but constants, and parameters with exact types, can be checked.
pub fn check_known_nodes(graph: &Graph, allowance: Allowance) -> Result<()> {
    let mut lowerer = Lowerer::new(graph, Device::Cpu, &[], allowance)?;
    for node in &graph.nodes {
        match &node.op {
            Op::CheckSignature(signature) => {
                for parameter in &signature.parameters {
                    if let Some((dtype, shape)) = parameter.exact_type() {
                        let stand_in = lowerer.kernels.output(dtype, shape)?;
                        lowerer.values.insert(parameter.value, stand_in.into());
                    }
                }
            }
            // What these give depends on the run's device, strides, elements or other programs.
            Op::ToDevice(_) | Op::AsStrided(_) => continue,
            op if op.callee().is_some() => continue,
            Op::ToSize(to_size) if lowerer.get(to_size.input).is_some_and(|x| x.size.is_none()) => {
                continue;
            }
            _ => {}
        }
        lowerer.lower_all([node].into_iter())?;
        lowerer.kernels.kernels.clear();
    }
    Ok(())
}
