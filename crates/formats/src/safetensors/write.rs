//! Lays out a safetensors file.

use std::cmp::Reverse;
use std::io::Write;

use serde::Serializer;
use tenside_core::error::{Result, ensure};
use tenside_core::tensor::DType;

use super::{DTYPES, Description, LENGTH_BYTES, METADATA_KEY};
use crate::layout::{FileLayout, padded_header, unsupported_dtype};
use crate::{Charge, Item, Metadata};

/// The widest dtypes go first, which leaves every tensor aligned with no padding.
pub(crate) fn lay_out(
    items: &[Item],
    metadata: &Metadata,
    charge: &mut Charge,
) -> Result<FileLayout> {
    let mut parts = Vec::new();
    for (index, item) in items.iter().enumerate() {
        ensure!(
            item.name != METADATA_KEY,
            InvalidName,
            "safetensors keeps the name {METADATA_KEY} for itself"
        );
        dtype_name(item.dtype).ok_or_else(|| unsupported_dtype("safetensors", item))?;
        charge.push(&mut parts, (index, 0))?;
    }
    parts.sort_unstable_by_key(|&(index, _)| (Reverse(items[index].dtype.alignment()), index));

    let write = |out: &mut dyn Write| {
        use serde::ser::SerializeMap;
        out.write_all(&[0; LENGTH_BYTES])?;
        let mut serializer = serde_json::Serializer::new(out);
        let mut object = serializer.serialize_map(None)?;
        if !metadata.is_empty() {
            object.serialize_entry(METADATA_KEY, metadata)?;
        }
        let mut start = 0u64;
        for item in parts.iter().map(|&(index, _)| &items[index]) {
            let end = start.saturating_add(item.size_bytes());
            let description = Description {
                dtype: dtype_name(item.dtype).unwrap_or_default().into(),
                shape: item.shape.iter().map(|&size| size as u64).collect(),
                data_offsets: [start, end],
            };
            object.serialize_entry(&item.name, &description)?;
            start = end;
        }
        Ok(object.end()?)
    };
    let mut header = padded_header(write, size_of::<u64>(), b' ', charge)?;
    let (length, json) = header.split_at_mut(LENGTH_BYTES);
    length.copy_from_slice(&(json.len() as u64).to_le_bytes());
    Ok(FileLayout { header, parts })
}

fn dtype_name(dtype: DType) -> Option<&'static str> {
    let found = DTYPES.iter().find(|(known, _)| *known == dtype);
    found.map(|&(_, name)| name)
}
