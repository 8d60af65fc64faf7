//! Inner products of a query with the signs of a block's rows, by looking up 4 bits at a time.
//!
//! The query is rounded to integers so small that a span's lookups add up within a byte. That adds
//! under a hundredth to the error that the signs have anyway.

use super::layout::{BLOCK_ROWS, SPAN, place_in_column};
use crate::simd::isa::Token;

/// For each value of 4 bits, the sum of the query's magnitudes where the signs agree.
pub(super) type Table = [u8; 16];

/// An inner product is about `step * sum + offset`, for the sum of its lookups.
#[derive(Clone, Copy, Default)]
pub(super) struct Rounding {
    pub(super) step: f32,
    pub(super) offset: f32,
}

/// Adding this rounds a small f32 to an integer, which is then in its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Fills a table for every 4 elements of the query.
#[inline(always)]
pub(super) fn fill_tables(query: &[f32], tables: &mut [Table]) -> Rounding {
    let spans = query.as_chunks::<SPAN>().0;
    let mut largest = 1e-30f32;
    for span in spans {
        let mut lanes = [0.0; 8];
        for values in span.as_chunks::<8>().0 {
            for lane in 0..8 {
                lanes[lane] += values[lane].abs();
            }
        }
        largest = largest.max(lanes.iter().sum());
    }
    // Rounding may add a half to each magnitude.
    let unit = largest / (254 - SPAN / 2) as f32;
    let per_unit = unit.recip();
    let mut magnitudes = 0;
    for (span, tables) in spans.iter().zip(tables.chunks_exact_mut(SPAN / 4)) {
        let mut weights = [0i32; SPAN];
        for (weight, value) in weights.iter_mut().zip(span) {
            *weight = (value * per_unit + ROUNDER)
                .to_bits()
                .wrapping_sub(ROUNDER.to_bits()) as i32;
            magnitudes = weight.unsigned_abs().wrapping_add(magnitudes);
        }
        for (table, weights) in tables.iter_mut().zip(weights.as_chunks::<4>().0) {
            // Eight entries are worked out at once. Each ends up within its byte, so the borrows
            // between bytes cancel.
            const ALL: i64 = 0x0101_0101_0101_0101;
            const WITH_BIT: [i64; 3] = [
                0x0100_0100_0100_0100,
                0x0101_0000_0101_0000,
                0x0101_0101_0000_0000,
            ];
            let first: i32 = weights.iter().map(|&weight| -weight.min(0)).sum();
            let mut low = ALL.wrapping_mul(first.into());
            for bit in 0..3 {
                low = low.wrapping_add(WITH_BIT[bit].wrapping_mul(weights[bit].into()));
            }
            let high = low.wrapping_add(ALL.wrapping_mul(weights[3].into()));
            *table = bytemuck::cast([low.to_le_bytes(), high.to_le_bytes()]);
        }
    }
    Rounding {
        step: 2.0 * unit,
        offset: -unit * magnitudes as f32,
    }
}

