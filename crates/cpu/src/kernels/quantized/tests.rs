use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{
    DynamicQuantize, Epilogue, IntegerConv, Operand, Requantization, ResidualSum, Rounding, Window,
};
use tenside_core::tensor::DType;

use super::conv::Tiling;
use crate::InstructionSet;
use crate::testing::{Case, Input, View, assert_same, config, cpu, instruction_sets};

const POINT: Window = Window {
    size: 1,
    stride: 1,
    dilation: 1,
    before: 0,
    after: 0,
};

/// How far the sums are taken.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Stage {
    Sums,
    Floats,
    Codes,
    Residual,
}

#[derive(Clone, Copy, Debug)]
struct Spec {
    /// Batch, height, width and channels.
    input: [usize; 4],
    filters: usize,
    windows: [Window; 2],
    /// Of the input's codes and the output's.
    dtype: DType,
    /// The lowest and the highest weight.
    weights: [i32; 2],
    /// Whether each code and each weight is at one end of its range.
    is_extreme: bool,
    /// If it is given, the zero point is the lowest code. All codes are near it, but for this many in 100.
    large_codes: Option<usize>,
    has_zero_points: bool,
    stage: Stage,
}

const MATMUL: Spec = Spec {
    input: [7, 1, 1, 64],
    filters: 16,
    windows: [POINT; 2],
    dtype: DType::U8,
    weights: [-128, 127],
    is_extreme: false,
    large_codes: None,
    has_zero_points: false,
    stage: Stage::Sums,
};

fn integers(case: &mut Case, dtype: DType, sizes: &[usize], [low, high]: [i32; 2]) -> Input {
    case.input_with(dtype, sizes, View::Contiguous, |case| {
        f64::from(low) + case.below((high - low + 1) as usize) as f64
    })
}

/// An operand with these elements.
fn given(case: &mut Case, dtype: DType, sizes: &[usize], values: &[f64]) -> Operand {
    // The elements come last among those that are drawn.
    let per_line = 64 / dtype.block_bytes();
    let skipped = values.len().next_multiple_of(per_line) - values.len();
    let mut all = std::iter::repeat_n(0.0, skipped).chain(values.iter().copied());
    let input = case.input_with(dtype, sizes, View::Contiguous, |_| all.next().unwrap());
    assert_same(&input.values, values);
    input.operand
}

fn naive_steps(rounding: Rounding, steps: f32) -> f32 {
    (steps.round_ties_even()).clamp(rounding.min_steps.into(), rounding.max_steps.into())
}

impl Spec {
    fn code_range(&self) -> [i32; 2] {
        match self.dtype {
            DType::U8 => [0, 255],
            _ => [-128, 127],
        }
    }

    fn draw(&self, case: &mut Case, [low, high]: [i32; 2]) -> f64 {
        match self.is_extreme {
            true => [low, low, high, high, high][case.below(5)].into(),
            false => f64::from(low) + case.below((high - low + 1) as usize) as f64,
        }
    }

    fn rounding(&self, case: &mut Case) -> Rounding {
        let [low, high] = self.code_range().map(|end| end as i16);
        let zero_point = low + case.below(256) as i16;
        Rounding {
            min_steps: [low - zero_point, 0][case.below(2)],
            max_steps: high - zero_point,
            zero_point,
        }
    }

    /// The codes under each output pixel's window, less the zero point.
    fn patches(
        &self,
        codes: &[f64],
        zero_point: f64,
        [rows, columns]: [usize; 2],
    ) -> Vec<Vec<f64>> {
        let [batch, height, width, channels] = self.input;
        let taps = |window: Window, nth: usize, len: usize| {
            (0..window.size).map(move |tap| {
                let padded = nth * window.stride + tap * window.dilation;
                padded.checked_sub(window.before).filter(|&at| at < len)
            })
        };
        let patch = |pixel: usize| {
            let image = pixel / columns / rows;
            let mut patch = Vec::new();
            for y in taps(self.windows[0], pixel / columns % rows, height) {
                for x in taps(self.windows[1], pixel % columns, width) {
                    let first = y
                        .zip(x)
                        .map(|(y, x)| ((image * height + y) * width + x) * channels);
                    let code = |nth| first.map_or(0.0, |first| codes[first + nth] - zero_point);
                    patch.extend((0..channels).map(code));
                }
            }
            patch
        };
        (0..batch * rows * columns).map(patch).collect()
    }

