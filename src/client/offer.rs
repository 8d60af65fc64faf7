//! The local files that an upload lets the server read: what the user named, and nothing else.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::proto::path_info::Kind;
use crate::proto::{FileRead, PathInfo};

/// The most that a server may ask for at once.
const MAX_READ_BYTES: u64 = 1 << 20;

/// The server's paths start from the folder that holds what was named. Links are the user's own,
/// and are followed wherever they lead.
pub(super) struct Offer {
    path: PathBuf,
    /// What the server knows the path by, which is its last part.
    name: String,
    is_folder: bool,
    /// By the server's paths, each as it was when it was opened.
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
        Self {
            path: path.into(),
            name: name.map_or("folder".into(), |name| name.to_string_lossy().into()),
            is_folder: path.is_dir(),
            files: HashMap::new(),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Where a path of the server's leads, if it is on offer.
    fn resolve(&self, asked: &[u8]) -> Option<PathBuf> {
        if asked.starts_with(b"/") {
            return None;
        }
        let parts = asked.split(|&byte| byte == b'/');
        let parts: Vec<_> = parts.filter(|part| !matches!(part, [] | [b'.'])).collect();
        // Hidden names are never a model's, and `..` is one of them.
        let below = |folder: &Path, parts: &[&[u8]]| {
            let is_plain = parts.iter().all(|part| !part.starts_with(b"."));
            is_plain.then(|| folder.join(OsStr::from_bytes(&parts.join(&b'/'))))
        };
        match (&parts[..], self.is_folder) {
            ([only], _) if *only == self.name.as_bytes() => Some(self.path.clone()),
            ([first, rest @ ..], true) if *first == self.name.as_bytes() => below(&self.path, rest),
            (_, true) => None,
            (parts, false) if parts.is_empty() || self.may_belong_to_model(parts) => {
                below(&Path::new(".").join(self.path.parent()?), parts)
            }
            (_, false) => None,
        }
    }

    /// Whether a file near the named one could be another shard or part of it, or their index.
    fn may_belong_to_model(&self, parts: &[&[u8]]) -> bool {
        let named = self.name.to_ascii_lowercase();
        let other = String::from_utf8_lossy(parts[parts.len() - 1]).to_ascii_lowercase();
        let is_beside = parts.len() == 1;
        let is_shard = other.ends_with(".safetensors");
        let is_index = other.ends_with(".json") && other.split('.').any(|part| part == "index");
        match named.rsplit_once('.') {
            Some((_, "json")) => is_shard,
            Some((_, "safetensors")) => is_beside && (is_shard || is_index),
            Some((_, "gguf")) => is_beside && other.ends_with(".gguf"),
            _ => false,
        }
    }

    pub(super) fn look_up(&mut self, asked: &Bytes) -> io::Result<PathInfo> {
        let of_kind = |kind: Kind| PathInfo {
            kind: kind.into(),
            ..PathInfo::default()
        };
        let Some(path) = self.resolve(asked) else {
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
            let file = File::open(path)?;
            let opened = file.metadata()?;
            self.files.insert(asked.clone(), (file, opened));
        }
        Ok(PathInfo {
            size_bytes: self.files[asked].1.len(),
            ..of_kind(Kind::File)
        })
    }

    fn list(&self, asked: &[u8], folder: &Path) -> io::Result<Vec<Bytes>> {
        let mut names = Vec::new();
        for entry in folder.read_dir()? {
            let name = entry?.file_name();
            let path = Path::new(OsStr::from_bytes(asked)).join(&name);
            if self.resolve(path.as_os_str().as_bytes()).is_some() {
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

    /// A file that was written to meanwhile may have given parts of two versions.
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
    fn only_what_was_named_is_on_offer() {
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
