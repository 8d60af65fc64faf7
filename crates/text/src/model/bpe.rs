//! Byte-pair encoding: builds the library's model, and runs it on a long word a window at a time.
//!
//! A list of tokens is a word's encoding if and only if each two neighbours are the encoding of their
//! own text. So where one window's last tokens are the encoding of the text from some place on, and
//! the next window, which starts at that place, begins with the same token, the two join exactly.

use serde::Deserialize;
use tenside_core::error::{Result, ensure, error};
use tokenizers::models::bpe::{BPE, BpeConfig, BpeScratch};
use tokenizers::pipeline::{Token, Tokenize};

use super::Config;
use crate::file::{Census, excerpt, for_each_item, invalid};
use crate::meter::Meter;
use crate::stream::{Flow, MAX_UNBROKEN_BYTES, Next, Stage};
use crate::vocabulary::Vocabulary;

/// A window is this many chunks, or more if the tokens are long.
const WINDOW_CHUNKS: usize = 16;
/// The symbols, two queues and the tokens, in vectors that double, for each byte of a word.
const SCRATCH_BYTES_PER_BYTE: usize = 128;

pub struct Bpe {
    model: BPE,
    max_token_bytes: usize,
    /// With a prefix such as `##`, the start of a window would be taken for the start of a word.
    can_use_windows: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a pair of tokens")]
struct Pair(String, String);

fn read_merges(json: &str, count: usize, meter: &mut Meter) -> Result<Vec<(String, String)>> {
    let mut merges = Vec::with_capacity(count);
    if !has_joined_merges(json) {
        for_each_item(json, "merges", &mut |Pair(left, right)| {
            merges.push((left, right));
            meter.work(8)
        })?;
        return Ok(merges);
    }
    for_each_item(json, "merges", &mut |merge: String| {
        if !merge.starts_with("#version") {
            let pair = merge
                .split_once(' ')
                .filter(|(_, right)| !right.contains(' '));
            let (left, right) = pair.ok_or_else(|| {
                invalid("merges", format!("{:?} is not two tokens", excerpt(&merge)))
            })?;
            merges.push((left.to_owned(), right.to_owned()));
        }
        meter.work(8)
    })?;
    Ok(merges)
}

/// Older files write a merge as one string, with a space between its tokens.
fn has_joined_merges(json: &str) -> bool {
    (json.strip_prefix('[')).is_some_and(|items| items.trim_start().starts_with('"'))
}

impl Bpe {
    pub fn new(config: Config, vocabulary: &Vocabulary, meter: &mut Meter) -> Result<Self> {
        ensure!(
            config.dropout.is_none_or(|dropout| dropout == 0.0),
            Unsupported,
            "the tokenizer has BPE dropout, which makes its tokens random; set \"dropout\" to null"
        );
        let merges = config
            .merges
            .ok_or_else(|| invalid("model", "BPE needs merges"))?
            .get();
        let census = Census::of(merges, meter)?;
        let merge_count = match has_joined_merges(merges) {
            true => census.strings,
            false => census.strings / 2,
        };
        // These figures were measured, and cover hash maps at their emptiest.
        let text_bytes = vocabulary.text_bytes();
        let lasting = (1 << 20)
            + 40 * vocabulary.len()
            + 8 * vocabulary.id_limit()
            + 24 * merge_count
            + text_bytes;
        let temporary = (2 << 20)
            + 100 * vocabulary.len()
            + 80 * merge_count
            + 2 * text_bytes
            + census.string_bytes
            + census.parser_bytes()
            + SCRATCH_BYTES_PER_BYTE * vocabulary.max_token_bytes();
        meter.charge(lasting + temporary)?;

        let prefix = config.continuing_subword_prefix;
        let can_use_windows = prefix.as_deref().is_none_or(str::is_empty);
        let mut library = BpeConfig::default();
        library.merges = read_merges(merges, merge_count, meter)?;
        library.vocab.reserve(vocabulary.len());
        (library.vocab).extend(vocabulary.iter().map(|(token, id)| (token.to_owned(), id)));
        library.byte_level = config.byte_level == Some(true);
        library.unk_token = config.unk_token;
        library.continuing_subword_prefix = prefix;
        library.end_of_word_suffix = config.end_of_word_suffix;
        library.fuse_unk = config.fuse_unk == Some(true);
        library.byte_fallback = config.byte_fallback == Some(true);
        library.ignore_merges = config.ignore_merges == Some(true);
        library.cache_capacity = 0;
        let model = BPE::from_config(library).map_err(|cause| invalid("model", cause))?;
        meter.release(temporary);
        Ok(Self {
            model,
            max_token_bytes: vocabulary.max_token_bytes(),
            can_use_windows,
        })
    }

    pub fn stage(&self) -> impl Stage {
        Merging {
            bpe: self,
            scratch: self.model.init_scratch(),
            tokens: Vec::new(),
            joining_token: None,
            peak_bytes: 0,
        }
    }
}

struct Merging<'a> {
    bpe: &'a Bpe,
    scratch: BpeScratch,
    tokens: Vec<Token>,
    /// The token that the rest of this word must start with to join what was passed on.
    joining_token: Option<Token>,
    peak_bytes: usize,
}

impl Merging<'_> {
    /// Appends the encoding of `text` to `tokens`.
    fn merge(&mut self, text: &str, meter: &mut Meter) -> Result<()> {
        meter.work(text.len())?;
        meter.raise(
            &mut self.peak_bytes,
            (text.len() + 8) * SCRATCH_BYTES_PER_BYTE,
        )?;
        (self
            .bpe
            .model
            .tokenize(text, &mut self.scratch, &mut self.tokens))
        .map_err(|cause| error!(InvalidData, "the text cannot be tokenized: {cause}"))
    }
}

impl Stage for Merging<'_> {
    fn run(&mut self, word: &str, is_last: bool, next: &mut Next) -> Flow<usize> {
        let longest = self.bpe.max_token_bytes;
        let overlap = 4 * longest + next.chunk_bytes / 4;
        let window = (WINDOW_CHUNKS * next.chunk_bytes).max(4 * overlap);
        if !is_last && (word.len() < window || !self.bpe.can_use_windows) {
            return Ok(0);
        }
        self.tokens.clear();
        self.merge(word, next.meter)?;
        if self
            .joining_token
            .is_some_and(|token| self.tokens.first() != Some(&token))
        {
            let message = "the text has a long word that this tokenizer cannot split";
            return Err(error!(LimitExceeded, "{message}").into());
        }
        if is_last {
            self.joining_token = None;
            next.emit(self.tokens.iter().map(|token| token.id()))?;
            return Ok(word.len());
        }

        let count = self.tokens.len();
        let last_cut = word.len() - overlap;
        for cut in (last_cut - longest..=last_cut).rev() {
            let Some(tail) = word.get(cut..) else {
                continue;
            };
            self.tokens.truncate(count);
            self.merge(tail, next.meter)?;
            let (whole, tail) = self.tokens.split_at(count);
            if let (Some(head), Some(&joining)) = (whole.strip_suffix(tail), tail.first()) {
                // These do not stop the stream, since they are proven only once the word has ended.
                for token in head {
                    next.kept.push(token.id(), next.meter)?;
                }
                self.joining_token = Some(joining);
                return Ok(cut);
            }
        }
        Ok(0)
    }

    fn max_held_bytes(&self) -> usize {
        MAX_UNBROKEN_BYTES
    }
}
