//! The front end for all that can be imported: a Hugging Face folder, a tokenizer, or an ONNX model.
//!
//! A folder becomes one program, which goes from texts or pictures to the model's results.

// From the top layer down. A layer imports only from those below it.

mod import;

mod pictures;
mod text;

mod onnx_file;
mod program;

mod folder;

mod settings;

pub use self::import::{Contents, import, read, translate};
