//! Checks maps against an interpreter that takes one element at a time.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{BinaryFn, Compute, Expr, Map, Node, Scalar, UnaryFn};
use tenside_core::tensor::DType;

use crate::testing::*;

/// Both inputs, and then `len` random nodes whose results are correctly rounded.
fn random_expr(case: &mut Case, len: usize) -> Expr {
    use BinaryFn::{Add, Less, Maximum, Minimum, Multiply, Subtract};

    let mut expr = Expr::from_slice(&[Node::Input(0), Node::Input(1)]);
    for _ in 0..len {
        let previous = expr.len() - 1;
        let [a, b] = [case.below(previous), case.below(previous)];
        expr.push(match case.below(11) {
            0 => Node::Constant(Scalar::Float(0.375)),
            1 => Node::Position,
            2 => Node::Unary(UnaryFn::Negative, previous),
            3 => Node::Unary(UnaryFn::Floor, previous),
            4 => Node::Select(previous, a, b),
            nth => Node::Binary(
                [Add, Subtract, Multiply, Maximum, Minimum, Less][nth - 5],
                a,
                previous,
            ),
        });
    }
    expr
}

fn interpret(expr: &[Node], compute: Compute, inputs: [f64; 2], position: usize) -> f64 {
    let mut values: Vec<f64> = Vec::new();
    for &node in expr {
        let exact = match node {
            Node::Input(nth) => inputs[nth],
            Node::Constant(scalar) => scalar.to_f64(),
            Node::Position => position as f64,
            Node::Unary(UnaryFn::Negative, x) => -values[x],
            Node::Unary(UnaryFn::Floor, x) => values[x].floor(),
            Node::Select(condition, a, b) => values[if values[condition] != 0.0 { a } else { b }],
            Node::Binary(BinaryFn::Add, a, b) => values[a] + values[b],
            Node::Binary(BinaryFn::Subtract, a, b) => values[a] - values[b],
            Node::Binary(BinaryFn::Multiply, a, b) => values[a] * values[b],
            Node::Binary(BinaryFn::Maximum, a, b) => values[a].max(values[b]),
            Node::Binary(BinaryFn::Minimum, a, b) => values[a].min(values[b]),
            Node::Binary(BinaryFn::Less, a, b) => f64::from(values[a] < values[b]),
            _ => unreachable!("`random_expr` never makes {node:?}"),
        };
        values.push(if compute == Compute::F32 {
            (exact as f32).into()
        } else {
            exact
        });
    }
    values[values.len() - 1]
}

/// With no view for the output, the map runs in place over its first input.
fn check(
    seed: u64,
    dtype: DType,
    sizes: &[usize],
    len: usize,
    views: [View; 2],
    output_view: Option<View>,
) {
    let mut case = Case::new(seed);
    let [a, b] = views.map(|view| case.input(dtype, sizes, view));
    let expr = random_expr(&mut case, len);
    let compute = Compute::of(dtype);
    let naive = |nth| interpret(&expr, compute, [a.values[nth], b.values[nth]], nth);
    let wanted = rounded(dtype, &Vec::from_iter((0..a.values.len()).map(naive)));
    let donor = output_view.is_none().then_some(a.operand.slot);
    let output = match output_view {
        Some(view) => case.output(dtype, sizes, view),
        None => case.output_over(&a.operand, dtype),
    };
    let inputs = [a.operand, b.operand].into();
    for outputs in case.run_in_place(
        Map {
            expr,
            compute,
            inputs,
            output,
        },
        donor,
    ) {
        assert_same(&outputs[0], &wanted);
    }
}

