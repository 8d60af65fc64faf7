//! Where several nodes apply one op to the same operands, keeps the first for all of them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::graph::Graph;
use crate::ops::{Copy, Create, Op};
use crate::value::Value;

pub fn merge_common_subexpressions(graph: &mut Graph) {
    let mut replacements: Vec<_> = (0..graph.value_count() as u32).map(Value).collect();
    let mut results_by_text = HashMap::new();
    graph.nodes.retain_mut(|node| {
        (node.op).replace_operands(|value| replacements[value.index()]);
        if !may_merge(&node.op) {
            return true;
        }
        match results_by_text.entry(node.op.to_string()) {
            Entry::Vacant(first) => {
                first.insert(node.results.clone());
                true
            }
            Entry::Occupied(first) => {
                for (own, &earlier) in node.results.iter().zip(first.get()) {
                    replacements[own.index()] = earlier;
                }
                false
            }
        }
    });
    graph.replace_outputs(&replacements);
}

fn may_merge(op: &Op) -> bool {
    match op {
        // Its text does not say what its elements are.
        Op::Create(Create {
            elements: Some(elements),
            ..
        }) => elements.is_printed_whole(),
        // It promises storage of its own.
        Op::Copy(Copy {
            unless_contiguous, ..
        }) => *unless_contiguous,
        _ => true,
    }
}
