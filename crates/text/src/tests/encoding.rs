//! The ids that texts get, and the texts that ids give.

use proptest::collection::vec;
use proptest::sample::select;
use proptest::test_runner::TestRunner;
use tenside_core::error::Reason;

use super::*;

fn decode(tokenizer: &Pipeline, ids: &[u32], keeps_special_tokens: bool) -> Result<String> {
    tokenizer.decode(ids, keeps_special_tokens, &budget(), &Cancel::default())
}

fn pair(tokenizer: &Pipeline, texts: [&str; 2], options: EncodeOptions) -> Result<Vec<(u32, u32)>> {
    let tokens = tokenizer.encode(
        texts[0],
        Some(texts[1]),
        options,
        &budget(),
        &Cancel::default(),
    )?;
    Ok(tokens
        .iter()
        .map(|token| (token.id, token.type_id))
        .collect())
}

#[test]
fn word_piece_takes_the_longest_token_first() {
    let bert = read(&bert());
    assert_eq!(ids(&bert, "ABab É.山\0[new]"), [2, 6, 9, 10, 11, 12, 13, 3]);
    assert_eq!(ids(&bert, "abx b"), [2, 0, 5, 3]);
    assert_eq!(ids(&bert, &"a".repeat(20)).len(), 22);
    assert_eq!(ids(&bert, &"a".repeat(21)), [2, 0, 3]);
    assert_eq!(ids(&bert, ""), [2, 3]);
}

#[test]
fn bert_knows_the_same_punctuation_as_python() {
    let bert = read(&bert());
    assert_eq!(ids(&bert, "a\u{166D}b"), [2, 4, 0, 5, 3]);
    assert_eq!(ids(&bert, "a\u{2E43}b"), [2, 0, 3]);
}

#[test]
fn word_level_takes_whole_words() {
    let words = read(&with(bert(), "/model/type", json!("WordLevel")));
    assert_eq!(ids(&words, "ab aba b"), [2, 6, 0, 5, 3]);
}

#[test]
fn unigram_takes_the_best_total_score() {
    let tokenizer = read(&unigram());
    assert_eq!(ids(&tokenizer, "ab aba"), [1, 4, 5, 7]);
    assert_eq!(ids(&tokenizer, "axy<unk>z山x"), [5, 0, 8, 0]);
    let with_bytes = read(&with(unigram(), "/model/byte_fallback", json!(true)));
    assert_eq!(ids(&with_bytes, "axxaxy"), [5, 10, 10, 2, 0]);
    let without_unknown = read(&with(unigram(), "/model/unk_id", Value::Null));
    assert_eq!(
        try_ids(&without_unknown, "x", None).unwrap_err().reason,
        Reason::InvalidData
    );
}

#[test]
fn bpe_merges_in_order() {
    assert_eq!(
        ids(&read(&gpt2()), "aaaaab a  <mask>"),
        [259, 257, 258, 268]
    );
}

#[test]
fn a_pair_has_type_ids() {
    let bert = read(&bert());
    let expected = [(2, 0), (4, 0), (3, 0), (5, 1), (3, 1)];
    assert_eq!(pair(&bert, ["a", "b"], options(None)).unwrap(), expected);
    assert_eq!(
        pair(&bert, ["", ""], options(None)).unwrap(),
        [(2, 0), (3, 0), (3, 1)]
    );
}

#[test]
fn max_length_must_leave_room_for_special_tokens() {
    let bert = read(&bert());
    assert_eq!(try_ids(&bert, "a", Some(2)).unwrap(), [2, 3]);
    let error = pair(&bert, ["a", "b"], options(Some(2))).unwrap_err();
    assert_eq!(error.reason, Reason::InvalidAttribute);
    assert_eq!(
        error.message,
        "max_length is 2, but this tokenizer adds 3 special tokens to a pair"
    );
}

#[test]
fn decoding_undoes_encoding() {
    let bert = read(&bert());
    assert_eq!(
        decode(&bert, &[2, 6, 9, 11, 13, 3], false).unwrap(),
        "abab. [new]"
    );
    assert_eq!(decode(&bert, &[2, 6, 3], true).unwrap(), "[CLS] ab [SEP]");
    assert_eq!(decode(&bert, &[], true).unwrap(), "");
    assert_eq!(
        decode(&bert, &[14], true).unwrap_err().reason,
        Reason::IndexOutOfRange
    );
    let gpt2 = read(&gpt2());
    assert_eq!(
        decode(&gpt2, &ids(&gpt2, " a山\0🙂\n"), false).unwrap(),
        " a山\0🙂\n"
    );
    assert_eq!(decode(&gpt2, &[265], false).unwrap(), "\u{FFFD}");
    assert_eq!(
        decode(&read(&unigram()), &[1, 4, 5, 7], false).unwrap(),
        "ab aba"
    );
}

