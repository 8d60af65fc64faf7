//! Opens a model from this machine's files.

use std::path::Path;

use tenside_core::error::Result;
use tenside_core::memory::Budget;
use tenside_formats::{LocalFiles, Model, file_error, in_file};

/// The command line has no memory limit of its own.
pub(super) fn open_model(path: &Path) -> Result<Model> {
    Model::open(&LocalFiles, path, &[], &Budget::server(u64::MAX))
}

/// The server's error would name only the path's last component.
pub(super) fn check_exists(path: &Path) -> Result<()> {
    in_file(path, path.metadata().map(drop).map_err(file_error))
}
