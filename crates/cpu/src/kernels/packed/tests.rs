//! Checks each driver against a naive convolution, and each epilogue against a map kernel.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{
    BinaryFn, Compute, Epilogue, Map, Node, Operand, PANEL_WIDTH, PackedConv, Scalar, UnaryFn,
    Window,
};
use tenside_core::tensor::DType;

use super::Driver;
use crate::InstructionSet;
use crate::testing::*;

const UNIT: Window = window(1, 1, 0);

const fn window(size: usize, stride: usize, padding: usize) -> Window {
    Window {
        size,
        stride,
        dilation: 1,
        before: padding,
        after: padding,
    }
}

#[derive(Clone, Copy, Debug)]
struct Spec {
    /// The input's batch, height and width.
    sizes: [usize; 3],
    /// 0 stands for a depthwise convolution.
    groups: usize,
    /// For each group.
    channels: usize,
    filters: usize,
    windows: [Window; 2],
    view: View,
    has_bias: bool,
}

const PRODUCT: Spec = Spec {
    sizes: [1, 1, 13],
    groups: 1,
    channels: 20,
    filters: 70,
    windows: [UNIT; 2],
    view: View::Contiguous,
    has_bias: true,
};

const WINOGRAD: Spec = Spec {
    sizes: [1, 7, 8],
    channels: 48,
    filters: 35,
    windows: [window(3, 1, 1); 2],
    ..PRODUCT
};

const DEPTHWISE: Spec = Spec {
    sizes: [1, 3, 17],
    groups: 0,
    channels: 72,
    filters: 72,
    ..WINOGRAD
};

struct Built {
    case: Case,
    conv: PackedConv,
    input: Vec<f64>,
    weights: Vec<f64>,
    bias: Option<Vec<f64>>,
}

impl Spec {
    fn out_sizes(&self) -> Option<[usize; 4]> {
        let count = |axis: usize| {
            let Window {
                size,
                stride,
                dilation,
                before,
                after,
            } = self.windows[axis];
            let room =
                (self.sizes[1 + axis] + before + after).checked_sub((size - 1) * dilation + 1)?;
            Some(room / stride + 1)
        };
        Some([
            self.sizes[0],
            count(0)?,
            count(1)?,
            self.groups.max(1) * self.filters,
        ])
    }

    /// The weights and the bias depend on the seed and on their own shapes alone.
    fn build_with(&self, seed: u64, draw: impl FnMut(&mut Case) -> f64) -> Built {
        let mut case = Case::new(seed);
        let [down, across] = self.windows.map(|window| window.size);
        let panels = self.filters.div_ceil(PANEL_WIDTH);
        let weight_sizes = match self.groups {
            0 => vec![down, across, self.channels],
            groups => vec![groups, panels, down * across * self.channels, PANEL_WIDTH],
        };
        let out_sizes = self.out_sizes().unwrap();
        let weight = case.input(DType::F32, &weight_sizes, View::Contiguous);
        let bias =
            (self.has_bias).then(|| case.input(DType::F32, &out_sizes[3..], View::Contiguous));
        let in_sizes = [&self.sizes[..], &[self.groups.max(1) * self.channels]].concat();
        let input = case.input_with(DType::F32, &in_sizes, self.view, draw);
        let conv = PackedConv {
            input: input.operand,
            weight: weight.operand,
            bias: bias.as_ref().map(|bias| bias.operand.clone()),
            windows: self.windows,
            output: case.output(DType::F32, &out_sizes, View::Contiguous),
            epilogue: None,
        };
        Built {
            case,
            conv,
            input: input.values,
            weights: weight.values,
            bias: bias.map(|bias| bias.values),
        }
    }

    fn build(&self, seed: u64) -> Built {
        self.build_with(seed, |case| 2.0 * case.fraction() - 1.0)
    }

