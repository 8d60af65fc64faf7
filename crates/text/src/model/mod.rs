//! The models, which turn one word into ids.
//!
//! BPE is the library's. Its WordPiece and Unigram each need a word cache of 2 MB or more for every
//! call in flight, and its Unigram keeps a hash map for each node of a trie, so those two are here.

mod bpe;
mod unigram;
mod word_piece;

use serde::Deserialize;
use serde_json::value::RawValue;
use tenside_core::error::{Error, Result, bail, ensure, error};

use self::bpe::Bpe;
use self::unigram::Unigram;
use self::word_piece::WordPiece;
use crate::file::{excerpt, invalid};
use crate::meter::Meter;
use crate::stream::Link;
use crate::trie::Trie;
use crate::vocabulary::Vocabulary;

/// The file's `model`, of any kind.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Config<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    dropout: Option<f64>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    pub byte_level: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bpe,
    Unigram,
    WordLevel,
    WordPiece,
}

impl Config<'_> {
    /// Older files name no kind, and are known by their fields.
    pub fn kind(&self) -> Result<Kind> {
        Ok(match self.kind.as_deref() {
            Some("BPE") => Kind::Bpe,
            Some("Unigram") => Kind::Unigram,
            Some("WordLevel") => Kind::WordLevel,
            Some("WordPiece") => Kind::WordPiece,
            Some(kind) => bail!(
                Unsupported,
                "the model type {:?} is not supported",
                excerpt(kind)
            ),
            None if self.merges.is_some() => Kind::Bpe,
            None if self.continuing_subword_prefix.is_some() => Kind::WordPiece,
            None if self.vocab.get().starts_with('[') => Kind::Unigram,
            None => Kind::WordLevel,
        })
    }
}

/// A model's tokens, before the model is built.
pub struct Tokens {
    pub vocabulary: Vocabulary,
    pub trie: Trie,
    scores: Vec<f64>,
}

impl Tokens {
    pub fn read(config: &Config, meter: &mut Meter) -> Result<Self> {
        let has_scores = config.kind()? == Kind::Unigram;
        let (vocabulary, scores) = match has_scores {
            true => Vocabulary::from_scores(config.vocab, meter)?,
            false => (Vocabulary::from_ids(config.vocab, meter)?, Vec::new()),
        };
        if vocabulary.len() == 0 {
            return Err(invalid("vocab", "it is empty"));
        }
        let trie = Trie::new(&vocabulary, meter)?;
        ensure!(
            has_scores || !trie.has_repeats(),
            InvalidFile,
            "the vocabulary lists a token twice"
        );
        Ok(Self {
            vocabulary,
            trie,
            scores,
        })
    }
}

pub struct Model {
    pub vocabulary: Vocabulary,
    algorithm: Algorithm,
}

enum Algorithm {
    Bpe(Box<Bpe>),
    Unigram(Unigram),
    WordPiece(WordPiece),
}

impl Model {
    pub fn new(config: Config, tokens: Tokens, meter: &mut Meter) -> Result<Self> {
        let Tokens {
            vocabulary,
            trie,
            scores,
        } = tokens;
        let algorithm = match config.kind()? {
            Kind::Bpe => {
                meter.release(trie.size_bytes());
                drop(trie);
                Algorithm::Bpe(Box::new(Bpe::new(config, &vocabulary, meter)?))
            }
            Kind::Unigram => Algorithm::Unigram(Unigram::new(&config, trie, scores)?),
            Kind::WordLevel => {
                Algorithm::WordPiece(WordPiece::whole_words(&config, trie, &vocabulary))
            }
            Kind::WordPiece => Algorithm::WordPiece(WordPiece::new(&config, trie)?),
        };
        Ok(Self {
            vocabulary,
            algorithm,
        })
    }

    pub fn link(&self) -> Link<'_> {
        match &self.algorithm {
            Algorithm::Bpe(bpe) => Link::new(bpe.stage()),
            Algorithm::Unigram(unigram) => Link::new(unigram.stage(&self.vocabulary)),
            Algorithm::WordPiece(word_piece) => Link::new(word_piece.stage()),
        }
    }
}

fn lacks_unknown_token() -> Error {
    error!(
        InvalidData,
        "part of the text is not in the vocabulary, and the tokenizer has no unknown token"
    )
}
