//! Runs each normalizer on as much of a text as later characters cannot change.

use std::borrow::Cow;

use base64::Engine;
use serde_json::{Value, json};
use tenside_core::error::{Result, bail, ensure, error};
use tokenizers::normalizers::{BertNormalizer, ReplacePattern, Strip};
use tokenizers::pipeline::{Normalize, Normalizer as Library};
use unicode_segmentation::UnicodeSegmentation;

use crate::file::{excerpt, invalid};
use crate::stream::{Flow, MAX_UNBROKEN_BYTES, Next, Stage, start_of_last_chars};

/// The longest text that a normalizer may put in. SentencePiece's usual rules need 33 bytes.
const MAX_REPLACEMENT_BYTES: usize = 64;

pub enum Normalizer {
    /// `growth` is the most bytes that one byte becomes.
    Library {
        step: Box<Library>,
        reach: Reach,
        growth: usize,
    },
    Runs {
        pattern: Runs,
        replacement: String,
    },
    Prepend(String),
    Strip(Strip),
}

/// How much text a normalizer looks at together.
pub enum Reach {
    Character,
    Grapheme,
    /// A grapheme, or Korean letters that join once they are decomposed.
    Syllable,
    Literal(String),
}

/// A regular expression that matches runs of spaces. Common tokenizers use no others to normalize.
#[derive(Clone, Copy)]
pub struct Runs {
    is_member: fn(char) -> bool,
    matches_alone: fn(char) -> bool,
}

impl Runs {
    fn parse(regex: &str) -> Option<Self> {
        let is_member: fn(char) -> bool = match regex.starts_with(' ') {
            true => |c| c == ' ',
            false => char::is_whitespace,
        };
        let matches_alone: fn(char) -> bool = match regex {
            " +" | r"\s+" => |_| true,
            " {2,}" | r"\s{2,}" => |_| false,
            r"\s{2,}|[\n\r\t]" => |c| matches!(c, '\n' | '\r' | '\t'),
            _ => return None,
        };
        Some(Self {
            is_member,
            matches_alone,
        })
    }

    fn replace(self, mut text: &str, replacement: &str) -> String {
        let mut replaced = String::with_capacity(text.len());
        while let Some(start) = text.find(self.is_member) {
            let rest = text[start..].trim_start_matches(self.is_member);
            let run = &text[start..text.len() - rest.len()];
            let matches = run.chars().nth(1).is_some() || run.starts_with(self.matches_alone);
            replaced.push_str(&text[..start]);
            replaced.push_str(if matches { replacement } else { run });
            text = rest;
        }
        replaced + text
    }
}

/// Checks the file's normalizers before the library reads them. It swaps each regular expression
/// for a literal, and notes in `replaces` what each `Replace` really matches.
pub fn prepare(node: &mut Value, replaces: &mut Vec<Option<Runs>>) -> Result<()> {
    match node["type"].as_str() {
        Some("Sequence") => {
            let members = node["normalizers"].as_array_mut();
            for member in
                members.ok_or_else(|| invalid("normalizer", "a Sequence has no normalizers"))?
            {
                prepare(member, replaces)?;
            }
        }
        Some("Replace") => {
            let regex = &node["pattern"]["Regex"];
            let Some(regex) = regex.as_str().or(regex["pattern"].as_str()) else {
                replaces.push(None);
                return Ok(());
            };
            let Some(runs) = Runs::parse(regex) else {
                let regex = excerpt(regex);
                bail!(
                    Unsupported,
                    "the normalizer's regular expression {regex:?} is not supported"
                );
            };
            replaces.push(Some(runs));
            node["pattern"] = json!({"String": " "});
        }
        Some("Precompiled") => {
            let encoded = node["precompiled_charsmap"].as_str().unwrap_or_default();
            let charsmap = tokenizers::BASE64.decode(encoded);
            let charsmap = charsmap.map_err(|cause| invalid("precompiled_charsmap", cause))?;
            // The library allocates whatever size the map declares.
            check_replacement(longest_replacement(&charsmap)?)?;
        }
        _ => {}
    }
    Ok(())
}

