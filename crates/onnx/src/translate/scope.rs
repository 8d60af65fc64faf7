//! What each name refers to at one point of a graph or a function.

use std::collections::HashMap;

use tenside_core::error::{Error, Result, error};
use tenside_formats::Quoted;

use super::sequence::Sequence;
use crate::builder::Tensor;
use crate::model::{Attribute, Node, Opset};

/// What a name refers to.
#[derive(Clone)]
pub(super) enum Bound {
    Tensor(Tensor),
    Sequence(Sequence),
    /// An optional input that a function's caller left out.
    Absent,
    /// A constant of an element type that is not supported. A node that reads it is refused.
    Unreadable(Error),
    /// It depends on a node that was refused.
    Refused,
}

pub(super) struct Scope<'m, 'p> {
    /// A subgraph sees the names of the graphs around it.
    pub(super) parent: Option<&'p Scope<'m, 'p>>,
    pub(super) opsets: &'m [Opset],
    /// In a function, the attributes of its call, with its defaults.
    pub(super) call_attributes: &'p [(&'m str, &'m Attribute)],
    /// How many calls it is inside.
    pub(super) depth: usize,
    pub(super) names: HashMap<&'m str, Bound>,
}

impl<'m> Scope<'m, '_> {
    /// A scope that has these names, and sees all of this one's.
    pub(super) fn child(&self, names: impl IntoIterator<Item = (&'m str, Bound)>) -> Scope<'m, '_> {
        Scope {
            parent: Some(self),
            names: names.into_iter().collect(),
            ..*self
        }
    }

    pub(super) fn get(&self, name: &str) -> Result<Bound> {
        match (self.names.get(name), self.parent) {
            _ if name.is_empty() => Ok(Bound::Absent),
            (Some(bound), _) => Ok(bound.clone()),
            (None, Some(parent)) => parent.get(name),
            (None, None) => Err(error!(InvalidFile, "nothing defines {}", Quoted(name))),
        }
    }

    pub(super) fn opset(&self, domain: &str) -> Option<i64> {
        let mut opsets = self.opsets.iter();
        Some(opsets.find(|opset| opset.domain == domain)?.version)
    }

    /// A node's attributes, with those of the function's call in place of references to them.
    pub(super) fn attributes_of(&self, node: &'m Node) -> Vec<(&'m str, &'m Attribute)> {
        let resolve = |(name, attribute): &'m (String, Attribute)| match attribute {
            Attribute::Reference(target) => {
                let mut given = self.call_attributes.iter();
                Some((name.as_str(), given.find(|(own, _)| own == target)?.1))
            }
            _ => Some((name.as_str(), attribute)),
        };
        node.attributes.iter().filter_map(resolve).collect()
    }
}

/// The nodes of a node's subgraphs.
pub(super) fn nested_nodes(node: &Node) -> impl Iterator<Item = &Node> {
    subgraphs(node).flat_map(|graph| &graph.nodes)
}

pub(super) fn subgraphs(node: &Node) -> impl Iterator<Item = &crate::model::Graph> {
    (node.attributes.iter()).filter_map(|(_, attribute)| match attribute {
        Attribute::Graph(graph) => Some(&**graph),
        _ => None,
    })
}

/// Calls `visit` with each name that a node reads, also through its subgraphs.
pub(super) fn for_each_read<'m>(node: &'m Node, visit: &mut dyn FnMut(&'m str)) {
    node.inputs.iter().for_each(|name| visit(name));
    for graph in subgraphs(node) {
        graph.outputs.iter().for_each(|output| visit(&output.name));
        (graph.nodes.iter()).for_each(|node| for_each_read(node, visit));
    }
}