    fn naive(&self, built: &Built) -> Vec<Approx> {
        let [_, height, width] = self.sizes;
        let [_, out_height, out_width, filters] = self.out_sizes().unwrap();
        let [vertical, horizontal] = self.windows;
        let taps = vertical.size * horizontal.size;
        let place = |window: Window, nth: usize, tap: usize, len: usize| {
            let place = (nth * window.stride + tap * window.dilation).checked_sub(window.before);
            place.filter(|&place| place < len)
        };
        let result = |index: usize| {
            let (pixel, filter) = (index / filters, index % filters);
            let (group, own) = (filter / self.filters, filter % self.filters);
            let mut terms = Vec::from_iter(built.bias.as_ref().map(|bias| bias[filter]));
            for tap in 0..taps {
                let y = place(
                    vertical,
                    pixel / out_width % out_height,
                    tap / horizontal.size,
                    height,
                );
                let x = place(horizontal, pixel % out_width, tap % horizontal.size, width);
                let (Some(y), Some(x)) = (y, x) else { continue };
                let at = (pixel / out_width / out_height * height + y) * width + x;
                if self.groups == 0 {
                    terms.push(
                        built.input[at * filters + filter] * built.weights[tap * filters + filter],
                    );
                    continue;
                }
                let panel = group * self.filters.div_ceil(PANEL_WIDTH) + own / PANEL_WIDTH;
                for channel in 0..self.channels {
                    let depth = (panel * taps + tap) * self.channels + channel;
                    let value = built.input[(at * self.groups + group) * self.channels + channel];
                    terms.push(value * built.weights[depth * PANEL_WIDTH + own % PANEL_WIDTH]);
                }
            }
            Approx::sum(DType::F32, terms.into_iter())
        };
        (0..built.conv.output.count()).map(result).collect()
    }

    fn check(&self, seed: u64) {
        let built = self.build(seed);
        let mut wanted = self.naive(&built);
        if self.driver() == "winograd" {
            // The error follows a square's inputs, even for a window that lies mostly in the padding.
            let of_full_window = epsilon(DType::F32) * built.conv.depth() as f64;
            for each in &mut wanted {
                each.error = each.error.max(of_full_window);
            }
        }
        for outputs in built.case.run(built.conv) {
            assert_close(&outputs[0], &wanted, DType::F32);
        }
    }

    fn driver(&self) -> &'static str {
        let compiled = super::compile(&cpu(InstructionSet::Portable, 1), &self.build(1).conv);
        match compiled.choices::<Driver>() {
            Driver::Direct(_) => "direct",
            Driver::Winograd(_) => "winograd",
            Driver::Depthwise(_) => "depthwise",
        }
    }
}

fn any_window() -> impl Strategy<Value = Window> {
    let dilation = select(&[1usize, 1, 2][..]);
    (1..5usize, 1..4usize, dilation, 0..4usize, 0..3usize).prop_map(
        |(size, stride, dilation, before, after)| Window {
            size,
            stride,
            dilation,
            before,
            after,
        },
    )
}

fn any_view() -> impl Strategy<Value = View> {
    select(&[View::Contiguous, View::Padded, View::BroadcastFirstAxis][..])
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn any_convolution_matches_the_naive_one(
        seed: u64,
        sizes in (1..3usize, 0..6usize, 0..9usize),
        (groups, channels, filters) in (1..3usize, 1..6usize, prop_oneof![1..20usize, 30..70usize]),
        windows in (any_window(), prop_oneof![any_window(), (1..4usize).prop_map(|size| window(size, 1, 0))])
            .prop_map(<[_; 2]>::from),
        view in any_view(),
        has_bias: bool,
    ) {
        let spec = Spec { sizes: sizes.into(), groups, channels, filters, windows, view, has_bias };
        prop_assume!(spec.out_sizes().is_some());
        spec.check(seed);
    }

    #[test]
    fn a_depthwise_convolution_matches_the_naive_one(
        seed: u64,
        sizes in (1..3usize, 0..4usize, 0..34usize),
        channels in 16..36usize,
        vertical in any_window(),
        horizontal in prop_oneof![
            any_window(),
            (1..4usize, 1..3usize, 0..5usize).prop_map(|(half, stride, padding)| window(2 * half + 1, stride, padding)),
        ],
        view in any_view(),
    ) {
        let windows = [vertical, horizontal];
        let spec = Spec { sizes: sizes.into(), channels, filters: channels, windows, view, ..DEPTHWISE };
        prop_assume!(spec.out_sizes().is_some());
        spec.check(seed);
    }
}

#[test]
fn the_fixed_cases_use_each_driver() {
    assert_eq!(
        [PRODUCT, WINOGRAD, DEPTHWISE].map(|spec| spec.driver()),
        ["direct", "winograd", "depthwise"]
    );
}

