//! The matrix product: chooses a driver, and which operand goes on its left.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod blocked;
mod destination;
mod epilogue;
mod few_rows;
#[cfg(target_arch = "x86_64")]
mod halves;
#[cfg(target_arch = "x86_64")]
mod int8;
mod matrix;
mod micro;

use tenside_core::error::Result;
use tenside_core::kernel::{Matmul, Product};
use tenside_core::tensor::DType;

pub(super) use self::blocked::{Blocking, Packs, Sizes};
pub(super) use self::epilogue::{Epilogue, Outlet};
use self::matrix::strides;
pub(super) use self::matrix::{Rows, Stack};
pub(super) use self::micro::{Micro, Sums};
use crate::Cpu;
use crate::kernels::map::Evaluator;
use crate::kernels::sort::top_k::{self, Sieve};
use crate::runtime::context::Context;
use crate::simd::number::Number;

/// Runs `$body` with `$number` as the type in which the sums are kept. Integer sums wrap, so the
/// low 32 bits are all that a narrow output needs.
macro_rules! with_sum_type {
    ($matmul:expr, |$number:ident| $body:expr) => {
        match ($matmul.a.dtype, $matmul.output.dtype.block_bytes()) {
            (DType::F64, _) => {
                type $number = f64;
                $body
            }
            (DType::F32 | DType::F16 | DType::Bf16, _) => {
                type $number = f32;
                $body
            }
            (_, ..=4) => {
                type $number = i32;
                $body
            }
            _ => {
                type $number = i64;
                $body
            }
        }
    };
}

pub(super) fn scratch(cpu: &Cpu, matmul: &Matmul) -> usize {
    let top_k = matmul
        .epilogue
        .as_ref()
        .and_then(|epilogue| epilogue.top_k.as_ref());
    product_scratch(cpu, matmul).saturating_add(top_k.map_or(0, top_k::scratch))
}

fn product_scratch(cpu: &Cpu, matmul: &Matmul) -> usize {
    let product = matmul.product();
    let plain = with_sum_type!(matmul, |T| Plan::new::<T>(cpu, &cpu.isa, &product)
        .scratch::<T>(cpu));
    #[cfg(target_arch = "x86_64")]
    if let Some(int8) = int8::Int8Product::new(cpu, &product, matmul.fast) {
        return int8.scratch(cpu);
    } else if let Some(bf16) = bf16::Bf16Product::new(cpu, &product, matmul.fast) {
        return bf16.scratch(cpu).max(plain);
    }
    plain
}

pub(super) fn run(cx: &Context<'_>, matmul: &Matmul) -> Result<()> {
    let epilogue = matmul.epilogue.as_deref();
    let map = epilogue.and_then(|epilogue| epilogue.map.as_ref());
    let evaluator = || map.map(|map| Evaluator::new(cx, map, Some(matmul.output.slot)));
    let Some(sort) = epilogue.and_then(|epilogue| epilogue.top_k.as_ref()) else {
        let output = map.map_or(&matmul.output, |map| &map.output);
        return run_into(cx, matmul, evaluator(), Outlet::Store(cx.writer(output)));
    };
    let mut space = top_k::space(cx, sort)?;
    let sieve = Sieve::new(cx, sort, &mut space)?;
    let offer = |index, scores: &[f32]| sieve.offer(index, scores);
    run_into(cx, matmul, evaluator(), Outlet::Offer(&offer))?;
    sieve.write(cx)
}

/// Sends the product through a map, if there is one, to an outlet in place of its output.
fn run_into<'a>(
    cx: &Context<'a>,
    matmul: &Matmul,
    map: Option<Evaluator<'a>>,
    outlet: Outlet<'a>,
) -> Result<()> {
    let (cpu, product) = (cx.cpu(), matmul.product());
    let extras = [matmul.scales.as_ref(), matmul.bias.as_ref()];
    let sizes = [product.a.size_from_end(1), product.b.size_from_end(0)];
    let epilogue = Epilogue::new(cx, extras, map, outlet, sizes);
    #[cfg(target_arch = "x86_64")]
    if let Some(int8) = int8::Int8Product::new(cpu, &product, matmul.fast) {
        return int8.run(cx, epilogue);
    } else if let Some(bf16) = bf16::Bf16Product::new(cpu, &product, matmul.fast)
        && bf16.is_aligned(cx)
    {
        return bf16.run(cx, epilogue);
    }
    let [a, b] = [&product.a, &product.b].map(|x| Stack::new(cx.source(x), &x.layout));
    with_sum_type!(matmul, |T| Plan::new::<T>(cpu, &cpu.isa, &product)
        .run::<T>(cx, &cpu.isa, a, b, epilogue))
}

fn sizes_of(Product { a, b }: &Product) -> Sizes {
    Sizes {
        batches: a.shape()[..a.rank() - 2].iter().product(),
        rows: a.size_from_end(1),
        depth: a.size_from_end(0),
        columns: b.size_from_end(0),
    }
}

/// An operand as lines along the depth: the rows of `a`, or the columns of `b`.
#[derive(Clone, Copy)]
struct Side {
    lines: usize,
    /// Whether a line's elements are consecutive.
    along: bool,
    /// Whether neighbouring lines are.
    across: bool,
}

struct Plan {
    /// Whether the product is taken as `(b.T @ a.T).T`.
    swapped: bool,
    sizes: Sizes,
    /// `None` for the few-row driver.
    blocking: Option<Blocking>,
}

impl Plan {
    fn new<T>(cpu: &Cpu, micro: &dyn Micro<T>, product: &Product) -> Self {
        let (whole, geometry) = (sizes_of(product), micro.geometry());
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

    fn scratch<T>(&self, cpu: &Cpu) -> usize {
        match &self.blocking {
            Some(blocking) => blocking.scratch(cpu),
            None => few_rows::scratch::<T>(cpu, self.sizes),
        }
    }

    fn run<T: Number>(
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
