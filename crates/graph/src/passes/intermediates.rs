//! Makes values inside a program into further outputs, from its callees, branches and loops too.
//!
//! The inliner looks for the wanted names in each graph that it copies. A name leads into one call at
//! most, so the work does not grow with the number of calls. Each branch and loop gets a further result
//! for each wanted value inside it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;
use tenside_core::error::{Result, error};
use tenside_core::kernel::Provenance;
use tenside_core::tensor::DType;

use super::remove_dead_code;
use crate::graph::{Graph, Input, InputKind, Node, Output};
use crate::ops::{Create, Op};
use crate::value::{Dim, Value};

/// Stands between a call and the name of a value in its callee.
const SEPARATOR: &str = "::";

/// The names to look for in one program, each with its places in the request's list.
#[derive(Default)]
pub(super) struct Wanted<'w>(HashMap<&'w str, SmallVec<[usize; 1]>>);

/// Values by their places in the request's list. `None` is a value that no node computes any more.
pub(super) type Found = BTreeMap<usize, Option<Value>>;

impl<'w> Wanted<'w> {
    pub(super) fn new(names: &'w [String]) -> Self {
        let mut wanted = Self::default();
        for (place, name) in names.iter().enumerate() {
            wanted.add(name, &[place]);
        }
        wanted
    }

    fn add(&mut self, name: &'w str, places: &[usize]) {
        self.0.entry(name).or_default().extend_from_slice(places);
    }

    /// What to look for in callees, by the index of the node that calls each. A callee's name means
    /// the last call of it.
    pub(super) fn in_callees(&self, graph: &Graph) -> HashMap<usize, Self> {
        let mut inner = HashMap::<_, Self>::default();
        if self.0.is_empty() {
            return inner;
        }
        let mut calls = HashMap::default();
        for (index, node) in graph.nodes.iter().enumerate() {
            if let Op::Call(call) = &node.op {
                calls.insert(call.program.to_string(), index);
                calls.extend((node.provenance.step).map(|(step, _)| (step.to_string(), index)));
            }
        }
        let Some(max_len) = calls.keys().map(String::len).max() else {
            return inner;
        };
        for (name, places) in &self.0 {
            let ends = name.match_indices(SEPARATOR).map(|(end, _)| end);
            let call = (ends.take_while(|&end| end <= max_len))
                .find_map(|end| Some((*calls.get(&name[..end])?, &name[end + SEPARATOR.len()..])));
            if let Some((index, rest)) = call {
                inner.entry(index).or_default().add(rest, places);
            }
        }
        inner
    }

    /// The wanted values of the graph itself.
    pub(super) fn find(&self, graph: &Graph) -> Found {
        let mut found = Found::new();
        if self.0.is_empty() {
            return found;
        }
        let defined = defined_values(graph);
        for (name, value) in names_in(graph).filter(|(name, _)| !name.is_empty()) {
            for &place in self.0.get(name).into_iter().flatten() {
                found.insert(place, defined.get(&value).copied());
            }
        }
        found
    }
}

/// Adds a later finding. One that no node computes does not hide an earlier one.
pub(super) fn note(found: &mut Found, place: usize, value: Option<Value>) {
    let noted = found.entry(place).or_default();
    *noted = value.or(*noted);
}

/// As [`remove_dead_code`], but keeps the graph's own values that have the `wanted` names.
pub fn remove_unwanted_code(graph: &mut Graph, wanted: &[String]) {
    let output_count = graph.outputs.len();
    for value in Wanted::new(wanted).find(graph).into_values().flatten() {
        add_output(graph, "", value);
    }
    remove_dead_code(graph);
    graph.outputs.truncate(output_count);
}

/// Appends an output for each of the request's names.
pub(super) fn add_outputs(flat: &mut Graph, names: &[String], found: &Found) -> Result<()> {
    for (place, name) in names.iter().enumerate() {
        let value = found.get(&place).ok_or_else(|| {
            error!(
                NameNotFound,
                "the program computes no value {name:?}; one inside a callee is named CALLEE{SEPARATOR}NAME, and must lead to one of the callee's results"
            )
        })?;
        let value = value.ok_or_else(|| {
            error!(
                NameNotFound,
                "the program computes no value {name:?}, since no result needs it or the import merged it into a later node; make it an output of the model's file"
            )
        })?;
        add_output(flat, name, value);
    }
    Ok(())
}

