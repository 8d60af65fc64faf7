//! Checks binary search against counting.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Search, SearchKind};
use tenside_core::tensor::DType;

use crate::testing::*;

fn sorts_before(a: f64, b: f64) -> bool {
    a < b || (b.is_nan() && !a.is_nan())
}

fn draw(case: &mut Case, dtype: DType) -> f64 {
    let special = [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0];
    match case.below(25) {
        nth @ ..5 if dtype.is_float() => special[nth],
        nth => nth as f64 - 15.0,
    }
}

fn check(seed: u64, dtype: DType, kind: SearchKind, [len, count]: [usize; 2], view: View) {
    let mut case = Case::new(seed);
    // A reversed view of falling elements. Its buffer is a whole number of cache lines.
    let mut falling: Vec<f64> = (0..256).map(|_| draw(&mut case, dtype)).collect();
    falling.sort_by(|&a, &b| sorts_before(a, b).cmp(&sorts_before(b, a)));
    let mut falling = falling.into_iter();
    let whole = case.input_with(dtype, &[256], View::Reversed, |_| falling.next().unwrap());
    let start = case.below(256 - len);
    let sorted = &whole.values[start..][..len];
    let values = case.input_with(dtype, &[3, count], view, |case| draw(case, dtype));
    let naive = |&value: &f64| {
        let elements = sorted.iter();
        let found = match kind {
            SearchKind::Left => elements.filter(|&&x| sorts_before(x, value)).count(),
            SearchKind::Right => elements.filter(|&&x| !sorts_before(value, x)).count(),
            SearchKind::Contains => sorted.contains(&value).into(),
        };
        found as f64
    };
    let wanted: Vec<f64> = values.values.iter().map(naive).collect();
    let search = Search {
        kind,
        sorted: whole.operand.narrow(0, start, len),
        values: values.operand,
        output: case.output(DType::I64, &[3, count], View::Contiguous),
    };
    for outputs in case.run(search) {
        assert_same(&outputs[0], &wanted);
    }
}

proptest! {
    #![proptest_config(config(64))]

    #[test]
    fn a_search_matches_counting(
        seed: u64,
        dtype in select([NUMBERS, &[DType::Bf16]].concat()),
        kind in select(&[SearchKind::Left, SearchKind::Right, SearchKind::Contains][..]),
        len in prop_oneof![0..4usize, 200..256usize],
        count in 1..400usize,
        view in input_view(),
    ) {
        check(seed, dtype, kind, [len, count], view);
    }
}
