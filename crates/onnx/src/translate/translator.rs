//! Translates nodes in order, and expands the model's own functions.

mod control;

use std::collections::{HashMap, HashSet};

use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_core::kernel::Provenance;
use tenside_formats::Quoted;

use super::refusals::{Refusals, node_name, op_name};
use super::scope::{Bound, Scope, for_each_read, nested_nodes};
use super::sequence_ops;
use crate::builder::{Builder, Tensor};
use crate::model::{self, Function};
use crate::node::Node;
use crate::ops::{self, Translation};

/// How deep calls of functions may be nested.
const MAX_DEPTH: usize = 32;
/// How many lists of nodes may be under way at once: graphs, functions, and the rests of those.
const MAX_OPEN_LISTS: usize = 64;
/// A longer node name is cut to this for a label.
const MAX_LABEL_BYTES: usize = 1024;

/// A function's domain, name and overload.
type FunctionKey<'m> = [&'m str; 3];

/// Translates all that follows a node, given its results, and gives the outputs of that.
type Rest<'m, 'r> = &'r dyn Fn(&mut Translator<'m, '_>, Vec<Bound>) -> Result<Vec<Bound>>;

pub(super) struct Translator<'m, 'b> {
    pub(super) builder: &'b Builder<'b>,
    pub(super) refusals: Refusals,
    /// How many nodes have been met, with functions expanded. One that is translated again counts
    /// again.
    pub(super) node_count: usize,
    max_nodes: usize,
    open_lists: usize,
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
            open_lists: 0,
            functions: functions.iter().map(keyed).collect(),
            searched: HashSet::new(),
        }
    }

    /// Gives what the `outputs` refer to, or what `rest` makes of that.
    pub(super) fn translate_nodes(
        &mut self,
        nodes: &'m [model::Node],
        outputs: &[&'m str],
        scope: Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Vec<Bound>> {
        ensure!(
            self.open_lists < MAX_OPEN_LISTS,
            LimitExceeded,
            "subgraphs, functions and branches that differ in rank are nested past the limit of \
             {MAX_OPEN_LISTS}"
        );
        self.open_lists += 1;
        let results = self.translate_in_order(nodes, outputs, scope, rest);
        self.open_lists -= 1;
        results
    }

    /// A name is dropped after its last use, which frees a weight that has been folded into another.
    fn translate_in_order(
        &mut self,
        nodes: &'m [model::Node],
        outputs: &[&'m str],
        mut scope: Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Vec<Bound>> {
        let mut last_uses = HashMap::new();
        for (index, node) in nodes.iter().enumerate() {
            for_each_read(node, &mut |name| last_uses.extend([(name, index)]));
        }
        last_uses.extend(outputs.iter().map(|&name| (name, nodes.len())));
        scope.names.retain(|name, _| last_uses.contains_key(name));
        for (index, node) in nodes.iter().enumerate() {
            let results = match self.translate_or_refuse(node, &scope, None) {
                // Each tensor needs one rank, so the nodes that follow go inside each branch.
                Err(error) if control::is_from_branches_that_differ(&error) => {
                    let later = |this: &mut Translator<'m, '_>, results: Vec<Bound>| {
                        let named = node.outputs.iter().map(String::as_str).zip(results);
                        this.translate_nodes(&nodes[index + 1..], outputs, scope.child(named), rest)
                    };
                    return self.translate_or_refuse(node, &scope, Some(&later));
                }
                results => results?,
            };
            for_each_read(node, &mut |name| {
                if last_uses[name] == index {
                    scope.names.remove(name);
                }
            });
            if scope.depth == 0 {
                let by_node = [(&node.name, true)].into_iter().zip(&results);
                let by_tensor = node.outputs.iter().map(|name| (name, false)).zip(&results);
                for ((name, is_of_node), result) in by_node.chain(by_tensor) {
                    if let Bound::Tensor(tensor) = result {
                        self.builder.note_name(name, tensor, is_of_node)?;
                    }
                }
            }
            let named = node.outputs.iter().map(String::as_str).zip(results);
            (scope.names).extend(named.filter(|(name, _)| last_uses.contains_key(name)));
        }
        let results = outputs.iter().map(|name| scope.get(name));
        self.go_on(results.collect::<Result<_>>()?, rest)
    }

    fn go_on(&mut self, results: Vec<Bound>, rest: Option<Rest<'m, '_>>) -> Result<Vec<Bound>> {
        match rest {
            Some(rest) => rest(self, results),
            None => Ok(results),
        }
    }

    /// A node that is not supported is noted, so that the rest of the model is looked at too.
    fn translate_or_refuse(
        &mut self,
        node: &'m model::Node,
        scope: &Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Vec<Bound>> {
        self.builder.cancel.check()?;
        self.node_count += 1;
        ensure!(
            self.node_count <= self.max_nodes,
            LimitExceeded,
            "with its functions expanded, the model has more than the limit of {} nodes",
            self.max_nodes
        );
        match self.translate_node(node, scope, rest) {
            Ok(Some(results)) => return Ok(results),
            Ok(None) => self.note_unknown_ops(node),
            Err(error)
                if error.reason == Reason::Unsupported
                    && !control::is_from_branches_that_differ(&error) =>
            {
                self.refusals.add_node(node, error.message);
            }
            Err(error) => {
                let name = Quoted(node_name(node));
                return Err(error.context(format!("the {} node {name}", op_name(node))));
            }
        }
        self.go_on(vec![Bound::Refused; node.outputs.len()], rest)
    }

    /// Gives `None` if the op is unknown, or an input depends on a node that was refused. Only a
    /// call or an `If` is given a `rest`.
    fn translate_node(
        &mut self,
        node: &'m model::Node,
        scope: &Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Option<Vec<Bound>>> {
        let inputs = node.inputs.iter().map(|name| scope.get(name));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        if let Some(function) = self.functions.get(&callee_of(node)) {
            return self.expand(function, node, inputs, scope, rest).map(Some);
        }
        if let Some(name) = structural_op(node) {
            return self.translate_structural(name, node, inputs, scope, rest);
        }
        if let ("Identity", [Bound::Sequence(_)]) = (&*node.op_type, &inputs[..]) {
            return Ok(Some(inputs));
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

    /// As [`Self::translate_node`], for an op that has subgraphs or works on sequences.
    fn translate_structural(
        &mut self,
        name: &'static str,
        node: &'m model::Node,
        mut inputs: Vec<Bound>,
        scope: &Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Option<Vec<Bound>>> {
        if inputs.iter().any(|input| matches!(input, Bound::Refused)) {
            return Ok(None);
        }
        let on_sequence = sequence_ops::OPS.iter().find(|(own, _)| *own == name);
        let mut sequence = None;
        if let (Some(_), Some(Bound::Sequence(first))) = (on_sequence, inputs.first()) {
            sequence = Some(first.clone());
            inputs[0] = Bound::Absent;
        }
        let carried = match name {
            "Loop" => inputs.split_off(inputs.len().min(2)),
            _ => Vec::new(),
        };
        let tensors = tensors_of(inputs)?.unwrap_or_default();
        let opset = ops::check_opset(&node.domain, scope.opset(&node.domain))?;
        self.begin_step(node, name);
        let view = Node::new(opset, tensors, &scope.attributes_of(node), &node.outputs);
        let results = match (name, on_sequence) {
            (_, Some((_, translate))) => {
                let result = translate(self.builder, &view, sequence.as_ref())?;
                view.check_all_read()?;
                Some(vec![result])
            }
            ("If", _) => self.translate_if(node, &view, scope, rest)?,
            ("Loop", _) => self.translate_loop(node, &view, carried, scope)?,
            ("FlexAttention", _) => self.translate_flex_attention(node, &view, scope)?,
            _ => self.translate_scan(node, &view, scope)?,
        };
        // What was refused in a subgraph has been noted.
        let refused = || self.go_on(vec![Bound::Refused; node.outputs.len()], rest);
        results.map_or_else(refused, Ok).map(Some)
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
        rest: Option<Rest<'m, '_>>,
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
        self.translate_nodes(&function.nodes, &outputs, scope, rest)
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
                None if ops::find(&node.domain, &node.op_type).is_none()
                    && structural_op(node).is_none() =>
                {
                    self.refusals.add_node(node, String::new());
                }
                _ => {}
            }
        }
    }
}

/// The op's name, if it has subgraphs or works on sequences.
fn structural_op(node: &model::Node) -> Option<&'static str> {
    if node.domain == "ai.onnx.preview" && node.op_type == "FlexAttention" {
        return Some("FlexAttention");
    }
    let on_sequences = sequence_ops::OPS.iter().map(|(name, _)| *name);
    let mut names = control::OPS.into_iter().chain(on_sequences);
    names.find(|name| node.domain.is_empty() && node.op_type == *name)
}

/// Gives `None` if one of them depends on a node that was refused.
fn tensors_of(inputs: Vec<Bound>) -> Result<Option<Vec<Option<Tensor>>>> {
    let tensor = |bound| match bound {
        Bound::Tensor(tensor) => Ok(Some(Some(tensor))),
        Bound::Sequence(_) => bail!(Unsupported, "it takes no sequence"),
        Bound::Absent => Ok(Some(None)),
        Bound::Unreadable(error) => Err(error),
        Bound::Refused => Ok(None),
    };
    inputs.into_iter().map(tensor).collect()
}
