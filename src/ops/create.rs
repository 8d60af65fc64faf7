//! Ops that make a tensor from attributes.

use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_core::kernel::{BinaryFn, Distribution, Graph, Node, Operand, Random, Scalar};
use tenside_core::tensor::{DType, Shape};

use super::formula::Formula;
use super::literal::{Literal, fill, fit};
use super::{Class, Lowering};
use crate::proto::WireDType;
use crate::proto::{self, arange, create::Constant};

pub(super) fn create(cx: &mut Lowering, m: &proto::Create) -> Result<Operand> {
    let dtype = match (DType::from_optional_wire(m.dtype)?, cx.optional(&m.like)?) {
        (None, Some(like)) => like.dtype,
        _ => DType::from_wire(m.dtype)?,
    };
    let shape = cx.shape_or_like(&m.shape, &m.like)?;
    let literal = Literal {
        data: &m.data,
        values: &m.values,
        int_values: &m.int_values,
    };
    let scalar = match m.constant {
        None => return literal.lower(cx, dtype, shape),
        Some(Constant::Fill(value)) => Scalar::Float(value),
        Some(Constant::IntFill(value)) => Scalar::Int(value.into()),
    };
    ensure!(
        literal.forms() == 0,
        InvalidData,
        "give a fill or the elements, not both"
    );
    let output = cx.output(dtype, shape)?;
    fill(cx, &output, fit(scalar, dtype, Reason::InvalidData)?)?;
    Ok(output)
}

fn axis_len(cx: &Lowering, m: &proto::AxisOf) -> Result<usize> {
    let shape = cx.input(&m.input)?.shape();
    Ok(shape[shape.axis(m.axis)?])
}

pub(super) fn size_of(cx: &mut Lowering, m: &proto::AxisOf) -> Result<Operand> {
    let length = axis_len(cx, m)?;
    Ok(cx.give_size(Scalar::Int(length as i128)))
}

/// The vector of `start + i * step`.
pub(super) fn steps(
    graph: &mut Graph,
    dtype: DType,
    [start, step]: [Scalar; 2],
    count: usize,
) -> Result<Operand> {
    let mut f = Formula::new(if dtype.is_float() {
        DType::F64
    } else {
        DType::I64
    });
    let (index, step) = (f.push(Node::Position), f.push(Node::Constant(step)));
    let distance = f.binary(BinaryFn::Multiply, index, step);
    let start = f.push(Node::Constant(start));
    f.binary(BinaryFn::Add, start, distance);
    f.finish_as(graph, dtype, Shape::new([count])?)
}

pub(super) fn arange(cx: &mut Lowering, m: &proto::Arange) -> Result<Operand> {
    let dtype = Class::Number.dtype_or(m.dtype, DType::I64)?;
    let start = match m.first {
        None => Scalar::Int(0),
        Some(arange::First::Start(value)) => Scalar::Float(value),
        Some(arange::First::IntStart(value)) => Scalar::Int(value.into()),
    };
    let step = match m.increment {
        None => Scalar::Int(1),
        Some(arange::Increment::Step(value)) => Scalar::Float(value),
        Some(arange::Increment::IntStep(value)) => Scalar::Int(value.into()),
    };
    ensure!(
        start.to_f64().is_finite() && step.to_f64().is_finite() && step.to_f64() != 0.0,
        InvalidAttribute,
        "start and step must be finite, and step must not be 0"
    );
    let fitted = |scalar, dtype| fit(scalar, dtype, Reason::InvalidAttribute);
    let (start, step) = if dtype.is_float() {
        (Scalar::Float(start.to_f64()), Scalar::Float(step.to_f64()))
    } else {
        (fitted(start, dtype)?, fitted(step, DType::I64)?)
    };
    let count = match &m.end {
        None => bail!(InvalidAttribute, "give `stop`, `int_stop` or `length`"),
        Some(arange::End::Length(axis)) => axis_len(cx, axis)?,
        Some(arange::End::Stop(stop)) => count_to(start, Scalar::Float(*stop), step)?,
        Some(arange::End::IntStop(stop)) => count_to(start, Scalar::Int((*stop).into()), step)?,
    };
    let output = steps(cx, dtype, [start, step], count)?;
    if let (Scalar::Int(start), Scalar::Int(step), 1..) = (start, step, count) {
        fitted(Scalar::Int(start + step * (count as i128 - 1)), dtype)?;
    }
    Ok(output)
}

