//! Rows rounded to int8, against block or i8 weights, with x86's integer dot products.

mod few_rows;
mod panels;

use std::arch::x86_64::_mm256_cvtph_ps;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};
use tenside_core::error::Result;
use tenside_core::kernel::Product;
use tenside_core::tensor::{DType, Kind};

use super::epilogue::Epilogue;
use super::matrix::{Matrix, Rows, Sizes, Stack, strides};
use crate::Cpu;
use crate::runtime::context::Context;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::lanes;
use crate::simd::real::Real;

/// How many elements of a row share a scale.
const DEPTH: usize = 256;

/// Up to `DEPTH` elements of a row, then zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Rounded {
    codes: [i8; DEPTH],
    /// Of the codes in each of the weights' groups.
    sums: [f32; 16],
    /// Of the codes in the first half of each 32, and then in the second.
    half_sums: [[i16; 8]; 2],
    /// The same in each place.
    scale: [f32; 8],
}

impl Rounded {
    fn new(isa: Isa, a: &Matrix<'_>, row: usize, depth: Range<usize>, group: usize) -> Self {
        let (mut values, mut rounded) = ([0f32; DEPTH], Self::zeroed());
        a.load(row..row + 1, depth, &mut values, DEPTH);
        vectorized!(isa, |_| {
            let largest = lanes::fold(&values, 0.0, f32::abs, f32::or_larger);
            // Through the scale, a NaN or an infinity reaches every result of its row.
            let poison = lanes::fold(&values, 0.0, |value| value * 0.0, |a, b| a + b);
            let by = (127.0 / largest).min(f32::MAX);
            let scale = if largest == 0.0 { 0.0 } else { by.recip() };
            rounded.scale = [scale + poison; 8];
            for (code, value) in rounded.codes.iter_mut().zip(values) {
                // The sum is so large that its last bits are the rounded product.
                *code = (value * by + 12_582_912.0).to_bits() as i8;
            }
            for (nth, codes) in rounded.codes.as_chunks::<16>().0.iter().enumerate() {
                let sum: i32 = codes.iter().map(|&code| i32::from(code)).sum();
                rounded.sums[if group == 16 { nth } else { nth / 2 }] += sum as f32;
                rounded.half_sums[nth % 2][nth / 2] = sum as i16;
            }
        });
        rounded
    }
}

#[inline]
#[target_feature(enable = "avx,f16c")]
fn halves(bits: [u16; 8]) -> [f32; 8] {
    cast(_mm256_cvtph_ps(cast(bits)))
}

fn stored<'a>(weights: &Matrix<'a>, line: usize, first: usize) -> Rows<'a, u8> {
    let stored = weights.stored(line, first);
    stored.expect("the product was chosen for its strides")
}

pub(super) enum Int8Product {
    FewRows(few_rows::FewRows),
    Panels(panels::Panels),
}

impl Int8Product {
    /// `None` unless the CPU and the operands suit.
    pub(super) fn new(cpu: &Cpu, product: &Product, fast: bool) -> Option<Self> {
        let Product { a, b } = product;
        let suits = fast
            && (b.dtype.kind() == Kind::Block || b.dtype == DType::I8)
            && a.dtype.is_float()
            && a.dtype != DType::F64
            && matches!(strides(&b.layout), [1, (0..)])
            && a.size_from_end(0) >= 32;
        let sizes = suits.then(|| Sizes::of(product))?;
        let panels = || panels::Panels::new(cpu.isa, b.dtype, sizes).map(Self::Panels);
        let few_rows = few_rows::FewRows::new(cpu.isa, b.dtype, sizes).map(Self::FewRows);
        few_rows.or_else(panels)
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        match self {
            Self::FewRows(driver) => driver.scratch(cpu),
            Self::Panels(driver) => driver.scratch(cpu),
        }
    }

    pub(super) fn run(
        &self,
        cx: &Context<'_>,
        product: &Product,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let Product { a, b } = product;
        let a = Stack::new(cx.source(a), &a.layout);
        let weights = Stack::new(cx.source(b), &b.layout).transposed();
        match self {
            Self::FewRows(driver) => driver.run(cx, &a, &weights, &epilogue),
            Self::Panels(driver) => driver.run(cx, &a, &weights, &epilogue.transposed()),
        }
    }
}
