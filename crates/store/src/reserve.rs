//! A file that keeps room on the disk, since even a commit that only deletes must write new pages.

use std::io;

use crate::disk::Access;
use crate::error::{Context, Result};
use crate::folder::{Folder, RESERVE};

pub(crate) const RESERVE_BYTES: u64 = 4 << 20;
/// The file grows in steps, so that it takes what room there is.
const STEP_BYTES: u64 = 128 << 10;

pub(crate) fn fill(folder: &Folder) -> Result<()> {
    let path = folder.path.join(RESERVE);
    let file = folder
        .disk
        .open(&path, Access::Create)
        .context("write", &path)?;
    let len = file.len().context("read", &path)?;
    for start in (len..RESERVE_BYTES).step_by(STEP_BYTES as usize) {
        match file.allocate(start..RESERVE_BYTES.min(start + STEP_BYTES)) {
            // A limit on each file's size says nothing of the room on the disk.
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => break,
            result => result.context("write", &path)?,
        }
    }
    Ok(())
}

pub(crate) fn release(folder: &Folder) -> io::Result<()> {
    let file = folder
        .disk
        .open(&folder.path.join(RESERVE), Access::Write)?;
    file.set_len(0)?;
    // A journalling file system hands out the blocks again only once their release is on the disk.
    file.sync()
}
