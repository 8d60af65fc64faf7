//! The inner loop of scoring: sums along a few rows and a few queries, in registers.
//!
//! Each pair of a row and a query has one register, which goes along the width and is then added up
//! in one fixed order. So a sum's bits do not depend on what it is computed beside.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::__m512;

use bytemuck::{Pod, Zeroable};

use crate::simd::isa::Token;
use crate::simd::prefetch::prefetch;

/// How many rows are scored at once.
pub(super) const GROUP: usize = 4;
/// Narrower rows must be padded with zeros. No register holds more.
pub(super) const MIN_WIDTH: usize = 16;
/// Against this many queries or fewer, the hardware reads consecutive rows fastest by itself.
pub(super) const MAX_STREAMED_QUERIES: usize = 2;

/// What [`sums`] adds up.
pub(super) mod terms {
    pub(in super::super) const PRODUCTS: u8 = 0;
    /// The products, and also the squares of each row.
    pub(in super::super) const PRODUCTS_AND_SQUARES: u8 = 1;
    pub(in super::super) const SQUARED_DIFFERENCES: u8 = 2;
}

/// A register loaded from the right place in this keeps the last few lanes of another.
static TAIL_MASKS: [[u32; MIN_WIDTH]; 2] = [[0; MIN_WIDTH], [u32::MAX; MIN_WIDTH]];

/// Rows that will be scored later. For every [`MIN_WIDTH`] elements, [`sums`] prefetches from each
/// and moves on by `step` bytes. A step of 0 asks for no prefetching.
#[derive(Clone, Copy)]
pub(super) struct Upcoming {
    pub(super) rows: [*const u8; GROUP],
    pub(super) offset: usize,
    pub(super) step: usize,
}

pub(super) struct Sums<const Q: usize> {
    pub(super) pairs: [[f32; GROUP]; Q],
    /// Zeros, unless the squares were asked for.
    pub(super) squares: [f32; GROUP],
}

/// How many queries [`sums`] can take before it runs out of registers.
#[inline(always)]
pub(super) const fn max_queries<S: Token>(terms: u8) -> usize {
    match (S::REGISTER_COUNT > 16, terms) {
        (true, _) => 4,
        (false, terms::PRODUCTS) => 3,
        (false, _) => 2,
    }
}

/// `widen` converts a register's worth of a row's elements to f32.
///
/// # Safety
///
/// Each row and each query has `width` elements, which is at least [`MIN_WIDTH`].
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) unsafe fn sums<S: Token, E, Narrow: Pod, const TERMS: u8, const Q: usize>(
    simd: S,
    widen: impl Fn(Narrow) -> S::f32s,
    rows: [*const E; GROUP],
    queries: [*const f32; Q],
    width: usize,
    upcoming: Upcoming,
) -> Sums<Q> {
    let lanes = S::F32_LANES;
    assert_eq!(size_of::<Narrow>(), lanes * size_of::<E>());
    let mut pairs = [[S::f32s::zeroed(); GROUP]; Q];
    let mut squares = [S::f32s::zeroed(); GROUP];
    macro_rules! step {
        ($at:expr, |$register:ident| $masked:expr) => {{
            let mut values = [S::f32s::zeroed(); Q];
            for query in 0..Q {
                let start = queries[query].wrapping_add($at).cast::<S::f32s>();
                // SAFETY: the register ends within the width.
                let $register = unsafe { start.read_unaligned() };
                values[query] = $masked;
            }
            for row in 0..GROUP {
                let start = rows[row].wrapping_add($at).cast::<Narrow>();
                // SAFETY: as above.
                let $register = widen(unsafe { start.read_unaligned() });
                // In a product, it is enough that the query is masked.
                let x = if TERMS == terms::PRODUCTS {
                    $register
                } else {
                    $masked
                };
                if TERMS == terms::PRODUCTS_AND_SQUARES {
                    squares[row] = simd.mul_add_e_f32s(x, x, squares[row]);
                }
                for query in 0..Q {
                    let sum = &mut pairs[query][row];
                    *sum = if TERMS == terms::SQUARED_DIFFERENCES {
                        let difference = simd.sub_f32s(x, values[query]);
                        simd.mul_add_e_f32s(difference, difference, *sum)
                    } else {
                        simd.mul_add_e_f32s(x, values[query], *sum)
                    };
                }
            }
        }};
    }
    // The odd elements at the end go first, which keeps the main loop's sums in registers.
    let mut at = width - width % MIN_WIDTH;
    while at < width {
        // A register reaches back over elements that are summed elsewhere, and zeroes them.
        let fresh = lanes.min(width - at);
        let mask = &TAIL_MASKS.as_flattened()[MIN_WIDTH - lanes + fresh..][..lanes];
        // SAFETY: the slice has the size of a register.
        let mask = unsafe { mask.as_ptr().cast::<S::f32s>().read_unaligned() };
        at += fresh;
        step!(at - lanes, |register| simd.and_f32s(register, mask));
    }
    let mut at = 0usize;
    let mut offset = upcoming.offset;
    for _ in 0..width / MIN_WIDTH {
        // Even a prefetch of a cached line takes the place of a load that could be in flight.
        if Q > MAX_STREAMED_QUERIES || upcoming.step != 0 {
            for row in upcoming.rows {
                prefetch(row.wrapping_add(offset));
            }
            offset = offset.wrapping_add(upcoming.step);
        }
        for _ in 0..MIN_WIDTH / lanes {
            step!(at, |register| register);
            at = at.wrapping_add(lanes);
        }
    }
    let mut sums = Sums {
        pairs: totals_of_queries(simd, pairs),
        squares: [0.0; GROUP],
    };
    if TERMS == terms::PRODUCTS_AND_SQUARES {
        sums.squares = totals(simd, squares);
    }
    sums
}

