//! Products of bf16 with AVX-512's dot-product instruction, which takes them two at a time.
//!
//! Two bf16 values that are adjacent along the depth have the size of one f32. So the f32 drivers
//! move such pairs as if they were floats, and only the micro-kernel differs.

use std::arch::x86_64::{__m512, _mm512_dpbf16_ps};

use bytemuck::cast;
use pulp::Simd;
use pulp::x86::V4;
use tenside_core::error::Result;
use tenside_core::kernel::{Operand, Product};
use tenside_core::tensor::{DType, Layout};

use super::destination::Destination;
use super::epilogue::Epilogue;
use super::matrix::{MatrixStack, Rows};
use super::micro::{self, Geometry, MicroKernel, Sums, Vectors};
use super::strategy::Strategy;
use crate::Cpu;
use crate::dtypes::narrow;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK_LEN, TILE_LEN};
use crate::simd::isa::Isa;

/// Proof that the CPU has AVX512-BF16.
#[derive(Clone, Copy)]
struct Avx512Bf16(V4);

impl Avx512Bf16 {
    fn detect(cpu: &Cpu) -> Option<Self> {
        match cpu.isa {
            Isa::Avx512(simd, _) if cpu.extensions.has_bf16() => Some(Self(simd)),
            _ => None,
        }
    }
}

impl Vectors<f32> for Avx512Bf16 {
    type Vector = <V4 as Simd>::f32s;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        self.0.splat_f32s(value)
    }

    #[inline(always)]
    fn load_partial(self, values: &[f32]) -> Self::Vector {
        self.0.partial_load_f32s(values)
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.0.add_f32s(a, b)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        use std::mem::transmute;
        let a: __m512 = cast(a);
        let b: __m512 = cast(b);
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
    simd: Avx512Bf16,
    left: Rows<'_, f32>,
    panel: &[f32],
    depth: usize,
    sums: Sums<'_, f32>,
    destination: Option<Destination<'_, f32>>,
) {
    micro::multiply(simd, left, panel, depth, sums, destination);
}

#[target_feature(enable = "avx512bf16,avx512dq,avx512vl")]
fn dots(
    simd: Avx512Bf16,
    few: Rows<'_, f32>,
    many: Rows<'_, f32>,
    depth: usize,
    sums: Sums<'_, f32>,
) {
    micro::dots(simd, few, many, |same| same, depth, sums);
}

impl MicroKernel<f32> for Avx512Bf16 {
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
    simd: Avx512Bf16,
    /// The product with each pair seen as one f32. Its `a` is the contiguous copy that a run makes.
    paired: Product,
    strategy: Strategy,
    a: Operand,
}

impl Bf16Product {
    /// Returns `None` if the CPU lacks the instruction, or the operands cannot use it.
    pub(super) fn new(cpu: &Cpu, product: &Product, fast: bool) -> Option<Self> {
        let simd = Avx512Bf16::detect(cpu)?;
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
        let strategy = Strategy::new(cpu, &simd, &paired);
        Some(Self {
            simd,
            paired,
            strategy,
            a: a.clone(),
        })
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        DType::Bf16.bytes_for(self.a.count()) + self.strategy.scratch::<f32>(cpu)
    }

    /// Whether `b` is aligned to pairs. A tensor in a mapped file may be aligned to only two bytes.
    pub(super) fn is_aligned(&self, cx: &Context<'_>) -> bool {
        cx.source(&self.paired.b)
            .all::<u8>()
            .as_ptr()
            .cast::<f32>()
            .is_aligned()
    }

    pub(super) fn run(&self, cx: &Context<'_>, epilogue: Epilogue<'_>) -> Result<()> {
        let input = cx.reader(&self.a);
        let mut staged = cx.scratch::<u16>(self.a.count())?;
        cx.chunks_with(
            &mut staged,
            TILE_LEN,
            || Ok([0f32; CHUNK_LEN]),
            |stage, tile, halves| {
                for (nth, halves) in halves.chunks_mut(CHUNK_LEN).enumerate() {
                    let index = tile * TILE_LEN + nth * CHUNK_LEN;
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
        let a = MatrixStack::new(staged.source(DType::F32, cx.isa()), &self.paired.a.layout);
        let b = MatrixStack::new(cx.source(&self.paired.b), &self.paired.b.layout);
        self.strategy.run(cx, &self.simd, a, b, epilogue)
    }
}
