//! A model's tokens by id, read from the file's `vocab` with no tree of JSON values in between.

use serde_json::value::RawValue;
use tenside_core::error::{Result, ensure};

use crate::file::{Census, excerpt, for_each_entry, for_each_item};
use crate::meter::Meter;

const MAX_TOKEN_BYTES: usize = 4096;
/// Tables are indexed by id, so ids may leave only so many gaps.
const MAX_UNUSED_IDS: usize = 1 << 16;
const UNUSED: [u32; 2] = [1, 0];

pub struct Vocabulary {
    text: String,
    /// Where each id's token starts and ends in `text`.
    ranges: Vec<[u32; 2]>,
    len: usize,
    max_token_bytes: usize,
}

impl Vocabulary {
    /// Reads an object of tokens and ids.
    pub fn from_ids(json: &RawValue, meter: &mut Meter) -> Result<Self> {
        let census = Census::of(json.get(), meter)?;
        let mut vocabulary = Self::with_room(&census, meter)?;
        let id_limit = 2 * census.strings + MAX_UNUSED_IDS;
        for_each_entry(json.get(), "vocab", &mut |token, id| {
            ensure!(
                (id as usize) < id_limit,
                Unsupported,
                "the token {:?} has the id {id}, far beyond the vocabulary's {} tokens",
                excerpt(&token),
                census.strings
            );
            vocabulary.insert(&token, id, meter)
        })?;
        meter.release(census.parser_bytes());
        Ok(vocabulary)
    }

    /// Reads a list of tokens and scores.
    pub fn from_scores(json: &RawValue, meter: &mut Meter) -> Result<(Self, Vec<f64>)> {
        let census = Census::of(json.get(), meter)?;
        let mut vocabulary = Self::with_room(&census, meter)?;
        let mut scores = meter.with_capacity(census.strings)?;
        for_each_item(json.get(), "vocab", &mut |(token, score): (String, f64)| {
            scores.push(score);
            vocabulary.insert(&token, scores.len() as u32 - 1, meter)
        })?;
        meter.release(census.parser_bytes());
        Ok((vocabulary, scores))
    }

    fn with_room(census: &Census, meter: &mut Meter) -> Result<Self> {
        meter.charge(census.parser_bytes() + census.string_bytes)?;
        Ok(Self {
            text: String::with_capacity(census.string_bytes),
            ranges: meter.with_capacity(census.strings)?,
            len: 0,
            max_token_bytes: 0,
        })
    }

    fn insert(&mut self, token: &str, id: u32, meter: &mut Meter) -> Result<()> {
        meter.work(token.len() + 1)?;
        ensure!(
            token.len() <= MAX_TOKEN_BYTES,
            Unsupported,
            "the token with id {id} has {} bytes, but the limit is {MAX_TOKEN_BYTES}",
            token.len()
        );
        ensure!(
            self.get(id).is_none(),
            InvalidFile,
            "two tokens have the id {id}"
        );
        let missing = (id as usize + 1).saturating_sub(self.ranges.len());
        meter.grow(&mut self.ranges, missing)?;
        self.ranges.resize(self.ranges.len() + missing, UNUSED);
        let start = self.text.len() as u32;
        self.text.push_str(token);
        self.ranges[id as usize] = [start, self.text.len() as u32];
        self.len += 1;
        self.max_token_bytes = self.max_token_bytes.max(token.len());
        Ok(())
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<&str> {
        let &[start, end] = self.ranges.get(id as usize)?;
        self.text.get(start as usize..end as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u32)> {
        (0..self.ranges.len() as u32).filter_map(|id| Some((self.get(id)?, id)))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// One more than the highest id.
    pub fn id_limit(&self) -> usize {
        self.ranges.len()
    }

    pub fn text_bytes(&self) -> usize {
        self.text.len()
    }

    pub fn max_token_bytes(&self) -> usize {
        self.max_token_bytes
    }
}
