//! Builds BERT, RoBERTa and XLM-RoBERTa from config.json and a checkpoint.

use tenside_core::error::Result;
use tenside_onnx::model::{Attribute, Dimension};

use super::checkpoint::Checkpoint;
use super::layers::{Activation, Built, INT64, Layers};
use crate::settings::Settings;

const MAX_LAYERS: usize = 1 << 10;
/// For every other size.
const MAX_SIZE: usize = 1 << 24;

pub(super) struct Bert {
    is_roberta: bool,
    pub(super) width: usize,
    inner_width: usize,
    layer_count: usize,
    heads: usize,
    words: usize,
    positions: usize,
    token_types: usize,
    activation: Activation,
    eps: f32,
}

impl Bert {
    /// The error is `Unsupported` if the model is of a kind that only an ONNX file can describe.
    pub(super) fn from_config(config: Settings) -> Result<Self> {
        let is_roberta = match config.text("model_type")? {
            Some("bert") => false,
            Some("roberta" | "xlm-roberta") => true,
            _ => {
                let cause = "only bert, roberta and xlm-roberta are built from safetensors";
                return Err(config.unsupported("model_type", cause));
            }
        };
        config.refuse_if_set(&["auto_map"], "a model's own code is never run")?;
        let others = [
            "add_cross_attention",
            "adapters",
            "is_causal",
            "is_decoder",
            "pruned_heads",
            "quantization_config",
        ];
        config.refuse_if_set(&others, "that is not supported")?;
        config.only_supports("position_embedding_type", "absolute")?;
        config.only_supports("transformers_weights", "model.safetensors")?;

        let size =
            |key, default| (config.whole(key, 1..=MAX_SIZE)).map(|own| own.unwrap_or(default));
        let usual_words = match config.text("model_type")? {
            Some("roberta") => 50265,
            _ => 30522,
        };
        let bert = Self {
            is_roberta,
            width: size("hidden_size", 768)?,
            inner_width: size("intermediate_size", 3072)?,
            layer_count: (config.whole("num_hidden_layers", 0..=MAX_LAYERS)?).unwrap_or(12),
            heads: size("num_attention_heads", 12)?,
            words: size("vocab_size", usual_words)?,
            positions: size("max_position_embeddings", 512)?,
            token_types: size("type_vocab_size", 2)?,
            activation: activation(config)?,
            eps: config.number("layer_norm_eps")?.unwrap_or(1e-12) as f32,
        };
        if !bert.width.is_multiple_of(bert.heads) {
            let cause = format_args!("it must divide the hidden size, {}", bert.width);
            return Err(config.invalid("num_attention_heads", cause));
        }
        if bert.eps < 0.0 {
            return Err(config.invalid("layer_norm_eps", "it must not be negative"));
        }
        Ok(bert)
    }

    /// A checkpoint with a head has the encoder's tensors under the model's name.
    fn prefix(&self, checkpoint: &Checkpoint) -> &'static str {
        let prefix = if self.is_roberta { "roberta." } else { "bert." };
        match checkpoint.has(&format!("{prefix}embeddings.word_embeddings.weight")) {
            true => prefix,
            false => "",
        }
    }

    /// Takes `input_ids`, `token_type_ids` and `position_ids`, and no mask. Gives each token's vector.
    pub(super) fn encoder(&self, checkpoint: &Checkpoint) -> Result<Built> {
        let prefix = self.prefix(checkpoint);
        let mut layers = Layers::new(checkpoint);
        let mut embed = |input, table, rows| {
            let shape = ["texts", "length"].map(|name| Dimension::Named(name.into()));
            let ids = layers.input(input, INT64, shape.into());
            let table = format!("{prefix}embeddings.{table}_embeddings");
            layers.embedding(&table, &ids, [rows, self.width])
        };
        let words = embed("input_ids", "word", self.words)?;
        let types = embed("token_type_ids", "token_type", self.token_types)?;
        let positions = embed("position_ids", "position", self.positions)?;
        let x = layers.add(&words, &types)?;
        let x = layers.add(&x, &positions)?;
        let norm = format!("{prefix}embeddings.LayerNorm");
        let mut x = layers.layer_norm(&norm, &x, self.width, self.eps)?;
        for index in 0..self.layer_count {
            x = self.layer(&mut layers, &format!("{prefix}encoder.layer.{index}"), &x)?;
        }
        layers.finish(x)
    }

    fn layer(&self, layers: &mut Layers, name: &str, x: &str) -> Result<String> {
        let parts = ["query", "key", "value"].map(|part| format!("{name}.attention.self.{part}"));
        let parts = parts.each_ref().map(String::as_str);
        let joined = layers.linear(&parts, x, [self.width; 2], true)?;
        let thirds = vec![
            ("axis", Attribute::Int(-1)),
            ("num_outputs", Attribute::Int(3)),
        ];
        let [query, key, value] = layers.node_with_results("Split", &[&joined], thirds)?;
        let heads =
            ["q_num_heads", "kv_num_heads"].map(|key| (key, Attribute::Int(self.heads as i64)));
        let attended = layers.node("Attention", &[&query, &key, &value], heads.into())?;
        let x = self.output(
            layers,
            &format!("{name}.attention.output"),
            &attended,
            self.width,
            x,
        )?;

        let widening = format!("{name}.intermediate.dense");
        let inner = layers.linear(&[&widening], &x, [self.width, self.inner_width], true)?;
        let inner = layers.activate(self.activation, &inner)?;
        self.output(
            layers,
            &format!("{name}.output"),
            &inner,
            self.inner_width,
            &x,
        )
    }

    /// What ends each half of a layer.
    fn output(
        &self,
        layers: &mut Layers,
        name: &str,
        x: &str,
        width: usize,
        residual: &str,
    ) -> Result<String> {
        let y = layers.linear(&[&format!("{name}.dense")], x, [width, self.width], true)?;
        let y = layers.add(&y, residual)?;
        layers.layer_norm(&format!("{name}.LayerNorm"), &y, self.width, self.eps)
    }

    /// Takes the vector of each text's first token, and gives logits.
    pub(super) fn classifier(&self, checkpoint: &Checkpoint, labels: usize) -> Result<Built> {
        let pooler = format!("{}pooler.dense", self.prefix(checkpoint));
        let (hidden, last) = match self.is_roberta {
            true => ("classifier.dense", "classifier.out_proj"),
            false => (pooler.as_str(), "classifier"),
        };
        let mut layers = Layers::new(checkpoint);
        let x = layers.vectors(self.width);
        let x = layers.linear(&[hidden], &x, [self.width; 2], true)?;
        let x = layers.activate(Activation::Tanh, &x)?;
        let logits = layers.linear(&[last], &x, [self.width, labels], true)?;
        layers.finish(logits)
    }
}

fn activation(config: Settings) -> Result<Activation> {
    Ok(match config.text("hidden_act")?.unwrap_or("gelu") {
        "gelu" | "gelu_python" => Activation::Gelu,
        "gelu_fast" | "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        "silu" | "swish" => Activation::Silu,
        _ => {
            let cause = "only gelu, gelu_new, relu and silu are supported";
            return Err(config.unsupported("hidden_act", cause));
        }
    })
}
