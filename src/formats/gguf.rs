//! GGUF, versions 2 and 3: typed metadata, a table of tensors, then their aligned bytes.

use std::fmt::Write;
use std::io::{BufReader, Read};

use bytemuck::Pod;

use super::entry::check_within;
use super::model::Collector;
use super::outline::lacks;
use super::section::Section;
use super::{Entry, Item, MAX_HEADER_BYTES, Metadata, Outline, file_error, shape_from};
use crate::error::{Result, bail, ensure, error};
use crate::tensor::{DType, Shape};

const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_RANK: usize = 4;
const MAX_NESTING: usize = 8;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// ggml's types by number, with a gap for each that it has withdrawn.
const TYPES: [&str; 40] = [
    "f32", "f16", "q4_0", "q4_1", "", "", "q5_0", "q5_1", "q8_0", "q8_1", "q2_k", "q3_k", "q4_k",
    "q5_k", "q6_k", "q8_k", "iq2_xxs", "iq2_xs", "iq3_xxs", "iq1_s", "iq4_nl", "iq3_s", "iq2_s",
    "iq4_xs", "i8", "i16", "i32", "i64", "f64", "iq1_m", "bf16", "", "", "", "tq1_0", "tq2_0", "",
    "", "", "mxfp4",
];

fn type_number(dtype: DType) -> Option<u32> {
    TYPES
        .iter()
        .position(|&name| name == dtype.name())
        .map(|number| number as u32)
}

/// Reads the header, and never allocates for more than the file has.
struct Header {
    reader: BufReader<Section>,
    position: u64,
    file_len: u64,
}

impl Header {
    fn advance(&mut self, len: u64) -> Result<()> {
        check_within(self.position, len, self.file_len)
            .map_err(|error| error.context("the header"))?;
        self.position += len;
        ensure!(
            self.position <= MAX_HEADER_BYTES,
            LimitExceeded,
            "the header is past the limit of {MAX_HEADER_BYTES} bytes"
        );
        Ok(())
    }

    fn number<T: Pod>(&mut self) -> Result<T> {
        self.advance(size_of::<T>() as u64)?;
        let mut number = T::zeroed();
        self.reader
            .read_exact(bytemuck::bytes_of_mut(&mut number))
            .map_err(file_error)?;
        Ok(number)
    }

