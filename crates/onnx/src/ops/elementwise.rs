//! Arithmetic, comparisons and conversions.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BinaryFn, UnaryFn};
use tenside_core::tensor::{DType, Kind};
use tenside_graph::ops::{self, Predicate};

use super::translation::Family;
use super::translation::Translation::{Many, One};
use crate::builder::{Arg, Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("Identity", One(|_, node| node.input(0).cloned())),
    ("Abs", One(|b, node| unary(b, node, UnaryFn::Abs))),
    ("Neg", One(|b, node| unary(b, node, UnaryFn::Negative))),
    ("Sign", One(|b, node| unary(b, node, UnaryFn::Sign))),
    ("Sqrt", One(|b, node| unary(b, node, UnaryFn::Sqrt))),
    (
        "Reciprocal",
        One(|b, node| unary(b, node, UnaryFn::Reciprocal)),
    ),
    ("Exp", One(|b, node| unary(b, node, UnaryFn::Exp))),
    ("Expm1", One(|b, node| unary(b, node, UnaryFn::Expm1))),
    ("Log", One(|b, node| unary(b, node, UnaryFn::Log))),
    ("Log1p", One(|b, node| unary(b, node, UnaryFn::Log1p))),
    ("Sin", One(|b, node| unary(b, node, UnaryFn::Sin))),
    ("Cos", One(|b, node| unary(b, node, UnaryFn::Cos))),
    ("Tan", One(|b, node| unary(b, node, UnaryFn::Tan))),
    ("Asin", One(|b, node| unary(b, node, UnaryFn::Asin))),
    ("Acos", One(|b, node| unary(b, node, UnaryFn::Acos))),
    ("Atan", One(|b, node| unary(b, node, UnaryFn::Atan))),
    ("Sinh", One(|b, node| unary(b, node, UnaryFn::Sinh))),
    ("Cosh", One(|b, node| unary(b, node, UnaryFn::Cosh))),
    ("Tanh", One(|b, node| unary(b, node, UnaryFn::Tanh))),
    ("Asinh", One(|b, node| unary(b, node, UnaryFn::Asinh))),
    ("Acosh", One(|b, node| unary(b, node, UnaryFn::Acosh))),
    ("Atanh", One(|b, node| unary(b, node, UnaryFn::Atanh))),
    ("Erf", One(|b, node| unary(b, node, UnaryFn::Erf))),
    ("Floor", One(|b, node| unary(b, node, UnaryFn::Floor))),
    ("Ceil", One(|b, node| unary(b, node, UnaryFn::Ceil))),
    ("Round", One(|b, node| unary(b, node, UnaryFn::Round))),
    ("Add", One(|b, node| binary(b, node, BinaryFn::Add))),
    ("Sub", One(|b, node| binary(b, node, BinaryFn::Subtract))),
    ("Mul", One(|b, node| binary(b, node, BinaryFn::Multiply))),
    (
        "Div",
        One(|b, node| divide(b, node.input(0)?, node.input(1)?)),
    ),
    ("Mod", One(modulo)),
    ("Pow", One(pow)),
    ("Sum", One(|b, node| fold(b, node, BinaryFn::Add))),
    ("Max", One(|b, node| fold(b, node, BinaryFn::Maximum))),
    ("Min", One(|b, node| fold(b, node, BinaryFn::Minimum))),
    ("Mean", One(mean)),
    ("Clip", One(clip)),
    (
        "BitwiseAnd",
        One(|b, node| binary(b, node, BinaryFn::BitwiseAnd)),
    ),
    (
        "BitwiseOr",
        One(|b, node| binary(b, node, BinaryFn::BitwiseOr)),
    ),
    (
        "BitwiseXor",
        One(|b, node| binary(b, node, BinaryFn::BitwiseXor)),
    ),
    ("BitwiseNot", One(bitwise_not)),
    ("BitShift", One(bit_shift)),
    ("Not", One(|b, node| b.not(node.input(0)?))),
    (
        "And",
        One(|b, node| compare(b, node, BinaryFn::And, [0, 1])),
    ),
    ("Or", One(|b, node| compare(b, node, BinaryFn::Or, [0, 1]))),
    (
        "Xor",
        One(|b, node| compare(b, node, BinaryFn::Xor, [0, 1])),
    ),
    (
        "Equal",
        One(|b, node| compare(b, node, BinaryFn::Equal, [0, 1])),
    ),
    (
        "Less",
        One(|b, node| compare(b, node, BinaryFn::Less, [0, 1])),
    ),
    (
        "Greater",
        One(|b, node| compare(b, node, BinaryFn::Less, [1, 0])),
    ),
    (
        "LessOrEqual",
        One(|b, node| compare(b, node, BinaryFn::LessEqual, [0, 1])),
    ),
    (
        "GreaterOrEqual",
        One(|b, node| compare(b, node, BinaryFn::LessEqual, [1, 0])),
    ),
    (
        "IsNaN",
        One(|b, node| b.classify(Predicate::IsNan, &plain(b, node.input(0)?)?)),
    ),
    ("IsInf", One(is_inf)),
    (
        "Where",
        One(|b, node| b.select(node.input(0)?, node.input(1)?, node.input(2)?)),
    ),
    (
        "Cast",
        One(|b, node| cast(b, node, node.required("to", Node::dtype)?)),
    ),
    (
        "CastLike",
        One(|b, node| cast(b, node, node.input(1)?.dtype())),
    ),
    ("BitCast", One(bit_cast)),
    ("Dropout", Many(dropout)),
];

