//! A folder of files with any names. Each file's first line is its name.

#![no_main]

const MAX_FILES: usize = 8;

fn named(file: &[u8]) -> Option<(&str, &[u8])> {
    let end = file.iter().position(|&byte| byte == b'\n')?;
    Some((str::from_utf8(&file[..end]).ok()?, &file[end + 1..]))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let files = tenside_fuzz::files_of(bytes, MAX_FILES);
    let files: Vec<_> = files.into_iter().filter_map(named).collect();
    tenside::fuzzing::load(&files, "");
    if let Some((first, _)) = files.first() {
        tenside::fuzzing::load(&files, first);
    }
});
