//! Rotary position embedding and the LSTM cell, both made of maps.

use smallvec::smallvec;
use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::{BinaryFn, Compute, Node, Operand, UnaryFn};
use tenside_core::tensor::{DType, Shape};

use super::formula::Formula;
use super::{Class, Lowering, Results, choice, need_rank, same_dtype};
use crate::proto::{self, RopeLayout, rope::Spectrum};

fn frequencies(cx: &mut Lowering, m: &proto::Rope, size: usize) -> Result<Operand> {
    match &m.spectrum {
        None => bail!(InvalidAttribute, "give `base` or `frequencies`"),
        Some(Spectrum::Frequencies(name)) => {
            let given = cx.typed(name, Class::Float)?;
            ensure!(
                given.rank() == 1 && given.count() <= size / 2,
                InvalidShape,
                "frequencies must be a vector of at most {} elements",
                size / 2
            );
            Ok(given.clone())
        }
        &Some(Spectrum::Base(base)) => {
            ensure!(base > 0.0, InvalidAttribute, "base must be positive");
            ensure!(
                size.is_multiple_of(2),
                InvalidShape,
                "the last axis must be even"
            );
            let mut f = Formula::new(DType::F64);
            let pair = f.push(Node::Position);
            let exponent = f.with_constant(BinaryFn::Multiply, pair, -2.0 / size as f64);
            let base = f.constant(base);
            f.binary(BinaryFn::Pow, base, exponent);
            f.finish_as(cx, DType::F64, Shape::new([size / 2])?)
        }
    }
}

pub(super) fn rope(cx: &mut Lowering, m: &proto::Rope) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Float)?;
    let positions = cx.typed(&m.positions, Class::Number)?;
    need_rank(x, 1)?;
    let (last, size) = (x.rank() - 1, x.size_from_end(0));
    positions.broadcast_to(&x.shape().splice(last..last + 1, &[])?)?;
    let frequencies = frequencies(cx, m, size)?;
    let pairs = frequencies.count();
    let (second, step) = match choice(m.layout, "rope layout")? {
        RopeLayout::Interleaved => (1, 2),
        RopeLayout::HalfSplit => (pairs, 1),
        RopeLayout::Unspecified => bail!(InvalidAttribute, "choose a `layout`; models differ"),
    };

    // Late in a long context an angle needs f64, though its sine does not.
    let mut wave = |function| {
        let mut f = Formula::new(DType::F64);
        let position = f.input(&positions.insert_axis(positions.rank()));
        let angle = f.with_input(BinaryFn::Multiply, position, &frequencies);
        f.unary(function, angle);
        f.finish(cx, Compute::of(x.dtype).dtype())
    };
    let (cos, sin) = (wave(UnaryFn::Cos)?, wave(UnaryFn::Sin)?);

    let output = cx.output(x.dtype, x.shape().clone())?;
    let half = |x: &Operand, start| x.view(x.layout.stride_through(last, start, pairs, step));
    for (own, other, sign) in [(0, second, BinaryFn::Subtract), (second, 0, BinaryFn::Add)] {
        let mut f = Formula::new(x.dtype);
        let (along, across) = (f.input(&half(x, own)), f.input(&half(x, other)));
        let along = f.with_input(BinaryFn::Multiply, along, &cos);
        let across = f.with_input(BinaryFn::Multiply, across, &sin);
        f.binary(sign, along, across);
        f.write(cx, &half(&output, own))?;
    }
    let rest = |x: &Operand| x.narrow(last, 2 * pairs, size - 2 * pairs);
    cx.assign(&rest(&output), &rest(x))?;
    Ok(output)
}

pub(super) fn lstm_cell(cx: &mut Lowering, m: &proto::LstmCell) -> Result<Results> {
    let (gates, cell) = (cx.typed(&m.gates, Class::Float)?, cx.input(&m.cell)?);
    same_dtype(gates, cell)?;
    need_rank(cell, 1)?;
    let (last, size) = (cell.rank() - 1, cell.size_from_end(0));
    let expected = cell.shape().with(last, 4 * size)?;
    ensure!(
        *gates.shape() == expected,
        InvalidShape,
        "gates must have shape {expected}"
    );
    let gate = |f: &mut Formula, index: usize, activation| {
        let raw = f.input(&gates.narrow(last, index * size, size));
        f.unary(activation, raw)
    };

    let mut f = Formula::new(cell.dtype);
    let forget = gate(&mut f, 1, UnaryFn::Sigmoid);
    let kept = f.with_input(BinaryFn::Multiply, forget, cell);
    let (input, candidate) = (
        gate(&mut f, 0, UnaryFn::Sigmoid),
        gate(&mut f, 2, UnaryFn::Tanh),
    );
    let added = f.binary(BinaryFn::Multiply, input, candidate);
    f.binary(BinaryFn::Add, kept, added);
    let state = f.finish(cx, Compute::of(cell.dtype).dtype())?;

    let mut f = Formula::new(cell.dtype);
    let (output, wide) = (gate(&mut f, 3, UnaryFn::Sigmoid), f.input(&state));
    let squashed = f.unary(UnaryFn::Tanh, wide);
    f.binary(BinaryFn::Multiply, output, squashed);
    Ok(smallvec![
        f.finish(cx, cell.dtype)?,
        cx.cast(&state, cell.dtype)?
    ])
}