/// A SentencePiece character map has a trie's size, the trie, and replacements that end in NUL.
fn longest_replacement(charsmap: &[u8]) -> Result<usize> {
    let replacements = charsmap.split_first_chunk().and_then(|(size, rest)| {
        let size = u32::from_le_bytes(*size) as usize / 4 * 4;
        rest.get(size..).filter(|_| size > 0)
    });
    let replacements = replacements.ok_or_else(|| invalid("precompiled_charsmap", "cut short"))?;
    let lengths = replacements.split(|&byte| byte == 0).map(<[u8]>::len);
    Ok(lengths.max().unwrap_or(0))
}

fn check_replacement(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_REPLACEMENT_BYTES,
        Unsupported,
        "a normalizer has a pattern or a replacement of {bytes} bytes, but the limit is {MAX_REPLACEMENT_BYTES}"
    );
    Ok(())
}

impl Normalizer {
    /// `replaces` comes from [`prepare`].
    pub fn list(steps: &[Library], replaces: Vec<Option<Runs>>) -> Result<Vec<Self>> {
        let mut replaces = replaces.into_iter();
        let mut list = Vec::new();
        for step in steps {
            let library = |step, reach, growth| Self::Library {
                step: Box::new(step),
                reach,
                growth,
            };
            let normalizer = match step {
                Library::Bert(bert) => {
                    // Cleaning may bring accents together, so the rest of the work cuts its result.
                    let clean = BertNormalizer::new(
                        bert.clean_text,
                        bert.handle_chinese_chars,
                        None,
                        false,
                    );
                    list.push(library(Library::Bert(clean), Reach::Character, 2));
                    let reach = match bert.strip_accents.unwrap_or(bert.lowercase) {
                        true => Reach::Grapheme,
                        false if bert.lowercase => Reach::Character,
                        false => continue,
                    };
                    let fold =
                        BertNormalizer::new(false, false, bert.strip_accents, bert.lowercase);
                    library(Library::Bert(fold), reach, 3)
                }
                Library::Replace(replace) => {
                    check_replacement(replace.content.len())?;
                    match (replaces.next().flatten(), replace.pattern()) {
                        (Some(pattern), _) => Self::Runs {
                            pattern,
                            replacement: replace.content.clone(),
                        },
                        (None, ReplacePattern::String(literal)) if !literal.is_empty() => {
                            check_replacement(literal.len())?;
                            let growth = replace.content.len().div_ceil(literal.len());
                            let reach = Reach::Literal(literal.clone());
                            library(Library::Replace(replace.clone()), reach, growth.max(1))
                        }
                        _ => bail!(Unsupported, "a normalizer replaces an empty pattern"),
                    }
                }
                Library::Precompiled(map) => {
                    let growth = longest_replacement(map.charsmap().unwrap_or_default())?;
                    library(
                        Library::Precompiled(map.clone()),
                        Reach::Grapheme,
                        growth.max(1),
                    )
                }
                Library::Prepend(prepend) => {
                    check_replacement(prepend.prepend.len())?;
                    Self::Prepend(prepend.prepend.clone())
                }
                Library::Strip(strip) => Self::Strip(*strip),
                Library::StripAccents(step) => {
                    library(Library::StripAccents(step.clone()), Reach::Character, 1)
                }
                Library::Lowercase(step) => library(Library::Lowercase(*step), Reach::Character, 2),
                Library::ByteLevel(step) => {
                    library(Library::ByteLevel(step.clone()), Reach::Character, 2)
                }
                Library::Nmt(step) => library(Library::Nmt(*step), Reach::Character, 1),
                Library::NFC(step) => library(Library::NFC(*step), Reach::Grapheme, 3),
                Library::NFD(step) => library(Library::NFD(*step), Reach::Grapheme, 3),
                Library::NFKC(step) => library(Library::NFKC(*step), Reach::Syllable, 11),
                Library::NFKD(step) => library(Library::NFKD(*step), Reach::Grapheme, 11),
                _ => bail!(
                    Unsupported,
                    "the tokenizer has an unknown kind of normalizer"
                ),
            };
            list.push(normalizer);
        }
        Ok(list)
    }

