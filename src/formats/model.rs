//! Finds the tensors in a file, a set of shards or a model folder. A file's kind is told from its
//! first bytes, whatever its name.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use wildmatch::WildMatch;

use super::parts::Parts;
use super::{Entry, MAX_HEADER_BYTES, Metadata, Root, file_error, gguf, npy, npz, safetensors};
use crate::error::{Result, bail, ensure, error};
use crate::memory::Budget;
use crate::proto::json_text;

const SHARD_INDEX: &str = "model.safetensors.index.json";
/// What file systems allow.
const MAX_NAME_BYTES: usize = 255;

/// The tensors that a filter chose, and all of the metadata.
#[derive(Default)]
pub(crate) struct Model {
    pub(crate) entries: Vec<Entry>,
    pub(crate) metadata: Metadata,
}

/// What the formats' readers add to.
pub(super) struct Collector {
    patterns: Vec<WildMatch>,
    /// Of every tensor so far, wanted or not.
    names: BTreeSet<String>,
    pub(super) model: Model,
}

impl Collector {
    /// `describe` is told whether the tensor is wanted. If not, it checks what it can, and may give
    /// no entry.
    pub(super) fn add(
        &mut self,
        name: &str,
        describe: impl FnOnce(bool) -> Result<Option<Entry>>,
    ) -> Result<()> {
        ensure!(
            self.names.insert(name.into()),
            InvalidFile,
            "there is more than one tensor {name:?}"
        );
        let wanted =
            self.patterns.is_empty() || self.patterns.iter().any(|pattern| pattern.matches(name));
        let entry = describe(wanted).map_err(|error| error.context(format!("tensor {name:?}")))?;
        self.model.entries.extend(entry.filter(|_| wanted));
        Ok(())
    }
}

impl Model {
    /// In the patterns of `include`, `*` is any text and `?` any character. None includes all.
    pub(crate) fn open(
        root: &dyn Root,
        path: &Path,
        include: &[String],
        _budget: &Arc<Budget>,
    ) -> Result<Self> {
        let patterns = include
            .iter()
            .map(|pattern| WildMatch::new(pattern))
            .collect();
        let mut found = Collector {
            patterns,
            names: BTreeSet::new(),
            model: Self::default(),
        };
        match within(path, root.list(path))? {
            Some(names) => read_folder(root, path, names, &mut found)?,
            None if has_extension(path, "json") => read_index(root, path, &mut found)?,
            None => read_parts(root, &Parts::of(path), &mut found)?,
        }
        if let (false, true) = (include.is_empty(), found.model.entries.is_empty()) {
            let some: Vec<_> = found.names.iter().take(3).collect();
            bail!(
                InvalidRequest,
                "no tensor's name matches {include:?}; the first names are {some:?}"
            );
        }
        Ok(found.model)
    }
}

fn within<T>(path: &Path, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| error.context(format!("{path:?}")))
}

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension()
        .is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn read_folder(
    root: &dyn Root,
    folder: &Path,
    mut names: Vec<OsString>,
    found: &mut Collector,
) -> Result<()> {
    if let Some(index) = names
        .iter()
        .find(|name| name.eq_ignore_ascii_case(SHARD_INDEX))
    {
        return read_index(root, &folder.join(index), found);
    }
    // macOS leaves a hidden twin beside each file that it copies.
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    let of_kind = |extension| {
        names
            .iter()
            .map(|name| folder.join(name))
            .filter(|path| has_extension(path, extension))
            .collect()
    };
    let (shards, ggufs, pickles): (Vec<_>, Vec<_>, Vec<_>) =
        (of_kind("safetensors"), of_kind("gguf"), of_kind("bin"));
    let mut ggufs: Vec<_> = ggufs.iter().map(|path| Parts::of(path)).collect();
    ggufs.dedup();
    let problem = match (&shards[..], &ggufs[..]) {
        ([_, ..], _) => {
            return shards
                .iter()
                .try_for_each(|shard| read_file(root, shard, found));
        }
        ([], [only]) => return read_parts(root, only, found),
        ([], [_, _, ..]) => "has several GGUF files; name one",
        _ if pickles.is_empty() => "has no .safetensors or .gguf file",
        _ => {
            "has only .bin files, which are pickles and are never read; convert them to safetensors"
        }
    };
    bail!(InvalidFile, "the folder {folder:?} {problem}")
}

/// Reads one file, or all the parts of a split GGUF model.
fn read_parts(root: &dyn Root, parts: &Parts, found: &mut Collector) -> Result<()> {
    parts
        .paths()
        .try_for_each(|path| read_file(root, &path, found))?;
    parts.finish(&mut found.model.metadata)
}

fn read_index(root: &dyn Root, path: &Path, found: &mut Collector) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let parse = || -> Result<Index> {
        let mut bytes = Vec::new();
        root.open(path)?
            .take(MAX_HEADER_BYTES)
            .read_to_end(&mut bytes)
            .map_err(file_error)?;
        refuse_lfs_pointer(&bytes)?;
        serde_json::from_str(json_text(&bytes)?)
            .map_err(|cause| error!(InvalidFile, "it is not an index of shards: {cause}"))
    };
    let shard_of = within(path, parse())?.weight_map;
    let lacks = |name: &str, shard: &str| {
        error!(
            InvalidFile,
            "{path:?} puts the tensor {name:?} in {shard:?}, which lacks it"
        )
    };
    let a_name_in: BTreeMap<_, _> = shard_of.iter().map(|(name, shard)| (shard, name)).collect();
    for (shard, name) in a_name_in {
        ensure!(
            shard.len() <= MAX_NAME_BYTES && !shard.contains('\0'),
            InvalidFile,
            "{path:?} names a shard that no file could be called: {shard:?}"
        );
        let before = found.names.len();
        read_file(root, &path.with_file_name(shard), found)?;
        // Only a file with no tensors could be read again and again, by other spellings of its path.
        if found.names.len() == before {
            return Err(lacks(name, shard));
        }
    }
    let mut placed = shard_of.iter();
    let absent = placed.find(|(name, _)| !found.names.contains(*name));
    absent.map_or(Ok(()), |(name, shard)| Err(lacks(name, shard)))
}

fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    let is_pointer = start.starts_with(b"version https://git-lfs");
    ensure!(
        !is_pointer,
        InvalidFile,
        "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    );
    Ok(())
}

fn read_file(root: &dyn Root, path: &Path, found: &mut Collector) -> Result<()> {
    let mut read = || {
        let file = root.open(path)?;
        let mut start = Vec::new();
        file.clone()
            .take(32)
            .read_to_end(&mut start)
            .map_err(file_error)?;
        refuse_lfs_pointer(&start)?;
        match start[..] {
            [b'G', b'G', b'U', b'F', ..] => gguf::read(file, found),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => npy::read(
                file,
                &path.file_stem().unwrap_or_default().to_string_lossy(),
                found,
            ),
            // A header's length can begin as a zip archive or a pickle does.
            [_, _, _, _, 0, 0, 0, 0, b'{' | b' ', ..] => safetensors::read(file, found),
            [b'P', b'K', ..] => npz::read(file, found),
            [0x80, 2..=5, ..] => bail!(
                InvalidFile,
                "it is a pickle, which could run code and is never read; convert it to safetensors"
            ),
            _ if start.len() < 9 => bail!(
                InvalidFile,
                "the file is cut short at {} bytes",
                start.len()
            ),
            _ => bail!(InvalidFile, "it is not safetensors, GGUF, .npy or .npz"),
        }
    };
    within(path, read())
}