/// For each of `Q` queries, the sum of each row's lookups.
#[inline(always)]
pub(super) fn sums<S: Token, const Q: usize>(
    _simd: S,
    bits: &[u8],
    tables: [&[Table]; Q],
) -> [[i32; BLOCK_ROWS]; Q] {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = _simd.avx2_token() {
        return sums_avx2(simd, bits, tables);
    }
    tables.map(|tables| {
        let mut sums = [0u16; BLOCK_ROWS];
        let columns = bits.as_chunks::<BLOCK_ROWS>().0;
        for (column, [low, high]) in columns.iter().zip(tables.as_chunks().0) {
            for (sum, &byte) in sums.iter_mut().zip(column) {
                *sum += u16::from(low[usize::from(byte & 15)] + high[usize::from(byte >> 4)]);
            }
        }
        std::array::from_fn(|row| sums[place_in_column(row)].into())
    })
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn sums_avx2<const Q: usize>(
    simd: pulp::x86::V3,
    bits: &[u8],
    tables: [&[Table]; Q],
) -> [[i32; BLOCK_ROWS]; Q] {
    use std::arch::x86_64::__m256i;

    use bytemuck::{Zeroable, cast};

    use crate::simd::prefetch::prefetch_near;

    const SPAN_BYTES: usize = SPAN / 8 * BLOCK_ROWS;
    let pulp::x86::V3 { avx, avx2, .. } = simd;
    let nibble = avx._mm256_set1_epi8(15);
    // Each 16-bit lane has two rows. `both` sums the lanes, and `odd` their high bytes.
    let mut both = [[__m256i::zeroed(); 2]; Q];
    let mut odd = [[__m256i::zeroed(); 2]; Q];
    for (span, columns) in bits.as_chunks::<SPAN_BYTES>().0.iter().enumerate() {
        let mut span_tables = [&[[0; 16]; SPAN / 4]; Q];
        for query in 0..Q {
            span_tables[query] = &tables[query].as_chunks().0[span];
        }
        let mut bytes = [[__m256i::zeroed(); 2]; Q];
        for (nth, column) in columns.as_chunks::<BLOCK_ROWS>().0.iter().enumerate() {
            prefetch_near(column.as_ptr().wrapping_add(2 << 10));
            let mut halves: [__m256i; 2] = cast(*column);
            for part in 0..2 {
                let mut indices = halves;
                for half in 0..2 {
                    indices[half] = avx2._mm256_and_si256(halves[half], nibble);
                    halves[half] = avx2._mm256_srli_epi16::<4>(halves[half]);
                }
                for query in 0..Q {
                    let table = cast(span_tables[query][2 * nth + part]);
                    let table = avx2._mm256_broadcastsi128_si256(table);
                    for half in 0..2 {
                        let found = avx2._mm256_shuffle_epi8(table, indices[half]);
                        bytes[query][half] = avx2._mm256_add_epi8(bytes[query][half], found);
                    }
                }
            }
        }
        for query in 0..Q {
            for half in 0..2 {
                let high = avx2._mm256_srli_epi16::<8>(bytes[query][half]);
                both[query][half] = avx2._mm256_add_epi16(both[query][half], bytes[query][half]);
                odd[query][half] = avx2._mm256_add_epi16(odd[query][half], high);
            }
        }
    }
    let low_half = avx._mm256_set1_epi32(0xFFFF);
    let mut sums = [[0; BLOCK_ROWS]; Q];
    for query in 0..Q {
        let mut rows = [[__m256i::zeroed(); 4]; 2];
        for half in 0..2 {
            let odd = odd[query][half];
            let even = avx2._mm256_sub_epi16(both[query][half], avx2._mm256_slli_epi16::<8>(odd));
            rows[half] = [
                avx2._mm256_and_si256(even, low_half),
                avx2._mm256_and_si256(odd, low_half),
                avx2._mm256_srli_epi32::<16>(even),
                avx2._mm256_srli_epi32::<16>(odd),
            ];
        }
        sums[query] = cast(rows);
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::super::layout::MAX_WIDTH;
    use super::*;
    use crate::simd::isa::{Isa, vectorized};
    use crate::testing::Case;

    #[test]
    fn sums_are_the_inner_products_of_the_signs_with_the_rounded_query() {
        let mut case = Case::new(1);
        for (len, is_spiky) in [(64, false), (64, true), (384, false), (MAX_WIDTH, false)] {
            let mut query: Vec<_> = (0..len).map(|_| case.fraction() as f32 - 0.5).collect();
            query[5] *= if is_spiky { 1e6 } else { 1.0 };
            // The first row agrees with every sign, so its sum is the largest possible.
            let mut sign = |row: usize, at: usize| match row {
                0 => query[at] > 0.0,
                _ => case.below(2) == 1,
            };
            let mut tables = vec![Table::default(); len / 4];
            let Rounding { step, offset } = fill_tables(&query, &mut tables);
            let mut bits = vec![0; len / 8 * BLOCK_ROWS];
            let mut wanted = [0; BLOCK_ROWS];
            let weight = |at: usize| (query[at] * (step / 2.0).recip()).round_ties_even() as i32;
            for (row, wanted) in wanted.iter_mut().enumerate() {
                for at in 0..len {
                    let bit = sign(row, at);
                    bits[at / 8 * BLOCK_ROWS + place_in_column(row)] |= u8::from(bit) << (at % 8);
                    *wanted += if bit { weight(at) } else { -weight(at) };
                }
            }
            let shift = (2.0 * offset / step).round() as i32;
            for isa in Isa::available() {
                let [sums] = vectorized!(isa, |simd| sums(simd, &bits, [&tables]));
                assert_eq!(sums.map(|sum| 2 * sum + shift), wanted);
            }
        }
    }
}
