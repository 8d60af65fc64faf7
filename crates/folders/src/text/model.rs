//! The program that takes texts through a tokenizer, a network, and the modules after it.

use std::sync::Arc;

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{EncodeOptions, Prompts};
use tenside_core::tensor::DType;
use tenside_formats::{Charge, in_file};
use tenside_graph::ops::{self, TokenizerRef};
use tenside_graph::{TextLoop, Value, ValueName};
use tenside_onnx::{Axis, Imported, Options};

use super::checkpoint::Checkpoint;
use super::modules::{Head, ModelSettings, Modules, TransformerSettings};
use super::network::{Feed, Network, Positions, Source};
use super::pooling::{Mode, Tokens};
use super::tokenizer_config::FolderTokenizer;
use crate::folder::Folder;
use crate::onnx_file::HOW_TO_IMPORT_RAW;
use crate::program::{Parameter, Program, Step, fixed};
use crate::settings::Settings;

/// A folder with any of these is meant to take texts.
const TEXT_FILES: [&str; 4] = [
    "modules.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
];
const MAX_WIDTH: usize = 1 << 24;
/// That of PyTorch's `normalize`.
const NORMALIZE_EPS: f64 = 1e-12;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    Embed,
    Classify,
    /// It is a cross-encoder, which scores each text against a query.
    Rerank,
}

pub(crate) struct TextModel {
    task: Task,
    tokenizer: FolderTokenizer,
    prompts: Prompts,
    max_length: Option<usize>,
    positions: Positions,
    /// Whether even an empty text has a token, which packed texts need.
    has_special_tokens: bool,
    network: Network,
    /// The length of the last axis of the network's output.
    network_width: usize,
    /// Empty if the network gives a row for each text.
    pooling: Vec<Mode>,
    heads: Vec<Head>,
    /// That of the last head's result.
    width: usize,
    max_width: Option<usize>,
    _charge: Charge,
}

impl TextModel {
    /// A checkpoint with no ONNX file counts too, so that the error says what else it needs.
    pub(crate) fn is_in(folder: &Folder) -> Result<bool> {
        let has_checkpoint = Checkpoint::is_in(folder) || folder.has("pytorch_model.bin");
        Ok(TEXT_FILES.iter().any(|name| folder.has(name))
            || (folder.has("config.json") && has_checkpoint && !folder.has_onnx_file()?))
    }

    /// Reads the settings first, and the network's weights last.
    pub(crate) fn read(top: &Folder) -> Result<Self> {
        let mut charge = Charge::new(top.options.budget);
        let settings = ModelSettings::read(top, &mut charge)?;
        let modules = (top.has("modules.json").then(|| Modules::read(top))).transpose()?;
        let subfolder = (modules.as_ref().map(|all| all.transformer_folder(top))).transpose()?;
        let folder = subfolder.as_ref().and_then(Option::as_ref).unwrap_or(top);
        check_files(top, folder)?;
        let config = folder.settings_file("config.json")?;
        let config = config.settings()?;
        let source = Source::choose(top, folder, config)?;
        let (transformer, task) = match &modules {
            Some(modules) => {
                let transformer = TransformerSettings::read(folder)?;
                modules.check_end(transformer.classifies)?;
                let is_reranker = settings.is_cross_encoder || transformer.classifies;
                (
                    transformer,
                    if is_reranker {
                        Task::Rerank
                    } else {
                        Task::Embed
                    },
                )
            }
            None => {
                let task = task_of(config, settings.is_cross_encoder)?;
                let transformer = TransformerSettings {
                    classifies: task != Task::Embed,
                    ..TransformerSettings::default()
                };
                (transformer, task)
            }
        };

        let has_prompts = !settings.prompts.by_name.is_empty();
        let (pooling, said_width) = match (&modules, &source) {
            (_, Source::OnnxFile) if transformer.classifies => {
                (Vec::new(), Some(label_count(config)?))
            }
            _ if transformer.classifies => (vec![Mode::First], None),
            (Some(modules), _) => modules.pooling(top, has_prompts)?,
            (None, _) => (vec![Mode::Mean], None),
        };
        let network_width = match (&source, said_width) {
            (Source::Checkpoint(bert, _), _) => bert.width,
            (Source::OnnxFile, Some(width)) => width,
            (Source::OnnxFile, None) => hidden_size(config)?,
        };
        let positions = Positions::from_config(config)?;
        let tokenizer = FolderTokenizer::read(folder, config, transformer.lowers_case)?;
        let limits = [
            transformer.max_length.or(tokenizer.max_length),
            positions.max_length,
        ];
        let max_length = limits.into_iter().flatten().min();
        let special_tokens = special_token_count(&tokenizer, task, folder)?;
        ensure!(
            max_length.is_none_or(|length| length > special_tokens),
            InvalidFile,
            "{:?} limits a text to {} tokens, which leaves no room beside {special_tokens} special ones",
            folder.path,
            max_length.unwrap_or_default()
        );

        let pooled_width = network_width * pooling.len().max(1);
        let (heads, width) = match (&source, &modules) {
            (Source::Checkpoint(bert, checkpoint), _) if transformer.classifies => {
                let labels = label_count(config)?;
                (
                    vec![Head::Layers(bert.classifier(checkpoint, labels)?)],
                    labels,
                )
            }
            (_, Some(modules)) => modules.heads(top, pooled_width, settings.is_cross_encoder)?,
            (_, None) => (Vec::new(), pooled_width),
        };
        let network = match source {
            Source::Checkpoint(bert, checkpoint) => Network::Built(bert.encoder(&checkpoint)?),
            Source::OnnxFile => Network::read_onnx(top, transformer.classifies)?,
        };
        Ok(Self {
            task,
            tokenizer,
            prompts: settings.prompts,
            max_length,
            positions,
            has_special_tokens: special_tokens > 0,
            network,
            network_width,
            pooling,
            heads,
            width,
            max_width: settings.max_width.filter(|_| task == Task::Embed),
            _charge: charge,
        })
    }

