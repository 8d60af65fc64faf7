//! Scales finished sums, adds the bias and writes them out.

use std::ops::Range;

use crate::backend::cpu::Context;
use crate::backend::cpu::flat::{Reader, Writer};
use crate::backend::cpu::isa::{Isa, vectorized};
use crate::backend::cpu::number::Number;
use crate::backend::cpu::tiling::pieces;
use crate::backend::cpu::transpose::transpose;
use crate::kernel::Operand;

/// The most rows that are finished at once; a multiple of the rows in a register tile.
pub(super) const BAND: usize = 48;
const STAGE: usize = 128;

pub(in crate::backend::cpu) struct Epilogue<'a> {
    isa: Isa,
    output: Writer<'a>,
    scales: Option<Reader<'a>>,
    bias: Option<Reader<'a>>,
    /// Of each product.
    rows: usize,
    columns: usize,
    /// Whether the output holds the transpose of each product.
    transposed: bool,
}

impl<'a> Epilogue<'a> {
    /// The scales and the bias have the output's shape.
    pub(in crate::backend::cpu) fn new(
        cx: &Context<'a>,
        output: &Operand,
        [scales, bias]: [Option<&Operand>; 2],
        [rows, columns]: [usize; 2],
        transposed: bool,
    ) -> Self {
        Self {
            isa: cx.isa(),
            output: Writer::new(cx, output),
            scales: scales.map(|scales| Reader::new(cx, scales)),
            bias: bias.map(|bias| Reader::new(cx, bias)),
            rows,
            columns,
            // A single row or column lies the same either way.
            transposed: transposed && rows > 1 && columns > 1,
        }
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
        let first = batch * self.rows * self.columns;
        let mut spare = [T::ZERO; STAGE];
        if !self.transposed {
            for (row, sums) in rows.zip(sums.chunks_mut(stride)) {
                let index = first + row * self.columns + columns.start;
                // SAFETY: the run lies in the caller's rectangle.
                unsafe { self.finish_run(index, &mut sums[..columns.len()], &mut spare) };
            }
            return;
        }
        let mut turned = [T::ZERO; 8 * BAND];
        for some_columns in pieces(columns.clone(), 8) {
            let from = &sums[some_columns.start - columns.start..];
            transpose(
                self.isa,
                [rows.len(), some_columns.len()],
                from,
                stride,
                &mut turned,
                BAND,
            );
            for (column, sums) in some_columns.zip(turned.chunks_mut(BAND)) {
                let index = first + column * self.rows + rows.start;
                // SAFETY: the run lies in the caller's rectangle.
                unsafe { self.finish_run(index, &mut sums[..rows.len()], &mut spare) };
            }
        }
    }

    #[inline]
    unsafe fn finish_run<T: Number>(&self, index: usize, sums: &mut [T], spare: &mut [T; STAGE]) {
        if let Some(scales) = &self.scales {
            self.apply(scales, index, sums, spare, T::times);
        }
        if let Some(bias) = &self.bias {
            self.apply(bias, index, sums, spare, T::plus);
        }
        // SAFETY: the caller has the run to itself.
        unsafe { self.output.store(index, sums) };
    }

    fn apply<T: Number>(
        &self,
        operand: &Reader<'_>,
        index: usize,
        sums: &mut [T],
        spare: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) {
        for (nth, sums) in sums.chunks_mut(STAGE).enumerate() {
            let values = operand.read(index + nth * STAGE, &mut spare[..sums.len()]);
            vectorized!(self.isa, |_| {
                for (sum, &value) in sums.iter_mut().zip(values) {
                    *sum = combine(*sum, value);
                }
            });
        }
    }
}
