//! Builds the ops on texts and pictures from their messages.

use std::sync::Arc;

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::PictureFilter;
use tenside_graph::Dim;
use tenside_graph::ops::{self, FitMode, Op, TokenizerRef};

use super::GraphBuilder;
use super::fields::choice;
use crate::proto::{self, ImageFilter, ImageFit};

impl GraphBuilder {
    pub(super) fn tokenize(&mut self, m: proto::Tokenize, outputs: usize) -> Result<Op> {
        let tokenize = ops::Tokenize {
            tokenizer: TokenizerRef::Named(m.tokenizer.into()),
            texts: self.operand(m.texts)?,
            pairs: self.optional(m.pairs),
            max_length: self.optional_dim("max_length", m.max_length, m.dynamic_max_length)?,
            adds_special_tokens: !m.omit_special_tokens,
            prompts: Arc::default(),
            prompt_name: None,
        };
        ensure!(
            tokenize.max_length.is_some() || !m.pad_to_max_length,
            InvalidAttribute,
            "`pad_to_max_length` needs a `max_length`"
        );
        (self.graph).begin_tokenize(tokenize, m.pad_to_max_length, outputs, &self.provenance)
    }

    pub(super) fn detokenize(&mut self, m: proto::Detokenize) -> Result<Op> {
        Ok(Op::from(ops::Detokenize {
            tokenizer: TokenizerRef::Named(m.tokenizer.into()),
            ids: self.operand(m.ids)?,
            keeps_special_tokens: m.keep_special_tokens,
        }))
    }

    pub(super) fn decode_image(&mut self, m: proto::Unary) -> Result<Op> {
        let file = self.operand(m.input)?;
        self.graph.begin_decode_image(file, &self.provenance)
    }

    pub(super) fn decode_images(&mut self, m: proto::DecodeImages, outputs: usize) -> Result<Op> {
        let fill = u8::try_from(m.fill);
        Ok(Op::from(ops::FitPictures {
            files: self.operand(m.input)?,
            size: self.dims("size", m.size, m.dynamic_size)?,
            mode: match choice(m.fit, "image fit")? {
                ImageFit::Unspecified | ImageFit::Stretch => FitMode::Stretch,
                ImageFit::Crop => FitMode::Crop,
                ImageFit::Letterbox => FitMode::Letterbox,
            },
            resize_to: m.resize_to.into_iter().map(Dim::Fixed).collect(),
            filter: match choice(m.filter, "image filter")? {
                ImageFilter::Nearest => PictureFilter::Nearest,
                ImageFilter::Unspecified | ImageFilter::Bilinear => PictureFilter::Bilinear,
                ImageFilter::Bicubic => PictureFilter::Bicubic,
                ImageFilter::Lanczos => PictureFilter::Lanczos,
            },
            fill: fill.map_err(|_| error!(InvalidAttribute, "`fill` must be from 0 to 255"))?,
            result_count: outputs,
        }))
    }
}
