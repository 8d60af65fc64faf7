//! Products of bf16 with AVX-512's dot-product instruction, which takes them two at a time.
//!
//! A pair along the depth has the size of an f32, so the f32 drivers move pairs as they would move
//! floats, and only the multiplication differs.

use std::arch::x86_64::{__m512, _mm512_dpbf16_ps};

use bytemuck::cast;
use pulp::Simd;
use pulp::x86::V4;
use tenside_core::error::Result;
use tenside_core::kernel::{Operand, Product};
use tenside_core::tensor::{DType, Layout};

use super::destination::Destination;
use super::epilogue::Epilogue;
use super::matrix::{Rows, Stack};
use super::micro::{self, Geometry, Micro, Sums, Vectors};
use super::strategy::Strategy;
use crate::Cpu;
use crate::dtypes::narrow;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK, TILE};
use crate::simd::isa::Isa;

/// Proof that the CPU has AVX512-BF16.
#[derive(Clone, Copy)]
struct Pairs(V4);

impl Pairs {
    fn detect(isa: Isa) -> Option<Self> {
        match isa {
            Isa::Avx512(simd, _) if is_x86_feature_detected!("avx512bf16") => Some(Self(simd)),
            _ => None,
        }
    }
}

impl Vectors<f32> for Pairs {
    type Vector = <V4 as Simd>::f32s;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        self.0.splat_f32s(value)
    }

    #[inline(always)]
    fn load_some(self, values: &[f32]) -> Self::Vector {
        self.0.partial_load_f32s(values)
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.0.add_f32s(a, b)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        use std::mem::transmute;
        let (a, b): (__m512, __m512) = (cast(a), cast(b));
        // SAFETY: `self` proves the instruction, and any bits are valid pairs of bf16.
        #[allow(clippy::missing_transmute_annotations)]
        cast(unsafe { _mm512_dpbf16_ps(cast(sum), transmute(a), transmute(b)) })
    }

    #[inline(always)]
    fn total(self, vector: Self::Vector) -> f32 {
        self.0.reduce_sum_f32s(vector)
    }
}

#[target_feature(enable = "avx512bf16,avx512dq,avx512vl")]
fn multiply(
    pairs: Pairs,
    left: Rows<'_, f32>,
    panel: &[f32],
    depth: usize,
    sums: Sums<'_, f32>,
    destination: Option<Destination<'_, f32>>,
) {
    micro::multiply(pairs, left, panel, depth, sums, destination);
}

#[target_feature(enable = "avx512bf16,avx512dq,avx512vl")]
fn dots(pairs: Pairs, few: Rows<'_, f32>, many: Rows<'_, f32>, depth: usize, sums: Sums<'_, f32>) {
    micro::dots(pairs, few, many, |same| same, depth, sums);
}

impl Micro<f32> for Pairs {
    fn geometry(&self) -> Geometry {
        Self::GEOMETRY
    }

    fn multiply(
        &self,
        left: Rows<'_, f32>,
        panel: &[f32],
        depth: usize,
        sums: Sums<'_, f32>,
        destination: Option<Destination<'_, f32>>,
    ) {
        // SAFETY: `self` proves the instructions.
        unsafe { multiply(*self, left, panel, depth, sums, destination) }
    }

    fn dots(&self, few: Rows<'_, f32>, many: Rows<'_, f32>, depth: usize, sums: Sums<'_, f32>) {
        // SAFETY: `self` proves the instructions.
        unsafe { dots(*self, few, many, depth, sums) }
    }
}

pub(super) struct Bf16Product {
    pairs: Pairs,
    /// Over pairs, with `a` as it is once staged.
    paired: Product,
    strategy: Strategy,
    a: Operand,
}

impl Bf16Product {
    /// `None` unless the CPU and the operands suit.
    pub(super) fn new(cpu: &Cpu, product: &Product, fast: bool) -> Option<Self> {
        let pairs = Pairs::detect(cpu.isa)?;
        let Product { a, b } = product;
        let may_round = a.dtype == DType::Bf16 || (fast && a.dtype != DType::F64);
        // Staging a broadcast `a` would multiply its size.
        let is_dense = a
            .layout
            .axes()
            .all(|(size, stride)| size == 1 || stride != 0);
        if !(may_round && is_dense && b.dtype == DType::Bf16) {
            return None;
        }
        let swap = |x: &Operand| x.view(x.layout.swap(x.rank() - 2, x.rank() - 1));
        let b = swap(&swap(b).bitcast(DType::F32).ok().filter(|b| b.count() > 0)?);
        let staged = Layout::contiguous(a.shape().clone())
            .bitcast(DType::Bf16, DType::F32)
            .ok()?;
        let paired = Product {
            a: Operand {
                dtype: DType::F32,
                ..a.view(staged)
            },
            b,
        };
        let strategy = Strategy::new(cpu, &pairs, &paired);
        Some(Self {
            pairs,
            paired,
            strategy,
            a: a.clone(),
        })
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        DType::Bf16.bytes_for(self.a.count()) + self.strategy.scratch::<f32>(cpu)
    }

    /// A tensor in a mapped file may start between two pairs' places.
    pub(super) fn is_aligned(&self, cx: &Context<'_>) -> bool {
        cx.source(&self.paired.b)
            .all::<u8>()
            .as_ptr()
            .cast::<f32>()
            .is_aligned()
    }

    pub(super) fn run(&self, cx: &Context<'_>, epilogue: Epilogue<'_>) -> Result<()> {
        let (input, mut staged) = (cx.reader(&self.a), cx.scratch::<u16>(self.a.count())?);
        cx.chunks_with(
            &mut staged,
            TILE,
            || Ok([0f32; CHUNK]),
            |stage, tile, halves| {
                for (nth, halves) in halves.chunks_mut(CHUNK).enumerate() {
                    let index = tile * TILE + nth * CHUNK;
                    if self.a.dtype == DType::Bf16 {
                        input.load_bits(index, halves);
                    } else {
                        let values = input.read(index, &mut stage[..halves.len()]);
                        narrow::encode(
                            cx.isa(),
                            DType::Bf16,
                            values,
                            bytemuck::cast_slice_mut(halves),
                        );
                    }
                }
                Ok(())
            },
        )?;
        let a = Stack::new(staged.source(DType::F32, cx.isa()), &self.paired.a.layout);
        let b = Stack::new(cx.source(&self.paired.b), &self.paired.b.layout);
        self.strategy.run(cx, &self.pairs, a, b, epilogue)
    }
}
