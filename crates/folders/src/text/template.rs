//! The special tokens that a tokenizer's class puts around texts. transformers builds these from the
//! settings, and ignores what tokenizer.json says.

use serde_json::Value;
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{EncodeOptions, Tokenizer};
use tenside_onnx::ReadOptions;

use crate::settings::Settings;

/// Each token is given by its setting, and the text that it has without that.
pub(super) struct Template {
    start: (&'static str, &'static str),
    end: (&'static str, &'static str),
    /// How many end tokens lie between the texts of a pair.
    separators: usize,
    /// That of the second text and the last token.
    second_type_id: u32,
}

impl Template {
    pub(super) const BERT: Self = Self {
        start: ("cls_token", "[CLS]"),
        end: ("sep_token", "[SEP]"),
        separators: 1,
        second_type_id: 1,
    };
    pub(super) const ROBERTA: Self = Self {
        start: ("cls_token", "<s>"),
        end: ("sep_token", "</s>"),
        separators: 2,
        second_type_id: 0,
    };
    pub(super) const XLM_ROBERTA: Self = Self {
        start: ("bos_token", "<s>"),
        end: ("eos_token", "</s>"),
        ..Self::ROBERTA
    };

    /// Refuses a tokenizer that encodes a text or a pair in another way. The first of the `files` that
    /// names a token counts.
    pub(super) fn check(
        &self,
        tokenizer: &dyn Tokenizer,
        files: &[Settings],
        checks_type_ids: bool,
        options: &ReadOptions,
    ) -> Result<()> {
        let encode = |text, pair, adds_special_tokens| {
            let whole = EncodeOptions {
                max_length: None,
                adds_special_tokens,
            };
            let tokens = tokenizer.encode(text, pair, whole, options.budget, options.cancel)?;
            let tokens = tokens.iter();
            Ok(Vec::from_iter(
                tokens.map(|x| (x.id, x.type_id * u32::from(checks_type_ids))),
            ))
        };
        let [start, end] = [self.start, self.end].map(|(key, usual)| {
            let named = files.iter().find_map(|file| content(file.get(key)?));
            named.unwrap_or(usual)
        });
        let second_type_id = self.second_type_id * u32::from(checks_type_ids);
        let of_type = |text, type_id: u32| -> Result<Vec<_>> {
            let ids: Result<Vec<_>> = encode(text, None, false);
            Ok(ids?.into_iter().map(|(id, _)| (id, type_id)).collect())
        };
        // The start token stands in for the texts too.
        let single = [of_type(start, 0)?.repeat(2), of_type(end, 0)?].concat();
        let pair = [
            single.clone(),
            of_type(end, 0)?.repeat(self.separators - 1),
            of_type(start, second_type_id)?,
            of_type(end, second_type_id)?,
        ];
        ensure!(
            encode(start, None, true)? == single
                && encode(start, Some(start), true)? == pair.concat(),
            Unsupported,
            "\"post_processor\" puts other tokens around texts than the tokenizer's class does with its {:?} and {:?}; \
             to follow this file, set \"tokenizer_class\" to \"PreTrainedTokenizerFast\" in tokenizer_config.json",
            self.start.0,
            self.end.0
        );
        Ok(())
    }
}

/// A token is given as its text, or as an object that has its text.
pub(super) fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
