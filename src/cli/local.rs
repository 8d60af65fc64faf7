//! Opens a model from this machine's files.

use std::path::Path;

use tenside_core::error::Result;
use tenside_core::memory::Budget;
use tenside_formats::{LocalFiles, Model};

/// The command line has no memory limit of its own.
pub(super) fn open_model(path: &Path) -> Result<Model> {
    Model::open(&LocalFiles, path, &[], &Budget::server(u64::MAX))
}
