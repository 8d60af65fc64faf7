//! What is kept of a file, and which files are refused.

use base64::Engine;
use proptest::sample::{Index, select};
use tenside_core::error::Reason::{self, InvalidFile, Unsupported};

use super::*;

fn load(bytes: &[u8], settings: &Settings) -> Result<Arc<dyn Tokenizer>> {
    crate::load(bytes, settings, &budget(), &Cancel::default())
}

fn precompiled(charsmap: &[u8]) -> Value {
    json!({"type": "Precompiled", "precompiled_charsmap": tokenizers::BASE64.encode(charsmap)})
}

#[test]
fn the_files_lengths_are_ignored_and_its_sides_kept() {
    let mut file = bert();
    file["truncation"] =
        json!({"max_length": 3, "strategy": "OnlySecond", "stride": 1, "direction": "Left"});
    file["padding"] =
        json!({"strategy": {"Fixed": 9}, "direction": "Left", "pad_id": 4, "pad_type_id": 1});
    let tokenizer = read(&file);
    assert_eq!(ids(&tokenizer, "a b e"), [2, 4, 5, 10, 3]);
    assert_eq!(try_ids(&tokenizer, "a b e", Some(3)).unwrap(), [2, 10, 3]);
    let padding = tokenizer.padding();
    assert_eq!(
        (padding.token.id, padding.token.type_id, padding.is_on_left),
        (4, 1, true)
    );

    let mut settings = Settings {
        truncates_on_left: Some(false),
        pads_on_left: Some(false),
        pad_token: Some("[new]".into()),
    };
    let tokenizer = load(file.to_string().as_bytes(), &settings).unwrap();
    assert_eq!(try_ids(&*tokenizer, "a b e", Some(3)).unwrap(), [2, 4, 3]);
    assert_eq!(
        (tokenizer.padding().token.id, tokenizer.padding().is_on_left),
        (13, false)
    );
    settings.pad_token = Some("absent".into());
    assert_eq!(
        load(file.to_string().as_bytes(), &settings)
            .unwrap_err()
            .reason,
        InvalidFile
    );
}

#[test]
fn padding_falls_back_on_the_vocabulary() {
    let pad_ids = [bert(), unigram(), gpt2()].map(|file| read(&file).padding().token.id);
    assert_eq!(pad_ids, [1, 9, 0]);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let json = format!("\u{FEFF}{:#}\n", gpt2()).replace('\n', "\r\n");
    let tokenizer = load(json.as_bytes(), &Settings::default()).unwrap();
    assert_eq!(ids(&*tokenizer, "aab"), [256, 98]);
}

#[test]
fn merges_may_be_pairs() {
    let tokenizer = read(&with(
        gpt2(),
        "/model/merges",
        json!([["a", "b"], ["a", "a"]]),
    ));
    assert_eq!(ids(&tokenizer, "aab"), [97, 257]);
}

