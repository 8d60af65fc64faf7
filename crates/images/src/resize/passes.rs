//! The two passes of a resize. Their sums are exact, so every instruction set gives the same bytes.

use super::axis::{WEIGHT_BITS, Weights};
use crate::CHANNELS;

/// What a sum starts from, so that it is rounded to the nearest byte.
pub const HALF: i32 = 1 << (WEIGHT_BITS - 1);

/// How many rows [`add_rows`] takes.
pub const ROW_GROUP: usize = 4;

#[inline(always)]
fn to_byte(sum: i32) -> u8 {
    (sum >> WEIGHT_BITS).clamp(0, 255) as u8
}

/// Adds weighted rows to `sums`.
pub fn add_rows(sums: &mut [i32], rows: [&[u8]; ROW_GROUP], weights: [i32; ROW_GROUP]) {
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || add_rows_inlined(sums, rows, weights),
    );
}

#[inline(always)]
fn add_rows_inlined(sums: &mut [i32], rows: [&[u8]; ROW_GROUP], weights: [i32; ROW_GROUP]) {
    let [a, b, c, d] = rows;
    for ((((sum, &a), &b), &c), &d) in sums.iter_mut().zip(a).zip(b).zip(c).zip(d) {
        let term = |byte: u8, nth: usize| i32::from(byte).wrapping_mul(weights[nth]);
        *sum = (sum.wrapping_add(term(a, 0)).wrapping_add(term(b, 1)))
            .wrapping_add(term(c, 2))
            .wrapping_add(term(d, 3));
    }
}

/// Rounds `sums` to bytes, and starts them again.
pub fn take_sums(sums: &mut [i32], bytes: &mut [u8]) {
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || {
            for (byte, sum) in bytes.iter_mut().zip(sums) {
                *byte = to_byte(std::mem::replace(sum, HALF));
            }
        },
    );
}

/// Resamples along a row, of which `source` has the pixels from `first` on.
pub fn resample_row(source: &[u8], first: usize, weights: &Weights, target: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V3::try_new() {
        return simd.vectorize(
            #[inline(always)]
            || {
                for_each_pixel(
                    source,
                    first,
                    weights,
                    target,
                    #[inline(always)]
                    |source, values| avx2::weigh_pixels(simd, source, values),
                );
            },
        );
    }
    for_each_pixel(source, first, weights, target, |_, _| None);
}

/// `weigh_padded` gets a pixel's weights with their padding, and may leave it to the plain code.
#[inline(always)]
fn for_each_pixel(
    source: &[u8],
    first: usize,
    weights: &Weights,
    target: &mut [u8],
    weigh_padded: impl Fn(&[u8], &[i32]) -> Option<[u8; CHANNELS]>,
) {
    let values = weights.values.chunks_exact(weights.stride);
    let pixels = target.as_chunks_mut().0.iter_mut();
    for ((pixel, window), values) in pixels.zip(&weights.windows).zip(values) {
        let source = &source[(window.start - first) * CHANNELS..];
        *pixel = match weigh_padded(source, values) {
            Some(pixel) => pixel,
            None => weigh_pixels(source, &values[..window.len()]),
        };
    }
}

#[inline(always)]
fn weigh_pixels(source: &[u8], weights: &[i32]) -> [u8; CHANNELS] {
    let mut sums = [HALF; CHANNELS];
    for (pixel, &weight) in source.as_chunks::<CHANNELS>().0.iter().zip(weights) {
        for (sum, &byte) in sums.iter_mut().zip(pixel) {
            *sum = sum.wrapping_add(i32::from(byte).wrapping_mul(weight));
        }
    }
    sums.map(to_byte)
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::__m256i;

    use bytemuck::{cast, pod_read_unaligned};
    use pulp::x86::V3;

    use super::super::axis::TAP_GROUP;
    use super::{CHANNELS, HALF, WEIGHT_BITS};

    const GROUP_BYTES: usize = TAP_GROUP * CHANNELS;

    /// For each channel, the shuffle that widens its bytes in eight pixels to `i32`. The vector's halves
    /// hold bytes 0 to 15 and 8 to 23 of the pixels.
    const PICKS: [[i32; TAP_GROUP]; CHANNELS] = {
        let mut picks = [[0; TAP_GROUP]; CHANNELS];
        let mut byte = 0;
        while byte < GROUP_BYTES {
            let in_half = if byte < 12 { byte } else { byte - 8 };
            picks[byte % CHANNELS][byte / CHANNELS] = !0xff | in_half as i32;
            byte += 1;
        }
        picks
    };

    /// Gives `None` if the padding of the weights reaches past the row's end.
    #[inline(always)]
    pub fn weigh_pixels(simd: V3, source: &[u8], weights: &[i32]) -> Option<[u8; CHANNELS]> {
        let V3 {
            avx, avx2, sse2, ..
        } = simd;
        let source = source.get(..weights.len() * CHANNELS)?;
        let groups = source.as_chunks::<GROUP_BYTES>().0.iter();
        let mut sums = [avx._mm256_setzero_si256(); CHANNELS];
        for (bytes, weights) in groups.zip(weights.as_chunks::<TAP_GROUP>().0) {
            let low = pod_read_unaligned(&bytes[..16]);
            let high = pod_read_unaligned(&bytes[8..]);
            let bytes = avx._mm256_set_m128i(high, low);
            let weights: __m256i = cast(*weights);
            for (sum, picks) in sums.iter_mut().zip(PICKS) {
                let channel = avx2._mm256_shuffle_epi8(bytes, cast(picks));
                *sum = avx2._mm256_add_epi32(*sum, avx2._mm256_mullo_epi32(channel, weights));
            }
        }
        let [red, green, blue] = sums;
        let halves = avx2._mm256_hadd_epi32(
            avx2._mm256_hadd_epi32(red, green),
            avx2._mm256_hadd_epi32(blue, blue),
        );
        let [low, high] = cast(halves);
        let totals = sse2._mm_add_epi32(sse2._mm_add_epi32(low, high), sse2._mm_set1_epi32(HALF));
        let totals = sse2._mm_srai_epi32::<{ WEIGHT_BITS as i32 }>(totals);
        let words = sse2._mm_packs_epi32(totals, totals);
        let bytes = sse2._mm_cvtsi128_si32(sse2._mm_packus_epi16(words, words));
        let [red, green, blue, _] = bytes.to_le_bytes();
        Some([red, green, blue])
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::backend::Cancel;
    use tenside_core::kernel::PictureFilter;

    use super::super::axis::Axis;
    use super::*;
    use crate::samples::noise;

    #[test]
    fn vector_code_gives_the_plain_codes_bytes() {
        let source = noise(200 * CHANNELS);
        for len in [1, 7, 61, 199, 450] {
            let axis = Axis {
                source_len: 200,
                resized_len: len as u128,
                canvas_len: len,
                filter: PictureFilter::Lanczos,
                is_reversed: false,
            };
            let weights = axis.weights(&Cancel::default()).unwrap();
            let mut plain = vec![0; len * CHANNELS];
            for_each_pixel(&source, 0, &weights, &mut plain, |_, _| None);
            let mut fastest = vec![0; len * CHANNELS];
            resample_row(&source, 0, &weights, &mut fastest);
            assert_eq!(fastest, plain);
        }
    }
}
