//! Checks convolution, pooling and resampling against naive loops.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Conv, Epilogue, Filter, Pool, PoolKind, Resample, Window};
use tenside_core::tensor::DType;

use crate::testing::*;

const FILTERS: &[Filter] = &[
    Filter::Nearest,
    Filter::NearestExact,
    Filter::Linear,
    Filter::Cubic,
];

fn window() -> impl Strategy<Value = Window> {
    let parts = (1..4usize, 1..3usize, 1..3usize, 0..3usize, 0..3usize);
    parts.prop_map(|(size, stride, dilation, before, after)| Window {
        size,
        stride,
        dilation,
        before,
        after,
    })
}

/// How many positions the window takes on an axis of `len`, which is at least 5.
fn output_len(window: Window, len: usize) -> usize {
    (window.before + len + window.after - (window.size - 1) * window.dilation - 1) / window.stride
        + 1
}

/// The image index of each tap of the window at an output pixel, or `None` for one in the padding.
fn taps(windows: [Window; 2], image: [usize; 2], pixel: usize) -> Vec<Option<usize>> {
    let width = output_len(windows[1], image[1]);
    let [ys, xs] = [(0, pixel / width), (1, pixel % width)].map(|(axis, nth): (usize, usize)| {
        let Window {
            size,
            stride,
            dilation,
            before,
            ..
        } = windows[axis];
        let at = |tap: usize| (nth * stride + tap * dilation).checked_sub(before);
        Vec::from_iter((0..size).map(|tap| at(tap).filter(|&at| at < image[axis])))
    });
    let row = |&y: &Option<usize>| xs.iter().map(move |&x| Some(y? * image[1] + x?));
    ys.iter().flat_map(row).collect()
}

#[derive(Clone, Copy, Debug)]
struct ConvSpec {
    batches: usize,
    groups: usize,
    /// The input and output channels of each group.
    channels: [usize; 2],
    image: [usize; 2],
    windows: [Window; 2],
    view: View,
    has_scales_and_bias: bool,
}

impl ConvSpec {
    fn build(self, seed: u64, dtype: DType) -> (Case, Conv, Vec<Approx>) {
        let Self {
            batches,
            groups,
            channels: [inputs, outputs],
            image,
            windows,
            ..
        } = self;
        let [height, width] = [0, 1].map(|axis| output_len(windows[axis], image[axis]));
        let filters = groups * outputs;
        let mut case = Case::new(seed);
        let input = case.input(
            dtype,
            &[batches, groups * inputs, image[0], image[1]],
            self.view,
        );
        let weight = case.input(
            dtype,
            &[filters, inputs, windows[0].size, windows[1].size],
            View::Contiguous,
        );
        let scales = case.input(dtype, &[filters], View::Reversed);
        let bias = case.input(dtype, &[filters], View::Strided);
        let taps = Vec::from_iter((0..height * width).map(|pixel| taps(windows, image, pixel)));
        let naive = |index: usize| {
            let taps = &taps[index % taps.len()];
            let plane = index / (height * width);
            let filter = plane % filters;
            let terms = (0..inputs * taps.len()).map(|k| {
                let channel = plane / outputs * inputs + k / taps.len();
                let pixel = |at| input.values[channel * image[0] * image[1] + at];
                taps[k % taps.len()].map_or(0.0, pixel)
                    * weight.values[filter * inputs * taps.len() + k]
            });
            let sum = Approx::sum(dtype, terms);
            match self.has_scales_and_bias {
                true => sum.scale_and_shift(scales.values[filter], bias.values[filter]),
                false => sum,
            }
        };
        let output = case.output(dtype, &[batches, filters, height, width], View::Contiguous);
        let wanted = (0..output.count()).map(naive).collect();
        let conv = Conv {
            input: input.operand,
            weight: weight.operand,
            scales: self.has_scales_and_bias.then_some(scales.operand),
            bias: self.has_scales_and_bias.then_some(bias.operand),
            windows,
            groups,
            output,
            epilogue: None,
        };
        (case, conv, wanted)
    }

    fn check(self, seed: u64, dtype: DType) {
        let (case, conv, wanted) = self.build(seed, dtype);
        for outputs in case.run(conv) {
            assert_close(&outputs[0], &wanted, dtype);
        }
    }
}

fn conv_spec() -> impl Strategy<Value = ConvSpec> {
    let parts = (
        1..3usize,
        1..3usize,
        [1..4usize, 1..8],
        [5..9usize, 5..14],
        [window(), window()],
        input_view(),
        any::<bool>(),
    );
    parts.prop_map(
        |(batches, groups, channels, image, windows, view, has_scales_and_bias)| ConvSpec {
            batches,
            groups,
            channels,
            image,
            windows,
            view,
            has_scales_and_bias,
        },
    )
}

