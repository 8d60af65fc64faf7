//! A GGUF file, or the two parts of a split one.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let files = tenside_fuzz::files_of(bytes, 2);
    let names = match files.len() {
        1 => &["m.gguf"][..],
        _ => &["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"],
    };
    let named: Vec<_> = names.iter().copied().zip(files).collect();
    tenside::fuzzing::load(&named, "");
});
