//! Lays out a file that is to be written, so that tensors can then be streamed into it.

use std::path::Path;

use super::model::has_extension;
use super::{Metadata, gguf, npy, safetensors};
use crate::error::{Error, Result, bail, ensure, error};
use crate::tensor::{DType, Kind, Shape};

pub(crate) struct Item {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
}

impl Item {
    pub(crate) fn size_bytes(&self) -> u64 {
        self.dtype.bytes_for(self.shape.count()) as u64
    }
}

pub(crate) struct Outline {
    pub(crate) header: Vec<u8>,
    /// What follows the header: the index of each item, and how many zeros come after its bytes.
    pub(crate) parts: Vec<(usize, usize)>,
}

impl Outline {
    /// The path's extension chooses the format. The items' names differ.
    pub(crate) fn new(path: &Path, items: &[Item], metadata: &Metadata) -> Result<Self> {
        ensure!(
            items.iter().all(|item| !item.name.is_empty()),
            InvalidName,
            "a tensor would have no name in the file"
        );
        match ["safetensors", "gguf", "npy"].map(|extension| has_extension(path, extension)) {
            [true, ..] => safetensors::outline(items, metadata),
            [_, true, _] => gguf::outline(items, metadata),
            [.., true] => npy::outline(items, metadata),
            _ => bail!(
                InvalidFile,
                "{path:?} does not end in .safetensors, .gguf or .npy"
            ),
        }
    }
}

pub(super) fn lacks(format: &str, Item { name, dtype, .. }: &Item) -> Error {
    let other = if dtype.kind() == Kind::Block {
        "GGUF"
    } else {
        "safetensors"
    };
    error!(
        InvalidDtype,
        "{name:?} is {dtype}, which {format} lacks; {other} has it"
    )
}