fn count_to(start: Scalar, stop: Scalar, step: Scalar) -> Result<usize> {
    ensure!(
        stop.to_f64().is_finite(),
        InvalidAttribute,
        "stop must be finite"
    );
    Ok(match (start, stop, step) {
        (Scalar::Int(start), Scalar::Int(stop), Scalar::Int(step)) => {
            let distance = ((stop - start) * step.signum()).max(0);
            let count = distance.unsigned_abs().div_ceil(step.unsigned_abs());
            count.try_into().unwrap_or(usize::MAX)
        }
        _ => ((stop.to_f64() - start.to_f64()) / step.to_f64()).ceil() as usize,
    })
}

pub(super) fn linspace(cx: &mut Lowering, m: &proto::Linspace) -> Result<Operand> {
    let dtype = Class::Float.dtype_or(m.dtype, DType::F32)?;
    let count = Shape::from_wire(&[m.count])?.count();
    let ends_at_stop = !m.exclude_stop && count > 1;
    let step = (m.stop - m.start) / (count - usize::from(ends_at_stop)) as f64;
    let output = steps(cx, dtype, [m.start, step].map(Scalar::Float), count)?;
    if ends_at_stop {
        fill(cx, &output.narrow(0, count - 1, 1), Scalar::Float(m.stop))?;
    }
    Ok(output)
}

/// Views of each element's row plus `diagonal`, and of its column, for a matrix of this size.
pub(super) fn coordinates(
    graph: &mut Graph,
    [rows, columns]: [usize; 2],
    diagonal: i64,
) -> Result<[Operand; 2]> {
    let diagonal = diagonal.clamp(-(rows as i64), columns as i64);
    let mut counting = |start: i64, count| {
        let numbers = [start.into(), 1].map(Scalar::Int);
        steps(graph, DType::I64, numbers, count)
    };
    Ok([
        counting(diagonal, rows)?.insert_axis(1),
        counting(0, columns)?,
    ])
}

pub(super) fn eye(cx: &mut Lowering, m: &proto::Eye) -> Result<Operand> {
    let dtype = Class::Plain.dtype_or(m.dtype, DType::F32)?;
    let shape = Shape::from_wire(&[m.rows, m.columns.unwrap_or(m.rows)])?;
    let [row, column] = coordinates(cx, [shape[0], shape[1]], m.diagonal)?;
    let mut f = Formula::new(DType::I64);
    let row = f.input(&row);
    f.with_input(BinaryFn::Equal, row, &column);
    f.finish(cx, dtype)
}

pub(super) fn random_uniform(cx: &mut Lowering, m: &proto::RandomUniform) -> Result<Operand> {
    let (low, high) = (m.low, m.high.unwrap_or(1.0));
    ensure!(
        low <= high && (high - low).is_finite(),
        InvalidAttribute,
        "{low:?} to {high:?} is not a finite range"
    );
    let distribution = Distribution::Uniform { low, high };
    random(cx, m.dtype, &m.shape, m.seed, distribution)
}

pub(super) fn random_normal(cx: &mut Lowering, m: &proto::RandomNormal) -> Result<Operand> {
    let (mean, std) = (m.mean, m.std.unwrap_or(1.0));
    ensure!(
        mean.is_finite() && std.is_finite() && std >= 0.0,
        InvalidAttribute,
        "mean and std must be finite, and std must not be negative"
    );
    let distribution = Distribution::Normal { mean, std };
    random(cx, m.dtype, &m.shape, m.seed, distribution)
}

fn random(
    graph: &mut Graph,
    dtype: i32,
    shape: &[i64],
    seed: u64,
    distribution: Distribution,
) -> Result<Operand> {
    let dtype = Class::Float.dtype_or(dtype, DType::F32)?;
    let output = graph.output(dtype, Shape::from_wire(shape)?)?;
    graph.emit(Random {
        distribution,
        seed,
        output: output.clone(),
    });
    Ok(output)
}
