//! Resolves a model's paths: in a volume, on this machine, or on a client's.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tenside_core::error::Result;

use crate::{Charge, Section};

/// Each call may be a round trip to a client, which exposes only files that can be part of a model.
pub trait Root {
    /// Opens a regular file, at its start.
    fn open(&self, path: &Path) -> Result<Section>;

    /// The names in a folder, or `None` if the path is something else. A server's root
    /// reserves their memory first, by adding it to `charge` or in a way of its own.
    fn list(&self, path: &Path, charge: &mut Charge) -> Result<Option<Vec<OsString>>>;

    /// Where a path leads once its links are followed. A client checks its own links, so its root
    /// leaves the path as it is.
    fn follow_links(&self, path: &Path) -> Result<PathBuf> {
        Ok(path.into())
    }
}
