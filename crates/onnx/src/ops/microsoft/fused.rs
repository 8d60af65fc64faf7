//! Activations, and products that are fused with one.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::UnaryFn;
use tenside_formats::Quoted;

use crate::builder::{Builder, Tensor};
use crate::node::Node;
use crate::ops::activation::{elu, ramp, rectifier, relu, softplus};
use crate::ops::conv::convolve;
use crate::ops::matmul::gemm;
use crate::ops::translation::Family;
use crate::ops::translation::Translation::One;

pub(in crate::ops) const OPS: Family = &[
    (
        "Gelu",
        One(|b, node| b.unary(UnaryFn::Gelu, node.input(0)?)),
    ),
    ("BiasGelu", One(|b, node| biased(b, node, UnaryFn::Gelu))),
    (
        "FastGelu",
        One(|b, node| biased(b, node, UnaryFn::GeluTanh)),
    ),
    ("QuickGelu", One(quick_gelu)),
    ("FusedMatMul", One(fused_matmul)),
    ("FusedGemm", One(fused_gemm)),
    ("FusedConv", One(fused_conv)),
];

fn biased(b: &Builder, node: &Node, function: UnaryFn) -> Result<Tensor> {
    let x = node.input(0)?;
    let Some(bias) = node.optional(1) else {
        return b.unary(function, x);
    };
    let sum = b.add(b.widen(x)?, b.widen(bias)?)?;
    b.cast(&b.unary(function, &sum)?, x.dtype())
}

fn quick_gelu(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let alpha = node.float_or("alpha", 1.702)?;
    if alpha == 1.0 {
        return b.unary(UnaryFn::Silu, x);
    }
    let wide = b.widen(x)?;
    let gate = b.unary(UnaryFn::Sigmoid, &b.mul(&wide, alpha)?)?;
    b.cast(&b.mul(wide, gate)?, x.dtype())
}

fn fused_matmul(b: &Builder, node: &Node) -> Result<Tensor> {
    let operand = |input, transposes_batch, transposes| {
        let mut x = node.input(input)?.clone();
        if node.flag(transposes_batch, false)? {
            x = b.move_axis(&x, 0, -2)?;
        }
        match node.flag(transposes, false)? && x.rank() > 1 {
            true => b.move_axis(&x, -1, -2),
            false => Ok(x),
        }
    };
    let left = operand(0, "transBatchA", "transA")?;
    let right = operand(1, "transBatchB", "transB")?;
    ensure!(
        left.dtype() == right.dtype(),
        InvalidDtype,
        "{left} and {right} must have one element type"
    );
    match node.float_or("alpha", 1.0)? {
        1.0 => b.matmul(&left, &right),
        alpha => b.mul(b.matmul(&left, &right)?, alpha),
    }
}

/// Applies the op that the attribute `activation` names.
fn activate(b: &Builder, node: &Node, x: &Tensor, parameters: &[f64]) -> Result<Tensor> {
    match (node.string("activation")?, parameters) {
        (None, []) => Ok(x.clone()),
        (Some("Relu"), []) => relu(b, x),
        (Some("Tanh"), []) => b.unary(UnaryFn::Tanh, x),
        (Some("Sigmoid"), []) => b.unary(UnaryFn::Sigmoid, x),
        (Some("Softplus"), []) => softplus(b, x),
        (Some("Softsign"), []) => b.div(x, b.add(b.unary(UnaryFn::Abs, x)?, 1)?),
        (Some("HardSwish"), []) => b.mul(x, ramp(b, x, 1.0 / 6.0, 0.5)?),
        (Some("LeakyRelu"), &[slope]) => rectifier(b, x, None, slope),
        (Some("Elu"), &[alpha]) => elu(b, x, alpha),
        (Some("Selu"), &[alpha, gamma]) => b.mul(elu(b, x, alpha)?, gamma),
        (Some("ThresholdedRelu"), &[threshold]) => b.select(&b.less(threshold, x)?, x, 0),
        (Some("HardSigmoid"), &[slope, offset]) => ramp(b, x, slope, offset),
        (Some("Clip"), &[min, max]) => b.clip(x, min, max),
        (name, _) => bail!(
            Unsupported,
            "the activation {} with {} parameters is not supported",
            Quoted(name.unwrap_or_default()),
            parameters.len()
        ),
    }
}

fn fused_gemm(b: &Builder, node: &Node) -> Result<Tensor> {
    let mut parameters = Vec::new();
    for name in ["activation_alpha", "activation_beta", "activation_gamma"] {
        parameters.extend(node.float(name)?);
    }
    activate(b, node, &gemm(b, node)?, &parameters)
}

fn fused_conv(b: &Builder, node: &Node) -> Result<Tensor> {
    let mut sums = convolve(b, node, node.input(0)?, node.input(1)?, node.optional(2))?;
    if let Some(residual) = node.optional(3) {
        sums = b.add(sums, residual)?;
    }
    let parameters = node.floats("activation_params")?.unwrap_or_default();
    activate(b, node, &sums, &parameters)
}
