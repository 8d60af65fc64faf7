//! Reads and writes safetensors, GGUF and NumPy files. Knows only dtypes and shapes.

// From the top layer down. A layer imports only from those below it.
mod conversion;
mod model;
mod outline;

mod gguf;
mod numpy;
mod safetensors;

mod collector;
mod entry;
pub mod json;
mod layout;

mod files;

mod charge;
mod quoted;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;

pub use self::charge::Charge;
pub use self::conversion::Conversion;
pub use self::entry::{Elements, Entry};
pub use self::files::{LocalFiles, Replacement, Root, Section, Source};
pub use self::layout::Item;
pub use self::model::Model;
pub use self::outline::Outline;
pub use self::quoted::{Quoted, first_few};
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::tensor::{Dims, Shape};

pub type Metadata = BTreeMap<String, String>;

/// The largest header of any format. It is safetensors' own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Converts an I/O failure to the error that a client sees.
pub fn file_error(cause: io::Error) -> Error {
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

fn zip_error(cause: zip::result::ZipError) -> Error {
    error!(
        InvalidFile,
        "the zip archive is damaged, cut short or of a kind that NumPy does not write: {cause}"
    )
}

/// A JSON file's text, without the byte order mark that some editors put first.
pub fn json_text(bytes: &[u8]) -> Result<&str> {
    let text = str::from_utf8(bytes)
        .map_err(|cause| error!(InvalidFile, "JSON must be saved as UTF-8: {cause}"))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Names the file in an error.
pub fn in_file<T>(path: &Path, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| error.context(format!("{path:?}")))
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension()
        .is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

pub fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        InvalidFile,
        "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    );
    Ok(())
}

/// A shape from the unsigned sizes in a file.
fn shape_from(sizes: impl ExactSizeIterator<Item = u64>) -> Result<Shape> {
    Shape::check_rank(sizes.len())?;
    Shape::new(sizes.map(|size| size as usize)).map_err(|error| error!(InvalidFile, "{error}"))
}

/// The most that a shape's sizes take outside the `Shape` itself, with the allocator's share.
pub fn shape_heap_bytes(shape: &Shape) -> usize {
    match shape.rank() {
        rank if rank <= Dims::new().inline_size() => 0,
        rank => 3 * rank * size_of::<usize>(),
    }
}
