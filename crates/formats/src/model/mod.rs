//! Finds the tensors in a file, a set of shards or a model folder. A file's kind is told from its
//! first bytes, whatever its name.

mod checkpoint_name;
mod folder;
mod shard_index;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenside_core::error::{Result, bail, ensure};
use tenside_core::memory::Budget;

use self::checkpoint_name::CheckpointName;
use self::folder::{Choice, Folder};
use self::shard_index::ShardIndex;
use crate::collector::Collector;
use crate::gguf::Parts;
use crate::numpy::{npy, npz};
use crate::{
    Charge, Entry, Metadata, Quoted, Root, Source, file_error, gguf, has_extension, in_file,
    refuse_lfs_pointer, safetensors,
};

/// For the handle of a file, which its entries keep open.
const OPEN_FILE_BYTES: usize = 256;

/// The tensors that a filter chose, and all of the metadata. They count against the budget until
/// this drops, so keep it for as long as either is in use.
pub struct Model {
    pub entries: Vec<Entry>,
    pub metadata: Metadata,
    /// The files that the entries are in.
    files: Vec<(PathBuf, Arc<dyn Source>)>,
    _charge: Charge,
}

impl Model {
    /// Finds the tensors whose names match a pattern of `include`, or all of them if it is empty.
    /// In a pattern, `*` matches any text and `?` any character.
    pub fn open(
        root: &dyn Root,
        path: &Path,
        include: &[String],
        budget: &Arc<Budget>,
    ) -> Result<Self> {
        let mut collector = Collector::new(include, budget)?;
        let mut charge = Charge::new(budget);
        let (folder, choice) = choose(root, path, budget, &mut charge)?;
        match choice {
            Choice::Parts(parts) => read_parts(root, &parts, &mut collector)?,
            Choice::Index(index) => read_shards(root, index, &mut collector)?,
            Choice::Files(names) => {
                for name in names {
                    read_file(root, &folder.join(name), &mut collector)?;
                }
            }
        }
        let collected = collector.finish()?;
        Ok(Self {
            entries: collected.entries,
            metadata: collected.metadata,
            files: collected.files,
            _charge: collected.charge,
        })
    }

    /// Call this after reading: a file that was written to meanwhile may have given parts of two
    /// versions.
    pub fn check_unchanged(&self) -> Result<()> {
        for (path, file) in &self.files {
            ensure!(
                !in_file(path, file.has_changed().map_err(file_error))?,
                FileAccessFailed,
                "{path:?} changed while it was read; load it again when it has been written"
            );
        }
        Ok(())
    }
}

/// The files that a path stands for, and the folder that they are in.
fn choose<'p>(
    root: &dyn Root,
    path: &'p Path,
    budget: &Arc<Budget>,
    charge: &mut Charge,
) -> Result<(&'p Path, Choice)> {
    if let Some(folder) = Folder::open(root, path, budget)? {
        return Ok((path, folder.choose(charge)?));
    }
    let parent = path.parent().unwrap_or(path);
    if has_extension(path, "json") {
        return Ok((parent, Choice::Index(ShardIndex::read(root, path, budget)?)));
    }
    let file_name = path.file_name().and_then(|name| name.to_str());
    let shard = file_name
        .and_then(CheckpointName::parse)
        .filter(CheckpointName::is_numbered);
    if let Some(shard) = shard
        && let Some(folder) = Folder::open(root, parent, budget)?
    {
        return Ok((parent, folder.choose_for_shard(shard, charge)?));
    }
    Ok((parent, Choice::Parts(Parts::of(path))))
}

fn read_parts(root: &dyn Root, parts: &Parts, collector: &mut Collector) -> Result<()> {
    for path in parts.paths() {
        read_file(root, &path, collector)?;
    }
    parts.finish(collector.tensor_count(), &mut collector.metadata)
}

/// Takes each tensor from the shard that the index names, and nothing else from the shards.
fn read_shards(root: &dyn Root, index: ShardIndex, collector: &mut Collector) -> Result<()> {
    for (shard, tensors) in index.shards {
        let path = index.path.with_file_name(&shard);
        if let Some(absent) =
            collector.take_listed(tensors, |collector| read_file(root, &path, collector))?
        {
            bail!(
                InvalidFile,
                "{:?} puts the tensor {} in {shard:?}, which lacks it",
                index.path,
                Quoted(&absent)
            );
        }
    }
    Ok(())
}

fn read_file(root: &dyn Root, path: &Path, collector: &mut Collector) -> Result<()> {
    let mut read = || {
        collector
            .model_charge
            .add(OPEN_FILE_BYTES + path.as_os_str().len())?;
        let file = root.open(path)?;
        let mut start = Vec::new();
        file.clone()
            .take(32)
            .read_to_end(&mut start)
            .map_err(file_error)?;
        refuse_lfs_pointer(&start)?;
        let source = file.source.clone();
        collector.read_from(path, source, |collector| match start[..] {
            [b'G', b'G', b'U', b'F', ..] => gguf::read(file, collector),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => npy::read(
                file,
                &path.file_stem().unwrap_or_default().to_string_lossy(),
                collector,
            ),
            // A header's length can begin as a zip archive or a pickle does.
            [_, _, _, _, 0, 0, 0, 0, b'{' | b' ', ..] => safetensors::read(file, collector),
            [b'P', b'K', ..] => npz::read(file, collector),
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
        })
    };
    in_file(path, read())
}
