//! Puts each node after those whose outputs it reads, and checks that each name is defined once.

use std::collections::{HashMap, HashSet};

use tenside_core::error::{Result, bail, ensure};
use tenside_formats::{Charge, Quoted};

use super::options::ReadOptions;
use crate::model::{Attribute, Graph, Model, Node};

/// For a name's entry in a hash table, which may have just doubled.
const NAME_ENTRY_BYTES: usize = 96;
/// For a node's entries in the lists of captures, producers and positions, and on the stack.
const NODE_ENTRY_BYTES: usize = 160;
const NODES_BETWEEN_CANCEL_CHECKS: usize = 1024;

/// The names that a graph reads but does not define, each once.
type Captures = Vec<String>;

pub(super) fn sort_model(model: &mut Model, options: &ReadOptions) -> Result<()> {
    let mut sorter = Sorter {
        options,
        charge: Charge::new(options.budget),
    };
    let captures = sorter.graph(&mut model.graph)?;
    refuse_captures(&captures, &model.graph.nodes)?;
    for function in &mut model.functions {
        let mut sort = || {
            let defaults = function.attributes.iter_mut();
            for default in defaults.filter_map(|(_, default)| default.as_mut()) {
                if let Attribute::Graph(graph) = default {
                    sorter.graph(graph)?;
                }
            }
            let inputs = sorter.distinct(function.inputs.iter(), "inputs")?;
            let captures = sorter.nodes(&mut function.nodes, inputs, &[])?;
            refuse_captures(&captures, &function.nodes)
        };
        sort().map_err(|error| error.context(format!("function {}", Quoted(&function.name))))?;
    }
    Ok(())
}

/// A node in a message. Many have no name, and then their first output identifies them.
pub(super) fn describe(node: &Node) -> String {
    let op_type = Quoted(&node.op_type);
    match node.outputs.first() {
        Some(output) if node.name.is_empty() => {
            format!("the {op_type} node that gives {}", Quoted(output))
        }
        _ => format!("the {op_type} node {}", Quoted(&node.name)),
    }
}

fn refuse_captures(captures: &Captures, nodes: &[Node]) -> Result<()> {
    let Some(name) = captures.first() else {
        return Ok(());
    };
    match nodes.iter().find(|node| node.inputs.contains(name)) {
        Some(node) => bail!(
            InvalidFile,
            "{} reads {}, which nothing defines",
            describe(node),
            Quoted(name)
        ),
        None => bail!(
            InvalidFile,
            "nothing defines {}, which is an output or is read by a subgraph",
            Quoted(name)
        ),
    }
}

struct Sorter<'a> {
    options: &'a ReadOptions<'a>,
    charge: Charge,
}

/// Each name that a graph defines, with its node unless it is an input or an initializer.
type Definitions<'n> = HashMap<&'n str, Option<usize>>;

