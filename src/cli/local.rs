//! Opens a model from this machine's files.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

use tenside_core::error::{Result, ensure};
use tenside_core::memory::Budget;
use tenside_formats::{Charge, Model, Root, Section, file_error};

/// The command line has no memory limit of its own.
pub(super) fn open_model(path: &Path) -> Result<Model> {
    Model::open(&Local, path, &[], &Budget::server(u64::MAX))
}

struct Local;

impl Root for Local {
    fn open(&self, path: &Path) -> Result<Section> {
        ensure!(
            path.metadata().map_err(file_error)?.is_file(),
            InvalidFile,
            "it is not a regular file"
        );
        File::open(path)
            .and_then(Section::local)
            .map_err(file_error)
    }

    fn list(&self, path: &Path, _: &mut Charge) -> Result<Option<Vec<OsString>>> {
        let names = || {
            path.read_dir()?
                .map(|entry| Ok(entry?.file_name()))
                .collect()
        };
        path.is_dir().then(names).transpose().map_err(file_error)
    }
}
