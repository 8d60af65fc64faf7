//! Turns a model's raw scores into its outputs: transformed scores, and labels.

use std::f64::consts::{PI, SQRT_2};

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::{ReduceKind, UnaryFn};
use tenside_core::tensor::DType;

use super::attributes::class_labels;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

/// `SOFTMAX_ZERO` takes a score that is this small as zero.
const NEGLIGIBLE_SCORE: f64 = 1e-7;

#[derive(Clone, Copy, Debug)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax among the scores that are not zero.
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of the numbers that `TreeEnsemble` has for them.
    pub(super) const NAMED: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub(super) fn of(node: &Node) -> Result<Self> {
        let name = node.string_or("post_transform", "NONE")?;
        let found = Self::NAMED.into_iter().find(|(own, _)| *own == name);
        let (_, transform) = found.ok_or_else(|| unsupported_setting("post_transform", name))?;
        Ok(transform)
    }

    pub(super) fn apply(self, b: &Builder, scores: &Tensor) -> Result<Tensor> {
        match self {
            Self::None => Ok(scores.clone()),
            Self::Softmax => b.softmax(scores, -1, false),
            Self::Logistic => b.unary(UnaryFn::Sigmoid, scores),
            Self::SoftmaxZero => {
                let is_zero = b.less_equal(b.unary(UnaryFn::Abs, scores)?, NEGLIGIBLE_SCORE)?;
                let others = b.select(&is_zero, f64::from(f32::MIN), scores)?;
                b.softmax(&others, -1, false)
            }
            Self::Probit => b.cast(&probit(b, &b.cast(scores, DType::F64)?)?, scores.dtype()),
        }
    }
}

/// The normal distribution's quantiles, by Winitzki's approximation of the inverse error function.
/// It is off by up to 0.2%, but ONNX's reference and ONNX Runtime both define the transform by it.
fn probit(b: &Builder, p: &Tensor) -> Result<Tensor> {
    const A: f64 = 0.147;
    let y = b.sub(b.mul(p, 2.0)?, 1.0)?;
    let log = b.unary(UnaryFn::Log, &b.sub(1.0, b.mul(&y, &y)?)?)?;
    let shift = b.add(b.mul(&log, 0.5)?, 2.0 / (PI * A))?;
    let square = b.sub(b.mul(&shift, &shift)?, b.div(&log, A)?)?;
    let difference = b.sub(b.unary(UnaryFn::Sqrt, &square)?, &shift)?;
    let magnitude = b.mul(b.unary(UnaryFn::Sqrt, &difference)?, SQRT_2)?;
    b.mul(b.unary(UnaryFn::Sign, &y)?, magnitude)
}

/// The label of each row's highest score.
pub(super) fn best_labels(b: &Builder, scores: &Tensor, labels: &[i64]) -> Result<Tensor> {
    let best = b.reduce(ReduceKind::ArgMax, scores, &[-1], false)?;
    b.take(&b.int_vector(DType::I64, labels.to_vec())?, &best, 0)
}

/// The second label for each row whose score is above the threshold, and the first for the others.
/// `score` is one column.
pub(super) fn binary_labels(
    b: &Builder,
    score: &Tensor,
    threshold: f64,
    labels: &[i64],
) -> Result<Tensor> {
    let is_second = b.less(threshold, b.squeeze(score, &[1])?)?;
    let labels = b.int_vector(DType::I64, labels.to_vec())?;
    b.take(&labels, &b.cast(&is_second, DType::I64)?, 0)
}

/// Two classes' scores, from one column with the second's. ONNX leaves this open, and exporters
/// write what ONNX Runtime expects: untransformed, the two add up to `total`.
pub(super) fn binary_scores(
    b: &Builder,
    score: &Tensor,
    total: f64,
    transform: Transform,
) -> Result<Tensor> {
    let first = match transform {
        Transform::None => b.sub(total, score)?,
        Transform::Logistic => b.unary(UnaryFn::Negative, score)?,
        _ => bail!(
            Unsupported,
            "with one score for two classes, post_transform must be NONE or LOGISTIC"
        ),
    };
    transform.apply(b, &b.concat(&[first, score.clone()], 1)?)
}

/// Gives the scores as they are, in place of a map from labels to scores for each row.
pub(super) fn zip_map(_: &Builder, node: &Node) -> Result<Tensor> {
    let count = class_labels(node, "classlabels_int64s")?.len() as i64;
    let scores = node.input(0)?;
    ensure!(
        scores.dim(-1)?.fixed().is_none_or(|len| len == count),
        InvalidShape,
        "{scores} must have a score for each of {count} labels"
    );
    Ok(scores.clone())
}
