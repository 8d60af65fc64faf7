//! Running sums of numbers that are given as logarithms.

use tenside_core::error::Result;
use tenside_core::kernel::UnaryFn;
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[("LogCumSumExp", One(log_cum_sum_exp))];

/// An axis whose length is not known is halved this often. One that needs more fails the run.
const MAX_HALVINGS: u32 = 36;

fn log_cum_sum_exp(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = node.int_or("axis", 0)?;
    let moved = b.move_axis(&b.widen(x)?, axis, 0)?;
    let [len, rest @ ..] = moved.shape() else {
        return Ok(x.clone());
    };
    let columns = b.reshape(&moved, &[*len, b.size_product(rest)?])?;
    let sums = b.reshape(&scan(b, &columns, MAX_HALVINGS)?, moved.shape())?;
    b.cast(&b.move_axis(&sums, 0, axis)?, x.dtype())
}

/// Adds neighbouring rows, scans those sums, and fills in the rows between. Subtracting one maximum
/// from a whole column would be simpler, but loses the prefixes that lie far below it.
fn scan(b: &Builder, x: &Tensor, halvings: u32) -> Result<Tensor> {
    let [len, columns] = x.dims()?;
    if halvings == 0 || matches!(len, Dim::Fixed(..=1)) {
        return b.reshape(x, &[b.size_min(len, 1)?, columns]);
    }
    let pad = |x: &Tensor, before: Dim, after: Dim| {
        let borders = vec![Border {
            axis: 0,
            before,
            after,
        }];
        b.pad(x, borders, PadMode::Constant, f64::NEG_INFINITY)
    };
    let half = b.size_div_ceil(len, 2)?;
    let even_len = b.size_mul(half, 2)?;
    let padded = pad(x, 0.into(), b.size_sub(even_len, len)?)?;
    let pairs = b.reshape(&padded, &[half, 2.into(), columns])?;
    let firsts = b.index(&pairs, 1, 0)?;
    let sums = log_add_exp(b, &firsts, &b.index(&pairs, 1, 1)?)?;
    let through_seconds = b.reshape(&scan(b, &sums, halvings - 1)?, sums.shape())?;
    let before = b.narrow(&pad(&through_seconds, 1.into(), 0.into())?, 0, 0, half)?;
    let all = b.stack(&[log_add_exp(b, &before, &firsts)?, through_seconds], 1)?;
    b.narrow(&b.reshape(&all, &[even_len, columns])?, 0, 0, len)
}

fn log_add_exp(b: &Builder, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let larger = b.maximum(x, y)?;
    // Equal infinities have no difference.
    let gap = b.select(&b.equal(x, y)?, 0, b.sub(b.minimum(x, y)?, &larger)?)?;
    let excess = b.unary(UnaryFn::Log1p, &b.unary(UnaryFn::Exp, &gap)?)?;
    b.add(larger, excess)
}
