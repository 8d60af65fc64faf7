//! A network from an ONNX file, and what a folder's program needs to know about it.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use tenside_core::error::{Error, Result, error};
use tenside_formats::{Charge, Root};
use tenside_onnx::ReadOptions;
use tenside_onnx::model::{Attribute, Model, Node, ValueInfo};

pub(crate) const HOW_TO_EXPORT: &str = "export it with `optimum-cli export onnx --model FOLDER \
     NEW_FOLDER`, and copy the ONNX file into this folder";
pub(crate) const HOW_TO_IMPORT_RAW: &str =
    "to give the network tensors instead, import the ONNX file itself";

pub(crate) struct OnnxFile {
    pub(crate) model: Model,
    /// The file or its folder.
    pub(crate) path: PathBuf,
    _charge: Charge,
}

impl OnnxFile {
    pub(crate) fn read(root: &dyn Root, path: &Path, options: &ReadOptions) -> Result<Self> {
        let (model, charge) = tenside_onnx::read(root, path, options)?;
        Ok(Self {
            model,
            path: path.into(),
            _charge: charge,
        })
    }

    /// The inputs that are not weights.
    pub(crate) fn parameters_mut(&mut self) -> Vec<&mut ValueInfo> {
        let graph = &mut self.model.graph;
        let weights: HashSet<_> = graph.initializers.iter().map(|(name, _)| name).collect();
        let inputs = graph.inputs.iter_mut();
        inputs.filter(|own| !weights.contains(&own.name)).collect()
    }

    /// Whether it quantises a whole batch with one scale, so that an item's result depends on the others.
    pub(crate) fn mixes_items(&self) -> bool {
        let mut functions = self.model.functions.iter();
        quantises_at_run_time(&self.model.graph.nodes)
            || functions.any(|function| quantises_at_run_time(&function.nodes))
    }
}

fn quantises_at_run_time(nodes: &[Node]) -> bool {
    let in_subgraph = |(_, attribute): &(String, Attribute)| match attribute {
        Attribute::Graph(graph) => quantises_at_run_time(&graph.nodes),
        _ => false,
    };
    nodes.iter().any(|node| {
        node.op_type.starts_with("DynamicQuantize") || node.attributes.iter().any(in_subgraph)
    })
}

/// For a network that the folder's settings cannot feed, or whose results they cannot use.
pub(crate) fn unfit_network(folder: &Path, cause: impl Display) -> Error {
    error!(
        Unsupported,
        "the ONNX file of {folder:?} {cause}; {HOW_TO_IMPORT_RAW}"
    )
}