#[test]
fn a_special_token_that_normalizing_changes_is_not_skipped() {
    let tokens = ["<A>", "<b>"].map(|token| added(token, &["special", "normalized"]));
    let bert = read(&with(bert(), "/added_tokens", json!(tokens)));
    assert_eq!(decode(&bert, &[13, 14], false).unwrap(), "<a>");
}

#[test]
fn runs_of_spaces_are_replaced() {
    for (regex, expected) in [
        (" {2,}", "a b_c\td\t\ne"),
        (" +", "a_b_c\td\t\ne"),
        (r"\s+", "a_b_c_d_e"),
        (r"\s{2,}", "a b_c\td_e"),
        (r"\s{2,}|[\n\r\t]", "a b_c_d_e"),
    ] {
        let replace = json!({"type": "Replace", "pattern": {"Regex": regex}, "content": "_"});
        let tokenizer = read(&with(gpt2(), "/normalizer", replace));
        let ids = ids(&tokenizer, "a b   c\td\t\ne");
        assert_eq!(decode(&tokenizer, &ids, false).unwrap(), expected);
    }
}

/// Takes one token at a time from the longer text, or in a tie from the one that began shorter.
fn longest_first(lens: [usize; 2], room: usize) -> [usize; 2] {
    let mut kept = lens;
    while kept[0] + kept[1] > room {
        let loser = kept[0] < kept[1] || (kept[0] == kept[1] && lens[0] > lens[1]);
        kept[usize::from(loser)] -= 1;
    }
    kept
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn truncation_keeps_part_of_the_whole_result(
        words in [0..2, 0..2].map(|_| vec(select(&["a ", "b   ", "abab ", "[SEP]"][..]), 0..12)),
        room in 0..20usize,
        is_left: bool,
    ) {
        let direction = json!({"direction": if is_left { "Left" } else { "Right" }});
        let bert = read(&with(bert(), "/truncation", direction));
        let texts = words.map(|words| words.concat());
        let whole = texts.each_ref().map(|text| {
            let ids = ids(&bert, text);
            ids[1..ids.len() - 1].to_vec()
        });
        let cut = |ids: &[u32], len: usize| match is_left {
            true => ids[ids.len() - len..].to_vec(),
            false => ids[..len].to_vec(),
        };
        let single = [vec![2], cut(&whole[0], room.min(whole[0].len())), vec![3]].concat();
        prop_assert_eq!(try_ids(&bert, &texts[0], Some(room + 2)).unwrap(), single);

        let lens = longest_first(whole.each_ref().map(Vec::len), room);
        let expected: Vec<_> = (0..2)
            .flat_map(|side| cut(&whole[side], lens[side]).into_iter().map(move |id| (id, side as u32)))
            .collect();
        let bare = EncodeOptions { max_length: Some(room), adds_special_tokens: false };
        prop_assert_eq!(pair(&bert, [&texts[0], &texts[1]], bare).unwrap(), expected);
    }
}

const CL100K: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A tokenizer for each way that a stage holds text back.
fn variants() -> Vec<Value> {
    let mut files = vec![bert(), gpt2(), unigram()];
    let replace = |pattern: Value| json!({"type": "Replace", "pattern": pattern, "content": "b"});
    let normalizers = [
        json!({"type": "NFC"}),
        json!({"type": "NFKC"}),
        json!({"type": "NFKD"}),
        bert()["normalizer"].clone(),
        replace(json!({"String": "aa"})),
        replace(json!({"String": "a山a"})),
        replace(json!({"Regex": " {2,}"})),
        replace(json!({"Regex": r"\s+"})),
        json!({"type": "Sequence", "normalizers": [
            {"type": "Strip", "strip_left": true, "strip_right": true},
            {"type": "Prepend", "prepend": "▁"},
        ]}),
    ];
    files.extend(normalizers.map(|normalizer| with(gpt2(), "/normalizer", normalizer)));

    let split = |pattern: Value, behavior| json!({"type": "Split", "pattern": pattern, "behavior": behavior});
    let splitters = [
        (split(json!({"Regex": CL100K}), "Isolated"), false),
        (split(json!({"Regex": O200K}), "Isolated"), false),
        (split(json!({"String": "a"}), "MergedWithPrevious"), false),
        (split(json!({"String": "a"}), "Contiguous"), true),
        (split(json!({"String": "ab"}), "Removed"), false),
        (json!({"type": "Digits", "individual_digits": true}), true),
        (
            json!({"type": "Punctuation", "behavior": "MergedWithNext"}),
            true,
        ),
        (json!({"type": "Whitespace"}), false),
        (json!({"type": "FixedLength", "length": 19}), false),
        (json!({"type": "FixedLength", "length": 100_000}), false),
    ];
    files.extend(splitters.map(|(splitter, uses_regex)| {
        let byte_level = json!({"type": "ByteLevel", "use_regex": uses_regex});
        let sequence = json!({"type": "Sequence", "pretokenizers": [splitter, byte_level]});
        with(gpt2(), "/pre_tokenizer", sequence)
    }));
    files.push(with(gpt2(), "/pre_tokenizer/use_regex", json!(false)));
    files.push(with(gpt2(), "/pre_tokenizer/add_prefix_space", json!(true)));

    let tokens = json!([
        added("ab", &["single_word"]),
        added("'s", &["rstrip"]),
        added("'sa", &["lstrip", "rstrip"]),
        added("11", &["normalized", "lstrip"]),
    ]);
    files.push(with(gpt2(), "/added_tokens", tokens));

    let metaspace = unigram()["pre_tokenizer"].clone();
    let words =
        json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]});
    files.push(with(unigram(), "/pre_tokenizer", words));
    files.push(with(unigram(), "/pre_tokenizer/split", json!(false)));
    files.push(with(unigram(), "/model/byte_fallback", json!(true)));
    files
}

