//! Reads the numbers, strings and metadata values of a GGUF header, in order.

use std::io::{BufReader, Read};

use bytemuck::Pod;
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::tensor::Shape;

use crate::entry::check_within;
use crate::files::Section;
use crate::{Charge, MAX_HEADER_BYTES, file_error, shape_from};

pub(super) const STRING: u32 = 8;
const ARRAY: u32 = 9;
const MAX_NESTING: usize = 8;
const MAX_READ_BYTES: u64 = 64 << 10;
const MAX_NUMBER_JSON_BYTES: usize = 32;
/// JSON spells a control character as `\u0001`.
const MAX_JSON_BYTES_PER_BYTE: usize = 6;

/// Checks each length against the file's size before it allocates.
pub(super) struct HeaderReader {
    reader: BufReader<Section>,
    pub(super) position: u64,
    file_len: u64,
}

impl HeaderReader {
    /// Starts at the section's position. `charge` pays for the reader's buffer.
    pub(super) fn new(file: Section, charge: &mut Charge) -> Result<Self> {
        let capacity = MAX_READ_BYTES.min(file.len) as usize;
        charge.add_allocation(capacity)?;
        Ok(Self {
            position: file.position,
            file_len: file.len,
            reader: BufReader::with_capacity(capacity, file),
        })
    }

    /// Refuses a header that the rest of the file has no room for.
    pub(super) fn check_room(&self, len: u64) -> Result<()> {
        check_within(self.position, len, self.file_len).map_err(|error| error.context("the header"))
    }

    fn advance(&mut self, len: u64) -> Result<()> {
        self.check_room(len)?;
        self.position += len;
        ensure!(
            self.position <= MAX_HEADER_BYTES,
            LimitExceeded,
            "the header is past the limit of {MAX_HEADER_BYTES} bytes"
        );
        Ok(())
    }

    pub(super) fn number<T: Pod>(&mut self) -> Result<T> {
        self.advance(size_of::<T>() as u64)?;
        let mut number = T::zeroed();
        self.reader
            .read_exact(bytemuck::bytes_of_mut(&mut number))
            .map_err(file_error)?;
        Ok(number)
    }

    /// Some tokenisers' pieces are not UTF-8, so bad bytes become U+FFFD.
    pub(super) fn string(&mut self, charge: &mut Charge) -> Result<String> {
        let len = self.number()?;
        self.advance(len)?;
        let mut bytes = charge.zeros(len as usize)?;
        self.reader.read_exact(&mut bytes).map_err(file_error)?;
        let bytes = match String::from_utf8(bytes) {
            Ok(text) => return Ok(text),
            Err(error) => error.into_bytes(),
        };
        let pieces = || {
            bytes.utf8_chunks().flat_map(|chunk| {
                let is_whole = chunk.invalid().is_empty();
                [chunk.valid(), if is_whole { "" } else { "\u{fffd}" }]
            })
        };
        let len = pieces().map(str::len).sum();
        charge.add_allocation(len)?;
        let mut text = String::with_capacity(len);
        text.extend(pieces());
        charge.free(bytes);
        Ok(text)
    }

    /// Reads a shape. The file lists the innermost size first, so the order is reversed.
    pub(super) fn shape(&mut self) -> Result<Shape> {
        let rank = self.number::<u32>()? as usize;
        Shape::check_rank(rank)?;
        let sizes: Vec<u64> = (0..rank).map(|_| self.number()).collect::<Result<_>>()?;
        shape_from(sizes.into_iter().rev())
    }

    /// Reads a metadata value: a string as it is, and anything else as JSON.
    pub(super) fn value(&mut self, charge: &mut Charge) -> Result<String> {
        let kind = self.number()?;
        if kind == STRING {
            return self.string(charge);
        }
        let mut working = charge.sibling();
        let mut json = Vec::new();
        self.append_json(kind, 0, &mut json, &mut working)?;
        let json = str::from_utf8(&json).map_err(|_| error!(Internal, "JSON is not UTF-8"))?;
        charge.copy(json)
    }

    fn append_json(
        &mut self,
        kind: u32,
        depth: usize,
        json: &mut Vec<u8>,
        charge: &mut Charge,
    ) -> Result<()> {
        let number: serde_json::Value = match kind {
            0 => self.number::<u8>()?.into(),
            1 => self.number::<i8>()?.into(),
            2 => self.number::<u16>()?.into(),
            3 => self.number::<i16>()?.into(),
            4 => self.number::<u32>()?.into(),
            5 => self.number::<i32>()?.into(),
            6 => self.number::<f32>()?.into(),
            7 => (self.number::<u8>()? != 0).into(),
            STRING => {
                let text = self.string(charge)?;
                charge.make_room(json, MAX_JSON_BYTES_PER_BYTE * text.len() + "\"\"".len())?;
                write_json(json, &text)?;
                charge.free(text.into_bytes());
                return Ok(());
            }
            ARRAY => return self.append_array(depth, json, charge),
            10 => self.number::<u64>()?.into(),
            11 => self.number::<i64>()?.into(),
            12 => self.number::<f64>()?.into(),
            _ => bail!(InvalidFile, "there is no value type number {kind}"),
        };
        charge.make_room(json, MAX_NUMBER_JSON_BYTES)?;
        write_json(json, &number)
    }

    fn append_array(
        &mut self,
        depth: usize,
        json: &mut Vec<u8>,
        charge: &mut Charge,
    ) -> Result<()> {
        ensure!(
            depth < MAX_NESTING,
            LimitExceeded,
            "its arrays nest past the limit of {MAX_NESTING}"
        );
        let kind = self.number()?;
        let count = self.number::<u64>()?;
        charge.push(json, b'[')?;
        for nth in 0..count {
            if nth > 0 {
                charge.push(json, b',')?;
            }
            self.append_json(kind, depth + 1, json, charge)?;
        }
        charge.push(json, b']')
    }
}

fn write_json(json: &mut Vec<u8>, value: &impl serde::Serialize) -> Result<()> {
    serde_json::to_writer(json, value).map_err(|_| error!(Internal, "a value has no JSON"))
}
