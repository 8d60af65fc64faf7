//! A tokenizer.json, and then a text or a pair.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let files = tenside_fuzz::files_of(bytes, 3);
    let [text, pair] = [1, 2].map(|nth| files.get(nth).map(|own| String::from_utf8_lossy(own)));
    tenside::fuzzing::tokenize(files[0], &text.unwrap_or_default(), pair.as_deref());
});
