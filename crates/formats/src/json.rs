//! Walks a file's JSON without building a tree of it, which would take many times its size.

use std::borrow::Cow;
use std::fmt;
use std::io::Read;

use serde::Deserializer;
use serde::de::{self, MapAccess, Visitor};
use tenside_core::error::{Error, Result, ensure, error};

use crate::files::Section;
use crate::{Charge, MAX_HEADER_BYTES, Quoted, file_error, refuse_lfs_pointer};

/// A growing vector holds its old allocation beside one of twice the size.
const GROWTH_FACTOR: usize = 3;

/// The bytes of a file that is all JSON.
pub(crate) fn read_whole(mut file: Section, charge: &mut Charge) -> Result<Vec<u8>> {
    ensure!(
        file.len <= MAX_HEADER_BYTES,
        LimitExceeded,
        "its {} bytes are past the limit of {MAX_HEADER_BYTES}",
        file.len
    );
    let mut bytes = charge.zeros(file.len as usize)?;
    file.read_exact(&mut bytes).map_err(file_error)?;
    refuse_lfs_pointer(&bytes)?;
    Ok(bytes)
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become the string `"?"` and `1e308`.
pub fn replace_non_finite_numbers(json: &mut [u8]) {
    let replacements: [(&[u8], &[u8]); 2] = [(b"NaN", br#""?""#), (b"Infinity", b"1e308   ")];
    let mut in_string = false;
    let mut position = 0;
    while position < json.len() {
        let rest = &mut json[position..];
        match rest[0] {
            b'"' => in_string = !in_string,
            b'\\' => position += 1,
            _ if in_string => {}
            _ => {
                let found = replacements.iter().find(|(word, _)| rest.starts_with(word));
                if let Some((_, replacement)) = found {
                    rest[..replacement.len()].copy_from_slice(replacement);
                    position += replacement.len() - 1;
                }
            }
        }
        position += 1;
    }
}

fn damaged(cause: serde_json::Error) -> Error {
    error!(InvalidFile, "the JSON is damaged: {cause}")
}

/// Gives `visit` each key of an object, with the JSON of its value. A repeated key comes each time.
pub fn for_each_member<'a>(
    object: &'a str,
    charge: &mut Charge,
    mut visit: impl FnMut(Cow<'a, str>, &'a str, &mut Charge) -> Result<()>,
) -> Result<()> {
    // serde_json's own error would quote all of a string.
    ensure!(
        object.trim_ascii_start().starts_with('{'),
        InvalidFile,
        "there is {} in place of a JSON object",
        Quoted(object)
    );
    // To pass over a value, serde_json keeps a byte for each bracket that is open.
    let brackets = object.bytes().filter(|byte| matches!(byte, b'[' | b'{'));
    let mut stack = charge.sibling();
    stack.add(GROWTH_FACTOR * brackets.count())?;

    let mut failure = None;
    let members = Members(|key, value| {
        let outcome = string(key, charge).and_then(|key| visit(key, value, charge));
        failure = outcome.err();
        failure.is_none()
    });
    let mut parser = serde_json::Deserializer::from_str(object);
    let parsed = parser.deserialize_map(members).and_then(|()| parser.end());
    parsed.map_err(|cause| failure.unwrap_or_else(|| damaged(cause)))
}

/// The text of a value from [`for_each_member`]. Only a string with escapes is copied and charged.
pub(crate) fn string<'a>(value: &'a str, charge: &mut Charge) -> Result<Cow<'a, str>> {
    let text = value
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .ok_or_else(|| {
            error!(
                InvalidFile,
                "there is {} in place of a string",
                Quoted(value)
            )
        })?;
    if !text.contains('\\') {
        return Ok(text.into());
    }
    let mut scratch = charge.sibling();
    scratch.add(GROWTH_FACTOR * text.len())?;
    charge.add_allocation(text.len())?;
    serde_json::from_str(value).map(Cow::Owned).map_err(damaged)
}

/// Calls a function with the JSON of each key and value, until it returns false.
struct Members<F>(F);

impl<'a, F: FnMut(&'a str, &'a str) -> bool> Visitor<'a> for Members<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<(), M::Error> {
        use serde_json::value::RawValue;
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            if !self.0(key.get(), value.get()) {
                return Err(de::Error::custom("a member was refused"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tenside_core::error::Reason;
    use tenside_core::memory::Budget;

    fn members(object: &str) -> Result<Vec<(String, &str)>> {
        let mut found = Vec::new();
        let mut charge = Charge::new(&Budget::server(1 << 20));
        for_each_member(object, &mut charge, |key, value, _| {
            found.push((key.into_owned(), value));
            Ok(())
        })?;
        Ok(found)
    }

    #[test]
    fn keys_are_unescaped_and_repeats_are_kept() {
        let found = members(r#" { "a" : [1, {}] , "\u0061": "b" } "#).unwrap();
        assert_eq!(found, [("a".into(), "[1, {}]"), ("a".into(), r#""b""#)]);
    }

    #[test]
    fn anything_but_one_whole_object_is_refused() {
        for text in [
            "",
            "[]",
            "\"a\"",
            "{",
            "{} {}",
            "{1: 2}",
            r#"{"\ud800": 1}"#,
        ] {
            let refusal = members(text).unwrap_err();
            assert_eq!(refusal.reason, Reason::InvalidFile, "{text}");
        }
    }

    #[test]
    fn non_finite_numbers_are_replaced_outside_strings() {
        let mut json = br#"{"a\"NaN": [NaN, -Infinity], "Infinity": Infinity}"#.to_vec();
        replace_non_finite_numbers(&mut json);
        let want = r#"{"a\"NaN": ["?", -1e308   ], "Infinity": 1e308   }"#;
        assert_eq!(str::from_utf8(&json).unwrap(), want);
    }

    #[test]
    fn deep_nesting_is_charged() {
        let text = format!("{{\"a\": {}", "[".repeat(1 << 20));
        assert_eq!(members(&text).unwrap_err().reason, Reason::MemoryLimit);
    }
}
