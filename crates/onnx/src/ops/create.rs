//! Ops that make a tensor from attributes, sizes or random numbers.

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::{ReduceKind, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("Range", One(range)),
    ("EyeLike", One(eye_like)),
    ("OneHot", One(one_hot)),
    (
        "RandomUniform",
        One(|b, node| of_shape(b, node, random_uniform)),
    ),
    (
        "RandomNormal",
        One(|b, node| of_shape(b, node, random_normal)),
    ),
    (
        "RandomUniformLike",
        One(|b, node| like_input(b, node, random_uniform)),
    ),
    (
        "RandomNormalLike",
        One(|b, node| like_input(b, node, random_normal)),
    ),
    ("Bernoulli", One(bernoulli)),
    ("Multinomial", One(multinomial)),
];

fn constant(b: &Builder, node: &Node) -> Result<Tensor> {
    if let Some(number) = node.int("value_int")? {
        b.scalar(DType::I64, number)
    } else if let Some(number) = node.float("value_float")? {
        b.scalar(DType::F32, number)
    } else if let Some(numbers) = node.ints("value_ints")? {
        b.int_vector(DType::I64, numbers.to_vec())
    } else if let Some(numbers) = node.floats("value_floats")? {
        b.float_vector(DType::F32, numbers)
    } else if let Some(tensor) = node.tensor("value")?.or(node.tensor("sparse_value")?) {
        Ok(tensor)
    } else {
        node.check_all_read()?;
        Err(error!(InvalidFile, "it has no value"))
    }
}

fn constant_of_shape(b: &Builder, node: &Node) -> Result<Tensor> {
    let value = match node.tensor("value")? {
        Some(value) => value,
        None => b.scalar(DType::F32, 0)?,
    };
    ensure!(
        !value.is_four_bit(),
        Unsupported,
        "it does not take 4-bit integers"
    );
    b.broadcast_to(&b.reshape(&value, &[])?, &b.sizes(node.input(0)?)?)
}

fn range(b: &Builder, node: &Node) -> Result<Tensor> {
    // Halves are always widened.
    node.has_no_effect("stash_type");
    let dtype = node.input(0)?.dtype();
    let wide = if dtype.is_float() {
        DType::F64
    } else {
        DType::I64
    };
    let scalar = |input| b.cast(&b.reshape(node.input(input)?, &[])?, wide);
    let [start, limit, delta] = [scalar(0)?, scalar(1)?, scalar(2)?];
    let count = if dtype.is_float() {
        let steps = b.div(b.sub(&limit, &start)?, &delta)?;
        b.size(&b.unary(UnaryFn::Ceil, &steps)?)?
    } else {
        let distance = b.size_sub(b.size(&limit)?, b.size(&start)?)?;
        b.size_div_ceil(distance, b.size(&delta)?)?
    };
    let mut values = b.arange(wide, b.size_max(count, 0)?)?;
    if b.known_scalar(&delta)? != Some(1.into()) {
        values = b.mul(values, delta)?;
    }
    if b.known_scalar(&start)? != Some(0.into()) {
        values = b.add(values, start)?;
    }
    b.cast(&values, dtype)
}

fn eye_like(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [rows, columns] = x.dims()?;
    let dtype = node.dtype("dtype")?.unwrap_or(x.dtype());
    let eye = ops::Eye {
        dtype,
        rows,
        columns,
        diagonal: node.int_or("k", 0)?,
    };
    b.emit(eye, dtype, [rows, columns])
}

