//! Reads the large parts of a JSON file one item at a time, and sizes them beforehand.

use std::fmt::{self, Formatter};

use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use tenside_core::error::{Error, Result};

use super::invalid;
use crate::meter::Meter;

/// What a piece of JSON has in it, counted without allocating.
#[derive(Default)]
pub struct Census {
    /// Arrays and objects.
    pub containers: usize,
    pub commas: usize,
    /// Keys count as strings.
    pub strings: usize,
    pub string_bytes: usize,
    longest_string: usize,
    depth: usize,
}

impl Census {
    pub fn of(json: &str, meter: &mut Meter) -> Result<Self> {
        let mut census = Self::default();
        let mut depth = 0usize;
        let mut string_len = None;
        let mut is_escaped = false;
        for chunk in json.as_bytes().chunks(64 << 10) {
            meter.work(chunk.len())?;
            for &byte in chunk {
                match (&mut string_len, byte) {
                    (Some(len), b'"') if !is_escaped => {
                        census.strings += 1;
                        census.string_bytes += *len;
                        string_len = None;
                    }
                    (Some(len), _) => {
                        *len += 1;
                        census.longest_string = census.longest_string.max(*len);
                        is_escaped = !is_escaped && byte == b'\\';
                    }
                    (None, b'"') => string_len = Some(0),
                    (None, b',') => census.commas += 1,
                    (None, b'[' | b'{') => {
                        census.containers += 1;
                        depth += 1;
                        census.depth = census.depth.max(depth);
                    }
                    (None, b']' | b'}') => depth = depth.saturating_sub(1),
                    (None, _) => {}
                }
            }
        }
        Ok(census)
    }

    /// The most that the parser takes to read keys and skip their values.
    pub fn skipping_bytes(&self) -> usize {
        3 * (self.depth + self.longest_string)
    }

    /// The most that the parser takes to read values. An error may quote a string with escapes.
    pub fn parser_bytes(&self) -> usize {
        3 * self.depth + 32 * self.longest_string
    }
}

/// `part` names the part of the file in an error.
pub fn parse<'a, T: Deserialize<'a>>(json: &'a str, part: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| invalid_part(part, &cause))
}

/// The parser's line and column count from the start of the part, and so would mislead.
fn invalid_part(part: &str, cause: &serde_json::Error) -> Error {
    let cause = cause.to_string();
    invalid(
        part,
        cause
            .rsplit_once(" at line ")
            .map_or(&*cause, |(cause, _)| cause),
    )
}

/// Calls `each` with the items of an array.
pub fn for_each_item<T: DeserializeOwned>(
    json: &str,
    part: &str,
    each: &mut dyn FnMut(T) -> Result<()>,
) -> Result<()> {
    let mut failure = None;
    let parsed =
        serde_json::Deserializer::from_str(json).deserialize_seq(Items(each, &mut failure));
    parsed.map_err(|cause| failure.unwrap_or_else(|| invalid_part(part, &cause)))
}

/// Calls `each` with the keys and values of an object of ids.
pub fn for_each_entry(
    json: &str,
    part: &str,
    each: &mut dyn FnMut(String, u32) -> Result<()>,
) -> Result<()> {
    let mut failure = None;
    let parsed =
        serde_json::Deserializer::from_str(json).deserialize_map(Entries(each, &mut failure));
    parsed.map_err(|cause| failure.unwrap_or_else(|| invalid_part(part, &cause)))
}

/// Keeps the callback's own error, and stops the parser with a blank one.
fn keep_failure<E: de::Error>(outcome: Result<()>, failure: &mut Option<Error>) -> Result<(), E> {
    outcome.map_err(|error| {
        *failure = Some(error);
        E::custom("")
    })
}

struct Items<'a, T>(&'a mut dyn FnMut(T) -> Result<()>, &'a mut Option<Error>);

impl<'de, T: DeserializeOwned> Visitor<'de> for Items<'_, T> {
    type Value = ();

    fn expecting(&self, formatter: &mut Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            keep_failure(self.0(item), self.1)?;
        }
        Ok(())
    }
}

struct Entries<'a>(
    &'a mut dyn FnMut(String, u32) -> Result<()>,
    &'a mut Option<Error>,
);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut Formatter) -> fmt::Result {
        formatter.write_str("an object of tokens and ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some((token, id)) = entries.next_entry()? {
            keep_failure(self.0(token, id), self.1)?;
        }
        Ok(())
    }
}
