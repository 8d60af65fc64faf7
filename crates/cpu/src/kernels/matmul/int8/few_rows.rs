//! The int8 driver for a few rows. The weights are read once, and their codes go straight from
//! memory to registers, 32 at a time.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};
use pulp::x86::V3;
use tenside_core::error::Result;
use tenside_core::tensor::DType;

use super::{PART_LEN, QuantizedRow, decode_f16s, stored};
use crate::Cpu;
use crate::dtypes::narrow::blocks::{
    self, GroupScales, Scheme, SuperBlockScales, for_each_32_codes, with_block_type,
};
use crate::kernels::matmul::epilogue::Epilogue;
use crate::kernels::matmul::matrix::{MatrixStack, Rows, Sizes};
use crate::runtime::context::Context;
use crate::runtime::tiling::piece;
use crate::simd::isa::Isa;
use crate::simd::prefetch::prefetch_stream;

const MAX_ROWS: usize = 4;
/// One dot product cannot be cancelled midway, so its length is limited.
const MAX_DEPTH: usize = 1 << 20;

/// Sets `sums[row * stride + line]` for each quantised row and each of `lines` lines of weights.
///
/// # Safety
///
/// The CPU has AVX2, FMA and F16C.
type Dots = unsafe fn(V3, &[QuantizedRow], Rows<'_, u8>, [usize; 2], &mut [f32], usize);

#[derive(Clone, Copy)]
pub(crate) struct FewRows {
    simd: V3,
    dtype: DType,
    sizes: Sizes,
}

impl FewRows {
    pub(super) fn new(isa: Isa, dtype: DType, sizes: Sizes) -> Option<Self> {
        let is_supported =
            sizes.rows <= MAX_ROWS && sizes.depth <= MAX_DEPTH && sizes.depth.is_multiple_of(32);
        let simd = isa.avx2().filter(|_| is_supported)?;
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
        let quantized = self.sizes.depth.div_ceil(PART_LEN) * size_of::<QuantizedRow>();
        let sums = cpu.workers(self.tiles()) * self.group() * size_of::<f32>();
        self.sizes.rows * (quantized + sums)
    }

    pub(super) fn run(
        &self,
        cx: &Context<'_>,
        a: &MatrixStack<'_>,
        weights: &MatrixStack<'_>,
        epilogue: &Epilogue<'_>,
    ) -> Result<()> {
        let Self { simd, dtype, sizes } = *self;
        let group = self.group();
        let dots = dots_for(dtype);
        let parts = sizes.depth.div_ceil(PART_LEN);
        let mut quantized = cx.scratch::<QuantizedRow>(sizes.rows * parts)?;
        for batch in 0..sizes.batches {
            cx.check_cancel()?;
            let a = a.get(batch);
            let weights = weights.get(batch);
            for (nth, part) in quantized.iter_mut().enumerate() {
                let depth = piece(sizes.depth, PART_LEN, nth % parts);
                *part =
                    QuantizedRow::new(cx.isa(), &a, nth / parts, depth, Scheme::of(dtype).group);
            }
            let quantized = &quantized[..];
            let start = || cx.scratch::<f32>(sizes.rows * group);
            cx.tiles_with(self.tiles(), start, |sums, tile| {
                let lines = piece(sizes.columns, group, tile);
                let stored = stored(&weights, lines.start, 0);
                // SAFETY: `new` got `simd` from an `Isa`, so the CPU has AVX2, FMA and F16C. Tiles
                // do not overlap.
                unsafe {
                    dots(
                        simd,
                        quantized,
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
            quantized: &[QuantizedRow],
            weights: Rows<'_, u8>,
            [lines, depth]: [usize; 2],
            sums: &mut [f32],
            stride: usize,
        ) {
            const PART_BYTES: usize = DTYPE.bytes_for(PART_LEN);
            let len = DTYPE.bytes_for(depth);
            let per_row = depth.div_ceil(PART_LEN);
            for line in 0..lines {
                let bytes = &weights.data[line * weights.stride..][..len];
                let (parts, rest) = bytes.as_chunks::<PART_BYTES>();
                let mut rows = quantized;
                let mut place = line;
                while let Some(row) = rows.split_off(..per_row) {
                    let mut total = _mm256_setzero_ps();
                    for (part, x) in parts.iter().zip(row) {
                        // SAFETY: this function runs only with F16C.
                        total = unsafe { add_part(simd, DTYPE, part, x, total) };
                    }
                    if DTYPE.block_len() < PART_LEN && !rest.is_empty() {
                        // SAFETY: as above.
                        total = unsafe { add_part(simd, DTYPE, rest, &row[parts.len()], total) };
                    }
                    sums[place] = pulp::Simd::reduce_sum_f32s(simd, cast(total));
                    place += stride;
                }
            }
        }
        dots
    })
}

/// Adds the dot product of up to `PART_LEN` weights with `x` to `total`, spread over its lanes.
///
/// # Safety
///
/// The CPU has F16C.
#[inline(always)]
unsafe fn add_part(
    simd: V3,
    dtype: DType,
    bytes: &[u8],
    x: &QuantizedRow,
    total: __m256,
) -> __m256 {
    prefetch_stream(bytes.as_ptr(), dtype.bytes_for(PART_LEN));
    if SuperBlockScales::applies_to(dtype) {
        // SAFETY: the caller has checked for F16C.
        return unsafe { add_block(simd, dtype, bytes, x, total) };
    }
    let scheme = Scheme::of(dtype);
    let x_codes = cast_ref::<_, [[i8; 32]; 8]>(&x.codes);
    let is_signed = scheme.levels == 256;
    // SAFETY: `simd` proves AVX2 and FMA, and the caller has checked for F16C.
    unsafe {
        let groups = GroupScales::read(
            dtype,
            bytes,
            #[inline(always)]
            |bits| decode_f16s(bits),
        );
        let [[scales, _], [offsets, _], [x_sums, _]]: [[__m256; 2]; 3] =
            cast([groups.scales, groups.offsets, x.sums]);
        let mut sums = [_mm256_setzero_ps(); 2];
        if !is_signed {
            let offsets = match scheme.has_offsets {
                true => offsets,
                false => _mm256_mul_ps(scales, _mm256_set1_ps(-scheme.zero())),
            };
            sums[0] = _mm256_mul_ps(offsets, x_sums);
        }
        for_each_32_codes!(dtype, bytes, |nth| {
            let codes = cast(blocks::codes(simd, dtype, bytes, nth));
            let x = cast(x_codes[nth]);
            // `maddubs` needs its first operand to be unsigned.
            let pairs = match is_signed {
                true => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)),
                false => _mm256_maddubs_epi16(codes, x),
            };
            let dots = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            let scale = _mm256_permutevar8x32_ps(scales, _mm256_set1_epi32(nth as i32));
            sums[nth % 2] = _mm256_fmadd_ps(dots, scale, sums[nth % 2]);
        });
        _mm256_fmadd_ps(_mm256_add_ps(sums[0], sums[1]), cast(x.scale), total)
    }
}

/// Like [`add_part`], for a block whose groups' products can be scaled and summed as integers.
///
/// # Safety
///
/// The CPU has F16C.
#[inline(always)]
unsafe fn add_block(
    simd: V3,
    dtype: DType,
    block: &[u8],
    x: &QuantizedRow,
    total: __m256,
) -> __m256 {
    let scheme = Scheme::of(dtype);
    let x_codes = cast_ref::<_, [[i8; 32]; 8]>(&x.codes);
    // SAFETY: `simd` proves AVX2 and FMA, and the caller has checked for F16C.
    unsafe {
        let groups = SuperBlockScales::read(
            dtype,
            block,
            #[inline(always)]
            |bits| decode_f16s(bits),
        );
        let scales = spread_over_halves(simd, groups.scales, scheme.group);
        let mut dots = _mm256_setzero_si256();
        for_each_32_codes!(dtype, block, |nth| {
            let codes = cast(blocks::codes(simd, dtype, block, nth));
            let pairs = _mm256_maddubs_epi16(codes, cast(x_codes[nth]));
            let place = _mm256_set1_epi16(0x0100 + 0x0202 * nth as i16);
            let scale = _mm256_shuffle_epi8(scales, place);
            dots = _mm256_add_epi32(dots, _mm256_madd_epi16(pairs, scale));
        });
        let scale = _mm256_set1_ps(groups.scale);
        let x_sums = cast(x.half_sums);
        let sums = if scheme.has_offsets {
            let offsets = spread_over_halves(simd, groups.offsets, scheme.group);
            let offsets = _mm256_cvtepi32_ps(_mm256_madd_epi16(offsets, x_sums));
            let offsets = _mm256_mul_ps(offsets, _mm256_set1_ps(groups.offset));
            _mm256_fmsub_ps(_mm256_cvtepi32_ps(dots), scale, offsets)
        } else {
            let zeros = _mm256_mullo_epi16(scales, _mm256_set1_epi16(scheme.zero() as i16));
            let dots = _mm256_sub_epi32(dots, _mm256_madd_epi16(zeros, x_sums));
            _mm256_mul_ps(_mm256_cvtepi32_ps(dots), scale)
        };
        _mm256_fmadd_ps(sums, cast(x.scale), total)
    }
}

/// Widens the groups' scales or offsets to i16, in the order of [`QuantizedRow::half_sums`].
#[inline(always)]
fn spread_over_halves(simd: V3, groups: [i8; 16], group: usize) -> __m256i {
    let order: [u8; 16] = match group {
        16 => [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15],
        _ => [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7],
    };
    let ordered = simd.ssse3._mm_shuffle_epi8(cast(groups), cast(order));
    simd.avx2._mm256_cvtepi8_epi16(ordered)
}
