//! Unigram, which splits a word into the tokens with the highest total score, by Viterbi's algorithm.

use tenside_core::error::Result;

use super::{Config, lacks_unknown_token};
use crate::file::invalid;
use crate::stream::{Flow, Next, Stage};
use crate::trie::{Prefix, Trie};
use crate::vocabulary::Vocabulary;

/// SentencePiece scores an unknown character this far below the rarest token.
const UNKNOWN_PENALTY: f64 = 10.0;
const NO_PATH: u32 = u32::MAX;
const UNKNOWN_CHAR: u32 = u32::MAX - 1;

pub struct Unigram {
    trie: Trie,
    scores: Vec<f64>,
    unknown_id: Option<u32>,
    unknown_score: f64,
    /// The tokens such as `<0x41>` that spell an unknown character. It is empty if the model does
    /// not fall back on them.
    byte_ids: Vec<Option<u32>>,
}

impl Unigram {
    pub fn new(config: &Config, trie: Trie, scores: Vec<f64>) -> Result<Self> {
        if config.unk_id.is_some_and(|id| id as usize >= scores.len()) {
            return Err(invalid("model", "its unk_id is not in the vocabulary"));
        }
        let bytes = (0..=u8::MAX).filter(|_| config.byte_fallback == Some(true));
        Ok(Self {
            byte_ids: bytes
                .map(|byte| trie.get(&format!("<0x{byte:02X}>")))
                .collect(),
            unknown_id: config.unk_id,
            unknown_score: scores.iter().copied().fold(f64::INFINITY, f64::min) - UNKNOWN_PENALTY,
            trie,
            scores,
        })
    }

    pub fn stage<'a>(&'a self, vocabulary: &'a Vocabulary) -> impl Stage {
        Viterbi {
            model: self,
            vocabulary,
            score: 0.0,
            best_ids: Vec::new(),
            best_scores: Vec::new(),
        }
    }

    fn is_unknown(&self, id: u32) -> bool {
        id == UNKNOWN_CHAR || Some(id) == self.unknown_id
    }

    /// Emits a run of unknown characters, which makes one token unless bytes can spell it.
    fn emit_unknown(&self, run: &str, next: &mut Next) -> Flow {
        let byte_id = |byte: u8| self.byte_ids.get(usize::from(byte)).copied().flatten();
        let unknown_id = self.unknown_id.ok_or_else(lacks_unknown_token)?;
        if let Some(id) = self.trie.get(run) {
            return next.emit([id]);
        } else if !run.bytes().all(|byte| byte_id(byte).is_some()) {
            return next.emit([unknown_id]);
        }
        for byte in run.bytes() {
            next.meter.work(1)?;
            next.emit(byte_id(byte))?;
        }
        Ok(())
    }
}

struct Viterbi<'a> {
    model: &'a Unigram,
    vocabulary: &'a Vocabulary,
    /// The score of the part of this word that is emitted. Starting again from zero would round the
    /// later sums differently.
    score: f64,
    /// The last token of the best path to each byte.
    best_ids: Vec<u32>,
    /// A ring of those paths' scores, as long as the longest token.
    best_scores: Vec<f64>,
}

impl Viterbi<'_> {
    fn token_len(&self, id: u32) -> usize {
        self.vocabulary.get(id).map_or(0, str::len)
    }

    /// Emits the best path from `start`, which is on it, to `end`.
    fn emit_path(&mut self, word: &str, start: usize, end: usize, next: &mut Next) -> Flow {
        // Turns the links around, so that each place on the path has the token that starts there.
        let mut place = end;
        let mut id = self.best_ids[end];
        while place > start {
            next.meter.work(1)?;
            place = match id {
                UNKNOWN_CHAR => word.floor_char_boundary(place - 1),
                id => place - self.token_len(id),
            };
            id = std::mem::replace(&mut self.best_ids[place], id);
        }
        let mut known_end = start;
        while place < end {
            next.meter.work(1)?;
            let id = self.best_ids[place];
            let token_end = match id {
                UNKNOWN_CHAR => word.ceil_char_boundary(place + 1),
                id => place + self.token_len(id),
            };
            if !self.model.is_unknown(id) {
                if known_end < place {
                    self.model.emit_unknown(&word[known_end..place], next)?;
                }
                next.emit([id])?;
                known_end = token_end;
            }
            place = token_end;
        }
        match known_end < end {
            true => self.model.emit_unknown(&word[known_end..end], next),
            false => Ok(()),
        }
    }
}

impl Stage for Viterbi<'_> {
    fn run(&mut self, word: &str, is_last: bool, next: &mut Next) -> Flow<usize> {
        let model = self.model;
        let longest = self.vocabulary.max_token_bytes().max(char::MAX.len_utf8());
        let ring_len = (longest.min(word.len()) + 1).next_power_of_two();
        next.meter.reuse(&mut self.best_scores, ring_len)?;
        self.best_scores.resize(ring_len, self.score);
        next.meter.reuse(&mut self.best_ids, word.len() + 1)?;

        let mut emitted = 0;
        let mut furthest = 0;
        for (start, c) in word.char_indices() {
            if !is_last && start + longest > word.len() {
                break;
            }
            // Filled as it is reached, since filling all of it for a long word could not be cancelled.
            let reach = word.len().min(start + longest);
            self.best_ids.resize(reach + 1, NO_PATH);
            let score = self.best_scores[start & (ring_len - 1)];
            // No token crosses this place, so every path goes through it.
            if furthest == start && start > 0 && !model.is_unknown(self.best_ids[start]) {
                self.emit_path(word, emitted, start, next)?;
                self.score = score;
                emitted = start;
            }
            let mut offer = |len: usize, id: u32, token_score: f64| {
                let end = start + len;
                let best_score = &mut self.best_scores[end & (ring_len - 1)];
                if self.best_ids[end] == NO_PATH || score + token_score > *best_score {
                    self.best_ids[end] = id;
                    *best_score = score + token_score;
                }
                furthest = furthest.max(end);
            };
            let mut is_known = false;
            let steps = model.trie.search(Prefix::EMPTY, &word[start..], |len, id| {
                is_known |= len == c.len_utf8();
                offer(len, id, model.scores[id as usize]);
            });
            if !is_known {
                offer(c.len_utf8(), UNKNOWN_CHAR, model.unknown_score);
            }
            next.meter.work(steps)?;
        }
        if !is_last {
            return Ok(emitted);
        }
        if !word.is_empty() {
            self.emit_path(word, emitted, word.len(), next)?;
        }
        self.score = 0.0;
        Ok(word.len())
    }
}
