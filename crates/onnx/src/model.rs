//! An ONNX file as it was read: the parts of its messages that inference needs.

use tenside_core::tensor::Tensor;

use crate::element_type::ElementType;

pub struct Model {
    pub opsets: Vec<Opset>,
    pub graph: Graph,
    pub functions: Vec<Function>,
}

/// Here and in a node, the default domain is `""`, even if the file says `"ai.onnx"`.
pub struct Opset {
    pub domain: String,
    pub version: i64,
}

#[derive(Default)]
pub struct Graph {
    /// Each comes after those whose outputs it reads, also through its subgraphs.
    pub nodes: Vec<Node>,
    pub initializers: Vec<(String, Constant)>,
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
}

/// A composite op that the model defines for itself.
#[derive(Default)]
pub struct Function {
    pub domain: String,
    pub name: String,
    pub overload: String,
    pub opsets: Vec<Opset>,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// Each attribute that a call may give, with its default if it has one.
    pub attributes: Vec<(String, Option<Attribute>)>,
    /// In the order of [`Graph::nodes`].
    pub nodes: Vec<Node>,
}

#[derive(Default)]
pub struct Node {
    pub name: String,
    pub domain: String,
    pub op_type: String,
    pub overload: String,
    /// An optional input or output that is left out has an empty name.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// No name is repeated.
    pub attributes: Vec<(String, Attribute)>,
}

pub enum Attribute {
    Float(f32),
    Int(i64),
    String(String),
    Tensor(Constant),
    Graph(Box<Graph>),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Strings(Vec<String>),
    /// In a function, the value of the call's attribute with this name.
    Reference(String),
    /// A kind that no supported op takes, such as "a type".
    Other(&'static str),
}

pub struct Constant {
    pub element_type: ElementType,
    /// Contiguous, on the CPU, and of [`ElementType::stored_dtype`]. It is `None` if there is no such
    /// dtype. A sparse tensor has been made dense.
    pub tensor: Option<Tensor>,
}

pub struct ValueInfo {
    pub name: String,
    pub value_type: ValueType,
}

pub enum ValueType {
    Undeclared,
    Tensor {
        element_type: ElementType,
        /// `None` if not even the rank is declared.
        shape: Option<Vec<Dimension>>,
    },
    /// Such as "a sequence" or "a map".
    Other(&'static str),
}

pub enum Dimension {
    /// The file gives nothing, or a negative number.
    Unknown,
    Fixed(usize),
    Named(String),
}
