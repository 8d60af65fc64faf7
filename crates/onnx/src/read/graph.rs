//! Reads a `ModelProto`: its graph and functions, with their nodes and attributes.

use std::collections::HashSet;
use std::hash::Hash;

use tenside_core::error::{Result, bail, ensure};
use tenside_formats::Quoted;

use super::external::ExternalData;
use super::options::ReadOptions;
use super::tensor::TensorReader;
use super::wire::{Field, Wire};
use super::{order, value_info};
use crate::model::{Attribute, Constant, Function, Graph, Model, Node, Opset};

/// How many subgraphs may enclose one another.
const MAX_NESTING: usize = 32;
/// The most attributes of one node or function, which are searched one by one.
const MAX_ATTRIBUTES: usize = 256;
/// The IR version from which a model must name its opsets.
const FIRST_IR_WITH_OPSETS: i64 = 3;

pub(super) struct Parser<'r, 'a> {
    wire: &'r mut Wire<'a>,
    external: &'r mut ExternalData<'a>,
    options: &'a ReadOptions<'a>,
    node_count: usize,
    nesting: usize,
}

/// The fields of an `AttributeProto` that hold a value.
#[derive(Default)]
struct AttributeValues {
    float: f32,
    int: i64,
    string: String,
    tensor: Option<Constant>,
    graph: Option<Box<Graph>>,
    floats: Vec<f32>,
    ints: Vec<i64>,
    strings: Vec<String>,
}

impl<'r, 'a> Parser<'r, 'a> {
    pub(super) fn new(
        wire: &'r mut Wire<'a>,
        external: &'r mut ExternalData<'a>,
        options: &'a ReadOptions<'a>,
    ) -> Self {
        Self {
            wire,
            external,
            options,
            node_count: 0,
            nesting: 0,
        }
    }

    fn tensors(&mut self) -> TensorReader<'_, 'a> {
        TensorReader {
            wire: self.wire,
            external: self.external,
            options: self.options,
        }
    }

    pub(super) fn model(&mut self) -> Result<Model> {
        let end = self.wire.file_len();
        let mut ir_version = None;
        let mut graph = None;
        let mut opsets = Vec::new();
        let mut functions = Vec::new();
        while let Some(field) = self.wire.field(end)? {
            match field.number {
                1 => ir_version = Some(self.wire.int(field)?),
                7 => self.graph(field, graph.get_or_insert_default())?,
                8 => self.push_opset(field, &mut opsets)?,
                25 => {
                    let function = self.function(field)?;
                    self.wire.charge.push(&mut functions, function)?;
                }
                // These hold text. A file of another message, such as a tensor, may have numbers.
                2..=4 | 6 => self
                    .wire
                    .end_of(field)
                    .and_then(|_| self.wire.skip(field))?,
                _ => self.wire.skip(field)?,
            }
        }
        let Some(graph) = graph else {
            return Err(self.wire.cut_short("it has no graph"));
        };
        if opsets.is_empty() {
            if let Some(old @ 1..FIRST_IR_WITH_OPSETS) = ir_version {
                bail!(
                    Unsupported,
                    "it has IR version {old}, which is older than opsets; upgrade it with ONNX's version converter"
                );
            }
            return Err(self.wire.cut_short("it names no opset"));
        }
        let keys = functions
            .iter()
            .map(|each| (&each.name, &each.domain, &each.overload));
        if let Some((name, ..)) = self.first_repeat(keys)? {
            bail!(
                InvalidFile,
                "the function {} is defined twice",
                Quoted(name)
            );
        }
        let mut model = Model {
            opsets,
            graph,
            functions,
        };
        order::sort_model(&mut model, self.options)?;
        Ok(model)
    }

    fn first_repeat<T: Copy + Eq + Hash>(
        &self,
        mut items: impl ExactSizeIterator<Item = T>,
    ) -> Result<Option<T>> {
        if items.len() < 2 {
            return Ok(None);
        }
        let table_bytes = 3 * size_of::<T>() * items.len();
        let _room = self.options.budget.reserve(table_bytes as u64)?;
        let mut seen = HashSet::with_capacity(items.len());
        Ok(items.find(|&item| !seen.insert(item)))
    }

