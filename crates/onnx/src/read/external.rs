//! Reads the tensors whose bytes are in other files of the model's folder.
//!
//! They are read after the model's own file, so that each file is read once, from start to end.
//! Until then each has a stand-in with empty storage.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tenside_core::error::{Error, Reason, Result, ensure, error};
use tenside_core::tensor::{Storage, Tensor};
use tenside_formats::{Charge, Quoted, Root, Section, file_error, refuse_lfs_pointer};

use super::elements::{Description, Elements};
use super::options::ReadOptions;
use crate::model::{Attribute, Constant, Graph, Model, Node};

/// Linux's `PATH_MAX`.
const MAX_LOCATION_BYTES: usize = 4096;
/// For a stand-in's storage, its entry in the map of replacements, and the hint to read its bytes.
const BOOKKEEPING_BYTES: usize = 512;
/// Git LFS allows no longer pointer.
const MAX_LFS_POINTER_BYTES: u64 = 1024;

/// The entries of a tensor's `external_data`.
#[derive(Default)]
pub(super) struct Place {
    location: String,
    offset: u64,
    length: Option<u64>,
}

impl Place {
    /// Other keys, such as `checksum` and `basepath`, do not say which bytes are meant.
    pub(super) fn set(&mut self, key: &str, value: String) -> Result<()> {
        let number = || {
            let not_a_number = |_| {
                error!(
                    InvalidFile,
                    "its external data has the {key} {}, which is no count of bytes",
                    Quoted(&value)
                )
            };
            value.parse().map_err(not_a_number)
        };
        match key {
            "offset" => self.offset = number()?,
            "length" => self.length = Some(number()?),
            "location" => self.location = value,
            _ => {}
        }
        Ok(())
    }

    fn check(&self, description: &Description) -> Result<()> {
        let Self { location, .. } = self;
        ensure!(
            (1..=MAX_LOCATION_BYTES).contains(&location.len()) && !location.contains('\0'),
            InvalidFile,
            "its external data has the location {}, which is no path",
            Quoted(location)
        );
        let mut parts = Path::new(location).components();
        ensure!(
            parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
            PathOutsideVolume,
            "its external data is at {}, which is outside the model's folder",
            Quoted(location)
        );
        // Some writers give a length of 0 where they mean none.
        let length = self.length.filter(|&length| length > 0);
        length.map_or(Ok(()), |length| description.check_size(length))
    }
}

struct Pending {
    name: String,
    place: Place,
    description: Description,
    stand_in: Arc<Storage>,
}

impl Pending {
    /// Exporters save tied weights once.
    fn has_same_elements(&self, other: &Self) -> bool {
        let key = |pending: &Self| {
            let Description {
                element_type,
                shape,
                ..
            } = &pending.description;
            (pending.place.offset, *element_type, shape.count())
        };
        key(self) == key(other)
    }
}

/// The storage for each stand-in, by the stand-in's address.
type Replacements = HashMap<*const Storage, Arc<Storage>>;

pub(super) struct ExternalData<'a> {
    root: &'a dyn Root,
    model_path: &'a Path,
    options: &'a ReadOptions<'a>,
    pending: Vec<Pending>,
    charge: Charge,
}

impl<'a> ExternalData<'a> {
    pub(super) fn new(
        root: &'a dyn Root,
        model_path: &'a Path,
        options: &'a ReadOptions<'a>,
    ) -> Self {
        Self {
            root,
            model_path,
            options,
            pending: Vec::new(),
            charge: Charge::new(options.budget),
        }
    }

    /// Gives a stand-in, which [`Self::read_into`] replaces.
    pub(super) fn read_later(
        &mut self,
        name: &str,
        place: Place,
        description: Description,
    ) -> Result<Tensor> {
        place.check(&description)?;
        self.charge.add(BOOKKEEPING_BYTES + name.len())?;
        let stand_in = Elements::with_capacity(0, self.options)?.into_storage(self.options)?;
        let tensor = description.tensor(stand_in.clone());
        let pending = Pending {
            name: name.into(),
            place,
            description,
            stand_in,
        };
        self.charge.push(&mut self.pending, pending)?;
        Ok(tensor)
    }

    pub(super) fn read_now(&self, place: &Place, description: &Description) -> Result<Tensor> {
        place.check(description)?;
        let read = || {
            let file = self.open(&place.location)?;
            check_within(&file, place, description)?;
            let tensor = self.read_tensor(&file, place, description)?;
            check_unchanged(&file).map(|()| tensor)
        };
        read().map_err(|error| in_data_file(error, &place.location))
    }

