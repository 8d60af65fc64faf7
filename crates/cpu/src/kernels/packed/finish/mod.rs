//! Turns a small block of sums into results: adds the bias, applies any fused map, and stores them.
//!
//! The commonest maps are applied in registers, by [`Results`]. Any other is evaluated a node at a time.

mod one_pass;
mod results;

use std::ops::Range;

use bytemuck::{cast_slice, pod_read_unaligned};
use smallvec::SmallVec;
use tenside_core::error::Result;
use tenside_core::kernel::{
    Epilogue, MAX_FUSED_NODES, Map, Node, Operand, PANEL_WIDTH, Scalar, Walk,
};
use tenside_core::tensor::DType;

use self::one_pass::OnePass;
pub(super) use self::results::Results;
use super::panel::Panels;
use crate::kernels::map::Functions;
use crate::operands::flat::{Reader, Writer};
use crate::runtime::context::{Context, Scratch};
use crate::simd::isa::{Isa, vectorized};
use crate::simd::number::Number;
use crate::simd::prefetch::PrefetchAddress;

/// The most sums in a block, with the padding of its rows.
pub(crate) const MAX_BLOCK_LEN: usize = 512;
/// The longest row of a block.
pub(super) const MAX_BLOCK_WIDTH: usize = 4 * PANEL_WIDTH;

/// A block of sums. Each row is `width` long, a whole number of panels, and starts with the sums
/// of `columns`.
pub(crate) struct Sums<'s> {
    pub(crate) data: &'s mut [f32],
    pub(crate) width: usize,
    pub(crate) pixels: Range<usize>,
    pub(crate) columns: Range<usize>,
}

