//! Reads a GGUF file's metadata and table of tensors, and checks them against the file.

use std::collections::BTreeSet;

use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::tensor::Shape;

use super::ggml_type::GgmlType;
use super::header::HeaderReader;
use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT};
use crate::collector::Collector;
use crate::entry::check_within;
use crate::{Charge, Entry, Quoted, Section, shape_heap_bytes};

/// The sizes of a metadata pair and of a row of the tensor table, with empty names.
const MIN_VALUE_BYTES: u64 = 13;
const MIN_TENSOR_BYTES: u64 = 24;
/// A row of the table of tensors.
struct TensorInfo {
    name: String,
    shape: Shape,
    kind: GgmlType,
    /// From the start of the data.
    offset: u64,
}

pub(crate) fn read(file: Section, collector: &mut Collector) -> Result<()> {
    let mut charge = collector.model_charge.sibling();
    let mut header = HeaderReader::new(file.at(4), &mut charge)?;
    check_version(header.number()?)?;
    let tensor_count = header.number::<u64>()?;
    let value_count = header.number::<u64>()?;
    let alignment = read_metadata(&mut header, value_count, collector)?;
    let table = read_table(&mut header, tensor_count, &mut charge)?;

    let data_start = header.position.next_multiple_of(alignment);
    let mut layout = DataLayout::new(alignment);
    for info in &table {
        collector.add(&info.name, |wanted| {
            let size = info.size_bytes()?;
            let start = data_start.saturating_add(info.offset);
            check_within(start, size.unwrap_or(0), file.len)?;
            layout.place(info.offset, size)?;
            if !wanted {
                return Ok(None);
            }
            let Some(dtype) = info.kind.dtype() else {
                bail!(
                    InvalidFile,
                    "Tenside lacks its type {}; a name filter can leave it out",
                    info.kind.unsupported_name()
                );
            };
            let entry = Entry::plain(info.name.clone(), dtype, info.shape.clone(), file.at(start));
            Ok(Some(entry))
        })?;
    }
    Ok(())
}

fn check_version(version: u32) -> Result<()> {
    match version {
        2 | 3 => Ok(()),
        _ if version.swap_bytes() <= 3 => bail!(
            InvalidFile,
            "it is big-endian GGUF, which Tenside does not read"
        ),
        _ => bail!(
            InvalidFile,
            "it is GGUF version {version}, and Tenside reads 2 and 3"
        ),
    }
}

/// Reads the metadata, and returns the alignment of the file's tensors.
fn read_metadata(header: &mut HeaderReader, count: u64, collector: &mut Collector) -> Result<u64> {
    header.check_room(count.saturating_mul(MIN_VALUE_BYTES))?;
    let mut alignment = DEFAULT_ALIGNMENT;
    // The parts of a split model repeat one another's keys, so each file has a set of its own.
    let mut keys = BTreeSet::new();
    let mut charge = collector.model_charge.sibling();
    for _ in 0..count {
        let key = header.string(&mut collector.model_charge)?;
        charge.add_tree_entry::<String>(keys.len())?;
        ensure!(
            keys.insert(charge.copy(&key)?),
            InvalidFile,
            "there is more than one metadata key {}",
            Quoted(&key)
        );
        let value = header
            .value(&mut collector.model_charge)
            .map_err(|error| error.context(format!("metadata {}", Quoted(&key))))?;
        if key == ALIGNMENT_KEY {
            alignment = match value.parse::<u32>() {
                Ok(number) if number.is_power_of_two() => number.into(),
                _ => bail!(
                    InvalidFile,
                    "{key} is {}, not a power of two",
                    Quoted(&value)
                ),
            };
        }
        collector.add_metadata(key, value)?;
    }
    Ok(alignment)
}

fn read_table(
    header: &mut HeaderReader,
    count: u64,
    charge: &mut Charge,
) -> Result<Vec<TensorInfo>> {
    header.check_room(count.saturating_mul(MIN_TENSOR_BYTES))?;
    let mut table = Vec::new();
    for _ in 0..count {
        let name = header.string(charge)?;
        let mut read_rest =
            || -> Result<_> { Ok((header.shape()?, header.number()?, header.number()?)) };
        let (shape, kind, offset) =
            read_rest().map_err(|error| error.context(format!("tensor {}", Quoted(&name))))?;
        charge.add(shape_heap_bytes(&shape))?;
        let info = TensorInfo {
            name,
            shape,
            kind: GgmlType(kind),
            offset,
        };
        charge.push(&mut table, info)?;
    }
    Ok(table)
}

impl TensorInfo {
    /// Returns `None` for a type of unknown size.
    fn size_bytes(&self) -> Result<Option<u64>> {
        let size = match self.kind.dtype() {
            Some(dtype) => Some(
                dtype
                    .size_bytes(&self.shape)
                    .map_err(|error| error!(InvalidFile, "{error}"))?,
            ),
            None => self.kind.unsupported_size(&self.shape),
        };
        Ok(size.map(|size| size as u64))
    }
}

/// ggml's rule: each tensor starts at the first aligned offset after the one before it in the table.
struct DataLayout {
    alignment: u64,
    next_offset: u64,
    /// Whether the last tensor's size is unknown, so that `next_offset` is only a lower bound.
    follows_unknown_size: bool,
}

impl DataLayout {
    fn new(alignment: u64) -> Self {
        Self {
            alignment,
            next_offset: 0,
            follows_unknown_size: false,
        }
    }

    /// The tensor lies within its file, so its end cannot overflow.
    fn place(&mut self, offset: u64, size: Option<u64>) -> Result<()> {
        let Self {
            alignment,
            next_offset,
            ..
        } = *self;
        ensure!(
            offset.is_multiple_of(alignment),
            InvalidFile,
            "its offset {offset} is not a multiple of the alignment, {alignment}"
        );
        ensure!(
            offset >= next_offset,
            InvalidFile,
            "its offset {offset} overlaps the tensors before it, which end at {next_offset}"
        );
        ensure!(
            offset == next_offset || self.follows_unknown_size,
            InvalidFile,
            "its offset {offset} leaves a hole, as the tensors before it end at {next_offset}"
        );
        self.next_offset = (offset + size.unwrap_or(0)).next_multiple_of(alignment);
        self.follows_unknown_size = size.is_none();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(tensors: &[(u64, Option<u64>)]) -> bool {
        let mut layout = DataLayout::new(32);
        let mut tensors = tensors.iter();
        tensors.all(|&(offset, size)| layout.place(offset, size).is_ok())
    }

    #[test]
    fn tensors_follow_one_another_with_padding_alone_between_them() {
        assert!(fits(&[
            (0, Some(33)),
            (64, Some(0)),
            (64, Some(32)),
            (96, Some(1))
        ]));
        for offset in [0, 2, 32, 33, 96] {
            assert!(!fits(&[(0, Some(33)), (offset, Some(4))]), "{offset}");
        }
    }

    #[test]
    fn only_the_tensor_after_one_of_unknown_size_may_be_further_on() {
        assert!(fits(&[(0, None), (320, Some(4)), (352, Some(4))]));
        assert!(!fits(&[(0, None), (320, Some(4)), (384, Some(4))]));
        assert!(!fits(&[(0, Some(64)), (64, None), (32, Some(4))]));
    }
}
