//! Reads tokenizer.json, and makes a program of a tokenizer that is imported alone.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::Tokenizer;
use tenside_core::tensor::DType;
use tenside_formats::json::for_each_member;
use tenside_formats::{Charge, Root, in_file, json_text};
use tenside_graph::ops::{self, TokenizerRef};
use tenside_onnx::{Axis, Imported, Options, ReadOptions};
use tenside_text::{MAX_FILE_BYTES, Settings};

use super::template::content;
use crate::folder::read_whole;
use crate::program::{Parameter, Program};
use crate::settings::parse;

/// A model of this size has more than special tokens, and is not parsed to find that out.
const MAX_EMPTY_MODEL_BYTES: usize = 16 << 10;
/// The members that are checked before loading. All but the model are small.
const STEPS: [&str; 5] = [
    "added_tokens",
    "model",
    "normalizer",
    "post_processor",
    "pre_tokenizer",
];

/// The text of a tokenizer.json, whose steps can be changed before it is loaded.
pub(super) struct TokenizerJson {
    pub(super) path: PathBuf,
    text: String,
    /// Where the value of each of the [`STEPS`] is, if the file has it.
    places: [Option<Range<usize>>; STEPS.len()],
    charge: Charge,
}

impl TokenizerJson {
    pub(super) fn read(root: &dyn Root, path: &Path, options: &ReadOptions) -> Result<Self> {
        let read = || {
            let mut charge = Charge::new(options.budget);
            let bytes = read_whole(root, path, MAX_FILE_BYTES, &mut charge)?;
            let mark_len = bytes.len() - json_text(&bytes)?.len();
            let mut text = String::from_utf8(bytes).unwrap_or_default();
            text.drain(..mark_len);
            Ok(Self {
                path: path.into(),
                places: find_steps(&text, &mut charge)?,
                text,
                charge,
            })
        };
        in_file(path, read())
    }

    fn place_of(&self, step: &str) -> Option<Range<usize>> {
        self.places[STEPS.iter().position(|own| *own == step)?].clone()
    }

    /// Null if the file has no such step.
    pub(super) fn step(&mut self, name: &str) -> Result<Value> {
        let json = self.place_of(name).map_or("null", |at| &self.text[at]);
        in_file(&self.path, parse(json, &mut self.charge))
    }

    pub(super) fn set_step(&mut self, name: &str, value: &Value) -> Result<()> {
        let (place, json) = match self.place_of(name) {
            Some(place) => (place, value.to_string()),
            None => {
                let start = self.text.find('{').map_or(0, |brace| brace + 1);
                (start..start, format!("{name:?}:{value},"))
            }
        };
        self.charge
            .add_allocation(self.text.len() + 2 * json.len())?;
        let edited = [&self.text[..place.start], &json, &self.text[place.end..]].concat();
        let old = std::mem::replace(&mut self.text, edited);
        self.charge.free(old.into_bytes());
        self.places = find_steps(&self.text, &mut self.charge)?;
        Ok(())
    }

    /// transformers writes such a file, with no warning, from a folder that lacks its vocabulary.
    fn has_only_special_tokens(&mut self) -> Result<bool> {
        if (self.place_of("model")).is_none_or(|place| place.len() > MAX_EMPTY_MODEL_BYTES) {
            return Ok(false);
        }
        let added = self.step("added_tokens")?;
        let added = added.as_array().map_or(&[][..], Vec::as_slice);
        let special = added.iter().filter(|token| token["special"] == true);
        let special: HashSet<_> = special.filter_map(content).collect();
        let is_special = |token: Option<&str>| token.is_some_and(|token| special.contains(token));
        let has_no_words = match &self.step("model")?["vocab"] {
            Value::Object(ids) => ids.keys().all(|token| is_special(Some(token))),
            // Unigram lists pairs of a token and its score.
            Value::Array(pairs) => pairs.iter().all(|pair| is_special(pair[0].as_str())),
            _ => false,
        };
        Ok(has_no_words && added.iter().map(content).all(is_special))
    }

    pub(super) fn load(
        mut self,
        settings: &Settings,
        options: &ReadOptions,
    ) -> Result<Arc<dyn Tokenizer>> {
        ensure!(
            !self.has_only_special_tokens()?,
            InvalidFile,
            "{:?} has only special tokens, so it cannot tell words apart; it was probably saved from a \
             folder that lacked the vocabulary, so save it again from the Hub's model",
            self.path
        );
        let json = self.text.as_bytes();
        let loaded = tenside_text::load(json, settings, options.budget, options.cancel);
        in_file(&self.path, loaded)
    }
}

/// Refuses JSON that is not a tokenizer's.
fn find_steps(text: &str, charge: &mut Charge) -> Result<[Option<Range<usize>>; STEPS.len()]> {
    let mut places = [const { None }; STEPS.len()];
    let mut has_model = false;
    let mut kind = "";
    for_each_member(text, charge, |key, value, _| {
        match &*key {
            "model" => has_model = true,
            "model_type" | "architectures" => kind = ", but a model's config.json",
            "tokenizer_class" if kind.is_empty() => kind = ", but a tokenizer_config.json",
            _ => {}
        }
        if let Some(index) = STEPS.iter().position(|step| *step == key) {
            let start = value.as_ptr().addr() - text.as_ptr().addr();
            places[index] = Some(start..start + value.len());
        }
        Ok(())
    })?;
    ensure!(
        has_model,
        InvalidFile,
        "it is not a tokenizer{kind}; import a tokenizer.json, or a model's whole folder"
    );
    Ok(places)
}

/// A tokenizer that is imported alone.
pub(crate) struct TokenizerFile(Arc<dyn Tokenizer>);

impl TokenizerFile {
    pub(crate) fn read(root: &dyn Root, path: &Path, options: &ReadOptions) -> Result<Self> {
        let json = TokenizerJson::read(root, path, options)?;
        json.load(&Settings::default(), options).map(Self)
    }

    pub(crate) fn translate(self, options: &Options) -> Result<Imported> {
        let names = ["input_ids", "attention_mask", "token_type_ids"];
        let (mut program, parameters) = Program::new(&[Parameter::List("texts")])?;
        let tokenize = ops::Tokenize {
            tokenizer: TokenizerRef::Loaded(self.0),
            texts: parameters[0],
            pairs: None,
            max_length: None,
            adds_special_tokens: true,
            prompts: Arc::default(),
            prompt_name: None,
        };
        let step = program.new_step("tokenize");
        let pad = (program.graph).begin_tokenize(tokenize, false, names.len(), &step)?;
        let matrices = program.graph.add(pad, &names, &step)?.to_vec();
        for (name, matrix) in names.into_iter().zip(matrices) {
            program.add_result(name, matrix, DType::I64, &[Axis::Any]);
        }
        program.finish(options)
    }
}
