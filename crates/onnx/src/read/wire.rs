//! Decodes protobuf's wire format from a file, moving only forward.
//!
//! A protobuf library would need the whole file in memory, and would copy each tensor out of it.

use std::fmt::{Display, Write};

use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_formats::{Charge, Section, file_error};

use super::options::ReadOptions;

const BUFFER_BYTES: u64 = 32 << 10;
/// The tag of `ir_version`, which every writer puts first.
const FIRST_BYTE: u8 = 0x08;

/// A field whose tag has been read. If its value is [`Value::Bytes`], the caller must read or
/// skip those next.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub(super) number: u64,
    pub(super) value: Value,
}

#[derive(Clone, Copy)]
pub(super) enum Value {
    Varint(u64),
    Fixed32(u32),
    Fixed64(u64),
    /// The bytes from here up to this position in the file.
    Bytes {
        end: u64,
    },
}

pub(super) struct Wire<'a> {
    file: Section,
    options: &'a ReadOptions<'a>,
    buffer: Vec<u8>,
    /// The part of `buffer` that has not been decoded is `next..filled`.
    next: usize,
    filled: usize,
    /// The position in the file that follows the buffer's last byte.
    buffered_to: u64,
    starts_like_onnx: bool,
    /// Pays for what is decoded.
    pub(super) charge: Charge,
}

impl<'a> Wire<'a> {
    pub(super) fn new(file: Section, options: &'a ReadOptions<'a>) -> Result<Self> {
        let mut charge = Charge::new(options.budget);
        let mut wire = Self {
            buffer: charge.zeros(file.file_len().min(BUFFER_BYTES) as usize)?,
            file,
            options,
            next: 0,
            filled: 0,
            buffered_to: 0,
            starts_like_onnx: false,
            charge,
        };
        wire.starts_like_onnx = wire.peek()?.first() == Some(&FIRST_BYTE);
        Ok(wire)
    }

    pub(super) fn file_len(&self) -> u64 {
        self.file.file_len()
    }

    pub(super) fn position(&self) -> u64 {
        self.buffered_to - (self.filled - self.next) as u64
    }

    /// Some of the next bytes. There are none only at the end of the file.
    pub(super) fn peek(&mut self) -> Result<&[u8]> {
        if self.next == self.filled && self.buffered_to < self.file_len() {
            self.options.cancel.check()?;
            let wanted = (self.file_len() - self.buffered_to).min(BUFFER_BYTES) as usize;
            let source = self.file.source();
            let read = source.read_at(&mut self.buffer[..wanted], self.buffered_to);
            self.filled = read.map_err(file_error)?;
            self.next = 0;
            self.buffered_to += self.filled as u64;
        }
        Ok(&self.buffer[self.next..self.filled])
    }

    /// The error for bytes that no model has.
    pub(super) fn damaged(&self, what: impl Display) -> Error {
        match self.starts_like_onnx {
            true => error!(
                InvalidFile,
                "the file is damaged or is not an ONNX model: {what}, at byte {}",
                self.position()
            ),
            false => error!(InvalidFile, "it is not an ONNX model"),
        }
    }

    /// The error for a file that ends before the model does.
    pub(super) fn cut_short(&self, detail: impl Display) -> Error {
        match self.starts_like_onnx {
            true => error!(
                InvalidFile,
                "the file is cut short at {} bytes: {detail}",
                self.file_len()
            ),
            false => self.damaged(detail),
        }
    }

    fn byte(&mut self) -> Result<u8> {
        let Some(&byte) = self.peek()?.first() else {
            return Err(self.cut_short("it ends inside a field"));
        };
        self.next += 1;
        Ok(byte)
    }

    pub(super) fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(self.damaged("a number has more than ten bytes"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        for byte in &mut bytes {
            *byte = self.byte()?;
        }
        Ok(bytes)
    }

    /// Reads the next bytes. The caller has checked that the file is long enough.
    pub(super) fn fill(&mut self, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            if self.next == self.filled && into.len() >= self.buffer.len() {
                let ReadOptions {
                    cancel, threads, ..
                } = *self.options;
                self.file
                    .read_into(self.buffered_to, into, threads, || cancel.check())?;
                self.buffered_to += into.len() as u64;
                break;
            }
            let buffered = self.peek()?;
            let count = buffered.len().min(into.len());
            ensure!(count > 0, InvalidFile, "the file is cut short");
            let (start, rest) = into.split_at_mut(count);
            start.copy_from_slice(&buffered[..count]);
            self.next += count;
            into = rest;
        }
        Ok(())
    }