proptest! {
    #![proptest_config(config(20))]

    #[test]
    fn a_convolution_matches_the_naive_one(
        seed: u64,
        spec in conv_spec(),
        dtype in select(FLOATS),
    ) {
        spec.check(seed, dtype);
    }

    #[test]
    fn a_map_fused_with_a_convolution_changes_no_bit(
        seed: u64,
        spec in conv_spec(),
        view in input_view(),
    ) {
        let (case, conv, _) = spec.build(seed, DType::F32);
        let unfused = case.run(conv);
        let (mut case, mut conv, _) = spec.build(seed, DType::F32);
        let (map, apply_map) = case.residual_relu(&conv.output, view);
        conv.epilogue = Some(Box::new(Epilogue { map: Some(map), top_k: None }));
        for (fused, unfused) in case.run(conv).iter().zip(unfused) {
            assert_same(&fused[0], &apply_map(&unfused[0]));
        }
    }

    #[test]
    fn max_pooling_matches_the_naive_one(
        seed: u64,
        dtype in select([FLOATS, &[DType::U8, DType::I8, DType::I32]].concat()),
        image in [5..12usize, 5..20],
        windows in [window(), window()],
        view in input_view(),
    ) {
        let [height, width] = [0, 1].map(|axis| output_len(windows[axis], image[axis]));
        let mut case = Case::new(seed);
        let input = case.input(dtype, &[3, image[0], image[1]], view);
        let mut wanted = Vec::new();
        for plane in input.values.chunks(image[0] * image[1]) {
            for pixel in 0..height * width {
                let inside = taps(windows, image, pixel).into_iter().flatten();
                wanted.push(inside.map(|at| plane[at]).fold(f64::NEG_INFINITY, f64::max));
            }
        }
        let wanted = rounded(dtype, &wanted);
        let output = case.output(dtype, &[3, height, width], View::Contiguous);
        let pool = Pool { kind: PoolKind::Max, input: input.operand, windows, output };
        for outputs in case.run(pool) {
            assert_same(&outputs[0], &wanted);
        }
    }

    #[test]
    fn pooling_gives_the_same_results_in_either_order_of_axes(
        seed: u64,
        dtype in select(&[DType::F32, DType::F64, DType::F16, DType::U8, DType::I8][..]),
        channels in 1..90usize,
        windows in [window(), window()],
        mean in proptest::option::of(any::<bool>()),
    ) {
        let kind = match mean.filter(|_| dtype.is_float()) {
            Some(exclude_padding) => PoolKind::Mean { exclude_padding },
            None => PoolKind::Max,
        };
        let [height, width] = [0, 1].map(|axis| output_len(windows[axis], 6 + axis));
        let mut case = Case::new(seed);
        let input = case.input_with(dtype, &[2, channels, 6, 7], View::ChannelsLast, |case| {
            match case.below(50) {
                0 => f64::NAN,
                1..5 => f64::MAX,
                _ => 200.0 * case.fraction() - 100.0,
            }
        });
        let [planar, channels_last] = [View::Contiguous, View::ChannelsLast].map(|view| {
            let output = case.output(dtype, &[2, channels, height, width], view);
            case.run(Pool { kind, input: input.operand.clone(), windows, output })
        });
        for (planar, channels_last) in planar.iter().zip(&channels_last) {
            assert_same(&channels_last[0], &planar[0]);
        }
    }

    #[test]
    fn resampling_gives_the_same_results_in_either_order_of_axes(
        channels in 1..20usize,
        from in [1..8usize, 1..8],
        to in [1..8usize, 1..8],
        filter in select(FILTERS),
    ) {
        let mut case = Case::new(0);
        let input = case.input(DType::F32, &[2, channels, from[0], from[1]], View::ChannelsLast);
        let [planar, channels_last] = [View::Contiguous, View::ChannelsLast].map(|view| {
            let output = case.output(DType::F32, &[2, channels, to[0], to[1]], view);
            case.run(Resample {
                filter,
                input: input.operand.clone(),
                steps: [0, 1].map(|axis| from[axis] as f64 / to[axis] as f64),
                align_corners: false,
                antialias: false,
                output,
            })
        });
        prop_assert_eq!(planar, channels_last);
    }

    #[test]
    fn resampling_keeps_a_constant_image_constant(
        from in [1..12usize, 1..12],
        to in [1..12usize, 1..12],
        filter in select(FILTERS),
        antialias: bool,
        view in input_view(),
    ) {
        let mut case = Case::new(0);
        let resample = Resample {
            filter,
            input: case.input_with(DType::F32, &[2, from[0], from[1]], view, |_| 0.75).operand,
            steps: [0, 1].map(|axis| from[axis] as f64 / to[axis] as f64),
            align_corners: false,
            antialias: antialias && matches!(filter, Filter::Linear | Filter::Cubic),
            output: case.output(DType::F32, &[2, to[0], to[1]], View::Contiguous),
        };
        for outputs in case.run(resample) {
            assert_same(&outputs[0], &vec![0.75; 2 * to[0] * to[1]]);
        }
    }
}

#[test]
fn a_convolution_works_across_tiles_and_blocks_of_depth() {
    let window = Window {
        size: 3,
        stride: 1,
        dilation: 1,
        before: 1,
        after: 1,
    };
    let spec = ConvSpec {
        batches: 1,
        groups: 1,
        channels: [59, 7],
        image: [11, 13],
        windows: [window; 2],
        view: View::Contiguous,
        has_scales_and_bias: true,
    };
    spec.check(1, DType::F32);
}
