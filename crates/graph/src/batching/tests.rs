//! Draws programs, and compares each member of a batch with the same call alone.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tenside_core::backend::Backend;
use tenside_core::kernel::{
    BinaryFn, Filter, PANEL_WIDTH, PoolKind, ReduceKind, Requantization, Rounding, UnaryFn,
};
use tenside_core::tensor::{DType, Shape, Tensor};

use super::*;
use crate::ops::{self, AxisType, Elements, Literal, Op};
use crate::testing::{TestCpu, fetching_all, fixed, floats};
use crate::{Delivery, Dim, Evaluation, Form, Graph, Mode, Value};

/// Every step takes and gives `f32[rows, TOKENS, WIDTH]`.
const TOKENS: usize = 4;
const WIDTH: usize = 32;

/// Numbers from -1 to 1 that follow from the seed.
fn noise(seed: u64) -> impl Iterator<Item = f32> {
    (1..).map(move |nth: u64| {
        let mixed = (seed.wrapping_mul(0x9E37_79B9) + nth).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        (mixed >> 40) as f32 / (1 << 23) as f32 - 1.0
    })
}

struct Builder {
    graph: Graph,
    rows: Value,
}

impl Builder {
    /// Also gives the parameter, which is `f32[rows, TOKENS, WIDTH]`.
    fn new() -> (Self, Value) {
        let mut graph = Graph::default();
        let value = graph.parameter("x");
        let axes = [TOKENS, WIDTH].map(AxisType::Fixed);
        let rows = graph.step(ops::CheckSignature {
            parameters: vec![ops::TypedParameter {
                name: "x".into(),
                value,
                dtype: Some(DType::F32),
                shape: Some([&[AxisType::Named(0)][..], &axes].concat()),
            }],
            size_names: vec!["rows".into()],
        });
        (Self { graph, rows }, value)
    }

    fn add(&mut self, op: impl Into<Op>) -> Value {
        self.graph.step(op)
    }

    fn constant(&mut self, dtype: DType, shape: &[usize], values: Vec<f64>) -> Value {
        self.add(ops::Create {
            dtype: Some(dtype),
            shape: shape.iter().map(|&len| Dim::Fixed(len as i64)).collect(),
            like: None,
            elements: Some(Elements::from_floats(values)),
            fill: None,
        })
    }

    fn weights(&mut self, shape: &[usize]) -> Value {
        let values = noise(self.graph.nodes.len() as u64).take(shape.iter().product());
        self.constant(DType::F32, shape, values.map(|x| x as f64 / 4.0).collect())
    }

    fn reshape(&mut self, input: Value, shape: &[i64]) -> Value {
        let shape = fixed(shape);
        let like = None;
        self.add(ops::Reshape { input, shape, like })
    }

    fn restore_shape(&mut self, x: Value) -> Value {
        self.reshape(x, &[-1, TOKENS as i64, WIDTH as i64])
    }

    fn permute(&mut self, input: Value, axes: &[i64]) -> Value {
        let axes = axes.to_vec();
        self.add(ops::Transpose { input, axes })
    }

    fn reduce(&mut self, kind: ReduceKind, input: Value, axes: &[i64]) -> Value {
        self.add(ops::Reduce {
            kind,
            input,
            axes: axes.to_vec(),
            keepdims: true,
        })
    }

    fn reverse(&mut self, input: Value, axis: i64) -> Value {
        let ranges = vec![ops::Range {
            axis,
            start: None,
            stop: None,
            step: Some(Dim::Fixed(-1)),
        }];
        self.add(ops::Slice { input, ranges })
    }

    fn take(&mut self, input: Value, indices: Value, axis: i64) -> Value {
        self.add(ops::Take {
            input,
            indices,
            axis,
            dtype: None,
        })
    }

    fn row_numbers(&mut self) -> Value {
        self.add(ops::Arange {
            dtype: DType::I64,
            start: 0.0.into(),
            step: tenside_core::kernel::Scalar::Int(1),
            stop: None,
            length: Some(Dim::Size(self.rows)),
        })
    }

    fn packed(&mut self, input: Value) -> Value {
        let weight = self.weights(&[1, WIDTH / PANEL_WIDTH, WIDTH, PANEL_WIDTH]);
        let bias = Some(self.weights(&[WIDTH]));
        self.add(ops::PackedMatmul {
            input,
            weight,
            bias,
            columns: WIDTH,
        })
    }

    fn attention(&mut self, x: Value, mask: Option<Value>) -> Value {
        self.add(ops::Attention {
            query: x,
            key: x,
            value: x,
            mask,
            heads: 2,
            causal: false,
            causal_offset: None,
            scale: None,
            segments: None,
        })
    }