/// One of a fused map's inputs.
enum Input<'a> {
    Sums,
    /// It has an element for each column, and is the same for all pixels.
    Columns(&'a [f32]),
    /// It lies as the sums would.
    Matrix(&'a [f32]),
    Other(Reader<'a>),
}

pub(crate) struct Finisher<'a> {
    isa: Isa,
    /// How many columns each pixel has.
    filters: usize,
    bias: Option<&'a [f32]>,
    /// The map, unless `results` applies it along with the bias.
    expr: Option<&'a [Node]>,
    inputs: SmallVec<[Input<'a>; 4]>,
    /// The whole output, if it is evenly spaced rows of f32.
    results: Option<Results<'a>>,
    output: Writer<'a>,
}

/// A thread's space for the values of a map's nodes.
pub(crate) struct Registers<'a>(Option<Scratch<'a, f32>>);

fn map_of(epilogue: Option<&Epilogue>) -> Option<&Map> {
    epilogue.and_then(|epilogue| epilogue.map.as_ref())
}

impl<'a> Registers<'a> {
    pub(crate) fn scratch(epilogue: Option<&Epilogue>) -> usize {
        map_of(epilogue).map_or(0, |map| map.expr.len() * size_of::<[f32; MAX_BLOCK_LEN]>())
    }

    pub(crate) fn new(cx: &'a Context<'_>, epilogue: Option<&Epilogue>) -> Result<Self> {
        let Some(map) = map_of(epilogue) else {
            return Ok(Self(None));
        };
        let mut all = cx.scratch(map.expr.len() * MAX_BLOCK_LEN)?;
        for (node, register) in map.expr.iter().zip(all.chunks_mut(MAX_BLOCK_LEN)) {
            // An input's padding is never loaded, and must not hold subnormals, which are slow.
            match *node {
                Node::Constant(value) => register.fill(constant(value)),
                Node::Input(_) => register.fill(0.0),
                _ => {}
            }
        }
        Ok(Self(Some(all)))
    }
}

/// A constant's value, as a map kernel would convert it.
fn constant(value: Scalar) -> f32 {
    match value {
        Scalar::Float(value) => value as f32,
        Scalar::Int(value) => value as f32,
    }
}

impl<'a> Finisher<'a> {
    /// `sums` is the kernel's own output, whose last axis is the columns.
    pub(crate) fn new(
        cx: &Context<'a>,
        sums: &Operand,
        bias: Option<&'a [f32]>,
        epilogue: Option<&'a Epilogue>,
    ) -> Self {
        let filters = sums.size_from_end(0);
        let input = |x: &Operand| {
            let elements = |len| &cx.source(x).all::<f32>()[x.layout.offset()..][..len];
            match (x.dtype, Walk::new(&x.layout).axes()) {
                _ if x.slot == sums.slot => Input::Sums,
                (DType::F32, &[(len, 1)]) => Input::Matrix(elements(len)),
                (DType::F32, &[(len, 1), (_, 0)]) if len == filters => {
                    Input::Columns(elements(len))
                }
                _ => Input::Other(cx.reader(x)),
            }
        };
        let map = map_of(epilogue);
        let inputs: SmallVec<_> = map.iter().flat_map(|map| &map.inputs).map(input).collect();
        let output = cx.writer(map.map_or(sums, |map| &map.output));
        let only_bias = OnePass::adding(bias);
        let one_pass = map.map_or(Some(only_bias), |map| {
            only_bias.followed_by(&map.expr, &inputs)
        });
        let sizes = [sums.count() / filters, filters];
        // SAFETY: `Results` writes only the parts to which a caller has exclusive access.
        let whole = unsafe { output.direct_rows(filters) };
        // A residual's rows must lie as the output's do.
        let is_dense = whole.as_ref().is_some_and(|to| to.stride() == filters);
        let one_pass = one_pass.filter(|steps| is_dense || steps.residual.is_none());
        let is_one_pass = whole.is_some() && one_pass.is_some();
        let steps = one_pass.unwrap_or(OnePass::COPY);
        Self {
            isa: cx.isa(),
            filters,
            bias,
            expr: (!is_one_pass).then(|| map.map_or(&[][..], |map| &map.expr)),
            inputs,
            results: whole.map(|whole| Results::whole(&steps, whole, sizes)),
            output,
        }
    }

    /// Hints that this block will soon be finished.
    #[inline]
    pub(super) fn prefetch(&self, pixels: &Range<usize>, columns: &Range<usize>) {
        let lines = |first: PrefetchAddress, stride: usize| {
            let element_bytes = size_of::<f32>();
            for pixel in pixels.clone() {
                let row = first.skip_bytes((pixel * stride + columns.start) * element_bytes);
                for line in 0..(columns.len() * element_bytes).div_ceil(64) {
                    row.skip_bytes(64 * line).prefetch();
                }
            }
        };
        for input in &self.inputs {
            if let Input::Matrix(all) = input {
                lines(PrefetchAddress::new(all.as_ptr().cast()), self.filters);
            }
        }
        if let Some(results) = &self.results {
            lines(results.address(), results.stride());
        }
    }

    /// A rectangle of the output, if sums can be finished in registers.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the rectangle for as long as it keeps the result.
    // Inlined, its test of an absent field is moved out of the caller's loop, which valgrind reports.
    #[inline(never)]
    pub(super) unsafe fn results(
        &self,
        pixels: &Range<usize>,
        columns: &Range<usize>,
    ) -> Option<Results<'a>> {
        let whole = self.results.as_ref().filter(|_| self.expr.is_none())?;
        // SAFETY: as the caller promises.
        Some(unsafe { whole.part(pixels, columns) })
    }

    /// # Safety
    ///
    /// The caller has exclusive access to the block's part of the output.
    pub(crate) unsafe fn finish(&self, sums: Sums<'_>, registers: &mut Registers<'_>) {
        let width = sums.width;
        assert!(sums.columns.len().next_multiple_of(PANEL_WIDTH) <= width);
        let block = &mut sums.data[..sums.pixels.len() * width];
        // SAFETY: as the caller promises.
        if let Some(results) = unsafe { self.results(&sums.pixels, &sums.columns) } {
            return store_block(self.isa, block, width, &results);
        }
        let bias = self.bias.map_or(&[][..], |all| &all[sums.columns.clone()]);
        vectorized!(self.isa, |simd| add_bias(simd, block, width, bias));
        let expr = self.expr.unwrap_or_default();
        let registers = registers.0.as_deref_mut().unwrap_or_default();
        let values = self.evaluate(expr, &sums, registers);
        if let Some(whole) = &self.results {
            // SAFETY: as the caller promises.
            let results = unsafe { whole.part(&sums.pixels, &sums.columns) };
            return store_block(self.isa, values, width, &results);
        }
        for (pixel, row) in sums.pixels.clone().zip(values.chunks(sums.width)) {
            let first = pixel * self.filters + sums.columns.start;
            // SAFETY: the caller has exclusive access to this row of the block.
            unsafe { self.output.store(first, &row[..sums.columns.len()]) };
        }
    }

    /// Gives the map's results, laid out as the sums are. An empty expression gives the sums.
    fn evaluate<'r>(
        &self,
        expr: &[Node],
        sums: &'r Sums<'_>,
        registers: &'r mut [f32],
    ) -> &'r [f32] {
        let len = sums.pixels.len() * sums.width;
        let mut values = SmallVec::<[&[f32]; MAX_FUSED_NODES]>::new();
        for (&node, register) in expr.iter().zip(registers.chunks_exact_mut(MAX_BLOCK_LEN)) {
            let out = &mut register[..len];
            let mut load = |row: &dyn Fn(usize, &mut [f32])| {
                for (pixel, out) in sums.pixels.clone().zip(out.chunks_mut(sums.width)) {
                    let first = pixel * self.filters + sums.columns.start;
                    row(first, &mut out[..sums.columns.len()]);
                }
            };
            match node {
                Node::Input(nth) => match &self.inputs[nth] {
                    Input::Sums => {
                        values.push(&sums.data[..len]);
                        continue;
                    }
                    Input::Columns(all) => {
                        load(&|_, out| out.copy_from_slice(&all[sums.columns.clone()]));
                    }
                    Input::Matrix(all) => {
                        load(&|first, out| out.copy_from_slice(&all[first..][..out.len()]));
                    }
                    Input::Other(reader) => load(&|first, out| reader.load(first, out)),
                },
                Node::Constant(_) => {}
                Node::Position => load(&|first, out| {
                    for (out, position) in out.iter_mut().zip(first..) {
                        *out = f32::from_i64(position as i64);
                    }
                }),
                Node::Unary(function, x) => f32::unary(self.isa, function, values[x], out),
                Node::Binary(function, a, b) => {
                    f32::binary(self.isa, function, values[a], values[b], out);
                }
                Node::Select(test, a, b) => select(self.isa, [test, a, b].map(|x| values[x]), out),
            }
            values.push(out);
        }
        values.last().copied().unwrap_or(sums.data)
    }
}