    fn domain(&mut self, field: Field) -> Result<String> {
        let domain = self.wire.string(field)?;
        Ok(match domain.as_str() {
            "ai.onnx" => String::new(),
            _ => domain,
        })
    }

    fn push_opset(&mut self, message: Field, opsets: &mut Vec<Opset>) -> Result<()> {
        let end = self.wire.end_of(message)?;
        let mut opset = Opset {
            domain: String::new(),
            version: 0,
        };
        while let Some(field) = self.wire.field(end)? {
            match field.number {
                1 => opset.domain = self.domain(field)?,
                2 => opset.version = self.wire.int(field)?,
                _ => self.wire.skip(field)?,
            }
        }
        self.wire.charge.push(opsets, opset)
    }

    /// Adds to `graph`, since protobuf merges a message that is given twice.
    fn graph(&mut self, message: Field, graph: &mut Graph) -> Result<()> {
        let end = self.wire.end_of(message)?;
        while let Some(field) = self.wire.field(end)? {
            match field.number {
                1 => self.push_node(field, &mut graph.nodes)?,
                5 | 15 => {
                    let initializer = match field.number {
                        5 => self.tensors().dense(field)?,
                        _ => self.tensors().sparse(field)?,
                    };
                    let charge = &mut self.wire.charge;
                    charge.push(&mut graph.initializers, initializer)?;
                }
                11 | 12 => {
                    let info = value_info::read(self.wire, field)?;
                    let list = match field.number {
                        11 => &mut graph.inputs,
                        _ => &mut graph.outputs,
                    };
                    self.wire.charge.push(list, info)?;
                }
                _ => self.wire.skip(field)?,
            }
        }
        Ok(())
    }

    fn subgraph(&mut self, message: Field, graph: &mut Graph) -> Result<()> {
        ensure!(
            self.nesting < MAX_NESTING,
            LimitExceeded,
            "its subgraphs are nested more deeply than the limit of {MAX_NESTING}"
        );
        self.wire.charge.add_allocation(size_of::<Graph>())?;
        self.nesting += 1;
        self.graph(message, graph)?;
        self.nesting -= 1;
        Ok(())
    }

    fn function(&mut self, message: Field) -> Result<Function> {
        let end = self.wire.end_of(message)?;
        let mut function = Function::default();
        while let Some(field) = self.wire.field(end)? {
            match field.number {
                1 => function.name = self.wire.string(field)?,
                4 => self.wire.push_string(field, &mut function.inputs)?,
                5 => self.wire.push_string(field, &mut function.outputs)?,
                6 | 11 => {
                    let attribute = match field.number {
                        6 => (self.wire.string(field)?, None),
                        _ => {
                            let (name, default) = self.attribute(field)?;
                            (name, Some(default))
                        }
                    };
                    self.push_attribute(&mut function.attributes, attribute)?;
                }
                7 => self.push_node(field, &mut function.nodes)?,
                9 => self.push_opset(field, &mut function.opsets)?,
                10 => function.domain = self.domain(field)?,
                13 => function.overload = self.wire.string(field)?,
                _ => self.wire.skip(field)?,
            }
        }
        if let Some(name) = self.first_repeat(function.attributes.iter().map(|(name, _)| name))? {
            bail!(
                InvalidFile,
                "the function {} has the attribute {} twice",
                Quoted(&function.name),
                Quoted(name)
            );
        }
        Ok(function)
    }