    /// Applies `op` to a channels-last image of 2 by 2 pixels for each row.
    fn as_image(&mut self, x: Value, op: impl FnOnce(&mut Self, Value) -> Value) -> Value {
        let pixels = self.reshape(x, &[-1, 2, 2, WIDTH as i64]);
        let image = self.permute(pixels, &[0, 3, 1, 2]);
        let image = op(self, image);
        let pixels = self.permute(image, &[0, 2, 3, 1]);
        self.restore_shape(pixels)
    }

    fn resize(&mut self, input: Value, side: i64, filter: Filter) -> Value {
        self.add(ops::Resize {
            input,
            size: fixed(&[side]),
            scale_factor: Vec::new(),
            filter,
            align_corners: false,
            antialias: false,
        })
    }

    fn integer_product(&mut self, input: Value) -> ops::IntegerProduct {
        let shape = [WIDTH / PANEL_WIDTH, WIDTH / 4, PANEL_WIDTH, 4];
        let codes = noise(self.graph.nodes.len() as u64).take(WIDTH * WIDTH);
        let codes: Vec<_> = codes.map(|x| f64::from(x * 127.0).round()).collect();
        let mut sums = vec![0.0; WIDTH];
        for (place, code) in codes.iter().enumerate() {
            sums[place / (WIDTH * PANEL_WIDTH) * PANEL_WIDTH + place / 4 % PANEL_WIDTH] += code;
        }
        ops::IntegerProduct {
            input,
            zero_point: None,
            weight: self.constant(DType::I8, &shape, codes),
            has_small_weights: false,
            weight_sums: self.constant(DType::I32, &[WIDTH], sums),
            weight_zero_points: None,
            offsets: None,
            scales: None,
            bias: None,
            requantization: None,
            residual: None,
            dtype: DType::F32,
            channels: WIDTH,
            kernel_size: Vec::new(),
            stride: Vec::new(),
            padding: Vec::new(),
            dilation: Vec::new(),
        }
    }

    fn dynamic_product(&mut self, input: Value, is_symmetric: bool) -> Value {
        let quantised = self.graph.step_with_results(ops::DynamicQuantize { input });
        let of_weights = self.weights(&[WIDTH]);
        let of_weights = self.graph.binary(BinaryFn::Multiply, of_weights, 0.01);
        let scales = (self.graph).binary(BinaryFn::Multiply, quantised[1], of_weights);
        let mut product = self.integer_product(quantised[0]);
        product.zero_point = Some(quantised[2]);
        product.scales = Some(scales);
        if !is_symmetric {
            let points = (0..WIDTH).map(|nth| nth as f64 - 9.0).collect();
            product.weight_zero_points = Some(self.constant(DType::I32, &[WIDTH], points));
            product.bias = Some(self.weights(&[WIDTH]));
        }
        self.add(product)
    }
}

type Step = fn(&mut Builder, Value) -> Value;

