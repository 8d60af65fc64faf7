//! Finds the tokens, such as `[MASK]`, that are matched in a text before it is split into words.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;
use tenside_core::error::{Result, ensure};
use tokenizers::pipeline::{Normalize, PatternMatcher};
use tokenizers::vocab::{AddedToken, AddedVocabulary};

use crate::file::{Census, invalid, parse};
use crate::meter::Meter;
use crate::normalizer::Normalizer;
use crate::stream::{Flow, Next, Stage, start_of_last_chars};
use crate::trie::Trie;

/// The search at each place in a text tries every length of token, so its work grows as the square
/// of this.
const MAX_TOKEN_BYTES: usize = 256;
/// The library's search has a table for each first byte of a token.
const TABLE_BYTES: usize = 1200;

#[derive(Deserialize)]
#[serde(expecting = "an added token")]
struct Declared {
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

/// An added token as it is decoded.
pub struct Entry {
    pub id: u32,
    pub text: Box<str>,
    pub is_special: bool,
}

pub struct AddedTokens {
    matcher: AddedVocabulary,
    /// In order of id.
    entries: Vec<Entry>,
    /// The tokens that are matched before the normalizers run, and those matched after.
    searches: [Option<Search>; 2],
}

#[derive(Clone, Copy, Default)]
struct Search {
    max_bytes: usize,
    strips_left: bool,
}

/// Normalizes an added token, and gives up once it is too long.
struct Bounded<'a>(&'a [Normalizer]);

impl Normalize for Bounded<'_> {
    fn normalize<'a>(&self, token: &'a str) -> tokenizers::Result<Cow<'a, str>> {
        let mut token = Cow::Borrowed(token);
        for normalizer in self.0 {
            token = normalizer.apply(&token)?.into_owned().into();
            if token.len() > MAX_TOKEN_BYTES {
                let message = format!("one is over {MAX_TOKEN_BYTES} bytes long once normalized");
                return Err(message.into());
            }
        }
        Ok(token)
    }
}

impl AddedTokens {
    /// A token has the model's id for it, or else the next id after the model's `token_count`.
    pub fn read(
        json: Option<&RawValue>,
        normalizers: &[Normalizer],
        model_tokens: &Trie,
        token_count: usize,
        meter: &mut Meter,
    ) -> Result<Self> {
        let json = json.map_or("[]", RawValue::get);
        let census = Census::of(json, meter)?;
        let mut temporary = 200 * census.containers + census.string_bytes + census.parser_bytes();
        meter.charge(temporary)?;
        let declared: Vec<Declared> = parse(json, "added_tokens")?;
        let mut tokens = Vec::with_capacity(declared.len());
        let mut first_bytes = [[false; 256]; 2];
        for token in declared {
            ensure!(
                token.content.len() <= MAX_TOKEN_BYTES,
                Unsupported,
                "an added token has {} bytes, but the limit is {MAX_TOKEN_BYTES}",
                token.content.len()
            );
            let normalized = Bounded(normalizers).normalize(&token.content);
            let normalized = normalized.map_err(|cause| invalid("added_tokens", cause))?;
            let matched = if token.normalized {
                &*normalized
            } else {
                &token.content
            };
            if let Some(first) = matched.bytes().next() {
                let seen = &mut first_bytes[usize::from(token.normalized)][usize::from(first)];
                if !std::mem::replace(seen, true) {
                    meter.charge(TABLE_BYTES)?;
                }
            }
            let bytes = token.content.len() + normalized.len();
            meter.work(bytes * (normalizers.len() + 1))?;
            let lasting = 100 + 2 * bytes;
            let building = 300 + 3 * bytes;
            meter.charge(lasting + building)?;
            temporary += building;
            tokens.push(
                AddedToken::from(token.content, token.special)
                    .single_word(token.single_word)
                    .lstrip(token.lstrip)
                    .rstrip(token.rstrip)
                    .normalized(token.normalized),
            );
        }

        let mut matcher = AddedVocabulary::new();
        let mut entries = Vec::with_capacity(tokens.len());
        let id_of = |token: &str| model_tokens.get(token);
        (matcher.add_tokens(tokens, token_count, id_of, Some(&Bounded(normalizers))))
            .map_err(|cause| invalid("added_tokens", cause))?;
        let mut searches = [None::<Search>; 2];
        for (id, token) in matcher.get_added_tokens_decoder() {
            let text = match token.normalized {
                true => Bounded(normalizers).normalize(&token.content),
                false => Ok(token.content.as_str().into()),
            };
            let text: Box<str> = text.map_err(|cause| invalid("added_tokens", cause))?.into();
            let search = searches[usize::from(token.normalized)].get_or_insert_default();
            search.max_bytes = search.max_bytes.max(text.len());
            search.strips_left |= token.lstrip;
            entries.push(Entry {
                id,
                // Python's library knows a special token by its text, and so keeps one that
                // normalizing has changed.
                is_special: token.special && *text == token.content,
                text,
            });
        }
        entries.sort_unstable_by_key(|entry| entry.id);
        meter.release(temporary);
        Ok(Self {
            matcher,
            entries,
            searches,
        })
    }

    pub fn get(&self, id: u32) -> Option<&Entry> {
        let index = self.entries.binary_search_by_key(&id, |entry| entry.id);
        index.ok().map(|index| &self.entries[index])
    }

    /// The id of a token as the file spells it. This is too slow for anything but loading.
    pub fn id_of(&self, token: &str) -> Option<u32> {
        let mut declared = self.matcher.get_added_tokens_decoder();
        declared.find_map(|(id, declared)| (declared.content == token).then_some(id))
    }

    /// The stage that runs before or after the normalizers, if it has tokens to find.
    pub fn stage(&self, is_normalized: bool) -> Option<impl Stage> {
        Some(Finder {
            matcher: &self.matcher,
            is_normalized,
            search: self.searches[usize::from(is_normalized)]?,
            context_bytes: 0,
        })
    }
}

struct Finder<'a> {
    matcher: &'a AddedVocabulary,
    is_normalized: bool,
    search: Search,
    /// Held text starts with a character that is already handled, since a token that must be a whole
    /// word depends on what comes before it.
    context_bytes: usize,
}

impl Stage for Finder<'_> {
    fn run(&mut self, text: &str, is_last: bool, next: &mut Next) -> Flow<usize> {
        // A token that starts before this is in sight, with the character after it.
        let mut settled = match is_last {
            true => text.len(),
            false => text.floor_char_boundary(text.len().saturating_sub(self.search.max_bytes + 1)),
        };
        let mut offset = std::mem::take(&mut self.context_bytes);
        while let Some(((start, end), id)) =
            (self.matcher).extract_next(text, offset, self.is_normalized, false)
        {
            if end > settled {
                settled = settled.min(start);
                break;
            }
            next.push(&text[offset..start], true)?;
            next.emit([id])?;
            offset = end;
        }
        let mut plain = &text[offset..settled.max(offset)];
        if self.search.strips_left && !is_last {
            plain = plain.trim_end();
        }
        next.push(plain, is_last)?;
        if is_last {
            return Ok(text.len());
        }
        let handled = offset + plain.len();
        let context_start = start_of_last_chars(&text[..handled], 1);
        self.context_bytes = handled - context_start;
        Ok(context_start)
    }
}
