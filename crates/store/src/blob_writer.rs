//! Writes a large blob's file, and works out its checksum.

use std::ops::Range;
use std::sync::Arc;

use crc32fast::Hasher;
use parking_lot::Mutex;

use crate::blob_file::{BlobFiles, FileBlob, OwnedFile, hash_range};
use crate::disk::DiskFile;
use crate::error::{Context, Error, ErrorKind, Result};

/// So much is written and then checksummed, while it is still in a core's cache.
const PIECE_BYTES: usize = 512 << 10;
/// Writeback starts whenever so much has been written.
const WRITEBACK_BYTES: u64 = 8 << 20;

/// A blob that is being written. Dropping it unfinished removes the file.
pub struct BlobWriter {
    file: Arc<dyn DiskFile>,
    owner: OwnedFile,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    len: u64,
    /// The checksum of the file's first `hashed` bytes.
    hasher: Hasher,
    hashed: u64,
    /// A range around the `dirty_bytes` that were written since writeback last started.
    dirty: Option<Range<u64>>,
    dirty_bytes: u64,
    failure: Option<Error>,
}

impl Progress {
    /// Notes a write, and gives the range whose writeback is due.
    fn add(&mut self, offset: u64, bytes: &[u8]) -> Option<Range<u64>> {
        let end = offset + bytes.len() as u64;
        self.len = self.len.max(end);
        if offset < self.hashed {
            self.hasher.reset();
            self.hashed = 0;
        }
        if offset == self.hashed {
            self.hasher.update(bytes);
            self.hashed = end;
        }
        let dirty = self.dirty.get_or_insert(offset..end);
        *dirty = dirty.start.min(offset)..dirty.end.max(end);
        self.dirty_bytes += bytes.len() as u64;
        if self.dirty_bytes < WRITEBACK_BYTES {
            return None;
        }
        self.dirty_bytes = 0;
        self.dirty.take()
    }
}

impl BlobWriter {
    pub(crate) fn create(files: &Arc<BlobFiles>, id: u64) -> Result<Self> {
        let owner = OwnedFile {
            files: files.clone(),
            id,
        };
        let file = files.folder.create_file(&owner.path())?;
        Ok(Self {
            file,
            owner,
            progress: Mutex::default(),
        })
    }

    /// Writes may come in any order and from any thread. After one has failed, `finish` fails too.
    pub fn write_at(&self, mut offset: u64, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(PIECE_BYTES) {
            if let Err(error) = self.file.write_at(offset, piece) {
                let error = Error::io("write", &self.owner.path(), &error);
                self.note_failure(&error);
                return Err(error);
            }
            let due = self.progress.lock().add(offset, piece);
            if let Some(range) = due {
                self.file.start_writeback(range);
            }
            offset += piece.len() as u64;
        }
        Ok(())
    }

    /// Syncs the file, which ends where its furthest write did.
    pub fn finish(self) -> Result<FileBlob> {
        let Progress {
            len,
            mut hasher,
            hashed,
            failure,
            ..
        } = std::mem::take(&mut *self.progress.lock());
        if let Some(error) = failure {
            return Err(error);
        }
        let path = self.owner.path();
        hash_range(&*self.file, hashed..len, &mut hasher).context("read", &path)?;
        if let Err(error) = self.file.sync().context("sync", &path) {
            self.note_failure(&error);
            return Err(error);
        }
        Ok(FileBlob {
            file: Arc::new(self.owner),
            len,
            checksum: hasher.finalize(),
        })
    }

    fn note_failure(&self, error: &Error) {
        if error.kind == ErrorKind::Full {
            self.owner.files.set_short_of_room(true);
        }
        self.progress.lock().failure = Some(error.clone());
    }
}
