//! Linear models.

use tenside_core::error::{Result, ensure};
use tenside_core::tensor::DType;
use tenside_graph::Dim;

use super::attributes::{class_labels, float_vector, rows};
use super::scores::{Transform, best_labels, binary_labels, binary_scores};
use crate::builder::{Builder, Tensor};
use crate::node::Node;

/// `count` scores for each row, in f32. The coefficients are listed score by score.
fn raw_scores(b: &Builder, node: &Node, count: i64) -> Result<Tensor> {
    let x = b.cast(&rows(b, node.input(0)?)?, DType::F32)?;
    let coefficients = node.required("coefficients", Node::floats)?;
    let len = coefficients.len() as i64;
    ensure!(
        count > 0 && len % count == 0,
        InvalidFile,
        "{len} coefficients cannot be shared among {count} scores"
    );
    let intercepts = float_vector(b, node, "intercepts", DType::F32)?;
    ensure!(
        intercepts.iter().all(|x| x.fixed_count() == Some(count)),
        InvalidFile,
        "it needs an intercept for each of {count} scores"
    );
    let weights = b.float_vector(DType::F32, coefficients)?;
    let weights = b.reshape(&weights, &[count, len / count].map(Dim::Fixed))?;
    let weights = b.transpose(&weights, &[1, 0])?;
    b.linear(&x, &weights, intercepts.as_ref(), DType::F32)
}

pub(super) fn regressor(b: &Builder, node: &Node) -> Result<Tensor> {
    let scores = raw_scores(b, node, node.int_or("targets", 1)?)?;
    Transform::of(node)?.apply(b, &scores)
}

pub(super) fn classifier(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    // It says how the model was trained.
    node.has_no_effect("multi_class");
    let labels = class_labels(node, "classlabels_ints")?;
    let transform = Transform::of(node)?;
    let intercepts = node.floats("intercepts")?.unwrap_or_default();
    if labels.len() == 2 && intercepts.len() == 1 {
        let score = raw_scores(b, node, 1)?;
        let chosen = binary_labels(b, &score, 0.0, labels)?;
        return Ok(vec![chosen, binary_scores(b, &score, 1.0, transform)?]);
    }
    ensure!(labels.len() > 1, Unsupported, "it needs two labels or more");
    let scores = raw_scores(b, node, labels.len() as i64)?;
    let chosen = best_labels(b, &scores, labels)?;
    Ok(vec![chosen, transform.apply(b, &scores)?])
}