fn awkward_text() -> impl Strategy<Value = String> {
    const PARTS: &[&str] = &[
        "a", "b", "ab", "A", " ", " ", "\n", "\t", "1", ".", "'", "'s", "'ll", "x", "山", "é",
        "\u{301}", "\u{323}", "\0", "ㄱ", "ㅏ", "ㄳ", "\u{1161}", "ﬁ", "🙂", "▁", "<mask>",
        "[SEP]", "<unk>", "[",
    ];
    let run = (select(PARTS), select(&[1, 1, 1, 1, 1, 2, 3, 17, 150][..]));
    vec(run.prop_map(|(part, count)| part.repeat(count)), 0..40).prop_map(|runs| runs.concat())
}

#[test]
fn chunks_give_the_same_ids_as_a_whole_text() {
    for file in variants() {
        let tokenizer = std::cell::RefCell::new(read(&file));
        let cases = (awkward_text(), 1..24usize, 0..30usize);
        let outcome = TestRunner::new(seeded(96)).run(&cases, |(text, chunk_bytes, room)| {
            let mut tokenizer = tokenizer.borrow_mut();
            let max_length = Some(room + 2);
            tokenizer.chunk_bytes = 1 << 20;
            let whole = ids(&*tokenizer, &text);
            let cut = try_ids(&*tokenizer, &text, max_length).unwrap();
            tokenizer.chunk_bytes = chunk_bytes;
            prop_assert_eq!(ids(&*tokenizer, &text), whole);
            prop_assert_eq!(try_ids(&*tokenizer, &text, max_length).unwrap(), cut);
            Ok(())
        });
        outcome
            .unwrap_or_else(|cause| panic!("{cause} with {}", with(file, "/model", Value::Null)));
    }
}

#[test]
fn bpe_gives_the_same_ids_as_the_library() {
    let loads = |file: Value| Some((tokenizers::from_str(&file.to_string()).ok()?, read(&file)));
    let pairs: Vec<_> = variants().into_iter().filter_map(loads).collect();
    assert_eq!(pairs.len(), 21);
    let check = |text: String| {
        for (library, tokenizer) in &pairs {
            let expected = library.encode(&text, &Default::default()).wait().unwrap();
            prop_assert_eq!(ids(tokenizer, &text), expected[0].ids());
        }
        Ok(())
    };
    TestRunner::new(seeded(48))
        .run(&awkward_text(), check)
        .unwrap();
}

#[test]
fn threads_share_a_tokenizer() {
    let tokenizer = read(&gpt2());
    let texts = ["aab ab", "山 11", "a'll"].map(|text| text.repeat(2000));
    let expected = texts.each_ref().map(|text| ids(&tokenizer, text));
    std::thread::scope(|scope| {
        for (text, expected) in texts.iter().zip(&expected) {
            scope.spawn(|| assert!((0..20).all(|_| ids(&tokenizer, text) == *expected)));
        }
    });
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_shared_text_gives_the_same_pairs(
        shared in "[ab ]{0,30}",
        other in "[ab ]{0,30}",
        max_length in proptest::option::of(3..14usize),
        is_first: bool,
        direction in select(&["Left", "Right"][..]),
    ) {
        let truncation = json!({"direction": direction, "max_length": 99, "strategy": "LongestFirst", "stride": 0});
        let bert = read(&with(bert(), "/truncation", truncation));
        let budget = budget();
        let cancel = Cancel::default();
        let encode = bert.pair_with(&shared, is_first, options(max_length), &budget, &cancel);
        let got = Vec::from_iter(encode.unwrap()(&other).unwrap().iter().map(|x| (x.id, x.type_id)));
        let texts = if is_first { [&*shared, &other] } else { [&*other, &shared] };
        assert_eq!(got, pair(&bert, texts, options(max_length)).unwrap());
    }
}