    fn check(&self, seed: u64) {
        let case = &mut Case::new(seed);
        let Self { filters, dtype, .. } = *self;
        let count = |axis: usize| {
            let window = self.windows[axis];
            let padded = self.input[axis + 1] + window.before + window.after;
            let span = (window.size - 1) * window.dilation + 1;
            Some(padded.checked_sub(span)? / window.stride + 1)
        };
        let (Some(rows), Some(columns)) = (count(0), count(1)) else {
            return;
        };
        let shape = [self.input[0], rows, columns, filters];
        let depth = self.windows[0].size * self.windows[1].size * self.input[3];
        let range = self.code_range();
        let input = case.input_with(dtype, &self.input, View::Contiguous, |case| {
            match self.large_codes {
                Some(percent) if case.below(100) >= percent => {
                    self.draw(case, [range[0], range[0] + 32])
                }
                _ => self.draw(case, range),
            }
        });
        let weights: Vec<_> = (0..filters * depth)
            .map(|_| self.draw(case, self.weights))
            .collect();
        let packed_shape = [filters.div_ceil(16), depth.div_ceil(4), 16, 4];
        let mut packed = vec![0.0; packed_shape.iter().product()];
        for (nth, &weight) in weights.iter().enumerate() {
            let [filter, term] = [nth / depth, nth % depth];
            let quad = filter / 16 * packed_shape[1] + term / 4;
            packed[(quad * 16 + filter % 16) * 4 + term % 4] = weight;
        }
        let weight_sums: Vec<f64> = weights.chunks(depth).map(|own| own.iter().sum()).collect();
        let mut optional = |dtype, len, range| {
            (self.has_zero_points).then(|| integers(case, dtype, &[len], range))
        };
        let zero_point = optional(dtype, 1, self.large_codes.map_or(range, |_| [range[0]; 2]));
        let weight_zero_points = optional(DType::I32, filters, [-128, 127]);
        let offsets = optional(DType::I32, filters, [-9999, 9999]);
        let mut floats = |size: f64| {
            let draw = |case: &mut Case| (case.fraction() - 0.5) * size;
            (self.stage > Stage::Sums)
                .then(|| case.input_with(DType::F32, &[filters], View::Contiguous, draw))
        };
        let scales = floats(0.02 / (depth as f64).sqrt());
        let bias = floats(50.0);
        let residual =
            (self.stage == Stage::Residual).then(|| integers(case, dtype, &shape, range));
        let requantization = (self.stage >= Stage::Codes).then(|| Requantization {
            residual: residual.as_ref().map(|_| ResidualSum {
                rounding: self.rounding(case),
                factor: 0.5,
                zero_point: self.rounding(case).zero_point,
                residual_factor: 0.7,
            }),
            rounding: self.rounding(case),
        });

        let at = |own: &Option<Input>, nth: usize| own.as_ref().map_or(0.0, |own| own.values[nth]);
        let patches = self.patches(&input.values, at(&zero_point, 0), [rows, columns]);
        let element = |nth: usize| {
            let filter = nth % filters;
            let terms = patches[nth / filters]
                .iter()
                .zip(&weights[filter * depth..]);
            let offset = at(&weight_zero_points, filter);
            let sum: f64 = terms.map(|(code, weight)| code * (weight - offset)).sum();
            let sum = (sum + at(&offsets, filter)) as i64 as i32;
            let [scale, shift] = [&scales, &bias].map(|own| at(own, filter) as f32);
            let Some(Requantization {
                residual: added,
                rounding,
            }) = requantization
            else {
                return if self.stage == Stage::Sums {
                    sum.into()
                } else {
                    (sum as f32 * scale + shift).into()
                };
            };
            let mut steps = (sum as f32).mul_add(scale, shift);
            if let Some(added) = added {
                let other = at(&residual, nth) as f32 - f32::from(added.zero_point);
                steps = naive_steps(added.rounding, steps)
                    .mul_add(added.factor, other * added.residual_factor);
            }
            f64::from(naive_steps(rounding, steps) + f32::from(rounding.zero_point))
        };
        let mut wanted: Vec<f64> = (0..patches.len() * filters).map(element).collect();

        let output_dtype = match self.stage {
            Stage::Sums => DType::I32,
            Stage::Floats => DType::F32,
            _ => dtype,
        };
        let operand = |own: Option<Input>| own.map(|own| own.operand);
        let mut conv = IntegerConv {
            input: input.operand,
            zero_point: operand(zero_point),
            weight: given(case, DType::I8, &packed_shape, &packed),
            has_small_weights: self.weights.iter().all(|end| end.abs() <= 64),
            weight_sums: given(case, DType::I32, &[filters], &weight_sums),
            weight_zero_points: operand(weight_zero_points),
            offsets: operand(offsets),
            scales: operand(scales),
            bias: operand(bias),
            requantization,
            residual: operand(residual),
            windows: self.windows,
            output: case.output(output_dtype, &shape, View::Contiguous),
            epilogue: None,
        };
        if self.stage == Stage::Floats && self.is_extreme {
            let (map, reference) = case.residual_relu(&conv.output, View::Contiguous);
            wanted = reference(&wanted);
            conv.epilogue = Some(Box::new(Epilogue {
                map: Some(map),
                top_k: None,
            }));
        }
        if self.large_codes.is_some() && instruction_sets().contains(&InstructionSet::Avx2) {
            let tiling = Tiling::new(&cpu(InstructionSet::Avx2, 1), &conv);
            assert_eq!(tiling.for_small_codes.is_none(), conv.has_small_weights);
        }
        for outputs in case.run(conv) {
            assert_same(&outputs[0], &wanted);
        }
    }
}

