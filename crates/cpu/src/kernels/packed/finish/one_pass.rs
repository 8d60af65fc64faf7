//! Recognises the maps that can be applied to sums while they are in registers.

use tenside_core::kernel::{BinaryFn, Node, NodeId};

use super::{Input, constant};

/// `activation(sum + bias + residual)`
#[derive(Clone, Copy)]
pub(super) struct OnePass<'a> {
    /// If it is set and there is no bias, 0 is added.
    pub(super) adds_bias: bool,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) residual: Option<&'a [f32]>,
    pub(super) activation: Activation,
}

/// None of its numbers is NaN or -0.
#[derive(Clone, Copy)]
pub(super) enum Activation {
    None,
    /// As ReLU.
    AtLeast(f32),
    /// As ReLU6.
    Between(f32, f32),
    /// `x * clip(x * slope + offset, low, high)`, as hard swish.
    Gated([f32; 4]),
}

/// The two operands of a node, if it applies this function.
fn operands(expr: &[Node], node: NodeId, wanted: BinaryFn) -> Option<[NodeId; 2]> {
    match expr[node] {
        Node::Binary(function, a, b) if function == wanted => Some([a, b]),
        _ => None,
    }
}

/// The `x` and the `number` of a node that is `function(x, number)`.
fn with_number(expr: &[Node], node: NodeId, function: BinaryFn) -> Option<(NodeId, f32)> {
    let [x, other] = operands(expr, node, function)?;
    let Node::Constant(value) = expr[other] else {
        return None;
    };
    let number = constant(value);
    let is_ordinary = !number.is_nan() && number.to_bits() != (-0.0f32).to_bits();
    is_ordinary.then_some((x, number))
}

fn clipped(expr: &[Node], node: NodeId) -> Option<(NodeId, f32, f32)> {
    let (raised, high) = with_number(expr, node, BinaryFn::Minimum)?;
    let (x, low) = with_number(expr, raised, BinaryFn::Maximum)?;
    Some((x, low, high))
}

/// The activation that ends an expression, and the nodes that must all be its argument.
fn activation_of(expr: &[Node]) -> (Activation, [NodeId; 2]) {
    let last = expr.len() - 1;
    let gated = |[x, gate]: [NodeId; 2]| {
        let (shifted, low, high) = clipped(expr, gate)?;
        let (scaled, offset) = with_number(expr, shifted, BinaryFn::Add)?;
        let (same, slope) = with_number(expr, scaled, BinaryFn::Multiply)?;
        Some((Activation::Gated([slope, offset, low, high]), [x, same]))
    };
    if let Some((x, low, high)) = clipped(expr, last) {
        (Activation::Between(low, high), [x; 2])
    } else if let Some((x, low)) = with_number(expr, last, BinaryFn::Maximum) {
        (Activation::AtLeast(low), [x; 2])
    } else {
        let factors = operands(expr, last, BinaryFn::Multiply);
        let found = factors.and_then(|[a, b]| gated([a, b]).or(gated([b, a])));
        found.unwrap_or((Activation::None, [last; 2]))
    }
}

impl<'a> OnePass<'a> {
    pub(super) const COPY: Self = Self {
        adds_bias: false,
        bias: None,
        residual: None,
        activation: Activation::None,
    };

    pub(super) fn adding(bias: Option<&'a [f32]>) -> Self {
        Self {
            adds_bias: true,
            bias,
            ..Self::COPY
        }
    }

    /// Takes in a map of the biased sums, if that has the right form.
    pub(super) fn followed_by(self, expr: &[Node], inputs: &[Input<'a>]) -> Option<Self> {
        let input = |node: NodeId| match expr[node] {
            Node::Input(nth) => Some(&inputs[nth]),
            _ => None,
        };
        let is_sums = |node| matches!(input(node), Some(Input::Sums));
        let (activation, [x, same]) = activation_of(expr);
        let residual = if is_sums(x) && is_sums(same) {
            None
        } else {
            let terms = operands(expr, x, BinaryFn::Add).filter(|_| x == same)?;
            match terms.map(input) {
                [Some(Input::Sums), Some(&Input::Matrix(residual))]
                | [Some(&Input::Matrix(residual)), Some(Input::Sums)] => Some(residual),
                _ => return None,
            }
        };
        Some(Self {
            residual,
            activation,
            ..self
        })
    }
}
