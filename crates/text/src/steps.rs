//! Has the library read the steps around the model: normalizers, pre-tokenizer, templates and decoder.

use serde_json::{Map, Value, json};
use tenside_core::error::{Error, Result, ensure, error};

use crate::file::{Census, File, invalid, parse, printable};
use crate::meter::Meter;
use crate::model::{Config, Kind};
use crate::normalizer::{self, Normalizer};

/// Real files have under 200 values in these parts, and under 400 kB.
const MAX_VALUES: usize = 2048;
const MAX_BYTES: usize = 4 << 20;
const MAX_LIST_LEN: usize = 32;
/// Of any string but a character map.
const MAX_STRING_BYTES: usize = 1024;
/// Of one part, such as the normalizer, once its sequences are flattened.
const MAX_STEPS: usize = 24;
/// The library's tokenizer has a pool of 32 kB, which stays empty here, and small tables.
const FIXED_BYTES: usize = 48 << 10;
const STEP_BYTES: usize = 8 << 10;

pub struct Steps {
    /// Its model is a placeholder, and it has no added tokens.
    pub library: tokenizers::Tokenizer,
    pub normalizers: Vec<Normalizer>,
}

impl Steps {
    /// Also sets whether the model is byte-level, which older files say in their pre-tokenizer.
    pub fn read(file: &File, model: &mut Config, meter: &mut Meter) -> Result<Self> {
        let parts = [
            ("version", file.version),
            ("normalizer", file.normalizer),
            ("piece_normalizer", file.piece_normalizer),
            ("pre_tokenizer", file.pre_tokenizer),
            ("post_processor", file.post_processor),
            ("decoder", file.decoder),
        ];
        let mut root = Map::new();
        let mut temporary = 0;
        meter.charge(FIXED_BYTES)?;
        for (part, json) in parts {
            let Some(json) = json.map(|json| json.get()) else {
                continue;
            };
            let census = Census::of(json, meter)?;
            let values = census.containers + census.commas;
            ensure!(
                values <= MAX_VALUES && json.len() <= MAX_BYTES,
                Unsupported,
                "the tokenizer's {part} has more than {MAX_VALUES} values or {MAX_BYTES} bytes"
            );
            // A character map is held twice, each time in three forms.
            meter.charge(512 * values + 7 * census.string_bytes)?;
            let tree_bytes = 4096 * values + 4 * census.string_bytes;
            meter.charge(tree_bytes)?;
            temporary += tree_bytes;
            let value = parse(json, part)?;
            let steps = count_steps(&value, part)?;
            ensure!(
                steps <= MAX_STEPS,
                Unsupported,
                "the tokenizer's {part} has more than {MAX_STEPS} steps"
            );
            meter.charge(steps * STEP_BYTES)?;
            root.insert(part.to_owned(), value);
        }
        let mut replaces = Vec::new();
        if let Some(normalizer) = root.get_mut("normalizer") {
            normalizer::prepare(normalizer, &mut replaces)?;
        }

        let mut root = Value::Object(root);
        root["model"] = match model.kind()? {
            Kind::Bpe => json!({"type": "BPE", "byte_level": model.byte_level == Some(true)}),
            kind => json!({"type": format!("{kind:?}")}),
        };
        tokenizers::canonicalize_value(&mut root).map_err(refusal)?;
        model.byte_level = root["model"]["byte_level"].as_bool();
        root["model"] = json!({"type": "WordLevel", "vocab": {}, "unk_token": ""});
        let library = tokenizers::from_json(&root.to_string()).map_err(refusal)?;
        drop(root);
        let normalizers = Normalizer::list(library.get_normalizers(), replaces)?;
        meter.release(temporary);
        Ok(Self {
            library,
            normalizers,
        })
    }
}

/// Also refuses what the library would copy many times, quote whole in an error, or cut to eight bits.
fn count_steps(value: &Value, part: &str) -> Result<usize> {
    match value {
        Value::Array(items) => {
            ensure!(
                items.len() <= MAX_LIST_LEN,
                Unsupported,
                "the tokenizer's {part} has a list of more than {MAX_LIST_LEN} items"
            );
            items.iter().map(|item| count_steps(item, part)).sum()
        }
        Value::Object(fields) => {
            let type_id = fields.get("type_id");
            if type_id.is_some_and(|id| id.as_u64().is_none_or(|id| id > 255)) {
                return Err(invalid(part, "a type_id is not from 0 to 255"));
            }
            let mut steps = usize::from(fields.contains_key("type"));
            for (key, field) in fields {
                check_string(key, part)?;
                match (key.as_str(), field) {
                    ("precompiled_charsmap", Value::String(map))
                        if part == "normalizer"
                            && map.bytes().all(|byte| byte.is_ascii_graphic()) => {}
                    ("ids", _)
                        if !field
                            .as_array()
                            .is_some_and(|ids| ids.iter().all(Value::is_u64)) =>
                    {
                        return Err(invalid(part, "its ids are not a list of whole numbers"));
                    }
                    _ => steps += count_steps(field, part)?,
                }
            }
            Ok(steps)
        }
        Value::String(text) => check_string(text, part).map(|()| 0),
        _ => Ok(0),
    }
}

fn check_string(text: &str, part: &str) -> Result<()> {
    ensure!(
        text.len() <= MAX_STRING_BYTES,
        Unsupported,
        "the tokenizer's {part} has a string of {} bytes, but the limit is {MAX_STRING_BYTES}",
        text.len()
    );
    Ok(())
}

/// The library's errors have no kinds, and some give advice on building it, which is dropped.
fn refusal(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let between = |start: &str, end: &str| Some(cause.split_once(start)?.1.rsplit_once(end)?.0);
    let unsupported = between("reader does not support ", ". Convert the config")
        .or(between("reading ", " needs the `"))
        .or(cause
            .contains("regex backend")
            .then_some("a decoder with a regular expression"));
    let signs = [
        "not supported",
        "cannot load",
        "needs a BPE model",
        "tokenizer.json version",
    ];
    if let Some(what) = unsupported {
        error!(
            Unsupported,
            "the tokenizer has {}, which is not supported",
            printable(what)
        )
    } else if signs.iter().any(|sign| cause.contains(sign)) {
        error!(
            Unsupported,
            "the tokenizer cannot be used: {}",
            printable(&cause)
        )
    } else {
        invalid("file", cause)
    }
}