    fn push_node(&mut self, message: Field, nodes: &mut Vec<Node>) -> Result<()> {
        let end = self.wire.end_of(message)?;
        let max_nodes = self.options.max_nodes;
        ensure!(
            self.node_count < max_nodes,
            LimitExceeded,
            "it has more nodes than the limit of {max_nodes}"
        );
        self.node_count += 1;
        let mut node = Node::default();
        while let Some(field) = self.wire.field(end)? {
            match field.number {
                1 => self.wire.push_string(field, &mut node.inputs)?,
                2 => self.wire.push_string(field, &mut node.outputs)?,
                3 => node.name = self.wire.string(field)?,
                4 => node.op_type = self.wire.string(field)?,
                5 => {
                    let attribute = self.attribute(field)?;
                    self.push_attribute(&mut node.attributes, attribute)?;
                }
                7 => node.domain = self.domain(field)?,
                8 => node.overload = self.wire.string(field)?,
                _ => self.wire.skip(field)?,
            }
        }
        if let Some(name) = self.first_repeat(node.attributes.iter().map(|(name, _)| name))? {
            bail!(
                InvalidFile,
                "{} has the attribute {} twice",
                order::describe(&node),
                Quoted(name)
            );
        }
        self.wire.charge.push(nodes, node)
    }

    fn push_attribute<T>(&mut self, attributes: &mut Vec<T>, attribute: T) -> Result<()> {
        ensure!(
            attributes.len() < MAX_ATTRIBUTES,
            LimitExceeded,
            "a node or a function has more attributes than the limit of {MAX_ATTRIBUTES}"
        );
        self.wire.charge.push(attributes, attribute)
    }

    fn attribute(&mut self, message: Field) -> Result<(String, Attribute)> {
        let end = self.wire.end_of(message)?;
        let mut name = String::new();
        let mut reference = String::new();
        let mut values = AttributeValues::default();
        let mut declared_type = None;
        let mut implied_type = None;
        while let Some(field) = self.wire.field(end)? {
            implied_type = type_of_field(field.number).or(implied_type);
            match field.number {
                1 => name = self.wire.string(field)?,
                2 => values.float = self.wire.float(field)?,
                3 => values.int = self.wire.int(field)?,
                4 => values.string = self.wire.string(field)?,
                5 => values.tensor = Some(self.tensors().dense(field)?.1),
                6 => self.subgraph(field, values.graph.get_or_insert_default())?,
                7 => self.wire.push_floats(field, &mut values.floats)?,
                8 => self.wire.push_ints(field, &mut values.ints)?,
                9 => self.wire.push_string(field, &mut values.strings)?,
                20 => declared_type = Some(self.wire.int(field)?).filter(|&number| number != 0),
                21 => reference = self.wire.string(field)?,
                22 => values.tensor = Some(self.tensors().sparse(field)?.1),
                _ => self.wire.skip(field)?,
            }
        }
        if !reference.is_empty() {
            return Ok((name, Attribute::Reference(reference)));
        }
        ensure!(
            declared_type.is_none() || implied_type.is_none() || declared_type == implied_type,
            InvalidFile,
            "the attribute {} has a value of another type than it declares",
            Quoted(&name)
        );
        Ok((name, values.of_type(declared_type.or(implied_type))))
    }
}

/// The `AttributeType` whose value a field holds. Old files give the type in no other way.
fn type_of_field(number: u64) -> Option<i64> {
    match number {
        2..=11 => Some(number as i64 - 1),
        22 => Some(11),
        23 => Some(12),
        14 => Some(13),
        15 => Some(14),
        _ => None,
    }
}

impl AttributeValues {
    /// A writer may leave out a number that is zero, and a string or a list that is empty.
    fn of_type(self, attribute_type: Option<i64>) -> Attribute {
        let missing = Attribute::Other("no value");
        match attribute_type {
            Some(1) => Attribute::Float(self.float),
            Some(2) => Attribute::Int(self.int),
            Some(3) => Attribute::String(self.string),
            Some(4 | 11) => self.tensor.map_or(missing, Attribute::Tensor),
            Some(5) => self.graph.map_or(missing, Attribute::Graph),
            Some(6) => Attribute::Floats(self.floats),
            Some(7) => Attribute::Ints(self.ints),
            Some(8) => Attribute::Strings(self.strings),
            Some(9 | 12) => Attribute::Other("a list of tensors"),
            Some(10) => Attribute::Other("a list of graphs"),
            Some(13) => Attribute::Other("a type"),
            Some(14) => Attribute::Other("a list of types"),
            Some(_) => Attribute::Other("a value of an unknown type"),
            None => missing,
        }
    }
}