    /// Normalizes a whole piece.
    pub fn apply<'t>(&self, text: &'t str) -> tokenizers::Result<Cow<'t, str>> {
        match self {
            Self::Library { step, .. } => step.normalize(text),
            Self::Runs {
                pattern,
                replacement,
            } => Ok(pattern.replace(text, replacement).into()),
            Self::Prepend(_) if text.is_empty() => Ok(text.into()),
            Self::Prepend(prefix) => Ok(format!("{prefix}{text}").into()),
            Self::Strip(strip) => strip.normalize(text),
        }
    }

    pub fn stage(&self) -> impl Stage {
        Normalizing {
            normalizer: self,
            has_begun: false,
            peak_bytes: 0,
        }
    }
}

impl Reach {
    /// The last place where `text` can be cut, whatever follows it.
    fn last_cut(&self, text: &str) -> usize {
        let mut graphemes = text.grapheme_indices(true).rev();
        let cut = match self {
            Self::Character => return text.len(),
            Self::Grapheme => graphemes.next(),
            Self::Syllable => {
                graphemes.find(|(_, grapheme)| !grapheme.starts_with(may_join_syllable))
            }
            Self::Literal(literal) => {
                let matched = text.match_indices(literal.as_str()).last();
                let matched = matched.map_or(0, |(start, _)| start + literal.len());
                let unfinished = text.len().saturating_sub(literal.len() - 1);
                return matched.max(text.floor_char_boundary(unfinished));
            }
        };
        cut.map_or(0, |(start, _)| start)
    }
}

/// Whether a character is, or decomposes to, a Korean vowel or final consonant.
fn may_join_syllable(c: char) -> bool {
    matches!(
        c,
        '\u{1160}'..='\u{11FF}'
            | '\u{3133}'..='\u{3136}'
            | '\u{313A}'..='\u{313F}'
            | '\u{314F}'..='\u{3163}'
            | '\u{FFA0}'..='\u{FFDC}'
    )
}

struct Normalizing<'a> {
    normalizer: &'a Normalizer,
    /// Whether any of this piece has been passed on.
    has_begun: bool,
    peak_bytes: usize,
}

impl Stage for Normalizing<'_> {
    fn run(&mut self, text: &str, is_last: bool, next: &mut Next) -> Flow<usize> {
        let has_begun = self.has_begun;
        let (ready, handled, growth) = match self.normalizer {
            Normalizer::Prepend(prefix) => {
                self.has_begun = !is_last;
                if !has_begun && !text.is_empty() {
                    next.push(prefix, false)?;
                }
                next.push(text, is_last)?;
                return Ok(text.len());
            }
            Normalizer::Strip(strip) => {
                let rest = if strip.strip_left && !has_begun {
                    text.trim_start()
                } else {
                    text
                };
                let ready = if strip.strip_right {
                    rest.trim_end()
                } else {
                    rest
                };
                self.has_begun = !is_last && (has_begun || !ready.is_empty());
                next.push(ready, is_last)?;
                return Ok(text.len() - if is_last { 0 } else { rest.len() - ready.len() });
            }
            Normalizer::Library { reach, growth, .. } => {
                let cut = if is_last {
                    text.len()
                } else {
                    reach.last_cut(text)
                };
                (&text[..cut], cut, *growth)
            }
            Normalizer::Runs { replacement, .. } if is_last => {
                (text, text.len(), replacement.len().max(1))
            }
            Normalizer::Runs {
                pattern,
                replacement,
            } => {
                // Two characters of an unfinished run stand for all of it.
                let ready = text.trim_end_matches(pattern.is_member);
                let handled = ready.len().max(start_of_last_chars(text, 2));
                (ready, handled, replacement.len().max(1))
            }
        };
        // A string that doubles takes three times its length as it moves, and accents are sorted.
        (next.meter).raise(&mut self.peak_bytes, ready.len() * (3 * growth + 8))?;
        let normalized = (self.normalizer.apply(ready))
            .map_err(|cause| error!(InvalidData, "the text cannot be normalized: {cause}"))?;
        next.push(&normalized, is_last)?;
        Ok(handled)
    }

    fn max_held_bytes(&self) -> usize {
        match self.normalizer {
            Normalizer::Library { .. } => MAX_UNBROKEN_BYTES,
            _ => usize::MAX,
        }
    }
}