#[test]
fn every_height_of_a_register_tile_and_every_width_of_a_strip_is_right() {
    for rows in 1..=9 {
        for filters in [7, 19, 24, 25, 32, 40, 56, 64] {
            Spec {
                sizes: [1, 1, rows],
                channels: 6,
                filters,
                ..PRODUCT
            }
            .check(1);
        }
    }
}

#[test]
fn large_convolutions_work_across_blocks_of_depth_and_threads() {
    for spec in [
        Spec {
            sizes: [1, 1, 9],
            channels: 1100,
            ..PRODUCT
        },
        Spec {
            sizes: [1, 1, 510],
            channels: 30,
            filters: 33,
            ..PRODUCT
        },
        // The last panel is half padding.
        Spec {
            sizes: [1, 1, 11],
            channels: 600,
            filters: 72,
            ..PRODUCT
        },
        // A block of depth ends inside a tap.
        Spec {
            sizes: [2, 3, 3],
            channels: 70,
            filters: 20,
            ..WINOGRAD
        },
        // A row of the output is several tiles.
        Spec {
            sizes: [1, 1, 25],
            channels: 260,
            filters: 260,
            windows: [window(51, 1, 25), window(5, 1, 2)],
            ..DEPTHWISE
        },
    ] {
        spec.check(1);
    }
}

#[test]
fn winograd_is_right_for_any_padding_and_any_count_of_squares() {
    let uneven = Window {
        before: 0,
        after: 3,
        ..window(3, 1, 0)
    };
    for spec in [
        WINOGRAD,
        Spec {
            sizes: [1, 11, 14],
            channels: 32,
            filters: 3,
            windows: [uneven, window(3, 1, 0)],
            view: View::Padded,
            ..WINOGRAD
        },
        Spec {
            sizes: [1, 4, 36],
            channels: 32,
            filters: 17,
            ..WINOGRAD
        },
        Spec {
            sizes: [3, 8, 44],
            channels: 32,
            filters: 1,
            has_bias: false,
            ..WINOGRAD
        },
    ] {
        assert_eq!(spec.driver(), "winograd");
        spec.check(1);
    }
}

#[test]
fn winograd_keeps_the_documented_accuracy_even_where_nothing_cancels() {
    let built = WINOGRAD.build_with(1, |case| 1.0 + case.fraction());
    let wanted = WINOGRAD.naive(&built);
    let norm = wanted
        .iter()
        .map(|each| each.value.powi(2))
        .sum::<f64>()
        .sqrt();
    for outputs in built.case.run(built.conv) {
        let errors = outputs[0]
            .iter()
            .zip(&wanted)
            .map(|(got, wanted)| (got - wanted.value).powi(2));
        assert!(errors.sum::<f64>().sqrt() < 1e-5 * norm);
    }
}

#[test]
fn an_infinity_or_a_nan_reaches_only_the_windows_that_cover_it() {
    for flaw in [f64::INFINITY, f64::NAN] {
        let mut places = 0..;
        let built = WINOGRAD.build_with(1, |case| match places.next() {
            Some(1000) => flaw,
            _ => case.fraction(),
        });
        let wanted = WINOGRAD.naive(&built);
        assert_eq!(
            wanted.iter().filter(|each| !each.value.is_finite()).count(),
            9 * WINOGRAD.filters
        );
        for outputs in built.case.run(built.conv) {
            for (&got, wanted) in outputs[0].iter().zip(&wanted) {
                match wanted.value.is_finite() {
                    true => assert_close(&[got], &[*wanted], DType::F32),
                    false => assert_same(&[got], &[wanted.value]),
                }
            }
        }
    }
}

#[test]
fn an_image_gets_the_same_bits_in_any_batch() {
    let deep = Spec {
        sizes: [1, 1, 1],
        channels: 600,
        filters: 20,
        ..PRODUCT
    };
    for spec in [
        deep,
        Spec {
            filters: 17,
            ..WINOGRAD
        },
        DEPTHWISE,
    ] {
        let [_, height, width] = spec.sizes;
        let [alone, together] = [1, 5].map(|batch| {
            let spec = Spec {
                sizes: [batch, height, width],
                view: View::BroadcastFirstAxis,
                ..spec
            };
            let built = spec.build(1);
            built.case.run(built.conv)
        });
        for (alone, together) in alone.iter().zip(together) {
            assert_eq!(alone[0].repeat(5), together[0]);
        }
    }
}

