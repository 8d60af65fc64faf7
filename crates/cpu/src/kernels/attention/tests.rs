//! Checks attention against a softmax over all the scores at once.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Attention, Compute, Operand};
use tenside_core::tensor::DType;

use crate::testing::*;

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn attention_matches_the_naive_one(
        seed: u64,
        dtype in select(FLOATS),
        [queries, keys, size, value_size] in [1..90usize, 1..130, 1..9, 1..9],
        views in [input_view(), input_view(), input_view()],
        mask in proptest::option::of(input_view()),
        is_mask_by_key: bool,
        is_causal: bool,
    ) {
        // Two query heads share one key head.
        let mut case = Case::new(seed);
        let query = case.input(dtype, &[2, queries, size], views[0]);
        let key = case.input(dtype, &[1, keys, size], views[1]);
        let value = case.input(dtype, &[1, keys, value_size], views[2]);
        let mask_rows = if is_mask_by_key { 1 } else { queries };
        let mask = mask.map(|view| case.input(DType::Bool, &[2, mask_rows, keys], view));
        let causal_offset = is_causal.then_some(keys as isize - queries as isize);
        // The values are within ±1, and the weights sum to 1.
        let error = (keys + 32) as f64 * epsilon(Compute::of(dtype).dtype());
        let mut wanted = Vec::new();
        for (row, query) in query.values.chunks(size).enumerate() {
            let weight = |(nth, key): (usize, &[f64])| {
                let is_future = |offset| nth as isize > (row % queries) as isize + offset;
                let is_masked = |mask: &Input| mask.values[row * mask_rows / queries * keys + nth] == 0.0;
                if causal_offset.is_some_and(is_future) || mask.as_ref().is_some_and(is_masked) {
                    return 0.0;
                }
                (0.5 * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>()).exp()
            };
            let weights = Vec::from_iter(key.values.chunks(size).enumerate().map(weight));
            let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
            for column in 0..value_size {
                let term = |nth| weights[nth] * value.values[nth * value_size + column];
                let value = (0..keys).map(term).sum::<f64>() / total;
                wanted.push(Approx { value, error });
            }
        }
        let attention = Attention {
            query: query.operand,
            key: key.operand,
            value: value.operand,
            mask: mask.map(|mask| mask.operand.broadcast_to(&shape(&[2, queries, keys])).unwrap()),
            causal_offset,
            scale: 0.5,
            segments: None,
            output: case.output(dtype, &[2, queries, value_size], View::Contiguous),
        };
        for outputs in case.run(attention) {
            assert_close(&outputs[0], &wanted, dtype);
        }
    }
}

/// One head of 70 queries and 200 keys. `poison` replaces the keys and values that `is_hidden` picks.
fn masked(dtype: DType, view: View, is_hidden: fn(usize) -> bool, poison: f64) -> Vec<Outputs> {
    let [queries, keys, size] = [70, 200, 4];
    let mut case = Case::new(1);
    let query = case.input(DType::F32, &[1, queries, size], View::Contiguous);
    let mut by_key = |dtype, width: usize, hidden: f64| {
        // The draws end with the tensor's elements, after any that only fill a cache line.
        let mut drawn = 0..;
        let spare = (keys * width).next_multiple_of(64 / DType::block_bytes(dtype)) - keys * width;
        case.input_with(dtype, &[1, keys, width], View::Contiguous, |case| {
            let usual = 0.5 + case.fraction();
            let nth: usize = drawn.next().unwrap();
            if is_hidden(nth.saturating_sub(spare) / width) {
                hidden
            } else {
                usual
            }
        })
        .operand
    };
    let [key, value] = [(); 2].map(|()| by_key(DType::F32, size, poison));
    let hidden = if dtype == DType::Bool {
        0.0
    } else {
        f64::NEG_INFINITY
    };
    let mask: Operand = match view {
        View::Contiguous => by_key(dtype, queries, hidden),
        _ => by_key(dtype, 1, hidden),
    };
    let mask = mask
        .move_to_end(&[1])
        .broadcast_to(&shape(&[1, queries, keys]));
    let output = case.output(DType::F32, &[1, queries, size], View::Contiguous);
    case.run(Attention {
        query: query.operand,
        key,
        value,
        mask: Some(mask.unwrap()),
        causal_offset: None,
        scale: 0.5,
        segments: None,
        output,
    })
}

