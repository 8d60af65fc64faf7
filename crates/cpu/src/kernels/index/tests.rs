//! Checks gather and scatter against naive indexing.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Gather, Scatter, ScatterMode};
use tenside_core::tensor::DType;

use crate::testing::*;

/// Indices into an axis of `len`, half of which count from its end.
fn random_indices(case: &mut Case, sizes: &[usize], view: View, len: usize) -> Input {
    case.input_with(DType::I32, sizes, view, |case| {
        case.below(2 * len) as f64 - len as f64
    })
}

fn from_start(index: f64, len: usize) -> usize {
    index.rem_euclid(len as f64) as usize
}

/// `output[i, j] = table[indices[i, j], j]`
fn gather(case: &mut Case, table: &Input, indices: &Input) -> Gather {
    let sizes = indices.operand.shape();
    Gather {
        table: table.operand.narrow(0, 0, 1).broadcast_to(sizes).unwrap(),
        indices: indices.operand.clone(),
        length: table.operand.shape()[0],
        stride: table.operand.layout.strides()[0],
        output: case.output(table.operand.dtype, sizes, View::Contiguous),
    }
}

fn check_gather(seed: u64, dtype: DType, [len, rows, columns]: [usize; 3], views: [View; 2]) {
    let mut case = Case::new(seed);
    let table = case.input(dtype, &[len, columns], views[0]);
    let indices = random_indices(&mut case, &[rows, columns], views[1], len);
    let naive = |(nth, &index)| table.values[from_start(index, len) * columns + nth % columns];
    let wanted = Vec::from_iter(indices.values.iter().enumerate().map(naive));
    let gather = gather(&mut case, &table, &indices);
    for outputs in case.run(gather) {
        assert_same(&outputs[0], &wanted);
    }
}

const MODES: &[ScatterMode] = &[
    ScatterMode::Set,
    ScatterMode::Add,
    ScatterMode::Multiply,
    ScatterMode::Max,
    ScatterMode::Min,
];

fn check_scatter(
    seed: u64,
    dtype: DType,
    [lines, len, count]: [usize; 3],
    mode: ScatterMode,
    views: [View; 3],
) {
    let mut case = Case::new(seed);
    let target = case.input(dtype, &[lines, len], views[0]);
    let updates = match mode {
        // A long product of larger integers would wrap.
        ScatterMode::Multiply => {
            let draw = |case: &mut Case| [-1.0, 1.0, 1.5][case.below(3)];
            case.input_with(dtype, &[lines, count], views[1], draw)
        }
        _ => case.input(dtype, &[lines, count], views[1]),
    };
    let indices = random_indices(&mut case, &[lines, count], views[2], len);
    let mut wanted = target.values;
    for (nth, (&index, &update)) in indices.values.iter().zip(&updates.values).enumerate() {
        let element = &mut wanted[nth / count * len + from_start(index, len)];
        let exact = match mode {
            ScatterMode::Set => update,
            ScatterMode::Add => *element + update,
            ScatterMode::Multiply => *element * update,
            ScatterMode::Max => element.max(update),
            ScatterMode::Min => element.min(update),
        };
        *element = rounded(dtype, &[exact])[0];
    }
    let scatter = Scatter {
        updates: updates.operand,
        indices: indices.operand,
        mode,
        target: target.operand,
    };
    for outputs in case.run(scatter) {
        assert_same(&outputs[0], &wanted);
    }
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn a_gather_matches_naive_indexing(
        seed: u64,
        dtype in select(NUMBERS),
        sizes in [1..9usize, 1..20, 1..45],
        views in [input_view(), input_view()],
    ) {
        check_gather(seed, dtype, sizes, views);
    }

    #[test]
    fn a_scatter_applies_its_updates_in_order(
        seed: u64,
        dtype in select(&[DType::F32, DType::F64, DType::I32, DType::I64][..]),
        sizes in [1..20usize, 1..30, 1..30],
        mode in select(MODES),
        target in output_view(),
        views in [input_view(), input_view()],
    ) {
        check_scatter(seed, dtype, sizes, mode, [target, views[0], views[1]]);
    }
}

#[test]
fn gather_and_scatter_work_across_tiles() {
    check_gather(
        1,
        DType::F32,
        [5, 67, 503],
        [View::Padded, View::BroadcastLastAxis],
    );
    check_scatter(
        1,
        DType::F32,
        [1100, 3, 5],
        ScatterMode::Add,
        [View::Transposed; 3],
    );
}

#[test]
fn an_index_out_of_range_is_an_error() {
    for index in [4.0, -5.0] {
        let mut case = Case::new(1);
        let table = case.input(DType::F32, &[4, 3], View::Contiguous);
        let indices = case.input_with(DType::I64, &[2, 3], View::Contiguous, |_| index);
        let gather = gather(&mut case, &table, &indices);
        let message = case.error_of(gather, &RunOptions::default());
        assert!(
            message.contains(&format!("index {index} is out of range")),
            "{message}"
        );
    }
}
