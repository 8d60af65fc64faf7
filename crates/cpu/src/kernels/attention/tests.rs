//! Checks attention against a softmax over all the scores at once.

use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Attention, Compute};
use tenside_core::tensor::DType;

use crate::testing::*;

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn attention_matches_the_naive_one(
        seed: u64,
        dtype in select(FLOATS),
        [queries, keys, size, value_size] in [1..20usize, 1..130, 1..9, 1..9],
        views in [input_view(), input_view(), input_view()],
        mask in proptest::option::of(input_view()),
        is_causal: bool,
    ) {
        // Two query heads share one key head.
        let mut case = Case::new(seed);
        let query = case.input(dtype, &[2, queries, size], views[0]);
        let key = case.input(dtype, &[1, keys, size], views[1]);
        let value = case.input(dtype, &[1, keys, value_size], views[2]);
        let mask = mask.map(|view| case.input(DType::Bool, &[2, queries, keys], view));
        let causal_offset = is_causal.then_some(keys as isize - queries as isize);
        // The values are within ±1, and the weights sum to 1.
        let error = (keys + 32) as f64 * epsilon(Compute::of(dtype).dtype());
        let mut wanted = Vec::new();
        for (row, query) in query.values.chunks(size).enumerate() {
            let weight = |(nth, key): (usize, &[f64])| {
                let is_future = |offset| nth as isize > (row % queries) as isize + offset;
                let is_masked = |mask: &Input| mask.values[row * keys + nth] == 0.0;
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
            mask: mask.map(|mask| mask.operand),
            causal_offset,
            scale: 0.5,
            output: case.output(dtype, &[2, queries, value_size], View::Contiguous),
        };
        for outputs in case.run(attention) {
            assert_close(&outputs[0], &wanted, dtype);
        }
    }
}
