//! Chooses the files of a folder that make up its model, as transformers does.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checkpoint_name::{CheckpointName, Role, ShardSet, strip_suffix};
use super::parts::Parts;
use super::quoted::first_few;
use super::shard_index::{ShardIndex, path_in_folder};
use super::{Charge, Root, json, within};
use crate::error::{Error, Reason, Result, ensure, error};
use crate::memory::Budget;
use crate::proto::json_text;

/// What transformers, diffusers and PEFT call their checkpoints.
const STANDARD_BASES: [&str; 3] = ["model", "diffusion_pytorch_model", "adapter_model"];
const CONFIG: &str = "config.json";
/// The key with which a config names the model's file or index.
const WEIGHTS_KEY: &str = "transformers_weights";
/// sentence-transformers and diffusers list a model's subfolders in these.
const LISTS_OF_SUBFOLDERS: [&str; 2] = ["modules.json", "model_index.json"];

/// The files to read.
pub(super) enum Choice {
    /// One file, or the parts of a split GGUF model.
    Parts(Parts),
    /// All of the tensors of each of these files of the folder.
    Files(Vec<OsString>),
    Index(ShardIndex),
}

pub(super) struct Folder<'a> {
    root: &'a dyn Root,
    path: &'a Path,
    /// Sorted, and without hidden files.
    names: Vec<OsString>,
    budget: &'a Arc<Budget>,
    _charge: Charge,
}

impl<'a> Folder<'a> {
    /// Gives `None` if the path is not a folder.
    pub(super) fn open(
        root: &'a dyn Root,
        path: &'a Path,
        budget: &'a Arc<Budget>,
    ) -> Result<Option<Self>> {
        let mut charge = Charge::new(budget);
        let Some(mut names) = within(path, root.list(path, &mut charge))? else {
            return Ok(None);
        };
        // macOS leaves a hidden twin beside each file that it copies.
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.sort_unstable();
        Ok(Some(Self {
            root,
            path,
            names,
            budget,
            _charge: charge,
        }))
    }

    /// The folder's model. `charge` pays for the choice's list of files.
    pub(super) fn choose(&self, charge: &mut Charge) -> Result<Choice> {
        let has_safetensors = self.ending_in(".safetensors").next().is_some();
        let checkpoints = self.checkpoints(charge)?;
        if !has_safetensors && let Some(parts) = self.only_gguf_model()? {
            return Ok(Choice::Parts(parts));
        }
        if let Some(choice) = self.named_by_config()? {
            return Ok(choice);
        }
        for base in STANDARD_BASES {
            let mut families = checkpoints.chunk_by(|a, b| a.base == b.base);
            if let Some(family) = families.find(|family| family[0].base == base) {
                return self.choose_variant(family, charge);
            }
        }
        let choice = self.choose_among_other_names(&checkpoints, charge)?;
        match choice {
            Choice::Files(files) if files.is_empty() => Err(self.has_no_model()),
            _ => Ok(choice),
        }
    }

    /// The model that a file of the folder is a shard of, or else that file alone.
    pub(super) fn choose_around(
        &self,
        shard: CheckpointName<'_>,
        charge: &mut Charge,
    ) -> Result<Choice> {
        let checkpoints = self.checkpoints(charge)?;
        let own_indexes = checkpoints
            .iter()
            .filter(|name| name.role == Role::Index && name.is_same_checkpoint(&shard));
        for name in own_indexes {
            let index = self.read_index(name.file_name)?;
            if index.lists(shard.file_name) {
                return Ok(Choice::Index(index));
            }
        }
        if let Some(index) = self.find_index(&[shard])? {
            return Ok(Choice::Index(index));
        }
        let mut files = Vec::new();
        match shard.role {
            Role::Shard { set, .. } => self.add_shards(set, &mut files, charge)?,
            _ => add_file(shard.file_name, &mut files, charge)?,
        }
        Ok(Choice::Files(files))
    }

