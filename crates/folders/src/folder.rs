//! A model's folder: which files it has, and its settings files.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tenside_core::error::{Result, ensure};
use tenside_formats::json::replace_non_finite_numbers;
use tenside_formats::{
    Charge, Root, file_error, has_extension, in_file, json_text, refuse_lfs_pointer,
};
use tenside_onnx::ReadOptions;

use crate::settings::{Settings, parse};

/// A config.json with 21,000 labels has 2 MB.
const MAX_SETTINGS_BYTES: u64 = 16 << 20;

/// A client lets the server read only some of a folder's files, so none is opened unless it is listed.
pub(crate) struct Folder<'a> {
    pub(crate) root: &'a dyn Root,
    pub(crate) path: PathBuf,
    pub(crate) options: &'a ReadOptions<'a>,
    /// Without hidden files.
    names: Vec<OsString>,
    _charge: Charge,
}

pub(crate) struct SettingsFile {
    pub(crate) path: PathBuf,
    /// Null if there is no such file.
    pub(crate) value: Value,
    _charge: Charge,
}

impl SettingsFile {
    pub(crate) fn settings(&self) -> Result<Settings<'_>> {
        Settings::new(&self.path, &self.value)
    }
}

impl<'a> Folder<'a> {
    /// Gives `None` if the path is not a folder.
    pub(crate) fn open(
        root: &'a dyn Root,
        path: &Path,
        options: &'a ReadOptions<'a>,
    ) -> Result<Option<Self>> {
        let mut charge = Charge::new(options.budget);
        let Some(mut names) = in_file(path, root.list(path, &mut charge))? else {
            return Ok(None);
        };
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        Ok(Some(Self {
            root,
            path: path.into(),
            options,
            names,
            _charge: charge,
        }))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().filter_map(|name| name.to_str())
    }

    pub(crate) fn subfolder(&self, name: &str) -> Result<Option<Self>> {
        match self.has(name) {
            true => Self::open(self.root, &self.path.join(name), self.options),
            false => Ok(None),
        }
    }

    pub(crate) fn has_onnx_file(&self) -> Result<bool> {
        let is_onnx = |name: &OsString| has_extension(Path::new(name), "onnx");
        let has_own = |folder: &Self| folder.names.iter().any(is_onnx);
        Ok(has_own(self) || self.subfolder("onnx")?.as_ref().is_some_and(has_own))
    }

    /// A file that is not there has no settings.
    pub(crate) fn settings_file(&self, name: &str) -> Result<SettingsFile> {
        let path = self.path.join(name);
        let mut charge = Charge::new(self.options.budget);
        let mut read = || {
            let mut bytes = read_whole(self.root, &path, MAX_SETTINGS_BYTES, &mut charge)?;
            replace_non_finite_numbers(&mut bytes);
            self.options.cancel.check()?;
            parse(json_text(&bytes)?, &mut charge)
        };
        let value = match self.has(name) {
            true => in_file(&path, read())?,
            false => Value::Null,
        };
        Ok(SettingsFile {
            path,
            value,
            _charge: charge,
        })
    }
}

pub(crate) fn read_whole(
    root: &dyn Root,
    path: &Path,
    max_bytes: u64,
    charge: &mut Charge,
) -> Result<Vec<u8>> {
    let mut file = root.open(path)?;
    let len = file.file_len();
    ensure!(
        len <= max_bytes,
        LimitExceeded,
        "its {len} bytes are past the limit of {max_bytes}"
    );
    ensure!(len > 0, InvalidFile, "the file is empty");
    let mut bytes = charge.zeros(len as usize)?;
    file.source().will_read(0..len);
    file.read_exact(&mut bytes).map_err(file_error)?;
    ensure!(
        !file.source().has_changed().map_err(file_error)?,
        FileAccessFailed,
        "it changed while it was read; import it again when it has been written"
    );
    refuse_lfs_pointer(&bytes)?;
    Ok(bytes)
}
