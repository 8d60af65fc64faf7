//! safetensors: the length of a JSON header, the header, then the tensors' bytes.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::io::{Read, Write};

use serde::{Deserialize, Serialize, Serializer};
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::tensor::DType;

use super::collector::Collector;
use super::entry::check_within;
use super::outline::{lacks, padded_header};
use super::section::Section;
use super::{
    Charge, Entry, Item, MAX_HEADER_BYTES, Metadata, Outline, Quoted, file_error, json, shape_from,
};

/// The header's length comes first, in this many bytes.
const LENGTH_BYTES: usize = 8;
/// One of the highest rank takes about 400 bytes. Parsing takes several times its size.
const MAX_DESCRIPTION_BYTES: usize = 4 << 10;
const METADATA_KEY: &str = "__metadata__";

const DTYPES: [(DType, &str); 16] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "U8"),
    (DType::U16, "U16"),
    (DType::U32, "U32"),
    (DType::U64, "U64"),
    (DType::I8, "I8"),
    (DType::I16, "I16"),
    (DType::I32, "I32"),
    (DType::I64, "I64"),
    (DType::F16, "F16"),
    (DType::Bf16, "BF16"),
    (DType::F32, "F32"),
    (DType::F64, "F64"),
    (DType::F8E4M3, "F8_E4M3"),
    (DType::F8E5M2, "F8_E5M2"),
    (DType::F4E2M1, "F4"),
];

#[derive(Deserialize, Serialize)]
struct Description {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// A key of the header, with the JSON of its value.
type Member<'a> = (Cow<'a, str>, &'a str);

/// Where a tensor lies, from the start of the data.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Extent<'a> {
    start: u64,
    end: u64,
    name: &'a str,
}

pub(super) fn read(mut file: Section, found: &mut Collector) -> Result<()> {
    let mut charge = found.kept.another();
    let header = read_header(&mut file, &mut charge)?;
    let members = members_by_name(&header, &mut charge)?;
    let mut extents = Vec::new();
    charge.make_room(&mut extents, members.len())?;
    for (name, value) in &members {
        if name == METADATA_KEY {
            read_metadata(value, found).map_err(|error| error.context("the metadata"))?;
            continue;
        }
        found.add(name, |wanted| {
            let description = Description::parse(value)?;
            let [start, end] = description.data_offsets;
            extents.push(Extent { start, end, name });
            description.entry(name, wanted, &file)
        })?;
    }
    check_layout(&mut extents, file.len - file.position)
}

/// Leaves the file at the start of the data.
fn read_header(file: &mut Section, charge: &mut Charge) -> Result<String> {
    let mut len = [0; LENGTH_BYTES];
    file.read_exact(&mut len).map_err(file_error)?;
    let len = u64::from_le_bytes(len);
    ensure!(
        len <= MAX_HEADER_BYTES,
        LimitExceeded,
        "a header of {len} bytes is past the limit of {MAX_HEADER_BYTES}"
    );
    check_within(file.position, len, file.len).map_err(|error| error.context("the header"))?;
    let mut header = charge.zeros(len as usize)?;
    file.read_exact(&mut header).map_err(file_error)?;
    String::from_utf8(header).map_err(|cause| error!(InvalidFile, "the header is damaged: {cause}"))
}

fn members_by_name<'a>(header: &'a str, charge: &mut Charge) -> Result<Vec<Member<'a>>> {
    let mut members = Vec::new();
    json::for_each_member(header, charge, |name, value, charge| {
        charge.push(&mut members, (name, value))
    })
    .map_err(|error| error.context("the header"))?;
    members.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    if let Some(pair) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        bail!(
            InvalidFile,
            "there is more than one tensor {}",
            Quoted(&pair[0].0)
        );
    }
    Ok(members)
}

fn read_metadata(object: &str, found: &mut Collector) -> Result<()> {
    if object == "null" {
        return Ok(());
    }
    json::for_each_member(object, &mut found.kept.another(), |key, value, charge| {
        let key = found.kept.copy(&key)?;
        let value = found.kept.copy(&json::string(value, charge)?)?;
        found.add_metadata(key, value)
    })
}

