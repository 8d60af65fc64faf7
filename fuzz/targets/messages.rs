//! The body of a request.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tenside::fuzzing::read_messages(bytes));
