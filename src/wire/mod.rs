//! The front end for steps: from their messages, which name their operands, to a graph.

mod fields;
mod literal;
mod ops;
mod raw_input;
mod signature;
mod size;
mod tables;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::Provenance;
use tenside_graph::ops::Op;
use tenside_graph::{Graph, InputKind, Output, Value};

pub(crate) use self::literal::{GivenTensor, read_tensor};
pub(crate) use self::size::{BYTES_PER_ITEM, COST_PER_ITEM, count_items};
pub(crate) use self::tables::{describe_columns, read_schema};
use crate::proto::{Step, TensorType};

const MAX_LABEL_BYTES: usize = 1024;

/// Its graph's first inputs are the parameters. A name that is neither a parameter nor the output of
/// an earlier step becomes a resident input.
pub(crate) struct GraphBuilder {
    graph: Graph,
    /// What each name refers to at this point of the program.
    scope: HashMap<String, Value>,
    /// The step that is being added.
    provenance: Provenance,
}

impl GraphBuilder {
    /// The parameters have no repeats.
    pub(crate) fn new(
        parameters: impl Iterator<Item = String>,
        types: &BTreeMap<String, TensorType>,
    ) -> Result<Self> {
        let mut builder = Self {
            graph: Graph::default(),
            scope: HashMap::new(),
            provenance: Provenance::default(),
        };
        for name in parameters {
            let value = builder.graph.add_input(&name, InputKind::Parameter);
            builder.scope.insert(name, value);
        }
        if !types.is_empty() {
            let signature = signature::check_of(types, &builder.scope)?;
            let size_names = signature.size_names.iter().map(|name| name.to_string());
            builder.define(size_names.collect(), signature.clone().into())?;
            for parameter in &signature.parameters {
                if let Some(reshape) = signature::to_declared_rank(parameter) {
                    builder.define(vec![parameter.name.to_string()], reshape)?;
                }
            }
        }
        Ok(builder)
    }

    pub(crate) fn add_steps(&mut self, steps: Vec<Step>) -> Result<()> {
        self.scope.reserve(steps.len());
        self.graph.reserve(steps.len());
        for (index, Step { outputs, label, op }) in steps.into_iter().enumerate() {
            let op = op.ok_or_else(|| {
                error!(
                    InvalidProgram,
                    "step {index} has no op, or one that this server does not know"
                )
            })?;
            ensure!(
                label.len() <= MAX_LABEL_BYTES,
                LimitExceeded,
                "the label of step {index} is past the limit of {MAX_LABEL_BYTES} bytes"
            );
            self.provenance = Provenance {
                step: Some((index, op.name())),
                label: (!label.is_empty()).then(|| label.into()),
                call: None,
            };
            let typed = self.typed_op(op, outputs.len());
            let added = typed.and_then(|op| self.define(outputs, op));
            added.map_err(|error| self.provenance.locate(error))?;
        }
        Ok(())
    }

    /// Adds a node, and has the names refer to its results from here on.
    fn define(&mut self, names: Vec<String>, op: Op) -> Result<()> {
        let results = self.graph.add(op, &names, &self.provenance)?;
        let named = names.into_iter().zip(results.iter().copied());
        self.scope
            .extend(named.filter(|(name, _)| !name.is_empty()));
        Ok(())
    }

    fn look_up(&mut self, name: String) -> Value {
        let add = |name: &String| self.graph.add_input(name, InputKind::Resident);
        *self.scope.entry(name).or_insert_with_key(add)
    }

    pub(crate) fn finish(mut self, outputs: impl Iterator<Item = String>) -> Graph {
        for name in outputs {
            let known = self.scope.get(&name).copied();
            let value = known.unwrap_or_else(|| self.look_up(name.clone()));
            self.graph.outputs.push(Output { name, value });
        }
        self.graph
    }
}

/// The names of the programs that a graph calls or takes a tokenizer from, each once.
pub(crate) fn callees_of(graph: &Graph) -> Vec<Arc<str>> {
    let callees = graph.nodes().iter().filter_map(|node| node.op.callee());
    let mut names: Vec<_> = callees.cloned().collect();
    names.sort_unstable();
    names.dedup();
    names
}