    pub(crate) fn translate(mut self, options: &Options) -> Result<Imported> {
        let device = options.device;
        let (mut program, rows) = self.begin_program()?;
        let mut grouping = self.network.grouping(device);
        grouping.is_packed &= self.has_special_tokens;
        let feed = Feed {
            positions: self.positions,
            gives_type_ids: self.tokenizer.gives_type_ids,
            is_packed: grouping.is_packed,
        };
        let keeps_texts_apart = matches!(self.network, Network::Built(_));
        let weight_bytes = self.network.weight_bytes();
        let rank = if self.pooling.is_empty() { 2 } else { 3 };
        let mut network = self.network.translate(rank, self.network_width, options)?;
        let over_groups = program.new_step("group");
        program.number_steps_of(&mut network);
        let pooling = program.new_step("pool");

        let pooled_shape = [Axis::Fixed(self.network_width * self.pooling.len().max(1))];
        let mut step = Step::new(&mut program.graph, &over_groups);
        let each = TextLoop {
            rows,
            grouping,
            keeps_texts_apart,
            if_empty: step.empty(DType::F32, &pooled_shape)?,
        };
        let mut vectors = (program.graph).map_text_groups(each, &over_groups, |graph, group| {
            let vectors = feed.run(graph, &over_groups, network, group)?;
            let tokens = Tokens {
                vectors,
                width: self.network_width,
                group,
                may_be_empty: !self.has_special_tokens,
                device,
            };
            match self.pooling.is_empty() {
                true => Ok(vectors),
                false => tokens.pool(&mut Step::new(graph, &pooling), &self.pooling),
            }
        })?;
        (program.graph.value_names).push(ValueName::of_tensor("pool", vectors));
        for head in self.heads {
            vectors = add_head(&mut program, head, vectors, weight_bytes, options)?;
        }

        let width = self.width.min(self.max_width.unwrap_or(usize::MAX));
        if width < self.width {
            let mut step = program.step("truncate");
            let input = step.slice(vectors, 1, None, Some(fixed(width)))?;
            vectors = step.add(ops::Copy {
                input,
                unless_contiguous: true,
            })?;
        }
        let (name, shape) = match self.task {
            Task::Embed => ("embeddings", vec![Axis::Fixed(width)]),
            Task::Classify => ("logits", vec![Axis::Fixed(width)]),
            Task::Rerank if width > 1 => ("scores", vec![Axis::Fixed(width)]),
            Task::Rerank => {
                let input = vectors;
                let axes = vec![1];
                vectors = program.step("squeeze").add(ops::Squeeze { input, axes })?;
                ("scores", Vec::new())
            }
        };
        program.add_result(name, vectors, DType::F32, &shape);
        program.finish(options)
    }

