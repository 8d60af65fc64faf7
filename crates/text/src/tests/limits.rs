//! Long texts, memory and cancelling.

use tenside_core::error::Reason;

use super::*;

fn count(tokenizer: &Pipeline, text: &str, max_length: Option<usize>, limit: u64) -> Result<usize> {
    let budget = Budget::server(limit);
    let tokens = tokenizer.encode(text, None, options(max_length), &budget, &Cancel::default());
    assert_eq!(budget.used(), 0);
    Ok(tokens?.len())
}

#[test]
fn a_tokenizer_is_charged_while_it_lives() {
    let budget = budget();
    let json = gpt2().to_string();
    let load = |budget| {
        crate::load(
            json.as_bytes(),
            &Settings::default(),
            budget,
            &Cancel::default(),
        )
    };
    let tokenizer = load(&budget).unwrap();
    assert!(tokenizer.size_bytes() > 512 << 10);
    assert_eq!(budget.used(), tokenizer.size_bytes());
    drop(tokenizer);
    assert_eq!(budget.used(), 0);
    assert_eq!(
        load(&Budget::server(1 << 20)).unwrap_err().reason,
        Reason::MemoryLimit
    );
}

#[test]
fn a_short_text_reserves_nothing_and_a_long_one_is_charged() {
    for file in [bert(), gpt2(), unigram()] {
        let tokenizer = read(&file);
        assert!(count(&tokenizer, &"ab a. ".repeat(40), None, 0).unwrap() >= 120);
        let error = count(&tokenizer, &"ab a. ".repeat(100_000), None, 1 << 20).unwrap_err();
        assert_eq!(error.reason, Reason::MemoryLimit);
    }
}

#[test]
fn a_truncated_text_takes_little_memory() {
    for file in [bert(), gpt2(), unigram()] {
        for direction in ["Left", "Right"] {
            let tokenizer = read(&with(
                file.clone(),
                "/truncation",
                json!({"direction": direction}),
            ));
            for part in ["ab ", "山", "b", "\0"] {
                let text = part.repeat((1 << 20) / part.len());
                assert!(count(&tokenizer, &text, Some(8), 16 << 20).unwrap() <= 8);
            }
        }
    }
}

#[test]
fn reading_stops_once_there_are_enough_tokens() {
    let tokenizer = read(&bert());
    let text = format!("a b a b e{}", "\u{301}".repeat(1 << 20));
    assert_eq!(
        try_ids(&tokenizer, &text, None).unwrap_err().reason,
        Reason::LimitExceeded
    );
    let text = "a b ".repeat(2000) + &text;
    assert_eq!(try_ids(&tokenizer, &text, Some(4)).unwrap(), [2, 4, 5, 3]);
}

#[test]
fn a_long_word_is_merged_exactly() {
    let mut expected = vec![259; 1 << 19];
    expected.extend([256, 97]);
    assert!(ids(&read(&gpt2()), &"a".repeat((1 << 21) + 3)) == expected);
}

#[test]
fn expanding_normalizers_are_stopped() {
    let replace = json!({"type": "Replace", "pattern": {"String": "a"}, "content": "a".repeat(64)});
    let sequence = json!({"type": "Sequence", "normalizers": vec![replace; 20]});
    let tokenizer = read(&with(unigram(), "/normalizer", sequence.clone()));
    assert_eq!(
        count(&tokenizer, "a", None, 8 << 20).unwrap_err().reason,
        Reason::LimitExceeded
    );
    let error = try_read(&with(gpt2(), "/normalizer", sequence)).unwrap_err();
    assert!(error.message.contains("once normalized"), "{error}");
}

#[test]
fn too_long_a_text_is_refused() {
    let text = "\0".repeat(crate::MAX_TEXT_BYTES + 1);
    let error = try_ids(&read(&bert()), &text, Some(8)).unwrap_err();
    assert_eq!(error.reason, Reason::LimitExceeded);
}

#[test]
fn too_many_ids_are_not_decoded() {
    let ids = vec![4; crate::decoder::MAX_IDS + 1];
    let decoded = read(&bert()).decode(&ids, true, &budget(), &Cancel::default());
    assert_eq!(decoded.unwrap_err().reason, Reason::LimitExceeded);
}

#[test]
fn a_cancel_stops_work_in_progress() {
    for file in [bert(), gpt2(), unigram()] {
        let tokenizer = read(&file);
        let text = "ab ".repeat(8 << 20);
        let budget = budget();
        let cancel = Cancel::default();
        let outcome = std::thread::scope(|scope| {
            let work =
                scope.spawn(|| tokenizer.encode(&text, None, options(None), &budget, &cancel));
            while budget.used() == 0 && !work.is_finished() {
                std::thread::yield_now();
            }
            cancel.stop();
            work.join().unwrap().map(|tokens| tokens.len())
        });
        assert_eq!(outcome.unwrap_err().reason, Reason::Cancelled);
        assert_eq!(budget.used(), 0);
    }
}
