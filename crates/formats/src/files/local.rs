//! The files of this machine, by the paths that their owner gives.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use tenside_core::error::{Result, ensure};

use crate::{Charge, Root, Section, file_error};

pub struct LocalFiles;

/// The parent of a bare file name is the empty path, which stands for the current folder.
fn from_here(path: &Path) -> PathBuf {
    Path::new(".").join(path)
}

impl Root for LocalFiles {
    fn open(&self, path: &Path) -> Result<Section> {
        // Opening a pipe would wait for ever.
        let kind = path.metadata().map_err(file_error)?;
        ensure!(kind.is_file(), InvalidFile, "it is not a regular file");
        File::open(path)
            .and_then(Section::local)
            .map_err(file_error)
    }

    fn list(&self, path: &Path, charge: &mut Charge) -> Result<Option<Vec<OsString>>> {
        let path = from_here(path);
        if !path.metadata().map_err(file_error)?.is_dir() {
            return Ok(None);
        }
        let mut names = Vec::new();
        for entry in path.read_dir().map_err(file_error)? {
            let name = entry.map_err(file_error)?.file_name();
            charge.add_allocation(name.capacity())?;
            charge.push(&mut names, name)?;
        }
        Ok(Some(names))
    }

    fn follow_links(&self, path: &Path) -> Result<PathBuf> {
        from_here(path).canonicalize().map_err(file_error)
    }
}
