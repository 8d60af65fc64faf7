//! Reads and writes safetensors, GGUF and NumPy files. Knows only dtypes and shapes.

mod conversion;
mod entry;
mod gguf;
mod model;
mod npy;
mod npy_header;
mod npz;
mod outline;
mod parts;
mod replacement;
mod root;
mod safetensors;
mod section;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

pub(crate) use self::conversion::Conversion;
pub(crate) use self::entry::{Elements, Entry};
pub(crate) use self::model::Model;
pub(crate) use self::outline::{Item, Outline};
pub(crate) use self::replacement::Replacement;
pub(crate) use self::root::Root;
pub(crate) use self::section::{Section, Source};
use crate::error::{Error, error};

pub(crate) type Metadata = BTreeMap<String, String>;

/// The most that a file may say about its tensors. It is the safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// What a failure to read or write a file means to the caller.
pub(crate) fn file_error(cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => {
            error!(FileNotFound, "there is no such file")
        }
        ErrorKind::UnexpectedEof => error!(InvalidFile, "the file is cut short"),
        ErrorKind::InvalidData => error!(InvalidFile, "the file is damaged: {cause}"),
        // These come from a decoder, not from the system.
        ErrorKind::InvalidInput | ErrorKind::Unsupported if cause.raw_os_error().is_none() => {
            error!(InvalidFile, "{cause}")
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            error!(DiskFull, "{cause}")
        }
        _ => error!(FileAccessFailed, "{cause}"),
    }
}

/// A shape from the unsigned sizes in a file.
fn shape_from(
    sizes: impl ExactSizeIterator<Item = u64>,
) -> crate::error::Result<crate::tensor::Shape> {
    use crate::tensor::Shape;
    Shape::check_rank(sizes.len())?;
    Shape::new(sizes.map(|size| size as usize)).map_err(|error| error!(InvalidFile, "{error}"))
}
