//! Splits text into words, and passes on those that later characters cannot change.

use tenside_core::error::{Result, bail, error};
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pipeline::{PreTokenize, PreTokenizer, PreTokenizerScratch, Span};
use tokenizers::pre_tokenizers::SplitPattern;
use unicode_categories::UnicodeCategories;

use crate::file::excerpt;
use crate::stream::{Flow, MAX_UNBROKEN_BYTES, Next, Stage, start_of_last_chars};

/// Each regular expression that the library knows can change at most the last three words.
const UNSETTLED_WORDS: usize = 4;
/// An unfinished word of this length is past any contraction or leading space.
const LONG_WORD_BYTES: usize = 16;
/// The library's own splitters take a few nanoseconds for each byte.
const MAX_WORD_BYTES: usize = 16 << 20;

/// Where splitting can start again and give the same words.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Restart {
    Nowhere,
    BetweenWords,
    InLongWords,
    /// Each cut depends only on the characters on either side of it.
    Anywhere,
}

#[derive(Clone, Copy)]
pub struct Splitter {
    restart: Restart,
    /// Scratch space for each byte of text.
    bytes_per_byte: usize,
}

fn regex_of(step: &PreTokenizer) -> Option<&str> {
    match step {
        PreTokenizer::Split(split) => match &split.pattern {
            SplitPattern::Regex(regex) => Some(&regex.pattern),
            _ => None,
        },
        _ => None,
    }
}

fn can_run(step: &PreTokenizer) -> bool {
    (step.pre_tokenize("a", &mut PreTokenizerScratch::default(), &mut Vec::new())).is_ok()
}

fn restart_of(step: &PreTokenizer) -> Result<Restart> {
    if let Some(regex) = regex_of(step) {
        // The library takes these for GPT-4's pattern, and cuts numbers into threes for them too.
        let is_misread = [r"|\p{N}+|", r"|\p{N}{1,2}|"]
            .iter()
            .any(|digits| regex.contains(digits));
        if is_misread || !can_run(step) {
            let regex = excerpt(regex);
            bail!(
                Unsupported,
                "the pre-tokenizer's regular expression {regex:?} is not supported"
            );
        }
        // Of the patterns that can run, only GPT-2's starts like this.
        return Ok(match regex.starts_with("'s|") {
            true => Restart::InLongWords,
            false => Restart::BetweenWords,
        });
    }
    Ok(match step {
        PreTokenizer::Split(split) => match &split.pattern {
            SplitPattern::String(literal) if literal.chars().count() == 1 && !split.invert => {
                Restart::Anywhere
            }
            _ => Restart::Nowhere,
        },
        PreTokenizer::FixedLength(_) => Restart::BetweenWords,
        PreTokenizer::Bert(_)
        | PreTokenizer::Delimiter(_)
        | PreTokenizer::Digits(_)
        | PreTokenizer::Punctuation(_)
        | PreTokenizer::Whitespace(_)
        | PreTokenizer::WhitespaceSplit(_)
        | PreTokenizer::None => Restart::Anywhere,
        _ => Restart::Nowhere,
    })
}

impl Splitter {
    pub fn new(pre_tokenizer: &PreTokenizer) -> Result<Self> {
        let steps = match pre_tokenizer {
            PreTokenizer::Sequence(sequence) => sequence.pre_tokenizers(),
            step => std::slice::from_ref(step),
        };
        // The library runs DeepSeek's three expressions as one, but none of them alone.
        let is_deepseek_part = |step: &PreTokenizer| {
            matches!(step, PreTokenizer::Split(split) if split.behavior == Isolated)
                && !can_run(step)
        };
        let mut restart = Restart::Anywhere;
        if steps.len() == 3 && steps.iter().all(is_deepseek_part) && can_run(pre_tokenizer) {
            restart = Restart::BetweenWords;
        } else {
            for step in steps {
                // A later step's cut is no place for an earlier one to start again.
                restart = match (restart, restart_of(step)?) {
                    (Restart::Anywhere, last) => last,
                    _ => Restart::Nowhere,
                };
            }
        }
        // A search for a literal lists each match twice, in vectors that double.
        let has_literal = (steps.iter())
            .any(|step| matches!(step, PreTokenizer::Split(_)) && regex_of(step).is_none());
        let span_bytes = if steps.len() > 1 { 96 } else { 32 };
        Ok(Self {
            restart,
            bytes_per_byte: span_bytes + if has_literal { 96 } else { 0 },
        })
    }

    pub fn stage(self, pre_tokenizer: &PreTokenizer) -> impl Stage {
        Splitting {
            splitter: self,
            pre_tokenizer,
            scratch: PreTokenizerScratch::default(),
            words: Vec::new(),
            peak_bytes: 0,
        }
    }
}

/// Drops whitespace, and makes each punctuation mark a word. The library does this with newer Unicode
/// tables than Python's, which differ in 142 characters.
fn split_as_bert(text: &str, words: &mut Vec<Span>) {
    let mut push = |start: usize, end: usize| {
        if start < end {
            words.push(Span {
                start: start as u32,
                end: end as u32,
            });
        }
    };
    let mut start = 0;
    for (index, c) in text.char_indices() {
        let is_punctuation = c.is_ascii_punctuation() || (!c.is_ascii() && c.is_punctuation());
        if is_punctuation || c.is_whitespace() {
            push(start, index);
            start = index + c.len_utf8();
            if is_punctuation {
                push(index, start);
            }
        }
    }
    push(start, text.len());
}

struct Splitting<'a> {
    splitter: Splitter,
    pre_tokenizer: &'a PreTokenizer,
    scratch: PreTokenizerScratch,
    words: Vec<Span>,
    peak_bytes: usize,
}

impl Stage for Splitting<'_> {
    fn run(&mut self, text: &str, is_last: bool, next: &mut Next) -> Flow<usize> {
        let restart = self.splitter.restart;
        if text.is_empty() || (restart == Restart::Nowhere && !is_last) {
            return Ok(0);
        }
        let scratch_bytes = (text.len() + 8) * self.splitter.bytes_per_byte;
        next.meter.raise(&mut self.peak_bytes, scratch_bytes)?;
        self.words.clear();
        match self.pre_tokenizer {
            PreTokenizer::Bert(_) => split_as_bert(text, &mut self.words),
            other => (other.pre_tokenize(text, &mut self.scratch, &mut self.words))
                .map_err(|cause| error!(InvalidData, "the text cannot be split: {cause}"))?,
        }

        // A character that is dropped, such as a space, ends the word before it.
        let unfinished =
            (self.words.last()).filter(|word| !is_last && word.end as usize == text.len());
        let is_long =
            |word: &Span| restart >= Restart::InLongWords && word.range().len() >= LONG_WORD_BYTES;
        let held = match unfinished {
            None => 0,
            Some(word) if is_long(word) => 1,
            Some(_) => UNSETTLED_WORDS.min(self.words.len()),
        };
        let (settled, held) = self.words.split_at(self.words.len() - held);
        for word in settled {
            next.push(&text[word.range()], true)?;
        }
        match held {
            [] => Ok(text.len()),
            [word] if is_long(word) => {
                // Two characters are enough for the next run to carry on with this word.
                let handled = start_of_last_chars(text, 2);
                next.push(&text[word.start as usize..handled], false)?;
                Ok(handled)
            }
            [first, ..] => Ok(first.start as usize),
        }
    }

    fn max_held_bytes(&self) -> usize {
        match self.splitter.restart {
            Restart::Nowhere => MAX_UNBROKEN_BYTES,
            _ => MAX_WORD_BYTES,
        }
    }
}