    /// The signature, and the step that gives each text's row of tokens.
    fn begin_program(&mut self) -> Result<(Program, Value)> {
        let takes_query = self.task == Task::Rerank;
        let has_prompts = !self.prompts.by_name.is_empty();
        let parameters = [
            takes_query.then_some(Parameter::Single("query")),
            Some(Parameter::List("texts")),
            has_prompts.then_some(Parameter::Optional("prompt_name")),
        ];
        let parameters: Vec<_> = parameters.into_iter().flatten().collect();
        let (mut program, values) = Program::new(&parameters)?;
        let tokenize = ops::Tokenize {
            tokenizer: TokenizerRef::Loaded(self.tokenizer.tokenizer.clone()),
            texts: values[0],
            pairs: takes_query.then(|| values[1]),
            max_length: self.max_length.map(fixed),
            adds_special_tokens: true,
            prompts: Arc::new(std::mem::take(&mut self.prompts)),
            prompt_name: values.last().copied().filter(|_| has_prompts),
        };
        let step = program.new_step("tokenize");
        let [rows, _] = program.graph.add_with_results(tokenize, &step)?;
        Ok((program, rows))
    }
}

/// `weight_bytes` are the network's.
fn add_head(
    program: &mut Program,
    head: Head,
    input: Value,
    weight_bytes: usize,
    options: &Options,
) -> Result<Value> {
    match head {
        Head::Layers(built) => {
            let mut layers = tenside_onnx::translate_part(built.model, weight_bytes, options)?;
            program.number_steps_of(&mut layers);
            Ok(program.graph.append(layers.graph, &[input])?[0])
        }
        Head::Normalize => program.step("normalize").add(ops::Normalize {
            input,
            axis: -1,
            p: 2.0,
            eps: NORMALIZE_EPS,
        }),
    }
}

/// `folder` is the one with the network's config.
fn check_files(top: &Folder, folder: &Folder) -> Result<()> {
    const ADAPTER: &str = "adapter_config.json";
    ensure!(
        !folder.has(ADAPTER),
        Unsupported,
        "{:?}: adapters are not supported; merge it into its model with PEFT's merge_and_unload(), \
         and save that",
        folder.path.join(ADAPTER)
    );
    ensure!(
        folder.has("config.json"),
        FileNotFound,
        "{:?} has no config.json; download it, or import {} itself",
        folder.path,
        if top.has_onnx_file()? {
            "the ONNX file"
        } else {
            "tokenizer.json"
        }
    );
    Ok(())
}

/// What a folder with no modules is for.
fn task_of(config: Settings, is_cross_encoder: bool) -> Result<Task> {
    const KEY: &str = "architectures";
    let first = config.list(KEY)?.and_then(|names| names.first()?.as_str());
    let name = first.unwrap_or("Model");
    if name.ends_with("ForSequenceClassification") {
        let marks = [
            "sentence_transformers",
            "sbert_ce_default_activation_function",
        ];
        let is_marked = is_cross_encoder || marks.iter().any(|key| config.is_set(key));
        let scores_single_texts = config.text("problem_type")? == Some("regression");
        return Ok(
            match is_marked || (label_count(config)? == 1 && !scores_single_texts) {
                true => Task::Rerank,
                false => Task::Classify,
            },
        );
    }
    // A head for pre-training is of no use afterwards. Any other is what the model is for.
    let encoders = ["Model", "ForMaskedLM", "ForPreTraining"];
    if is_cross_encoder
        || name.ends_with("LMHeadModel")
        || !encoders.iter().any(|ending| name.ends_with(ending))
    {
        let cause = format_args!(
            "a folder must be an encoder or a sequence classifier; {HOW_TO_IMPORT_RAW}"
        );
        return Err(config.unsupported(KEY, cause));
    }
    Ok(Task::Embed)
}

fn label_count(config: Settings) -> Result<usize> {
    let named = config.object("id2label")?.members().count();
    let said = config.whole("num_labels", 1..=MAX_WIDTH)?;
    Ok(said.or((named > 0).then_some(named)).unwrap_or(2))
}

fn hidden_size(config: Settings) -> Result<usize> {
    let keys = ["hidden_size", "dim", "d_model", "n_embd"];
    for key in keys {
        if let Some(size) = config.whole(key, 1..=MAX_WIDTH)? {
            return Ok(size);
        }
    }
    let cause = format_args!("an encoder needs it; {HOW_TO_IMPORT_RAW}");
    Err(config.unsupported(keys[0], cause))
}

fn special_token_count(tokenizer: &FolderTokenizer, task: Task, folder: &Folder) -> Result<usize> {
    let whole = EncodeOptions {
        max_length: None,
        adds_special_tokens: true,
    };
    let pair = (task == Task::Rerank).then_some("");
    let options = folder.options;
    let tokens = (tokenizer.tokenizer).encode("", pair, whole, options.budget, options.cancel);
    Ok(in_file(&folder.path, tokens)?.len())
}
