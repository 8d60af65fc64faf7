//! What kernels need of a tokenizer.

use std::fmt::Debug;
use std::sync::Arc;

use crate::cancel::Cancel;
use crate::error::Result;
use crate::memory::Budget;

/// Turns texts into token ids and back. It pays for its own memory for as long as it lives.
///
/// Each method works on the calling thread, reserves from `budget` any working memory that grows with
/// its input, and takes time in proportion to its input.
pub trait Tokenizer: Debug + Send + Sync {
    /// Encodes one text, or one pair. It never pads.
    fn encode(
        &self,
        text: &str,
        pair: Option<&str>,
        options: EncodeOptions,
        budget: &Arc<Budget>,
        cancel: &Cancel,
    ) -> Result<Vec<Token>>;

    /// Reads a text once, for any number of pairs that have it on the same side.
    fn pair_with<'a>(
        &'a self,
        shared: &str,
        is_first: bool,
        options: EncodeOptions,
        budget: &'a Arc<Budget>,
        cancel: &'a Cancel,
    ) -> Result<PairEncoder<'a>>;

    /// Refuses an id that is not in the vocabulary.
    fn decode(
        &self,
        ids: &[u32],
        keeps_special_tokens: bool,
        budget: &Arc<Budget>,
        cancel: &Cancel,
    ) -> Result<String>;

    fn padding(&self) -> Padding;

    /// Roughly the memory that it holds.
    fn size_bytes(&self) -> u64;
}

/// Gives what [`Tokenizer::encode`] would, from the other text of a pair.
pub type PairEncoder<'a> = Box<dyn Fn(&str) -> Result<Vec<Token>> + Sync + 'a>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EncodeOptions {
    /// The most tokens to give, special ones included. A pair loses tokens from its longer text
    /// first.
    pub max_length: Option<usize>,
    pub adds_special_tokens: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Token {
    pub id: u32,
    pub type_id: u32,
}

/// How shorter texts are brought to the length of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Padding {
    pub token: Token,
    pub is_on_left: bool,
}
