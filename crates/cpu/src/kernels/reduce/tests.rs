//! Checks reductions against a naive loop over each line.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Reduce, ReduceKind};
use tenside_core::tensor::DType;

use crate::testing::*;

/// The first six take any dtype, and the rest only floats.
const KINDS: &[ReduceKind] = &[
    ReduceKind::Sum,
    ReduceKind::Max,
    ReduceKind::Min,
    ReduceKind::ArgMax,
    ReduceKind::ArgMin,
    ReduceKind::All,
    ReduceKind::Mean,
    ReduceKind::Var { correction: 0.0 },
    ReduceKind::Norm { p: 2.0 },
];

fn naive(kind: ReduceKind, line: &[f64]) -> Approx {
    let exact = |value| Approx { value, error: 0.0 };
    let sum = |term: &dyn Fn(f64) -> f64| Approx::sum(DType::F64, line.iter().map(|&x| term(x)));
    let extreme = |pick| line.iter().copied().fold(line[0], pick);
    let index_of = |value| exact(line.iter().position(|&x| x == value).unwrap() as f64);
    let len = line.len() as f64;
    let max: fn(f64, f64) -> f64 = f64::max;
    match kind {
        ReduceKind::Sum => sum(&|x| x),
        ReduceKind::Max => exact(extreme(max)),
        ReduceKind::Min => exact(extreme(f64::min)),
        ReduceKind::ArgMax => index_of(extreme(max)),
        ReduceKind::ArgMin => index_of(extreme(f64::min)),
        ReduceKind::All => exact(line.iter().all(|&x| x != 0.0).into()),
        ReduceKind::Mean => sum(&|x| x / len),
        ReduceKind::Var { .. } => {
            let mean = sum(&|x| x / len);
            let mut variance = sum(&|x| (x - mean.value).powi(2) / len);
            variance.error += mean.error.powi(2);
            variance
        }
        _ => {
            let squares = sum(&|x| x * x);
            let value = squares.value.sqrt();
            Approx {
                value,
                error: (squares.value + squares.error).sqrt() - value,
            }
        }
    }
}

fn check(seed: u64, kind: ReduceKind, dtype: DType, sizes: &[usize], axes: usize, view: View) {
    let mut case = Case::new(seed);
    let input = case.input(dtype, sizes, view);
    let (kept, reduced) = sizes.split_at(sizes.len() - axes);
    let lines = input.values.chunks(reduced.iter().product());
    let wanted = Vec::from_iter(lines.map(|line| naive(kind, line)));
    let output_dtype = match kind {
        ReduceKind::All => DType::Bool,
        ReduceKind::ArgMax | ReduceKind::ArgMin => DType::I64,
        ReduceKind::Sum if dtype.is_integer() => DType::I64,
        _ => dtype,
    };
    let output = case.output(output_dtype, kept, View::Contiguous);
    for outputs in case.run(Reduce {
        kind,
        axes,
        input: input.operand,
        output,
    }) {
        assert_close(&outputs[0], &wanted, output_dtype);
    }
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn a_reduction_matches_the_naive_one(
        seed: u64,
        (kind, dtype) in prop_oneof![
            (select(&KINDS[..6]), select(NUMBERS)),
            (select(KINDS), select(FLOATS)),
        ],
        sizes in [1..4usize, 1..14, 1..45],
        axes in 0..3usize,
        view in input_view(),
    ) {
        check(seed, kind, dtype, &sizes, axes, view);
    }
}

#[test]
fn threads_share_the_segments_of_long_lines() {
    check(
        1,
        ReduceKind::Sum,
        DType::F64,
        &[1, 70_001],
        1,
        View::Contiguous,
    );
    check(
        1,
        ReduceKind::ArgMax,
        DType::I8,
        &[9, 7_401],
        1,
        View::Transposed,
    );
}

#[test]
fn channels_last_images_are_averaged_across_bands_and_groups_of_channels() {
    for channels in [8, 43] {
        check(
            1,
            ReduceKind::Mean,
            DType::F32,
            &[2, channels, 9, 9],
            2,
            View::ChannelsLast,
        );
    }
}
