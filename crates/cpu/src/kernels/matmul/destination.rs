//! The part of the output for which a micro-kernel is computing sums.

use crate::operands::flat::Writer;
use crate::operands::strided::RectangleMut;
use crate::simd::prefetch::PrefetchAddress;

pub(crate) struct Destination<'a, T> {
    pub(super) hint: OutputHint,
    /// Set if the sums need no epilogue, so that the micro-kernel stores them in the output itself.
    pub(super) direct: Option<RectangleMut<'a, T>>,
}

impl<T> Destination<'_, T> {
    /// The destination of the sums from this row and column on.
    #[inline(always)]
    pub(super) fn skip(&mut self, rows: usize, columns: usize) -> Destination<'_, T> {
        Destination {
            hint: self.hint.skip(rows, columns),
            direct: self.direct.as_mut().map(|all| all.skip(rows, columns)),
        }
    }
}

/// Where sums will be stored, so that those cache lines are prefetched while they are computed.
#[derive(Clone, Copy)]
pub(super) struct OutputHint {
    start: PrefetchAddress,
    element_bytes: usize,
    /// The distance between the output's rows, in elements.
    stride: usize,
    /// Whether a row of sums becomes a column of the output.
    is_transposed: bool,
}

impl OutputHint {
    /// The first sum goes to the output's element `index`.
    pub(super) fn new(
        output: &Writer<'_>,
        index: usize,
        stride: usize,
        is_transposed: bool,
    ) -> Self {
        Self {
            start: output.prefetch_address(index),
            element_bytes: output.element_bytes(),
            stride,
            is_transposed,
        }
    }

    #[inline(always)]
    fn skip(self, rows: usize, columns: usize) -> Self {
        let elements = if self.is_transposed {
            columns * self.stride + rows
        } else {
            rows * self.stride + columns
        };
        Self {
            start: self.start.skip_bytes(elements * self.element_bytes),
            ..self
        }
    }

    /// Prefetches one cache line of `line_len` elements. Calling this for every row of sums and
    /// every `line_len`th column covers the whole rectangle, transposed or not.
    #[inline(always)]
    pub(super) fn prefetch(self, row: usize, column: usize, line_len: usize) {
        let shift = if self.is_transposed {
            row % line_len
        } else {
            0
        };
        self.skip(row - shift, column + shift).start.prefetch();
    }
}
