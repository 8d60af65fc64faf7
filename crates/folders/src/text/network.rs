//! The network of a model for texts, built from safetensors or read from an ONNX file, and how a group
//! of texts is given to it.
//!
//! No text is padded. On the CPU a built network takes a group's texts end to end. An ONNX file, and any
//! network on a GPU, takes groups of texts of equal length. An ONNX file with a fixed batch of 1, or one
//! that quantises its activations as it runs, takes one text at a time.

use tenside_core::error::{Reason, Result};
use tenside_core::kernel::{BinaryFn, Grouping, Provenance};
use tenside_core::tensor::{DType, Device};
use tenside_formats::{Quoted, first_few, in_file};
use tenside_graph::ops::{self, Op, Term};
use tenside_graph::{Dim, Graph, TextGroup, Value};
use tenside_onnx::model::{Dimension, ValueType};
use tenside_onnx::{Axis, Imported, Options};

use super::bert::Bert;
use super::checkpoint::Checkpoint;
use super::layers::Built;
use super::tokenizer_config::MAX_LENGTH;
use crate::folder::Folder;
use crate::onnx_file::{HOW_TO_EXPORT, OnnxFile, unfit_network};
use crate::program::{Step, int};
use crate::settings::Settings;

/// How many tokens go through the network together, unless one text has more.
const MAX_GROUP_TOKENS: usize = 1024;
const INPUTS: [&str; 4] = [
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "position_ids",
];
const TOKEN_OUTPUTS: [&str; 2] = ["last_hidden_state", "token_embeddings"];
/// The models that number positions as RoBERTa does, from the padding token's id plus one.
const ROBERTA_POSITIONS: [&str; 7] = [
    "camembert",
    "data2vec-text",
    "longformer",
    "mpnet",
    "roberta",
    "xlm-roberta",
    "xlm-roberta-xl",
];

/// How a model numbers a text's tokens.
#[derive(Clone, Copy)]
pub(super) struct Positions {
    /// The padding token's id, if positions start after it.
    after_padding: Option<usize>,
    /// The most tokens that have a position.
    pub(super) max_length: Option<usize>,
}

impl Positions {
    pub(super) fn from_config(config: Settings) -> Result<Self> {
        const KEY: &str = "max_position_embeddings";
        let model_type = config.text("model_type")?.unwrap_or_default();
        let after_padding = match ROBERTA_POSITIONS.contains(&model_type) {
            true => Some(config.whole("pad_token_id", 0..=MAX_LENGTH)?.unwrap_or(1)),
            false => None,
        };
        let first = after_padding.map_or(0, |id| id + 1);
        let rows = match config.get(KEY) {
            Some(unlimited) if unlimited == -1 => None,
            Some(_) => config.whole(KEY, first + 1..=MAX_LENGTH)?,
            None if model_type == "bert" || after_padding.is_some() => Some(512),
            None => config.whole("n_positions", 1..=MAX_LENGTH)?,
        };
        Ok(Self {
            after_padding,
            max_length: rows.map(|rows| rows.saturating_sub(first)),
        })
    }

    /// RoBERTa gives a padding token inside a text the padding's position, and does not count it.
    fn of(self, step: &mut Step, group: TextGroup) -> Result<Value> {
        let Some(padding) = self.after_padding else {
            return Ok(group.positions);
        };
        let counts = step.add(ops::Compare {
            function: BinaryFn::NotEqual,
            a: Term::Value(group.ids),
            b: int(padding),
            swapped: false,
        })?;
        let counts = step.convert(counts, DType::I64)?;
        let so_far = step.add(ops::CumulativeSum {
            input: counts,
            axis: 1,
        })?;
        // A row of packed texts also has the tokens of the earlier ones.
        let row_len = step.size_of(counts, 1)?;
        let places = step.arange(Dim::Size(row_len))?;
        let of_earlier_texts = ops::TakeAlongAxis {
            input: step.combine(BinaryFn::Subtract, so_far, counts)?,
            indices: step.combine(BinaryFn::Subtract, places, group.positions)?,
            axis: 1,
        };
        let of_earlier_texts = step.add(of_earlier_texts)?;
        let in_text = step.combine(BinaryFn::Subtract, so_far, of_earlier_texts)?;
        let in_text = step.combine(BinaryFn::Multiply, in_text, counts)?;
        step.arithmetic(BinaryFn::Add, in_text, int(padding))
    }
}

/// Where the network will come from. Nothing large has been read yet.
pub(super) enum Source<'a> {
    Checkpoint(Bert, Box<Checkpoint<'a>>),
    OnnxFile,
}

impl<'a> Source<'a> {
    /// `module` has the config and the checkpoint, and `top` any ONNX file. A checkpoint is preferred,
    /// since texts can then be packed.
    pub(super) fn choose(top: &Folder, module: &Folder<'a>, config: Settings) -> Result<Self> {
        match Bert::from_config(config) {
            Ok(bert) if Checkpoint::is_in(module) || !top.has_onnx_file()? => {
                Ok(Self::Checkpoint(bert, Box::new(Checkpoint::open(module)?)))
            }
            Ok(_) => Ok(Self::OnnxFile),
            Err(error) if error.reason != Reason::Unsupported => Err(error),
            Err(_) if top.has_onnx_file()? => Ok(Self::OnnxFile),
            Err(mut error) => {
                error.message = format!("{}; {HOW_TO_EXPORT}", error.message);
                Err(error)
            }
        }
    }
}