impl Sorter<'_> {
    fn graph(&mut self, graph: &mut Graph) -> Result<Captures> {
        let inputs = graph.inputs.iter().map(|input| &input.name);
        let initializers = graph.initializers.iter().map(|(name, _)| name);
        // An initializer may be an input's default.
        let mut given = self.distinct(initializers, "initializers")?;
        given.extend(self.distinct(inputs, "inputs")?);
        let outputs: Vec<_> = graph.outputs.iter().map(|output| &output.name).collect();
        self.nodes(&mut graph.nodes, given, &outputs)
    }

    fn distinct<'n>(
        &mut self,
        names: impl Iterator<Item = &'n String>,
        kind: &str,
    ) -> Result<Definitions<'n>> {
        let mut definitions = Definitions::new();
        for name in names.filter(|name| !name.is_empty()) {
            self.charge.add(NAME_ENTRY_BYTES)?;
            ensure!(
                definitions.insert(name, None).is_none(),
                InvalidFile,
                "the name {} is defined twice, by two {kind}",
                Quoted(name)
            );
        }
        Ok(definitions)
    }

    /// Sorts the graphs in a node's attributes.
    fn subgraphs(&mut self, node: &mut Node) -> Result<Captures> {
        let mut captures = Captures::new();
        for (_, attribute) in &mut node.attributes {
            if let Attribute::Graph(graph) = attribute {
                captures.append(&mut self.graph(graph)?);
            }
        }
        Ok(captures)
    }

    fn nodes(
        &mut self,
        nodes: &mut [Node],
        given: Definitions,
        outputs: &[&String],
    ) -> Result<Captures> {
        self.charge.add(NODE_ENTRY_BYTES * nodes.len())?;
        let inner = nodes.iter_mut().map(|node| self.subgraphs(node));
        let inner: Vec<_> = inner.collect::<Result<_>>()?;
        let definitions = self.define_outputs(nodes, given)?;

        let mut captures = Captures::new();
        let mut captured = HashSet::new();
        let mut producers = vec![Vec::new(); nodes.len()];
        let node_reads = nodes.iter().zip(&inner).enumerate();
        let node_reads = node_reads.flat_map(|(index, (node, inner))| {
            let names = node.inputs.iter().chain(inner);
            names.map(move |name| (Some(index), name))
        });
        let reads = node_reads.chain(outputs.iter().map(|&name| (None, name)));
        for (reader, name) in reads.filter(|(_, name)| !name.is_empty()) {
            match (definitions.get(name.as_str()), reader) {
                (Some(&Some(producer)), Some(reader)) => {
                    self.charge.push(&mut producers[reader], producer)?;
                }
                (None, _) if captured.insert(name) => {
                    self.charge.add(2 * NAME_ENTRY_BYTES + name.len())?;
                    captures.push(name.clone());
                }
                _ => {}
            }
        }
        self.options.cancel.check()?;
        match positions(&producers) {
            Ok(positions) => permute(nodes, positions),
            Err(index) => bail!(
                InvalidFile,
                "the graph has a cycle through {}",
                describe(&nodes[index])
            ),
        }
        Ok(captures)
    }

    fn define_outputs<'n>(
        &mut self,
        nodes: &'n [Node],
        mut definitions: Definitions<'n>,
    ) -> Result<Definitions<'n>> {
        for (index, node) in nodes.iter().enumerate() {
            if index.is_multiple_of(NODES_BETWEEN_CANCEL_CHECKS) {
                self.options.cancel.check()?;
            }
            for name in node.outputs.iter().filter(|name| !name.is_empty()) {
                self.charge.add(NAME_ENTRY_BYTES)?;
                ensure!(
                    definitions.insert(name, Some(index)).is_none(),
                    InvalidFile,
                    "the name {} is defined twice, the second time by {}",
                    Quoted(name),
                    describe(node)
                );
            }
        }
        Ok(definitions)
    }
}

/// Where each node goes, or else a node on a cycle. Nodes that are in order keep their positions.
fn positions(producers: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    const UNSEEN: usize = usize::MAX;
    const ON_STACK: usize = usize::MAX - 1;
    let mut positions = vec![UNSEEN; producers.len()];
    let mut placed = 0;
    let mut stack = Vec::new();
    for start in 0..producers.len() {
        if positions[start] == UNSEEN {
            positions[start] = ON_STACK;
            stack.push((start, producers[start].iter()));
        }
        while let Some((node, unvisited)) = stack.last_mut() {
            match unvisited.next().map(|&next| (next, positions[next])) {
                Some((next, ON_STACK)) => return Err(next),
                Some((next, UNSEEN)) => {
                    positions[next] = ON_STACK;
                    stack.push((next, producers[next].iter()));
                }
                Some(_) => {}
                None => {
                    positions[*node] = placed;
                    placed += 1;
                    stack.pop();
                }
            }
        }
    }
    Ok(positions)
}

/// Each swap puts one node in its place.
fn permute(nodes: &mut [Node], mut positions: Vec<usize>) {
    for index in 0..nodes.len() {
        while positions[index] != index {
            let target = positions[index];
            nodes.swap(index, target);
            positions.swap(index, target);
        }
    }
}
