//! Keeps `shared/` on disk: what each kind of value is as records and blobs, and how it comes back.
//!
//! `tenside-store` makes those durable. docs/architecture.md describes the format.

mod blobs;
mod model_files;
mod records;
mod restore;
mod save;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use tenside_core::error::{Error, Reason, Result};
use tenside_store::{ErrorKind, Record, Snapshot};

pub(crate) use self::model_files::{Recorder, StoredFiles};
pub(crate) use self::records::is_name_key;
pub(crate) use self::save::NameChange;

const DEFAULT_FOLDER: &str = "./tenside-store";

/// The value of `--store`.
#[derive(Clone, Debug)]
pub(crate) enum StoreSpec {
    Memory,
    Folder(PathBuf),
}

impl FromStr for StoreSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "memory" => Ok(Self::Memory),
            _ if text.is_empty() || text.contains("://") => Err("a store is a folder, or `memory`"),
            _ => Ok(Self::Folder(text.into())),
        }
    }
}

pub(crate) struct Store {
    disk: tenside_store::Store,
    folder: PathBuf,
}

/// What a store held when it was opened.
pub(crate) struct Contents(Vec<(Vec<u8>, Record)>);

impl Store {
    /// Locks the folder. The default one is made only at the first write. `None` is for `memory`.
    pub(crate) fn open(spec: Option<&StoreSpec>) -> Result<Option<(Self, Contents)>> {
        let folder = match spec {
            Some(StoreSpec::Memory) => return Ok(None),
            Some(StoreSpec::Folder(folder)) => folder,
            None => Path::new(DEFAULT_FOLDER),
        };
        // A server that only reads can do without it, and the first write says what is wrong.
        if spec.is_some()
            && let Err(cause) = tenside_store::Store::make_folder(folder)
        {
            tracing::warn!(?folder, %cause, "cannot make the store's folder");
        }
        let (disk, records) =
            tenside_store::Store::open(folder).map_err(|cause| unreadable(folder, cause))?;
        let folder = folder.into();
        Ok(Some((Self { disk, folder }, Contents(records))))
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        self.disk.snapshot().map_err(|cause| self.unreadable(cause))
    }

    pub(crate) fn unreadable(&self, cause: tenside_store::Error) -> Error {
        unreadable(&self.folder, cause)
    }

    fn unwritable(&self, cause: tenside_store::Error) -> Error {
        let folder = &self.folder;
        tracing::error!(?folder, %cause, "cannot write to the store");
        let (reason, advice) = match cause.kind {
            ErrorKind::Full => (Reason::DiskFull, "free some space, or release some names"),
            _ => (
                Reason::FileAccessFailed,
                "start the server with a --store that it can write, or with `--store memory`",
            ),
        };
        let message = format!("the store {folder:?} cannot be written: {cause}; {advice}");
        Error::new(reason, message)
    }

    /// For what the store holds, which passed its checksum and still makes no sense or cannot be loaded.
    pub(crate) fn cannot_restore(&self, error: Error) -> Error {
        let advice = match error.reason {
            Reason::MemoryLimit => {
                "raise --memory-limit, or --device-memory-limit for a GPU, until it starts, and then release what is not needed"
            }
            Reason::InvalidDevice => "start the server where that device is",
            Reason::FileAccessFailed => return error,
            _ => DAMAGE_ADVICE,
        };
        let message = format!(
            "the store {:?} cannot be loaded: {error}; {advice}",
            self.folder
        );
        Error::new(error.reason, message)
    }
}

const DAMAGE_ADVICE: &str =
    "put a backup in its place, or move it away to start with nothing under shared/";

fn unreadable(folder: &Path, cause: tenside_store::Error) -> Error {
    let advice = match cause.kind {
        ErrorKind::InUse | ErrorKind::NotAStore => {
            "give this server another folder with --store, or `--store memory`"
        }
        ErrorKind::Damaged => DAMAGE_ADVICE,
        ErrorKind::TooNew => "run the release that wrote it, or a newer one",
        ErrorKind::Full | ErrorKind::Io => "mend that, or give another --store",
    };
    let message = format!("the store {folder:?} cannot be read: {cause}; {advice}");
    Error::new(Reason::FileAccessFailed, message)
}
