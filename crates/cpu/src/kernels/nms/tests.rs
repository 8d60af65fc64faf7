//! Checks suppression against a naive loop.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Nms, Operand};
use tenside_core::tensor::DType;

use crate::testing::*;

fn number(case: &mut Case, dtype: DType, value: f64) -> Operand {
    (case.input_with(dtype, &[1], View::Contiguous, |_| value)).operand
}

/// Whether two boxes share more than a quarter of their union. It is exact for small integers.
fn overlap(a: &[f64], b: &[f64]) -> bool {
    let span = |x: &[f64], axis: usize| (x[axis].min(x[axis + 2]), x[axis].max(x[axis + 2]));
    let shared = |x: &[f64], y: &[f64]| -> f64 {
        let pairs = [0, 1].map(|axis| (span(x, axis), span(y, axis)));
        let lens = pairs.map(|(x, y)| (x.1.min(y.1) - x.0.max(y.0)).max(0.0));
        lens[0] * lens[1]
    };
    4.0 * shared(a, b) > shared(a, a) + shared(b, b) - shared(a, b)
}

/// A kernel with a threshold of a quarter, and what it should give.
fn random_case(
    case: &mut Case,
    dtype: DType,
    sizes @ [batch, lines, len]: [usize; 3],
    class_count: usize,
    max_count: Option<usize>,
    view: View,
) -> (Nms, Vec<f64>) {
    let boxes = case.input_with(dtype, &[batch, len, 4], view, |case| case.below(20) as f64);
    let draw = |case: &mut Case| case.below(class_count) as f64;
    let classes = case.input_with(DType::I32, &[batch, len], View::Padded, draw);
    let draw = |case: &mut Case| case.below(2 * len + 1).div_ceil(2) as f64 - 1.0;
    let order = case.input_with(DType::I64, &sizes, View::Contiguous, draw);
    let mut wanted = Vec::new();
    for (line, order) in order.values.chunks(len).enumerate() {
        let place = |index: f64| line / lines * len + index as usize;
        let corners = |index| &boxes.values[4 * place(index)..][..4];
        let class = |index| classes.values[place(index)];
        let mut kept: Vec<f64> = Vec::new();
        for &index in order.iter().take_while(|&&index| index >= 0.0) {
            let hides =
                |&by: &f64| class(by) == class(index) && overlap(corners(by), corners(index));
            if !kept.iter().any(hides) {
                kept.push(index);
            }
        }
        kept.truncate(max_count.unwrap_or(len));
        kept.resize(len, -1.0);
        wanted.extend(kept);
    }
    let nms = Nms {
        boxes: boxes.operand,
        classes: (class_count > 1).then_some(classes.operand),
        order: order.operand,
        iou_threshold: number(case, DType::F64, 0.25),
        max_count: max_count.map(|count| number(case, DType::I64, count as f64)),
        output: case.output(DType::I64, &sizes, View::Contiguous),
    };
    (nms, wanted)
}

proptest! {
    #![proptest_config(config(32))]

    #[test]
    fn suppression_matches_the_naive_one(
        seed: u64,
        dtype in select(FLOATS),
        sizes in [1..4usize, 1..4, 1..60],
        class_count in 1..4usize,
        max_count in proptest::option::of(0..9usize),
        view in input_view(),
    ) {
        let mut case = Case::new(seed);
        let (nms, wanted) = random_case(&mut case, dtype, sizes, class_count, max_count, view);
        for outputs in case.run(nms) {
            assert_same(&outputs[0], &wanted);
        }
    }
}

#[test]
fn suppression_works_across_tiles_and_groups() {
    let mut case = Case::new(1);
    let (nms, wanted) = random_case(&mut case, DType::F32, [2, 2, 900], 40, None, View::Padded);
    assert!(wanted.chunks(900).any(|line| line[super::GROUP_LEN] >= 0.0));
    for outputs in case.run(nms) {
        assert_same(&outputs[0], &wanted);
    }
}

#[test]
fn a_threshold_outside_0_to_1_is_an_error() {
    for threshold in [-0.5, 1.5, f64::NAN] {
        let mut case = Case::new(1);
        let (mut nms, _) = random_case(&mut case, DType::F32, [1, 1, 3], 1, None, View::Padded);
        nms.iou_threshold = number(&mut case, DType::F64, threshold);
        let message = case.error_of(nms, &RunOptions::default());
        assert!(message.contains("from 0 to 1"), "{message}");
    }
}
