//! Chooses between the blocked and the few-rows driver, and which operand goes on the left.

use tenside_core::error::Result;
use tenside_core::kernel::Product;

use super::blocked::Blocking;
use super::epilogue::Epilogue;
use super::few_rows;
use super::matrix::{MatrixStack, Sizes, strides};
use super::micro::MicroKernel;
use crate::Cpu;
use crate::runtime::context::Context;
use crate::simd::number::Number;

/// An operand seen as lines that run along the depth: the rows of `a`, or the columns of `b`.
#[derive(Clone, Copy)]
struct Side {
    lines: usize,
    /// Whether the elements of a line are adjacent in memory.
    has_consecutive_depth: bool,
    /// Whether the matching elements of neighbouring lines are adjacent in memory.
    has_consecutive_lines: bool,
}

/// How a product of floats or of integers is computed.
pub(super) struct Strategy {
    /// Whether the product is computed as `(b.T @ a.T).T`.
    swapped: bool,
    sizes: Sizes,
    /// The blocked driver's tile sizes, or `None` for the few-rows driver.
    blocking: Option<Blocking>,
}

impl Strategy {
    pub(super) fn new<T>(cpu: &Cpu, micro: &dyn MicroKernel<T>, product: &Product) -> Self {
        let whole = Sizes::of(product);
        let geometry = micro.geometry();
        let [a_across, a_along] = strides(&product.a.layout);
        let [b_along, b_across] = strides(&product.b.layout);
        let a = Side {
            lines: whole.rows,
            has_consecutive_depth: a_along == 1,
            has_consecutive_lines: a_across == 1,
        };
        let b = Side {
            lines: whole.columns,
            has_consecutive_depth: b_along == 1,
            has_consecutive_lines: b_across == 1,
        };
        let suits_few_rows = |left: Side, right: Side| {
            left.lines <= geometry.max_few_rows
                && right.has_consecutive_depth
                && whole.depth >= 2 * geometry.lanes
        };

        // Estimates the cycles for each step along the depth.
        let cost = |left: Side, right: Side, swapped: bool| {
            let rows = left.lines as f64;
            let columns = right.lines as f64;
            let vectors = right.lines.div_ceil(geometry.lanes) as f64;
            let transposing = if swapped {
                0.5 * rows * columns / whole.depth.max(1) as f64
            } else {
                0.0
            };
            if suits_few_rows(left, right) {
                return 0.5 * rows * columns / geometry.lanes as f64 + transposing;
            }
            let packing = if right.has_consecutive_lines {
                0.15
            } else {
                0.5
            } * columns
                * (rows / 1024.0).ceil();
            let staging = if left.has_consecutive_depth {
                0.0
            } else {
                0.5 * rows * (columns / 128.0).ceil()
            };
            0.5 * rows.max(2.0) * vectors.max(1.5) + packing + staging + transposing
        };
        let swapped = cost(b, a, true) < cost(a, b, false);
        let (left, right) = if swapped { (b, a) } else { (a, b) };
        let sizes = Sizes {
            rows: left.lines,
            columns: right.lines,
            ..whole
        };
        let blocking = (!suits_few_rows(left, right))
            .then(|| Blocking::new(cpu, micro, sizes, right.has_consecutive_lines, swapped));
        Self {
            swapped,
            sizes,
            blocking,
        }
    }

    /// Whether it uses the blocked driver, and whether it swaps the operands.
    #[cfg(test)]
    pub(super) fn describe(&self) -> &'static str {
        match (&self.blocking, self.swapped) {
            (Some(_), false) => "blocked",
            (Some(_), true) => "blocked, swapped",
            (None, false) => "few rows",
            (None, true) => "few rows, swapped",
        }
    }

    pub(super) fn scratch<T>(&self, cpu: &Cpu) -> usize {
        match &self.blocking {
            Some(blocking) => blocking.scratch(cpu),
            None => few_rows::scratch::<T>(cpu, self.sizes),
        }
    }

    pub(super) fn run<T: Number>(
        &self,
        cx: &Context<'_>,
        micro: &dyn MicroKernel<T>,
        a: MatrixStack<'_>,
        b: MatrixStack<'_>,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let (left, right, epilogue) = if self.swapped {
            (b.transposed(), a.transposed(), epilogue.transposed())
        } else {
            (a, b, epilogue)
        };
        match &self.blocking {
            Some(blocking) => blocking.run(cx, micro, &left, &right, &epilogue),
            None => few_rows::run(
                cx,
                micro,
                self.sizes,
                [&left, &right.transposed()],
                &epilogue,
            ),
        }
    }
}