/// The [`totals`] of each query's registers, to the bit.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn totals_of_queries<S: Token, const Q: usize>(
    simd: S,
    registers: [[S::f32s; GROUP]; Q],
) -> [[f32; GROUP]; Q] {
    #[cfg(target_arch = "x86_64")]
    if let (Some(simd), 4) = (simd.avx512_token(), Q) {
        return bytemuck::cast(totals_of_four_queries(simd, bytemuck::cast(registers)));
    }
    let mut sums = [[0.0; GROUP]; Q];
    for query in 0..Q {
        sums[query] = totals(simd, registers[query]);
    }
    sums
}

/// The additions of [`totals`], with one query in each half of a register. It takes half the steps.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn totals_of_four_queries(simd: pulp::x86::V4, registers: [[__m512; GROUP]; 4]) -> __m512 {
    const LOW_HALVES: i32 = 0b01_00_01_00;
    const HIGH_HALVES: i32 = 0b11_10_11_10;
    let avx = simd.avx512f;
    let mut halves = [__m512::zeroed(); 2];
    for pair in 0..2 {
        let mut folded = [__m512::zeroed(); GROUP];
        for row in 0..GROUP {
            let (first, second) = (registers[2 * pair][row], registers[2 * pair + 1][row]);
            folded[row] = avx._mm512_add_ps(
                avx._mm512_shuffle_f32x4::<LOW_HALVES>(first, second),
                avx._mm512_shuffle_f32x4::<HIGH_HALVES>(first, second),
            );
        }
        let [a, b, c, d] = folded;
        let ab = avx._mm512_add_ps(avx._mm512_unpacklo_ps(a, b), avx._mm512_unpackhi_ps(a, b));
        let cd = avx._mm512_add_ps(avx._mm512_unpacklo_ps(c, d), avx._mm512_unpackhi_ps(c, d));
        halves[pair] = avx._mm512_add_ps(
            avx._mm512_shuffle_ps::<LOW_HALVES>(ab, cd),
            avx._mm512_shuffle_ps::<HIGH_HALVES>(ab, cd),
        );
    }
    avx._mm512_add_ps(
        avx._mm512_shuffle_f32x4::<0b10_00_10_00>(halves[0], halves[1]),
        avx._mm512_shuffle_f32x4::<0b11_01_11_01>(halves[0], halves[1]),
    )
}

/// Adds up the lanes of each register, in the same order for each.
#[inline(always)]
fn totals<S: Token>(simd: S, registers: [S::f32s; GROUP]) -> [f32; GROUP] {
    #[cfg(target_arch = "x86_64")]
    if let Some(pulp::x86::V3 { sse, avx, .. }) = simd.avx2_token() {
        use std::arch::x86_64::__m256;
        let mut folded = [__m256::zeroed(); GROUP];
        for row in 0..GROUP {
            folded[row] = if S::F32_LANES == 8 {
                bytemuck::cast(registers[row])
            } else {
                let [low, high]: [__m256; 2] = bytemuck::cast(registers[row]);
                avx._mm256_add_ps(low, high)
            };
        }
        let [a, b, c, d] = folded;
        let ab = avx._mm256_add_ps(avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
        let cd = avx._mm256_add_ps(avx._mm256_unpacklo_ps(c, d), avx._mm256_unpackhi_ps(c, d));
        let all = avx._mm256_add_ps(
            avx._mm256_shuffle_ps::<0b01_00_01_00>(ab, cd),
            avx._mm256_shuffle_ps::<0b11_10_11_10>(ab, cd),
        );
        let high = avx._mm256_extractf128_ps::<1>(all);
        return bytemuck::cast(sse._mm_add_ps(avx._mm256_castps256_ps128(all), high));
    }
    let [a, b, c, d] = registers;
    [
        simd.reduce_sum_f32s(a),
        simd.reduce_sum_f32s(b),
        simd.reduce_sum_f32s(c),
        simd.reduce_sum_f32s(d),
    ]
}
