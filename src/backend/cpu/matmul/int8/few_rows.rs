//! A few rows, past which the weights stream once. Codes go from memory to registers, 32 at a time.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};
use pulp::x86::V3;

use super::{DEPTH, Rounded, halves, stored};
use crate::backend::cpu::isa::{Isa, prefetch_stream};
use crate::backend::cpu::matmul::blocked::Sizes;
use crate::backend::cpu::matmul::epilogue::Epilogue;
use crate::backend::cpu::matmul::matrix::{Rows, Stack};
use crate::backend::cpu::narrow::blocks::{self, Scheme, Steps, for_thirty_twos, with_block_type};
use crate::backend::cpu::tiling::piece;
use crate::backend::cpu::{Context, Cpu};
use crate::error::Result;
use crate::tensor::DType;

const MOST_ROWS: usize = 4;
/// A row is never interrupted.
const MOST_DEPTH: usize = 1 << 20;

/// Sets `sums[row * stride + line]` for each rounded row, and each of `lines` lines of weights.
type Dots = unsafe fn(V3, &[Rounded], Rows<'_, u8>, [usize; 2], &mut [f32], usize);

#[derive(Clone, Copy)]
pub(super) struct FewRows {
    simd: V3,
    dtype: DType,
    sizes: Sizes,
}

impl FewRows {
    pub(super) fn new(isa: Isa, dtype: DType, sizes: Sizes) -> Option<Self> {
        let suits =
            sizes.rows <= MOST_ROWS && sizes.depth <= MOST_DEPTH && sizes.depth.is_multiple_of(32);
        let simd = isa.avx2().filter(|_| suits)?;
        Some(Self { simd, dtype, sizes })
    }

    /// How many lines of weights make a tile.
    fn group(&self) -> usize {
        ((1 << 20) / self.sizes.depth).min(self.sizes.columns)
    }

    fn tiles(&self) -> usize {
        self.sizes.columns.div_ceil(self.group())
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        let rounded = self.sizes.depth.div_ceil(DEPTH) * size_of::<Rounded>();
        let sums = cpu.workers(self.tiles()) * self.group() * size_of::<f32>();
        self.sizes.rows * (rounded + sums)
    }

    pub(super) fn run(
        &self,
        cx: &Context<'_>,
        a: &Stack<'_>,
        weights: &Stack<'_>,
        epilogue: &Epilogue<'_>,
    ) -> Result<()> {
        let (Self { simd, dtype, sizes }, group) = (*self, self.group());
        let (dots, parts) = (dots_for(dtype), sizes.depth.div_ceil(DEPTH));
        let mut rounded = cx.scratch::<Rounded>(sizes.rows * parts)?;
        for batch in 0..sizes.batches {
            cx.check()?;
            let (a, weights) = (a.get(batch), weights.get(batch));
            for (nth, part) in rounded.iter_mut().enumerate() {
                let depth = piece(sizes.depth, DEPTH, nth % parts);
                *part = Rounded::new(cx.isa(), &a, nth / parts, depth, Scheme::of(dtype).group);
            }
            let (rounded, start) = (&rounded[..], || cx.scratch::<f32>(sizes.rows * group));
            cx.tiles_with(self.tiles(), start, |sums, tile| {
                let lines = piece(sizes.columns, group, tile);
                let stored = stored(&weights, lines.start, 0);
                // SAFETY: `simd` proves AVX2, which is used only with F16C. Tiles do not overlap.
                unsafe {
                    dots(
                        simd,
                        rounded,
                        stored,
                        [lines.len(), sizes.depth],
                        sums,
                        group,
                    );
                    epilogue.finish(batch, 0..sizes.rows, lines, sums, group);
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn dots_for(dtype: DType) -> Dots {
    with_block_type!(dtype, I8, |DTYPE| {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn dots(
            simd: V3,
            rounded: &[Rounded],
            weights: Rows<'_, u8>,
            [lines, depth]: [usize; 2],
            sums: &mut [f32],
            stride: usize,
        ) {
            const PART: usize = DTYPE.bytes_for(DEPTH);
            let (len, per_row) = (DTYPE.bytes_for(depth), depth.div_ceil(DEPTH));
            for line in 0..lines {
                let bytes = &weights.data[line * weights.stride..][..len];
                let (parts, rest) = bytes.as_chunks::<PART>();
                let (mut rows, mut place) = (rounded, line);
                while let Some(row) = rows.split_off(..per_row) {
                    let mut total = _mm256_setzero_ps();
                    for (part, x) in parts.iter().zip(row) {
                        total = add_part(simd, DTYPE, part, x, total);
                    }
                    if DTYPE.block_len() < DEPTH && !rest.is_empty() {
                        total = add_part(simd, DTYPE, rest, &row[parts.len()], total);
                    }
                    sums[place] = pulp::Simd::reduce_sum_f32s(simd, cast(total));
                    place += stride;
                }
            }
        }
        dots
    })
}

/// `total` and the dot product of up to `DEPTH` weights with `x`, spread over the lanes.
#[inline(always)]
fn add_part(simd: V3, dtype: DType, bytes: &[u8], x: &Rounded, total: __m256) -> __m256 {
    prefetch_stream(bytes.as_ptr(), dtype.bytes_for(DEPTH));
    let (scheme, x_codes) = (Scheme::of(dtype), cast_ref::<_, [[i8; 32]; 8]>(&x.codes));
    let is_signed = scheme.levels == 256;
    // SAFETY: `simd` proves AVX2 and FMA, which are used only with F16C.
    unsafe {
        let steps = Steps::read(
            dtype,
            bytes,
            #[inline(always)]
            |bits| halves(bits),
        );
        let [scales, offsets, x_sums, x_scale]: [[__m256; 2]; 4] =
            cast([steps.scales, steps.offsets, x.sums, x.scale]);
        let mut sums = [_mm256_setzero_ps(); 2];
        for half in 0..if is_signed { 0 } else { 32 / scheme.group } {
            let offsets = match scheme.has_offsets {
                true => offsets[half],
                false => _mm256_mul_ps(scales[half], _mm256_set1_ps(-scheme.zero())),
            };
            sums[half] = _mm256_mul_ps(offsets, x_sums[half]);
        }
        for_thirty_twos!(dtype, bytes, |nth| {
            let (codes, x) = (
                cast(blocks::codes(simd, dtype, bytes, nth)),
                cast(x_codes[nth]),
            );
            // The first of each pair of factors must be unsigned.
            let pairs = match is_signed {
                true => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)),
                false => _mm256_maddubs_epi16(codes, x),
            };
            let dots = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            let [low, high] = [32 * nth / scheme.group, (32 * nth + 16) / scheme.group];
            let places = _mm256_set_m128i(_mm_set1_epi32(high as i32), _mm_set1_epi32(low as i32));
            let scale = _mm256_permutevar8x32_ps(scales[low / 8], places);
            sums[nth % 2] = _mm256_fmadd_ps(dots, scale, sums[nth % 2]);
        });
        _mm256_fmadd_ps(_mm256_add_ps(sums[0], sums[1]), x_scale[0], total)
    }
}