    /// Some tokenisers' pieces are not UTF-8.
    fn string(&mut self) -> Result<String> {
        let len = self.number()?;
        self.advance(len)?;
        let mut bytes = vec![0; len as usize];
        self.reader.read_exact(&mut bytes).map_err(file_error)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    fn append_json(&mut self, kind: u32, depth: usize, json: &mut String) -> Result<()> {
        let value: serde_json::Value = match kind {
            0 => self.number::<u8>()?.into(),
            1 => self.number::<i8>()?.into(),
            2 => self.number::<u16>()?.into(),
            3 => self.number::<i16>()?.into(),
            4 => self.number::<u32>()?.into(),
            5 => self.number::<i32>()?.into(),
            6 => self.number::<f32>()?.into(),
            7 => (self.number::<u8>()? != 0).into(),
            STRING => self.string()?.into(),
            ARRAY if depth < MAX_NESTING => {
                let (kind, count) = (self.number()?, self.number::<u64>()?);
                json.push('[');
                for nth in 0..count {
                    json.extend((nth > 0).then_some(','));
                    self.append_json(kind, depth + 1, json)?;
                }
                json.push(']');
                return Ok(());
            }
            ARRAY => bail!(
                LimitExceeded,
                "its arrays nest past the limit of {MAX_NESTING}"
            ),
            10 => self.number::<u64>()?.into(),
            11 => self.number::<i64>()?.into(),
            12 => self.number::<f64>()?.into(),
            _ => bail!(InvalidFile, "there is no value type number {kind}"),
        };
        write!(json, "{value}").map_err(|_| error!(Internal, "a value has no JSON"))
    }

    /// A string as itself, and anything else as JSON.
    fn value(&mut self) -> Result<String> {
        match self.number()? {
            STRING => self.string(),
            kind => {
                let mut json = String::new();
                self.append_json(kind, 0, &mut json).map(|()| json)
            }
        }
    }

    /// A tensor's shape, type number and offset.
    fn tensor(&mut self) -> Result<(Shape, u32, u64)> {
        let rank = self.number::<u32>()? as usize;
        Shape::check_rank(rank)?;
        let sizes: Vec<u64> = (0..rank).map(|_| self.number()).collect::<Result<_>>()?;
        Ok((
            shape_from(sizes.into_iter().rev())?,
            self.number()?,
            self.number()?,
        ))
    }
}

pub(super) fn read(file: Section, found: &mut Collector) -> Result<()> {
    let mut header = Header {
        reader: BufReader::new(file.at(4)),
        position: 4,
        file_len: file.len,
    };
    match header.number::<u32>()? {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 => bail!(
            InvalidFile,
            "it is big-endian GGUF, which Tenside does not read"
        ),
        version => bail!(
            InvalidFile,
            "it is GGUF version {version}, and Tenside reads 2 and 3"
        ),
    }
    let (tensor_count, value_count) = (header.number::<u64>()?, header.number::<u64>()?);
    let mut alignment = DEFAULT_ALIGNMENT;
    for _ in 0..value_count {
        let key = header.string()?;
        let value = header
            .value()
            .map_err(|error| error.context(format!("metadata {key:?}")))?;
        if key == ALIGNMENT_KEY {
            let parsed = value
                .parse::<u32>()
                .ok()
                .filter(|alignment| alignment.is_power_of_two());
            alignment = parsed
                .ok_or_else(|| error!(InvalidFile, "{key} is {value:?}, not a power of two"))?
                .into();
        }
        found.model.metadata.insert(key, value);
    }
    let mut table = Vec::new();
    for _ in 0..tensor_count {
        let name = header.string()?;
        let tensor = header
            .tensor()
            .map_err(|error| error.context(format!("tensor {name:?}")))?;
        table.push((name, tensor));
    }

    let data = header.position.next_multiple_of(alignment);
    for (name, (shape, kind, offset)) in table {
        found.add(&name, |wanted| {
            let known = TYPES.get(kind as usize).filter(|name| !name.is_empty());
            let Some(dtype) = known.and_then(|name| name.parse::<DType>().ok()) else {
                let kind = known.map_or(format!("number {kind}"), |name| name.to_uppercase());
                ensure!(
                    !wanted,
                    InvalidFile,
                    "Tenside lacks its type {kind}; a name filter can leave it out"
                );
                return Ok(None);
            };
            let size = dtype
                .size_bytes(&shape)
                .map_err(|error| error!(InvalidFile, "{error}"))?;
            let start = data.saturating_add(offset);
            check_within(start, size as u64, file.len)?;
            Ok(Some(Entry::plain(
                name.clone(),
                dtype,
                shape,
                file.at(start),
            )))
        })?;
    }
    Ok(())
}

pub(super) fn outline(items: &[Item], metadata: &Metadata) -> Result<Outline> {
    fn put_string(header: &mut Vec<u8>, text: &str) {
        header.extend((text.len() as u64).to_le_bytes());
        header.extend(text.as_bytes());
    }
    // Readers want the alignment as a number, and it is the writer's to choose.
    let values: Vec<_> = metadata
        .iter()
        .filter(|(key, _)| *key != ALIGNMENT_KEY)
        .collect();
    let mut header = [*b"GGUF", 3u32.to_le_bytes()].concat();
    header.extend(
        [items.len(), values.len()]
            .into_iter()
            .flat_map(|count| (count as u64).to_le_bytes()),
    );
    for (key, value) in values {
        put_string(&mut header, key);
        header.extend(STRING.to_le_bytes());
        put_string(&mut header, value);
    }
    let (mut parts, mut offset) = (Vec::new(), 0u64);
    for (index, item) in items.iter().enumerate() {
        let (name, rank) = (&item.name, item.shape.rank());
        ensure!(
            rank <= MAX_RANK,
            InvalidShape,
            "{name:?} has rank {rank}, and GGUF allows {MAX_RANK}; safetensors has no such limit"
        );
        put_string(&mut header, name);
        header.extend((rank as u32).to_le_bytes());
        header.extend(
            item.shape
                .iter()
                .rev()
                .flat_map(|&size| (size as u64).to_le_bytes()),
        );
        header.extend(
            type_number(item.dtype)
                .ok_or_else(|| lacks("GGUF", item))?
                .to_le_bytes(),
        );
        header.extend(offset.to_le_bytes());
        let padded = item.size_bytes().next_multiple_of(DEFAULT_ALIGNMENT);
        parts.push((index, (padded - item.size_bytes()) as usize));
        offset = offset.saturating_add(padded);
    }
    header.resize(header.len().next_multiple_of(DEFAULT_ALIGNMENT as usize), 0);
    Ok(Outline { header, parts })
}
