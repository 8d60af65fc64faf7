//! Non-maximum suppression.

use tenside_core::error::Result;
use tenside_core::kernel::Scalar;
use tenside_core::tensor::DType;
use tenside_graph::ops::{self, Term};

use super::translation::{Family, Translation};
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[("NonMaxSuppression", Translation::One(non_max_suppression))];

/// Boxes that are given by their centres and sides, as two corners each.
fn corners(b: &Builder, boxes: &Tensor) -> Result<Tensor> {
    let parts = b.split(boxes, -1, &[2.into(); 2])?;
    let centres = &parts[0];
    // A box with a negative side overlaps nothing.
    let reach = b.mul(b.maximum(&parts[1], 0.0)?, 0.5)?;
    b.concat(&[b.sub(centres, &reach)?, b.add(centres, &reach)?], -1)
}

/// Gives a row for each box that is kept: its batch, its class and its index.
fn non_max_suppression(b: &Builder, node: &Node) -> Result<Tensor> {
    let boxes = match node.int_or("center_point_box", 0)? {
        0 => node.input(0)?.clone(),
        1 => corners(b, node.input(0)?)?,
        other => return Err(unsupported_setting("center_point_box", other)),
    };
    let scores = node.input(1)?;
    let [_, class_count, box_count] = scores.dims()?;
    let setting = |index| Ok(b.optional_value(node.optional(index))?.map(Term::Value));
    let or_zero = |term: Result<Option<Term>>| term.map(|x| x.unwrap_or(Term::Scalar(0.into())));
    let nms = ops::Nms {
        boxes: b.value(&boxes)?,
        scores: b.value(scores)?,
        classes: None,
        batched: true,
        max_count: Some(or_zero(setting(2))?),
        iou_threshold: or_zero(setting(3))?,
        score_threshold: setting(4)?,
    };
    let mut kept = b.emit(nms, DType::I64, scores.shape().to_vec())?;
    let mut width = box_count;
    if let Some(max_count) = node.optional(2)
        && let Some(Scalar::Int(max_count)) = b.known_scalar(max_count)?
    {
        // The rest of each line is padding, which need not be searched.
        width = b.size_min(box_count, max_count.clamp(0, i64::MAX.into()) as i64)?;
        kept = b.narrow(&kept, 2, 0, width)?;
    }
    let kept = b.flatten(&kept)?;
    let places = b.nonzero(&b.not_equal(&kept, -1)?)?;
    let lines = b.floor_div(&places, width)?;
    let columns = [
        b.floor_div(&lines, class_count)?,
        b.remainder(&lines, class_count)?,
        b.take(&kept, &places, 0)?,
    ];
    b.concat(&columns, 1)
}
