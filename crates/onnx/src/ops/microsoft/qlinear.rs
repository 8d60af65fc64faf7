//! Ops on 8-bit codes. Products have exact sums; the others dequantise, compute and quantise again.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BinaryFn, UnaryFn};
use tenside_core::tensor::DType;

use crate::builder::{Builder, Tensor};
use crate::node::Node;
use crate::ops::activation::rectifier;
use crate::ops::integer_products::{integer_matmul, per_column, requantize};
use crate::ops::pool::average_pool;
use crate::ops::quantization::{Codes, Quantization};
use crate::ops::quantize::{dequantize_linear, quantize_linear};
use crate::ops::translation::Family;
use crate::ops::translation::Translation::One;

pub(in crate::ops) const OPS: Family = &[
    ("QuantizeLinear", One(quantize_linear)),
    ("DequantizeLinear", One(dequantize_linear)),
    ("DynamicQuantizeMatMul", One(dynamic_quantize_matmul)),
    ("MatMulIntegerToFloat", One(matmul_integer_to_float)),
    ("QGemm", One(gemm)),
    ("QLinearAdd", One(|b, node| binary(b, node, BinaryFn::Add))),
    (
        "QLinearMul",
        One(|b, node| binary(b, node, BinaryFn::Multiply)),
    ),
    (
        "QLinearSigmoid",
        One(|b, node| unary(b, node, |x| b.unary(UnaryFn::Sigmoid, x))),
    ),
    ("QLinearLeakyRelu", One(leaky_relu)),
    ("QLinearSoftmax", One(softmax)),
    ("QLinearConcat", One(concat)),
    ("QLinearWhere", One(select)),
    (
        "QLinearAveragePool",
        One(|b, node| pool(b, node, |x| average_pool(b, node, x))),
    ),
    ("QLinearGlobalAveragePool", One(global_average_pool)),
];

/// `sums * scales[0] * scales[1] + bias`, in the dtype of the scales.
fn scaled(
    b: &Builder,
    sums: &Tensor,
    scales: [&Tensor; 2],
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let [left, right] = scales.map(|scale| b.widen(&per_column(b, scale)?));
    let mut result = b.mul(b.cast(sums, DType::F32)?, b.mul(left?, right?)?)?;
    if let Some(bias) = bias {
        result = b.add(result, b.widen(bias)?)?;
    }
    b.cast(&result, scales[1].dtype())
}

fn dynamic_quantize_matmul(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = b.widen(node.input(0)?)?;
    let (codes, quantization) = Quantization::dynamic(b, &x)?;
    let left = Codes::new(&codes, quantization.zero_point.as_ref())?;
    let sums = integer_matmul(b, left, Codes::of(node, 1, 3)?)?;
    let scales = [&quantization.scale, node.input(2)?];
    scaled(b, &sums, scales, node.optional(4))
}

fn matmul_integer_to_float(b: &Builder, node: &Node) -> Result<Tensor> {
    let zero_point = node.optional(4).map(|own| b.reshape(own, &[]));
    let zero_point = zero_point.transpose()?;
    let left = Codes::new(node.input(0)?, zero_point.as_ref())?;
    let sums = integer_matmul(b, left, Codes::of(node, 1, 5)?)?;
    scaled(b, &sums, [node.input(2)?, node.input(3)?], node.optional(6))
}

fn gemm(b: &Builder, node: &Node) -> Result<Tensor> {
    let operand = |input, attribute| match node.flag(attribute, false)? {
        true => b.transpose(node.input(input)?, &[1, 0]),
        false => node.input(input).cloned(),
    };
    let [left, right] = [operand(0, "transA")?, operand(3, "transB")?];
    let left = Codes::new(&left, node.optional(2))?;
    let mut sums = integer_matmul(b, left, Codes::new(&right, node.optional(5))?)?;
    if let Some(bias) = node.optional(6) {
        sums = b.add(sums, bias)?;
    }
    let of_left = b.mul(node.input(1)?, node.float_or("alpha", 1.0)?)?;
    match node.optional(7) {
        Some(_) => requantize(b, node, 7, &sums, &b.mul(of_left, node.input(4)?)?),
        None => scaled(b, &sums, [&of_left, node.input(4)?], None),
    }
}

/// The f32 values of input `first`, which its scale and its zero point follow.
fn dequantized(b: &Builder, node: &Node, first: usize) -> Result<Tensor> {
    Quantization::per_tensor(b, node, first + 1)?.dequantize(b, node.input(first)?)
}

fn unary(
    b: &Builder,
    node: &Node,
    function: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let result = function(&dequantized(b, node, 0)?)?;
    Quantization::per_tensor(b, node, 3)?.quantize(b, &result, node.input(0)?.dtype())
}

fn binary(b: &Builder, node: &Node, function: BinaryFn) -> Result<Tensor> {
    let result = b.arithmetic(function, dequantized(b, node, 0)?, dequantized(b, node, 3)?)?;
    Quantization::per_tensor(b, node, 6)?.quantize(b, &result, node.input(0)?.dtype())
}

fn leaky_relu(b: &Builder, node: &Node) -> Result<Tensor> {
    let slope = node.float_or("alpha", 0.01)?;
    unary(b, node, |x| rectifier(b, x, None, slope))
}

/// Before opset 13, all axes from `axis` on count as one.
fn softmax(b: &Builder, node: &Node) -> Result<Tensor> {
    let axis = node.int_or("axis", -1)?;
    let joins_axes = node.required("opset", Node::int)? < 13;
    unary(b, node, |x| {
        if !joins_axes {
            return b.softmax(x, axis, false);
        }
        let (outer, inner) = x.shape().split_at(x.axis(axis)?);
        let rows = b.reshape(x, &[outer, &[b.size_product(inner)?]].concat())?;
        b.reshape(&b.softmax(&rows, -1, false)?, x.shape())
    })
}

fn concat(b: &Builder, node: &Node) -> Result<Tensor> {
    let count = node.inputs()?.len();
    ensure!(
        count % 3 == 2,
        InvalidFile,
        "each tensor must have a scale and a zero point"
    );
    let output = Quantization::per_tensor(b, node, 0)?;
    let dtype = node.input(1)?.dtype();
    let part = |first| output.quantize(b, &dequantized(b, node, first)?, dtype);
    let parts: Vec<_> = (2..count).step_by(3).map(part).collect::<Result<_>>()?;
    b.concat(&parts, node.required("axis", Node::int)?)
}

fn select(b: &Builder, node: &Node) -> Result<Tensor> {
    let [chosen, otherwise] = [dequantized(b, node, 1)?, dequantized(b, node, 4)?];
    let result = b.select(node.input(0)?, chosen, otherwise)?;
    Quantization::per_tensor(b, node, 7)?.quantize(b, &result, node.input(1)?.dtype())
}

/// `function` sees the channels on axis 1, wherever the node has them.
fn pool(
    b: &Builder,
    node: &Node,
    function: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let channels = if node.flag("channels_last", false)? {
        -1
    } else {
        1
    };
    unary(b, node, |x| {
        b.move_axis(&function(&b.move_axis(x, channels, 1)?)?, 1, channels)
    })
}

fn global_average_pool(b: &Builder, node: &Node) -> Result<Tensor> {
    pool(b, node, |x| {
        b.mean(x, &(2..x.rank() as i64).collect::<Vec<_>>(), true)
    })
}
