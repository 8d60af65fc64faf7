//! Determinants.

use tenside_core::error::{Result, bail};
use tenside_graph::ops;

use super::translation::{Family, Translation};
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[("Det", Translation::One(det))];

fn det(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [batch @ .., _, _] = x.shape() else {
        bail!(InvalidShape, "{x} must have rank 2 or more");
    };
    let input = b.value(x)?;
    b.emit(ops::Det { input }, x.dtype(), batch.to_vec())
}
