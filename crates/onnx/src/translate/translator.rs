//! Translates nodes in order, and expands the model's own functions.

use std::collections::{HashMap, HashSet};

use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_core::kernel::Provenance;
use tenside_formats::Quoted;

use super::refusals::{Refusals, node_name, op_name};
use super::scope::{Bound, Scope, for_each_read, nested_nodes};
use crate::builder::{Builder, Tensor};
use crate::model::{self, Function};
use crate::node::Node;
use crate::ops::{self, Translation};

/// How deep calls of functions and subgraphs may be nested.
const MAX_DEPTH: usize = 32;
/// A longer node name is cut to this for a label.
const MAX_LABEL_BYTES: usize = 1024;

/// A function's domain, name and overload.
type FunctionKey<'m> = [&'m str; 3];

pub(super) struct Translator<'m, 'b> {
    pub(super) builder: &'b Builder<'b>,
    pub(super) refusals: Refusals,
    /// How many nodes have been met, with functions expanded.
    pub(super) node_count: usize,
    max_nodes: usize,
    functions: HashMap<FunctionKey<'m>, &'m Function>,
    /// The functions whose nodes have been looked through for unknown ops.
    searched: HashSet<FunctionKey<'m>>,
}

fn callee_of(node: &model::Node) -> FunctionKey<'_> {
    [&node.domain, &node.op_type, &node.overload]
}

impl<'m, 'b> Translator<'m, 'b> {
    pub(super) fn new(
        builder: &'b Builder<'b>,
        functions: &'m [Function],
        max_nodes: usize,
    ) -> Self {
        let keyed = |own: &'m Function| ([&*own.domain, &*own.name, &*own.overload], own);
        Self {
            builder,
            refusals: Refusals::default(),
            node_count: 0,
            max_nodes,
            functions: functions.iter().map(keyed).collect(),
            searched: HashSet::new(),
        }
    }

