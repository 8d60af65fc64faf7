//! Losses, which scoring models give as their result.

use tenside_core::error::Result;
use tenside_core::tensor::DType;

use super::translation::Family;
use super::translation::Translation::{Many, One};
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    (
        "NegativeLogLikelihoodLoss",
        One(|b, node| negative_log_likelihood(b, node, node.input(0)?)),
    ),
    ("SoftmaxCrossEntropyLoss", Many(softmax_cross_entropy)),
];

fn negative_log_likelihood(b: &Builder, node: &Node, log_chances: &Tensor) -> Result<Tensor> {
    let targets = b.cast(node.input(1)?, DType::I64)?;
    let is_counted = match node.int("ignore_index")? {
        Some(ignored) => b.not_equal(&targets, ignored)?,
        None => b.full(DType::Bool, targets.shape(), 1)?,
    };
    let classes = b.select(&is_counted, targets, 0)?;
    let picked = b.take_along(log_chances, &b.unsqueeze(&classes, &[1])?, 1)?;
    let picked = b.widen(&b.squeeze(&picked, &[1])?)?;
    let weights = match node.optional(2) {
        Some(weights) => b.select(&is_counted, b.widen(&b.take(weights, &classes, 0)?)?, 0)?,
        None => b.cast(&is_counted, picked.dtype())?,
    };
    let losses = b.select(&is_counted, b.mul(b.sub(0, picked)?, &weights)?, 0)?;
    let total = |x: &Tensor| b.sum(&b.flatten(x)?, &[0], false);
    let loss = match node.string_or("reduction", "mean")? {
        "none" => losses,
        "sum" => total(&losses)?,
        "mean" => b.div(total(&losses)?, total(&weights)?)?,
        other => return Err(unsupported_setting("reduction", other)),
    };
    b.cast(&loss, log_chances.dtype())
}

fn softmax_cross_entropy(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let log_chances = b.softmax(node.input(0)?, 1, true)?;
    let loss = negative_log_likelihood(b, node, &log_chances)?;
    Ok(vec![loss, log_chances])
}
