//! The matrix product.
//!
//! A *driver* cuts a product into tiles and feeds them to the *micro-kernels*, the innermost loops.
//! The *depth* is the axis that is summed over. An *epilogue* turns finished sums into results.
//!
//! It is Tenside's own because no crate has all three of narrow weights, cancellation, and bits that
//! do not depend on the thread count.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod blocked;
mod destination;
mod epilogue;
mod few_rows;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod halves;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod int8;
mod matrix;
mod micro;
#[cfg(target_arch = "x86_64")]
mod quads;
mod strategy;

use tenside_core::backend::Compiled;
use tenside_core::error::Result;
use tenside_core::kernel::{Matmul, Operand, Product};
use tenside_core::tensor::DType;

pub(super) use self::blocked::{Blocking, PackSource};
pub(super) use self::epilogue::{Epilogue, ResultTarget};
pub(super) use self::matrix::{MatrixStack, Rows, Sizes};
pub(super) use self::micro::{MicroKernel, Sums};
use self::strategy::Strategy;
use crate::Cpu;
use crate::kernels::map::Evaluator;
use crate::kernels::sort::top_k::{self, TopK};
use crate::runtime::context::Context;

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

/// What [`compile`] decides about a matmul, so that [`run`] decides nothing.
pub(super) struct MatmulChoices {
    product: Product,
    driver: Driver,
}

enum Driver {
    /// Decodes both operands to the type of the sums.
    General(Strategy),
    #[cfg(target_arch = "x86_64")]
    Quads(quads::QuadProduct),
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    Int8(int8::Int8Product),
    #[cfg(target_arch = "x86_64")]
    Bf16 {
        bf16: Box<bf16::Bf16Product>,
        /// The fallback for weights that are not aligned to pairs. Only a run knows their address.
        unaligned: Strategy,
    },
}

impl Driver {
    fn choose(cpu: &Cpu, matmul: &Matmul, product: &Product) -> Self {
        let general = || with_sum_type!(matmul, |T| Strategy::new::<T>(cpu, &cpu.isa, product));
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if let Some(int8) = int8::Int8Product::new(cpu, product, matmul.fast) {
            return Self::Int8(int8);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(bf16) = bf16::Bf16Product::new(cpu, product, matmul.fast) {
            return Self::Bf16 {
                bf16: Box::new(bf16),
                unaligned: general(),
            };
        } else if let Some(quads) = quads::QuadProduct::new(cpu, product) {
            return Self::Quads(quads);
        }
        Self::General(general())
    }

    fn scratch(&self, cpu: &Cpu, matmul: &Matmul) -> usize {
        let general = |strategy: &Strategy| with_sum_type!(matmul, |T| strategy.scratch::<T>(cpu));
        match self {
            Self::General(strategy) => general(strategy),
            #[cfg(target_arch = "x86_64")]
            Self::Quads(quads) => quads.scratch(cpu),
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            Self::Int8(int8) => int8.scratch(cpu),
            #[cfg(target_arch = "x86_64")]
            Self::Bf16 { bf16, unaligned } => bf16.scratch(cpu).max(general(unaligned)),
        }
    }
}

impl MatmulChoices {
    /// Roughly what it owns on the heap. It assumes that every layout is too long to be inline.
    fn heap_bytes(&self) -> usize {
        let of_layout = |x: &Operand| x.rank() * size_of::<(usize, isize)>();
        let layouts = of_layout(&self.product.a) + of_layout(&self.product.b);
        match &self.driver {
            #[cfg(target_arch = "x86_64")]
            Driver::Bf16 { bf16, .. } => size_of_val(&**bf16) + 3 * layouts,
            _ => layouts,
        }
    }
}

pub(super) fn compile(cpu: &Cpu, matmul: &Matmul) -> Compiled {
    let product = matmul.product();
    let driver = Driver::choose(cpu, matmul, &product);
    let sort = matmul
        .epilogue
        .as_ref()
        .and_then(|epilogue| epilogue.top_k.as_ref());
    let sort_scratch = sort.map_or(0, top_k::scratch);
    let scratch = driver.scratch(cpu, matmul).saturating_add(sort_scratch);
    let choices = MatmulChoices { product, driver };
    let heap_bytes = choices.heap_bytes();
    Compiled::with_scratch(scratch).with_choices(choices, heap_bytes)
}

pub(super) fn run(cx: &Context<'_>, matmul: &Matmul, choices: &MatmulChoices) -> Result<()> {
    let epilogue = matmul.epilogue.as_deref();
    let map = epilogue.and_then(|epilogue| epilogue.map.as_ref());
    let evaluator = || map.map(|map| Evaluator::new(cx, map, Some(matmul.output.slot)));
    let Some(sort) = epilogue.and_then(|epilogue| epilogue.top_k.as_ref()) else {
        let output = map.map_or(&matmul.output, |map| &map.output);
        return run_into(
            cx,
            matmul,
            choices,
            evaluator(),
            ResultTarget::Store(cx.writer(output)),
        );
    };
    let mut storage = top_k::allocate(cx, sort)?;
    let best = TopK::new(cx, sort, &mut storage)?;
    let push = |index, scores: &[f32]| best.push(index, scores);
    run_into(cx, matmul, choices, evaluator(), ResultTarget::TopK(&push))?;
    best.write(cx)
}

/// Computes the product, applies the map if there is one, and sends the results to `target`.
fn run_into<'a>(
    cx: &Context<'a>,
    matmul: &Matmul,
    choices: &MatmulChoices,
    map: Option<Evaluator<'a>>,
    target: ResultTarget<'a>,
) -> Result<()> {
    let MatmulChoices { product, driver } = choices;
    let extras = [matmul.scales.as_ref(), matmul.bias.as_ref()];
    let sizes = [product.a.size_from_end(1), product.b.size_from_end(0)];
    let epilogue = Epilogue::new(cx, extras, map, target, sizes);
    let stack = |x: &Operand| MatrixStack::new(cx.source(x), &x.layout);
    let general = |strategy: &Strategy, epilogue| {
        let [a, b] = [&product.a, &product.b].map(stack);
        with_sum_type!(matmul, |T| strategy.run::<T>(cx, &cx.isa(), a, b, epilogue))
    };
    match driver {
        Driver::General(strategy) => general(strategy, epilogue),
        #[cfg(target_arch = "x86_64")]
        Driver::Quads(quads) => {
            let many = stack(&product.b).transposed();
            quads.run(cx, [&stack(&product.a), &many], &epilogue)
        }
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        Driver::Int8(int8) => int8.run(cx, product, epilogue),
        #[cfg(target_arch = "x86_64")]
        Driver::Bf16 { bf16, .. } if bf16.is_aligned(cx) => bf16.run(cx, epilogue),
        #[cfg(target_arch = "x86_64")]
        Driver::Bf16 { unaligned, .. } => general(unaligned, epilogue),
    }
}

#[cfg(test)]
mod tests;
