//! Einsum, as matrix products of its operands from left to right.

use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::tensor::MAX_RANK;
use tenside_formats::Quoted;
use tenside_graph::Dim;
use tenside_graph::ops::Range;

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[("Einsum", One(einsum))];

/// A letter, or for an axis that an ellipsis stands for, its distance from the ellipsis's end.
type Label = u8;

/// A tensor with a label for each axis.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

fn invalid(text: &str) -> Error {
    error!(
        InvalidAttribute,
        "{} does not suit the operands",
        Quoted(text)
    )
}

/// An ellipsis stands for `ellipsis_len` axes.
fn parse(text: &str, ellipsis_len: impl FnOnce(usize) -> Option<usize>) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let letters = before.len() + after.len();
    let is_valid = (before.bytes().chain(after.bytes())).all(|byte| byte.is_ascii_alphabetic());
    let unnamed = match text.contains("...") {
        true => ellipsis_len(letters),
        false => Some(0),
    };
    let unnamed = unnamed.filter(|_| is_valid && letters <= MAX_RANK);
    let unnamed = (0..unnamed.ok_or_else(|| invalid(text))? as Label).rev();
    Ok(before.bytes().chain(unnamed).chain(after.bytes()).collect())
}

fn einsum(b: &Builder, node: &Node) -> Result<Tensor> {
    let equation = node.required("equation", Node::string)?.replace(' ', "");
    let (operands, result) = match equation.split_once("->") {
        Some((operands, result)) => (operands, Some(result)),
        None => (&*equation, None),
    };
    let inputs = node.inputs()?;
    if operands.split(',').count() != inputs.len() {
        return Err(invalid(&equation));
    }
    // How many axes of the remaining terms, and of the result, have each label.
    let mut uses = [0usize; 128];
    let mut terms = Vec::new();
    for (text, tensor) in operands.split(',').zip(inputs) {
        let labels = parse(text, |letters| tensor.rank().checked_sub(letters))?;
        if labels.len() != tensor.rank() {
            return Err(invalid(text));
        }
        labels.iter().for_each(|&label| uses[label as usize] += 1);
        terms.push(Term { tensor, labels });
    }
    let unnamed = uses[..MAX_RANK].iter().filter(|&&count| count > 0).count();
    let wanted = match result {
        Some(text) => parse(text, |_| Some(unnamed))?,
        None => {
            let letters = (b'A'..=b'z').filter(|&letter| uses[letter as usize] == 1);
            (0..unnamed as Label).rev().chain(letters).collect()
        }
    };
    wanted.iter().for_each(|&label| uses[label as usize] += 1);

    let mut product: Option<Term> = None;
    for term in terms {
        (term.labels.iter()).for_each(|&label| uses[label as usize] -= 1);
        let is_needed_later = |label: &Label| uses[*label as usize] > 0;
        let term = term.diagonals(b)?;
        product = Some(match product {
            Some(left) => contract(b, left, term, is_needed_later)?,
            None => term.sum_unless(b, is_needed_later)?,
        });
    }
    let product = product.filter(|product| product.labels.len() == wanted.len());
    product
        .ok_or_else(|| invalid(&equation))?
        .arrange(b, &wanted)
}

impl Term {
    fn place(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    /// The tensor with its axes in the order of `labels`.
    fn arrange(&self, b: &Builder, labels: &[Label]) -> Result<Tensor> {
        let axes: Option<Vec<_>> = (labels.iter())
            .map(|&label| Some(self.place(label)? as i64))
            .collect();
        let unknown = || {
            error!(
                InvalidAttribute,
                "the result has a label that no operand has"
            )
        };
        b.transpose(&self.tensor, &axes.ok_or_else(unknown)?)
    }

    /// Replaces the axes that share a label by their diagonal.
    fn diagonals(mut self, b: &Builder) -> Result<Self> {
        while let Some((second, first)) = (0..self.labels.len()).find_map(|axis| {
            let first = self.place(self.labels[axis])?;
            (first < axis).then_some((axis, first))
        }) {
            let len = self.tensor.shape()[first];
            let moved = b.move_axis(&self.tensor, second as i64, -1)?;
            let moved = b.move_axis(&moved, first as i64, -1)?;
            let outer = &moved.shape()[..moved.rank() - 2];
            let flat = b.reshape(&moved, &[outer, &[b.size_mul(len, len)?]].concat())?;
            let diagonal = Range {
                axis: -1,
                start: None,
                stop: None,
                step: Some(b.size_add(len, 1)?),
            };
            let diagonal = b.slice(&flat, vec![diagonal])?;
            self.tensor = b.reshape(&diagonal, &[outer, &[len]].concat())?;
            self.labels.remove(second);
            let label = self.labels.remove(first);
            self.labels.push(label);
        }
        Ok(self)
    }

    /// Sums the axes whose labels are not needed.
    fn sum_unless(mut self, b: &Builder, is_needed: impl Fn(&Label) -> bool) -> Result<Self> {
        let labelled = (0..).zip(&self.labels);
        let summed = labelled.filter(|(_, label)| !is_needed(label));
        let axes: Vec<_> = summed.map(|(axis, _)| axis).collect();
        if !axes.is_empty() {
            self.tensor = b.sum(&self.tensor, &axes, false)?;
            self.labels.retain(is_needed);
        }
        Ok(self)
    }
}

fn contract(
    b: &Builder,
    left: Term,
    right: Term,
    is_needed_later: impl Fn(&Label) -> bool,
) -> Result<Term> {
    ensure!(
        left.tensor.dtype() == right.tensor.dtype(),
        InvalidDtype,
        "the operands must have one element type"
    );
    let right = right.sum_unless(b, |label| {
        is_needed_later(label) || left.labels.contains(label)
    })?;
    let (shared, rows): (Vec<_>, Vec<_>) =
        (left.labels.iter()).partition(|label| right.labels.contains(label));
    let (batch, summed): (Vec<Label>, Vec<Label>) = shared.into_iter().partition(is_needed_later);
    let mut columns = right.labels.clone();
    columns.retain(|label| !left.labels.contains(label));

    let left = left.arrange(b, &[&batch[..], &rows, &summed].concat())?;
    let right = right.arrange(b, &[&batch[..], &summed, &columns].concat())?;
    let (left_batch, left_matrix) = left.shape().split_at(batch.len());
    let (right_batch, right_matrix) = right.shape().split_at(batch.len());
    let (row_lens, left_depths) = left_matrix.split_at(rows.len());
    let (right_depths, column_lens) = right_matrix.split_at(summed.len());
    // An axis of length 1 broadcasts, even if it is summed.
    let longer = |(&own, &other): (&Dim, &Dim)| b.size_select(b.size_equal(own, 1)?, other, own);
    let depths = left_depths.iter().zip(right_depths).map(longer);
    let depths = depths.collect::<Result<Vec<_>>>()?;
    let matrix = |x: &Tensor, batch: &[Dim], parts: [&[Dim]; 2]| {
        let whole = b.broadcast_to(x, &[batch, parts[0], parts[1]].concat())?;
        let lens = [b.size_product(parts[0])?, b.size_product(parts[1])?];
        b.reshape(&whole, &[batch, &lens].concat())
    };
    let product = b.matmul(
        &matrix(&left, left_batch, [row_lens, &depths])?,
        &matrix(&right, right_batch, [&depths, column_lens])?,
    )?;
    let shape = [&product.shape()[..batch.len()], row_lens, column_lens].concat();
    Ok(Term {
        tensor: b.reshape(&product, &shape)?,
        labels: [batch, rows, columns].concat(),
    })
}
