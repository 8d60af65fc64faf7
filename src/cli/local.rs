//! Opens this machine's files.

use std::io;
use std::path::Path;

use cap_std::fs::Dir;
use tenside_core::error::{Result, bail};
use tenside_core::memory::Budget;
use tenside_formats::{LocalFiles, Model, file_error, in_file};

use crate::proto::{TensorData, WireDType};

/// The command line has no memory limit of its own.
fn open_model(path: &Path) -> Result<Model> {
    Model::open(&LocalFiles, path, &[], &Budget::server(u64::MAX))
}

/// The server's error would name only the path's last component.
pub(super) fn check_exists(path: &Path) -> Result<()> {
    in_file(path, path.metadata().map(drop).map_err(file_error))
}

/// A file's only tensor, as it is stored, and whether that is with its axes reversed.
pub(super) fn read_tensor(path: &Path) -> Result<(TensorData, bool)> {
    let entries = open_model(path)?.entries;
    let [entry] = &entries[..] else {
        bail!(
            InvalidFile,
            "{path:?} holds {} tensors, and an input is one",
            entries.len()
        );
    };
    let Ok(mut data) = bytemuck::try_zeroed_vec::<u8>(entry.size_bytes()) else {
        bail!(
            LimitExceeded,
            "{path:?} is too large for an input; use `tenside upload` and --argument"
        );
    };
    entry.read_into(&mut data, 1, || Ok(()))?;
    let tensor = TensorData {
        dtype: entry.dtype.to_wire().into(),
        shape: entry.stored_shape()?.to_wire(),
        data: data.into(),
        ..TensorData::default()
    };
    Ok((tensor, entry.column_major))
}

/// The folder in which a file is to be written. It is made if it is missing.
pub(super) fn folder_for(file: &Path) -> io::Result<Dir> {
    let folder = Path::new(".").join(file.parent().unwrap_or(file));
    std::fs::create_dir_all(&folder)?;
    Dir::open_ambient_dir(folder, cap_std::ambient_authority())
}
