//! A byte that says how to fit a picture, and then its file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [choice, file @ ..] = bytes {
        tenside::fuzzing::decode_picture(file, *choice);
    }
});
