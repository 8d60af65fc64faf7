//! Removes the nodes that no output and no write depends on, and what subgraphs take or give in vain.

use std::sync::Arc;

use crate::graph::{Graph, Node};
use crate::ops::{Op, Subgraph};

pub fn remove_dead_code(graph: &mut Graph) {
    remove_dead_nodes(graph);
}

/// Gives whether each value is needed.
fn remove_dead_nodes(graph: &mut Graph) -> Vec<bool> {
    let mut is_needed = vec![false; graph.value_count()];
    for output in &graph.outputs {
        is_needed[output.value.index()] = true;
    }
    graph.nodes.reverse();
    graph.nodes.retain_mut(|node| {
        let is_live = matches!(node.op, Op::CheckSignature(_) | Op::Fail(_))
            || node.op.may_write()
            || node.results.iter().any(|value| is_needed[value.index()]);
        if is_live {
            if node.op.is_control() {
                trim_control(node, &mut graph.subgraphs, &is_needed);
            }
            (node.op).for_each_operand(|_, value| is_needed[value.index()] = true);
        }
        is_live
    });
    graph.nodes.reverse();
    remove_dead_subgraphs(graph);
    is_needed
}

/// Removes a control node's unused results, and then what its subgraphs need not capture. A loop's
/// carried values stay, since the next trip may read them.
fn trim_control(node: &mut Node, subgraphs: &mut [Arc<Graph>], is_needed: &[bool]) {
    let carried_count = match &node.op {
        Op::Loop(op) => op.carried.len(),
        _ => 0,
    };
    let optional = node.results[carried_count..].iter();
    let stays: Vec<_> = optional.map(|value| is_needed[value.index()]).collect();
    let mut results = node.results.to_vec();
    retain_last(&mut results, &stays);
    node.results = results.into();
    match &mut node.op {
        Op::If(op) => op.result_count = node.results.len(),
        Op::Loop(op) => retain_last(&mut op.gathered, &stays),
        _ => {}
    }
    for closure in node.op.closures_mut() {
        let nested = Arc::make_mut(&mut subgraphs[closure.graph.0]);
        retain_last(&mut nested.outputs, &stays);
        let is_needed = remove_dead_nodes(nested);
        let captures = nested.inputs[nested.inputs.len() - closure.captured.len()..].iter();
        let is_read: Vec<_> = captures.map(|x| is_needed[x.value.index()]).collect();
        retain_last(&mut nested.inputs, &is_read);
        retain_last(&mut closure.captured, &is_read);
    }
}

/// `stays` has a flag for each of the last items. Those before them all stay.
fn retain_last<T>(items: &mut Vec<T>, stays: &[bool]) {
    let first = std::iter::repeat_n(&true, items.len() - stays.len());
    let mut flags = first.chain(stays);
    items.retain(|_| flags.next() == Some(&true));
}

fn remove_dead_subgraphs(graph: &mut Graph) {
    let all = std::mem::take(&mut graph.subgraphs);
    for closure in graph.nodes.iter_mut().flat_map(|x| x.op.closures_mut()) {
        graph.subgraphs.push(all[closure.graph.0].clone());
        closure.graph = Subgraph(graph.subgraphs.len() - 1);
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::kernel::UnaryFn;

    use super::*;

    #[test]
    fn a_chain_that_reaches_no_output_goes_and_a_node_with_one_live_result_stays() {
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let unused = graph.unary(UnaryFn::Exp, x);
        graph.unary(UnaryFn::Sin, unused);
        let indices = graph.top_k(x, 2)[1];
        let mut graph = graph.returning(&[indices]);
        remove_dead_code(&mut graph);
        insta::assert_snapshot!(graph, @r#"
    %0 = parameter "x"
    %3, %4 = TopK(input=%0, k=2, axis=-1)
    result "y0" = %4
    "#);
    }
}