    /// Whether there is more to read of a message or a packed list that ends at `end`.
    pub(super) fn has_more(&self, end: u64) -> Result<bool> {
        if self.position() > end {
            return Err(self.damaged("a field runs past the end of its message"));
        }
        Ok(self.position() < end)
    }

    /// The next field of the message that ends at `end`.
    pub(super) fn field(&mut self, end: u64) -> Result<Option<Field>> {
        if !self.has_more(end)? {
            return Ok(None);
        }
        let tag = self.varint()?;
        let number = tag >> 3;
        let value = match tag & 7 {
            _ if number == 0 => return Err(self.damaged("a field has the number 0")),
            0 => Value::Varint(self.varint()?),
            1 => Value::Fixed64(u64::from_le_bytes(self.array()?)),
            2 => Value::Bytes {
                end: self.end_of_bytes(end)?,
            },
            5 => Value::Fixed32(u32::from_le_bytes(self.array()?)),
            _ => return Err(self.damaged("a field has an unknown wire type")),
        };
        Ok(Some(Field { number, value }))
    }

    fn end_of_bytes(&mut self, message_end: u64) -> Result<u64> {
        let len = self.varint()?;
        let end = self.position().saturating_add(len);
        if end <= message_end {
            return Ok(end);
        }
        Err(match message_end == self.file_len() {
            true => self.cut_short(format_args!("the model has at least {end}")),
            false => self.damaged("a field runs past the end of its message"),
        })
    }

    /// Skipped bytes are still read, because a remote file sends them in any case.
    pub(super) fn skip(&mut self, field: Field) -> Result<()> {
        let Value::Bytes { end } = field.value else {
            return Ok(());
        };
        while self.position() < end {
            let buffered = self.peek()?.len() as u64;
            if buffered == 0 {
                bail!(InvalidFile, "the file is cut short");
            }
            self.next += buffered.min(end - self.position()) as usize;
        }
        Ok(())
    }

    pub(super) fn wrong_type(&self, field: Field) -> Error {
        self.damaged(format_args!(
            "field {} has the wrong wire type",
            field.number
        ))
    }

    /// Where a field that holds a message or bytes ends.
    pub(super) fn end_of(&self, field: Field) -> Result<u64> {
        match field.value {
            Value::Bytes { end } => Ok(end),
            _ => Err(self.wrong_type(field)),
        }
    }

    pub(super) fn int(&self, field: Field) -> Result<i64> {
        match field.value {
            Value::Varint(value) => Ok(value as i64),
            _ => Err(self.wrong_type(field)),
        }
    }

    pub(super) fn float(&self, field: Field) -> Result<f32> {
        match field.value {
            Value::Fixed32(bits) => Ok(f32::from_bits(bits)),
            _ => Err(self.wrong_type(field)),
        }
    }

    /// Bytes that are not UTF-8 are written as `\xNN`, so that names that differ stay different.
    pub(super) fn string(&mut self, field: Field) -> Result<String> {
        let len = self.end_of(field)? - self.position();
        let mut bytes = self.charge.zeros(len as usize)?;
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).or_else(|invalid| {
            let capacity = invalid.as_bytes().len().saturating_mul(4);
            self.charge.add_allocation(capacity)?;
            let mut text = String::with_capacity(capacity);
            for chunk in invalid.as_bytes().utf8_chunks() {
                text.push_str(chunk.valid());
                for byte in chunk.invalid() {
                    write!(text, "\\x{byte:02x}").expect("a string takes any text");
                }
            }
            Ok(text)
        })
    }

    pub(super) fn push_string(&mut self, field: Field, list: &mut Vec<String>) -> Result<()> {
        let text = self.string(field)?;
        self.charge.push(list, text)
    }

    /// Adds one integer, or a packed run of them.
    pub(super) fn push_ints(&mut self, field: Field, list: &mut Vec<i64>) -> Result<()> {
        let Value::Bytes { end } = field.value else {
            let value = self.int(field)?;
            return self.charge.push(list, value);
        };
        while self.has_more(end)? {
            let value = self.varint()? as i64;
            self.charge.push(list, value)?;
        }
        Ok(())
    }

    /// Adds one float, or a packed run of them.
    pub(super) fn push_floats(&mut self, field: Field, list: &mut Vec<f32>) -> Result<()> {
        let Value::Bytes { end } = field.value else {
            let value = self.float(field)?;
            return self.charge.push(list, value);
        };
        while self.has_more(end)? {
            let value = f32::from_le_bytes(self.array()?);
            self.charge.push(list, value)?;
        }
        Ok(())
    }
}
