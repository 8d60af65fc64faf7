//! safetensors: the length of a JSON header, the header, then the tensors' bytes.

use std::collections::BTreeMap;
use std::io::Read;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::entry::check_within;
use super::model::Collector;
use super::outline::lacks;
use super::section::Section;
use super::{Entry, Item, MAX_HEADER_BYTES, Metadata, Outline, file_error, shape_from};
use crate::error::{Result, bail, ensure, error};
use crate::tensor::DType;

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

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|cause| error!(InvalidFile, "the header is damaged: {cause}"))
}

pub(super) fn read(mut file: Section, found: &mut Collector) -> Result<()> {
    let mut len = [0; 8];
    file.read_exact(&mut len).map_err(file_error)?;
    let len = u64::from_le_bytes(len);
    ensure!(
        len <= MAX_HEADER_BYTES,
        LimitExceeded,
        "a header of {len} bytes is past the limit of {MAX_HEADER_BYTES}"
    );
    check_within(8, len, file.len).map_err(|error| error.context("the header"))?;
    let mut header = vec![0; len as usize];
    file.read_exact(&mut header).map_err(file_error)?;

    let mut descriptions: BTreeMap<String, &RawValue> = parse(&header)?;
    if let Some(metadata) = descriptions.remove(METADATA_KEY) {
        found
            .model
            .metadata
            .extend(parse::<Option<Metadata>>(metadata.get().as_bytes())?.unwrap_or_default());
    }
    for (name, description) in descriptions {
        found.add(&name, |wanted| {
            let Description {
                dtype,
                shape,
                data_offsets: [start, end],
            } = parse(description.get().as_bytes())?;
            check_within(file.position, start.max(end), file.len)?;
            let Some(&(dtype, _)) = DTYPES.iter().find(|(_, name)| *name == dtype) else {
                ensure!(
                    !wanted,
                    InvalidFile,
                    "Tenside lacks its dtype {dtype:?}; a name filter can leave it out"
                );
                return Ok(None);
            };
            let shape = shape_from(shape.into_iter())?;
            let size = dtype
                .size_bytes(&shape)
                .map_err(|error| error!(InvalidFile, "{error}"))?;
            let fits = end.checked_sub(start) == Some(size as u64);
            ensure!(
                fits,
                InvalidFile,
                "{dtype}{shape} takes {size} bytes, but its offsets are {start} and {end}"
            );
            Ok(Some(Entry::plain(
                name.clone(),
                dtype,
                shape,
                file.at(file.position + start),
            )))
        })?;
    }
    Ok(())
}

/// The widest dtypes go first, which leaves every tensor aligned with no padding.
pub(super) fn outline(items: &[Item], metadata: &Metadata) -> Result<Outline> {
    let mut order: Vec<usize> = (0..items.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(items[index].dtype.alignment()));
    let (mut header, mut end) = (serde_json::Map::new(), 0u64);
    if !metadata.is_empty() {
        header.insert(METADATA_KEY.into(), serde_json::json!(metadata));
    }
    for item in order.iter().map(|&index| &items[index]) {
        if item.name == METADATA_KEY {
            bail!(
                InvalidName,
                "safetensors keeps the name {METADATA_KEY} for itself"
            );
        }
        let known = DTYPES.iter().find(|(dtype, _)| *dtype == item.dtype);
        let dtype = known.ok_or_else(|| lacks("safetensors", item))?.1.into();
        let (start, shape) = (end, item.shape.iter().map(|&size| size as u64).collect());
        end = start.saturating_add(item.size_bytes());
        header.insert(
            item.name.clone(),
            serde_json::json!(Description {
                dtype,
                shape,
                data_offsets: [start, end]
            }),
        );
    }
    let mut json = serde_json::Value::Object(header).to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
    Ok(Outline {
        header,
        parts: order.into_iter().map(|index| (index, 0)).collect(),
    })
}
