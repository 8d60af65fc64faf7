//! Scales finished sums, adds the bias, and sends them on their way.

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

/// How many rows are best finished at once; a multiple of the rows in a register tile.
pub(super) const BAND: usize = 48;
/// The same if they are transposed, and so the length of the runs that are stored.
const TALL_BAND: usize = 4 * BAND;
const STAGE: usize = 192;
/// How many columns are transposed at a time.
const TURNED: usize = 16;

type Registers = [f32; MAX_FUSED_NODES * STAGE];

/// The most rows that [`Epilogue::finish`] takes.
pub(super) fn most_rows(transposed: bool) -> usize {
    if transposed { TALL_BAND } else { BAND }
}

/// Where results go, by their row-major index.
pub(crate) enum Outlet<'a> {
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

pub(crate) struct Epilogue<'a> {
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
    pub(crate) fn new(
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
                values: cx.reader(operand),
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
        let Outlet::Store(output) = &self.outlet else {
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
                registers = [0.0; MAX_FUSED_NODES * STAGE];
                map.fill_constants(&mut registers, STAGE);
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
            // A single row lies as a single column does.
            let index = self.index(batch, columns.start, 0);
            return finish(index, [1, columns.len()], sums, stride);
        }
        let mut turned = [T::ZERO; TURNED * TALL_BAND];
        for some in pieces(columns.clone(), TURNED) {
            let (from, sizes) = (
                &sums[some.start - columns.start..],
                [rows.len(), some.len()],
            );
            transpose(self.isa, sizes, from, stride, &mut turned, TALL_BAND);
            let index = self.index(batch, some.start, rows.start);
            finish(index, [some.len(), rows.len()], &mut turned, TALL_BAND);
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
            for (sums, first) in cast_slice(sums).chunks(STAGE).zip((index..).step_by(STAGE)) {
                let run = first..first + sums.len();
                // SAFETY: as above.
                unsafe {
                    match &self.outlet {
                        Outlet::Store(output) => map.store(run, sums, registers, STAGE, output),
                        Outlet::Offer(offer) => {
                            offer(first, map.evaluate(run, sums, registers, STAGE));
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