fn window() -> impl Strategy<Value = Window> {
    let any = (1..4usize, 1..3usize, 1..3usize, 0..3usize, 0..3usize);
    let any = any.prop_map(|(size, stride, dilation, before, after)| Window {
        size,
        stride,
        dilation,
        before,
        after,
    });
    prop_oneof![Just(POINT), any]
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn convolutions_match_a_naive_one(
        input in [1..3usize, 1..6usize, 1..6usize, 1..14usize],
        filters in select(&[1, 7, 16, 33, 48, 64, 70][..]),
        windows in [window(), window()],
        dtype in select(&[DType::U8, DType::I8][..]),
        weights in select(&[[-128, 127], [-64, 64]][..]),
        [is_extreme, has_zero_points] in any::<[bool; 2]>(),
        large_codes in select(&[None, None, Some(0), Some(5), Some(30)][..]),
        stage in select(&[Stage::Sums, Stage::Floats, Stage::Codes, Stage::Residual][..]),
        seed: u64,
    ) {
        Spec {
            input, filters, windows, dtype, weights, is_extreme, large_codes, has_zero_points, stage,
        }.check(seed);
    }
}

#[test]
fn the_largest_codes_do_not_saturate() {
    for weights in [[-128, 127], [-64, 64]] {
        Spec {
            weights,
            is_extreme: true,
            filters: 64,
            ..MATMUL
        }
        .check(1);
    }
}