fn one_hot(b: &Builder, node: &Node) -> Result<Tensor> {
    let axis = node.int_or("axis", -1)?;
    let depth = b.size(&b.cast(node.input(1)?, DType::I64)?)?;
    let mut indices = b.unsqueeze(&b.cast(node.input(0)?, DType::I64)?, &[axis])?;
    if node.opset >= 11 {
        indices = b.select(&b.less(&indices, 0)?, b.add(&indices, depth)?, &indices)?;
    }
    let mut along_axis = vec![Dim::Fixed(1); indices.rank()];
    along_axis[indices.axis(axis)?] = depth;
    let classes = b.reshape(&b.arange(DType::I64, depth)?, &along_axis)?;
    let values = b.reshape(node.input(2)?, &[Dim::Fixed(2)])?;
    let [off, on] = [b.index(&values, 0, 0)?, b.index(&values, 0, 1)?];
    b.select(&b.equal(indices, classes)?, on, off)
}

type Draw = fn(&Builder, &Node, DType, &[Dim]) -> Result<Tensor>;

fn of_shape(b: &Builder, node: &Node, draw: Draw) -> Result<Tensor> {
    let lens = node.required("shape", Node::ints)?;
    let shape: Vec<_> = lens.iter().copied().map(Dim::Fixed).collect();
    draw(b, node, node.dtype("dtype")?.unwrap_or(DType::F32), &shape)
}

fn like_input(b: &Builder, node: &Node, draw: Draw) -> Result<Tensor> {
    let x = node.input(0)?;
    draw(
        b,
        node,
        node.dtype("dtype")?.unwrap_or(x.dtype()),
        x.shape(),
    )
}

/// A node without a seed takes its place in the model, so that no two draw the same numbers.
fn seed(b: &Builder, node: &Node) -> Result<u64> {
    let place = b.state().provenance.outermost_step().unwrap_or(0);
    Ok(node.float("seed")?.map_or(place as u64, f64::to_bits))
}

fn uniform(
    b: &Builder,
    node: &Node,
    dtype: DType,
    shape: &[Dim],
    [low, high]: [f64; 2],
) -> Result<Tensor> {
    let draw = ops::RandomUniform {
        dtype,
        shape: shape.to_vec(),
        seed: seed(b, node)?,
        low,
        high,
    };
    b.emit(draw, dtype, shape.to_vec())
}

fn random_uniform(b: &Builder, node: &Node, dtype: DType, shape: &[Dim]) -> Result<Tensor> {
    let bounds = [node.float_or("low", 0.0)?, node.float_or("high", 1.0)?];
    uniform(b, node, dtype, shape, bounds)
}

fn random_normal(b: &Builder, node: &Node, dtype: DType, shape: &[Dim]) -> Result<Tensor> {
    let draw = ops::RandomNormal {
        dtype,
        shape: shape.to_vec(),
        seed: seed(b, node)?,
        mean: node.float_or("mean", 0.0)?,
        std: node.float_or("scale", 1.0)?,
    };
    b.emit(draw, dtype, shape.to_vec())
}

fn bernoulli(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let chances = b.widen(x)?;
    let drawn = uniform(b, node, chances.dtype(), x.shape(), [0.0, 1.0])?;
    let dtype = node.dtype("dtype")?.unwrap_or(x.dtype());
    b.cast(&b.less(drawn, chances)?, dtype)
}

/// The class whose logit is largest after Gumbel noise is added has the softmax's distribution.
fn multinomial(b: &Builder, node: &Node) -> Result<Tensor> {
    let logits = b.widen(node.input(0)?)?;
    let [rows, classes] = logits.dims()?;
    let shape = [rows, node.int_or("sample_size", 1)?.into(), classes];
    let drawn = uniform(b, node, logits.dtype(), &shape, [0.0, 1.0])?;
    let exponential = b.unary(UnaryFn::Negative, &b.unary(UnaryFn::Log, &drawn)?)?;
    let noise = b.unary(UnaryFn::Log, &exponential)?;
    let noisy = b.sub(b.unsqueeze(&logits, &[1])?, noise)?;
    let picked = b.reduce(ReduceKind::ArgMax, &noisy, &[-1], false)?;
    b.cast(&picked, node.dtype("dtype")?.unwrap_or(DType::I32))
}
