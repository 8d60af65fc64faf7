//! Checks softmax and the layer norms against their formulas in f64.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Compute, RowNorm, RowNormKind};
use tenside_core::tensor::DType;

use crate::InstructionSet;
use crate::testing::*;

const KINDS: &[RowNormKind] = &[
    RowNormKind::Softmax,
    RowNormKind::LogSoftmax,
    RowNormKind::Layer { eps: 0.01 },
    RowNormKind::Rms { eps: 0.01 },
];

fn naive(kind: RowNormKind, row: &[f64]) -> Vec<f64> {
    let sum = |term: &dyn Fn(f64) -> f64| row.iter().map(|&x| term(x)).sum::<f64>();
    let each = |result: &dyn Fn(f64) -> f64| row.iter().map(|&x| result(x)).collect();
    let len = row.len() as f64;
    let standardise = |centre: f64, eps: f64| {
        let deviation = (sum(&|x| (x - centre).powi(2)) / len + eps).sqrt();
        each(&|x| (x - centre) / deviation)
    };
    let total = sum(&f64::exp);
    match kind {
        RowNormKind::Softmax => each(&|x| x.exp() / total),
        RowNormKind::LogSoftmax => each(&|x| x - total.ln()),
        RowNormKind::Layer { eps } => standardise(sum(&|x| x) / len, eps),
        RowNormKind::Rms { eps } => standardise(0.0, eps),
    }
}

/// With no view for the output, the norm runs in place. A layer norm must have the same bits with AVX2
/// and AVX-512.
fn check(
    seed: u64,
    kind: RowNormKind,
    dtype: DType,
    sizes: [usize; 2],
    is_affine: bool,
    view: View,
    output_view: Option<View>,
) {
    let mut case = Case::new(seed);
    let input = case.input(dtype, &sizes, view);
    let weight = case.input(DType::F16, &sizes[1..], View::Reversed);
    let bias = case.input(DType::F32, &sizes[1..], View::Strided);
    // A few dozen roundings in the kernel, and one for each term of the reference's sums.
    let precision = 32.0 * epsilon(Compute::of(dtype).dtype()) + sizes[1] as f64 * f64::EPSILON;
    let mut wanted = Vec::new();
    for row in input.values.chunks(sizes[1]) {
        for (nth, value) in naive(kind, row).into_iter().enumerate() {
            let floor = if kind == RowNormKind::Softmax {
                0.0
            } else {
                1.0
            };
            let result = Approx {
                value,
                error: precision * value.abs().max(floor),
            };
            wanted.push(match is_affine {
                true => result.scale_and_shift(weight.values[nth], bias.values[nth]),
                false => result,
            });
        }
    }
    let donor = output_view.is_none().then_some(input.operand.slot);
    let norm = RowNorm {
        kind,
        output: match output_view {
            Some(view) => case.output(dtype, &sizes, view),
            None => case.output_over(&input.operand, dtype),
        },
        input: input.operand,
        weight: is_affine.then_some(weight.operand),
        bias: is_affine.then_some(bias.operand),
    };
    let mut with_avx2 = None;
    for (set, outputs) in instruction_sets()
        .into_iter()
        .zip(case.run_in_place(norm, donor))
    {
        assert_close(&outputs[0], &wanted, dtype);
        if set >= InstructionSet::Avx2 && KINDS[2..].contains(&kind) {
            assert_same(&outputs[0], with_avx2.get_or_insert(outputs[0].clone()));
        }
    }
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn a_row_norm_matches_its_formula(
        seed: u64,
        kind in select(KINDS),
        dtype in select(FLOATS),
        sizes in [1..5usize, 1..140],
        is_affine: bool,
        (input, output) in prop_oneof![
            (input_view(), output_view().prop_map(Some)),
            (output_view(), Just(None)),
        ],
    ) {
        check(seed, kind, dtype, sizes, is_affine, input, output);
    }
}

#[test]
fn long_rows_are_normalised_in_place_across_tiles() {
    check(
        1,
        KINDS[2],
        DType::F32,
        [9, 4101],
        true,
        View::Contiguous,
        None,
    );
}

#[test]
fn many_short_rows_are_normalised_in_groups_into_a_large_result() {
    for &kind in KINDS {
        check(
            1,
            kind,
            DType::F32,
            [150, 99],
            true,
            View::Contiguous,
            Some(View::Contiguous),
        );
    }
}

#[test]
fn a_layer_norm_measures_a_nearly_constant_row_about_its_exact_mean() {
    let mut case = Case::new(1);
    let input = case.input_with(DType::F32, &[3, 99], View::Contiguous, |case| {
        1e7 + f64::from(case.below(40) == 0)
    });
    let kind = RowNormKind::Layer { eps: 1e-9 };
    let exact = input.values.chunks(99).flat_map(|row| naive(kind, row));
    let wanted = Vec::from_iter(exact.map(|value| Approx { value, error: 1e-5 }));
    let norm = RowNorm {
        kind,
        input: input.operand,
        weight: None,
        bias: None,
        output: case.output(DType::F32, &[3, 99], View::Contiguous),
    };
    for outputs in case.run(norm) {
        assert_close(&outputs[0], &wanted, DType::F32);
    }
}
