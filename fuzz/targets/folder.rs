//! A folder of files with any names. Each file's first line is its name.

#![no_main]

const MAX_FILES: usize = 8;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let files = tenside_fuzz::named_files_of(bytes, MAX_FILES);
    tenside::fuzzing::load(&files, "");
    if let Some((first, _)) = files.first() {
        tenside::fuzzing::load(&files, first);
    }
});
