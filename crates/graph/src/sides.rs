//! Chooses the nodes that run on the CPU when their results belong to a GPU.
//!
//! Some nodes must run there. A light node joins them if its operands are on the CPU anyway, and either the
//! CPU reads its result, or it follows work on the CPU and no GPU reads its result. So a tensor never goes
//! to a GPU only to come back, and no tensor leaves a GPU for work that the GPU could have done. It takes
//! one pass forwards and one backwards, and needs no shapes, so a model's weights can be placed at import.
//!
//! The rules are local, and do not search for the smallest cut. They prefer the GPU, so two views
//! of one tensor come back as two transfers.

use std::sync::Arc;

use tenside_core::tensor::Device;

use crate::graph::{Graph, InputKind, Node};
use crate::location::{Readers, Side};
use crate::ops::Op;
use crate::value::Value;

/// A node that reads a weight with this many elements is no light one. Nor is a look-up in a matrix of
/// weights.
const MIN_LARGE_WEIGHT: usize = 1 << 14;

/// What the forward pass knows about a value.
#[derive(Clone, Copy, Default)]
struct Source {
    is_size: bool,
    /// The CPU can read it with no transfer that it would not make anyway.
    is_at_hand: bool,
    /// It is computed, by light nodes alone, from a result of a node that must run on the CPU.
    follows_cpu: bool,
    is_large_weight: bool,
    is_weight_matrix: bool,
}

/// Which nodes are given a side.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// All, with those of subgraphs. The choice is final, since the weights follow it.
    Model,
    /// Those that belong to no model.
    Steps,
}

impl Graph {
    /// Makes it a model that runs on this device in any program. The constants that must then stay on the
    /// CPU are those whose [location](crate::Location::is_cpu) says so.
    pub fn place_model(&mut self, device: Device) {
        if device != Device::Cpu {
            let parameters = sources_of_inputs(self);
            choose(self, &parameters, Scope::Model);
        }
        set_model_device(self, device);
    }

    /// Gives its own steps their sides, and finds each value's readers. Its subgraphs have had their turn.
    pub(crate) fn place_steps(&mut self) {
        let has_choice =
            |node: &Node| node.location.model_device.is_some() || node.op.needs_cpu(true);
        if self.nodes.iter().any(has_choice) {
            let inputs = sources_of_inputs(self);
            choose(self, &inputs, Scope::Steps);
        }
    }

    /// A value has none on either side unless the graph has a model, or work for the CPU.
    pub(crate) fn readers_of(&self, value: Value) -> Readers {
        self.readers.get(value.index()).copied().unwrap_or_default()
    }
}

fn set_model_device(graph: &mut Graph, device: Device) {
    for node in &mut graph.nodes {
        node.location.model_device = Some(device);
    }
    (graph.subgraphs_mut()).for_each(|subgraph| set_model_device(subgraph, device));
}

/// A parameter usually comes with the request.
fn sources_of_inputs(graph: &Graph) -> Vec<Source> {
    let source = |kind| Source {
        is_at_hand: kind != InputKind::Resident,
        ..Source::default()
    };
    graph.inputs.iter().map(|x| source(x.kind)).collect()
}

/// Calls `visit` with each operand whose elements the op may read.
pub(crate) fn for_each_read(op: &Op, mut visit: impl FnMut(Value)) {
    if !matches!(op, Op::SizeOf(_) | Op::CheckSignature(_)) {
        op.for_each_operand(|field, value| {
            if field != "like" {
                visit(value);
            }
        });
    }
}

impl Scope {
    fn must_use_cpu(self, node: &Node) -> bool {
        // ONNX's bitwise ops take no bools, and a step's mostly do.
        node.location.is_cpu() || node.op.needs_cpu(self == Self::Steps)
    }
}