proptest! {
    #![proptest_config(config(32))]

    #[test]
    fn a_map_matches_the_interpreter(
        seed: u64,
        dtype in select(FLOATS),
        sizes in [1..4usize, 1..9, 1..70],
        len in 0..7usize,
        views in [input_view(), input_view()],
        output in output_view(),
    ) {
        check(seed, dtype, &sizes, len, views, Some(output));
    }

    #[test]
    fn a_map_runs_in_place(
        seed: u64,
        dtype in select(FLOATS),
        sizes in [1..9usize, 1..140],
        len in 1..7usize,
        donor in output_view(),
        other in input_view(),
    ) {
        check(seed, dtype, &sizes, len, [donor, other], None);
    }

    #[test]
    fn integer_division_floors_and_gives_zero_for_zero(
        seed: u64,
        sizes in [1..5usize, 1..40],
        views in [input_view(), input_view()],
    ) {
        let mut case = Case::new(seed);
        let [a, b] = views.map(|view| case.input(DType::I32, &sizes, view));
        let divide = |(a, &b): (&f64, &f64)| if b == 0.0 { 0.0 } else { (a / b).floor() };
        let wanted = Vec::from_iter(a.values.iter().zip(&b.values).map(divide));
        let quotient = Node::Binary(BinaryFn::FloorDivide, 0, 1);
        let map = Map {
            expr: [Node::Input(0), Node::Input(1), quotient].into(),
            compute: Compute::I64,
            inputs: [a.operand, b.operand].into(),
            output: case.output(DType::I32, &sizes, View::Contiguous),
        };
        for outputs in case.run(map) {
            assert_same(&outputs[0], &wanted);
        }
    }
}

#[test]
fn a_map_runs_in_place_across_tiles() {
    check(
        1,
        DType::F32,
        &[67, 503],
        3,
        [View::Contiguous, View::BroadcastFirstAxis],
        None,
    );
}

#[test]
fn a_short_broadcast_row_repeats_over_a_large_result() {
    for dtype in [DType::F32, DType::F16] {
        let views = [View::BroadcastFirstAxis, View::Contiguous];
        check(3, dtype, &[1201, 7], 2, views, Some(View::Contiguous));
    }
}

#[test]
fn a_held_row_changes_with_each_image() {
    for [pixels, channels] in [[150, 24], [9, 24], [5, 700], [64, 32]] {
        let mut case = Case::new(1);
        let sizes = [4, pixels, channels];
        let x = case.input(DType::F32, &sizes, View::Contiguous);
        let gates = case.input(DType::F16, &[4, 1, channels], View::Contiguous);
        let gate = |nth: usize| gates.values[nth / (pixels * channels) * channels + nth % channels];
        let products = x.values.iter().enumerate().map(|(nth, x)| x * gate(nth));
        let wanted = rounded(DType::F32, &Vec::from_iter(products));
        let map = Map {
            expr: [
                Node::Input(0),
                Node::Input(1),
                Node::Binary(BinaryFn::Multiply, 0, 1),
            ]
            .into(),
            compute: Compute::F32,
            inputs: [
                x.operand,
                gates.operand.broadcast_to(&shape(&sizes)).unwrap(),
            ]
            .into(),
            output: case.output(DType::F32, &sizes, View::Contiguous),
        };
        for outputs in case.run(map) {
            assert_same(&outputs[0], &wanted);
        }
    }
}

#[test]
fn a_streamed_activation_has_the_bits_of_any_other() {
    for function in [
        UnaryFn::Gelu,
        UnaryFn::GeluTanh,
        UnaryFn::Sigmoid,
        UnaryFn::Silu,
    ] {
        let mut case = Case::new(1);
        let input = case.input(DType::F32, &[3, 1501], View::Contiguous).operand;
        let [streamed, stored] = [View::Contiguous, View::Padded].map(|view| {
            let output = case.output(DType::F32, input.shape(), view);
            case.run(Map {
                expr: Expr::from_slice(&[Node::Input(0), Node::Unary(function, 0)]),
                compute: Compute::F32,
                inputs: std::iter::once(input.clone()).collect(),
                output,
            })
        });
        assert_eq!(streamed, stored);
    }
}
