//! Checks determinants against expansion by minors.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::Det;
use tenside_core::tensor::DType;

use crate::testing::*;

fn by_minors(matrix: &[f64], side: usize) -> f64 {
    if side == 0 {
        return 1.0;
    }
    let term = |column: usize| {
        let others = (side..matrix.len()).filter(|nth| nth % side != column);
        let minor: Vec<f64> = others.map(|nth| matrix[nth]).collect();
        [1.0, -1.0][column % 2] * matrix[column] * by_minors(&minor, side - 1)
    };
    (0..side).map(term).sum()
}

fn check(seed: u64, dtype: DType, [count, side]: [usize; 2], view: View) {
    let mut case = Case::new(seed);
    let input = case.input(dtype, &[count, side, side], view);
    let naive = |matrix| Approx {
        value: by_minors(matrix, side),
        error: 1e-13,
    };
    let wanted: Vec<_> = input.values.chunks(side * side).map(naive).collect();
    let output = case.output(dtype, &[count], View::Contiguous);
    let input = input.operand;
    for outputs in case.run(Det { input, output }) {
        assert_close(&outputs[0], &wanted, dtype);
    }
}

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn a_determinant_matches_expansion_by_minors(
        seed: u64,
        dtype in select(FLOATS),
        sizes in [1..9usize, 1..6],
        view in input_view(),
    ) {
        check(seed, dtype, sizes, view);
    }
}

#[test]
fn determinants_work_across_tiles() {
    check(1, DType::F32, [2500, 3], View::Padded);
}

#[test]
fn a_determinant_overflows_only_if_its_result_does() {
    let mut case = Case::new(1);
    let mut diagonal = [900, 900, -900, -899].into_iter().cycle();
    let mut nth = 0;
    let input = case.input_with(DType::F64, &[4, 4], View::Contiguous, |_| {
        nth += 1;
        match nth % 5 {
            1 => 2f64.powi(diagonal.next().unwrap()),
            _ => 0.0,
        }
    });
    let output = case.output(DType::F64, &[1], View::Contiguous);
    let input = input.operand;
    for outputs in case.run(Det { input, output }) {
        assert_same(&outputs[0], &[2.0]);
    }
}
