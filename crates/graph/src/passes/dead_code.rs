//! Removes the nodes that no output depends on.

use crate::graph::Graph;
use crate::ops::Op;

pub fn remove_dead_code(graph: &mut Graph) {
    let mut is_needed = vec![false; graph.value_count()];
    for output in &graph.outputs {
        is_needed[output.value.index()] = true;
    }
    graph.nodes.reverse();
    graph.nodes.retain(|node| {
        let is_live = matches!(node.op, Op::CheckSignature(_))
            || node.results.iter().any(|value| is_needed[value.index()]);
        if is_live {
            (node.op).for_each_operand(|_, value| is_needed[value.index()] = true);
        }
        is_live
    });
    graph.nodes.reverse();
}
