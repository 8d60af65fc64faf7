//! Checks sorts against the stable sort of the standard library.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::Sort;
use tenside_core::tensor::DType;

use crate::testing::*;

fn check(
    seed: u64,
    dtype: DType,
    [lines, len]: [usize; 2],
    kept: usize,
    descending: bool,
    views: [View; 2],
    mask: Option<View>,
) {
    let mut case = Case::new(seed);
    // There are few distinct values, so that ties show whether the sort is stable.
    let input = case.input_with(dtype, &[lines, len], views[0], |case| {
        match case.below(40) {
            0 => f64::NAN,
            1 => -0.0,
            2 => f64::NEG_INFINITY,
            nth => nth as f64 - 20.0,
        }
    });
    let mask = mask.map(|view| case.input(DType::Bool, &[lines, len], view));
    let mask_values = mask.as_ref().map(|mask| &mask.values[..]);
    let [values, indices] = naive_sort(&input.values, mask_values, len, kept, descending);
    let sort = Sort {
        input: input.operand,
        mask: mask.map(|mask| mask.operand),
        descending,
        values: Some(case.output(dtype, &[lines, kept], views[1])),
        indices: Some(case.output(DType::I64, &[lines, kept], views[1])),
    };
    for outputs in case.run(sort) {
        assert_same(&outputs[0], &rounded(dtype, &values));
        assert_same(&outputs[1], &indices);
    }
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn a_sort_matches_the_naive_one(
        seed: u64,
        dtype in select(NUMBERS),
        sizes in [1..4usize, 1..300],
        kept in prop_oneof![1..9usize, Just(usize::MAX)],
        descending: bool,
        input in input_view(),
        output in output_view(),
        mask in proptest::option::of(input_view()),
    ) {
        check(seed, dtype, sizes, kept.min(sizes[1]), descending, [input, output], mask);
    }
}

#[test]
fn the_segments_of_a_long_line_are_merged() {
    check(
        1,
        DType::F32,
        [1, 66_001],
        2_001,
        true,
        [View::Reversed; 2],
        Some(View::Contiguous),
    );
}

#[test]
#[should_panic(expected = "two outputs share a slot")]
fn values_and_indices_in_one_slot_are_refused() {
    let mut case = Case::new(1);
    let output = case.output(DType::I64, &[4], View::Contiguous);
    let input = case.input(DType::I64, &[4], View::Contiguous).operand;
    case.run(Sort {
        input,
        mask: None,
        descending: false,
        values: Some(output.clone()),
        indices: Some(output),
    });
}
