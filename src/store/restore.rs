//! Turns a store's records back into values.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_core::memory::HeapCharge;
use tenside_core::tensor::{DType, Device, Layout, Shape, Storage, Tensor};
use tenside_store::{Blob, Record};
use tenside_tables::{Part, Resources, Segment, Table};

use super::blobs::Wanted;
use super::model_files::StoredFiles;
use super::records::{Kind, NameRecord, PartRecord, TableRecord, TensorRecord, read_key};
use super::{Contents, Store};
use crate::arena::Value;
use crate::proto::WireDType;
use crate::stored_program::{Definition, StoredProgram};
use crate::wire::read_schema;

pub(crate) enum Restored {
    Value(Value),
    /// It has yet to be imported.
    Model(StoredFiles),
}

/// A name's records.
struct Stored {
    version: u64,
    kind: Kind,
    blobs: Vec<Blob>,
    /// A table's, with their first ids, in order.
    parts: Vec<(u64, Record)>,
}

/// By the id of its blob.
type Loaded = HashMap<u64, Arc<Storage>>;

pub(super) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|cause| error!(InvalidFile, "a record cannot be read: {cause}"))
}

fn only(blobs: &[Blob]) -> Result<&Blob> {
    match blobs {
        [only] => Ok(only),
        _ => bail!(InvalidFile, "a record has {} blobs, not 1", blobs.len()),
    }
}

impl Contents {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let keys = self.0.iter().filter_map(|(key, _)| read_key(key));
        keys.filter_map(|(name, part)| part.is_none().then_some(name))
    }

    fn by_name(self) -> Result<BTreeMap<String, Stored>> {
        let mut names = BTreeMap::<_, Stored>::new();
        // A table's key comes before those of its parts.
        for (key, record) in self.0 {
            let stray = || error!(InvalidFile, "a record belongs to no name");
            let (name, part) = read_key(&key).ok_or_else(stray)?;
            if let Some(first_id) = part {
                let table = names.get_mut(name).ok_or_else(stray)?;
                table.parts.push((first_id, record));
                continue;
            }
            let NameRecord { version, kind } = decode(record.value)?;
            let stored = Stored {
                version,
                kind: kind.ok_or_else(|| error!(InvalidFile, "{name:?} is of no known kind"))?,
                blobs: record.blobs,
                parts: Vec::new(),
            };
            names.insert(name.into(), stored);
        }
        Ok(names)
    }
}

impl Store {
    /// Gives each name with its version.
    pub(crate) fn restore(
        &self,
        contents: Contents,
        resources: Resources<'_>,
        threads: usize,
    ) -> Result<Vec<(String, u64, Restored)>> {
        let names = contents.by_name()?;
        let loaded = self.load_storage(&names, resources, threads)?;
        let restore = |(name, stored): (String, Stored)| {
            let version = stored.version;
            let restored = self.restore_one(stored, &loaded, resources);
            let restored = restored.map_err(|error: Error| error.context(format!("{name:?}")))?;
            Ok((name, version, restored))
        };
        names.into_iter().map(restore).collect()
    }

    fn load_storage(
        &self,
        names: &BTreeMap<String, Stored>,
        resources: Resources<'_>,
        threads: usize,
    ) -> Result<Loaded> {
        let mut wanted = BTreeMap::new();
        let mut want = |blob, device, is_mapped| {
            let each = Wanted {
                blob,
                device,
                is_mapped,
            };
            wanted.insert(Blob::id(blob), each);
        };
        for stored in names.values() {
            if let Kind::Tensor(tensor) = &stored.kind {
                let device = tensor.device.parse()?;
                want(only(&stored.blobs)?, device, tensor.is_mapped);
            }
            for (_, part) in &stored.parts {
                want(only(&part.blobs)?, Device::Cpu, false);
            }
        }
        let (ids, wanted): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        let storage = self.load(&wanted, resources, threads)?;
        Ok(ids.into_iter().zip(storage).collect())
    }

    fn restore_one(
        &self,
        stored: Stored,
        loaded: &Loaded,
        resources: Resources<'_>,
    ) -> Result<Restored> {
        let value = match stored.kind {
            Kind::Tensor(record) => {
                Value::Tensor(tensor_of(record, &loaded[&only(&stored.blobs)?.id()])?)
            }
            Kind::Program(()) => {
                let blob = only(&stored.blobs)?;
                let _request = HeapCharge::new(resources.budget, blob.len() as usize)?;
                let mut request = vec![0; blob.len() as usize];
                self.read_blob(blob, &mut request, 1)?;
                let definition = Definition::new(decode(request.into())?);
                let owner = resources.budget.clone();
                Value::Program(StoredProgram::new(definition, resources.backends, owner)?.into())
            }
            Kind::Model(value) => {
                let blobs = stored.blobs;
                return StoredFiles::new(self, Record { value, blobs }).map(Restored::Model);
            }
            Kind::Table(record) => {
                Value::Table(table_of(record, stored.parts, loaded, resources)?.into())
            }
        };
        Ok(Restored::Value(value))
    }
}

fn tensor_of(record: TensorRecord, storage: &Arc<Storage>) -> Result<Tensor> {
    let dtype = DType::from_wire(record.dtype)?;
    let count = storage.buffer().len() / dtype.block_bytes() * dtype.block_len();
    let whole = Layout::contiguous(Shape::new([count])?);
    let shape = Shape::from_wire(&record.shape)?;
    Ok(Tensor {
        storage: storage.clone(),
        dtype,
        layout: whole.as_strided(shape, &record.strides, record.offset)?,
    })
}

fn table_of(
    record: TableRecord,
    parts: Vec<(u64, Record)>,
    loaded: &Loaded,
    resources: Resources<'_>,
) -> Result<Table> {
    let schema = read_schema(record.key_dtype, &record.columns)?;
    let restore = |(first_id, part): (u64, Record)| {
        let storage = loaded[&only(&part.blobs)?.id()].clone();
        let segment = Segment::open(&schema, storage, resources.budget)?;
        Part::restore(first_id, segment, &decode::<PartRecord>(part.value)?.live)
    };
    let parts = parts.into_iter().map(restore).collect::<Result<_>>()?;
    let table = Table::restore(schema, parts, resources)?;
    ensure!(
        table.row_count() as u64 == record.row_count,
        InvalidFile,
        "it should have {} rows, and has {}",
        record.row_count,
        table.row_count()
    );
    Ok(table)
}
