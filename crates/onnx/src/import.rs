//! Reads a model and translates it, in one call.

use std::path::Path;

use tenside_core::error::Result;
use tenside_core::tensor::Device;
use tenside_formats::{LocalFiles, Root};

use crate::read::{ReadOptions, read};
use crate::translate::{Imported, Options, translate};

/// `path` is an ONNX file or its folder. A large tensor is read on up to `threads` threads.
pub fn import(root: &dyn Root, path: &Path, threads: usize, options: &Options) -> Result<Imported> {
    let cpu = options.backends.open(Device::Cpu)?;
    let read_options = ReadOptions {
        cpu: &*cpu,
        budget: options.budget,
        cancel: options.cancel,
        max_nodes: options.max_nodes,
        threads,
    };
    let (model, _charge) = read(root, path, &read_options)?;
    translate(model, options)
}

/// Imports a model from this machine.
pub fn import_file(path: &Path, options: &Options) -> Result<Imported> {
    import(&LocalFiles, path, 1, options)
}
