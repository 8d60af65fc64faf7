//! Tokenizers, read from Hugging Face's tokenizer.json.
//!
//! The `tokenizers` library supplies the steps. This crate runs them on a chunk of text at a time, so
//! that the work is charged, can be cancelled, and leaves nothing behind. A loaded tokenizer never
//! changes, and has no caches.
//!
//! A text is read only as far as its maximum length needs, though always to the end of a word. All of it
//! is read if it is cut on the left, and one text of a pair may be, to learn which is longer. A cancel is
//! seen within about 10 ms. That can be 0.3 s in a word of many megabytes, in the longest decode, or
//! while BPE's tables are built.

mod added_tokens;
mod decoder;
mod file;
mod meter;
mod model;
mod normalizer;
mod pipeline;
mod pre_tokenizer;
mod steps;
mod stream;
#[cfg(test)]
mod tests;
mod trie;
mod truncation;
mod vocabulary;
mod word_marker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::Tokenizer;
use tenside_core::memory::Budget;

use self::pipeline::Pipeline;

/// The caller refuses a larger file before reading it.
pub const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_TEXT_BYTES: usize = 128 << 20;

/// What a model's folder may say besides tokenizer.json. The default changes nothing.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub truncates_on_left: Option<bool>,
    pub pads_on_left: Option<bool>,
    pub pad_token: Option<String>,
}

/// Reads the bytes of a tokenizer.json. `budget` pays for the parse, and for the tokenizer for as
/// long as it lives.
pub fn load(
    json: &[u8],
    settings: &Settings,
    budget: &Arc<Budget>,
    cancel: &Cancel,
) -> Result<Arc<dyn Tokenizer>> {
    ensure!(
        json.len() as u64 <= MAX_FILE_BYTES,
        LimitExceeded,
        "the tokenizer's file has {} bytes, but the limit is {MAX_FILE_BYTES}",
        json.len()
    );
    Ok(Arc::new(catching_panics(|| {
        Pipeline::read(json, settings, budget, cancel)
    })?))
}

/// The library trusts some of a file's tables, and panics when it loads or uses damaged ones.
fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = (panic.downcast_ref::<String>().map(String::as_str))
            .or(panic.downcast_ref::<&str>().copied());
        Err(file::invalid("file", cause.unwrap_or("it cannot be used")))
    })
}
