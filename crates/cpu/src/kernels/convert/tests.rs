//! Checks conversions between layouts and dtypes against a cast of each element.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::Convert;
use tenside_core::tensor::DType;

use crate::testing::*;

/// With no view for the output, the conversion runs in place.
fn check(
    seed: u64,
    [from, to]: [DType; 2],
    sizes: &[usize],
    view: View,
    output_view: Option<View>,
) {
    let mut case = Case::new(seed);
    // Sixteenths are exact in f32, so the reference also rounds only once.
    let input = case.input_with(from, sizes, view, |case| {
        case.below(4000) as f64 / 16.0 - 125.0
    });
    let wanted = rounded(to, &input.values);
    let donor = output_view.is_none().then_some(input.operand.slot);
    let output = match output_view {
        Some(view) => case.output(to, sizes, view),
        None => case.output_over(&input.operand, to),
    };
    for outputs in case.run_in_place(
        Convert {
            input: input.operand,
            output,
            saturate: false,
        },
        donor,
    ) {
        assert_same(&outputs[0], &wanted);
    }
}

proptest! {
    #![proptest_config(config(32))]

    #[test]
    fn a_conversion_casts_each_element(
        seed: u64,
        dtypes in [select(NUMBERS), select(NUMBERS)],
        sizes in [1..3usize, 1..30, 1..70],
        input in input_view(),
        output in output_view(),
    ) {
        check(seed, dtypes, &sizes, input, Some(output));
    }

    #[test]
    fn a_conversion_runs_in_place(
        seed: u64,
        dtypes in [select(&[DType::F32, DType::I32][..]), select(&[DType::F32, DType::I32][..])],
        sizes in [1..30usize, 1..70],
        view in output_view(),
    ) {
        check(seed, dtypes, &sizes, view, None);
    }
}

#[test]
fn a_transposing_copy_works_across_tiles() {
    check(
        1,
        [DType::F32; 2],
        &[131, 77],
        View::Transposed,
        Some(View::Contiguous),
    );
    check(
        1,
        [DType::I32, DType::F32],
        &[131, 77],
        View::Transposed,
        None,
    );
}

#[test]
fn a_copy_moves_channels_last_and_back() {
    use View::{ChannelsLast, Contiguous, Padded};
    for dtype in [DType::F32, DType::I8, DType::F16] {
        for channels in [2, 3, 4, 19, 70] {
            for [from, to] in [
                [Contiguous, ChannelsLast],
                [ChannelsLast, Contiguous],
                [ChannelsLast, Padded],
            ] {
                check(1, [dtype; 2], &[2, channels, 3, 25], from, Some(to));
            }
        }
    }
    check(
        1,
        [DType::F32; 2],
        &[1, 3, 50, 60],
        Contiguous,
        Some(ChannelsLast),
    );
    check(
        1,
        [DType::I8, DType::F32],
        &[2, 9, 3, 5],
        ChannelsLast,
        Some(ChannelsLast),
    );
}

#[test]
fn short_runs_of_every_length_are_copied_whole() {
    for len in 2..70 {
        check(
            1,
            [DType::I8; 2],
            &[3, len],
            View::Padded,
            Some(View::Contiguous),
        );
    }
    check(
        1,
        [DType::F32; 2],
        &[2100, 2],
        View::Contiguous,
        Some(View::Padded),
    );
}

#[test]
fn large_results_are_streamed() {
    for view in [View::Contiguous, View::Transposed] {
        for to in [DType::F32, DType::F16] {
            check(
                1,
                [DType::F32, to],
                &[70, 144],
                view,
                Some(View::Contiguous),
            );
        }
    }
}
