//! The kernels between texts and token ids. [Those on strings](super::JoinStrings) say what they have in
//! common.
//!
//! A text's tokens are a *row*: a string whose bytes are [`Token`](super::Token)s. So a batch takes no
//! more memory than its tokens, however their lengths differ. Every numeric output is a contiguous `i64`.

use std::sync::Arc;

use super::{EncodeOptions, Operand, Padding, Tokenizer};

/// Encodes vectors of texts, which have the rows' length.
#[derive(Debug)]
pub struct Tokenize {
    pub tokenizer: Arc<dyn Tokenizer>,
    pub texts: Operand,
    pub pairs: Option<Operand>,
    pub options: EncodeOptions,
    pub prompts: Arc<Prompts>,
    /// One string. If it is absent or empty, the default prompt is used.
    pub prompt_name: Option<Operand>,
    pub rows: Operand,
    /// How many tokens the longest row has.
    pub longest: Operand,
}

/// What a model puts before each text.
#[derive(Debug, Default)]
pub struct Prompts {
    pub default: String,
    pub by_name: Vec<(String, String)>,
}

/// Writes a vector of rows to matrices that are wide enough for all of them.
#[derive(Debug)]
pub struct PadTokens {
    pub rows: Operand,
    pub padding: Padding,
    pub ids: Operand,
    pub mask: Operand,
    pub type_ids: Operand,
}

/// Which texts go through a network together. Neither way needs padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grouping {
    /// Whether a group's texts may differ in length. They then lie end to end, in a batch of one.
    pub is_packed: bool,
    /// A group has at most this many tokens, unless it is one text.
    pub max_tokens: usize,
}

/// Sorts a vector of rows into groups.
#[derive(Debug)]
pub struct GroupTokens {
    pub rows: Operand,
    pub grouping: Grouping,
    /// As many strings as there are rows. The first `count` hold a group each, for [`UnpackGroup`].
    pub groups: Operand,
    /// `[rows, 2]`: each group's number of texts, and the length of its matrices' rows.
    pub sizes: Operand,
    pub count: Operand,
    /// Each row's index among the texts of all groups, in their order.
    pub places: Operand,
}

/// Writes one group's tokens, end to end, to outputs that have room for exactly those.
#[derive(Debug)]
pub struct UnpackGroup {
    pub group: Operand,
    pub ids: Operand,
    pub type_ids: Operand,
    /// Each token's index in its text.
    pub positions: Operand,
    /// Where each text starts among the tokens, and then where the last one ends.
    pub offsets: Operand,
}

/// Decodes integers along their last axis. The output has their other axes.
#[derive(Debug)]
pub struct Detokenize {
    pub tokenizer: Arc<dyn Tokenizer>,
    pub ids: Operand,
    pub keeps_special_tokens: bool,
    pub texts: Operand,
}
