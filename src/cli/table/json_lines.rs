//! A table's row as a line of JSON: an object with a member for each column.
//!
//! serde_json checks the syntax and hands over each number's text, so no integer passes through a float.
//! What JSON cannot say exactly is written as `{"hex": "..."}`, with the value's bytes.

use std::fmt;

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_core::tensor::DType;
use tenside_formats::{Quoted, first_few};
use tenside_tables::Column;

use super::cell::{NOT_FINITE, number_text, push_number, sent_dtype};
use super::slices::Slice;

/// With its line break.
pub(super) const MAX_LINE_BYTES: usize = 256 << 20;

/// One row's value in one column.
pub(super) struct Cell {
    /// The column's, or the one that the server converts from.
    pub(super) dtype: DType,
    pub(super) bytes: Vec<u8>,
}

/// A cell for each column, in their order.
pub(super) fn read_row(columns: &[Column], line: &str) -> Result<Vec<Cell>> {
    ensure!(
        line.trim_start().starts_with('{'),
        InvalidFile,
        "it is not an object; JSON Lines has one on each line, as in {{\"key\": 1, ...}}"
    );
    let mut json = serde_json::Deserializer::from_str(line);
    let members = json.deserialize_map(Members(columns));
    let members = members.and_then(|members| json.end().map(|()| members));
    let members = members.map_err(|cause| line_error(&cause, line))?;
    let read = |(column, member): (&Column, Option<&RawValue>)| {
        let missing = || error!(InvalidData, "it is missing; an upsert writes whole rows");
        let cell = (member.ok_or_else(missing)).and_then(|json| read_cell(column, json.get()));
        cell.map_err(|error| error.context(format!("column {:?}", column.name)))
    };
    columns.iter().zip(members).map(read).collect()
}

/// serde_json's message without its position, which counts from the start of the piece that it was given.
fn cause_of(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map(|(cause, _)| cause);
    cause.unwrap_or(&text).into()
}

fn line_error(error: &serde_json::Error, line: &str) -> Error {
    let cause = cause_of(error);
    if error.is_data() {
        return error!(InvalidData, "{cause}");
    }
    let byte = error.column();
    let rest = line.get(byte.saturating_sub(1)..).unwrap_or_default();
    let advice = if NOT_FINITE.iter().any(|word| rest.starts_with(word)) {
        "put NaN and Infinity in quotes"
    } else if line.contains("}\r") {
        "lines must end in LF or CRLF, not in CR alone"
    } else {
        "each line must be one whole object of JSON"
    };
    error!(InvalidFile, "{cause} at byte {byte}; {advice}")
}

/// Finds each column's member in an object.
struct Members<'a>(&'a [Column]);

impl<'de> Visitor<'de> for Members<'_> {
    type Value = Vec<Option<&'de RawValue>>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut members = vec![None; self.0.len()];
        while let Some(name) = object.next_key::<String>()? {
            let Some(index) = self.0.iter().position(|column| column.name == name) else {
                let known = first_few(self.0.iter().map(|column| &column.name));
                let name = Quoted(&name);
                let fault = format!("the table has no column {name}, only {known}");
                return Err(de::Error::custom(fault));
            };
            if members[index].replace(object.next_value()?).is_some() {
                return Err(de::Error::custom(format!("column {name:?} is given twice")));
            }
        }
        Ok(members)
    }
}

/// Calls a function with each item of a list until it fails, and counts them.
struct Items<F>(F);

impl<'de, F: FnMut(&'de str) -> Result<()>> Visitor<'de> for Items<F> {
    type Value = Result<usize>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut count = Ok(0);
        while let Some(item) = list.next_element::<&RawValue>()? {
            count = count.and_then(|count| (self.0)(item.get()).map(|()| count + 1));
        }
        Ok(count)
    }
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Hex<'a> {
    hex: &'a str,
}

fn unexpected(wanted: &str, json: &str) -> Error {
    let found = match json.bytes().next() {
        Some(b'"') => "a string",
        Some(b'[') => "a list",
        Some(b'{') => "an object",
        Some(b'n') => "null",
        Some(b't' | b'f') => "true or false",
        _ => "a number",
    };
    error!(InvalidData, "it needs {wanted}, and has {found}")
}

fn invalid(cause: serde_json::Error) -> Error {
    error!(InvalidData, "{}", cause_of(&cause))
}

