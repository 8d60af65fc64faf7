//! An ONNX model, and perhaps a file with its external data.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let files = tenside_fuzz::files_of(bytes, 2);
    let named: Vec<_> = ["model.onnx", "data"].into_iter().zip(files).collect();
    tenside::fuzzing::import(&named);
});
