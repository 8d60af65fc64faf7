//! The ops that take or give a sequence, or that ask whether there is a value.

use tenside_core::error::{Result, bail};
use tenside_core::tensor::DType;

use super::scope::Bound;
use super::sequence::Sequence;
use crate::builder::Builder;
use crate::node::Node;

/// The sequence is the node's first input, if that is one.
pub(super) type SequenceOp = fn(&Builder, &Node, Option<&Sequence>) -> Result<Bound>;

pub(super) const OPS: &[(&str, SequenceOp)] = &[
    ("SequenceEmpty", |_, node, _| {
        node.has_no_effect("dtype");
        Ok(Bound::Sequence(Sequence::default()))
    }),
    ("SequenceConstruct", |b, node, _| {
        Sequence::of(b, node.inputs()?).map(Bound::Sequence)
    }),
    ("SplitToSequence", |b, node, _| {
        Sequence::split(b, node).map(Bound::Sequence)
    }),
    ("SequenceInsert", |b, node, first| {
        let longer = given(first)?.insert(b, node.input(1)?, node.optional(2));
        longer.map(Bound::Sequence)
    }),
    ("SequenceErase", |b, node, first| {
        let shorter = given(first)?.erase(b, node.optional(1));
        shorter.map(Bound::Sequence)
    }),
    ("SequenceAt", |b, node, first| {
        given(first)?.at(b, node.input(1)?).map(Bound::Tensor)
    }),
    ("SequenceLength", |b, _, first| {
        given(first)?.len(b).map(Bound::Tensor)
    }),
    ("ConcatFromSequence", |b, node, first| {
        let axis = node.required("axis", Node::int)?;
        let joined = given(first)?.joined(b, axis, node.flag("new_axis", false)?);
        joined.map(Bound::Tensor)
    }),
    ("OptionalHasElement", |b, node, first| {
        let is_there = first.is_some() || node.optional(0).is_some();
        (b.scalar(DType::Bool, i64::from(is_there))).map(Bound::Tensor)
    }),
    ("OptionalGetElement", |_, node, first| match first {
        Some(sequence) => Ok(Bound::Sequence(sequence.clone())),
        None => node.input(0).cloned().map(Bound::Tensor),
    }),
];

fn given(first: Option<&Sequence>) -> Result<&Sequence> {
    match first {
        Some(sequence) => Ok(sequence),
        None => bail!(InvalidFile, "input 0 must be a sequence"),
    }
}
