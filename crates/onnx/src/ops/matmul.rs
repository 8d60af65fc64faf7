//! Matrix products.

use tenside_core::error::{Result, ensure};

use super::packed_products::dequantized_matmul;
use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[("MatMul", One(matmul)), ("Gemm", One(gemm))];

fn matmul(b: &Builder, node: &Node) -> Result<Tensor> {
    let [left, right] = [node.input(0)?, node.input(1)?];
    ensure!(
        left.dtype() == right.dtype(),
        InvalidDtype,
        "{left} and {right} must have one element type"
    );
    product(b, left, right)
}

fn product(b: &Builder, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    dequantized_matmul(b, left, right)?.map_or_else(|| b.matmul(left, right), Ok)
}

/// `alpha * A @ B + beta * C`
pub(super) fn gemm(b: &Builder, node: &Node) -> Result<Tensor> {
    let operand = |input, attribute| match (node.input(input)?, node.flag(attribute, false)?) {
        (x, true) if x.rank() > 1 => b.move_axis(x, -1, -2),
        (x, _) => Ok(x.clone()),
    };
    let [left, right] = [operand(0, "transA")?, operand(1, "transB")?];
    let bias = match (node.optional(2), node.float_or("beta", 1.0)?) {
        (None, _) | (_, 0.0) => None,
        (Some(bias), 1.0) => Some(bias.clone()),
        (Some(bias), beta) => Some(b.mul(bias, beta)?),
    };
    let alpha = node.float_or("alpha", 1.0)?;
    if alpha == 1.0 {
        return match (dequantized_matmul(b, &left, &right)?, bias) {
            (Some(y), Some(bias)) => b.reshape(&b.add(&y, bias)?, y.shape()),
            (Some(y), None) => Ok(y),
            (None, bias) => b.linear(&left, &right, bias.as_ref(), left.dtype()),
        };
    }
    let scaled = b.mul(product(b, &left, &right)?, alpha)?;
    bias.map_or(Ok(scaled.clone()), |bias| b.add(scaled, bias))
}
