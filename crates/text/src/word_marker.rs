//! Marks where words begin, with SentencePiece's `▁` or with a leading space.
//!
//! The library keeps this step private, and runs it only on a whole piece.

use tenside_core::error::{Result, bail};
use tokenizers::piece_normalizers::{PrependScheme, WhitespaceMatch};
use tokenizers::pipeline::PieceNormalizer;

use crate::stream::{Flow, Next, Stage};

#[derive(Clone, Copy)]
pub struct WordMarker {
    mark: char,
    prepend: PrependScheme,
    /// Whether a run of any whitespace becomes one mark. Otherwise each space becomes one.
    collapses_whitespace: bool,
}

impl WordMarker {
    pub fn new(config: &PieceNormalizer) -> Result<Self> {
        Ok(match config {
            PieceNormalizer::Metaspace(metaspace) => Self {
                mark: metaspace.delimiter(),
                prepend: metaspace.prepend(),
                collapses_whitespace: metaspace.whitespace_match() == WhitespaceMatch::AnyUnicode,
            },
            PieceNormalizer::PrefixSpace(_) => Self {
                mark: ' ',
                prepend: PrependScheme::Always,
                collapses_whitespace: false,
            },
            _ => bail!(
                Unsupported,
                "the tokenizer has an unknown kind of piece normalizer"
            ),
        })
    }

    pub fn stage(self) -> impl Stage {
        Marking {
            marker: self,
            needs_mark: None,
            marked: String::new(),
            peak_bytes: 0,
        }
    }
}

struct Marking {
    marker: WordMarker,
    /// Whether a mark must come next. It is `None` at the start of a piece.
    needs_mark: Option<bool>,
    marked: String,
    peak_bytes: usize,
}

impl Stage for Marking {
    fn run(&mut self, text: &str, is_last: bool, next: &mut Next) -> Flow<usize> {
        let WordMarker {
            mark,
            prepend,
            collapses_whitespace,
        } = self.marker;
        let marks_first_word = match prepend {
            PrependScheme::First => next.kept.count() == 0,
            scheme => scheme == PrependScheme::Always,
        };
        let most_bytes = mark.len_utf8() * (text.len() + 1);
        next.meter.raise(&mut self.peak_bytes, 3 * most_bytes)?;
        self.marked.clear();
        self.marked.reserve(most_bytes);
        for c in text.chars() {
            if collapses_whitespace && c.is_whitespace() {
                self.needs_mark = self.needs_mark.map(|_| true);
                continue;
            }
            let c = if c == ' ' { mark } else { c };
            if self.needs_mark.replace(false).unwrap_or(marks_first_word) && c != mark {
                self.marked.push(mark);
            }
            self.marked.push(c);
        }
        if is_last {
            self.needs_mark = None;
        }
        next.push(&self.marked, is_last)?;
        Ok(text.len())
    }
}
