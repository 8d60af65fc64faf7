//! Ops that scale elements by a statistic of their row or channel.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BinaryFn, Compute, Operand, ReduceKind, RowNorm, RowNormKind, UnaryFn};
use tenside_core::tensor::{DType, Layout, Shape};

use super::formula::Formula;
use super::{Class, Lowering, need_rank, need_vector, reduce};
use crate::proto;

fn epsilon(given: Option<f64>, default: f64) -> Result<f64> {
    let eps = given.unwrap_or(default);
    ensure!(
        eps >= 0.0,
        InvalidAttribute,
        "eps must be 0 or more, not {eps:?}"
    );
    Ok(eps)
}

pub(super) fn softmax(cx: &mut Lowering, m: &proto::Softmax, kind: RowNormKind) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Float)?;
    let axis = x.shape().axis(m.axis.unwrap_or(-1))?;
    let output = cx.output(x.dtype, x.shape().clone())?;
    cx.emit(RowNorm {
        kind,
        input: x.move_to_end(&[axis]),
        weight: None,
        bias: None,
        output: output.move_to_end(&[axis]),
    });
    Ok(output)
}

pub(super) fn layer_norm(cx: &mut Lowering, m: &proto::LayerNorm) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Float)?;
    let eps = epsilon(m.eps, 1e-5)?;
    over_last_axes(
        cx,
        x,
        m.axis,
        [&m.weight, &m.bias],
        RowNormKind::Layer { eps },
    )
}

pub(super) fn rms_norm(cx: &mut Lowering, m: &proto::RmsNorm) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Float)?;
    let eps = match x.dtype {
        DType::F64 => epsilon(m.eps, f64::EPSILON)?,
        _ => epsilon(m.eps, f32::EPSILON.into())?,
    };
    over_last_axes(cx, x, m.axis, [&m.weight, ""], RowNormKind::Rms { eps })
}

fn over_last_axes(
    cx: &mut Lowering,
    x: &Operand,
    first_axis: Option<i64>,
    [weight, bias]: [&str; 2],
    kind: RowNormKind,
) -> Result<Operand> {
    let axis = x.shape().axis(first_axis.unwrap_or(-1))?;
    let normalised = x.shape().splice(0..axis, &[])?;
    let row = Shape::new([normalised.count()])?;
    let rows = x.shape().splice(axis..x.rank(), &row)?;
    let mut vector = |name| {
        let given = cx.optional_typed(name, Class::Float)?;
        let flat = given.map(|given| cx.reshape(&given.broadcast_to(&normalised)?, &row));
        flat.transpose()
    };
    let kernel = RowNorm {
        kind,
        weight: vector(weight)?,
        bias: vector(bias)?,
        input: cx.reshape(x, &rows)?,
        output: cx.output(x.dtype, rows)?,
    };
    let output = kernel.output.view(Layout::contiguous(x.shape().clone()));
    cx.emit(kernel);
    Ok(output)
}

pub(super) fn batch_norm(cx: &mut Lowering, m: &proto::BatchNorm) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Float)?;
    need_rank(x, 2)?;
    let per_channel = |name: &str, what| {
        let vector = cx.typed(name, Class::Float)?;
        need_vector(vector, x.shape()[1], what)?;
        Ok((2..x.rank()).fold(vector.clone(), |vector, _| vector.insert_axis(1)))
    };
    let optional = |name: &str, what| (!name.is_empty()).then(|| per_channel(name, what));
    let (mean, variance) = (
        per_channel(&m.mean, "mean")?,
        per_channel(&m.variance, "variance")?,
    );
    let weight = optional(&m.weight, "weight").transpose()?;
    let bias = optional(&m.bias, "bias").transpose()?;

    let mut f = Formula::new(DType::F64);
    let variance = f.input(&variance);
    let padded = f.with_constant(BinaryFn::Add, variance, epsilon(m.eps, 1e-5)?);
    let inverse = f.unary(UnaryFn::Rsqrt, padded);
    if let Some(weight) = &weight {
        f.with_input(BinaryFn::Multiply, inverse, weight);
    }
    let factor = f.finish(cx, Compute::of(x.dtype).dtype())?;

    let mut f = Formula::new(x.dtype);
    let value = f.input(x);
    let centred = f.with_input(BinaryFn::Subtract, value, &mean);
    let scaled = f.with_input(BinaryFn::Multiply, centred, &factor);
    if let Some(bias) = &bias {
        f.with_input(BinaryFn::Add, scaled, bias);
    }
    f.finish(cx, x.dtype)
}

pub(super) fn normalize(cx: &mut Lowering, m: &proto::Normalize) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Float)?;
    let axis = x.shape().axis(m.axis.unwrap_or(-1))?;
    let compute = Compute::of(x.dtype);
    let p = reduce::norm_order(m.p)?;
    let mut eps = epsilon(m.eps, 1e-12)?;
    if eps > 0.0 {
        // A smaller one would round to 0 even when scaled, and a vector of zeros would give NaN.
        eps = eps.max(compute.min_normal() * compute.min_normal());
    }
    let kind = ReduceKind::Divisor { p, eps };
    let divisors = reduce::reduce(cx, x, &[axis], kind, compute.dtype())?;
    let mut f = Formula::new(x.dtype);
    let value = f.input(x);
    f.with_input(BinaryFn::DivideByWide, value, &divisors.insert_axis(axis));
    f.finish(cx, x.dtype)
}