fn unary(b: &Builder, node: &Node, function: UnaryFn) -> Result<Tensor> {
    b.unary(function, node.input(0)?)
}

fn binary(b: &Builder, node: &Node, function: BinaryFn) -> Result<Tensor> {
    b.arithmetic(function, node.input(0)?, node.input(1)?)
}

fn compare(b: &Builder, node: &Node, function: BinaryFn, order: [usize; 2]) -> Result<Tensor> {
    b.compare(function, node.input(order[0])?, node.input(order[1])?)
}

fn fold(b: &Builder, node: &Node, function: BinaryFn) -> Result<Tensor> {
    let inputs = node.inputs()?;
    let mut rest = inputs[1..].iter();
    rest.try_fold(inputs[0].clone(), |all, x| b.arithmetic(function, all, x))
}

/// An 8-bit float as an f32, and anything else as it is.
fn plain(b: &Builder, x: &Tensor) -> Result<Tensor> {
    match x.dtype().is_plain() {
        true => Ok(x.clone()),
        false => b.widen(x),
    }
}

/// A quotient of integers is rounded toward zero.
pub(super) fn divide(b: &Builder, x: &Tensor, y: impl Into<Arg>) -> Result<Tensor> {
    let y = y.into();
    if x.dtype().is_float() {
        return b.div(x, y);
    }
    let floor = b.floor_div(x, y.clone())?;
    if x.dtype().kind() == Kind::Unsigned {
        return Ok(floor);
    }
    let is_negative = b.less(&floor, 0)?;
    if b.known_scalar(&is_negative)? == Some(0.into()) {
        return Ok(floor);
    }
    let was_rounded = b.and(is_negative, b.not_equal(b.remainder(x, y)?, 0)?)?;
    b.add(floor, b.cast(&was_rounded, x.dtype())?)
}

fn modulo(b: &Builder, node: &Node) -> Result<Tensor> {
    match node.flag("fmod", false)? {
        true => binary(b, node, BinaryFn::Fmod),
        false => binary(b, node, BinaryFn::Remainder),
    }
}

/// The exponent may have another dtype than the base.
fn pow(b: &Builder, node: &Node) -> Result<Tensor> {
    let base = node.input(0)?;
    let exponent = node.input(1)?;
    let known = b.known_scalar(exponent)?.map(|number| number.to_f64());
    if exponent.rank() <= base.rank() && known == Some(2.0) {
        return b.mul(base, base);
    }
    if exponent.rank() <= base.rank() && known == Some(3.0) {
        let wide = b.widen(base)?;
        return b.cast(&b.mul(b.mul(&wide, &wide)?, &wide)?, base.dtype());
    }
    let common = match [base.dtype(), exponent.dtype()] {
        [own, other] if own == other => own,
        [own, other] if own.is_integer() && other.is_integer() => DType::I64,
        _ => DType::F64,
    };
    let power = b.pow(b.cast(base, common)?, b.cast(exponent, common)?)?;
    b.cast(&power, base.dtype())
}