    /// The names that are UTF-8.
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.names.iter().filter_map(|name| name.to_str())
    }

    fn ending_in(&self, suffix: &'static str) -> impl Iterator<Item = &OsString> {
        let has_suffix = move |name: &&OsString| {
            let name = name.to_string_lossy();
            strip_suffix(&name, suffix).is_some()
        };
        self.names.iter().filter(has_suffix)
    }

    fn has(&self, file_name: &str) -> bool {
        let compare = |name: &OsString| name.as_os_str().cmp(file_name.as_ref());
        self.names.binary_search_by(compare).is_ok()
    }

    /// Sorted, so a base's files are together, its plain checkpoint comes before its variants, and
    /// each checkpoint starts with the file to prefer.
    fn checkpoints(&self, charge: &mut Charge) -> Result<Vec<CheckpointName<'_>>> {
        let mut checkpoints = Vec::new();
        for name in self.texts().filter_map(CheckpointName::parse) {
            charge.push(&mut checkpoints, name)?;
        }
        checkpoints.sort_unstable();
        Ok(checkpoints)
    }

    fn only_gguf_model(&self) -> Result<Option<Parts>> {
        let ggufs = self.ending_in(".gguf");
        let mut models = ggufs.map(|name| Parts::of(&self.path.join(name)));
        let first = models.next();
        ensure!(
            models.all(|model| Some(model) == first),
            InvalidFile,
            "the folder {:?} has several GGUF files; name one",
            self.path
        );
        Ok(first)
    }

    fn named_by_config(&self) -> Result<Option<Choice>> {
        if !self.has(CONFIG) {
            return Ok(None);
        }
        let config = self.path.join(CONFIG);
        let Some(name) = within(&config, self.weights_in_config(&config))? else {
            return Ok(None);
        };
        let path = self.path.join(name);
        Ok(Some(match super::has_extension(&path, "json") {
            true => Choice::Index(ShardIndex::read(self.root, &path, self.budget)?),
            false => Choice::Parts(Parts::Whole(path)),
        }))
    }

    fn weights_in_config(&self, config: &Path) -> Result<Option<PathBuf>> {
        let mut charge = Charge::new(self.budget);
        let bytes = json::read_whole(self.root.open(config)?, &mut charge)?;
        // Python writes `Infinity` and `NaN`, which are not JSON, so most configs are left unparsed.
        let mut windows = bytes.windows(WEIGHTS_KEY.len());
        if !windows.any(|window| window == WEIGHTS_KEY.as_bytes()) {
            return Ok(None);
        }
        let mut weights = None;
        json::for_each_member(json_text(&bytes)?, &mut charge, |key, value, charge| {
            if key == WEIGHTS_KEY && value != "null" {
                weights = Some(path_in_folder(&json::string(value, charge)?)?);
            }
            Ok(())
        })?;
        Ok(weights)
    }

    /// Of the files with one base, the plain checkpoint, or else the only variant.
    fn choose_variant(&self, family: &[CheckpointName<'_>], charge: &mut Charge) -> Result<Choice> {
        let variants = || family.chunk_by(CheckpointName::is_same_checkpoint);
        let first = family[0];
        if !first.variant.is_empty() && variants().count() > 1 {
            return Err(self.has_several(variants().map(|files| files[0].file_name)));
        }
        let checkpoint = variants().next().unwrap_or(family);
        let index = match first.role {
            Role::Whole => None,
            Role::Index => Some(self.read_index(first.file_name)?),
            Role::Shard { .. } => self.find_index(checkpoint)?,
        };
        if let Some(index) = index {
            return Ok(Choice::Index(index));
        }
        let mut files = Vec::new();
        self.add_checkpoint(checkpoint, &mut files, charge)?;
        Ok(Choice::Files(files))
    }

    /// With no standard name to go by, the model is what the only index lists, or else every
    /// checkpoint that is not a variant of another.
    fn choose_among_other_names(
        &self,
        names: &[CheckpointName<'_>],
        charge: &mut Charge,
    ) -> Result<Choice> {
        let checkpoints = || {
            names.chunk_by(|a, b| a.base == b.base).flat_map(|family| {
                let has_plain = family[0].variant.is_empty();
                let variants = family.chunk_by(CheckpointName::is_same_checkpoint);
                variants.take(if has_plain { 1 } else { usize::MAX })
            })
        };
        let indexes = || {
            let preferred = checkpoints().map(|files| files[0]);
            preferred.filter(|name| name.role == Role::Index)
        };
        if indexes().count() > 1 {
            return Err(self.has_several(indexes().map(|name| name.file_name)));
        }
        if let Some(name) = indexes().next() {
            return self.read_index(name.file_name).map(Choice::Index);
        }
        let mut preferred = Vec::new();
        for checkpoint in checkpoints() {
            charge.push(&mut preferred, checkpoint[0])?;
        }
        if let Some(index) = self.find_index(&preferred)? {
            return Ok(Choice::Index(index));
        }
        let mut files = Vec::new();
        for checkpoint in checkpoints() {
            self.add_checkpoint(checkpoint, &mut files, charge)?;
        }
        // A name that is not UTF-8 cannot be in an index, and is taken to be a whole checkpoint.
        for name in self.ending_in(".safetensors") {
            if name.to_str().is_none() {
                add_file(name, &mut files, charge)?;
            }
        }
        Ok(Choice::Files(files))
    }

    fn read_index(&self, file_name: &str) -> Result<ShardIndex> {
        ShardIndex::read(self.root, &self.path.join(file_name), self.budget)
    }

    /// An index of any name that lists one of these files.
    fn find_index(&self, files: &[CheckpointName<'_>]) -> Result<Option<ShardIndex>> {
        if files.is_empty() {
            return Ok(None);
        }
        for name in self.texts().filter(|name| may_be_index(name)) {
            match self.read_index(name) {
                Ok(index) if files.iter().any(|file| index.lists(file.file_name)) => {
                    return Ok(Some(index));
                }
                Ok(_) => {}
                // Its name does not tie it to these files, so it may be an index of anything.
                Err(error)
                    if matches!(error.reason, Reason::InvalidFile | Reason::LimitExceeded) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Adds the whole file of a checkpoint that has no index, or else its shards.
    fn add_checkpoint(
        &self,
        checkpoint: &[CheckpointName<'_>],
        files: &mut Vec<OsString>,
        charge: &mut Charge,
    ) -> Result<()> {
        let first = checkpoint[0];
        let Role::Shard { set, .. } = first.role else {
            return add_file(first.file_name, files, charge);
        };
        let is_of_another_set = |name: &&CheckpointName<'_>| !matches!(name.role, Role::Shard { set: other, .. } if other == set);
        match checkpoint.iter().find(is_of_another_set) {
            Some(other) => Err(self.has_several([first.file_name, other.file_name])),
            None => self.add_shards(set, files, charge),
        }
    }

    fn add_shards(
        &self,
        set: ShardSet<'_>,
        files: &mut Vec<OsString>,
        charge: &mut Charge,
    ) -> Result<()> {
        // A writer that counts from 0 may end its names with the count, or with the last number.
        let counts_from_zero = self.has(&set.file_name(0));
        for number in u32::from(!counts_from_zero)..=set.count {
            let name = set.file_name(number);
            if self.has(&name) {
                add_file(name, files, charge)?;
            } else {
                ensure!(
                    counts_from_zero && number == set.count,
                    FileNotFound,
                    "the model's shard {:?} is missing",
                    self.path.join(name)
                );
            }
        }
        Ok(())
    }

    fn has_several<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Error {
        error!(
            InvalidFile,
            "the folder {:?} has several checkpoints; name one of {}",
            self.path,
            first_few(names)
        )
    }

    fn has_no_model(&self) -> Error {
        let problem = if self.ending_in(".bin").next().is_some() {
            "has only .bin files, which are pickles and are never read; convert them to safetensors"
        } else if LISTS_OF_SUBFOLDERS.iter().any(|name| self.has(name)) {
            "keeps its weights in subfolders; name one"
        } else {
            "has no .safetensors or .gguf file"
        };
        error!(InvalidFile, "the folder {:?} {problem}", self.path)
    }
}

fn add_file(
    name: impl Into<OsString>,
    files: &mut Vec<OsString>,
    charge: &mut Charge,
) -> Result<()> {
    let name = name.into();
    charge.add_allocation(name.capacity())?;
    charge.push(files, name)
}

/// Such as `weights.index.json`, but not `pytorch_model.bin.index.json`.
fn may_be_index(file_name: &str) -> bool {
    let has_part = |wanted: &str| {
        let mut parts = file_name.split('.');
        parts.any(|part| part.eq_ignore_ascii_case(wanted))
    };
    strip_suffix(file_name, ".json").is_some() && has_part("index") && !has_part("bin")
}