    pub(super) fn read_into(mut self, model: &mut Model) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        self.pending.sort_unstable_by(|a, b| {
            (&a.place.location, a.place.offset).cmp(&(&b.place.location, b.place.offset))
        });
        let mut replacements = Replacements::with_capacity(self.pending.len());
        let in_same_file = |a: &Pending, b: &Pending| a.place.location == b.place.location;
        for tensors in self.pending.chunk_by(in_same_file) {
            self.read_file(tensors, &mut replacements)
                .map_err(|error| in_data_file(error, &tensors[0].place.location))?;
        }
        replace_in_graph(&mut model.graph, &replacements);
        for function in &mut model.functions {
            replace_in_nodes(&mut function.nodes, &replacements);
            let defaults = function.attributes.iter_mut();
            for default in defaults.filter_map(|(_, default)| default.as_mut()) {
                replace_in_attribute(default, &replacements);
            }
        }
        Ok(())
    }

    /// `tensors` are in one file, in the order of their offsets.
    fn read_file(&self, tensors: &[Pending], replacements: &mut Replacements) -> Result<()> {
        let file = self.open(&tensors[0].place.location)?;
        let distinct = || tensors.chunk_by(Pending::has_same_elements);
        let mut total = 0u64;
        for first in distinct().map(|same| &same[0]) {
            check_within(&file, &first.place, &first.description)
                .map_err(|error| error.context(format!("tensor {}", Quoted(&first.name))))?;
            total = total.saturating_add(first.description.packed_bytes() as u64);
        }
        // A file that cannot fit is refused before any of it is read.
        drop(self.options.budget.reserve(total)?);
        for first in distinct().map(|same| &same[0]) {
            let start = first.place.offset;
            let end = start + first.description.packed_bytes() as u64;
            file.source().will_read(start..end);
        }
        for same in distinct() {
            let tensor = self.read_tensor(&file, &same[0].place, &same[0].description)?;
            for pending in same {
                replacements.insert(Arc::as_ptr(&pending.stand_in), tensor.storage.clone());
            }
        }
        check_unchanged(&file)
    }

    /// A link may lead to the model's folder, or to the folder that the model's own link leads to.
    /// That is how a Hugging Face cache is laid out.
    fn open(&self, location: &str) -> Result<Section> {
        self.options.cancel.check()?;
        let folder = parent(self.model_path);
        let path: PathBuf = folder.join(location).components().collect();
        let target = self.root.follow_links(&path)?;
        let is_inside = target.starts_with(self.root.follow_links(folder)?)
            || target.starts_with(parent(&self.root.follow_links(self.model_path)?));
        ensure!(
            is_inside,
            PathOutsideVolume,
            "it is a link that leads outside the model's folder"
        );
        let file = self.root.open(&path)?;
        if file.file_len() < MAX_LFS_POINTER_BYTES {
            let mut contents = vec![0; file.file_len() as usize];
            file.read_into(0, &mut contents, 1, || Ok(()))?;
            refuse_lfs_pointer(&contents)?;
        }
        Ok(file)
    }

    fn read_tensor(
        &self,
        file: &Section,
        place: &Place,
        description: &Description,
    ) -> Result<Tensor> {
        let ReadOptions {
            cancel, threads, ..
        } = *self.options;
        let size = description.packed_bytes();
        let mut elements = Elements::with_capacity(size, self.options)?;
        let bytes = elements.extend(size, self.options)?;
        file.read_into(place.offset, bytes, threads, || cancel.check())?;
        elements.into_tensor(description, self.options)
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn in_data_file(error: Error, location: &str) -> Error {
    match error.reason {
        Reason::FileNotFound => error!(
            FileNotFound,
            "its external data file {} is missing; keep that beside the model",
            Quoted(location)
        ),
        _ => error.context(format!("external data file {}", Quoted(location))),
    }
}

fn check_within(file: &Section, place: &Place, description: &Description) -> Result<()> {
    let end = u128::from(place.offset) + description.packed_bytes() as u128;
    ensure!(
        end <= file.file_len().into(),
        InvalidFile,
        "it ends at byte {end}, but the file is cut short at {}",
        file.file_len()
    );
    Ok(())
}

/// A file that was written to meanwhile may have given parts of two versions.
pub(super) fn check_unchanged(file: &Section) -> Result<()> {
    ensure!(
        !file.source().has_changed().map_err(file_error)?,
        FileAccessFailed,
        "it changed while it was read; import the model again when it has been written"
    );
    Ok(())
}

fn replace_in_graph(graph: &mut Graph, replacements: &Replacements) {
    for (_, constant) in &mut graph.initializers {
        replace(constant, replacements);
    }
    replace_in_nodes(&mut graph.nodes, replacements);
}

fn replace_in_nodes(nodes: &mut [Node], replacements: &Replacements) {
    for (_, attribute) in nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        replace_in_attribute(attribute, replacements);
    }
}

fn replace_in_attribute(attribute: &mut Attribute, replacements: &Replacements) {
    match attribute {
        Attribute::Tensor(constant) => replace(constant, replacements),
        Attribute::Graph(graph) => replace_in_graph(graph, replacements),
        _ => {}
    }
}

fn replace(constant: &mut Constant, replacements: &Replacements) {
    if let Some(tensor) = &mut constant.tensor
        && let Some(storage) = replacements.get(&Arc::as_ptr(&tensor.storage))
    {
        tensor.storage = storage.clone();
    }
}
