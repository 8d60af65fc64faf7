//! A file that keeps room on the disk, since even a commit that only deletes must write new pages.

use std::io;

use crate::disk::Access;
use crate::error::{Context, Result};
use crate::folder::{Folder, RESERVE};

pub(crate) const RESERVE_BYTES: u64 = 4 << 20;
/// The file grows in steps, so that it takes what room there is.
const STEP_BYTES: u64 = 128 << 10;

/// Fills the reserve, and fails unless a commit of `bytes` would fit beside it.
pub(crate) fn fill(folder: &Folder, bytes: u64) -> Result<()> {
    let path = folder.path.join(RESERVE);
    let file = folder
        .disk
        .open(&path, Access::Create)
        .context("write", &path)?;
    let len = file.len().context("read", &path)?;
    // One step more stands for the commit's own pages.
    let result = (len..RESERVE_BYTES + STEP_BYTES + bytes)
        .step_by(STEP_BYTES as usize)
        .try_for_each(|start| file.allocate(start..start + STEP_BYTES));
    if file.len().context("read", &path)? > RESERVE_BYTES {
        file.set_len(RESERVE_BYTES).context("resize", &path)?;
    }
    match result {
        // A limit on each file's size says nothing of the room on the disk.
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Ok(()),
        result => result.context("write to", &folder.path),
    }
}

pub(crate) fn release(folder: &Folder) -> io::Result<()> {
    let file = folder
        .disk
        .open(&folder.path.join(RESERVE), Access::Write)?;
    file.set_len(0)?;
    // A journalling file system hands out the blocks again only once their release is on the disk.
    file.sync()
}
