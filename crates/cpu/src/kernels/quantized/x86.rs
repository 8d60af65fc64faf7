//! The micro-kernels for AVX2 and AVX-512.
//!
//! Without VNNI, the instruction that multiplies bytes saturates its sums of two products in i16.
//! So it serves only small weights, and other weights are multiplied as i16.

use std::arch::x86_64::*;

use super::micro::{self, Block, Dot, MicroKernel};
use crate::Cpu;
use crate::simd::isa::Isa;

pub(super) fn choose(cpu: &Cpu, has_small_weights: bool) -> Option<MicroKernel> {
    macro_rules! kernel {
        ($features:literal, $dot:ty, $rows:literal, $vectors:literal) => {{
            #[target_feature(enable = $features)]
            unsafe fn multiply(block: Block<'_>) {
                // SAFETY: `MicroKernel` calls it as `micro::multiply` asks.
                unsafe { micro::multiply::<$dot, $rows, $vectors>(block) }
            }
            // SAFETY: each use is in an arm that has found these features.
            Some(unsafe { MicroKernel::new::<$dot>([$rows, $vectors], multiply) })
        }};
    }
    match (cpu.isa, has_small_weights) {
        (Isa::Avx512(..), _) if cpu.extensions.has_vnni() => kernel!("avx512vnni", Vnni, 6, 4),
        (Isa::Avx512(..), true) => kernel!("avx512bw", Bytes512, 6, 4),
        (Isa::Avx512(..), false) => kernel!("avx512bw", Words512, 6, 2),
        (Isa::Avx2(..), true) => kernel!("avx2", Bytes256, 4, 2),
        (Isa::Avx2(..), false) => kernel!("avx2", Words256, 4, 2),
        (Isa::Portable, _) => None,
    }
}

/// Implements [`Dot`] for a new type. The weights and a quad each take `$parts` vectors.
macro_rules! dot {
    (
        $name:ident: [$vector:ty; $parts:literal],
        splat: $splat:ident,
        weights: |$stored:ident| $weights:expr,
        add: |$sums:ident, $x:pat_param, $w:pat_param| $add:expr,
    ) => {
        struct $name;

        impl Dot for $name {
            const LANES: usize = size_of::<$vector>() / 4;
            const QUAD_BYTES: usize = 4 * $parts;
            type Sums = $vector;
            type Weights = [$vector; $parts];
            type Quad = [$vector; $parts];

            #[inline(always)]
            unsafe fn weights(from: *const u8) -> Self::Weights {
                // SAFETY: the caller has checked for the instructions, and gives a whole vector.
                unsafe {
                    let $stored = from.cast::<$vector>().read_unaligned();
                    $weights
                }
            }

            #[inline(always)]
            unsafe fn quad(from: *const u8) -> Self::Quad {
                let words = from.cast::<i32>();
                // SAFETY: the caller has checked for the instructions, and gives a word for each part.
                unsafe {
                    let mut parts = [$splat(words.read_unaligned()); $parts];
                    parts[$parts - 1] = $splat(words.add($parts - 1).read_unaligned());
                    parts
                }
            }

            #[inline(always)]
            unsafe fn add($sums: $vector, $x: Self::Quad, $w: Self::Weights) -> $vector {
                // SAFETY: the caller has checked for the instructions.
                unsafe { $add }
            }
        }
    };
}

dot! {
    Vnni: [__m512i; 1],
    splat: _mm512_set1_epi32,
    weights: |stored| [stored],
    add: |sums, [x], [w]| _mm512_dpbusd_epi32(sums, x, w),
}

dot! {
    Bytes512: [__m512i; 1],
    splat: _mm512_set1_epi32,
    weights: |stored| [stored],
    add: |sums, [x], [w]| {
        let pairs = _mm512_maddubs_epi16(x, w);
        _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
    },
}

dot! {
    Words512: [__m512i; 2],
    splat: _mm512_set1_epi32,
    weights: |stored| [
        _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(stored)),
        _mm512_srai_epi16::<8>(stored),
    ],
    add: |sums, [x_even, x_odd], [w_even, w_odd]| {
        let sums = _mm512_add_epi32(sums, _mm512_madd_epi16(x_even, w_even));
        _mm512_add_epi32(sums, _mm512_madd_epi16(x_odd, w_odd))
    },
}

dot! {
    Bytes256: [__m256i; 1],
    splat: _mm256_set1_epi32,
    weights: |stored| [stored],
    add: |sums, [x], [w]| {
        let pairs = _mm256_maddubs_epi16(x, w);
        _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
    },
}

dot! {
    Words256: [__m256i; 2],
    splat: _mm256_set1_epi32,
    weights: |stored| [
        _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(stored)),
        _mm256_srai_epi16::<8>(stored),
    ],
    add: |sums, [x_even, x_odd], [w_even, w_odd]| {
        let sums = _mm256_add_epi32(sums, _mm256_madd_epi16(x_even, w_even));
        _mm256_add_epi32(sums, _mm256_madd_epi16(x_odd, w_odd))
    },
}
