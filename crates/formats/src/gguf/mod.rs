//! GGUF, versions 2 and 3: typed metadata, a table of tensors, then their aligned bytes.

mod ggml_type;
mod header;
mod parts;
mod read;
mod write;

pub(crate) use self::parts::Parts;
pub(crate) use self::read::read;
pub(crate) use self::write::lay_out;

const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;
