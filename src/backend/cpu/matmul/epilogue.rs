//! Scales finished sums, adds the bias, and sends them on their way.

use std::ops::Range;

use bytemuck::cast_slice;

use super::micro::Destination;
use crate::backend::cpu::Context;
use crate::backend::cpu::flat::{Reader, Writer};
use crate::backend::cpu::isa::{Isa, vectorized};
use crate::backend::cpu::map::Evaluator;
use crate::backend::cpu::number::Number;
use crate::backend::cpu::tiling::pieces;
use crate::backend::cpu::transpose::transpose;
use crate::kernel::{MOST_NODES, Operand};

/// The most rows that are finished at once; a multiple of the rows in a register tile.
pub(super) const BAND: usize = 48;
const STAGE: usize = 128;
/// How many columns are transposed at a time.
const TURNED: usize = 32;

/// Where results go, by their row-major index.
pub(in crate::backend::cpu) enum Outlet<'a> {
    Store(Writer<'a>),
    /// Takes consecutive results. The sums are f32.
    Offer(&'a (dyn Fn(usize, &[f32]) + Sync)),
}

/// The scales or the bias.
struct Extra<'a> {
    values: Reader<'a>,
    /// Whether each row of a product has the same.
    repeats: bool,
}

pub(in crate::backend::cpu) struct Epilogue<'a> {
    isa: Isa,
    scales: Option<Extra<'a>>,
    bias: Option<Extra<'a>>,
    /// Is fed the sums, which are f32.
    map: Option<Evaluator<'a>>,
    outlet: Outlet<'a>,
    /// Of each product, as the output has it.
    rows: usize,
    columns: usize,
    /// Whether the sums come as the transpose of that.
    transposed: bool,
}

/// Sums as the output has them, which start at this row-major index.
struct Block<'s, T> {
    index: usize,
    rows: usize,
    columns: usize,
    sums: &'s mut [T],
    stride: usize,
}

impl<'a> Epilogue<'a> {
    /// The scales and the bias have the output's shape.
    pub(in crate::backend::cpu) fn new(
        cx: &Context<'a>,
        [scales, bias]: [Option<&Operand>; 2],
        map: Option<Evaluator<'a>>,
        outlet: Outlet<'a>,
        [rows, columns]: [usize; 2],
    ) -> Self {
        let extra = |operand: &Operand| {
            let mut axes = operand.layout.axes().rev();
            let last = axes.next().map(|(size, _)| size);
            Extra {
                values: Reader::new(cx, operand),
                repeats: last == Some(columns)
                    && axes.all(|(size, stride)| size == 1 || stride == 0),
            }
        };
        Self {
            isa: cx.isa(),
            scales: scales.map(extra),
            bias: bias.map(extra),
            map,
            outlet,
            rows,
            columns,
            transposed: false,
        }
    }

    /// One that takes the transpose of each product.
    pub(super) fn transposed(self) -> Self {
        Self {
            transposed: true,
            ..self
        }
    }

    /// Where sums from this corner on go, if their rows are stored as rows.
    pub(super) fn destination(
        &self,
        batch: usize,
        row: usize,
        column: usize,
    ) -> Option<Destination> {
        let (Outlet::Store(output), false) = (&self.outlet, self.transposed) else {
            return None;
        };
        let (start, element_bytes) =
            output.address((batch * self.rows + row) * self.columns + column);
        Some(Destination {
            start,
            element_bytes,
            stride: self.columns,
        })
    }

    /// Finishes a rectangle of one product, which the caller has to itself.
    pub(super) unsafe fn finish<T: Number>(
        &self,
        batch: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        sums: &mut [T],
        stride: usize,
    ) {
        let index = |row, column| (batch * self.rows + row) * self.columns + column;
        if !self.transposed {
            let (index, rows, columns) =
                (index(rows.start, columns.start), rows.len(), columns.len());
            // SAFETY: this is the caller's rectangle.
            return unsafe {
                self.finish_block(Block {
                    index,
                    rows,
                    columns,
                    sums,
                    stride,
                })
            };
        } else if self.columns == 1 && self.scales.is_none() && self.bias.is_none() {
            // A single row lies as a single column does.
            let (index, columns) = (index(columns.start, 0), columns.len());
            // SAFETY: as above.
            return unsafe {
                self.finish_block(Block {
                    index,
                    rows: 1,
                    columns,
                    sums,
                    stride,
                })
            };
        }
        let mut turned = [T::ZERO; TURNED * BAND];
        for some in pieces(columns.clone(), TURNED) {
            let from = &sums[some.start - columns.start..];
            transpose(
                self.isa,
                [rows.len(), some.len()],
                from,
                stride,
                &mut turned,
                BAND,
            );
            let block = Block {
                index: index(some.start, rows.start),
                rows: some.len(),
                columns: rows.len(),
                sums: &mut turned,
                stride: BAND,
            };
            // SAFETY: it lies in the caller's rectangle.
            unsafe { self.finish_block(block) };
        }
    }

    unsafe fn finish_block<T: Number>(&self, mut block: Block<'_, T>) {
        if let Some(scales) = &self.scales {
            self.apply(scales, &mut block, T::times);
        }
        if let Some(bias) = &self.bias {
            self.apply(bias, &mut block, T::plus);
        }
        let rows = block.sums.chunks(block.stride).take(block.rows);
        let rows = rows
            .map(|sums| &sums[..block.columns])
            .zip((block.index..).step_by(self.columns));
        let Some(map) = &self.map else {
            // SAFETY: the caller has the block to itself.
            return rows.for_each(|(sums, index)| unsafe { self.send(index, sums) });
        };
        let mut registers = [0f32; MOST_NODES * STAGE];
        map.fill_constants(&mut registers, STAGE);
        for (sums, index) in rows {
            for (sums, first) in cast_slice(sums).chunks(STAGE).zip((index..).step_by(STAGE)) {
                let run = first..first + sums.len();
                // SAFETY: as above.
                unsafe { self.send(first, map.evaluate(run, sums, &mut registers, STAGE, None)) };
            }
        }
    }

    /// The caller has these elements to itself.
    #[inline(always)]
    unsafe fn send<T: Number>(&self, index: usize, results: &[T]) {
        match &self.outlet {
            // SAFETY: as the caller promises.
            Outlet::Store(output) => unsafe {
                match output.direct(index, results.len()) {
                    Some(direct) => direct.copy_from_slice(results),
                    None => output.store(index, results),
                }
            },
            Outlet::Offer(offer) => offer(index, cast_slice(results)),
        }
    }

    fn apply<T: Number>(
        &self,
        extra: &Extra<'_>,
        block: &mut Block<'_, T>,
        combine: impl Fn(T, T) -> T,
    ) {
        let (mut spare, together) = ([T::ZERO; STAGE], if extra.repeats { block.rows } else { 1 });
        for columns in pieces(0..block.columns, STAGE) {
            for rows in pieces(0..block.rows, together) {
                let index = block.index + rows.start * self.columns + columns.start;
                let values = extra.values.read(index, &mut spare[..columns.len()]);
                vectorized!(self.isa, |_| {
                    for row in rows {
                        let sums = &mut block.sums[row * block.stride + columns.start..];
                        for (sum, &value) in sums.iter_mut().zip(values) {
                            *sum = combine(*sum, value);
                        }
                    }
                });
            }
        }
    }
}
