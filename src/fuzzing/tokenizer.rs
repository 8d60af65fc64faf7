//! Loads a tokenizer.json, and encodes and decodes with it.

use std::sync::Arc;

use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::kernel::EncodeOptions;
use tenside_core::memory::Budget;
use tenside_text::Settings;

use super::expect_no_bug;

const MEMORY_LIMIT: u64 = 64 << 20;
const SHORT_LENGTH: usize = 7;

/// Encodes the text, or the pair, whole and truncated.
pub fn tokenize(json: &[u8], text: &str, pair: Option<&str>) {
    let budget = Budget::server(MEMORY_LIMIT);
    expect_no_bug(load_and_use(json, text, pair, &budget));
    assert_eq!(budget.used(), 0, "memory is still reserved");
}

fn load_and_use(json: &[u8], text: &str, pair: Option<&str>, budget: &Arc<Budget>) -> Result<()> {
    let cancel = Cancel::default();
    let tokenizer = tenside_text::load(json, &Settings::default(), budget, &cancel)?;
    let encode = |max_length, adds_special_tokens| {
        let options = EncodeOptions {
            max_length,
            adds_special_tokens,
        };
        tokenizer.encode(text, pair, options, budget, &cancel)
    };
    let bare = encode(None, false)?;
    assert_eq!(
        encode(Some(SHORT_LENGTH), false)?.len(),
        bare.len().min(SHORT_LENGTH)
    );
    let ids: Vec<_> = encode(None, true)?.iter().map(|token| token.id).collect();
    for keeps_special_tokens in [false, true] {
        expect_no_bug(tokenizer.decode(&ids, keeps_special_tokens, budget, &cancel));
    }
    assert!(encode(Some(SHORT_LENGTH), true)?.len() <= SHORT_LENGTH);
    Ok(())
}
