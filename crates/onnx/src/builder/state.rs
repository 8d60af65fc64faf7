//! Adds nodes to the graph, or computes them at once if they read only constants.

use std::cell::{RefCell, RefMut};
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use tenside_core::backend::{Backends, Cancel};
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BinaryFn, Provenance};
use tenside_core::memory::Budget;
use tenside_core::tensor::{self, DType, Device, Layout, Shape, Storage};
use tenside_formats::Charge;
use tenside_graph::ops::{self, Op};
use tenside_graph::{Allowance, Computation, Dim, Graph, Location, Node, Value, ValueName};

use super::facts::Facts;
use super::tensor::{PackedCodes, Tensor};

/// A node is folded if its results take no more than this,
const MAX_FOLDED_BYTES: u64 = 1 << 20;
/// or no more than this many times what its operands do, as when weights are dequantised.
const MAX_FOLDED_GROWTH: u64 = 8;
/// The estimated nanoseconds that folding may take for any model,
const BASE_FOLDING_COST: f64 = 2e9;
/// and for each byte of its weights. Nodes that would pass the sum are left to each run.
const FOLDING_COST_PER_BYTE: f64 = 100.0;
/// A node that costs less than this is always folded, since later ones may need its value.
const NEGLIGIBLE_COST: f64 = 1e4;
/// Roughly the memory that each value takes while the graph is built, besides its node.
const BYTES_PER_VALUE: usize = 256;

/// What is known about a value of the graph that is a tensor.
#[derive(Clone)]
pub(crate) struct ValueType {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<Dim>,
}

/// A length in a result's shape: `None` is one that is found when a plan is made.
pub(crate) type MaybeDim = Option<Dim>;

pub(crate) struct Builder<'a> {
    pub(crate) backends: &'a dyn Backends,
    pub(crate) budget: &'a Arc<Budget>,
    pub(crate) cancel: &'a Cancel,
    /// Where the model will run.
    device: Device,
    /// Whether the weights will be converted to a narrower dtype.
    narrows_weights: bool,
    state: RefCell<State>,
}

/// A view of a storage, with its dtype.
type View = (*const Storage, Layout, DType);

pub(crate) struct State {
    pub(crate) graph: Graph,
    pub(crate) types: HashMap<Value, ValueType>,
    /// Where the nodes that are being added come from.
    pub(crate) provenance: Provenance,
    /// Pays for the graph while it is built.
    pub(crate) charge: Charge,
    /// Constants that have a value, but get a node only once one that is not folded reads them.
    pub(super) unplaced: HashMap<Value, tensor::Tensor>,
    /// The arithmetic on sizes so far, so that equal sizes are the same value.
    pub(super) computed_sizes: Facts<(BinaryFn, Dim, Dim), Value>,
    /// Each length that came from broadcasting, with each of the two that it came from.
    pub(super) broadcast_from: HashSet<[Dim; 2]>,
    /// The sizes that are never negative.
    pub(super) lengths: Facts<Value, ()>,
    /// The 8-bit weights that have been packed, so that those that were shared stay shared. The
    /// weak reference keeps the address from being used again, but not the elements alive.
    pub(super) packed_views: HashMap<View, (Weak<Storage>, PackedCodes)>,
    /// The size of the file's weights.
    pub(crate) weight_bytes: usize,
    folding_cost_left: f64,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(
        backends: &'a dyn Backends,
        budget: &'a Arc<Budget>,
        cancel: &'a Cancel,
        weight_bytes: usize,
    ) -> Self {
        let state = State {
            graph: Graph::default(),
            types: HashMap::new(),
            provenance: Provenance::default(),
            charge: Charge::new(budget),
            unplaced: HashMap::new(),
            computed_sizes: Facts::new(),
            broadcast_from: HashSet::new(),
            lengths: Facts::new(),
            packed_views: HashMap::new(),
            weight_bytes,
            folding_cost_left: BASE_FOLDING_COST + weight_bytes as f64 * FOLDING_COST_PER_BYTE,
        };
        Self {
            backends,
            budget,
            cancel,
            device: Device::Cpu,
            narrows_weights: false,
            state: state.into(),
        }
    }

    pub(crate) fn for_device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    pub(crate) fn narrowing_to(self, dtype: Option<DType>) -> Self {
        Self {
            narrows_weights: dtype.is_some_and(|dtype| !matches!(dtype, DType::F32 | DType::F64)),
            ..self
        }
    }

    pub(crate) fn narrows_weights(&self) -> bool {
        self.narrows_weights
    }

    /// Whether it may add ops that only the CPU runs.
    pub(crate) fn is_for_cpu(&self) -> bool {
        self.device == Device::Cpu
    }

    /// No other method of the builder may be called while this is held.
    pub(crate) fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    /// Says where the next nodes come from. A constant's earlier values are no longer valid.
    pub(crate) fn begin_step(&self, provenance: Provenance) {
        let mut state = self.state();
        state.provenance = provenance;
        state.unplaced = HashMap::new();
    }

    /// Lets a run fetch the tensor by this name, if kernels compute it.
    pub(crate) fn note_name(&self, name: &str, tensor: &Tensor, is_of_node: bool) -> Result<()> {
        if let Some(value) = tensor.as_value().filter(|_| !name.is_empty()) {
            let entry = ValueName {
                name: name.into(),
                value,
                is_of_node,
            };
            let mut state = self.state();
            state.charge.add(2 * size_of_val(&entry) + name.len())?;
            state.graph.value_names.push(entry);
        }
        Ok(())
    }

