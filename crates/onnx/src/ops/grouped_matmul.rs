//! The product in a mixture of experts, in which each row chooses its own weights.

use tenside_core::error::Result;
use tenside_core::kernel::ScatterMode;
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[("GroupedMatMul", One(grouped_matmul))];

/// Up to this many groups get a product each. Past it, each row gets a copy of its weights.
const MAX_SEPARATE_GROUPS: i64 = 1024;

fn grouped_matmul(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let weights = match node.flag("transB", false)? {
        true => b.transpose(node.input(1)?, &[0, 2, 1])?,
        false => node.input(1)?.clone(),
    };
    let bias = node.optional(3);
    let [rows, _] = x.dims()?;
    let [groups, _, columns] = weights.dims()?;
    let [_, selections] = node.input(2)?.dims()?;
    let choices = b.reshape(node.input(2)?, &[rows, selections])?;
    let products = match groups {
        Dim::Fixed(1..=MAX_SEPARATE_GROUPS) => by_group(b, x, &weights, bias, &choices)?,
        _ => {
            let bias = bias.map(|bias| b.unsqueeze(&b.take(bias, &choices, 0)?, &[2]));
            let chosen = b.take(&weights, &choices, 0)?;
            let x = b.unsqueeze(x, &[1, 2])?;
            b.linear(&x, &chosen, bias.transpose()?.as_ref(), x.dtype())?
        }
    };
    b.reshape(&products, &[rows, selections, columns])
}

/// Sorts the rows by their group. How many each group has decides shapes, so a stage ends here.
fn by_group(
    b: &Builder,
    x: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    choices: &Tensor,
) -> Result<Tensor> {
    let groups = weights.dim(0)?;
    // Looking them up refuses one that is out of range.
    let flat = b.take(&b.arange(DType::I64, groups)?, &b.flatten(choices)?, 0)?;
    let zeros = b.full(DType::I64, &[groups], 0)?;
    let ones = b.full(DType::I64, flat.shape(), 1)?;
    let counts = b.sizes(&b.scatter(&zeros, &flat, &ones, 0, ScatterMode::Add)?)?;
    let order = argsort(b, &flat)?;
    let sorted = b.take(x, &b.floor_div(&order, choices.dim(1)?)?, 0)?;
    let product = |(group, rows): (i64, Tensor)| {
        let bias = bias.map(|bias| b.index(bias, 0, group)).transpose()?;
        let own = b.index(weights, 0, group)?;
        b.linear(&rows, &own, bias.as_ref(), x.dtype())
    };
    let products = (0..).zip(b.split(&sorted, 0, &counts)?).map(product);
    let products = b.concat(&products.collect::<Result<Vec<_>>>()?, 0)?;
    b.take(&products, &argsort(b, &order)?, 0)
}

/// `x` is an i64 vector.
fn argsort(b: &Builder, x: &Tensor) -> Result<Tensor> {
    let sort = ops::Sort {
        input: b.value(x)?,
        axis: 0,
        descending: false,
        gives_indices: true,
    };
    b.emit_like(sort, x)
}
