//! Turns a model into a graph, or says all that keeps it from running.

use std::sync::Arc;

use tenside_core::backend::{Backends, Cancel};
use tenside_core::error::{Result, bail};
use tenside_core::memory::Budget;
use tenside_core::tensor::{DType, Device};
use tenside_graph::Graph;

use crate::model::Model;

pub struct Options<'a> {
    /// What the weights of matrix products, convolutions and look-up tables are narrowed to.
    pub dtype: Option<DType>,
    /// Where the weights go, and the model runs.
    pub device: Device,
    /// The most nodes that the model may have, with its functions expanded.
    pub max_nodes: usize,
    pub backends: &'a dyn Backends,
    /// Pays for the weights that are derived from the file's, and for the work.
    pub budget: &'a Arc<Budget>,
    pub cancel: &'a Cancel,
}

pub struct Imported {
    /// It holds its weights. Its inputs are the parameters, and its outputs the results. The passes
    /// that every stored program gets have not run.
    pub graph: Graph,
    /// One for each of the graph's inputs.
    pub parameter_types: Vec<TensorType>,
    /// One for each of the graph's outputs.
    pub result_types: Vec<TensorType>,
}

pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<Axis>,
}

#[derive(Clone)]
pub enum Axis {
    Any,
    Fixed(usize),
    Named(String),
}

/// Frees each of the model's tensors that the graph does not hold as soon as it can.
pub fn translate(_model: Model, _options: &Options) -> Result<Imported> {
    bail!(Unsupported, "no op is supported")
}
