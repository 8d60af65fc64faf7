//! Goes through a graph's nodes once, and lets rules replace each by what it looks back on.

use std::collections::HashMap;

use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, UnaryFn};
use tenside_graph::Value;
use tenside_graph::ops::{Arithmetic, Op, Term, Unary};

use crate::builder::{Builder, Tensor};

/// Given an op and its one result, gives a tensor with the same elements that is cheaper to compute.
/// The nodes that nothing reads any more are removed afterwards.
pub(super) type Rule = fn(&Rewriter, &Op, &Tensor) -> Result<Option<Tensor>>;

/// Leaves a rule, with no replacement, unless a value matches a pattern.
macro_rules! want {
    ($pattern:pat = $value:expr) => {
        let $pattern = $value else { return Ok(None) };
    };
    ($condition:expr) => {
        if !$condition {
            return Ok(None);
        }
    };
}

pub(super) use want;

pub(super) struct Rewriter<'r, 'b> {
    pub(super) builder: &'r Builder<'b>,
    /// The index of each value's node, among those that have been put back.
    producers: HashMap<Value, usize>,
    /// For each value that an output depends on, how many operands and outputs read its elements.
    readers: HashMap<Value, usize>,
    /// How many of the graph's nodes `producers` covers.
    indexed: usize,
}

/// Rewrites the nodes from `first_node` on, of whose results only the `outputs` are read later. For
/// each node, the first rule that gives a replacement is used. Gives the replacements.
pub(super) fn rewrite(
    builder: &Builder,
    rules: &[Rule],
    first_node: usize,
    outputs: &[Value],
) -> Result<HashMap<Value, Value>> {
    let mut rewriter = Rewriter {
        builder,
        producers: HashMap::new(),
        readers: HashMap::new(),
        indexed: first_node,
    };
    // Dead nodes stay for now, since a shape that a rule uses may come from one.
    rewriter.count_readers(outputs);
    let mut replacements = HashMap::new();
    let nodes = builder.state().graph.take_nodes_from(first_node);
    for mut node in nodes {
        builder.cancel.check()?;
        (node.op).replace_operands(|value| *replacements.get(&value).unwrap_or(&value));
        builder.begin_step(node.provenance.clone());
        if let [old] = node.results[..]
            && let Some(&readers) = rewriter.readers.get(&old)
            && let Some(new) =
                builder.without_computed_sizes(|| rewriter.apply(rules, &node.op, old))?
        {
            replacements.insert(old, new);
            *rewriter.readers.entry(new).or_default() += readers;
        } else {
            builder.state().graph.push(node);
        }
        rewriter.index_new_nodes();
    }
    Ok(replacements)
}

impl Rewriter<'_, '_> {
    fn count_readers(&mut self, outputs: &[Value]) {
        let graph = &self.builder.state().graph;
        let readers = &mut self.readers;
        for &output in outputs {
            *readers.entry(output).or_default() += 1;
        }
        for node in graph.nodes()[self.indexed..].iter().rev() {
            if node.results.iter().any(|value| readers.contains_key(value)) {
                let reads_elements = usize::from(!matches!(node.op, Op::SizeOf(_)));
                let count = |_, value| *readers.entry(value).or_default() += reads_elements;
                node.op.for_each_operand(count);
            }
        }
    }

    fn index_new_nodes(&mut self) {
        let graph = &self.builder.state().graph;
        for (index, node) in graph.nodes().iter().enumerate().skip(self.indexed) {
            (self.producers).extend(node.results.iter().map(|&value| (value, index)));
        }
        self.indexed = graph.nodes().len();
    }

    fn apply(&self, rules: &[Rule], op: &Op, result: Value) -> Result<Option<Value>> {
        want!(Some(result) = self.tensor(result));
        for rule in rules {
            if let Some(new) = rule(self, op, &result)? {
                return self.builder.place(self.builder.value(&new)?).map(Some);
            }
        }
        Ok(None)
    }

    /// Gives `None` for a size.
    pub(super) fn tensor(&self, value: Value) -> Option<Tensor> {
        if let Some(Op::Constant(constant)) = self.producer(value) {
            return Some(Tensor::from_constant(constant.tensor));
        }
        let known = self.builder.state().types.get(&value)?.clone();
        Some(Tensor::from_value(value, known.dtype, known.shape))
    }

    pub(super) fn constant(&self, value: Value) -> Option<Tensor> {
        self.tensor(value).filter(|x| x.as_constant().is_some())
    }

    pub(super) fn producer(&self, value: Value) -> Option<Op> {
        let index = *self.producers.get(&value)?;
        Some(self.builder.state().graph.nodes()[index].op.clone())
    }

    /// The `x` of a value that is `wanted(x)`.
    pub(super) fn input_of(&self, value: Value, wanted: UnaryFn) -> Option<Value> {
        match self.producer(value)? {
            Op::Unary(Unary { function, input }) if function == wanted => Some(input),
            _ => None,
        }
    }

    /// The op that computes a value, if only one operand reads that.
    pub(super) fn sole_producer(&self, value: Value) -> Option<Op> {
        let is_sole = self.readers.get(&value).is_none_or(|&count| count == 1);
        self.producer(value).filter(|_| is_sole)
    }

    /// Takes the tensor out of a constant that only one operand reads, so that it is freed with the
    /// result. The node that reads it must be replaced.
    pub(super) fn take_constant(&self, value: Value) -> Result<Option<Tensor>> {
        want!(Some(Op::Constant(constant)) = self.sole_producer(value));
        let taken = Tensor::from_constant(constant.tensor);
        // A view that takes no memory stands in, since the old nodes may still give sizes.
        let zero = self.builder.scalar(taken.dtype(), 0)?;
        let stand_in = self.builder.broadcast_to(&zero, taken.shape())?;
        if let Some(tensor) = stand_in.as_constant().cloned() {
            let graph = &mut self.builder.state().graph;
            *graph.op_mut(self.producers[&value]) = tenside_graph::ops::Constant { tensor }.into();
        }
        Ok(Some(taken))
    }
}

/// The operands of an op, if it is this function of two values.
pub(super) fn values_of(op: &Op, wanted: BinaryFn) -> Option<[Value; 2]> {
    match *op {
        Op::Arithmetic(Arithmetic {
            function,
            a: Term::Value(a),
            b: Term::Value(b),
        }) if function == wanted => Some([a, b]),
        _ => None,
    }
}

/// The value and the number, if an op is `value + number`.
pub(super) fn shifted(op: &Op) -> Option<(Value, f64)> {
    match *op {
        Op::Arithmetic(Arithmetic {
            function: BinaryFn::Add,
            a,
            b,
        }) => value_and_number(a, b).or(value_and_number(b, a)),
        _ => None,
    }
}

/// The value and the factor, if an op multiplies or divides a value by a number.
pub(super) fn scaled(op: &Op) -> Option<(Value, f64)> {
    let Op::Arithmetic(Arithmetic { function, a, b }) = *op else {
        return None;
    };
    match function {
        BinaryFn::Multiply => value_and_number(a, b).or(value_and_number(b, a)),
        BinaryFn::Divide => value_and_number(a, b).map(|(value, by)| (value, by.recip())),
        _ => None,
    }
}

fn value_and_number(a: Term, b: Term) -> Option<(Value, f64)> {
    match (a, b) {
        (Term::Value(value), Term::Scalar(number)) => Some((value, number.to_f64())),
        _ => None,
    }
}

/// Both orders of two operands.
pub(super) fn either_order([a, b]: [Value; 2]) -> [[Value; 2]; 2] {
    [[a, b], [b, a]]
}