/// `inputs` has an entry for each of the graph's.
fn choose(graph: &mut Graph, inputs: &[Source], scope: Scope) {
    let (sources, may_move) = follow_sources(graph, inputs, scope);
    let mut readers = vec![Readers::default(); graph.value_count()];
    for (node, may_move) in graph.nodes.iter_mut().zip(may_move).rev() {
        if node.op.is_control() {
            follow_control(node, &mut graph.subgraphs, &sources, &mut readers, scope);
            continue;
        }
        let any_result =
            |test: &dyn Fn(usize) -> bool| node.results.iter().any(|x| test(x.index()));
        let cpu_reads = any_result(&|value| readers[value].on_cpu);
        let gpu_reads = any_result(&|value| readers[value].on_gpu);
        let joins_cpu = may_move
            && match node.op {
                Op::Constant(_) => cpu_reads && !gpu_reads,
                _ => cpu_reads || (!gpu_reads && any_result(&|value| sources[value].follows_cpu)),
            };
        let on_cpu = joins_cpu || scope.must_use_cpu(node);
        if node.location.model_device.is_none() {
            node.location.side = match (on_cpu, scope) {
                (false, _) => Side::Gpu,
                (true, Scope::Steps) => Side::PrefersCpu,
                (true, Scope::Model) => Side::Cpu,
            };
        }
        for_each_read(&node.op, |value| {
            let readers = &mut readers[value.index()];
            match &node.op {
                Op::ToDevice(op) if op.device == Device::Cpu => {}
                Op::ToSize(_) | Op::ReadNumber(_) => readers.on_cpu = true,
                _ if on_cpu => readers.on_cpu = true,
                _ => readers.on_gpu = true,
            }
        });
    }
    graph.readers = readers;
}

/// Gives each value's source, and whether each node is a light one whose operands are all at hand.
fn follow_sources(graph: &Graph, inputs: &[Source], scope: Scope) -> (Vec<Source>, Vec<bool>) {
    let mut sources = vec![Source::default(); graph.value_count()];
    for (input, &source) in graph.inputs.iter().zip(inputs) {
        sources[input.value.index()] = source;
    }
    for node in graph.nodes.iter().filter(|node| scope.must_use_cpu(node)) {
        for_each_read(&node.op, |value| sources[value.index()].is_at_hand = true);
    }
    let mut may_move = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let is_size = node.op.gives_sizes(|value| sources[value.index()].is_size);
        let must_use_cpu = scope.must_use_cpu(node) && !is_size;
        let mut is_light = !is_size
            && !node.op.is_layer()
            && !node.op.is_control()
            && !matches!(node.op, Op::ToDevice(_) | Op::Call(_))
            && node.location.model_device.is_none();
        is_light &= !matches!(&node.op, Op::Take(op) if sources[op.input.index()].is_weight_matrix);
        let mut follows_cpu = false;
        for_each_read(&node.op, |value| {
            let source = sources[value.index()];
            is_light &= source.is_at_hand && !source.is_large_weight;
            follows_cpu |= source.follows_cpu;
        });
        let weight = match &node.op {
            Op::Constant(constant) => Some(&constant.tensor.layout),
            _ => None,
        };
        for value in &node.results {
            let source = &mut sources[value.index()];
            source.is_size = is_size;
            source.is_at_hand |= is_size || must_use_cpu || is_light;
            source.follows_cpu = must_use_cpu || (is_light && follows_cpu);
            source.is_large_weight = weight.is_some_and(|x| x.count() >= MIN_LARGE_WEIGHT);
            source.is_weight_matrix = weight.is_some_and(|x| x.rank() == 2);
        }
        may_move.push(is_light);
    }
    (sources, may_move)
}

/// A control node's operands are read wherever its subgraphs read them. What a loop carries may come
/// from the GPU in any trip but the first, so it is not at hand.
fn follow_control(
    node: &Node,
    subgraphs: &mut [Arc<Graph>],
    sources: &[Source],
    readers: &mut [Readers],
    scope: Scope,
) {
    node.op.for_each_operand(|field, value| {
        readers[value.index()].on_cpu |= matches!(field, "condition" | "max_trips");
    });
    let carried = match &node.op {
        Op::Loop(op) => &op.carried[..],
        _ => &[],
    };
    for closure in node.op.closures() {
        let subgraph = &mut subgraphs[closure.graph.0];
        if scope == Scope::Model {
            let trip = matches!(node.op, Op::Loop(_)).then_some(Source {
                is_at_hand: true,
                ..Source::default()
            });
            let inputs = (trip.into_iter())
                .chain(carried.iter().map(|_| Source::default()))
                .chain(closure.captured.iter().map(|x| sources[x.index()]));
            choose(Arc::make_mut(subgraph), &Vec::from_iter(inputs), scope);
        }
        let outer = carried.iter().chain(&closure.captured);
        for (outer, inner) in outer.rev().zip(subgraph.inputs.iter().rev()) {
            let inner = subgraph.readers_of(inner.value);
            readers[outer.index()].on_cpu |= inner.on_cpu;
            readers[outer.index()].on_gpu |= inner.on_gpu;
        }
    }
}

#[cfg(test)]
mod tests;
