//! Evaluates an elementwise expression a chunk at a time. Each node has a *register*, a buffer that
//! holds its values for one chunk.

mod activation;
mod functions;
mod tiling;

use std::ops::Range;

use smallvec::SmallVec;
use tenside_core::error::Result;
use tenside_core::kernel::{Convert, MAX_FUSED_NODES, Map, Node, Scalar, Slot};

use self::activation::Activation;
pub(super) use self::functions::Functions;
use self::tiling::MapTiling;
use super::convert;
use crate::Cpu;
use crate::operands::flat::{Reader, Writer};
use crate::operands::strided::outgrows_cache;
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::{Isa, vectorized};
use crate::simd::number::with_number;
use crate::simd::stream::Fence;

/// The copy that a map amounts to, if it only passes an input on.
fn as_copy(map: &Map) -> Option<Convert> {
    let [Node::Input(nth)] = map.expr[..] else {
        return None;
    };
    let dtype = map.compute.dtype();
    (map.inputs[nth].dtype == dtype && map.output.dtype == dtype).then(|| Convert {
        input: map.inputs[nth].clone(),
        output: map.output.clone(),
        saturate: false,
    })
}

pub(super) fn scratch(cpu: &Cpu, map: &Map) -> usize {
    if let Some(copy) = as_copy(map) {
        return convert::scratch(cpu, &copy);
    }
    let MapTiling { width, tiles, .. } = MapTiling::new(map);
    cpu.workers(tiles) * map.compute.dtype().bytes_for(map.expr.len() * width)
}

pub(super) fn run(cx: &Context<'_>, map: &Map) -> Result<()> {
    if let Some(activation) = Activation::of(map)
        && outgrows_cache(&map.output)
        && !cx.source(&map.inputs[0]).is_in_place()
    {
        return stream_activation(cx, map, activation);
    }
    if let Some(copy) = as_copy(map) {
        return convert::run(cx, &copy);
    }
    with_number!(map.compute, |T| run_in::<T>(cx, map))
}

fn stream_activation(cx: &Context<'_>, map: &Map, activation: Activation) -> Result<()> {
    let MapTiling {
        width,
        tile_len,
        tiles,
    } = MapTiling::new(map);
    let input = &map.inputs[0];
    let input = &cx.source(input).all::<f32>()[input.layout.offset()..][..input.count()];
    // SAFETY: each thread's state has a fence, and each chunk is written once.
    let output = unsafe { cx.writer(&map.output).streaming(true) };
    let start = || Ok((cx.scratch::<f32>(width)?, Fence));
    cx.tiles_with(tiles, start, |(stage, _), tile| {
        for chunk in pieces(piece(input.len(), tile_len, tile), width) {
            let results = &mut stage[..chunk.len()];
            activation.apply(cx.isa(), &input[chunk.clone()], results);
            // SAFETY: chunks do not overlap.
            unsafe { output.store(chunk.start, results) };
        }
        Ok(())
    })
}

fn run_in<T: Functions>(cx: &Context<'_>, map: &Map) -> Result<()> {
    let evaluator = Evaluator::new(cx, map, None);
    let is_in_place = evaluator.inputs.iter().flatten().any(Reader::is_in_place);
    let is_large = outgrows_cache(&map.output);
    let streams = is_large && !is_in_place;
    // SAFETY: each thread's state has a fence, and each chunk is written once.
    let output = unsafe { cx.writer(&map.output).streaming(streams) };
    let MapTiling {
        width,
        tile_len,
        tiles,
    } = MapTiling::new(map);
    let count = map.output.count();
    let start = || {
        let mut registers = cx.scratch::<T>(map.expr.len() * width)?;
        evaluator.fill_constants(&mut registers, width);
        Ok((registers, HeldRows::default(), Fence))
    };
    cx.tiles_with(tiles, start, |(registers, held, _), tile| {
        for chunk in pieces(piece(count, tile_len, tile), width) {
            if is_large {
                for input in evaluator.inputs.iter().flatten() {
                    input.read_ahead(chunk.start, chunk.len());
                }
            }
            if chunk.start < held.range.start || chunk.end > held.range.end {
                *held = evaluator.hold_rows(&chunk, registers, width);
            }
            let given = Given {
                supplied: &[],
                held: held.nodes,
            };
            // SAFETY: chunks do not overlap.
            unsafe { evaluator.store_given(chunk, given, registers, width, &output) };
        }
        Ok(())
    })
}

/// The broadcast rows that registers hold from an earlier chunk.
#[derive(Default)]
struct HeldRows {
    /// A bit for each of the first 64 nodes.
    nodes: u64,
    /// The chunks within this range may use them.
    range: Range<usize>,
}

/// The values of a chunk's inputs that need not be read.
#[derive(Clone, Copy)]
struct Given<'r, T> {
    supplied: &'r [T],
    /// As in [`HeldRows`].
    held: u64,
}

pub(super) struct Evaluator<'a> {
    isa: Isa,
    expr: &'a [Node],
    /// A reader for each input, or `None` for one whose values the caller supplies.
    inputs: SmallVec<[Option<Reader<'a>>; 3]>,
}

