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
