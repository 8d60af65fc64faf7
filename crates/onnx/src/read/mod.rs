//! Reads an ONNX file in one pass from start to end, and then its external data. Each tensor's
//! bytes go straight into its storage.

// From the top layer down. A layer imports only from those below it.
mod graph;

mod order;
mod tensor;
mod value_info;

mod external;
mod sparse;

mod elements;
mod folder;
mod other_formats;
mod wire;

mod options;

#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use tenside_core::backend::{Backend, Cancel};
use tenside_core::error::Result;
use tenside_core::memory::Budget;
use tenside_formats::{Charge, LocalFiles, Root, in_file};

use self::external::ExternalData;
use self::graph::Parser;
pub use self::options::{MAX_NODES, ReadOptions};
use self::wire::Wire;
use crate::model::Model;

/// Reads the model at `path`, which is an ONNX file or its folder. The charge pays for all of the
/// model but its tensors, so keep it for as long as the model.
pub fn read(root: &dyn Root, path: &Path, options: &ReadOptions) -> Result<(Model, Charge)> {
    let path = folder::model_file(root, path, options.budget)?;
    in_file(&path, read_model_file(root, &path, options))
}

/// Reads a model from this machine, with the usual limit on nodes.
pub fn read_file(
    path: &Path,
    cpu: &dyn Backend,
    budget: &Arc<Budget>,
    cancel: &Cancel,
) -> Result<(Model, Charge)> {
    let options = ReadOptions {
        cpu,
        budget,
        cancel,
        max_nodes: MAX_NODES,
        threads: 1,
    };
    read(&LocalFiles, path, &options)
}

fn read_model_file(root: &dyn Root, path: &Path, options: &ReadOptions) -> Result<(Model, Charge)> {
    let file = root.open(path)?;
    file.source().will_read(0..file.file_len());
    let mut wire = Wire::new(file.clone(), options)?;
    other_formats::refuse(wire.peek()?)?;
    let mut external = ExternalData::new(root, path, options);
    let mut model = Parser::new(&mut wire, &mut external, options).model()?;
    external::check_unchanged(&file)?;
    external.read_into(&mut model)?;
    Ok((model, wire.charge))
}