impl<'a> Evaluator<'a> {
    /// Inputs in the slot `supplied` are not read from memory. The caller passes their values with
    /// each chunk, as an epilogue does with its sums.
    pub(super) fn new(cx: &Context<'a>, map: &'a Map, supplied: Option<Slot>) -> Self {
        let inputs = map.inputs.iter();
        let inputs = inputs.map(|x| (Some(x.slot) != supplied).then(|| cx.reader(x)));
        Self {
            isa: cx.isa(),
            expr: &map.expr,
            inputs: inputs.collect(),
        }
    }

    /// Fills the registers of constant nodes. `registers` has `width` elements for each node.
    pub(super) fn fill_constants<T: Functions>(&self, registers: &mut [T], width: usize) {
        for (node, register) in self.expr.iter().zip(registers.chunks_mut(width)) {
            match *node {
                Node::Constant(Scalar::Float(value)) => register.fill(T::from_f64(value)),
                Node::Constant(Scalar::Int(value)) => register.fill(match i64::try_from(value) {
                    Ok(value) => T::from_i64(value),
                    Err(_) => T::from_u64(value as u64),
                }),
                _ => {}
            }
        }
    }

    /// Loads each input that repeats from this chunk to the next. Chunks start at multiples of `width`.
    fn hold_rows<T: Functions>(
        &self,
        chunk: &Range<usize>,
        registers: &mut [T],
        width: usize,
    ) -> HeldRows {
        let mut held = HeldRows {
            nodes: 0,
            range: chunk.start..usize::MAX,
        };
        for (place, node) in self.expr.iter().enumerate().take(u64::BITS as usize) {
            if let Node::Input(nth) = *node
                && let Some(input) = &self.inputs[nth]
                && let Some([period, span]) = input.repeats()
                && width.is_multiple_of(period)
            {
                let end = (chunk.start / span + 1) * span;
                held.range.end = held.range.end.min(end);
                if chunk.end < end {
                    input.load(chunk.start, &mut registers[place * width..][..chunk.len()]);
                    held.nodes |= 1 << place;
                }
            }
        }
        held
    }

    /// Evaluates a chunk, and writes it to the output.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to that chunk of the output.
    pub(super) unsafe fn store<T: Functions>(
        &self,
        chunk: Range<usize>,
        supplied: &[T],
        registers: &mut [T],
        width: usize,
        output: &Writer<'_>,
    ) {
        let given = Given { supplied, held: 0 };
        // SAFETY: as the caller promises.
        unsafe { self.store_given(chunk, given, registers, width, output) }
    }

    /// # Safety
    ///
    /// As for [`Self::store`].
    unsafe fn store_given<T: Functions>(
        &self,
        chunk: Range<usize>,
        given: Given<'_, T>,
        registers: &mut [T],
        width: usize,
        output: &Writer<'_>,
    ) {
        let is_computed = !matches!(self.expr.last(), Some(Node::Input(_) | Node::Constant(_)));
        let first = chunk.start;
        // SAFETY: as the caller promises.
        unsafe {
            if is_computed && output.is_direct::<T>(first, chunk.len()) {
                self.evaluate_into(chunk, given, registers, width, Some(output));
            } else {
                output.store(
                    first,
                    self.evaluate_into(chunk, given, registers, width, None),
                );
            }
        }
    }

    /// Evaluates a chunk, and leaves the results in a register.
    pub(super) fn evaluate<'r, T: Functions>(
        &'r self,
        chunk: Range<usize>,
        supplied: &'r [T],
        registers: &'r mut [T],
        width: usize,
    ) -> &'r [T] {
        let given = Given { supplied, held: 0 };
        // SAFETY: no output is given.
        unsafe { self.evaluate_into(chunk, given, registers, width, None) }
    }

    /// Evaluates a chunk. If the output can lend that chunk, the last node writes straight into it.
    ///
    /// # Safety
    ///
    /// If an output is given, the caller has exclusive access to that chunk of it for as long as it
    /// keeps the result.
    unsafe fn evaluate_into<'r, T: Functions>(
        &'r self,
        chunk: Range<usize>,
        given: Given<'r, T>,
        registers: &'r mut [T],
        width: usize,
        output: Option<&Writer<'r>>,
    ) -> &'r [T] {
        let mut values = SmallVec::<[&[T]; MAX_FUSED_NODES]>::new();
        let last = self.expr.len() - 1;
        for (&node, register) in self.expr.iter().zip(registers.chunks_mut(width)) {
            let output = output.filter(|_| values.len() == last);
            // SAFETY: the caller has exclusive access to the chunk. No earlier node borrows it,
            // because a reader copies an input that shares the output's buffer.
            let direct = output.and_then(|to| unsafe { to.direct(chunk.start, chunk.len()) });
            let register = direct.unwrap_or(&mut register[..chunk.len()]);
            let is_held = given.held.unbounded_shr(values.len() as u32) & 1 == 1;
            values.push(match node {
                Node::Constant(_) => register,
                _ if is_held => register,
                Node::Input(nth) => {
                    let input = self.inputs[nth].as_ref();
                    input.map_or(given.supplied, |input| input.read(chunk.start, register))
                }
                _ => compute(self.isa, node, chunk.start, &values, register),
            });
        }
        values[last]
    }
}

fn compute<'r, T: Functions>(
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

#[cfg(test)]
mod tests;
