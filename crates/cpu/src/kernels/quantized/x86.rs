//! The micro-kernels for AVX2 and AVX-512.
//!
//! Without VNNI, the instruction that multiplies bytes saturates its sums of two products in i16.
//! So it serves only small weights or [small codes](super::outliers), and the rest are multiplied as i16.

use std::arch::asm;
use std::arch::x86_64::*;

use pulp::x86::V3;
use tenside_core::kernel::PANEL_WIDTH;

use super::micro::{
    self, Block, CACHE_LINE, Dot, MicroKernel, Outlier, PANEL_QUAD_BYTES, QUAD_LEN, widen,
};
use super::outliers::{MAX_TOTAL, RUN_QUADS, fits_alone};
use crate::Cpu;
use crate::simd::isa::Isa;

pub(super) fn choose(cpu: &Cpu, has_small_weights: bool) -> Option<MicroKernel> {
    macro_rules! kernel {
        ($features:literal, $dot:ty, $rows:literal, $vectors:literal) => {{
            #[target_feature(enable = $features)]
            unsafe fn multiply(block: &mut Block<'_>) {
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

pub(super) fn for_small_codes(cpu: &Cpu) -> Option<MicroKernel> {
    #[target_feature(enable = "avx2")]
    unsafe fn multiply(block: &mut Block<'_>) {
        // SAFETY: `MicroKernel` calls it as `micro::multiply` asks.
        unsafe { micro::multiply::<SmallCodes256, 6, 2>(block) };
        add_outliers(block);
    }
    match cpu.isa {
        // SAFETY: the token proves AVX2.
        Isa::Avx2(..) => Some(unsafe { MicroKernel::new::<SmallCodes256>([6, 2], multiply) }),
        _ => None,
    }
}

/// Gives its argument. The compiler cannot reorder additions across it, which would need more
/// registers than AVX2 has.
#[target_feature(enable = "avx2")]
#[inline]
fn in_order(mut sums: __m256i) -> __m256i {
    // SAFETY: it has no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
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
        let sums = in_order(_mm256_add_epi32(sums, _mm256_madd_epi16(x_even, w_even)));
        in_order(_mm256_add_epi32(sums, _mm256_madd_epi16(x_odd, w_odd)))
    },
}

/// Sums a run of quads in i16 registers, and then adds that to the sums in memory.
struct SmallCodes256;

impl Dot for SmallCodes256 {
    const LANES: usize = Bytes256::LANES;
    const QUAD_BYTES: usize = QUAD_LEN;
    /// Two of i16 for each lane.
    type Sums = __m256i;
    type Weights = [__m256i; 1];
    type Quad = [__m256i; 1];

    #[inline(always)]
    unsafe fn weights(from: *const u8) -> Self::Weights {
        // SAFETY: as the caller promises.
        unsafe { Bytes256::weights(from) }
    }

    #[inline(always)]
    unsafe fn quad(from: *const u8) -> Self::Quad {
        // SAFETY: as the caller promises.
        unsafe { Bytes256::quad(from) }
    }

    #[inline(always)]
    unsafe fn add(sums: __m256i, [x]: Self::Quad, [w]: Self::Weights) -> __m256i {
        // SAFETY: the caller has checked for the instructions.
        unsafe { in_order(_mm256_add_epi16(sums, _mm256_maddubs_epi16(x, w))) }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<const R: usize, const V: usize>(
        block: &mut Block<'_>,
        first_row: usize,
        first_vector: usize,
    ) -> usize {
        // SAFETY: every offset is within the rows, the vectors and the quads that the caller promises.
        unsafe {
            let row_stride = block.row_stride;
            let mut codes = block.codes.as_ptr().add(first_row * row_stride);
            // Both vectors are in one panel.
            const { assert!(V * Self::LANES <= PANEL_WIDTH) };
            let mut columns = (block.weights.as_ptr()).add(block.offset_of::<Self>(first_vector));
            let stored = block.sums.as_mut_ptr().add(first_row);
            let place =
                |row: usize, nth: usize| stored.add(row).cast::<__m256i>().add(first_vector + nth);
            if let Some(initial) = block.initial {
                let from = std::ptr::from_ref(initial).cast::<__m256i>();
                for row in 0..R {
                    for nth in 0..V {
                        place(row, nth).write(from.add(first_vector + nth).read());
                    }
                }
            }
            macro_rules! run {
                ($($quad:literal)+) => {
                    let mut sums = [[_mm256_setzero_si256(); V]; R];
                    let mut vectors = [columns; V];
                    vectors[V - 1] = columns.add((V - 1) * size_of::<__m256i>());
                    $(micro::add_quad::<Self, R, V>(
                        &mut sums,
                        (codes.add($quad * QUAD_LEN), row_stride),
                        &vectors,
                        $quad,
                    );)+
                    for row in 0..R {
                        for nth in 0..V {
                            let wide = _mm256_madd_epi16(sums[row][nth], _mm256_set1_epi16(1));
                            let to = place(row, nth);
                            to.write(in_order(_mm256_add_epi32(to.read(), wide)));
                        }
                    }
                    codes = codes.add([$($quad),+].len() * QUAD_LEN);
                    columns = columns.wrapping_add([$($quad),+].len() * PANEL_QUAD_BYTES);
                };
            }
            let mut ahead = *block.ahead;
            let step = CACHE_LINE.min(ahead.step * RUN_QUADS);
            let mut wanted = block.wanted;
            for _ in 0..block.quads / RUN_QUADS {
                ahead.address.prefetch();
                ahead.address = ahead.address.skip_bytes(step);
                if let Some(line) = wanted.split_off_first() {
                    line.prefetch();
                }
                run!(0 1 2 3);
            }
            for _ in 0..block.quads % RUN_QUADS {
                run!(0);
            }
            *block.ahead = ahead;
            block.wanted = wanted;
        }
        R
    }
}

/// A bit for each of four runs that has an outlier.
#[inline(always)]
pub(super) fn large_runs(_: V3, runs: &[[u32; RUN_QUADS]; 4]) -> u32 {
    let [first, second]: [__m256i; 2] = bytemuck::cast(*runs);
    // SAFETY: the token proves AVX2.
    unsafe {
        let ones = _mm256_set1_epi8(1);
        let first = _mm256_maddubs_epi16(first, ones);
        let second = _mm256_maddubs_epi16(second, ones);
        // Each half of a vector is a run. The low half gets runs 0 and 2, and the high one 1 and 3.
        let halves = _mm256_add_epi16(
            _mm256_unpacklo_epi32(first, second),
            _mm256_unpackhi_epi32(first, second),
        );
        let totals = _mm256_add_epi16(halves, _mm256_bsrli_epi128::<8>(halves));
        let low = _mm256_castsi256_si128(totals);
        let totals = _mm_unpacklo_epi32(low, _mm256_extracti128_si256::<1>(totals));
        let too_large = _mm_cmpgt_epi16(totals, _mm_set1_epi16(MAX_TOTAL as i16));
        let either = _mm_or_si128(too_large, _mm_slli_epi32::<16>(too_large));
        _mm_movemask_ps(_mm_castsi128_ps(either)) as u32
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn add_outliers(block: &mut Block<'_>) {
    for outlier in block.outliers {
        // SAFETY: this function has AVX2, and each is given a quad in its own form.
        unsafe {
            match fits_alone(outlier.codes) {
                true => add_outlier::<Bytes256>(block, outlier, &[outlier.codes]),
                false => add_outlier::<Words256>(block, outlier, &widen(outlier.codes)),
            }
        }
    }
}

/// # Safety
///
/// The CPU has the instructions of `D`, and `codes` has `D::QUAD_BYTES` bytes.
#[inline(always)]
unsafe fn add_outlier<D: Dot<Sums = __m256i>>(
    block: &mut Block<'_>,
    outlier: &Outlier,
    codes: &[u32],
) {
    let row = &mut block.sums[usize::from(outlier.row) - block.first_row];
    let sums: &mut [[__m256i; 2]] = bytemuck::cast_slice_mut(std::slice::from_mut(row));
    let mut at = usize::from(outlier.quad) * PANEL_QUAD_BYTES;
    // SAFETY: as the caller promises, and a panel's quad is two vectors.
    unsafe {
        let codes = D::quad(codes.as_ptr().cast());
        for sums in &mut sums[..block.panels] {
            let weights = block.weights[at..][..PANEL_QUAD_BYTES].as_ptr();
            for (nth, sums) in sums.iter_mut().enumerate() {
                *sums = D::add(
                    *sums,
                    codes,
                    D::weights(weights.add(nth * size_of::<__m256i>())),
                );
            }
            at += block.panel_stride;
        }
    }
}