fn read_cell(column: &Column, json: &str) -> Result<Cell> {
    let mut dtype = column.dtype;
    let mut bytes = Vec::new();
    if let Some(Hex { hex }) = json
        .starts_with('{')
        .then(|| serde_json::from_str(json).ok())
        .flatten()
    {
        bytes = hex::decode(hex).map_err(|cause| error!(InvalidData, "in \"hex\": {cause}"))?;
        ensure!(
            dtype == DType::String || bytes.len() == dtype.bytes_for(column.shape.count()),
            InvalidData,
            "the {} bytes in \"hex\" are not the size of {column}",
            bytes.len()
        );
    } else if dtype != DType::String {
        dtype = sent_dtype(dtype);
        let is_vector = column.shape.rank() == 1 && dtype.holds_floats();
        read_numbers(dtype, &column.shape, is_vector, json, &mut bytes)?;
    } else if json.starts_with('"') {
        bytes = serde_json::from_str::<String>(json)
            .map_err(invalid)?
            .into();
    } else {
        return Err(unexpected("a string", json));
    }
    Ok(Cell { dtype, bytes })
}

fn read_numbers(
    dtype: DType,
    shape: &[usize],
    is_vector: bool,
    json: &str,
    bytes: &mut Vec<u8>,
) -> Result<()> {
    let Some((&len, inner)) = shape.split_first() else {
        let text = json.trim_matches('"');
        if dtype.is_float() && NOT_FINITE.contains(&text) {
            ensure!(
                !is_vector,
                InvalidData,
                "a vector must be finite, and this one has {text}"
            );
        } else if json.starts_with(['"', '[', '{', 'n']) {
            return Err(unexpected(&format!("one {dtype}"), json));
        }
        return push_number(dtype, text, bytes);
    };
    if !json.starts_with('[') {
        return Err(unexpected(&format!("a list of {len}"), json));
    }
    // Items past the expected length are only counted, so that they take no memory.
    let mut wanted = 0..len;
    let read = |item| match wanted.next() {
        Some(_) => read_numbers(dtype, inner, is_vector, item, bytes),
        None => Ok(()),
    };
    let count = serde_json::Deserializer::from_str(json).deserialize_seq(Items(read));
    match count.map_err(invalid)?? {
        count if count == len => Ok(()),
        count => bail!(
            InvalidShape,
            "it needs a list of {len}, and has one of {count}"
        ),
    }
}

/// A line for each row.
pub(super) fn write_rows(columns: &[Column], slice: &Slice) -> Result<String> {
    let names: Vec<_> = columns.iter().map(|each| string(&each.name)).collect();
    let mut text = String::new();
    for row in 0..slice.row_count {
        let start = text.len();
        for (index, (column, values)) in columns.iter().zip(&slice.values).enumerate() {
            text.extend([if index == 0 { "{" } else { "," }, &names[index], ":"]);
            let len = values.data.len() / slice.row_count;
            match column.dtype {
                DType::String => write_string(&values.bytes_values[row], &mut text),
                dtype if dtype.is_plain() => {
                    let cell = &values.data[row * len..][..len];
                    write_numbers(dtype, &column.shape, cell, &mut text);
                }
                _ => write_hex(&values.data[row * len..][..len], &mut text),
            }
        }
        text.push_str("}\n");
        ensure!(
            text.len() - start <= MAX_LINE_BYTES,
            LimitExceeded,
            "a row's line would be longer than the limit of {MAX_LINE_BYTES} bytes"
        );
    }
    Ok(text)
}

fn string(text: &str) -> String {
    serde_json::to_string(text).expect("any text has a form in JSON")
}

fn write_string(bytes: &[u8], text: &mut String) {
    match str::from_utf8(bytes) {
        Ok(valid) => text.push_str(&string(valid)),
        Err(_) => write_hex(bytes, text),
    }
}

fn write_hex(bytes: &[u8], text: &mut String) {
    text.extend([r#"{"hex":""#, &hex::encode(bytes), r#""}"#]);
}

fn write_numbers(dtype: DType, shape: &[usize], bytes: &[u8], text: &mut String) {
    let Some((&len, inner)) = shape.split_first() else {
        let number = number_text(dtype, bytes);
        let quote = if NOT_FINITE.contains(&&*number) {
            "\""
        } else {
            ""
        };
        return text.extend([quote, &number, quote]);
    };
    for (index, item) in bytes.chunks(bytes.len() / len).enumerate() {
        text.push(if index == 0 { '[' } else { ',' });
        write_numbers(dtype, inner, item, text);
    }
    text.push(']');
}