    /// Adds an op with one result, whose dtype and shape the caller works out.
    pub(crate) fn emit(
        &self,
        op: impl Into<Op>,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<MaybeDim>>,
    ) -> Result<Tensor> {
        let shape = shape.into_iter().map(Into::into).collect();
        Ok(self.emit_all(op, vec![(dtype, shape)])?.swap_remove(0))
    }

    /// Adds an op whose result has the dtype and the shape of `like`.
    pub(crate) fn emit_like(&self, op: impl Into<Op>, like: &Tensor) -> Result<Tensor> {
        self.emit(op, like.dtype(), like.shape().iter().copied())
    }

    /// Adds an op, with a dtype and a shape for each of its results.
    pub(crate) fn emit_all(
        &self,
        op: impl Into<Op>,
        types: Vec<(DType, Vec<MaybeDim>)>,
    ) -> Result<Vec<Tensor>> {
        let node = self.node(op.into())?;
        debug_assert_eq!(node.results.len(), types.len());
        if let Some(results) = self.fold(&node)? {
            return Ok(results.into_iter().map(Tensor::from_constant).collect());
        }
        let values = node.results.clone();
        self.push(node)?;
        let describe = |(value, (dtype, shape))| self.describe(value, dtype, shape);
        values.into_iter().zip(types).map(describe).collect()
    }

    /// A value of the graph as a tensor. Each length that is not given becomes a new size.
    pub(crate) fn describe(
        &self,
        input: Value,
        dtype: DType,
        lens: Vec<MaybeDim>,
    ) -> Result<Tensor> {
        Shape::check_rank(lens.len())?;
        let mut shape = Vec::with_capacity(lens.len());
        for (axis, len) in (0..).zip(lens) {
            let len = match len {
                Some(len) => len,
                None => Dim::Size(self.emit_size(ops::SizeOf { input, axis })?),
            };
            match len {
                Dim::Fixed(len) => {
                    ensure!(len >= 0, InvalidShape, "a length of {len} is negative");
                }
                Dim::Size(size) => self.state().lengths.learn(size, ()),
            }
            shape.push(len);
        }
        let value_type = ValueType {
            dtype,
            shape: shape.clone(),
        };
        self.state().types.insert(input, value_type);
        Ok(Tensor::from_value(input, dtype, shape))
    }

    /// Adds an op whose one result is a size.
    pub(super) fn emit_size(&self, op: impl Into<Op>) -> Result<Value> {
        let node = self.node(op.into())?;
        let size = node.results[0];
        self.push(node)?;
        Ok(size)
    }

    /// Gives a constant a value that ops of the present step can read.
    pub(super) fn value_of_constant(&self, tensor: &tensor::Tensor) -> Result<Value> {
        let mut state = self.state();
        state.charge.add(BYTES_PER_VALUE)?;
        let value = state.graph.new_value("");
        state.unplaced.insert(value, tensor.clone());
        Ok(value)
    }

    fn node(&self, op: Op) -> Result<Node> {
        self.cancel.check()?;
        op.check()?;
        let mut state = self.state();
        state.charge.add(op.result_count() * BYTES_PER_VALUE)?;
        let results = (0..op.result_count()).map(|_| state.graph.new_value(""));
        Ok(Node {
            results: results.collect(),
            op,
            provenance: Provenance::default(),
            location: Location::default(),
        })
    }

    fn push(&self, mut node: Node) -> Result<()> {
        let mut operands = Vec::new();
        node.op.for_each_operand(|_, value| operands.push(value));
        for value in operands {
            self.place(value)?;
        }
        let mut state = self.state();
        // The list of nodes doubles as it grows.
        (state.charge).add(3 * size_of::<Node>() + node.op.heap_bytes())?;
        node.provenance = state.provenance.clone();
        state.graph.push(node);
        Ok(())
    }

    /// Makes sure that a value has a node, so that it stays valid after the present step.
    pub(crate) fn place(&self, value: Value) -> Result<Value> {
        let unplaced = self.state().unplaced.remove(&value);
        if let Some(tensor) = unplaced {
            let known = Tensor::from_constant(tensor.clone());
            let shape = known.shape().iter().copied().map(Some).collect();
            self.describe(value, known.dtype(), shape)?;
            self.push(Node {
                op: ops::Constant { tensor }.into(),
                results: [value].into_iter().collect(),
                provenance: Provenance::default(),
                location: Location::default(),
            })?;
        }
        Ok(value)
    }

    /// Gives `None` unless the node reads only constants, and is within the limits on folding.
    fn fold(&self, node: &Node) -> Result<Option<Vec<tensor::Tensor>>> {
        let mut state = self.state();
        let is_left_to_runs = node.op.is_control() || matches!(node.op, Op::Fail(_));
        if is_left_to_runs || !node.op.all_operands(|x| state.unplaced.contains_key(&x)) {
            return Ok(None);
        }
        let mut operands = Vec::new();
        let mut given_bytes = node.op.heap_bytes() as u64;
        node.op.for_each_operand(|_, value| {
            let tensor = &state.unplaced[&value];
            let stored_bytes = tensor.storage.buffer().bytes().len();
            given_bytes += tensor.size_bytes().min(stored_bytes) as u64;
            operands.push((value, tensor.clone()));
        });
        let allowance = Allowance::new(self.budget.clone(), 0);
        let computation = Computation::new(&state.graph, node, operands, self.backends, allowance)?;
        let max_bytes = MAX_FOLDED_BYTES.max(given_bytes.saturating_mul(MAX_FOLDED_GROWTH));
        let cost = computation.plan().cost();
        if computation.result_bytes() > max_bytes
            || cost > state.folding_cost_left.max(NEGLIGIBLE_COST)
        {
            return Ok(None);
        }
        state.folding_cost_left -= cost;
        computation.run(self.budget, self.cancel).map(Some)
    }
}