const KEEPING_ROWS_APART: &[Step] = &[
    Builder::packed,
    |b, x| b.graph.unary(UnaryFn::Gelu, x),
    |b, x| b.graph.binary(BinaryFn::Divide, x, b.rows),
    |b, x| b.reverse(x, 1),
    |b, x| b.attention(x, None),
    |b, x| b.dynamic_product(x, true),
    |b, x| b.dynamic_product(x, false),
    |b, input| {
        let codes = b.add(ops::Quantize {
            input,
            scale: 0.02,
            zero_point: 100.0,
            dtype: DType::U8,
        });
        let mut product = b.integer_product(codes);
        product.zero_point = Some(b.constant(DType::U8, &[], vec![100.0]));
        product.scales = Some(b.constant(DType::F32, &[WIDTH], vec![0.002; WIDTH]));
        product.dtype = DType::I8;
        product.requantization = Some(Requantization {
            residual: None,
            rounding: Rounding {
                min_steps: -128,
                max_steps: 127,
                zero_point: 0,
            },
        });
        let input = b.add(product);
        b.add(ops::Dequantize {
            input,
            scale: 0.02,
            zero_point: 0.0,
        })
    },
    |b, x| {
        let matrix = b.weights(&[WIDTH, WIDTH]);
        b.graph.matmul(x, matrix)
    },
    |b, x| {
        let turned = b.permute(x, &[0, 2, 1]);
        let scores = b.graph.matmul(x, turned);
        let mask = b.reshape(scores, &[-1, 1, TOKENS as i64, TOKENS as i64]);
        b.attention(x, Some(mask))
    },
    |b, x| {
        let means = b.reduce(ReduceKind::Mean, x, &[1]);
        b.graph.binary(BinaryFn::Subtract, x, means)
    },
    |b, x| {
        let norms = b.reduce(ReduceKind::Norm { p: 2.0 }, x, &[1, 2]);
        b.graph.binary(BinaryFn::Divide, x, norms)
    },
    |b, input| {
        let weight = Some(b.weights(&[WIDTH]));
        b.add(ops::LayerNorm {
            input,
            weight,
            bias: None,
            axis: -1,
            eps: 1e-5,
        })
    },
    |b, input| {
        b.add(ops::Softmax {
            input,
            axis: 1,
            log: false,
        })
    },
    |b, input| b.add(ops::CumulativeSum { input, axis: 1 }),
    |b, input| {
        let indices = b.graph.top_k(input, WIDTH as i64)[1];
        b.add(ops::TakeAlongAxis {
            input,
            indices,
            axis: -1,
        })
    },
    |b, input| {
        let indices = b.graph.top_k(input, 3)[1];
        let updates = b.weights(&[3]);
        b.add(ops::Scatter {
            input,
            indices,
            updates,
            axis: -1,
            mode: tenside_core::kernel::ScatterMode::Add,
        })
    },
    |b, x| {
        let best = b.reduce(ReduceKind::ArgMax, x, &[2]);
        let table = b.weights(&[WIDTH, WIDTH]);
        let found = b.take(table, best, 0);
        b.restore_shape(found)
    },
    |b, x| {
        let own = b.row_numbers();
        b.take(x, own, 0)
    },
    |b, x| {
        let tokens_first = b.permute(x, &[1, 0, 2]);
        let flat = b.reshape(tokens_first, &[-1, WIDTH as i64]);
        let flat = b.packed(flat);
        let tokens_first = b.reshape(flat, &[TOKENS as i64, -1, WIDTH as i64]);
        b.permute(tokens_first, &[1, 0, 2])
    },
    |b, input| {
        let border = ops::Border {
            axis: 1,
            before: Dim::Fixed(TOKENS as i64),
            after: Dim::Fixed(0),
        };
        let padded = b.add(ops::Pad {
            input,
            borders: vec![border],
            mode: ops::PadMode::Constant,
            fill: tenside_core::kernel::Scalar::Float(0.5),
        });
        let pairs = b.reshape(padded, &[-1, 2, TOKENS as i64, WIDTH as i64]);
        let sums = b.reduce(ReduceKind::Sum, pairs, &[1]);
        b.restore_shape(sums)
    },
    // An image of 8 by 8 is large enough for Winograd's algorithm.
    |b, x| {
        b.as_image(x, |b, image| {
            let input = b.resize(image, 8, Filter::Nearest);
            let weight = b.weights(&[1, WIDTH / PANEL_WIDTH, 9 * WIDTH, PANEL_WIDTH]);
            let input = b.add(ops::PackedConv {
                input,
                weight,
                bias: None,
                channels: WIDTH,
                filters: WIDTH,
                kernel_size: vec![3, 3],
                stride: Vec::new(),
                padding: vec![1],
                dilation: Vec::new(),
            });
            let input = b.resize(input, 6, Filter::Nearest);
            b.add(ops::Pool {
                kind: PoolKind::Mean {
                    exclude_padding: false,
                },
                rank: 2,
                input,
                kernel_size: vec![3],
                stride: Vec::new(),
                padding: Vec::new(),
                dilation: Vec::new(),
                ceil_mode: false,
            })
        })
    },
    |b, x| {
        b.as_image(x, |b, image| {
            let input = b.resize(image, 4, Filter::Linear);
            let weight = b.weights(&[WIDTH, WIDTH, 3, 3]);
            b.add(ops::Conv {
                rank: 2,
                input,
                weight,
                bias: None,
                weight_scales: None,
                stride: Vec::new(),
                padding: Vec::new(),
                dilation: Vec::new(),
                groups: 1,
            })
        })
    },
];

