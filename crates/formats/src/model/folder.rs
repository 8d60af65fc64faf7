//! Chooses the files of a folder that make up its model, as transformers does.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenside_core::error::{Error, Reason, Result, ensure, error};
use tenside_core::memory::Budget;

use super::checkpoint_name::{CheckpointName, Role, STANDARD_BASES, ShardSet, strip_suffix};
use super::shard_index::{ShardIndex, path_in_folder};
use crate::gguf::Parts;
use crate::quoted::first_few;
use crate::{Charge, Root, in_file, json, json_text};

/// PEFT's checkpoint is the folder's model if PEFT's config is there too.
const ADAPTER_BASE: &str = "adapter_model";
const ADAPTER_CONFIG: &str = "adapter_config.json";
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
        let Some(mut names) = in_file(path, root.list(path, &mut charge))? else {
            return Ok(None);
        };
        // macOS writes a hidden `._NAME` file beside each file that it copies.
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
        let adapter = self.has(ADAPTER_CONFIG).then_some(ADAPTER_BASE);
        for base in STANDARD_BASES.into_iter().chain(adapter) {
            let mut families = checkpoints.chunk_by(|a, b| a.base == b.base);
            if let Some(family) = families.find(|family| family[0].base == base) {
                return self.choose_variant(family, charge);
            }
        }
        let choice = self.choose_among_other_names(&checkpoints, charge)?;
        match choice {
            Choice::Files(files) if files.is_empty() => Err(self.no_model_error()),
            _ => Ok(choice),
        }
    }

    /// Chooses the model that a file is a shard of, or the file alone if it is not a shard.
    pub(super) fn choose_for_shard(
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
            Role::Shard { set, .. } if shard.is_surely_shard() => {
                self.add_shards(set, &checkpoints, &mut files, charge)?;
            }
            _ => add_file(shard.file_name, &mut files, charge)?,
        }
        Ok(Choice::Files(files))
    }

    /// The names that are UTF-8.
    fn utf8_names(&self) -> impl Iterator<Item = &str> {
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

    /// The folder's checkpoint files, sorted. Files with one base are together, the plain
    /// checkpoint comes before its variants, and each checkpoint starts with its preferred file.
    fn checkpoints(&self, charge: &mut Charge) -> Result<Vec<CheckpointName<'_>>> {
        let mut checkpoints = Vec::new();
        for name in self.utf8_names().filter_map(CheckpointName::parse) {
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
        let Some(name) = in_file(&config, self.weights_in_config(&config))? else {
            return Ok(None);
        };
        let path = self.path.join(name);
        Ok(Some(match crate::has_extension(&path, "json") {
            true => Choice::Index(ShardIndex::read(self.root, &path, self.budget)?),
            false => Choice::Parts(Parts::Whole(path)),
        }))
    }

    fn weights_in_config(&self, config: &Path) -> Result<Option<PathBuf>> {
        let mut charge = Charge::new(self.budget);
        let file = match self.root.open(config) {
            // A link that cannot be followed counts as no config.
            Err(error)
                if matches!(
                    error.reason,
                    Reason::FileNotFound | Reason::PathOutsideVolume
                ) =>
            {
                return Ok(None);
            }
            opened => opened?,
        };
        let mut bytes = json::read_whole(file, &mut charge)?;
        // A config that names no weights is not parsed, so that no fault in it can stop the load.
        let mut windows = bytes.windows(WEIGHTS_KEY.len());
        if !windows.any(|window| window == WEIGHTS_KEY.as_bytes()) {
            return Ok(None);
        }
        json::replace_non_finite_numbers(&mut bytes);
        let mut weights = None;
        json::for_each_member(json_text(&bytes)?, &mut charge, |key, value, charge| {
            if key == WEIGHTS_KEY && value != "null" {
                weights = Some(path_in_folder(&json::string(value, charge)?)?);
            }
            Ok(())
        })?;
        Ok(weights)
    }

    /// Among files with one base, chooses the plain checkpoint, or else the only variant.
    fn choose_variant(&self, family: &[CheckpointName<'_>], charge: &mut Charge) -> Result<Choice> {
        let variants = || family.chunk_by(CheckpointName::is_same_checkpoint);
        let first = family[0];
        if !first.variant.is_empty() && variants().count() > 1 {
            return Err(self.several_checkpoints_error(variants().map(|files| files[0].file_name)));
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

    /// Chooses when no file has a standard name. The model is what the only index lists, or else
    /// every checkpoint that is not a variant of another.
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
            return Err(self.several_checkpoints_error(indexes().map(|name| name.file_name)));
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
        // Only an index can tell whether `1.safetensors` and `2.safetensors` are all of a model.
        let needs_index = files
            .iter()
            .any(|file| file.role == Role::Whole && file.is_numbered());
        let mut unreadable = None;
        for name in self.utf8_names().filter(|name| may_be_index(name)) {
            match ShardIndex::read_if_index(self.root, &self.path.join(name), self.budget) {
                Ok(Some(index)) if files.iter().any(|file| index.lists(file.file_name)) => {
                    return Ok(Some(index));
                }
                Ok(_) => {}
                Err(error) if is_fault_of_file(&error) => {
                    if needs_index && strip_suffix(name, ".index.json").is_some() {
                        unreadable.get_or_insert(error);
                    }
                }
                Err(error) => return Err(error),
            }
        }
        unreadable.map_or(Ok(None), Err)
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
        match checkpoint.iter().find(|name| name.number_in(set).is_none()) {
            Some(other) => Err(self.several_checkpoints_error([first.file_name, other.file_name])),
            None => self.add_shards(set, checkpoint, files, charge),
        }
    }

    /// Adds every shard of a set, from among sorted names.
    fn add_shards(
        &self,
        set: ShardSet<'_>,
        names: &[CheckpointName<'_>],
        files: &mut Vec<OsString>,
        charge: &mut Charge,
    ) -> Result<()> {
        let shards = || {
            let all = names.iter();
            all.filter_map(|name| Some((name, name.number_in(set)?)))
        };
        let Some((_, (lowest, width))) = shards().next() else {
            return Ok(());
        };
        let mut expected = u64::from(lowest.min(1));
        for (name, (number, _)) in shards() {
            if u64::from(number) > expected {
                break;
            }
            add_file(name.file_name, files, charge)?;
            expected = u64::from(number) + 1;
        }
        // A writer that counts from 0 may end its names with the count, or with the last number.
        let last = set.count.saturating_sub(u32::from(lowest == 0));
        ensure!(
            expected > u64::from(last),
            FileNotFound,
            "the model's shard {:?} is missing",
            self.path.join(set.file_name(expected as u32, width))
        );
        Ok(())
    }

    fn several_checkpoints_error<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Error {
        error!(
            InvalidFile,
            "the folder {:?} has several checkpoints; name one of {}",
            self.path,
            first_few(names)
        )
    }

    fn no_model_error(&self) -> Error {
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

/// Whether the error comes from what the file is, and not from the server's state.
fn is_fault_of_file(error: &Error) -> bool {
    matches!(
        error.reason,
        Reason::InvalidFile
            | Reason::LimitExceeded
            | Reason::FileNotFound
            | Reason::PathOutsideVolume
    )
}

/// Accepts names such as `weights.index.json`, but not `pytorch_model.bin.index.json`.
fn may_be_index(file_name: &str) -> bool {
    let has_part = |wanted: &str| {
        let mut parts = file_name.split('.');
        parts.any(|part| part.eq_ignore_ascii_case(wanted))
    };
    strip_suffix(file_name, ".json").is_some() && has_part("index") && !has_part("bin")
}
