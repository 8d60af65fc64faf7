//! Turns tokens back into text with the library's decoders, within bounds on time and memory.

use tenside_core::error::{Result, bail, ensure, error};
use tokenizers::decoders::{Decode, Decoder};
use tokenizers::normalizers::ReplacePattern;

use crate::meter::Meter;

/// A decoder takes all the tokens at once, and cannot be cancelled.
pub const MAX_IDS: usize = 1 << 18;
const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_GROWTH: usize = 16;
/// Three lists of strings, one of which doubles, and each string's smallest allocation.
const BYTES_PER_TOKEN: usize = 128;

/// The memory that decoding takes for each byte of its tokens.
pub fn bytes_per_byte(decoder: Option<&Decoder>) -> Result<usize> {
    let (growth, scratch) = decoder.map_or(Ok((1, 2)), growth_and_scratch)?;
    Ok(growth * scratch)
}

/// The most bytes that one byte becomes, and the memory taken for each of those.
fn growth_and_scratch(decoder: &Decoder) -> Result<(usize, usize)> {
    let (growth, scratch) = match decoder {
        Decoder::Sequence(members) => {
            let mut total = (1usize, 2);
            for member in members {
                let (growth, scratch) = growth_and_scratch(member)?;
                total = (total.0.saturating_mul(growth), total.1.max(scratch));
            }
            total
        }
        // It lists each match, and each gap between matches.
        Decoder::Replace(replace) => match replace.pattern() {
            ReplacePattern::String(literal) if !literal.is_empty() => {
                (replace.content().len().div_ceil(literal.len()).max(1), 96)
            }
            _ => bail!(Unsupported, "a decoder replaces an empty pattern"),
        },
        Decoder::Strip(_) => (1, 16),
        // These may put in a space, or a replacement character for a byte.
        Decoder::BPE(_) | Decoder::ByteLevel(_) | Decoder::CTC(_) | Decoder::WordPiece(_) => (2, 6),
        _ => (1, 6),
    };
    ensure!(
        growth <= MAX_GROWTH,
        Unsupported,
        "the tokenizer's decoders can make a text more than {MAX_GROWTH} times as long"
    );
    Ok((growth, scratch))
}

pub fn decode(decoder: Option<&Decoder>, tokens: &[&str], meter: &mut Meter) -> Result<String> {
    let text_bytes: usize = tokens.iter().map(|token| token.len()).sum();
    ensure!(
        text_bytes <= MAX_TEXT_BYTES,
        LimitExceeded,
        "the tokens to decode have {text_bytes} bytes, but the limit is {MAX_TEXT_BYTES}"
    );
    meter.charge(BYTES_PER_TOKEN * tokens.len() + bytes_per_byte(decoder)? * text_bytes)?;
    match decoder {
        // One of the library's decoders panics on an empty list.
        Some(decoder) if !tokens.is_empty() => decoder
            .decode(tokens.iter().map(|&token| token.to_owned()).collect())
            .map_err(|cause| error!(InvalidData, "the tokens cannot be decoded: {cause}")),
        _ => Ok(tokens.join(" ")),
    }
}
