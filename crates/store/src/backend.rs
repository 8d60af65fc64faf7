//! The catalogue's file as redb sees it, with a guard on the header that says which commit is current.
//!
//! redb never overwrites a page of the current commit, so the header alone decides what the file holds. That gives three
//! things:
//!
//! - One bit of the header picks the current commit, and redb has no checksum for it: flipped, it would bring back the
//!   commit before. So the header's sector, which a disk writes whole or not at all, ends in a CRC-32.
//! - Writing back the header as it was at the last good sync undoes a failed commit, and needs no room.
//! - redb writes nothing but the header when it opens. That stays in memory until `attach`, so a store can be read on a
//!   disk that takes no writes, and a damaged one is left as it was found.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;
use redb::BackendError;

use crate::disk::DiskFile;
use crate::error::{Context, Error, ErrorKind, Result};

const SECTOR_BYTES: usize = 512;
/// redb's header takes 320 of these, and it uses nothing else in the file's first page.
const HEADER_BYTES: usize = SECTOR_BYTES - 4;
/// The byte whose lowest bit picks one of the two commit slots, which redb's file format calls the god byte.
pub(crate) const SLOT_BYTE: usize = 9;

type Header = [u8; HEADER_BYTES];

/// Serves one `redb::Database`, until the first failure.
#[derive(Clone)]
pub(crate) struct Backend(Arc<Shared>);

struct Shared {
    path: PathBuf,
    file: Arc<dyn DiskFile>,
    state: Mutex<State>,
}

struct State {
    header: Header,
    synced_header: Header,
    attached: bool,
    /// Whether a restart is sure to find the commit that is current here.
    settled: bool,
    failure: Option<Error>,
}

impl Backend {
    fn new(path: PathBuf, file: Arc<dyn DiskFile>, header: Header, attached: bool) -> Self {
        let state = Mutex::new(State {
            header,
            synced_header: header,
            attached,
            settled: attached,
            failure: None,
        });
        Self(Arc::new(Shared { path, file, state }))
    }

    /// For a file that is empty.
    pub fn create(path: PathBuf, file: Arc<dyn DiskFile>) -> Self {
        Self::new(path, file, [0; HEADER_BYTES], true)
    }

    pub fn open(path: PathBuf, file: Arc<dyn DiskFile>) -> Result<Self> {
        let mut sector = [0; SECTOR_BYTES];
        file.read_at(0, &mut sector).context("read", &path)?;
        let header = std::array::from_fn(|index| sector[index]);
        if sector[..] != sealed(&header) {
            return Err(Error::damaged(&path, "its header's checksum is wrong"));
        }
        Ok(Self::new(path, file, header, false))
    }

    /// Cuts redb off from the file, and gives a backend that shows `file` as it was at the last good sync.
    pub fn roll_back(&self, file: Arc<dyn DiskFile>) -> Self {
        let path = self.path();
        let text = format!("{path:?} was closed during the read, after another call had failed");
        let mut state = self.0.state.lock();
        state.failure = Some(Error::new(ErrorKind::Io, text));
        Self::new(path.clone(), file, state.synced_header, false)
    }

    pub fn path(&self) -> &PathBuf {
        &self.0.path
    }

    pub fn file(&self) -> &Arc<dyn DiskFile> {
        &self.0.file
    }

    pub fn failure(&self) -> Option<Error> {
        self.0.state.lock().failure.clone()
    }

    /// Changes exactly when a commit becomes durable.
    pub fn synced_slot(&self) -> u8 {
        self.0.state.lock().synced_header[SLOT_BYTE] & 1
    }

    /// Makes the disk agree with the header in memory.
    fn save_header(&self) -> Result<()> {
        let header = self.0.state.lock().header;
        self.0
            .file
            .write_at(0, &sealed(&header))
            .context("write", self.path())?;
        self.0.file.sync().context("sync", self.path())?;
        let mut state = self.0.state.lock();
        state.synced_header = header;
        state.settled = true;
        Ok(())
    }

    pub fn is_settled(&self) -> bool {
        self.0.state.lock().settled
    }

    /// Tries to undo on the disk what was rolled back in memory.
    pub fn settle(&self) {
        if !self.is_settled() {
            let _ = self.save_header();
        }
    }

    /// Lets redb's writes through from now on.
    pub fn attach(&self) -> Result<()> {
        if !self.attached() {
            self.save_header()?;
            self.0.state.lock().attached = true;
        }
        Ok(())
    }

    fn attached(&self) -> bool {
        self.0.state.lock().attached
    }

    /// Runs one of redb's calls, and remembers its failure, which redb may report only as "an earlier error".
    fn run<T>(
        &self,
        verb: &str,
        call: impl FnOnce(&dyn DiskFile) -> io::Result<T>,
    ) -> std::result::Result<T, BackendError> {
        if let Some(failure) = self.failure() {
            return Err(io::Error::other(failure).into());
        }
        call(&*self.0.file).map_err(|error| {
            let failure = Error::io(verb, self.path(), &error);
            self.0.state.lock().failure.get_or_insert(failure);
            error.into()
        })
    }
}

fn sealed(header: &Header) -> Vec<u8> {
    [&header[..], &crc32fast::hash(header).to_le_bytes()].concat()
}

fn unexpected_write() -> io::Error {
    io::Error::other("redb made a write that the store does not expect")
}

impl redb::StorageBackend for Backend {
    fn len(&self) -> std::result::Result<u64, BackendError> {
        self.run("read", |file| file.len())
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> std::result::Result<(), BackendError> {
        self.run("read", |file| file.read_at(offset, into))?;
        if offset < HEADER_BYTES as u64 {
            let header = &self.0.state.lock().header[offset as usize..];
            let len = header.len().min(into.len());
            into[..len].copy_from_slice(&header[..len]);
        }
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> std::result::Result<(), BackendError> {
        self.run("write", |file| {
            if offset >= SECTOR_BYTES as u64 {
                return if self.attached() {
                    file.write_at(offset, bytes)
                } else {
                    Err(unexpected_write())
                };
            }
            let mut state = self.0.state.lock();
            let range = offset as usize..offset as usize + bytes.len();
            state
                .header
                .get_mut(range)
                .ok_or_else(unexpected_write)?
                .copy_from_slice(bytes);
            if state.attached {
                file.write_at(0, &sealed(&state.header))
            } else {
                Ok(())
            }
        })
    }

    fn set_len(&self, len: u64) -> std::result::Result<(), BackendError> {
        self.run("resize", |file| {
            if self.attached() {
                file.set_len(len)
            } else {
                Err(unexpected_write())
            }
        })
    }

    fn sync_data(&self) -> std::result::Result<(), BackendError> {
        self.run("sync", |file| {
            if self.attached() {
                let header = self.0.state.lock().header;
                file.sync()?;
                self.0.state.lock().synced_header = header;
            }
            Ok(())
        })
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().fmt(f)
    }
}
