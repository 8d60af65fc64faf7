//! Checks bags against a naive loop.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{BagMode, EmbeddingBag, Operand};
use tenside_core::tensor::DType;

use crate::testing::*;

const ROWS: usize = 7;

/// A vector of these values. It is cut from whole cache lines, so no value is drawn for padding.
fn vector(case: &mut Case, values: &[usize]) -> Operand {
    let mut all = values.iter().map(|&value| value as f64);
    let draw = |_: &mut Case| all.next().unwrap_or(0.0);
    let input = case.input_with(DType::I32, &[64], View::Contiguous, draw);
    input.operand.narrow(0, 0, values.len())
}

fn check(seed: u64, dtype: DType, mode: BagMode, [bags, count, width]: [usize; 3], view: View) {
    let mut case = Case::new(seed);
    let table = case.input(dtype, &[ROWS, width], view);
    let draw = |case: &mut Case| case.below(ROWS) as f64;
    let indices = case.input_with(DType::I64, &[count], View::Strided, draw);
    let weights = case.input(DType::F32, &[count], View::Reversed);
    let is_weighted = mode == BagMode::Sum && case.below(2) == 1;
    let padding_row = Some(case.below(2 * ROWS)).filter(|&row| row < ROWS);
    let mut bounds = vec![0, count];
    bounds.extend((1..bags).map(|_| case.below(count + 1)));
    bounds.sort_unstable();

    let mut wanted = Vec::new();
    for (bag, column) in (0..bags * width).map(|nth| (nth / width, nth % width)) {
        let row = |nth: usize| indices.values[nth] as usize;
        let weight = |nth: usize| {
            if is_weighted {
                weights.values[nth]
            } else {
                1.0
            }
        };
        let members = (bounds[bag]..bounds[bag + 1]).filter(|&nth| Some(row(nth)) != padding_row);
        let terms = members.map(|nth| weight(nth) * table.values[row(nth) * width + column]);
        let value = match mode {
            BagMode::Sum => terms.sum(),
            BagMode::Mean => terms.clone().sum::<f64>() / terms.count().max(1) as f64,
            BagMode::Max => terms.reduce(f64::max).unwrap_or(0.0),
        };
        wanted.push(Approx { value, error: 0.0 });
    }
    let result = if dtype.is_plain() { dtype } else { DType::F32 };
    let kernel = EmbeddingBag {
        mode,
        table: table.operand,
        indices: indices.operand,
        offsets: vector(&mut case, &bounds[..bags]),
        weights: is_weighted.then_some(weights.operand),
        padding_row,
        output: case.output(result, &[bags, width], View::Contiguous),
    };
    for outputs in case.run(kernel) {
        assert_close(&outputs[0], &wanted, result);
    }
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn a_bag_matches_the_naive_one(
        seed: u64,
        dtype in select(FLOATS),
        mode in select(&[BagMode::Sum, BagMode::Mean, BagMode::Max][..]),
        sizes in [1..9usize, 1..200, 1..40],
        view in input_view(),
    ) {
        check(seed, dtype, mode, sizes, view);
    }
}

#[test]
fn wide_bags_of_blocks_work_across_tiles() {
    let sizes = [40, 150, 544];
    check(1, DType::Q8_0, BagMode::Mean, sizes, View::Contiguous);
}

#[test]
fn bad_offsets_and_indices_are_errors() {
    for (offsets, last_index, complaint) in [
        ([1, 2, 3], 0, "the offsets must"),
        ([0, 2, 1], 0, "the offsets must"),
        ([0, 2, 4], 0, "the offsets must"),
        ([0, 1, 2], ROWS, "index 7 is out of range"),
    ] {
        let mut case = Case::new(1);
        let kernel = EmbeddingBag {
            mode: BagMode::Sum,
            table: case.input(DType::F32, &[ROWS, 2], View::Contiguous).operand,
            indices: vector(&mut case, &[0, 1, last_index]),
            offsets: vector(&mut case, &offsets),
            weights: None,
            padding_row: None,
            output: case.output(DType::F32, &[3, 2], View::Contiguous),
        };
        let message = case.error_of(kernel, &RunOptions::default());
        assert!(message.contains(complaint), "{message}");
    }
}
