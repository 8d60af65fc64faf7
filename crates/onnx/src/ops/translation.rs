//! The form in which each family of ops lists its translations.

use tenside_core::error::Result;

use crate::builder::{Builder, Tensor};
use crate::node::Node;

/// Adds the nodes that compute an ONNX node's outputs.
#[derive(Clone, Copy)]
pub(crate) enum Translation {
    One(fn(&Builder, &Node) -> Result<Tensor>),
    /// It may give fewer outputs than the node lists, if those that it leaves out are not wanted.
    Many(fn(&Builder, &Node) -> Result<Vec<Tensor>>),
}

/// Ops' names, with their translations.
pub(super) type Family = &'static [(&'static str, Translation)];
