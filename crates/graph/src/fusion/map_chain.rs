//! Two maps in a row become one, whose expression has the first's nested in the second's.

use smallvec::SmallVec;
use tenside_core::kernel::{BinaryFn, Fusion, Kernel, MAX_FUSED_NODES, Map, Node, Scalar};
use tenside_core::tensor::DType;

use super::Rule;

pub(super) const RULE: Rule = Rule {
    fusion: Fusion::MapChain,
    matches: |producer, consumer| match (producer, consumer) {
        (Kernel::Map(first), Kernel::Map(second)) => may_nest(first, second),
        _ => false,
    },
    pays: |_, _| true,
    apply: |producer, consumer| match (producer, consumer) {
        (Kernel::Map(first), Kernel::Map(second)) => nest(*first, *second).into(),
        _ => unreachable!("the rule matched"),
    },
};

/// Storing the first map's result must not round it. Storing it as bool turns any non-zero value into
/// 1, which [`nest`] reproduces.
pub(super) fn may_nest(first: &Map, second: &Map) -> bool {
    let dtype = first.output.dtype;
    first.compute == second.compute
        && (dtype == first.compute.dtype() || dtype == DType::Bool)
        && first.output.shape() == second.output.shape()
        && first.expr.len() + second.expr.len() < MAX_FUSED_NODES
}

/// The second map, with the first's expression wherever it read the first's result.
pub(super) fn nest(first: Map, second: Map) -> Map {
    let mut expr = first.expr;
    let mut inputs = first.inputs;
    if first.output.dtype == DType::Bool {
        let value = expr.len() - 1;
        expr.push(Node::Constant(Scalar::Int(0)));
        expr.push(Node::Binary(BinaryFn::NotEqual, value, value + 1));
    }
    let first_result = expr.len() - 1;
    // Where each of the second map's nodes is in the new expression.
    let mut places = SmallVec::<[usize; MAX_FUSED_NODES]>::new();
    for &node in &second.expr {
        let moved = match node {
            Node::Input(nth) if second.inputs[nth].slot == first.output.slot => {
                places.push(first_result);
                continue;
            }
            Node::Input(nth) => {
                inputs.push(second.inputs[nth].clone());
                Node::Input(inputs.len() - 1)
            }
            Node::Constant(_) | Node::Position => node,
            Node::Unary(function, x) => Node::Unary(function, places[x]),
            Node::Binary(function, a, b) => Node::Binary(function, places[a], places[b]),
            Node::Select(test, a, b) => Node::Select(places[test], places[a], places[b]),
        };
        places.push(expr.len());
        expr.push(moved);
    }
    // The result must be the last node, even if the second map only passes an input on.
    expr.truncate(places[places.len() - 1] + 1);
    Map {
        expr,
        inputs,
        ..second
    }
}
