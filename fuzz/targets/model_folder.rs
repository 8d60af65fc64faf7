//! A model's folder with its settings files. Each file's first line is its path.

#![no_main]

const MAX_FILES: usize = 16;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tenside::fuzzing::import(&tenside_fuzz::named_files_of(bytes, MAX_FILES));
});
