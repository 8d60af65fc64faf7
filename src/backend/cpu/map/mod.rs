//! Evaluates an expression a chunk at a time, with a register of that many elements for each node.

mod functions;

use smallvec::SmallVec;

pub(super) use self::functions::Functions;
use super::flat::{Reader, Writer};
use super::isa::{Isa, vectorized};
use super::number::with_number;
use super::tiling::{CHUNK, TILE, piece, pieces};
use super::{Context, Cpu};
use crate::error::Result;
use crate::kernel::{Map, Node, Scalar};

pub(super) fn scratch(cpu: &Cpu, map: &Map) -> usize {
    let count = map.output.count();
    let registers = map
        .compute
        .dtype()
        .bytes_for(map.expr.len() * count.min(CHUNK));
    cpu.workers(count.div_ceil(TILE)) * registers
}

pub(super) fn run(cx: &Context<'_>, map: &Map) -> Result<()> {
    with_number!(map.compute, |T| run_in::<T>(cx, map))
}

fn run_in<T: Functions>(cx: &Context<'_>, map: &Map) -> Result<()> {
    let inputs = map.inputs.iter().map(|input| Reader::new(cx, input));
    let inputs: SmallVec<[Reader; 3]> = inputs.collect();
    let output = Writer::new(cx, &map.output);
    let count = map.output.count();
    let width = count.min(CHUNK);
    let start = || {
        let mut registers = cx.scratch::<T>(map.expr.len() * width)?;
        for (node, register) in map.expr.iter().zip(registers.chunks_mut(width)) {
            match *node {
                Node::Constant(Scalar::Float(value)) => register.fill(T::from_f64(value)),
                Node::Constant(Scalar::Int(value)) => register.fill(match i64::try_from(value) {
                    Ok(value) => T::from_i64(value),
                    Err(_) => T::from_u64(value as u64),
                }),
                _ => {}
            }
        }
        Ok(registers)
    };
    let last = map.expr.len() - 1;
    let last_is_computed = !matches!(map.expr[last], Node::Input(_) | Node::Constant(_));
    cx.tiles_with(count.div_ceil(TILE), start, |registers, tile| {
        for chunk in pieces(piece(count, TILE, tile), width) {
            let mut values: SmallVec<[&[T]; 8]> = SmallVec::new();
            let mut written = false;
            for (&node, register) in map.expr.iter().zip(registers.chunks_mut(width)) {
                let mut register = &mut register[..chunk.len()];
                if values.len() == last && last_is_computed {
                    // SAFETY: chunks do not overlap. An input that shares the output's buffer has
                    // been copied to its register, since a reader never lends such a one.
                    if let Some(direct) = unsafe { output.direct(chunk.start, chunk.len()) } {
                        (register, written) = (direct, true);
                    }
                }
                values.push(match node {
                    Node::Input(input) => inputs[input].read(chunk.start, register),
                    _ => evaluate(cx.isa(), node, chunk.start, &values, register),
                });
            }
            if !written {
                // SAFETY: chunks do not overlap.
                unsafe { output.store(chunk.start, values[last]) };
            }
        }
        Ok(())
    })
}

fn evaluate<'r, T: Functions>(
    isa: Isa,
    node: Node,
    first: usize,
    values: &[&[T]],
    out: &'r mut [T],
) -> &'r [T] {
    match node {
        Node::Input(_) | Node::Constant(_) => {}
        Node::Position => vectorized!(isa, |_| {
            for (out, position) in out.iter_mut().zip(first..) {
                *out = T::from_i64(position as i64);
            }
        }),
        Node::Unary(function, x) => T::unary(isa, function, values[x], out),
        Node::Binary(function, a, b) => T::binary(isa, function, values[a], values[b], out),
        Node::Select(condition, a, b) => vectorized!(isa, |_| {
            let choices = values[condition]
                .iter()
                .zip(values[a].iter().zip(values[b]));
            for (out, (&condition, (&a, &b))) in out.iter_mut().zip(choices) {
                *out = if condition != T::ZERO { a } else { b };
            }
        }),
    }
    out
}
