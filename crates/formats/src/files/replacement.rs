//! Writes a file so that a crash or a full disk leaves the old one whole.

use std::ffi::OsStr;
use std::io::{self, Write};

use cap_std::fs::Dir;
use cap_tempfile::TempFile;

/// A file with no name yet. Dropping it leaves nothing behind.
pub struct Replacement<'d> {
    folder: &'d Dir,
    file: TempFile<'d>,
}

impl<'d> Replacement<'d> {
    pub fn new(folder: &'d Dir) -> io::Result<Self> {
        Ok(Self {
            folder,
            file: TempFile::new(folder)?,
        })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    /// Syncs the file to disk and moves it to `name`. Returns its size.
    pub fn commit(self, name: &OsStr) -> io::Result<u64> {
        let file = self.file.as_file();
        if let Ok(old) = self.folder.metadata(name) {
            file.set_permissions(old.permissions())?;
        }
        file.sync_all()?;
        let size = file.metadata()?.len();
        self.file.replace(name)?;
        // A `Dir` may be a handle that cannot be synced.
        self.folder.open(".")?.sync_all()?;
        Ok(size)
    }
}