const MIXING_ROWS: &[Step] = &[
    |b, x| b.reverse(x, 0),
    |b, x| b.reduce(ReduceKind::Max, x, &[0]),
    |b, x| b.reduce(ReduceKind::Sum, x, &[]),
    |b, input| b.add(ops::CumulativeSum { input, axis: 0 }),
    |b, input| {
        b.add(ops::Softmax {
            input,
            axis: -3,
            log: false,
        })
    },
    |b, input| {
        b.add(ops::Sort {
            input,
            axis: 0,
            descending: false,
            gives_indices: false,
        })
    },
    |b, input| {
        b.add(ops::RmsNorm {
            input,
            weight: None,
            axis: 0,
            eps: None,
        })
    },
    |b, x| {
        let own = b.row_numbers();
        let others = b.graph.binary(BinaryFn::Subtract, own, 1.0);
        b.take(x, others, 0)
    },
    |b, x| {
        let first = b.constant(DType::I64, &[1], vec![0.0]);
        b.take(x, first, 0)
    },
    |b, x| b.reshape(x, &[TOKENS as i64, -1, WIDTH as i64]),
    |b, x| {
        let tokens_first = b.permute(x, &[1, 0, 2]);
        b.restore_shape(tokens_first)
    },
    |b, x| {
        let flat = b.reshape(x, &[-1, WIDTH as i64]);
        let tokens_first = b.permute(x, &[1, 0, 2]);
        let in_other_order = b.reshape(tokens_first, &[-1, WIDTH as i64]);
        b.graph.binary(BinaryFn::Add, flat, in_other_order)
    },
    |b, x| {
        let one_text = b.reshape(x, &[1, -1, WIDTH as i64]);
        b.attention(one_text, None)
    },
    |b, x| {
        let flat = b.reshape(x, &[-1, WIDTH as i64]);
        let turned = b.permute(flat, &[1, 0]);
        b.graph.matmul(flat, turned)
    },
    |b, x| {
        b.add(ops::Join {
            inputs: vec![x, x],
            axis: 0,
            on_new_axis: false,
        })
    },
];

fn program_of(steps: &[Step], cpu: &TestCpu) -> (Arc<Program>, usize) {
    let (mut builder, x) = Builder::new();
    let result = steps.iter().fold(x, |x, step| step(&mut builder, x));
    let last_step = builder.graph.nodes.len() - 1;
    let mut graph = builder.graph.returning(&[result]);
    crate::passes::find_common_subexpressions(&mut graph);
    let program = Program::with_plan_cache(graph, cpu.budget().clone());
    (Arc::new(program), last_step)
}

fn candidate<'a>(program: &'a Program, cpu: &'a TestCpu, own: &'a [Argument]) -> Candidate<'a> {
    Candidate {
        program,
        owner: cpu.budget(),
        arguments: own,
        device: Device::Cpu,
        outputs: &[0],
        allows_gpu: false,
    }
}

fn with_resources<T>(cpu: &TestCpu, work: impl FnOnce(Resources) -> T) -> T {
    work(Resources {
        backends: cpu,
        budget: cpu.budget(),
        cancel: &Cancel::default(),
    })
}

fn run_together(cpu: &TestCpu, stacked: &Stacked, members: &[Candidate]) -> Result<Vec<Tensor>> {
    let run = |plan: crate::Plan| plan.reserve(cpu.budget())?.execute(&[], &Cancel::default());
    let (plan, outputs) = with_resources(cpu, |resources| stacked.plan(members, resources))?;
    let copy = |share: Share| {
        let (plan, views) = share.plan(cpu)?;
        Ok(run(plan)?.tensor(&views[0]))
    };
    outputs.shares(&run(plan)?)?.into_iter().map(copy).collect()
}

/// NaNs are made alike, since fusion may change their sign and payload.
fn bits_of(cpu: &TestCpu, evaluation: Evaluation) -> Vec<u32> {
    let stage = evaluation.begin_stage();
    let (_, planned) = stage.plan(cpu, Allowance::default()).unwrap();
    let fetch = planned.views_to_fetch();
    let reserved = planned.plan.reserve(cpu.budget()).unwrap();
    let results = reserved.execute(&fetch, &Cancel::default()).unwrap();
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(&results.fetched[0]);
    let alike = values
        .iter()
        .map(|&x| if x.is_nan() { f32::NAN } else { x });
    alike.map(f32::to_bits).collect()
}

fn bits_of_tensor(cpu: &TestCpu, tensor: Tensor) -> Vec<u32> {
    let nothing = Arc::new(Program::new(Graph::default()));
    let mut evaluation = Evaluation::new(nothing, [], Device::Cpu, Mode::Fast);
    let fetch = Delivery::Fetch(Form::Bytes);
    evaluation.want_argument(String::new(), Argument::Tensor(tensor), fetch);
    bits_of(cpu, evaluation)
}

fn prove(cpu: &TestCpu, call: &Candidate) -> Result<Stacked> {
    let outline = call.outline().as_ref().unwrap();
    let proven = with_resources(cpu, |all| Stacked::without_weighing(call, outline, all));
    proven.map(|(stacked, _)| stacked)
}

