//! The local files that an upload lets the server read: the model that the user named, and no more.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::import_files::ImportFiles;
use crate::proto::path_info::Kind;
use crate::proto::{FileRead, PathInfo};

/// The most that a server may ask for at once.
const MAX_READ_BYTES: u64 = 1 << 20;
/// Some exporters write a file for each tensor. The server reads one after another.
const MAX_OPEN_ONNX_FILES: usize = 64;

/// The files that the server may read. The server's paths are relative to the parent of the path
/// that the user named. Links are the user's own, and are followed wherever they lead.
pub(super) struct Offer {
    path: PathBuf,
    /// The path's last component, by which the server refers to it.
    name: String,
    is_folder: bool,
    /// Whether the named file may be a shard, and an index lies beside it.
    may_be_indexed: bool,
    /// For an import, this says what is on offer.
    import: Option<ImportFiles>,
    /// The open files, keyed by the server's paths, each with its metadata from when it was opened.
    files: HashMap<Bytes, (File, Metadata)>,
}

impl Offer {
    pub(super) fn new(path: &Path) -> Self {
        // A path such as `.` has no last part of its own.
        let name = match path.file_name() {
            Some(name) => Some(name.to_owned()),
            None => path
                .canonicalize()
                .ok()
                .and_then(|whole| whole.file_name().map(OsStr::to_owned)),
        };
        let name: String = name.map_or("folder".into(), |name| name.to_string_lossy().into());
        let has_index = || {
            let neighbours = folder_of(path).read_dir().into_iter().flatten().flatten();
            neighbours
                .map(|entry| entry.file_name().to_string_lossy().to_ascii_lowercase())
                .any(|name| is_index(&name))
        };
        Self {
            path: path.into(),
            is_folder: path.is_dir(),
            may_be_indexed: name.to_ascii_lowercase().ends_with(".safetensors")
                && name.contains(|character: char| character.is_ascii_digit())
                && has_index(),
            name,
            import: None,
            files: HashMap::new(),
        }
    }

    pub(super) fn for_import(path: &Path) -> Self {
        let mut offer = Self::new(path);
        offer.import = Some(ImportFiles::new(path, &offer.name));
        offer
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The local path for a path that the server asked for, or `None` if it may not read that.
    fn resolve(&self, asked: &[u8]) -> Option<PathBuf> {
        if asked.starts_with(b"/") {
            return None;
        }
        let parts = asked.split(|&byte| byte == b'/');
        let parts: Vec<_> = parts.filter(|part| !matches!(part, [] | [b'.'])).collect();
        // No model file has a hidden name. This also rules out `..`.
        let is_plain = |parts: &[&[u8]]| parts.iter().all(|part| !part.starts_with(b"."));
        let below =
            |folder: &Path, parts: &[&[u8]]| folder.join(OsStr::from_bytes(&parts.join(&b'/')));
        let lowercase = |name: &[u8]| String::from_utf8_lossy(name).to_ascii_lowercase();
        match (&parts[..], self.is_folder) {
            ([only], _) if *only == self.name.as_bytes() => Some(self.path.clone()),
            ([first, rest @ ..], true) if *first == self.name.as_bytes() && is_plain(rest) => {
                let name = lowercase(rest.last()?);
                let is_weights = name.ends_with(".safetensors") || name.ends_with(".gguf");
                let describes_model = rest.len() == 1 && (name == "config.json" || is_index(&name));
                (is_weights || describes_model).then(|| below(&self.path, rest))
            }
            ([], false) => Some(folder_of(&self.path)),
            ([only], false) if is_plain(&parts) && self.may_belong_to_model(&lowercase(only)) => {
                Some(below(&folder_of(&self.path), &parts))
            }
            _ => None,
        }
    }

    /// Whether a file beside the named one could be another shard or part of it, or their index.
    fn may_belong_to_model(&self, other: &str) -> bool {
        let named = self.name.to_ascii_lowercase();
        let without_digits = |name: &str| name.replace(|each: char| each.is_ascii_digit(), "");
        let is_shard = other.ends_with(".safetensors");
        (named.ends_with(".json") && is_shard)
            || (self.may_be_indexed && (is_shard || is_index(other)))
            || (named.contains("-of-") && without_digits(&named) == without_digits(other))
    }

    pub(super) fn look_up(&mut self, asked: &Bytes) -> io::Result<PathInfo> {
        let of_kind = |kind: Kind| PathInfo {
            kind: kind.into(),
            ..PathInfo::default()
        };
        let resolved = match &mut self.import {
            Some(import) => import.resolve(asked)?,
            None => self.resolve(asked),
        };
        let Some(path) = resolved else {
            return Ok(of_kind(Kind::Withheld));
        };
        let found = match path.metadata() {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(of_kind(Kind::Missing));
            }
            found => found?,
        };
        if found.is_dir() {
            let names = self.list(asked, &path)?;
            return Ok(PathInfo {
                names,
                ..of_kind(Kind::Folder)
            });
        }
        // Opening a pipe would wait for ever.
        if !found.is_file() {
            return Ok(of_kind(Kind::Other));
        }
        if !self.files.contains_key(asked) {
            self.close_data_files()?;
            let file = File::open(path)?;
            let opened = file.metadata()?;
            self.files.insert(asked.clone(), (file, opened));
        }
        Ok(PathInfo {
            size_bytes: self.files[asked].1.len(),
            ..of_kind(Kind::File)
        })
    }

