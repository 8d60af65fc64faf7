//! A program as typed ops on numbered values. It depends on no shape.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BinaryFn, Provenance, ReduceKind, Scalar, Tokenizer};
use tenside_core::tensor::Tensor;

use crate::location::{Location, Readers};
use crate::ops::{self, Closure, Op, Predicate, Rounding, Subgraph, Term, TokenizerRef};
use crate::value::{Dim, Value};

/// How deep subgraphs may be nested.
pub const MAX_NESTING: usize = 64;

/// Nodes come after those whose results they read.
#[derive(Clone, Default)]
pub struct Graph {
    pub inputs: Vec<Input>,
    pub(crate) nodes: Vec<Node>,
    pub outputs: Vec<Output>,
    /// Indexed by [`Subgraph`]. Each numbers its own values, and reads no outer ones.
    pub(crate) subgraphs: Vec<Arc<Graph>>,
    /// How many levels of subgraphs it has at most.
    nesting: usize,
    /// For a value that repeats an earlier one, the first that it equals.
    pub(crate) earlier_equals: foldhash::HashMap<Value, Value>,
    /// Indexed by [`Value`], once its steps have been placed.
    pub(crate) readers: Vec<Readers>,
    /// What a model's file calls its values. Passes may have removed the node of any of them.
    pub value_names: Vec<ValueName>,
    /// The names that errors use for the values, joined. A value may have none.
    names: String,
    /// Where each value's name ends.
    name_ends: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Input {
    pub value: Value,
    pub kind: InputKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InputKind {
    /// The caller supplies it.
    Parameter,
    /// The caller may supply it. Otherwise it is the empty string.
    Optional,
    /// It is the tensor that its name refers to when the program runs.
    Resident,
}

#[derive(Clone)]
pub struct Output {
    pub name: String,
    pub value: Value,
}

/// A name by which a run can fetch a value inside a model.
#[derive(Clone)]
pub struct ValueName {
    pub name: Box<str>,
    pub value: Value,
    /// It names the node that gives the value, and so yields to a tensor of the same name.
    pub is_of_node: bool,
}

impl ValueName {
    pub fn of_tensor(name: &str, value: Value) -> Self {
        Self {
            name: name.into(),
            value,
            is_of_node: false,
        }
    }
}

#[derive(Clone)]
pub struct Node {
    pub op: Op,
    pub results: SmallVec<[Value; 4]>,
    pub provenance: Provenance,
    pub location: Location,
}

impl Graph {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Makes room for this many more nodes.
    pub fn reserve(&mut self, nodes: usize) {
        self.nodes.reserve_exact(nodes);
        self.name_ends.reserve(nodes);
    }

    pub fn name_of(&self, value: Value) -> &str {
        let start = value.index().checked_sub(1);
        &self.names[start.map_or(0, |index| self.name_ends[index])..self.name_ends[value.index()]]
    }

    /// One more than the highest value. Passes leave gaps below it.
    pub fn value_count(&self) -> usize {
        self.name_ends.len()
    }

    pub fn new_value(&mut self, name: &str) -> Value {
        self.names.push_str(name);
        self.name_ends.push(self.names.len());
        Value(u32::try_from(self.value_count() - 1).expect("limits keep a graph smaller"))
    }

    pub fn add_input(&mut self, name: &str, kind: InputKind) -> Value {
        let value = self.new_value(name);
        self.inputs.push(Input { value, kind });
        value
    }

    /// Appends a node, with a name for each of its results. Refuses an op that could never run.
    pub fn add(
        &mut self,
        op: impl Into<Op>,
        names: &[impl AsRef<str>],
        provenance: &Provenance,
    ) -> Result<&[Value]> {
        let op = op.into();
        op.check()?;
        self.check_closures(&op)?;
        ensure!(
            op.result_count() == names.len(),
            InvalidProgram,
            "it has {} results, but the step names {} outputs",
            op.result_count(),
            names.len()
        );
        let results = names.iter().map(|name| self.new_value(name.as_ref()));
        let node = Node {
            op,
            results: results.collect(),
            provenance: provenance.clone(),
            location: Location::default(),
        };
        self.nodes.push(node);
        Ok(&self.nodes[self.nodes.len() - 1].results)
    }

    /// Appends a node whose op has been checked, and whose results came from [`Self::new_value`].
    pub fn push(&mut self, node: Node) {
        self.nodes.push(node);
    }

    /// The op of the node with this index. Its replacement must have as many results.
    pub fn op_mut(&mut self, index: usize) -> &mut Op {
        &mut self.nodes[index].op
    }

    /// Has the nodes with these indices run on the CPU, even in a model for a GPU.
    pub fn keep_on_cpu(&mut self, nodes: Range<usize>) {
        (self.nodes[nodes].iter_mut()).for_each(|node| node.location = Location::CPU);
    }

    /// Removes the nodes from this index on, and gives them.
    pub fn take_nodes_from(&mut self, first: usize) -> Vec<Node> {
        self.nodes.split_off(first)
    }

    /// Calls `visit` with the tensor of each [`ops::Constant`], in its subgraphs too.
    pub fn for_each_constant(&self, visit: &mut dyn FnMut(&Tensor)) {
        for node in &self.nodes {
            if let Op::Constant(constant) = &node.op {
                visit(&constant.tensor);
            }
        }
        for subgraph in &self.subgraphs {
            subgraph.for_each_constant(visit);
        }
    }

    /// Appends a node with one result, which has no name.
    pub fn add_unnamed(&mut self, op: impl Into<Op>, provenance: &Provenance) -> Result<Value> {
        Ok(self.add(op, &[""], provenance)?[0])
    }

    /// Appends a node with `N` results, which have no names.
    pub fn add_with_results<const N: usize>(
        &mut self,
        op: impl Into<Op>,
        provenance: &Provenance,
    ) -> Result<[Value; N]> {
        let results = self.add(op, &[""; N], provenance)?;
        Ok(std::array::from_fn(|index| results[index]))
    }

    /// Moves another graph's nodes to the end of this one, with an argument in place of each of its
    /// inputs. Gives its outputs, as values of this graph.
    pub fn append(&mut self, mut other: Self, arguments: &[Value]) -> Result<Vec<Value>> {
        assert_eq!(arguments.len(), other.inputs.len());
        // A name may outlive its value's node.
        let mut values = vec![self.new_value(""); other.value_count()];
        for (input, &argument) in other.inputs.iter().zip(arguments) {
            values[input.value.index()] = argument;
            (self.value_names).push(ValueName::of_tensor(other.name_of(input.value), argument));
        }
        for mut node in std::mem::take(&mut other.nodes) {
            node.op.replace_operands(|value| values[value.index()]);
            for closure in node.op.closures_mut() {
                let moved = std::mem::take(&mut other.subgraphs[closure.graph.0]);
                closure.graph = self.add_subgraph(Arc::unwrap_or_clone(moved))?;
            }
            for result in &mut node.results {
                let own = std::mem::replace(result, self.new_value(other.name_of(*result)));
                values[own.index()] = *result;
            }
            self.nodes.push(node);
        }
        for mut each in other.value_names {
            each.value = values[each.value.index()];
            self.value_names.push(each);
        }
        let outputs = other.outputs.iter();
        Ok(outputs.map(|output| values[output.value.index()]).collect())
    }

    /// The tokenizer that the graph holds, if it was imported with one.
    pub fn tokenizer(&self) -> Option<&Arc<dyn Tokenizer>> {
        self.nodes
            .iter()
            .find_map(|node| match node.op.tokenizer()? {
                TokenizerRef::Loaded(tokenizer) => Some(tokenizer),
                TokenizerRef::Named(_) => None,
            })
    }

    /// A whole size, or a tensor that holds one, as a value that a [`Dim`] can refer to.
    pub fn whole_size(&mut self, input: Value, provenance: &Provenance) -> Result<Value> {
        let rounding = Rounding::Exact;
        self.add_unnamed(ops::ToSize { input, rounding }, provenance)
    }

    fn count_true(&mut self, mask: Value, provenance: &Provenance) -> Result<Dim> {
        let sum = ops::Reduce {
            kind: ReduceKind::Sum,
            input: mask,
            axes: Vec::new(),
            keepdims: false,
        };
        let count = self.add_unnamed(sum, provenance)?;
        self.whole_size(count, provenance).map(Dim::Size)
    }

    /// Appends the nodes that `nonzero` starts with, and gives the op that ends it.
    pub fn begin_nonzero(&mut self, input: Value, provenance: &Provenance) -> Result<Op> {
        let predicate = Predicate::IsNonzero;
        let mask = self.add_unnamed(ops::Classify { predicate, input }, provenance)?;
        let count = self.count_true(mask, provenance)?;
        Ok(ops::TrueIndices { mask, count }.into())
    }

    /// Appends the nodes that `nms` starts with, and gives the op that ends it by dropping the -1s.
    /// `nms` is not batched.
    pub fn begin_nms(&mut self, nms: ops::Nms, provenance: &Provenance) -> Result<Op> {
        let input = self.add_unnamed(nms, provenance)?;
        let is_kept = ops::Compare {
            function: BinaryFn::NotEqual,
            a: Term::Value(input),
            b: Term::Scalar(Scalar::Int(-1)),
            swapped: false,
        };
        let mask = self.add_unnamed(is_kept, provenance)?;
        let ranges = vec![ops::Range {
            axis: 0,
            start: None,
            stop: Some(self.count_true(mask, provenance)?),
            step: None,
        }];
        Ok(ops::Slice { input, ranges }.into())
    }

    /// Appends the nodes that `unique` starts with, and gives the op that ends it.
    pub fn begin_unique(
        &mut self,
        input: Value,
        result_count: usize,
        provenance: &Provenance,
    ) -> Result<Op> {
        ensure!(
            (1..=4).contains(&result_count),
            InvalidProgram,
            "it has 1 to 4 results, but the step names {result_count} outputs"
        );
        let runs = self.add(ops::SortRuns { input }, &[""; 3], provenance)?;
        let [sorted, order, starts] = [runs[0], runs[1], runs[2]];
        let unique = ops::UniqueOfRuns {
            like: input,
            sorted,
            order,
            starts,
            count: self.count_true(starts, provenance)?,
            result_count,
        };
        Ok(unique.into())
    }

    /// Takes a graph for one `If` or `Loop` to run. It must name no tensor and call no program.
    pub fn add_subgraph(&mut self, graph: Self) -> Result<Subgraph> {
        ensure!(
            graph.nesting < MAX_NESTING,
            LimitExceeded,
            "branches and loops are nested past the limit of {MAX_NESTING}"
        );
        ensure!(
            (graph.inputs.iter()).all(|input| input.kind == InputKind::Parameter)
                && !(graph.nodes.iter())
                    .any(|node| node.op.callee().is_some() || matches!(node.op, Op::TableOp(_))),
            InvalidProgram,
            "a branch or a loop cannot refer to a name"
        );
        self.nesting = self.nesting.max(graph.nesting + 1);
        self.subgraphs.push(Arc::new(graph));
        Ok(Subgraph(self.subgraphs.len() - 1))
    }

    /// Moves the nodes from `first_node` on to a new subgraph, which captures the other values that
    /// they read. No node defines the `inputs`, which come before those. All `value_names` move too.
    pub fn enclose(
        &mut self,
        first_node: usize,
        inputs: &[Value],
        outputs: &[Value],
    ) -> Result<Closure> {
        let mut nested = Self::default();
        let mut inner = foldhash::HashMap::default();
        for &input in inputs {
            inner.insert(input, nested.add_input("", InputKind::Parameter));
        }
        let mut captured = Vec::new();
        let mut read = |nested: &mut Self, inner: &mut foldhash::HashMap<_, _>, outer| {
            *inner.entry(outer).or_insert_with(|| {
                captured.push(outer);
                nested.add_input("", InputKind::Parameter)
            })
        };
        for mut node in self.nodes.split_off(first_node) {
            (node.op).replace_operands(|outer| read(&mut nested, &mut inner, outer));
            for closure in node.op.closures_mut() {
                let moved = std::mem::take(&mut self.subgraphs[closure.graph.0]);
                closure.graph = nested.add_subgraph(Arc::unwrap_or_clone(moved))?;
            }
            for result in &mut node.results {
                let outer = std::mem::replace(result, nested.new_value(""));
                inner.insert(outer, *result);
            }
            nested.nodes.push(node);
        }
        for &outer in outputs {
            let value = read(&mut nested, &mut inner, outer);
            let name = String::new();
            nested.outputs.push(Output { name, value });
        }
        for mut each in std::mem::take(&mut self.value_names) {
            let own = inner.get(&each.value).copied();
            each.value = own.unwrap_or_else(|| nested.new_value(""));
            nested.value_names.push(each);
        }
        let graph = self.add_subgraph(nested)?;
        Ok(Closure { graph, captured })
    }

    pub fn subgraph(&self, Subgraph(index): Subgraph) -> &Self {
        &self.subgraphs[index]
    }

    /// Those that its own nodes run.
    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Self> {
        self.subgraphs.iter_mut().map(Arc::make_mut)
    }

    /// Refuses a control op whose subgraphs have other inputs or outputs than it needs.
    fn check_closures(&self, op: &Op) -> Result<()> {
        let check = |closure: &Closure, own_inputs: usize, outputs: usize| {
            let inputs = own_inputs + closure.captured.len();
            let fits =
                |graph: &Arc<Self>| graph.inputs.len() == inputs && graph.outputs.len() == outputs;
            ensure!(
                self.subgraphs.get(closure.graph.0).is_some_and(fits),
                InvalidProgram,
                "it needs a subgraph with {inputs} inputs and {outputs} outputs"
            );
            Ok(())
        };
        match op {
            Op::If(op) => {
                check(&op.then, 0, op.result_count)?;
                check(&op.otherwise, 0, op.result_count)
            }
            Op::Loop(each) => {
                let outputs = usize::from(each.condition.is_some()) + op.result_count();
                check(&each.body, 1 + each.carried.len(), outputs)
            }
            _ => Ok(()),
        }
    }

    /// Makes each output the replacement of its value. `replacements` is indexed by value.
    pub(crate) fn replace_outputs(&mut self, replacements: &[Value]) {
        for output in &mut self.outputs {
            output.value = replacements[output.value.index()];
        }
    }

    /// How many operands and results the nodes have, with those of its subgraphs. Planning takes
    /// time and memory in proportion.
    pub fn operand_count(&self) -> usize {
        let nested = self.subgraphs.iter().map(|graph| graph.operand_count());
        self.own_operand_count() + nested.sum::<usize>()
    }

    pub(crate) fn own_operand_count(&self) -> usize {
        let mut count = 0;
        for node in &self.nodes {
            node.op.for_each_operand(|_, _| count += 1);
            count += node.results.len();
        }
        count
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.inputs.shrink_to_fit();
        self.nodes.shrink_to_fit();
        self.outputs.shrink_to_fit();
        self.value_names.shrink_to_fit();
        self.names.shrink_to_fit();
        self.name_ends.shrink_to_fit();
    }

    /// Roughly the memory that it holds.
    pub fn size_bytes(&self) -> usize {
        let of_node = |node: &Node| {
            let label = node.provenance.label.as_ref();
            size_of::<Node>()
                + node.op.heap_bytes()
                + size_of_val(&*node.results)
                + label.map_or(0, |label| 2 * size_of::<usize>() + label.len())
        };
        let of_output = |output: &Output| size_of::<Output>() + output.name.len();
        let of_subgraph = |graph: &Arc<Self>| size_of::<Self>() + graph.size_bytes();
        let of_name = |each: &ValueName| each.name.len();
        size_of_val(&*self.inputs)
            + size_of_val(&*self.value_names)
            + self.value_names.iter().map(of_name).sum::<usize>()
            + self.subgraphs.iter().map(of_subgraph).sum::<usize>()
            + self.nodes.iter().map(of_node).sum::<usize>()
            + self.outputs.iter().map(of_output).sum::<usize>()
            + self.earlier_equals.capacity() * 3 * size_of::<Value>()
            + size_of_val(&*self.readers)
            + self.names.len()
            + size_of_val(&*self.name_ends)
    }
}

/// A line for each input, node and output. A node's subgraphs follow it, indented.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &Input { value, kind } in &self.inputs {
            let kind = match kind {
                InputKind::Parameter => "parameter",
                InputKind::Optional => "optional",
                InputKind::Resident => "resident",
            };
            match self.name_of(value) {
                // A subgraph takes its parameters by position.
                "" => writeln!(f, "{value} = {kind}")?,
                name => writeln!(f, "{value} = {kind} {name:?}")?,
            }
        }
        for Node { op, results, .. } in &self.nodes {
            let equal = results
                .first()
                .and_then(|first| self.earlier_equals.get(first));
            let note = equal.map_or(String::new(), |equal| format!("  # equals {equal}"));
            let results: Vec<_> = results.iter().map(Value::to_string).collect();
            match &results[..] {
                [] => writeln!(f, "{op}")?,
                _ => writeln!(f, "{} = {op}{note}", results.join(", "))?,
            }
            for closure in op.closures() {
                writeln!(f, "  #{}:", closure.graph.0)?;
                let text = self.subgraph(closure.graph).to_string();
                text.lines()
                    .try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        let mut outputs = self.outputs.iter();
        outputs.try_for_each(|Output { name, value }| writeln!(f, "result {name:?} = {value}"))
    }
}
