//! A folder with one safetensors file, or two, or two and their index.

#![no_main]

const NAMES: [&str; 3] = [
    "a.safetensors",
    "b.safetensors",
    "model.safetensors.index.json",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let files = tenside_fuzz::files_of(bytes, NAMES.len());
    let named: Vec<_> = NAMES.into_iter().zip(files).collect();
    tenside::fuzzing::load(&named, "");
});
