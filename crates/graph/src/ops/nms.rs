//! Non-maximum suppression, which drops the boxes that overlap a better one.

use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_core::kernel::{self, BinaryFn, Operand, Scalar};
use tenside_core::tensor::{DType, Layout, Shape};

use super::elementwise::Term;
use super::fields::fields;
use super::formula::Formula;
use super::literal::{fill, fit};
use super::lowering::{Class, Lowering, Operation};
use crate::value::Value;

fields! {
    /// Gives i64 of the scores' shape. Each line has the indices of the boxes that it keeps, by
    /// falling score, and then -1s. Each [`Term`] is a number or a tensor with one element.
    pub struct Nms {
        /// `[count, 4]`: two opposite corners of each box.
        pub boxes: Value,
        /// `[count]`
        pub scores: Value,
        /// `[count]`. If given, a box suppresses only those of its own class.
        pub classes: Option<Value>,
        /// If set, the boxes and the classes have a batch axis first, and the scores are
        /// `[batch, lines, count]`.
        pub batched: bool,
        /// A box is dropped if its intersection over union with a kept one is above this.
        pub iou_threshold: Term,
        /// Only boxes with a score above this take part.
        pub score_threshold: Option<Term>,
        /// How many boxes a line may keep. A negative count in a tensor counts as 0.
        pub max_count: Option<Term>,
    }
}

/// A term as a tensor of rank 0.
fn single(cx: &mut Lowering, term: Term, dtype: DType, name: &str) -> Result<Operand> {
    let value = match term {
        Term::Value(value) => value,
        Term::Scalar(number) => {
            let output = cx.output(dtype, Shape::default())?;
            fill(cx, &output, fit(number, dtype, Reason::InvalidAttribute)?)?;
            return Ok(output);
        }
    };
    let x = cx.typed(value, Class::Number)?;
    ensure!(x.count() == 1, InvalidShape, "{name} must be one number");
    let x = cx.reshape(x, &Shape::default())?;
    cx.cast(&x, dtype)
}

impl Nms {
    /// The boxes, scores and classes, each with a batch axis.
    fn batches(&self, cx: &Lowering) -> Result<(Operand, Operand, Option<Operand>)> {
        let batch = |x: &Operand| match self.batched {
            true => x.clone(),
            false => x.insert_axis(0),
        };
        let boxes = batch(cx.typed(self.boxes, Class::Float)?);
        let scores = batch(&batch(cx.typed(self.scores, Class::Float)?));
        let classes = cx.optional_typed(self.classes, Class::Integer)?.map(batch);
        match (&boxes.shape()[..], &scores.shape()[..]) {
            (&[a, m, 4], &[b, _, n]) if a == b && m == n => {}
            _ if self.batched => bail!(
                InvalidShape,
                "it needs boxes of shape [batch, n, 4] and scores of shape [batch, classes, n]"
            ),
            _ => bail!(
                InvalidShape,
                "it needs boxes of shape [n, 4] and scores of shape [n]"
            ),
        }
        ensure!(
            classes.iter().all(|x| x.shape()[..] == boxes.shape()[..2]),
            InvalidShape,
            "it needs one class for each box"
        );
        Ok((boxes, scores, classes))
    }

    /// Whether each score is above the threshold, if there is one.
    fn passing(&self, cx: &mut Lowering, scores: &Operand) -> Result<Option<Operand>> {
        let Some(threshold) = self.score_threshold else {
            return Ok(None);
        };
        let mut f = Formula::new(scores.dtype);
        let threshold = single(cx, threshold, f.compute().dtype(), "score_threshold")?;
        let threshold = f.input(&threshold);
        f.with_input(BinaryFn::Less, threshold, scores);
        f.finish(cx, DType::Bool).map(Some)
    }
}

impl Operation for Nms {
    fn check(&self) -> Result<()> {
        if let Term::Scalar(threshold) = self.iou_threshold {
            ensure!(
                (0.0..=1.0).contains(&threshold.to_f64()),
                InvalidAttribute,
                "iou_threshold must be from 0 to 1"
            );
        }
        ensure!(
            !matches!(self.max_count, Some(Term::Scalar(Scalar::Int(..0)))),
            InvalidAttribute,
            "max_count must not be negative"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let (boxes, scores, classes) = self.batches(cx)?;
        let mask = self.passing(cx, &scores)?;
        let order = cx.output(DType::I64, scores.shape().clone())?;
        let output = cx.output(DType::I64, scores.shape().clone())?;
        cx.emit(kernel::Sort {
            input: scores,
            mask,
            descending: true,
            values: None,
            indices: Some(order.clone()),
        });
        let iou_threshold = single(cx, self.iou_threshold, DType::F64, "iou_threshold")?;
        let max_count = (self.max_count).map(|count| single(cx, count, DType::I64, "max_count"));
        let max_count = max_count.transpose()?;
        cx.emit(kernel::Nms {
            boxes,
            classes,
            order,
            iou_threshold,
            max_count,
            output: output.clone(),
        });
        let shape = cx.input(self.scores).shape().clone();
        Ok(output.view(Layout::contiguous(shape)))
    }
}