#[test]
fn small_codes_give_exact_sums_with_any_number_of_outliers() {
    for percent in [0, 1, 10, 20, 40] {
        for weights in [[-128, -128], [-128, 127]] {
            Spec {
                input: [101, 1, 1, 550],
                filters: 70,
                weights,
                is_extreme: true,
                large_codes: Some(percent),
                ..MATMUL
            }
            .check(1);
        }
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn dotprod_is_used_where_it_is_allowed() {
    for set in crate::testing::instruction_sets() {
        let micro = super::micro::MicroKernel::choose(&crate::testing::cpu(set, 1), false);
        assert_eq!(micro.takes_signed_codes, set >= crate::InstructionSet::Neon);
    }
}

#[test]
fn signed_and_unsigned_rows_are_read_where_they_lie_or_copied() {
    for dtype in [DType::U8, DType::I8] {
        Spec {
            dtype,
            has_zero_points: true,
            ..MATMUL
        }
        .check(1);
    }
}

#[test]
fn a_sum_past_i32_wraps() {
    Spec {
        input: [1, 1, 1, 120_000],
        filters: 1,
        weights: [-128, -128],
        is_extreme: true,
        ..MATMUL
    }
    .check(1);
}

#[test]
fn tiles_join_up() {
    for (input, filters) in [([205, 1, 1, 8], 65), ([17, 1, 1, 1030], 130)] {
        Spec {
            input,
            filters,
            has_zero_points: true,
            stage: Stage::Residual,
            ..MATMUL
        }
        .check(1);
    }
    let window = Window {
        size: 3,
        before: 1,
        after: 1,
        ..POINT
    };
    Spec {
        input: [2, 9, 11, 12],
        windows: [window; 2],
        has_zero_points: true,
        ..MATMUL
    }
    .check(1);
}

#[test]
fn an_input_of_padding_alone_gives_the_offsets() {
    let window = Window { before: 2, ..POINT };
    Spec {
        input: [1, 0, 3, 5],
        windows: [window, POINT],
        has_zero_points: true,
        ..MATMUL
    }
    .check(1);
}

#[test]
fn dynamic_quantisation_follows_its_formula() {
    let case = &mut Case::new(1);
    let mut spread = |len: usize, shift: f64| -> Vec<f64> {
        (0..len)
            .map(|_| f64::from((case.fraction() * 3.0 + shift) as f32))
            .collect()
    };
    let ties = (0..=510)
        .map(|half| f64::from(half) / 2.0 - 101.0)
        .collect();
    let step = 7.3f32 / 255.0;
    let near_ties = (0..255).flat_map(|nth| {
        let tie = (nth as f32 + 0.5) * step;
        [tie.next_down(), tie, tie.next_up(), 7.3].map(f64::from)
    });
    let near_ties = near_ties.collect();
    let inputs = [
        spread(20_001, -1.0),
        spread(70, 2.0),
        spread(33, -9.0),
        ties,
        near_ties,
        vec![0.0, -0.0],
        vec![1.0, f64::NAN, -2.0],
        vec![1.0, -f64::NAN],
        vec![f64::INFINITY, -1.0],
        vec![f64::NEG_INFINITY, 1.0],
        vec![f32::from_bits(1).into(), 0.0],
    ];
    for values in inputs {
        let floats = || values.iter().map(|&value| value as f32);
        let low = floats().fold(0.0, f32::min);
        let span = floats().fold(0.0, f32::max) - low;
        let scale = match span {
            _ if floats().any(f32::is_nan) => f32::NAN,
            0.0 => 1.0,
            _ => span / 255.0,
        };
        let zero_point = (-low / scale).round_ties_even() as u8;
        let code = |value: f32| ((value / scale).round_ties_even() + f32::from(zero_point)) as u8;
        let codes: Vec<f64> = floats().map(|value| code(value).into()).collect();
        let kernel = DynamicQuantize {
            input: given(case, DType::F32, &[values.len()], &values),
            codes: case.output(DType::U8, &[values.len()], View::Contiguous),
            scale: case.output(DType::F32, &[1], View::Contiguous),
            zero_point: case.output(DType::U8, &[1], View::Contiguous),
        };
        for outputs in case.run(kernel) {
            assert_same(&outputs[0], &codes);
            assert_same(&outputs[1], &[scale.into()]);
            assert_same(&outputs[2], &[zero_point.into()]);
        }
    }
}
