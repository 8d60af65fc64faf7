//! Gathers a model's tensors and metadata from its files, and applies the name filter.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenside_core::error::{Result, ensure};
use tenside_core::memory::Budget;
use wildmatch::WildMatch;

use crate::quoted::first_few;
use crate::{Charge, Entry, Metadata, Quoted, Source};

/// What a [`Collector`] has gathered.
pub(crate) struct Collected {
    pub(crate) entries: Vec<Entry>,
    pub(crate) metadata: Metadata,
    /// The files that the entries are in.
    pub(crate) files: Vec<(PathBuf, Arc<dyn Source>)>,
    /// Pays for the other fields.
    pub(crate) charge: Charge,
}

/// Receives the tensors and the metadata that each format's reader finds.
pub(crate) struct Collector<'a> {
    include: &'a [String],
    patterns: Vec<WildMatch>,
    /// The name of every tensor so far, wanted or not.
    names: BTreeSet<String>,
    /// While a shard is read, the tensors that its index places in it.
    listed: Option<BTreeSet<String>>,
    entries: Vec<Entry>,
    /// The files that the entries are in.
    files: Vec<(PathBuf, Arc<dyn Source>)>,
    /// Whether an earlier file had tensors.
    is_later_file: bool,
    pub(crate) metadata: Metadata,
    /// Pays for what the model keeps.
    pub(crate) model_charge: Charge,
    /// Pays for `patterns` and `names`.
    working_charge: Charge,
}

impl<'a> Collector<'a> {
    pub(crate) fn new(include: &'a [String], budget: &Arc<Budget>) -> Result<Self> {
        let mut working_charge = Charge::new(budget);
        let mut patterns = Vec::new();
        for pattern in include {
            // A pattern is a vector of characters, which may have doubled as it grew.
            working_charge.add_allocation(2 * size_of::<char>() * pattern.len())?;
            working_charge.push(&mut patterns, WildMatch::new(pattern))?;
        }
        Ok(Self {
            include,
            patterns,
            names: BTreeSet::new(),
            listed: None,
            entries: Vec::new(),
            files: Vec::new(),
            is_later_file: false,
            metadata: Metadata::new(),
            model_charge: Charge::new(budget),
            working_charge,
        })
    }

    /// How many tensors the files have had so far, wanted or not.
    pub(crate) fn tensor_count(&self) -> usize {
        self.names.len()
    }

    /// Adds one file's tensors by calling `read`.
    pub(crate) fn read_from(
        &mut self,
        path: &Path,
        source: Arc<dyn Source>,
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let entries_before = self.entries.len();
        self.is_later_file = !self.names.is_empty();
        read(self)?;
        if self.entries.len() > entries_before {
            self.model_charge.add_allocation(path.as_os_str().len())?;
            self.model_charge
                .push(&mut self.files, (path.into(), source))?;
        }
        Ok(())
    }

    /// Adds one tensor. `describe` is told whether the filter wants it. If not, `describe` checks
    /// what it can and returns `None`.
    pub(crate) fn add(
        &mut self,
        name: &str,
        describe: impl FnOnce(bool) -> Result<Option<Entry>>,
    ) -> Result<()> {
        let is_listed = self
            .listed
            .as_ref()
            .is_none_or(|names| names.contains(name));
        if is_listed {
            self.check_new(name)?;
            self.working_charge
                .add_tree_entry::<String>(self.names.len())?;
            self.names.insert(self.working_charge.copy(name)?);
        }
        let matches = |pattern: &WildMatch| pattern.matches(name);
        let wanted = is_listed && (self.patterns.is_empty() || self.patterns.iter().any(matches));
        if wanted {
            self.model_charge.add_allocation(name.len())?;
        }
        let entry =
            describe(wanted).map_err(|error| error.context(format!("tensor {}", Quoted(name))))?;
        if let Some(entry) = entry {
            self.model_charge
                .add(crate::shape_heap_bytes(&entry.shape))?;
            self.model_charge.push(&mut self.entries, entry)?;
        }
        Ok(())
    }

    fn check_new(&self, name: &str) -> Result<()> {
        let advice = match self.is_later_file && self.listed.is_none() {
            true => "; if the files are not one model, load each by a name without `-of-`",
            false => "",
        };
        ensure!(
            !self.names.contains(name),
            InvalidFile,
            "there is more than one tensor {}{advice}",
            Quoted(name)
        );
        Ok(())
    }

    /// The caller has charged the key and the value to `model_charge`.
    pub(crate) fn add_metadata(&mut self, key: String, value: String) -> Result<()> {
        self.model_charge
            .add_tree_entry::<(String, String)>(self.metadata.len())?;
        self.metadata.insert(key, value);
        Ok(())
    }

    /// Takes only the `listed` tensors from the file that `read` reads. Returns a listed name that
    /// the file lacks, if there is one.
    pub(crate) fn take_listed(
        &mut self,
        listed: BTreeSet<String>,
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Option<String>> {
        self.listed = Some(listed);
        let mut names = self.listed.iter().flatten();
        names.try_for_each(|name| self.check_new(name))?;
        read(self)?;
        let mut listed = self.listed.take().into_iter().flatten();
        Ok(listed.find(|name| !self.names.contains(name)))
    }

    pub(crate) fn finish(self) -> Result<Collected> {
        ensure!(
            self.include.is_empty() || !self.entries.is_empty(),
            InvalidRequest,
            "no tensor's name matches [{}]; the first names are [{}]",
            first_few(self.include),
            first_few(&self.names)
        );
        Ok(Collected {
            entries: self.entries,
            metadata: self.metadata,
            files: self.files,
            charge: self.model_charge,
        })
    }
}
