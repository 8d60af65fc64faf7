//! A .npy file or a .npz archive. Their first bytes tell them apart.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tenside::fuzzing::load(&[("x", bytes)], "x"));
