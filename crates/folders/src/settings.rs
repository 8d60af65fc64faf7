//! A JSON file of settings, whose errors name the file and the setting. A null counts as absent.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::Value;
use tenside_core::error::{Error, Reason, Result, error};
use tenside_formats::{Charge, Quoted, in_file};

/// A node of the B-tree that holds an object's members.
const BYTES_PER_OBJECT: usize = 768;
/// A member's share of such nodes, or an element's share of a vector as it grows, with their strings.
const BYTES_PER_ITEM: usize = 256;
/// A string is in the parser's growing scratch space as well as in the tree.
const BYTES_PER_BYTE: usize = 4;
const MAX_SHOWN_CHARS: usize = 80;

/// Charges for a tree of the JSON, and builds it.
pub(crate) fn parse(json: &str, charge: &mut Charge) -> Result<Value> {
    let cost = |byte| match byte {
        b'{' => BYTES_PER_OBJECT,
        b'[' | b',' => BYTES_PER_ITEM,
        _ => BYTES_PER_BYTE,
    };
    charge.add(json.bytes().map(cost).sum())?;
    serde_json::from_str(json).map_err(|cause| error!(InvalidFile, "the JSON is damaged: {cause}"))
}

/// A value of any size, for an error's message.
pub(crate) fn shown(value: &Value) -> String {
    let text = match value {
        Value::String(text) => return Quoted(text).to_string(),
        other => other.to_string(),
    };
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// Whether Python would take the value for true.
pub(crate) fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
    }
}

/// Python's JSON has whole numbers such as `512.0`.
pub(crate) fn whole_number(value: &Value, range: RangeInclusive<usize>) -> Option<usize> {
    let number = value.as_f64().filter(|x| x.fract() == 0.0 && *x >= 0.0)?;
    Some(number as usize).filter(|number| range.contains(number))
}

/// The members of a file's object, or of one that is nested in it.
#[derive(Clone, Copy)]
pub(crate) struct Settings<'a> {
    path: &'a Path,
    /// An object, or null if there are no settings.
    value: &'a Value,
}

impl<'a> Settings<'a> {
    pub(crate) fn new(path: &'a Path, value: &'a Value) -> Result<Self> {
        let settings = match value {
            Value::Object(_) | Value::Null => Ok(Self { path, value }),
            other => Err(error!(
                InvalidFile,
                "there is {} in place of a JSON object",
                shown(other)
            )),
        };
        in_file(path, settings)
    }

    pub(crate) fn get(self, key: &str) -> Option<&'a Value> {
        self.value.get(key).filter(|value| !value.is_null())
    }

    /// Null members too.
    pub(crate) fn members(self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let members = self.value.as_object().into_iter().flatten();
        members.map(|(key, value)| (key.as_str(), value))
    }

    pub(crate) fn is_set(self, key: &str) -> bool {
        self.get(key).is_some_and(is_truthy)
    }

    /// `convert` gives `None` for a value that is not what `wanted` describes.
    pub(crate) fn typed<T>(
        self,
        key: &str,
        wanted: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let converted = self.get(key).map(convert);
        let refuse = || self.invalid(key, format_args!("it must be {wanted}"));
        converted.map(|own| own.ok_or_else(refuse)).transpose()
    }

    pub(crate) fn flag(self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub(crate) fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(crate) fn number(self, key: &str) -> Result<Option<f64>> {
        let fits_f32 = |number: &f64| (*number as f32).is_finite();
        self.typed(key, "a finite number", |x| x.as_f64().filter(fits_f32))
    }

    pub(crate) fn whole(self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.typed(key, wanted, |value| whole_number(value, range))
    }

    pub(crate) fn list(self, key: &str) -> Result<Option<&'a [Value]>> {
        self.typed(key, "a list", |value| value.as_array().map(Vec::as_slice))
    }

    /// An absent object has no members.
    pub(crate) fn object(self, key: &str) -> Result<Self> {
        let value = self.typed(key, "an object", |x| x.is_object().then_some(x))?;
        let value = value.unwrap_or(&Value::Null);
        Ok(Self { value, ..self })
    }

    pub(crate) fn required<T>(self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.invalid(key, "the model needs it"))
    }

    pub(crate) fn invalid(self, key: &str, cause: impl Display) -> Error {
        self.error(Reason::InvalidFile, key, cause)
    }

    pub(crate) fn unsupported(self, key: &str, cause: impl Display) -> Error {
        self.error(Reason::Unsupported, key, cause)
    }

    /// Refuses the first of these settings that is neither false nor empty.
    pub(crate) fn refuse_if_set(self, keys: &[&str], cause: &str) -> Result<()> {
        let found = keys.iter().find(|key| self.is_set(key));
        found.map_or(Ok(()), |key| Err(self.unsupported(key, cause)))
    }

    /// Refuses a string other than this one.
    pub(crate) fn only_supports(self, key: &str, supported: &str) -> Result<()> {
        match self.text(key)? {
            Some(other) if other != supported => {
                Err(self.unsupported(key, format_args!("only {supported:?} is supported")))
            }
            _ => Ok(()),
        }
    }

    fn error(self, reason: Reason, key: &str, cause: impl Display) -> Error {
        let value = self.get(key).map_or("not set".into(), shown);
        let message = format!("{:?}: {} is {value}, but {cause}", self.path, Quoted(key));
        Error::new(reason, message)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tenside_core::memory::Budget;

    use super::*;

    #[test]
    fn a_null_is_absent_and_a_wrong_value_is_named_with_its_file() {
        let value = json!({"a": null, "b": 512.0, "c": -1, "d": 1e30, "e": "3"});
        let settings = Settings::new(Path::new("config.json"), &value).unwrap();
        assert_eq!(settings.whole("a", 0..=512).unwrap(), None);
        assert_eq!(settings.whole("b", 0..=512).unwrap(), Some(512));
        for key in ["c", "d"] {
            assert!(settings.whole(key, 0..=512).is_err(), "{key}");
        }
        assert_eq!(
            settings.whole("e", 0..=512).unwrap_err().message,
            r#""config.json": "e" is "3", but it must be a whole number from 0 to 512"#
        );
    }

    #[test]
    fn a_long_value_is_cut_short_in_an_error() {
        assert!(shown(&json!(vec!["é"; 1000])).chars().count() < 100);
    }

    #[test]
    fn a_tree_is_charged_before_it_is_built() {
        let json = format!("[{}0]", r#"{"":0},"#.repeat(10_000));
        let refusal = parse(&json, &mut Charge::new(&Budget::server(1 << 20))).unwrap_err();
        assert_eq!(refusal.reason, Reason::MemoryLimit);
    }
}