    /// Gives what the `outputs` refer to. A name is dropped after its last use, which frees a weight
    /// that has been folded into another.
    pub(super) fn translate_nodes(
        &mut self,
        nodes: &'m [model::Node],
        outputs: &[&'m str],
        mut scope: Scope<'m, '_>,
    ) -> Result<Vec<Bound>> {
        let mut last_uses = HashMap::new();
        for (index, node) in nodes.iter().enumerate() {
            for_each_read(node, &mut |name| last_uses.extend([(name, index)]));
        }
        last_uses.extend(outputs.iter().map(|&name| (name, nodes.len())));
        scope.names.retain(|name, _| last_uses.contains_key(name));
        for (index, node) in nodes.iter().enumerate() {
            let results = self.translate_or_refuse(node, &scope)?;
            for_each_read(node, &mut |name| {
                if last_uses[name] == index {
                    scope.names.remove(name);
                }
            });
            let named = node.outputs.iter().map(String::as_str).zip(results);
            (scope.names).extend(named.filter(|(name, _)| last_uses.contains_key(name)));
        }
        outputs.iter().map(|name| scope.get(name)).collect()
    }

    /// A node that is not supported is noted, so that the rest of the model is looked at too.
    fn translate_or_refuse(
        &mut self,
        node: &'m model::Node,
        scope: &Scope<'m, '_>,
    ) -> Result<Vec<Bound>> {
        self.builder.cancel.check()?;
        self.node_count += 1;
        ensure!(
            self.node_count <= self.max_nodes,
            LimitExceeded,
            "with its functions expanded, the model has more than the limit of {} nodes",
            self.max_nodes
        );
        match self.translate_node(node, scope) {
            Ok(Some(results)) => return Ok(results),
            Ok(None) => self.note_unknown_ops(node),
            Err(error) if error.reason == Reason::Unsupported => {
                self.refusals.add_node(node, error.message);
            }
            Err(error) => {
                let name = Quoted(node_name(node));
                return Err(error.context(format!("the {} node {name}", op_name(node))));
            }
        }
        Ok(vec![Bound::Refused; node.outputs.len()])
    }

    /// Gives `None` if the op is unknown, or an input depends on a node that was refused.
    fn translate_node(
        &mut self,
        node: &'m model::Node,
        scope: &Scope<'m, '_>,
    ) -> Result<Option<Vec<Bound>>> {
        let inputs = node.inputs.iter().map(|name| scope.get(name));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        if let Some(function) = self.functions.get(&callee_of(node)) {
            return self.expand(function, node, inputs, scope).map(Some);
        }
        let Some((name, translation)) = ops::find(&node.domain, &node.op_type) else {
            return Ok(None);
        };
        let Some(tensors) = tensors_of(inputs)? else {
            return Ok(None);
        };
        ensure!(
            ops::takes_four_bit_integers(name)
                || !tensors.iter().flatten().any(Tensor::is_four_bit),
            Unsupported,
            "it does not take 4-bit integers"
        );
        let opset = scope.opset(&node.domain);
        let opset = ops::check_opset(&node.domain, opset)?;
        self.begin_step(node, name);
        let view = Node::new(opset, tensors, &scope.attributes_of(node), &node.outputs);
        let results = match translation {
            Translation::One(translate) => vec![translate(self.builder, &view)?],
            Translation::Many(translate) => translate(self.builder, &view)?,
        };
        view.check_all_read()?;
        if let Some(index) = (results.len()..view.output_count()).find(|&index| view.wants(index)) {
            bail!(Unsupported, "output {index} is not supported");
        }
        Ok(Some(results.into_iter().map(Bound::Tensor).collect()))
    }

    fn begin_step(&self, node: &model::Node, op: &'static str) {
        let name = node_name(node);
        self.builder.begin_step(Provenance {
            step: Some((self.node_count - 1, op)),
            label: Some(name[..name.floor_char_boundary(MAX_LABEL_BYTES)].into()),
            call: None,
        });
    }

    fn expand(
        &mut self,
        function: &'m Function,
        call: &'m model::Node,
        inputs: Vec<Bound>,
        caller: &Scope<'m, '_>,
    ) -> Result<Vec<Bound>> {
        ensure!(
            caller.depth < MAX_DEPTH,
            LimitExceeded,
            "functions call themselves, or are nested past the limit of {MAX_DEPTH}"
        );
        ensure!(
            inputs.len() <= function.inputs.len() && call.outputs.len() <= function.outputs.len(),
            InvalidFile,
            "it has more inputs or outputs than the function"
        );
        let mut attributes = caller.attributes_of(call);
        for (name, _) in &attributes {
            ensure!(
                function.attributes.iter().any(|(own, _)| own == name),
                InvalidFile,
                "the function has no attribute {}",
                Quoted(name)
            );
        }
        let defaults = function.attributes.iter();
        attributes.extend(defaults.filter_map(|(name, own)| Some((&**name, own.as_ref()?))));
        let given = inputs.into_iter().chain(std::iter::repeat(Bound::Absent));
        let scope = Scope {
            parent: None,
            opsets: &function.opsets,
            call_attributes: &attributes,
            depth: caller.depth + 1,
            names: (function.inputs.iter().map(String::as_str).zip(given)).collect(),
        };
        let outputs: Vec<_> = function.outputs.iter().map(String::as_str).collect();
        self.translate_nodes(&function.nodes, &outputs, scope)
    }

    /// Looks through a node that cannot be translated, and all that it holds or calls.
    fn note_unknown_ops(&mut self, node: &'m model::Node) {
        let mut unvisited = vec![node];
        while let Some(node) = unvisited.pop() {
            unvisited.extend(nested_nodes(node));
            match self.functions.get(&callee_of(node)) {
                Some(function) if self.searched.insert(callee_of(node)) => {
                    unvisited.extend(&function.nodes);
                }
                None if ops::find(&node.domain, &node.op_type).is_none() => {
                    self.refusals.add_node(node, String::new());
                }
                _ => {}
            }
        }
    }
}

/// Gives `None` if one of them depends on a node that was refused.
fn tensors_of(inputs: Vec<Bound>) -> Result<Option<Vec<Option<Tensor>>>> {
    let tensor = |bound| match bound {
        Bound::Tensor(tensor) => Ok(Some(Some(tensor))),
        Bound::Absent => Ok(Some(None)),
        Bound::Unreadable(error) => Err(error),
        Bound::Refused => Ok(None),
    };
    inputs.into_iter().map(tensor).collect()
}
