//! Names the kinds of file that are mistaken for an ONNX model, from their first bytes.

use tenside_core::error::{Result, bail};
use tenside_formats::refuse_lfs_pointer;

const TEXT_SAMPLE_BYTES: usize = 512;

pub(super) fn refuse(start: &[u8]) -> Result<()> {
    refuse_lfs_pointer(start)?;
    let cause = match start {
        [] => "the file is empty",
        // A header's length can begin as a model, a zip archive or a pickle does.
        [_, _, _, _, 0, 0, 0, 0, b'{' | b' ', ..] => {
            "it is a safetensors file, which has weights but no graph; import its folder, load it, or export the model to ONNX"
        }
        [b'G', b'G', b'U', b'F', ..] => {
            "it is a GGUF file, which has weights but no graph; load it, or export the model to ONNX"
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a NumPy array, not an ONNX model",
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, as PyTorch's checkpoints are; their pickles could run code and are never read, so export the model to ONNX"
        }
        [0x80, 2..=5, ..] => {
            "it is a pickle, which could run code and is never read; export the model to ONNX"
        }
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            "it is in ONNX Runtime's own ORT format; import the ONNX file that it was made from"
        }
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => {
            "it is a TensorFlow Lite model; convert it to ONNX"
        }
        [0x89, b'H', b'D', b'F', ..] => "it is an HDF5 file, as Keras writes; convert it to ONNX",
        [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first",
        _ if is_text(start) => {
            "it is text, such as a web page or JSON, and not an ONNX model in its binary form"
        }
        _ => return Ok(()),
    };
    bail!(InvalidFile, "{cause}")
}

/// A model has control characters among its first few tags and lengths.
fn is_text(start: &[u8]) -> bool {
    let sample = &start[..start.len().min(TEXT_SAMPLE_BYTES)];
    let is_utf8 = str::from_utf8(sample).map_or_else(|cut| cut.error_len().is_none(), |_| true);
    let is_visible = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    is_utf8 && sample.iter().all(is_visible)
}