/// A member's elements have a size of their own. Some are all equal, and some not finite.
fn argument(rows: usize, seed: u64) -> [Argument; 1] {
    let scale = [1.0, 0.0, 30.0, 1e-3, f32::INFINITY, 2.0, 0.3][seed as usize % 7];
    let values = noise(seed).map(|x| x * scale + (seed % 3) as f32);
    [floats(&[rows, TOKENS, WIDTH], values)]
}

fn assert_same_bits(steps: &[Step], rows: usize, members: u64, seed: u64) {
    let cpu = TestCpu::new();
    let (program, _) = program_of(steps, &cpu);
    let mut stacked = None;
    // The second batch has a cached plan.
    for first in [seed, seed + 100] {
        let arguments: Vec<_> = (first..first + members)
            .map(|x| argument(rows, x))
            .collect();
        let calls: Vec<_> = (arguments.iter().map(|own| candidate(&program, &cpu, own))).collect();
        let stacked = stacked.get_or_insert_with(|| prove(&cpu, &calls[0]).unwrap());
        let results = run_together(&cpu, stacked, &calls).unwrap();
        for (own, result) in arguments.iter().zip(results) {
            assert_eq!(result.storage.buffer().len(), result.size_bytes());
            let alone = bits_of(&cpu, fetching_all(&program, own, Mode::Fast));
            assert!(bits_of_tensor(&cpu, result) == alone, "{}", program.graph());
        }
    }
}

#[test]
fn each_step_gives_a_member_the_bits_that_it_gets_alone() {
    for &step in KEEPING_ROWS_APART {
        assert_same_bits(&[step], 1, 7, 0);
        assert_same_bits(&[Builder::packed, step], 3, 7, 0);
    }
}

fn steps_from(all: &'static [Step], most: usize) -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..all.len(), 0..=most)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(19),
        failure_persistence: None,
        ..ProptestConfig::with_cases(64)
    })]

    #[test]
    fn a_member_gets_the_bits_that_it_gets_alone(
        steps in steps_from(KEEPING_ROWS_APART, 5),
        rows in 1usize..4,
        members in 2u64..34,
        seed in 0u64..1000,
    ) {
        let steps: Vec<_> = steps.iter().map(|&nth| KEEPING_ROWS_APART[nth]).collect();
        assert_same_bits(&steps, rows, members, seed);
    }

    #[test]
    fn a_step_that_mixes_rows_is_named(steps in steps_from(KEEPING_ROWS_APART, 3)) {
        let cpu = TestCpu::new();
        for &mixing in MIXING_ROWS {
            let before = steps.iter().map(|&nth| KEEPING_ROWS_APART[nth]);
            let (program, last_step) = program_of(&Vec::from_iter(before.chain([mixing])), &cpu);
            let own = argument(1, 0);
            let refusal = prove(&cpu, &candidate(&program, &cpu, &own)).err();
            let wanted = format!("step {last_step} (op): it mixes rows");
            prop_assert_eq!(refusal.map(|error| error.message), Some(wanted));
        }
    }
}

#[test]
fn calls_of_different_classes_are_never_planned_together() {
    let cpu = TestCpu::new();
    let (program, _) = program_of(&[Builder::packed], &cpu);
    let arguments = [argument(1, 0), argument(2, 0)];
    let calls = arguments.each_ref().map(|x| candidate(&program, &cpu, x));
    let stacked = prove(&cpu, &calls[0]).unwrap();
    let refusal = run_together(&cpu, &stacked, &calls).err().unwrap();
    assert_eq!(refusal.reason, Reason::Internal);
}

#[test]
fn a_parameter_without_rows_must_have_equal_elements() {
    let cpu = TestCpu::new();
    let (mut builder, x) = Builder::new();
    let value = builder.graph.parameter("factor");
    builder.graph.step_with_results(ops::CheckSignature {
        parameters: vec![ops::TypedParameter {
            name: "factor".into(),
            value,
            dtype: Some(DType::F32),
            shape: Some(Vec::new()),
        }],
        size_names: Vec::new(),
    });
    let product = builder.packed(x);
    let result = builder.graph.binary(BinaryFn::Multiply, product, value);
    let program = Program::new(builder.graph.returning(&[result]));
    let class = |seed, factor: f64| {
        let factor = Literal::new(
            DType::F32,
            Shape::default(),
            Elements::from_floats(vec![factor]),
        );
        let [rows] = argument(1, seed);
        let arguments = [rows, Argument::Literal(factor.unwrap())];
        candidate(&program, &cpu, &arguments).class().unwrap()
    };
    assert!(class(0, 2.0) == class(1, 2.0));
    assert!(class(0, 0.0) != class(0, -0.0));
}