    fn close_data_files(&mut self) -> io::Result<()> {
        if let Some(import) = &self.import
            && self.files.len() >= MAX_OPEN_ONNX_FILES
        {
            self.check_unchanged()?;
            self.files.retain(|asked, _| !import.is_data(asked));
        }
        Ok(())
    }

    fn list(&self, asked: &[u8], folder: &Path) -> io::Result<Vec<Bytes>> {
        let mut names = Vec::new();
        for entry in folder.read_dir()? {
            let name = entry?.file_name();
            let path = Path::new(OsStr::from_bytes(asked)).join(&name);
            // All visible names in a named folder are listed, so the server can explain why it has
            // no model.
            let is_visible = self.is_folder && !name.as_bytes().starts_with(b".");
            if is_visible || self.resolve(path.as_os_str().as_bytes()).is_some() {
                names.push(name.into_vec().into());
            }
        }
        Ok(names)
    }

    pub(super) fn read(&self, read: &FileRead) -> io::Result<Bytes> {
        let lengths = read.ranges.iter().map(|range| range.length);
        let size = lengths.fold(0, u64::saturating_add);
        let (file, _) = self
            .files
            .get(&read.path)
            .filter(|_| size <= MAX_READ_BYTES)
            .ok_or_else(|| io::Error::other("these bytes are not on offer"))?;
        let mut chunk = vec![0; size as usize];
        let mut filled = 0;
        for range in &read.ranges {
            let part = &mut chunk[filled..][..range.length as usize];
            match file.read_exact_at(part, range.offset) {
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => break,
                outcome => outcome?,
            }
            filled += part.len();
        }
        chunk.truncate(filled);
        Ok(chunk.into())
    }

    /// Fails if a file changed after it was opened, since the server may have read parts of two
    /// versions.
    pub(super) fn check_unchanged(&self) -> io::Result<()> {
        for (path, (file, opened)) in &self.files {
            let now = file.metadata()?;
            if now.len() != opened.len() || now.modified()? != opened.modified()? {
                let path = String::from_utf8_lossy(path);
                return Err(io::Error::other(format!(
                    "{path} changed while it was read"
                )));
            }
        }
        Ok(())
    }
}

fn folder_of(file: &Path) -> PathBuf {
    Path::new(".").join(file.parent().unwrap_or(file))
}

/// Whether a name in lower case is like `model.safetensors.index.json`.
fn is_index(name: &str) -> bool {
    name.ends_with(".json") && name.split('.').any(|part| part == "index")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The Python client's tests read the same cases.
    const CASES: &str = "tests/python/client/offers.json";

    #[derive(serde::Deserialize)]
    struct Case {
        named: String,
        offered: Vec<String>,
    }

    #[derive(serde::Deserialize)]
    struct Cases {
        files: Vec<String>,
        other_paths: Vec<String>,
        cases: Vec<Case>,
    }

    #[test]
    fn only_what_was_named_can_be_read() {
        let Cases {
            files,
            other_paths,
            cases,
        } = serde_json::from_slice(&std::fs::read(CASES).unwrap()).unwrap();
        let top = tempfile::tempdir().unwrap();
        let home = top.path().join("home");
        for file in &files {
            std::fs::create_dir_all(home.join(file).parent().unwrap()).unwrap();
            std::fs::write(home.join(file), "x").unwrap();
        }
        let absolute = home.join(&files[0]).to_str().unwrap().to_owned();
        for Case { named, offered } in cases {
            let mut offer = Offer::new(&home.join(&named));
            let is_offered = |path: &&String| {
                let found = offer.look_up(&path.to_string().into()).unwrap();
                found.kind() != Kind::Withheld
            };
            let asked = files.iter().chain(&other_paths).chain([&absolute]);
            let found: Vec<_> = asked.filter(is_offered).cloned().collect();
            assert_eq!(found, offered, "{named}");
        }
    }
}
