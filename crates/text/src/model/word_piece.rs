//! WordPiece, which takes the longest token at each place in a word, and WordLevel, which takes only
//! whole words.

use tenside_core::error::Result;

use super::{Config, lacks_unknown_token};
use crate::file::invalid;
use crate::stream::{Flow, Next, Stage};
use crate::trie::{Prefix, Trie};
use crate::vocabulary::Vocabulary;

pub struct WordPiece {
    trie: Trie,
    /// The start, usually `##`, of the tokens that continue a word. `None` if there are none.
    continuing: Option<Prefix>,
    unknown_id: Option<u32>,
    /// A word of more characters is unknown.
    max_chars: usize,
}

impl WordPiece {
    pub fn new(config: &Config, trie: Trie) -> Result<Self> {
        let (Some(unknown), Some(continuing)) =
            (&config.unk_token, &config.continuing_subword_prefix)
        else {
            let cause = "WordPiece needs an unk_token and a continuing_subword_prefix";
            return Err(invalid("model", cause));
        };
        Ok(Self {
            continuing: trie.prefix(continuing),
            unknown_id: trie.get(unknown),
            max_chars: config.max_input_chars_per_word.unwrap_or(usize::MAX),
            trie,
        })
    }

    pub fn whole_words(config: &Config, trie: Trie, vocabulary: &Vocabulary) -> Self {
        Self {
            continuing: None,
            unknown_id: config.unk_token.as_ref().and_then(|token| trie.get(token)),
            max_chars: vocabulary.max_token_bytes(),
            trie,
        }
    }

    pub fn stage(&self) -> impl Stage {
        Matching {
            model: self,
            ids: Vec::new(),
            is_too_long: false,
        }
    }
}

struct Matching<'a> {
    model: &'a WordPiece,
    ids: Vec<u32>,
    /// Whether the start of this word was dropped, since the word is unknown whatever follows.
    is_too_long: bool,
}

impl Matching<'_> {
    /// Fills `ids`, and says whether tokens cover the whole word.
    fn split(&mut self, mut word: &str, next: &mut Next) -> Result<bool> {
        self.ids.clear();
        let mut prefix = Some(Prefix::EMPTY);
        while !word.is_empty() {
            let Some(start) = prefix else {
                return Ok(false);
            };
            let mut longest = None;
            let steps = (self.model.trie).search(start, word, |len, id| longest = Some((len, id)));
            next.meter.work(steps)?;
            let Some((len, id)) = longest else {
                return Ok(false);
            };
            next.meter.grow(&mut self.ids, 1)?;
            self.ids.push(id);
            word = &word[len..];
            prefix = self.model.continuing;
        }
        Ok(true)
    }
}

impl Stage for Matching<'_> {
    fn run(&mut self, word: &str, is_last: bool, next: &mut Next) -> Flow<usize> {
        let max_chars = self.model.max_chars;
        self.is_too_long |= word.len() > max_chars && word.chars().count() > max_chars;
        if !is_last {
            return Ok(if self.is_too_long { word.len() } else { 0 });
        }
        match !std::mem::take(&mut self.is_too_long) && self.split(word, next)? {
            true => next.emit(self.ids.iter().copied())?,
            false => next.emit([self.model.unknown_id.ok_or_else(lacks_unknown_token)?])?,
        }
        Ok(word.len())
    }
}
