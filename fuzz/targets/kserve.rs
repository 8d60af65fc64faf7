//! A `ModelInferRequest` as it comes off the wire.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};

fuzz_target!(|bytes: &[u8]| tenside::fuzzing::read_kserve_request(bytes));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    tenside_fuzz::mutate_message(data, size, max_size, seed)
});
