//! Finds the parts of a tokenizer.json, and names the files that are given in its place by mistake.

mod json;

use std::fmt::Display;

use serde::Deserialize;
use serde_json::value::RawValue;
use tenside_core::error::{Error, Result, bail, error};

pub use self::json::{Census, for_each_entry, for_each_item, parse};
use crate::meter::Meter;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct File<'a> {
    #[serde(borrow)]
    pub version: Option<&'a RawValue>,
    pub truncation: Option<&'a RawValue>,
    pub padding: Option<&'a RawValue>,
    pub added_tokens: Option<&'a RawValue>,
    pub normalizer: Option<&'a RawValue>,
    pub piece_normalizer: Option<&'a RawValue>,
    pub pre_tokenizer: Option<&'a RawValue>,
    pub post_processor: Option<&'a RawValue>,
    pub decoder: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
}

impl<'a> File<'a> {
    /// Gives the file and its model.
    pub fn read(bytes: &'a [u8], meter: &mut Meter) -> Result<(Self, crate::model::Config<'a>)> {
        let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
        if let Some(cause) = other_format(bytes) {
            return Err(not_a_tokenizer(cause));
        }
        let text = str::from_utf8(bytes)
            .map_err(|cause| not_a_tokenizer(format!("it is not UTF-8 text: {cause}")))?;
        if !text.trim_start().starts_with('{') {
            return Err(not_a_tokenizer("it is not a JSON object"));
        }
        let census = Census::of(text, meter)?;
        meter.charge(census.skipping_bytes())?;
        let file: Self = serde_json::from_str(text).map_err(|cause| match cause.is_eof() {
            true => error!(InvalidFile, "the tokenizer's file is cut short: {cause}"),
            false => error!(
                InvalidFile,
                "the tokenizer's file is not valid JSON: {cause}"
            ),
        })?;
        let model = file.model.map(RawValue::get);
        let Some(model) = model.filter(|model| model.starts_with('{')) else {
            return Err(not_a_tokenizer(other_json(text, &census)));
        };
        meter.release(census.skipping_bytes());
        let parser_bytes = Census::of(model, meter)?.parser_bytes();
        meter.charge(parser_bytes)?;
        let model = parse(model, "model")?;
        meter.release(parser_bytes);
        Ok((file, model))
    }
}

/// Knows a file that is not JSON by its first bytes.
fn other_format(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes {
        _ if bytes.trim_ascii().is_empty() => "it is empty",
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the file with `git lfs pull`"
        }
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [b'{', 0, ..] => "it is in UTF-16; save it as UTF-8",
        // The first field is a piece, whose first field is its text, and whose second is a score.
        [0x0A, piece_len, 0x0A, text_len, rest @ ..]
            if text_len < piece_len && rest.get(usize::from(*text_len)) == Some(&0x15) =>
        {
            "it is a SentencePiece model; `AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)` \
             in transformers writes a tokenizer.json from it"
        }
        _ if bytes.starts_with(b"#version") => {
            "it is a merges.txt, which has only a model's merges"
        }
        _ if bytes.starts_with(b"[PAD]") => "it is a vocab.txt, which has only a model's tokens",
        _ => return None,
    })
}

/// Knows a JSON object that has no model by its contents.
fn other_json(text: &str, census: &Census) -> &'static str {
    let has_any = |keys: &[&str]| keys.iter().any(|key| text.contains(&format!("\"{key}\"")));
    // An object of numbers has no strings but its keys.
    let is_flat = census.containers == 1 && census.strings == census.commas + 1;
    let is_settings = census.strings < 8 && has_any(&["model_max_length"]);
    if is_flat
        && census.strings > 0
        && !is_settings
        && for_each_entry(text, "vocab", &mut |_, _| Ok(())).is_ok()
    {
        "it is a vocab.json, which has only a model's tokens; use the tokenizer.json beside it"
    } else if has_any(&[
        "tokenizer_class",
        "model_max_length",
        "added_tokens_decoder",
        "do_lower_case",
    ]) {
        "it is a tokenizer_config.json, which has only settings; use the tokenizer.json beside it"
    } else if has_any(&["model_type", "architectures"]) {
        "it is a model's config.json; use the tokenizer.json beside it"
    } else {
        "it has no \"model\" object"
    }
}

fn not_a_tokenizer(cause: impl Display) -> Error {
    error!(InvalidFile, "the file is not a tokenizer.json: {cause}")
}

/// Says that `part` of the file is wrong. The cause may quote the file, so it is escaped and bounded.
pub fn invalid(part: &str, cause: impl Display) -> Error {
    let cause = printable(&cause.to_string());
    error!(InvalidFile, "the tokenizer's {part} is not valid: {cause}")
}

pub fn printable(cause: &str) -> String {
    let mut text = String::new();
    for c in cause.chars().take(300) {
        match c.is_control() {
            true => text.extend(c.escape_debug()),
            false => text.push(c),
        }
    }
    text
}

/// The start of a text from the file, to quote in an error.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(120)]
}

/// What is kept of the file's `truncation` or `padding`. Their lengths are never applied.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Side {
    direction: Option<String>,
    pub pad_id: Option<u32>,
    pub pad_type_id: u32,
}

impl Side {
    pub fn read(json: Option<&RawValue>, part: &str) -> Result<Self> {
        match json.map(RawValue::get) {
            Some(json) if json.len() > 4096 => {
                bail!(InvalidFile, "the tokenizer's {part} is too long")
            }
            Some(json) => parse(json, part),
            None => Ok(Self::default()),
        }
    }

    pub fn is_left(&self, part: &str) -> Result<bool> {
        match self.direction.as_deref() {
            Some("Left") => Ok(true),
            Some("Right") | None => Ok(false),
            Some(_) => Err(invalid(
                part,
                "its direction is neither \"Left\" nor \"Right\"",
            )),
        }
    }
}
