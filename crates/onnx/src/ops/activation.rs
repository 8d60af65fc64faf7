//! Activation functions.

use tenside_core::error::Result;
use tenside_core::kernel::{ReduceKind, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::ops;

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("Relu", One(|b, node| relu(b, node.input(0)?))),
    (
        "LeakyRelu",
        One(|b, node| rectifier(b, node.input(0)?, None, node.float_or("alpha", 0.01)?)),
    ),
    ("PRelu", One(prelu)),
    (
        "Elu",
        One(|b, node| elu(b, node.input(0)?, node.float_or("alpha", 1.0)?)),
    ),
    ("Selu", One(|b, node| widened(b, node, selu))),
    ("Celu", One(|b, node| widened(b, node, celu))),
    ("ThresholdedRelu", One(thresholded_relu)),
    ("Shrink", One(|b, node| widened(b, node, shrink))),
    (
        "Sigmoid",
        One(|b, node| b.unary(UnaryFn::Sigmoid, node.input(0)?)),
    ),
    ("HardSigmoid", One(|b, node| widened(b, node, hard_sigmoid))),
    ("HardSwish", One(|b, node| widened(b, node, hard_swish))),
    (
        "Softplus",
        One(|b, node| widened(b, node, |b, _, x| softplus(b, x))),
    ),
    ("Softsign", One(|b, node| widened(b, node, softsign))),
    ("Mish", One(|b, node| widened(b, node, mish))),
    ("Gelu", One(|b, node| gelu(b, node, node.input(0)?))),
    ("Swish", One(|b, node| widened(b, node, swish))),
    ("GeGLU", One(|b, node| gated(b, node, gelu))),
    ("SwiGLU", One(|b, node| gated(b, node, swish))),
    (
        "Softmax",
        One(|b, node| along_axis(b, node, |x, axis| b.softmax(x, axis, false))),
    ),
    (
        "LogSoftmax",
        One(|b, node| along_axis(b, node, |x, axis| b.softmax(x, axis, true))),
    ),
    (
        "Hardmax",
        One(|b, node| along_axis(b, node, |x, axis| hardmax(b, x, axis))),
    ),
];

type Activation = fn(&Builder, &Node, &Tensor) -> Result<Tensor>;

/// Applies a function of several steps so that a half is rounded only once.
fn widened(b: &Builder, node: &Node, function: Activation) -> Result<Tensor> {
    let x = node.input(0)?;
    let wide = match x.dtype().is_float() {
        true => b.widen(x)?,
        false => b.cast(x, DType::F64)?,
    };
    b.cast(&function(b, node, &wide)?, x.dtype())
}

fn gated(b: &Builder, node: &Node, function: Activation) -> Result<Tensor> {
    let gate = function(b, node, &b.widen(node.input(0)?)?)?;
    let linear = node.input(1)?;
    b.cast(&b.mul(gate, b.widen(linear)?)?, linear.dtype())
}

pub(super) fn relu(b: &Builder, x: &Tensor) -> Result<Tensor> {
    b.emit_like(ops::Relu { input: b.value(x)? }, x)
}

pub(super) fn rectifier(
    b: &Builder,
    x: &Tensor,
    curve: Option<UnaryFn>,
    factor: f64,
) -> Result<Tensor> {
    let rectifier = ops::Rectifier {
        input: b.value(x)?,
        curve,
        factor,
    };
    b.emit_like(rectifier, x)
}

pub(super) fn elu(b: &Builder, x: &Tensor, alpha: f64) -> Result<Tensor> {
    rectifier(b, x, Some(UnaryFn::Expm1), alpha)
}

fn prelu(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    b.select(&b.less(x, 0)?, b.mul(x, node.input(1)?)?, x)
}

fn selu(b: &Builder, node: &Node, x: &Tensor) -> Result<Tensor> {
    let curved = elu(b, x, node.float_or("alpha", 1.673_263_2)?)?;
    b.mul(curved, node.float_or("gamma", 1.050_701)?)
}

