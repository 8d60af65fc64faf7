//! Turns finished sums into results: applies the scales, the bias and any fused map, and then
//! stores the results or passes them to a top-k.

use std::ops::Range;

use bytemuck::cast_slice;
use tenside_core::kernel::{MAX_FUSED_NODES, Operand};

use super::destination::{Destination, OutputHint};
use crate::kernels::map::Evaluator;
use crate::operands::flat::{Reader, Writer};
use crate::runtime::context::Context;
use crate::runtime::tiling::pieces;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::number::Number;
use crate::simd::transpose::transpose;

/// How many rows are finished at once; a multiple of the rows in a register tile.
pub(super) const BAND_ROWS: usize = 48;
/// How many rows are finished at once if they are transposed. Each column is then stored as one
/// run.
const TRANSPOSED_BAND_ROWS: usize = 4 * BAND_ROWS;
const STAGE_LEN: usize = 192;
/// How many columns are transposed at a time.
const TRANSPOSED_COLUMNS: usize = 16;

type Registers = [f32; MAX_FUSED_NODES * STAGE_LEN];

/// How many rows [`Epilogue::finish`] takes at most.
pub(super) fn max_finish_rows(transposed: bool) -> usize {
    if transposed {
        TRANSPOSED_BAND_ROWS
    } else {
        BAND_ROWS
    }
}

/// Where the results go.
pub(crate) enum ResultTarget<'a> {
    Store(Writer<'a>),
    /// Is called with a row-major index and the results from there on. The sums must be f32.
    TopK(&'a (dyn Fn(usize, &[f32]) + Sync)),
}

/// The scales or the bias.
struct ElementwiseOperand<'a> {
    values: Reader<'a>,
    /// Whether it is broadcast over the rows, so that one read serves them all.
    is_same_for_all_rows: bool,
}

pub(crate) struct Epilogue<'a> {
    isa: Isa,
    scales: Option<ElementwiseOperand<'a>>,
    bias: Option<ElementwiseOperand<'a>>,
    /// The fused map, which takes the sums as an input. They must be f32.
    map: Option<Evaluator<'a>>,
    target: ResultTarget<'a>,
    /// The rows and columns of each product in the output.
    rows: usize,
    columns: usize,
    /// Whether the driver computes the transpose of each product.
    transposed: bool,
}

/// A rectangle of sums, oriented as in the output. `index` is the row-major index of its first sum.
struct Block<'s, T> {
    index: usize,
    rows: usize,
    columns: usize,
    sums: &'s mut [T],
    stride: usize,
}

impl<'a> Epilogue<'a> {
    /// The scales and the bias have the output's shape.
    pub(crate) fn new(
        cx: &Context<'a>,
        [scales, bias]: [Option<&Operand>; 2],
        map: Option<Evaluator<'a>>,
        target: ResultTarget<'a>,
        [rows, columns]: [usize; 2],
    ) -> Self {
        let elementwise = |operand: &Operand| {
            let mut axes = operand.layout.axes().rev();
            let last = axes.next().map(|(size, _)| size);
            ElementwiseOperand {
                values: cx.reader(operand),
                is_same_for_all_rows: last == Some(columns)
                    && axes.all(|(size, stride)| size == 1 || stride == 0),
            }
        };
        Self {
            isa: cx.isa(),
            scales: scales.map(elementwise),
            bias: bias.map(elementwise),
            map,
            target,
            rows,
            columns,
            transposed: false,
        }
    }

    /// Makes it take the transpose of each product.
    pub(super) fn transposed(self) -> Self {
        Self {
            transposed: true,
            ..self
        }
    }