/// Maps of the sums (input 0), a residual (1) and a vector (2). The first five are applied in registers.
fn expressions() -> Vec<Vec<Node>> {
    use BinaryFn::{Add, Maximum, Minimum, Multiply};
    use Node::{Binary, Input};

    let number = |value| Node::Constant(Scalar::Float(value));
    let clip = |x: usize| {
        [
            number(0.0),
            Binary(Maximum, x, x + 1),
            number(0.75),
            Binary(Minimum, x + 2, x + 3),
        ]
    };
    let residual = [Input(0), Input(1), Binary(Add, 1, 0)];
    let ramp = [
        Input(0),
        number(0.2),
        Binary(Multiply, 0, 1),
        number(0.5),
        Binary(Add, 2, 3),
    ];
    vec![
        residual.to_vec(),
        [&residual[..], &clip(2)[..2]].concat(),
        [&[Input(0)][..], &clip(0)].concat(),
        [&residual[..], &clip(2)].concat(),
        [&ramp[..], &clip(4), &[Input(0), Binary(Multiply, 9, 8)]].concat(),
        [&ramp[..], &clip(4), &[Input(1), Binary(Multiply, 9, 8)]].concat(),
        vec![Input(0), number(f64::NAN), Binary(Maximum, 0, 1)],
        vec![Input(0), Node::Unary(UnaryFn::Gelu, 0)],
        vec![
            Input(0),
            Input(2),
            Binary(Multiply, 0, 1),
            Input(1),
            Binary(Add, 2, 3),
        ],
        vec![
            Input(0),
            Node::Position,
            Input(1),
            Node::Select(2, 0, 1),
            Binary(Add, 3, 1),
        ],
    ]
}

#[test]
fn a_fused_map_gives_the_bits_of_a_map_kernel() {
    let deep = Spec {
        sizes: [1, 1, 7],
        channels: 520,
        filters: 20,
        ..PRODUCT
    };
    let small = Spec {
        channels: 32,
        filters: 17,
        ..WINOGRAD
    };
    for spec in [PRODUCT, deep, small, DEPTHWISE] {
        let Built { case, conv, .. } = spec.build(1);
        let sums = case.run(conv);
        let plain = expressions()
            .into_iter()
            .map(|expr| (expr, View::Contiguous, DType::F32));
        let first = || expressions().swap_remove(1);
        let unusual = [
            (first(), View::Padded, DType::F32),
            (vec![Node::Input(0)], View::Padded, DType::F32),
            (first(), View::Contiguous, DType::F16),
        ];
        for (expr, view, dtype) in plain.chain(unusual) {
            let map_of = |case: &mut Case, sums: Operand| {
                let sizes = sums.shape().clone();
                let mut own = Case::new(2);
                let mut draw =
                    |_: &mut Case| [0.0, f64::NAN, own.fraction() - 0.5][own.below(9).min(2)];
                let residual = case.input_with(DType::F32, &sizes, view, &mut draw).operand;
                let vector = case.input_with(DType::F32, &sizes[3..], View::Contiguous, &mut draw);
                let used = expr.iter().map(|node| match node {
                    Node::Input(nth) => nth + 1,
                    _ => 0,
                });
                let inputs = [sums, residual, vector.operand.broadcast_to(&sizes).unwrap()];
                Map {
                    expr: expr.iter().copied().collect(),
                    compute: Compute::F32,
                    inputs: inputs.into_iter().take(used.max().unwrap()).collect(),
                    output: case.output(dtype, &sizes, view),
                }
            };
            let Built {
                mut case, mut conv, ..
            } = spec.build(1);
            let map = Some(map_of(&mut case, conv.output.clone()));
            conv.epilogue = Some(Box::new(Epilogue { map, top_k: None }));
            for (nth, fused) in case.run(conv).iter().enumerate() {
                let mut case = Case::new(0);
                let values = &sums[nth][0];
                // The input ends where its buffer does, so that starts with some other values.
                let skipped = values.len().next_multiple_of(16) - values.len();
                let mut values = std::iter::repeat_n(&0.0, skipped).chain(values);
                let sizes = spec.out_sizes().unwrap();
                let stored = case.input_with(DType::F32, &sizes, View::Contiguous, |_| {
                    *values.next().unwrap()
                });
                let map = map_of(&mut case, stored.operand);
                assert_same(&fused[0], &case.run(map)[nth][0]);
            }
        }
    }
}
