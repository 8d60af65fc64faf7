//! Random programs give the same bits with passes, fusion and cached plans as without them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenside_core::backend::Backend;
use tenside_core::kernel::{BinaryFn, ReduceKind, Scalar, UnaryFn};
use tenside_core::tensor::DType;

use super::optimise;
use crate::ops::{self, Elements};
use crate::testing::{Fetched, TestCpu, fixed, sample};
use crate::{Dim, Graph, Mode, Program, Value};

/// Every value is an f32 matrix with this many rows and columns, so any op can take any of them.
/// It is long enough for a `top_k` of one to be fused.
const SIDE: i64 = 33;
const OP_COUNT: u8 = 16;
const CASES: u32 = 300;

/// Which op, and which earlier values it takes, counting back from the latest.
type Choice = (u8, usize, usize);

fn broadcast(graph: &mut Graph, input: Value) -> Value {
    graph.step(ops::BroadcastTo {
        input,
        shape: fixed(&[SIDE, SIDE]),
        like: None,
    })
}

fn reshape(graph: &mut Graph, input: Value, shape: &[i64]) -> Value {
    graph.step(ops::Reshape {
        input,
        shape: fixed(shape),
        like: None,
    })
}

fn to_dtype(graph: &mut Graph, input: Value, dtype: DType) -> Value {
    graph.step(ops::ToDtype {
        input,
        dtype: Some(dtype),
        like: None,
        saturate: false,
    })
}

fn less(graph: &mut Graph, a: Value, b: Value) -> Value {
    graph.step(ops::Compare {
        function: BinaryFn::Less,
        a: a.into(),
        b: b.into(),
        swapped: false,
    })
}

fn sum(graph: &mut Graph, input: Value, axes: &[i64]) -> Value {
    graph.step(ops::Reduce {
        kind: ReduceKind::Sum,
        input,
        axes: axes.to_vec(),
        keepdims: true,
    })
}

fn add_op(graph: &mut Graph, op: u8, a: Value, b: Value) -> Value {
    match op {
        0 => graph.unary(UnaryFn::Tanh, a),
        1 => graph.binary(BinaryFn::Add, a, b),
        2 => graph.binary(BinaryFn::Multiply, a, 0.3),
        3 => graph.step(ops::Relu { input: a }),
        4 => graph.matmul(a, b),
        5 => graph.step(ops::Transpose {
            input: a,
            axes: Vec::new(),
        }),
        6 => graph.step(ops::Softmax {
            input: a,
            axis: 0,
            log: false,
        }),
        7 => {
            let totals = sum(graph, a, &[0]);
            broadcast(graph, totals)
        }
        8 => {
            let best = graph.top_k(a, 1)[0];
            broadcast(graph, best)
        }
        9 => {
            let condition = less(graph, a, b);
            graph.step(ops::Where {
                condition,
                a: a.into(),
                b: 0.5.into(),
            })
        }
        10 => {
            let half = to_dtype(graph, a, DType::Bf16);
            to_dtype(graph, half, DType::F32)
        }
        11 => {
            let counted = graph.arange(SIDE * SIDE);
            let wave = graph.unary(UnaryFn::Sin, counted);
            reshape(graph, wave, &[SIDE, SIDE])
        }
        12 => graph.step(ops::Create {
            dtype: None,
            shape: Vec::new(),
            like: Some(a),
            elements: None,
            fill: Some(Scalar::Float(0.25)),
        }),
        13 => {
            let weight = graph.step(ops::Create {
                dtype: Some(DType::F32),
                shape: fixed(&[1, 1, 1, 3]),
                like: None,
                elements: Some(Elements::from_floats(vec![0.1, -0.7, 0.4])),
                fill: None,
            });
            let image = graph.step(ops::ExpandDims {
                input: a,
                axes: vec![0],
            });
            let blurred = graph.step(ops::Conv {
                rank: 2,
                input: image,
                weight,
                bias: None,
                weight_scales: None,
                stride: Vec::new(),
                padding: vec![0, 1],
                dilation: Vec::new(),
                groups: 1,
            });
            reshape(graph, blurred, &[SIDE, SIDE])
        }
        14 => {
            let size = graph.step(ops::SizeOf { input: b, axis: 0 });
            graph.binary(BinaryFn::Divide, a, size)
        }
        _ => {
            // A second stage: the sum of as many of `a`'s elements as are less than `b`'s.
            let mask = less(graph, a, b);
            let indices = graph.nonzero(mask);
            let count = graph.step(ops::SizeOf {
                input: indices,
                axis: 0,
            });
            let range = ops::Range {
                axis: 0,
                start: None,
                stop: Some(Dim::Size(count)),
                step: None,
            };
            let input = reshape(graph, a, &[-1]);
            let first = graph.step(ops::Slice {
                input,
                ranges: vec![range],
            });
            let total = sum(graph, first, &[]);
            broadcast(graph, total)
        }
    }
}

fn graph_of(choices: &[Choice], other_result: usize) -> Graph {
    let mut graph = Graph::default();
    let mut values = vec![graph.parameter("x"), graph.parameter("w")];
    let recent = |values: &[Value], back: usize| values[values.len() - 1 - back % values.len()];
    for &(op, a, b) in choices {
        let value = add_op(&mut graph, op, recent(&values, a), recent(&values, b));
        values.push(value);
    }
    graph.returning(&[recent(&values, 0), recent(&values, other_result)])
}

/// Fusion may change a NaN's sign and payload, and nothing else.
fn bits(results: &[Fetched]) -> Vec<Vec<u32>> {
    let bits = |x: f32| if x.is_nan() { f32::NAN } else { x }.to_bits();
    let of_result = |result: &Fetched| result.elements().into_iter().map(bits).collect();
    results.iter().map(of_result).collect()
}

#[test]
fn random_programs_give_the_same_bits_with_passes_on_and_off() {
    let cpu = TestCpu::new();
    let side = SIDE as usize;
    let transposed = |nth: usize| ((nth % side * side + nth / side) as f32 * 0.77).cos();
    let arguments = [
        sample(&[side, side]),
        crate::testing::floats(&[side, side], (0..).map(transposed)),
    ];
    let back = || prop_oneof![3 => Just(0usize), 2 => 0..6usize];
    let choices = prop::collection::vec((0..OP_COUNT, back(), back()), 1..14);
    let mut runner = TestRunner::new(Config {
        cases: CASES,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let rewritten = AtomicUsize::new(0);
    let outcome = runner.run(&(choices, 0..8usize), |(choices, other_result)| {
        let mut graph = graph_of(&choices, other_result);
        let as_written = Arc::new(Program::new(graph.clone()));
        let want = cpu.run(&as_written, &arguments, Mode::Timed).unwrap();

        let text = graph.to_string();
        optimise(&mut graph, &cpu, cpu.budget());
        rewritten.fetch_add(usize::from(graph.to_string() != text), Relaxed);
        let optimised = Arc::new(Program::with_plan_cache(graph, cpu.budget().clone()));
        // The second run takes its plans from the cache.
        for _ in 0..2 {
            let got = cpu.run(&optimised, &arguments, Mode::Fast).unwrap();
            prop_assert!(bits(&got) == bits(&want), "{text}");
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(rewritten.into_inner() > CASES as usize / 2);
    assert_eq!(cpu.budget().used(), 0);
}