fn celu(b: &Builder, node: &Node, x: &Tensor) -> Result<Tensor> {
    let alpha = node.float_or("alpha", 1.0)?;
    let curved = b.mul(b.unary(UnaryFn::Expm1, &b.div(x, alpha)?)?, alpha)?;
    b.add(relu(b, x)?, b.minimum(curved, 0)?)
}

fn thresholded_relu(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    b.select(&b.less(node.float_or("alpha", 1.0)?, x)?, x, 0)
}

fn shrink(b: &Builder, node: &Node, x: &Tensor) -> Result<Tensor> {
    let bias = node.float_or("bias", 0.0)?;
    let threshold = node.float_or("lambd", 0.5)?;
    let above = b.select(&b.less(threshold, x)?, b.sub(x, bias)?, 0)?;
    b.select(&b.less(x, -threshold)?, b.add(x, bias)?, above)
}

pub(super) fn ramp(b: &Builder, x: &Tensor, slope: f64, offset: f64) -> Result<Tensor> {
    b.clip(&b.add(b.mul(x, slope)?, offset)?, 0, 1)
}

fn hard_sigmoid(b: &Builder, node: &Node, x: &Tensor) -> Result<Tensor> {
    let slope = node.float_or("alpha", 0.2)?;
    ramp(b, x, slope, node.float_or("beta", 0.5)?)
}

fn hard_swish(b: &Builder, _: &Node, x: &Tensor) -> Result<Tensor> {
    b.mul(x, ramp(b, x, 1.0 / 6.0, 0.5)?)
}

/// `log(1 + exp(x))`, in a form that does not overflow.
pub(super) fn softplus(b: &Builder, x: &Tensor) -> Result<Tensor> {
    let low = b.unary(UnaryFn::Negative, &b.unary(UnaryFn::Abs, x)?)?;
    let rest = b.unary(UnaryFn::Log1p, &b.unary(UnaryFn::Exp, &low)?)?;
    b.add(rest, relu(b, x)?)
}

fn softsign(b: &Builder, _: &Node, x: &Tensor) -> Result<Tensor> {
    b.div(x, b.add(b.unary(UnaryFn::Abs, x)?, 1)?)
}

fn mish(b: &Builder, _: &Node, x: &Tensor) -> Result<Tensor> {
    b.mul(x, b.unary(UnaryFn::Tanh, &softplus(b, x)?)?)
}

fn gelu(b: &Builder, node: &Node, x: &Tensor) -> Result<Tensor> {
    match node.string_or("approximate", "none")? {
        "none" => b.unary(UnaryFn::Gelu, x),
        "tanh" => b.unary(UnaryFn::GeluTanh, x),
        other => Err(unsupported_setting("approximate", other)),
    }
}

fn swish(b: &Builder, node: &Node, x: &Tensor) -> Result<Tensor> {
    match node.float_or("alpha", 1.0)? {
        1.0 => b.unary(UnaryFn::Silu, x),
        alpha => b.mul(x, b.unary(UnaryFn::Sigmoid, &b.mul(x, alpha)?)?),
    }
}

/// Before opset 13, all axes from `axis` on count as one.
fn along_axis(
    b: &Builder,
    node: &Node,
    function: impl Fn(&Tensor, i64) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = node.input(0)?;
    if node.opset >= 13 {
        return function(x, node.int_or("axis", -1)?);
    }
    let (outer, inner) = x.shape().split_at(x.axis(node.int_or("axis", 1)?)?);
    let rows = b.reshape(x, &[outer, &[b.size_product(inner)?]].concat())?;
    b.reshape(&function(&rows, -1)?, x.shape())
}

fn hardmax(b: &Builder, x: &Tensor, axis: i64) -> Result<Tensor> {
    let best = b.reduce(ReduceKind::ArgMax, x, &[axis], true)?;
    b.cast(&b.equal(b.positions(x, axis)?, best)?, x.dtype())
}
