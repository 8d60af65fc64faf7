//! An index such as `model.safetensors.index.json`, which says which shard has each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tenside_core::error::{Result, ensure, error};
use tenside_core::memory::Budget;

use crate::{Charge, Quoted, Root, in_file, json, json_text};

/// The longest name that file systems allow.
const MAX_FILE_NAME_BYTES: usize = 255;

pub(super) struct ShardIndex {
    pub(super) path: PathBuf,
    /// The tensors of each shard, by the shard's path from the index's folder.
    pub(super) shards: BTreeMap<PathBuf, BTreeSet<String>>,
    _charge: Charge,
}

impl ShardIndex {
    pub(super) fn read(root: &dyn Root, path: &Path, budget: &Arc<Budget>) -> Result<Self> {
        let index = Self::read_if_index(root, path, budget)?.ok_or_else(|| {
            error!(
                InvalidFile,
                "it is not an index of shards, as it has no \"weight_map\""
            )
        });
        in_file(path, index)
    }

    /// Gives `None` for a file that holds something else.
    pub(super) fn read_if_index(
        root: &dyn Root,
        path: &Path,
        budget: &Arc<Budget>,
    ) -> Result<Option<Self>> {
        let read = || {
            let mut working = Charge::new(budget);
            let bytes = json::read_whole(root.open(path)?, &mut working)?;
            let Some(weight_map) = weight_map(json_text(&bytes)?, &mut working)? else {
                return Ok(None);
            };
            let mut charge = Charge::new(budget);
            let mut shards = BTreeMap::new();
            json::for_each_member(weight_map, &mut working, |tensor, shard, working| {
                let shard = path_in_folder(&json::string(shard, working)?)?;
                if !shards.contains_key(&shard) {
                    charge.add_allocation(shard.capacity())?;
                    charge.add_tree_entry::<(PathBuf, BTreeSet<String>)>(shards.len())?;
                }
                let tensors: &mut BTreeSet<_> = shards.entry(shard).or_default();
                charge.add_tree_entry::<String>(tensors.len())?;
                tensors.insert(charge.copy(&tensor)?);
                Ok(())
            })?;
            ensure!(
                !shards.is_empty(),
                InvalidFile,
                "its \"weight_map\" lists no tensor"
            );
            Ok(Some(Self {
                path: path.into(),
                shards,
                _charge: charge,
            }))
        };
        in_file(path, read())
    }

    pub(super) fn lists(&self, file_name: impl AsRef<Path>) -> bool {
        self.shards.contains_key(file_name.as_ref())
    }
}

fn weight_map<'a>(index: &'a str, charge: &mut Charge) -> Result<Option<&'a str>> {
    if index.trim_ascii_start().starts_with('[') {
        return Ok(None);
    }
    let mut found = None;
    json::for_each_member(index, charge, |key, value, _| {
        if key == "weight_map" {
            found = Some(value);
        }
        Ok(())
    })
    .map_err(|error| error.context("as an index of shards"))?;
    Ok(found)
}

/// A path that a model's JSON gives for another of its files. As in transformers, it may not leave
/// the folder. Each `.` is dropped, so that one file is not read once for each spelling.
pub(super) fn path_in_folder(text: &str) -> Result<PathBuf> {
    let is_possible = text.len() <= MAX_FILE_NAME_BYTES && !text.contains('\0');
    let parts = || {
        let parts = Path::new(text).components();
        parts.filter(|part| *part != Component::CurDir)
    };
    ensure!(
        is_possible && parts().next().is_some(),
        InvalidFile,
        "it gives a name that no file could be called: {}",
        Quoted(text)
    );
    ensure!(
        parts().all(|part| matches!(part, Component::Normal(_))),
        PathOutsideVolume,
        "it names a file outside the model's folder: {text:?}"
    );
    Ok(parts().collect())
}