pub(super) enum Network {
    Built(Built),
    File {
        file: OnnxFile,
        takes_one_text: bool,
    },
}

impl Network {
    /// Keeps one output: the logits, or else the tokens' vectors.
    pub(super) fn read_onnx(top: &Folder, wants_logits: bool) -> Result<Self> {
        let mut file = OnnxFile::read(top.root, &top.path, top.options)?;
        let takes_one_text = !check_inputs(&mut file, top)? || file.mixes_items();
        let wanted = match wants_logits {
            true => &["logits"][..],
            false => &TOKEN_OUTPUTS,
        };
        let outputs = &mut file.model.graph.outputs;
        let is_wanted = |name: &str| wanted.contains(&name);
        let Some(index) = outputs.iter().position(|output| is_wanted(&output.name)) else {
            let names = first_few(outputs.iter().map(|output| &output.name));
            let cause = format_args!("has no output {:?}, only [{names}]", wanted[0]);
            return Err(unfit_network(&top.path, cause));
        };
        *outputs = vec![outputs.swap_remove(index)];
        Ok(Self::File {
            file,
            takes_one_text,
        })
    }

    pub(super) fn weight_bytes(&self) -> usize {
        match self {
            Self::Built(built) => built.weight_bytes,
            Self::File { file, .. } => {
                let weights = file.model.graph.initializers.iter();
                let tensors = weights.filter_map(|(_, constant)| constant.tensor.as_ref());
                tensors.map(|tensor| tensor.size_bytes()).sum()
            }
        }
    }

    pub(super) fn grouping(&self, device: Device) -> Grouping {
        Grouping {
            is_packed: matches!(self, Self::Built(_)) && device == Device::Cpu,
            max_tokens: match self {
                Self::File {
                    takes_one_text: true,
                    ..
                } => 1,
                _ => MAX_GROUP_TOKENS,
            },
        }
    }

    /// The output must have `rank` axes, and the last must be of this length.
    pub(super) fn translate(
        self,
        rank: usize,
        width: usize,
        options: &Options,
    ) -> Result<Imported> {
        let file = match self {
            Self::Built(built) => return tenside_onnx::translate(built.model, options),
            Self::File { file, .. } => file,
        };
        let network = in_file(&file.path, tenside_onnx::translate(file.model, options))?;
        let result = &network.result_types[0];
        let differs = matches!(result.shape.last(), Some(Axis::Fixed(len)) if *len != width);
        if result.shape.len() != rank || differs || !result.dtype.is_float() {
            let cause = format_args!(
                "does not give {} as floats with {rank} axes, the last of {width}, as the folder's \
                 settings call for",
                Quoted(&network.graph.outputs[0].name)
            );
            return Err(unfit_network(&file.path, cause));
        }
        Ok(network)
    }
}

/// Gives whether the network takes more than one text.
fn check_inputs(file: &mut OnnxFile, folder: &Folder) -> Result<bool> {
    let mut takes_batches = true;
    let inputs = file.parameters_mut();
    if !inputs.iter().any(|input| input.name == INPUTS[0]) {
        let cause = format_args!("has no input {:?}", INPUTS[0]);
        return Err(unfit_network(&folder.path, cause));
    }
    for input in inputs {
        let name = Quoted(&input.name);
        let shape = match &input.value_type {
            ValueType::Tensor {
                shape: Some(shape), ..
            } if INPUTS.contains(&input.name.as_str()) => &shape[..],
            _ => &[],
        };
        let cause = match shape {
            [_, Dimension::Fixed(len)] => format!("takes only texts of {len} tokens in {name}"),
            [Dimension::Fixed(1), _] => {
                takes_batches = false;
                continue;
            }
            [Dimension::Fixed(len), _] => format!("takes only batches of {len} texts in {name}"),
            [_, _] => continue,
            _ => format!("has the input {name}, which a tokenizer does not give"),
        };
        return Err(unfit_network(&folder.path, cause));
    }
    Ok(takes_batches)
}

/// What a network's inputs are made from, besides a group.
#[derive(Clone, Copy)]
pub(super) struct Feed {
    pub(super) positions: Positions,
    pub(super) gives_type_ids: bool,
    pub(super) is_packed: bool,
}

impl Feed {
    /// Appends the network, and gives its output as `f32`.
    pub(super) fn run(
        self,
        graph: &mut Graph,
        provenance: &Provenance,
        network: Imported,
        group: TextGroup,
    ) -> Result<Value> {
        let mut step = Step::new(graph, provenance);
        let mut arguments = Vec::new();
        for (input, declared) in network.graph.inputs.iter().zip(&network.parameter_types) {
            let numbers = match network.graph.name_of(input.value) {
                "attention_mask" => step.full_like(group.ids, 1)?,
                "token_type_ids" if self.gives_type_ids => group.type_ids,
                "token_type_ids" => step.full_like(group.ids, 0)?,
                "position_ids" => self.positions.of(&mut step, group)?,
                _ => group.ids,
            };
            arguments.push(match declared.dtype {
                DType::I64 => numbers,
                dtype => step.convert(numbers, dtype)?,
            });
        }
        let first_node = graph.nodes().len();
        let output = graph.append(network.graph, &arguments)?[0];
        for index in first_node..graph.nodes().len() {
            if let Op::Attention(attention) = graph.op_mut(index)
                && self.is_packed
            {
                attention.segments = Some(group.offsets);
            }
        }
        match network.result_types[0].dtype {
            DType::F32 => Ok(output),
            _ => Step::new(graph, provenance).convert(output, DType::F32),
        }
    }
}