fn mean(b: &Builder, node: &Node) -> Result<Tensor> {
    let count = node.inputs()?.len() as f64;
    b.div(fold(b, node, BinaryFn::Add)?, count)
}

/// Before opset 11, the bounds are attributes.
fn clip(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    if node.opset < 11 {
        let min = node.float_or("min", f32::MIN)?;
        return b.clip(x, min, node.float_or("max", f32::MAX)?);
    }
    let mut clipped = x.clone();
    for (input, limit) in [(1, BinaryFn::Maximum), (2, BinaryFn::Minimum)] {
        if let Some(bound) = node.optional(input) {
            clipped = b.arithmetic(limit, clipped, b.reshape(bound, &[])?)?;
        }
    }
    Ok(clipped)
}

fn bitwise_not(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let all_ones = b.cast(&b.scalar(DType::I64, -1)?, x.dtype())?;
    b.arithmetic(BinaryFn::BitwiseXor, x, all_ones)
}

fn bit_shift(b: &Builder, node: &Node) -> Result<Tensor> {
    match node.required("direction", Node::string)? {
        "LEFT" => binary(b, node, BinaryFn::ShiftLeft),
        "RIGHT" => binary(b, node, BinaryFn::ShiftRight),
        other => Err(unsupported_setting("direction", other)),
    }
}

fn is_inf(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = plain(b, node.input(0)?)?;
    let detects = |name, infinity| {
        Ok(if node.flag(name, true)? {
            infinity
        } else {
            f64::NAN
        })
    };
    let positive: Result<f64> = detects("detect_positive", f64::INFINITY);
    let negative = detects("detect_negative", f64::NEG_INFINITY);
    // Nothing equals NaN.
    b.or(b.equal(&x, positive?)?, b.equal(&x, negative?)?)
}

fn cast(b: &Builder, node: &Node, dtype: DType) -> Result<Tensor> {
    // It is for FLOAT8E8M0 alone, which is refused.
    node.has_no_effect("round_mode");
    let saturate = node.flag("saturate", true)? && dtype.kind() == Kind::SmallFloat;
    let mut x = node.input(0)?.clone();
    if x.is_four_bit() {
        x = b.cast(&x, DType::I16)?;
    }
    if !saturate || x.dtype() == dtype {
        return b.cast(&x, dtype);
    }
    let convert = ops::ToDtype {
        input: b.value(&x)?,
        dtype: Some(dtype),
        like: None,
        saturate,
    };
    b.emit(convert, dtype, x.shape().to_vec())
}

fn bit_cast(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let dtype = node.required("to", Node::dtype)?;
    ensure!(
        dtype.block_bytes() == x.dtype().block_bytes(),
        InvalidDtype,
        "{dtype} is not as wide as the elements of {x}"
    );
    let input = b.value(x)?;
    b.emit(ops::Bitcast { input, dtype }, dtype, x.shape().to_vec())
}

fn dropout(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    node.has_no_effect("ratio");
    node.has_no_effect("seed");
    let is_zero = |x| Ok(b.known_scalar(x)?.is_some_and(|own| own.to_f64() == 0.0));
    let drops_none: Result<bool> = node.optional(1).map_or(Ok(false), is_zero);
    ensure!(
        node.optional(2).map_or(Ok(true), is_zero)? || drops_none?,
        Unsupported,
        "training_mode must be a constant that is false"
    );
    let x = node.input(0)?;
    let mask_dtype = if node.opset < 10 {
        x.dtype()
    } else {
        DType::Bool
    };
    let mask = b.broadcast_to(&b.scalar(mask_dtype, 1)?, x.shape())?;
    Ok(vec![x.clone(), mask])
}
