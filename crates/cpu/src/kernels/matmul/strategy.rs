//! Chooses between the blocked and the few-rows driver, and which operand goes on the left.

use tenside_core::error::Result;
use tenside_core::kernel::Product;

use super::blocked::Blocking;
use super::epilogue::Epilogue;
use super::few_rows;
use super::matrix::{Sizes, Stack, strides};
use super::micro::Micro;
use crate::Cpu;
use crate::runtime::context::Context;
use crate::simd::number::Number;

/// An operand as lines along the depth: the rows of `a`, or the columns of `b`.
#[derive(Clone, Copy)]
struct Side {
    lines: usize,
    /// Whether a line's elements are consecutive.
    along: bool,
    /// Whether neighbouring lines are.
    across: bool,
}

/// How a product of floats or of integers is computed.
pub(super) struct Strategy {
    /// Whether the product is taken as `(b.T @ a.T).T`.
    swapped: bool,
    sizes: Sizes,
    /// `None` for the few-row driver.
    blocking: Option<Blocking>,
}

impl Strategy {
    pub(super) fn new<T>(cpu: &Cpu, micro: &dyn Micro<T>, product: &Product) -> Self {
        let (whole, geometry) = (Sizes::of(product), micro.geometry());
        let ([a_across, a_along], [b_along, b_across]) =
            (strides(&product.a.layout), strides(&product.b.layout));
        let a = Side {
            lines: whole.rows,
            along: a_along == 1,
            across: a_across == 1,
        };
        let b = Side {
            lines: whole.columns,
            along: b_along == 1,
            across: b_across == 1,
        };
        let has_few = |left: Side, right: Side| {
            left.lines <= geometry.few && right.along && whole.depth >= 2 * geometry.lanes
        };

        // Rough cycles for each step along the depth.
        let cost = |left: Side, right: Side, swapped: bool| {
            let (rows, columns) = (left.lines as f64, right.lines as f64);
            let vectors = right.lines.div_ceil(geometry.lanes) as f64;
            let turning = if swapped {
                0.5 * rows * columns / whole.depth.max(1) as f64
            } else {
                0.0
            };
            if has_few(left, right) {
                return 0.5 * rows * columns / geometry.lanes as f64 + turning;
            }
            let packing = if right.across { 0.15 } else { 0.5 } * columns * (rows / 1024.0).ceil();
            let staging = if left.along {
                0.0
            } else {
                0.5 * rows * (columns / 128.0).ceil()
            };
            0.5 * rows.max(2.0) * vectors.max(1.5) + packing + staging + turning
        };
        let swapped = cost(b, a, true) < cost(a, b, false);
        let (left, right) = if swapped { (b, a) } else { (a, b) };
        let sizes = Sizes {
            rows: left.lines,
            columns: right.lines,
            ..whole
        };
        let blocking = (!has_few(left, right))
            .then(|| Blocking::new(cpu, micro, sizes, right.across, swapped));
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
        micro: &dyn Micro<T>,
        a: Stack<'_>,
        b: Stack<'_>,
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
