//! Lays out a file that is to be written, so that tensors can then be streamed into it.

use std::path::Path;

use tenside_core::error::{Result, bail, ensure};

use crate::layout::FileLayout;
use crate::numpy::npy;
use crate::{Charge, Item, Metadata, gguf, has_extension, safetensors};

pub struct Outline {
    pub header: Vec<u8>,
    /// What follows the header: the index of each item, and how many zeros come after its bytes.
    pub parts: Vec<(usize, usize)>,
    /// Pays for `header` and `parts`, so keep it for as long as them.
    pub charge: Charge,
}

impl Outline {
    /// The path's extension chooses the format. The items' names must be distinct. The outline's
    /// memory is added to `charge`.
    pub fn new(
        path: &Path,
        items: &[Item],
        metadata: &Metadata,
        mut charge: Charge,
    ) -> Result<Self> {
        ensure!(
            items.iter().all(|item| !item.name.is_empty()),
            InvalidName,
            "a tensor would have no name in the file"
        );
        let lay_out = if has_extension(path, "safetensors") {
            safetensors::lay_out
        } else if has_extension(path, "gguf") {
            gguf::lay_out
        } else if has_extension(path, "npy") {
            npy::lay_out
        } else {
            bail!(
                InvalidFile,
                "{path:?} does not end in .safetensors, .gguf or .npy"
            );
        };
        let FileLayout { header, parts } = lay_out(items, metadata, &mut charge)?;
        Ok(Self {
            header,
            parts,
            charge,
        })
    }
}