impl Description {
    fn parse(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= MAX_DESCRIPTION_BYTES,
            LimitExceeded,
            "its description of {} bytes is past the limit of {MAX_DESCRIPTION_BYTES}",
            text.len()
        );
        serde_json::from_str(text)
            .map_err(|cause| error!(InvalidFile, "its description is damaged: {cause}"))
    }

    /// Checks what it can of a tensor that is not wanted, and gives no entry for it.
    fn entry(self, name: &str, wanted: bool, data: &Section) -> Result<Option<Entry>> {
        let [start, end] = self.data_offsets;
        check_within(data.position, start.max(end), data.len)?;
        ensure!(
            start <= end,
            InvalidFile,
            "its offsets, {start} and {end}, run backwards"
        );
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, name)| *name == self.dtype) else {
            ensure!(
                !wanted,
                InvalidFile,
                "Tenside lacks its dtype {:?}; a name filter can leave it out",
                self.dtype
            );
            return Ok(None);
        };
        let shape = shape_from(self.shape.into_iter())?;
        let size = dtype
            .size_bytes(&shape)
            .map_err(|error| error!(InvalidFile, "{error}"))?;
        ensure!(
            end - start == size as u64,
            InvalidFile,
            "{dtype}{shape} takes {size} bytes, but its offsets are {start} and {end}"
        );
        let section = data.at(data.position + start);
        Ok(wanted.then(|| Entry::plain(name.into(), dtype, shape, section)))
    }
}

/// The format's rule: the tensors cover the data exactly.
fn check_layout(extents: &mut [Extent<'_>], data_len: u64) -> Result<()> {
    extents.sort_unstable();
    let mut covered = 0;
    let mut previous = "";
    for &Extent { start, end, name } in extents.iter() {
        ensure!(
            start >= covered,
            InvalidFile,
            "tensor {}: it overlaps the tensor {}",
            Quoted(name),
            Quoted(previous)
        );
        ensure!(
            start == covered,
            InvalidFile,
            "tensor {}: there is a hole of {} bytes before it",
            Quoted(name),
            start - covered
        );
        covered = end;
        previous = name;
    }
    ensure!(
        covered == data_len,
        InvalidFile,
        "there are {} trailing bytes after the last tensor",
        data_len - covered
    );
    Ok(())
}

/// The widest dtypes go first, which leaves every tensor aligned with no padding.
pub(super) fn outline(items: &[Item], metadata: &Metadata, mut charge: Charge) -> Result<Outline> {
    let mut parts = Vec::new();
    for (index, item) in items.iter().enumerate() {
        ensure!(
            item.name != METADATA_KEY,
            InvalidName,
            "safetensors keeps the name {METADATA_KEY} for itself"
        );
        dtype_name(item.dtype).ok_or_else(|| lacks("safetensors", item))?;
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
    let mut header = padded_header(write, size_of::<u64>(), b' ', &mut charge)?;
    let (length, json) = header.split_at_mut(LENGTH_BYTES);
    length.copy_from_slice(&(json.len() as u64).to_le_bytes());
    Ok(Outline {
        header,
        parts,
        charge,
    })
}

fn dtype_name(dtype: DType) -> Option<&'static str> {
    let found = DTYPES.iter().find(|(known, _)| *known == dtype);
    found.map(|&(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(ranges: &[(u64, u64)], data_len: u64) -> bool {
        let extent = |&(start, end)| Extent {
            start,
            end,
            name: "w",
        };
        let mut extents: Vec<_> = ranges.iter().map(extent).collect();
        check_layout(&mut extents, data_len).is_ok()
    }

    #[test]
    fn an_empty_tensor_may_lie_between_others_but_not_inside_one() {
        assert!(covers(&[(4, 8), (8, 8), (4, 4), (0, 4), (0, 0)], 8));
        assert!(!covers(&[(0, 8), (4, 4)], 8));
    }

    #[test]
    fn every_byte_belongs_to_one_tensor() {
        assert!(covers(&[], 0));
        for ranges in [&[][..], &[(0, 4)], &[(4, 8)], &[(0, 8), (0, 8)]] {
            assert!(!covers(ranges, 8), "{ranges:?}");
        }
    }
}
