//! Recognises GELU and SiLU in products, however their factors are grouped.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, UnaryFn};
use tenside_graph::Value;
use tenside_graph::ops::{Op, Unary};

use super::rewriter::{Rewriter, either_order, scaled, shifted, values_of, want};
use crate::builder::Tensor;

/// How far a constant may be from the exact one, which allows for its rounding to f32.
const CONSTANT_TOLERANCE: f64 = 3e-7;
const GELU_CUBIC_FACTOR: f64 = 0.044715;
/// How many multiplications deep a product is looked into.
const MAX_PRODUCT_DEPTH: usize = 3;

fn is_near(number: f64, exact: f64) -> bool {
    (number / exact - 1.0).abs() <= CONSTANT_TOLERANCE
}

struct Product {
    number: f64,
    values: Vec<Value>,
}

impl Product {
    fn of(graph: &Rewriter, op: &Op) -> Option<Self> {
        let mut product = Self {
            number: 1.0,
            values: Vec::new(),
        };
        product.include(graph, op, 1).then_some(product)
    }

    /// Gives whether the op is a multiplication.
    fn include(&mut self, graph: &Rewriter, op: &Op, depth: usize) -> bool {
        let factors = match (scaled(op), values_of(op, BinaryFn::Multiply)) {
            (Some((value, number)), _) => {
                self.number *= number;
                vec![value]
            }
            (None, Some(both)) => both.to_vec(),
            (None, None) => return false,
        };
        for value in factors {
            let inner = graph.sole_producer(value);
            let inner = inner.filter(|_| depth < MAX_PRODUCT_DEPTH);
            if !inner.is_some_and(|inner| self.include(graph, &inner, depth + 1)) {
                self.values.push(value);
            }
        }
        true
    }

    /// Whether a value is `number` times the product of `values`.
    fn is(graph: &Rewriter, value: Value, number: f64, values: &[Value]) -> bool {
        let product = graph.producer(value).and_then(|op| Self::of(graph, &op));
        product.is_some_and(|own| is_near(own.number, number) && own.values == values)
    }
}

/// `x * sigmoid(x)`
pub(super) fn silu(graph: &Rewriter, op: &Op, _: &Tensor) -> Result<Option<Tensor>> {
    want!(Some(factors) = values_of(op, BinaryFn::Multiply));
    for [x, gate] in either_order(factors) {
        if let Some(Op::Unary(Unary { function, input })) = graph.sole_producer(gate)
            && (function, input) == (UnaryFn::Sigmoid, x)
            && let Some(x) = graph.tensor(x)
        {
            return graph.builder.unary(UnaryFn::Silu, &x).map(Some);
        }
    }
    Ok(None)
}

/// `0.5 * x * (1 + erf(x / sqrt(2)))`, or the same with its approximation by `tanh`.
pub(super) fn gelu(graph: &Rewriter, op: &Op, _: &Tensor) -> Result<Option<Tensor>> {
    want!(Some(Product { number, values }) = Product::of(graph, op));
    want!((0.5, &[first, second]) = (number, &values[..]));
    for [x, gate] in either_order([first, second]) {
        if let Some(function) = gelu_form(graph, x, gate)
            && let Some(x) = graph.tensor(x)
        {
            return graph.builder.unary(function, &x).map(Some);
        }
    }
    Ok(None)
}

/// Which GELU of `x` has `gate` as its last factor.
fn gelu_form(graph: &Rewriter, x: Value, gate: Value) -> Option<UnaryFn> {
    let (curve, 1.0) = shifted(&graph.producer(gate)?)? else {
        return None;
    };
    let Op::Unary(Unary { function, input }) = graph.producer(curve)? else {
        return None;
    };
    match function {
        UnaryFn::Erf => Product::is(graph, input, FRAC_1_SQRT_2, &[x]).then_some(UnaryFn::Gelu),
        UnaryFn::Tanh => {
            let (sum, number) = scaled(&graph.producer(input)?)?;
            let terms = either_order(values_of(&graph.producer(sum)?, BinaryFn::Add)?);
            let is_cubic = |&[linear, cubic]: &[Value; 2]| {
                linear == x && Product::is(graph, cubic, GELU_CUBIC_FACTOR, &[x; 3])
            };
            let is_gelu = is_near(number, FRAC_2_PI.sqrt()) && terms.iter().any(is_cubic);
            is_gelu.then_some(UnaryFn::GeluTanh)
        }
        _ => None,
    }
}
