//! Writes layers with a checkpoint's weights as an ONNX model in memory. Its translation then packs,
//! narrows and places the weights as it does a file's.

use tenside_core::error::Result;
use tenside_core::kernel::PANEL_WIDTH;
use tenside_core::tensor::Shape;
use tenside_formats::Charge;
use tenside_onnx::ElementType;
use tenside_onnx::model::{
    Attribute, Constant, Dimension, Graph, Model, Node, Opset, ValueInfo, ValueType,
};

use super::checkpoint::{Checkpoint, Weight};

pub(super) const FLOAT: ElementType = ElementType(1);
pub(super) const INT64: ElementType = ElementType(7);
/// The first with Swish.
const OPSET: i64 = 24;
/// A node with its names and attributes, and the description of a weight.
const BYTES_PER_NODE: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activation {
    Identity,
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
}

/// A network that has been read, and is still to be translated.
pub(super) struct Built {
    pub(super) model: Model,
    pub(super) weight_bytes: usize,
    _charge: Charge,
}

/// Tensors are referred to by their names.
pub(super) struct Layers<'c> {
    checkpoint: &'c Checkpoint<'c>,
    graph: Graph,
    weights: Vec<Weight>,
    /// The name of the last layer with weights, which labels the nodes after it too.
    label: String,
    charge: Charge,
}

fn weight_name(index: usize) -> String {
    format!("w{index}")
}

impl<'c> Layers<'c> {
    pub(super) fn new(checkpoint: &'c Checkpoint<'c>) -> Self {
        Self {
            checkpoint,
            graph: Graph::default(),
            weights: Vec::new(),
            label: String::new(),
            charge: Charge::new(checkpoint.options.budget),
        }
    }

    pub(super) fn input(
        &mut self,
        name: &str,
        element_type: ElementType,
        shape: Vec<Dimension>,
    ) -> String {
        let shape = Some(shape);
        self.graph.inputs.push(ValueInfo {
            name: name.into(),
            value_type: ValueType::Tensor {
                element_type,
                shape,
            },
        });
        name.into()
    }

    /// An input with a vector for each text.
    pub(super) fn vectors(&mut self, width: usize) -> String {
        let shape = vec![Dimension::Unknown, Dimension::Fixed(width)];
        self.input("vectors", FLOAT, shape)
    }

    pub(super) fn node_with_results<const N: usize>(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: Vec<(&str, Attribute)>,
    ) -> Result<[String; N]> {
        self.charge.add(BYTES_PER_NODE)?;
        let index = self.graph.nodes.len();
        let outputs = std::array::from_fn(|nth| format!("n{index}.{nth}"));
        let attributes = attributes.into_iter();
        self.graph.nodes.push(Node {
            name: self.label.clone(),
            op_type: op_type.into(),
            inputs: inputs.iter().map(|&name| name.into()).collect(),
            outputs: outputs.to_vec(),
            attributes: attributes.map(|(name, own)| (name.into(), own)).collect(),
            ..Node::default()
        });
        Ok(outputs)
    }

    pub(super) fn node(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: Vec<(&str, Attribute)>,
    ) -> Result<String> {
        let [output] = self.node_with_results(op_type, inputs, attributes)?;
        Ok(output)
    }

    /// Gives the last node's result the layer's name, by which a run can fetch it.
    fn end_layer(&mut self) -> String {
        let last = self.graph.nodes.last_mut().expect("the layer has a node");
        last.outputs[0].clone_from(&self.label);
        self.label.clone()
    }

    /// The layers' tensors of one name and shape, joined on their first axis. That has at least
    /// `min_rows`.
    fn weight(
        &mut self,
        layers: &[&str],
        name: &str,
        shape: &[usize],
        min_rows: usize,
    ) -> Result<String> {
        let find = |layer: &&str| self.checkpoint.find(&format!("{layer}.{name}"), shape);
        let parts = layers.iter().map(find).collect::<Result<_>>()?;
        let rows = min_rows.max(layers.len() * shape[0]);
        let shape = Shape::new([&[rows], &shape[1..]].concat())?;
        self.weights.push(Weight { parts, shape });
        self.label = match (layers, layers[0].rsplit_once('.')) {
            ([_, _, ..], Some((parent, _))) => parent.into(),
            _ => layers[0].into(),
        };
        Ok(weight_name(self.weights.len() - 1))
    }

