//! Small tokenizers, and what the tests of encoding, loading and limits share.

mod encoding;
mod limits;
mod loading;

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};
use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::kernel::{EncodeOptions, Tokenizer};
use tenside_core::memory::Budget;

use crate::Settings;
use crate::pipeline::Pipeline;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn budget() -> Arc<Budget> {
    Budget::server(1 << 30)
}

fn try_read(file: &Value) -> Result<Pipeline> {
    let json = file.to_string();
    Pipeline::read(
        json.as_bytes(),
        &Settings::default(),
        &budget(),
        &Cancel::default(),
    )
}

fn read(file: &Value) -> Pipeline {
    try_read(file).unwrap()
}

fn options(max_length: Option<usize>) -> EncodeOptions {
    EncodeOptions {
        max_length,
        adds_special_tokens: true,
    }
}

fn try_ids(tokenizer: &dyn Tokenizer, text: &str, max_length: Option<usize>) -> Result<Vec<u32>> {
    let tokens = tokenizer.encode(
        text,
        None,
        options(max_length),
        &budget(),
        &Cancel::default(),
    )?;
    Ok(tokens.iter().map(|token| token.id).collect())
}

fn ids(tokenizer: &dyn Tokenizer, text: &str) -> Vec<u32> {
    try_ids(tokenizer, text, None).unwrap()
}

/// `file` with the value at a JSON pointer set.
fn with(mut file: Value, pointer: &str, value: Value) -> Value {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    file.pointer_mut(parent).unwrap()[key] = value;
    file
}

fn numbered(tokens: impl IntoIterator<Item = impl Into<String>>) -> Map<String, Value> {
    let numbered = tokens.into_iter().enumerate();
    numbered
        .map(|(id, token)| (token.into(), id.into()))
        .collect()
}

fn added(content: &str, flags: &[&str]) -> Value {
    let mut token = json!({"id": 0, "content": content});
    for flag in ["single_word", "lstrip", "rstrip", "normalized", "special"] {
        token[flag] = flags.contains(&flag).into();
    }
    token
}

fn bert() -> Value {
    let tokens = "[UNK] [PAD] [CLS] [SEP] a b ab ##a ##b ##ab e . 山".split(' ');
    json!({
        "version": "1.0",
        "added_tokens": [added("[CLS]", &["special"]), added("[SEP]", &["special"]), added("[new]", &[])],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true, "handle_chinese_chars": true, "strip_accents": null, "lowercase": true,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "vocab": numbered(tokens),
            "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 20,
        },
    })
}

/// Each byte's id is its value, and merged tokens follow from 256.
fn gpt2() -> Value {
    let mut stand_ins = '\u{100}'..;
    let alphabet = (0..=u8::MAX).map(|byte| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    });
    let merges = [
        "a a", "a b", "Ġ a", "aa aa", "Ġ Ġ", "b ab", "' s", "Ċ Ċ", "1 1", "å ±", ". .", "l l",
    ];
    let vocab = numbered(alphabet.chain(merges.map(|merge| merge.replace(' ', ""))));
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    json!({
        "added_tokens": [added("<mask>", &["special", "lstrip"])],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"vocab": vocab, "merges": merges},
    })
}

fn unigram() -> Value {
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "add_prefix_space": true});
    json!({
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"unk_id": 0, "vocab": [
            ["<unk>", 0.0], ["▁", -2.1], ["a", -3.3], ["b", -3.3], ["ab", -4.7], ["▁a", -5.3],
            ["aa", -5.9], ["ba", -4.1], ["山", -7.0], ["<pad>", 0.0], ["<0x78>", -9.0],
        ]},
    })
}