#[test]
fn hidden_keys_change_no_bit_under_any_kind_of_mask() {
    let first_block_and_more = |key: usize| !(100..=180).contains(&key) || key.is_multiple_of(7);
    for dtype in [DType::Bool, DType::F32] {
        for view in [View::Contiguous, View::BroadcastLastAxis] {
            let clean = masked(dtype, view, first_block_and_more, 1.0);
            assert!(clean[0][0].iter().all(|mean| (0.5..1.5).contains(mean)));
            assert_eq!(masked(dtype, view, first_block_and_more, f64::NAN), clean);
            for outputs in masked(dtype, view, |_| true, f64::NAN) {
                assert_same(&outputs[0], &[0.0; 70 * 4]);
            }
        }
    }
}

#[test]
fn a_stored_mask_counts_as_one_row_only_if_all_of_its_rows_are_equal() {
    // Equal scores and the values 0 and 1 give the share of the visible keys that are the second.
    for (last_row, last_result) in [([1.0, 0.0], 0.0), ([1.0, 1.0], 0.5)] {
        let mut case = Case::new(1);
        let mut given = |sizes: &[usize], values: &[f64]| {
            let mut values = values.iter().cycle();
            let draw = |_: &mut Case| *values.next().unwrap();
            case.input_with(DType::F32, sizes, View::Contiguous, draw)
                .operand
        };
        let addends = [&[1.0, 0.0].repeat(15)[..], &last_row].concat();
        let addends = Vec::from_iter(addends.into_iter().map(f64::ln));
        let attention = Attention {
            query: given(&[2, 8, 1], &[0.0]),
            key: given(&[2, 2, 1], &[0.0]),
            value: given(&[2, 2, 1], &[0.0, 1.0]),
            mask: Some(given(&[2, 8, 2], &addends)),
            causal_offset: None,
            scale: 1.0,
            segments: None,
            output: case.output(DType::F32, &[2, 8, 1], View::Contiguous),
        };
        for outputs in case.run(attention) {
            assert_same(&outputs[0], &[&[0.0; 15][..], &[last_result]].concat());
        }
    }
}

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn a_packed_text_gets_the_bits_that_it_gets_alone(
        seed: u64,
        lens in proptest::collection::vec(prop_oneof![0..20usize, 60..210usize], 1..5),
        size in 1..40usize,
    ) {
        let mut offsets = vec![0];
        lens.iter().for_each(|len| offsets.push(offsets[offsets.len() - 1] + len));
        let total = offsets[lens.len()];
        prop_assume!(total > 0);
        let attend = |tokens: std::ops::Range<usize>, is_packed: bool| {
            let mut case = Case::new(seed);
            let [query, key, value] = [(); 3].map(|()| {
                let all = case.input(DType::F32, &[total, 3, size], View::Contiguous).operand;
                all.narrow(0, tokens.start, tokens.len()).move_to_end(&[0, 2])
            });
            let segments = is_packed.then(|| {
                // The draws end with the tensor's elements, after any that only fill a cache line.
                let spare = offsets.len().next_multiple_of(8) - offsets.len();
                let mut draws = std::iter::repeat_n(&0, spare).chain(&offsets);
                let draw = |_: &mut Case| *draws.next().unwrap() as f64;
                case.input_with(DType::I64, &[offsets.len()], View::Contiguous, draw).operand
            });
            let output = case.output(DType::F32, &[3, tokens.len(), size], View::Contiguous);
            let mask = None;
            case.run(Attention { query, key, value, mask, causal_offset: None, scale: 0.5, segments, output })
        };
        let packed = attend(0..total, true);
        for bounds in offsets.windows(2).filter(|bounds| bounds[0] < bounds[1]) {
            for (packed, alone) in packed.iter().zip(attend(bounds[0]..bounds[1], false)) {
                let heads = packed[0].chunks(total * size);
                let of_text = heads.flat_map(|head| &head[bounds[0] * size..bounds[1] * size]);
                assert_same(&alone[0], &Vec::from_iter(of_text.copied()));
            }
        }
    }
}