    pub(super) fn embedding(
        &mut self,
        layer: &str,
        ids: &str,
        shape: [usize; 2],
    ) -> Result<String> {
        let table = self.weight(&[layer], "weight", &shape, 0)?;
        self.node("Gather", &[&table, ids], Vec::new())?;
        Ok(self.end_layer())
    }

    /// Several layers with the same input are one product, with their results side by side.
    pub(super) fn linear(
        &mut self,
        layers: &[&str],
        x: &str,
        [inputs, outputs]: [usize; 2],
        has_bias: bool,
    ) -> Result<String> {
        // A narrower matrix would not be packed, and a row's bits would depend on the number of rows.
        let matrix = self.weight(layers, "weight", &[outputs, inputs], PANEL_WIDTH)?;
        let matrix = self.node("Transpose", &[&matrix], Vec::new())?;
        let mut y = self.node("MatMul", &[x, &matrix], Vec::new())?;
        if has_bias {
            let bias = self.weight(layers, "bias", &[outputs], PANEL_WIDTH)?;
            y = self.add(&y, &bias)?;
        }
        let width = layers.len() * outputs;
        if width >= PANEL_WIDTH {
            return Ok(self.end_layer());
        }
        let [start, end, axis] = [0, width as i64, -1].map(|number| {
            let value = vec![("value_ints", Attribute::Ints(vec![number]))];
            self.node("Constant", &[], value)
        });
        self.node("Slice", &[&y, &start?, &end?, &axis?], Vec::new())?;
        Ok(self.end_layer())
    }

    pub(super) fn layer_norm(
        &mut self,
        layer: &str,
        x: &str,
        width: usize,
        eps: f32,
    ) -> Result<String> {
        let weight = self.weight(&[layer], "weight", &[width], 0)?;
        let bias = self.weight(&[layer], "bias", &[width], 0)?;
        let attributes = vec![("epsilon", Attribute::Float(eps))];
        self.node("LayerNormalization", &[x, &weight, &bias], attributes)?;
        Ok(self.end_layer())
    }

    pub(super) fn add(&mut self, a: &str, b: &str) -> Result<String> {
        self.node("Add", &[a, b], Vec::new())
    }

    pub(super) fn activate(&mut self, activation: Activation, x: &str) -> Result<String> {
        let mut attributes = Vec::new();
        let op_type = match activation {
            Activation::Identity => return Ok(x.into()),
            Activation::Gelu => "Gelu",
            Activation::GeluTanh => {
                attributes.push(("approximate", Attribute::String("tanh".into())));
                "Gelu"
            }
            Activation::Relu => "Relu",
            Activation::Sigmoid => "Sigmoid",
            Activation::Silu => "Swish",
            Activation::Tanh => "Tanh",
        };
        self.node(op_type, &[x], attributes)
    }

    /// Reads the weights.
    pub(super) fn finish(mut self, output: String) -> Result<Built> {
        let mut weight_bytes = 0;
        for (index, tensor) in self.checkpoint.read(&self.weights)?.into_iter().enumerate() {
            weight_bytes += tensor.size_bytes();
            let constant = Constant {
                element_type: FLOAT,
                tensor: Some(tensor),
            };
            (self.graph.initializers).push((weight_name(index), constant));
        }
        self.graph.outputs.push(ValueInfo {
            name: output,
            value_type: ValueType::Undeclared,
        });
        let opset = Opset {
            domain: String::new(),
            version: OPSET,
        };
        let model = Model {
            opsets: vec![opset],
            graph: self.graph,
            functions: Vec::new(),
        };
        Ok(Built {
            model,
            weight_bytes,
            _charge: self.charge,
        })
    }
}