    /// Where in the output a rectangle of sums goes, unless the results are not stored. If the
    /// destination is direct, the sums need no call of [`Self::finish`].
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to that rectangle of the output for as long as it keeps the
    /// result.
    pub(super) unsafe fn destination<T: Number>(
        &self,
        batch: usize,
        rows: &Range<usize>,
        columns: &Range<usize>,
        lanes: usize,
    ) -> Option<Destination<'a, T>> {
        let ResultTarget::Store(output) = &self.target else {
            return None;
        };
        self.assert_within(rows, columns);
        let first = if self.transposed {
            self.index(batch, columns.start, rows.start)
        } else {
            self.index(batch, rows.start, columns.start)
        };
        let is_plain = self.scales.is_none() && self.bias.is_none() && self.map.is_none();
        let direct = if is_plain && !self.transposed && columns.len().is_multiple_of(lanes) {
            // SAFETY: the caller has exclusive access to the rectangle.
            unsafe { output.direct_rectangle(first, [rows.len(), columns.len()], self.columns) }
        } else {
            None
        };
        Some(Destination {
            hint: OutputHint::new(output, first, self.columns, self.transposed),
            direct,
        })
    }

    /// A rectangle that left its product would wrap around, onto another tile's elements.
    fn assert_within(&self, rows: &Range<usize>, columns: &Range<usize>) {
        let mut ends = [rows.end, columns.end];
        if self.transposed {
            ends.reverse();
        }
        assert!(
            ends[0] <= self.rows && ends[1] <= self.columns,
            "a tile leaves its product"
        );
    }

    fn index(&self, batch: usize, row: usize, column: usize) -> usize {
        (batch * self.rows + row) * self.columns + column
    }

    /// Applies the epilogue to a rectangle of one product's sums, and outputs the results.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to that rectangle of the output.
    pub(super) unsafe fn finish<T: Number>(
        &self,
        batch: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        sums: &mut [T],
        stride: usize,
    ) {
        self.assert_within(&rows, &columns);
        let mut registers;
        let mut map = match &self.map {
            None => None,
            Some(map) => {
                registers = [0.0; MAX_FUSED_NODES * STAGE_LEN];
                map.fill_constants(&mut registers, STAGE_LEN);
                Some((map, &mut registers))
            }
        };
        let mut finish = |index, [rows, columns]: [usize; 2], sums: &mut [T], stride| {
            let block = Block {
                index,
                rows,
                columns,
                sums,
                stride,
            };
            let map = map
                .as_mut()
                .map(|(map, registers)| (*map, &mut **registers));
            // SAFETY: each block lies in the caller's rectangle.
            unsafe { self.finish_block(block, map) }
        };
        if !self.transposed {
            let index = self.index(batch, rows.start, columns.start);
            return finish(index, [rows.len(), columns.len()], sums, stride);
        } else if self.columns == 1 && self.scales.is_none() && self.bias.is_none() {
            // The sums are a single row, which has the same order as the output's single column.
            let index = self.index(batch, columns.start, 0);
            return finish(index, [1, columns.len()], sums, stride);
        }
        let mut transposed = [T::ZERO; TRANSPOSED_COLUMNS * TRANSPOSED_BAND_ROWS];
        for part in pieces(columns.clone(), TRANSPOSED_COLUMNS) {
            let from = &sums[part.start - columns.start..];
            let sizes = [rows.len(), part.len()];
            transpose(
                self.isa,
                sizes,
                from,
                stride,
                &mut transposed,
                TRANSPOSED_BAND_ROWS,
            );
            let index = self.index(batch, part.start, rows.start);
            finish(
                index,
                [part.len(), rows.len()],
                &mut transposed,
                TRANSPOSED_BAND_ROWS,
            );
        }
    }

    /// # Safety
    ///
    /// The caller has exclusive access to the block's elements of the output.
    unsafe fn finish_block<T: Number>(
        &self,
        mut block: Block<'_, T>,
        map: Option<(&Evaluator<'_>, &mut Registers)>,
    ) {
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
        let Some((map, registers)) = map else {
            // SAFETY: the caller has exclusive access to the block.
            return rows.for_each(|(sums, index)| unsafe { self.send(index, sums) });
        };
        for (sums, index) in rows {
            for (sums, first) in cast_slice(sums)
                .chunks(STAGE_LEN)
                .zip((index..).step_by(STAGE_LEN))
            {
                let run = first..first + sums.len();
                // SAFETY: as above.
                unsafe {
                    match &self.target {
                        ResultTarget::Store(output) => {
                            map.store(run, sums, registers, STAGE_LEN, output)
                        }
                        ResultTarget::TopK(push) => {
                            push(first, map.evaluate(run, sums, registers, STAGE_LEN));
                        }
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// The caller has exclusive access to these elements of the output.
    #[inline(always)]
    unsafe fn send<T: Number>(&self, index: usize, results: &[T]) {
        match &self.target {
            // SAFETY: the caller has exclusive access to these elements.
            ResultTarget::Store(output) => unsafe {
                match output.direct(index, results.len()) {
                    Some(direct) => direct.copy_from_slice(results),
                    None => output.store(index, results),
                }
            },
            ResultTarget::TopK(push) => push(index, cast_slice(results)),
        }
    }

    fn apply<T: Number>(
        &self,
        operand: &ElementwiseOperand<'_>,
        block: &mut Block<'_, T>,
        combine: impl Fn(T, T) -> T,
    ) {
        let mut spare = [T::ZERO; STAGE_LEN];
        let rows_at_once = if operand.is_same_for_all_rows {
            block.rows
        } else {
            1
        };
        for columns in pieces(0..block.columns, STAGE_LEN) {
            for rows in pieces(0..block.rows, rows_at_once) {
                let index = block.index + rows.start * self.columns + columns.start;
                let values = operand.values.read(index, &mut spare[..columns.len()]);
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