fn select(isa: Isa, [tests, a, b]: [&[f32]; 3], out: &mut [f32]) {
    vectorized!(isa, |_| {
        for (out, (&test, (&a, &b))) in out.iter_mut().zip(tests.iter().zip(a.iter().zip(b))) {
            *out = if test != 0.0 { a } else { b };
        }
    });
}

/// Adds it as [`Results::store`] does, with zeros past its end, to rows that are `width` long.
#[inline(always)]
fn add_bias<S: Panels>(simd: S, block: &mut [f32], width: usize, bias: &[f32]) {
    for column in (0..width / S::LANES).map(|vector| vector * S::LANES) {
        let own = &bias[bias.len().min(column)..bias.len().min(column + S::LANES)];
        let own = simd.add_f32s(simd.partial_load_f32s(own), simd.splat_f32s(0.0));
        let mut rest = &mut block[column..];
        while let Some(sums) = rest.get_mut(..S::LANES) {
            let total = simd.add_f32s(pod_read_unaligned(cast_slice(sums)), own);
            sums.copy_from_slice(cast_slice(&[total]));
            rest = rest.get_mut(width..).unwrap_or_default();
        }
    }
}

/// Finishes the sums in `block`, whose rows are `width` long.
fn store_block(isa: Isa, block: &[f32], width: usize, results: &Results<'_>) {
    vectorized!(isa, |simd| store_block_in(simd, block, width, results));
}

#[inline(always)]
fn store_block_in<S: Panels>(simd: S, block: &[f32], width: usize, results: &Results<'_>) {
    const HEIGHT: usize = 4;
    let [rows, columns] = results.sizes();
    assert!(columns.next_multiple_of(PANEL_WIDTH) <= width && rows * width <= block.len());
    for column in (0..columns.div_ceil(PANEL_WIDTH)).map(|panel| panel * PANEL_WIDTH) {
        // SAFETY: the assert above covers each row and panel, and they are all among the results.
        unsafe {
            let panel = |row: usize| {
                let from = block.as_ptr().add(row * width + column);
                from.cast::<S::Panel>().read_unaligned()
            };
            let mut row = 0;
            while row + HEIGHT <= rows {
                let totals = [panel(row), panel(row + 1), panel(row + 2), panel(row + 3)];
                results.store(simd, totals, HEIGHT, [row, column]);
                row += HEIGHT;
            }
            for row in row..rows {
                results.store(simd, [panel(row)], 1, [row, column]);
            }
        }
    }
}
