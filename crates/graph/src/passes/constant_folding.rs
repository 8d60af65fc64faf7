//! Computes small tensors that depend on no input, once, and puts their elements in the graph.
//!
//! They are computed on the CPU, whichever device the program later runs on.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use smallvec::smallvec;
use tenside_core::backend::{Backends, Cancel};
use tenside_core::memory::Budget;
use tenside_core::tensor::{Device, Tensor};

use crate::graph::{Graph, Node};
use crate::lower::{Argument, Lowerer};
use crate::ops::{Create, Elements, Op};
use crate::plan::{Payer, Plan};
use crate::value::{Dim, Value};

/// A constant is copied on each run, and that of a larger tensor costs as much as computing it.
const MAX_NODE_BYTES: u64 = 64 << 10;
/// What folding may add to one graph.
const MAX_TOTAL_BYTES: u64 = 1 << 20;
/// The estimated nanoseconds that folding may take for one graph.
const MAX_TOTAL_COST: f64 = 10e6;

/// It leaves the nodes that only folded ones read, for [`remove_dead_code`](super::remove_dead_code).
/// A node that fails, or that finds no memory, stays as it is.
pub fn fold_constants(graph: &mut Graph, backends: &dyn Backends, budget: &Arc<Budget>) {
    let mut folder = Folder {
        backends,
        budget,
        constants: HashMap::default(),
        bytes_left: MAX_TOTAL_BYTES,
        cost_left: MAX_TOTAL_COST,
    };
    for node in std::mem::take(&mut graph.nodes) {
        match folder.fold(graph, &node) {
            Some(literals) => graph.nodes.extend(literals),
            None => graph.nodes.push(node),
        }
    }
}

struct Folder<'a> {
    backends: &'a dyn Backends,
    budget: &'a Arc<Budget>,
    /// The values that have been computed so far.
    constants: HashMap<Value, Tensor>,
    bytes_left: u64,
    cost_left: f64,
}

impl Folder<'_> {
    /// Computes a node whose operands are constants. Gives the nodes to replace it with, if that
    /// saves work and changes no layout.
    fn fold(&mut self, graph: &Graph, node: &Node) -> Option<Vec<Node>> {
        let is_foldable = !matches!(node.op, Op::ToDevice(_) | Op::Call(_))
            && !node.op.gives_sizes(|_| false)
            && (node.op).all_operands(|value| self.constants.contains_key(&value));
        if !is_foldable {
            return None;
        }
        let mut arguments = Vec::new();
        node.op.for_each_operand(|_, value| {
            arguments.push((value, Argument::Tensor(self.constants[&value].clone())));
        });
        let mut lowerer = Lowerer::new(graph, Device::Cpu, &arguments).ok()?;
        lowerer.lower_all([node].into_iter()).ok()?;
        let results = node.results.iter();
        let results: Vec<_> = results
            .map(|&value| Some(lowerer.get(value)?.operand.clone()))
            .collect::<Option<_>>()?;
        let kernels = lowerer.kernels;
        // Filling takes no longer than copying, and can be fused with what follows.
        let is_fill = matches!(node.op, Op::Create(Create { fill: Some(_), .. }));
        let is_worth_replacing = !kernels.kernels.is_empty()
            && !is_fill
            && results.iter().all(|result| kernels.is_whole_slot(result));

        let kept = results.iter().map(|result| (result.slot, Payer::Caller));
        let plan = Plan::new(self.backends, kernels, kept).ok()?;
        if plan.peak_bytes() > MAX_NODE_BYTES.min(self.bytes_left) || plan.cost() > self.cost_left {
            return None;
        }
        self.cost_left -= plan.cost();
        let own_bytes = results
            .iter()
            .map(|x| plan.origin(x.slot).own_bytes() as u64);
        self.bytes_left = self.bytes_left.saturating_sub(own_bytes.sum());
        let reserved = plan.reserve(self.budget).ok()?;
        let computed = reserved.execute(&[], &Cancel::default()).ok()?;
        for (&value, result) in node.results.iter().zip(&results) {
            self.constants.insert(value, computed.tensor(result));
        }

        let literal = |&value: &Value| Node {
            op: literal_of(&self.constants[&value]),
            results: smallvec![value],
            provenance: node.provenance.clone(),
        };
        is_worth_replacing.then(|| node.results.iter().map(literal).collect())
    }
}

/// The tensor is all of its storage.
fn literal_of(tensor: &Tensor) -> Op {
    let sizes = tensor.layout.shape().iter();
    let bytes = Bytes::copy_from_slice(&tensor.storage.buffer().bytes()[..tensor.size_bytes()]);
    let literal = Create {
        dtype: Some(tensor.dtype),
        shape: sizes.map(|&size| Dim::Fixed(size as i64)).collect(),
        like: None,
        elements: Some(Elements::from_bytes(bytes)),
        fill: None,
    };
    literal.into()
}
