//! Checks cumulative sums and products against a naive loop.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Scan, ScanKind};
use tenside_core::tensor::DType;

use crate::testing::*;

fn check(seed: u64, kind: ScanKind, dtype: DType, sizes: [usize; 2], views: [View; 2]) {
    let mut case = Case::new(seed);
    // Sums of small integers are exact in any order, and so are products of a few twos.
    let input = case.input_with(dtype, &sizes, views[0], |case| match kind {
        ScanKind::Sum => case.below(9) as f64 - 4.0,
        ScanKind::Prod
            if case.below(sizes[1]) < 3 && !matches!(views[0], View::BroadcastLastAxis) =>
        {
            2.0
        }
        ScanKind::Prod => 2.0 * case.below(2) as f64 - 1.0,
    });
    let mut wanted = input.values.clone();
    for line in wanted.chunks_mut(sizes[1]) {
        (1..line.len()).for_each(|nth| match kind {
            ScanKind::Sum => line[nth] += line[nth - 1],
            ScanKind::Prod => line[nth] *= line[nth - 1],
        });
    }
    let output = case.output(dtype, &sizes, views[1]);
    for outputs in case.run(Scan {
        kind,
        input: input.operand,
        output,
    }) {
        assert_same(&outputs[0], &wanted);
    }
}

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn a_scan_matches_the_naive_one(
        seed: u64,
        kind in select(&[ScanKind::Sum, ScanKind::Prod][..]),
        dtype in select(&[DType::F32, DType::F64, DType::I32, DType::I64][..]),
        sizes in [1..12usize, 1..600],
        input in input_view(),
        output in output_view(),
    ) {
        check(seed, kind, dtype, sizes, [input, output]);
    }
}

#[test]
fn a_scan_across_lines_works_across_tiles() {
    let views = [View::Transposed, View::Contiguous];
    check(1, ScanKind::Sum, DType::F32, [1100, 3], views);
    check(1, ScanKind::Prod, DType::F32, [1100, 3], views);
    check(1, ScanKind::Prod, DType::F32, [9, 1100], views);
}