#[test]
fn other_files_are_named() {
    let whole = bert().to_string();
    for (bytes, cause) in [
        (&b" \n"[..], "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
            "Git LFS",
        ),
        (
            br#"{"do_lower_case": true, "model_max_length": 512}"#,
            "tokenizer_config.json",
        ),
        (
            br#"{"!": 0, "model": 1, "version": 2, "do_lower_case": 3}"#,
            "vocab.json",
        ),
        (br#"{"model_type": "bert"}"#, "model's config.json"),
        (b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02", "SentencePiece"),
        (b"[PAD]\n[unused0]\n", "vocab.txt"),
        (b"#version: 0.2\na b\n", "merges.txt"),
        (b"\xFF\xFE{\0}\0", "UTF-16"),
        (b"{\"\xE9\": 1}", "UTF-8"),
        (b"<!DOCTYPE html>", "not a JSON object"),
        (b"{}", "no \"model\""),
        (b"{,}", "not valid JSON"),
        (&whole.as_bytes()[..100], "cut short"),
    ] {
        let error = load(bytes, &Settings::default()).unwrap_err();
        assert!(
            error.reason == InvalidFile && error.message.contains(cause),
            "{cause}: {error}"
        );
    }
}

#[test]
fn damaged_and_unsupported_files_are_refused_with_the_cause() {
    let split =
        |regex: &str| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"});
    let replace = |pattern: Value, content: &str| json!({"type": "Replace", "pattern": pattern, "content": content});
    let whole_numbers = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let many = json!({"type": "Sequence", "normalizers": vec![json!({"type": "NFC"}); 30]});
    let cases: [(&str, Value, Reason, &str); _] = [
        ("/model/dropout", json!(0.1), Unsupported, "dropout"),
        ("/model/type", json!("Other"), Unsupported, "\"Other\""),
        (
            "/model/vocab/far",
            json!(4_000_000_000u32),
            Unsupported,
            "4000000000",
        ),
        (
            "/model/vocab/twin",
            json!(5),
            InvalidFile,
            "two tokens have the id 5",
        ),
        ("/model/vocab/minus", json!(-1), InvalidFile, "vocab"),
        ("/model/vocab", json!({}), InvalidFile, "empty"),
        (
            "/model/vocab",
            numbered(["a".repeat(5000)]).into(),
            Unsupported,
            "5000 bytes",
        ),
        (
            "/model/merges",
            json!(["a\nb"]),
            InvalidFile,
            "\"a\\nb\" is not two tokens",
        ),
        ("/model/merges", json!(["a z"]), InvalidFile, "az"),
        ("/version", json!("3.0"), Unsupported, "3.0"),
        ("/pre_tokenizer", split("(a*)*b"), Unsupported, "(a*)*b"),
        (
            "/pre_tokenizer",
            split(whole_numbers),
            Unsupported,
            "regular expression",
        ),
        (
            "/pre_tokenizer",
            json!({"type": "UnicodeScripts"}),
            Unsupported,
            "UnicodeScripts",
        ),
        (
            "/normalizer",
            json!({"type": "Other"}),
            Unsupported,
            "`Other` normalizer",
        ),
        ("/normalizer", json!(3), InvalidFile, "normalizer"),
        (
            "/normalizer",
            json!({"type": "Sequence"}),
            InvalidFile,
            "normalizers",
        ),
        (
            "/normalizer",
            replace(json!({"Regex": "a+"}), ""),
            Unsupported,
            "a+",
        ),
        (
            "/normalizer",
            replace(json!({"String": "a"}), &"b".repeat(65)),
            Unsupported,
            "65 bytes",
        ),
        (
            "/decoder/type",
            json!("a".repeat(2000)),
            Unsupported,
            "2000 bytes",
        ),
        (
            "/post_processor",
            json!({"ids": ["a"]}),
            InvalidFile,
            "whole numbers",
        ),
        (
            "/post_processor",
            json!({"type_id": 256}),
            InvalidFile,
            "type_id",
        ),
        ("/normalizer", many, Unsupported, "steps"),
        (
            "/normalizer",
            precompiled(&[0xFF; 12]),
            InvalidFile,
            "cut short",
        ),
        // The library panics on this trie, which points outside itself.
        (
            "/normalizer",
            precompiled(&[4, 0, 0, 0, 0, 0, 0, 0]),
            InvalidFile,
            "out of bounds",
        ),
        (
            "/decoder",
            replace(json!({"Regex": "a+"}), ""),
            Unsupported,
            "regular expression",
        ),
        (
            "/decoder",
            replace(json!({"String": "a"}), &"b".repeat(17)),
            Unsupported,
            "16 times",
        ),
        (
            "/added_tokens",
            json!([added(&"a".repeat(257), &[])]),
            Unsupported,
            "257 bytes",
        ),
        ("/added_tokens", json!([{"id": 0}]), InvalidFile, "content"),
        (
            "/truncation",
            json!({"direction": "Up"}),
            InvalidFile,
            "direction",
        ),
    ];
    for (pointer, value, reason, cause) in cases {
        let json = with(gpt2(), pointer, value).to_string();
        let error = load(json.as_bytes(), &Settings::default()).unwrap_err();
        assert!(
            error.reason == reason && error.message.contains(cause),
            "{cause}: {error:?}"
        );
    }
}

fn pointers(value: &Value, pointer: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => (fields.iter().take(8))
            .for_each(|(key, field)| pointers(field, format!("{pointer}/{key}"), found)),
        Value::Array(items) => (items.iter().take(2).enumerate())
            .for_each(|(index, item)| pointers(item, format!("{pointer}/{index}"), found)),
        _ => {}
    }
    found.push(pointer);
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn no_damage_reaches_a_panic(
        mut file in select(vec![bert(), gpt2(), unigram()]),
        place: Index,
        value in select(vec![
            json!(null), json!(true), json!(0), json!(70), json!(-1e300), json!(u32::MAX), json!(""),
            json!("a"), json!("Sequence"), json!("Replace"), json!([]), json!([[]]), json!({}),
        ]),
    ) {
        let mut found = Vec::new();
        pointers(&file, String::new(), &mut found);
        *file.pointer_mut(place.get(&found).as_str()).unwrap() = value;
        // Unlike `load`, this catches no panic.
        match try_read(&file) {
            Err(error) => prop_assert!(matches!(error.reason, InvalidFile | Unsupported), "{error:?}"),
            Ok(tokenizer) => if let Err(error) = try_ids(&tokenizer, "ab 山[SEP] x\0", None) {
                prop_assert_eq!(error.reason, Reason::InvalidData, "{}", error);
            },
        }
    }
}