/// Where two values have one name, the later counts.
fn names_in(graph: &Graph) -> impl Iterator<Item = (&str, Value)> {
    // In a model a label will not do, since a node's last op need not be the one that gives its output.
    let steps = (graph.nodes.iter()).filter(|node| {
        node.location.model_device.is_none() && !matches!(node.op, Op::ReadNumber(_))
    });
    let labels = (steps.clone())
        .filter_map(|node| Some((node.provenance.label.as_deref()?, *node.results.first()?)));
    let parameters = (graph.inputs.iter()).filter(|input| input.kind != InputKind::Resident);
    let values = parameters.map(|input| input.value);
    let values = values.chain(steps.flat_map(|node| node.results.iter().copied()));
    let of_nodes = graph.value_names.iter().filter(|each| each.is_of_node);
    let of_tensors = graph.value_names.iter().filter(|each| !each.is_of_node);
    labels
        .chain(values.map(|value| (graph.name_of(value), value)))
        .chain(of_nodes.chain(of_tensors).map(|x| (&*x.name, x.value)))
        .chain(graph.outputs.iter().map(|x| (x.name.as_str(), x.value)))
}

fn defined_values(graph: &Graph) -> HashSet<Value> {
    let results = graph.nodes.iter().flat_map(|node| &node.results);
    let inputs = graph.inputs.iter().map(|input| &input.value);
    results.chain(inputs).copied().collect()
}

/// Passes what was found in each subgraph of a node, which will come next in the graph, out of that node.
pub(super) fn pass_out(
    graph: &mut Graph,
    node: &mut Node,
    inner: &[Found],
    found: &mut Found,
) -> Result<()> {
    for &place in BTreeSet::from_iter(inner.iter().flat_map(Found::keys)) {
        let values: Vec<_> = inner.iter().map(|each| *each.get(&place)?).collect();
        let is_computed = values.iter().any(Option::is_some);
        let result = is_computed.then(|| add_result(graph, node, &values));
        note(found, place, result.transpose()?);
    }
    Ok(())
}

/// Gives a control node a result that is a value of each of its subgraphs. A loop carries it, since its
/// shape may differ from one trip to the next.
fn add_result(graph: &mut Graph, node: &mut Node, values: &[Option<Value>]) -> Result<Value> {
    let result = graph.new_value("");
    for (closure, value) in node.op.closures().into_iter().zip(values) {
        let nested = Arc::make_mut(&mut graph.subgraphs[closure.graph.0]);
        let value = value.map_or_else(|| add_empty(nested), Ok)?;
        add_output(nested, "", value);
    }
    node.results.push(result);
    match &mut node.op {
        Op::If(op) => op.result_count += 1,
        Op::Loop(op) => {
            let nth = op.carried.len();
            op.carried.push(add_empty(graph)?);
            let body = Arc::make_mut(&mut graph.subgraphs[op.body.graph.0]);
            let unread = Input {
                value: body.new_value(""),
                kind: InputKind::Parameter,
            };
            body.inputs.insert(1 + nth, unread);
            // It goes before what the loop gathers.
            body.outputs[usize::from(op.condition.is_some()) + nth..].rotate_right(1);
            node.results[nth..].rotate_right(1);
        }
        _ => unreachable!("no other op has subgraphs"),
    }
    Ok(result)
}

/// What stands for a value in a branch that is not taken, or in a loop that makes no trip.
fn add_empty(graph: &mut Graph) -> Result<Value> {
    let empty = Create {
        dtype: Some(DType::F32),
        shape: vec![Dim::Fixed(0)],
        like: None,
        elements: None,
        fill: Some(0.into()),
    };
    graph.add_unnamed(empty, &Provenance::default())
}

fn add_output(graph: &mut Graph, name: &str, value: Value) {
    let name = name.into();
    graph.outputs.push(Output { name, value });
}
