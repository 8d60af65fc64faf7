//! Converts between vectors of f32 and 8-bit codes, with the same results on every instruction set.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use pulp::Simd;
use tenside_core::kernel::Rounding;
use tenside_core::tensor::DType;

use super::micro::STRIP_LEN;

/// 1.5 × 2²³. Adding it rounds a small f32 to an integer, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// What turns a code of this dtype into a u8, by exclusive or. For i8, that adds 128.
#[inline(always)]
pub(super) fn sign_bit(dtype: DType) -> u8 {
    if dtype == DType::I8 { 0x80 } else { 0 }
}

/// A [`Rounding`] for one dtype, in the form that vectors take.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    min_steps: f32,
    max_steps: f32,
    /// That of the codes as u8.
    zero_point: i16,
    /// As a u8.
    #[cfg(target_arch = "x86_64")]
    lowest_code: u8,
    sign_bit: u8,
}

impl Limits {
    pub(super) fn new(rounding: Rounding, dtype: DType) -> Self {
        let zero_point = rounding.zero_point.wrapping_add(sign_bit(dtype).into());
        Self {
            min_steps: rounding.min_steps.into(),
            max_steps: rounding.max_steps.into(),
            zero_point,
            #[cfg(target_arch = "x86_64")]
            lowest_code: zero_point.wrapping_add(rounding.min_steps) as u8,
            sign_bit: sign_bit(dtype),
        }
    }
}

/// The `nth` vector of some values.
#[inline(always)]
pub(super) fn vector<T: Pod, V: Pod, const N: usize>(values: &[T; N], nth: usize) -> V {
    assert!(nth < size_of::<[T; N]>() / size_of::<V>());
    // SAFETY: the vector lies inside the array, and any bits are valid for it.
    unsafe { values.as_ptr().cast::<V>().add(nth).read_unaligned() }
}

#[inline(always)]
fn lanes<V: Pod, T: Pod>(vector: &V) -> &[T] {
    cast_slice(std::slice::from_ref(vector))
}

#[inline(always)]
fn from_lanes<V: Pod>(lane: impl Fn(usize) -> f32) -> V {
    let mut vector = [V::zeroed()];
    for (nth, own) in cast_slice_mut(&mut vector).iter_mut().enumerate() {
        *own = lane(nth);
    }
    vector[0]
}

/// Each `nth` counts the vectors of a strip. The defaults go through the lanes one by one.
pub(super) trait CodeSimd: Simd {
    /// Whether [`Simd::mul_add_f32s`] is one instruction.
    const HAS_FMA: bool;

    #[inline(always)]
    fn sums_as_f32s(self, sums: &[i32; STRIP_LEN], nth: usize) -> Self::f32s {
        from_lanes(|lane| sums[nth * Self::F32_LANES + lane] as f32)
    }

    /// The codes as u8, less a zero point.
    #[inline(always)]
    fn centered(
        self,
        codes: &[u8; STRIP_LEN],
        nth: usize,
        sign_bit: u8,
        zero_point: f32,
    ) -> Self::f32s {
        from_lanes(|lane| f32::from(codes[nth * Self::F32_LANES + lane] ^ sign_bit) - zero_point)
    }

    /// NaN gives the lower limit.
    #[inline(always)]
    fn clamped(self, steps: Self::f32s, limits: &Limits) -> Self::f32s {
        from_lanes(|lane| {
            let own: f32 = lanes(&steps)[lane];
            let own = if own > limits.min_steps {
                own
            } else {
                limits.min_steps
            };
            if own < limits.max_steps {
                own
            } else {
                limits.max_steps
            }
        })
    }

    /// Clamps, and rounds with ties to even.
    #[inline(always)]
    fn rounded(self, steps: Self::f32s, limits: &Limits) -> Self::f32s {
        let rounder = self.splat_f32s(ROUNDER);
        self.sub_f32s(self.add_f32s(self.clamped(steps, limits), rounder), rounder)
    }

    /// The nearest codes to a strip of steps.
    #[inline(always)]
    fn codes(self, limits: &Limits, steps: impl Fn(usize) -> Self::f32s) -> [u8; STRIP_LEN] {
        let mut codes = <[u8; STRIP_LEN]>::zeroed();
        for nth in 0..STRIP_LEN / Self::F32_LANES {
            let rounded = self.add_f32s(self.clamped(steps(nth), limits), self.splat_f32s(ROUNDER));
            for (lane, &bits) in lanes::<_, u32>(&rounded).iter().enumerate() {
                let code = (bits as u8).wrapping_add(limits.zero_point as u8);
                codes[nth * Self::F32_LANES + lane] = code ^ limits.sign_bit;
            }
        }
        codes
    }
}

impl CodeSimd for pulp::Scalar {
    const HAS_FMA: bool = false;
}

#[cfg(target_arch = "aarch64")]
impl CodeSimd for pulp::aarch64::Neon {
    const HAS_FMA: bool = true;
}

#[cfg(target_arch = "x86_64")]
#[allow(clippy::needless_range_loop)]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use pulp::x86::{V3, V4};

    use super::{CodeSimd, Limits, STRIP_LEN, vector};

    /// 2²³, whose low bits count in ones.
    const UNIT_EXPONENT: f32 = 8_388_608.0;

    // In `codes`, a NaN or a large negative number converts to the lowest i32. The packing saturates,
    // but works on each 16 bytes alone, so the words are put in order afterwards.

    impl CodeSimd for V4 {
        const HAS_FMA: bool = true;

        #[inline(always)]
        fn sums_as_f32s(self, sums: &[i32; STRIP_LEN], nth: usize) -> Self::f32s {
            // SAFETY: `self` proves the instructions.
            cast(unsafe { _mm512_cvtepi32_ps(vector(sums, nth)) })
        }

        #[inline(always)]
        fn centered(
            self,
            codes: &[u8; STRIP_LEN],
            nth: usize,
            sign_bit: u8,
            zero_point: f32,
        ) -> Self::f32s {
            let bits = UNIT_EXPONENT.to_bits() as i32 | i32::from(sign_bit);
            // SAFETY: `self` proves the instructions.
            unsafe {
                let wide = _mm512_cvtepu8_epi32(vector(codes, nth));
                let shifted = cast(_mm512_xor_si512(wide, _mm512_set1_epi32(bits)));
                cast(_mm512_sub_ps(
                    shifted,
                    _mm512_set1_ps(UNIT_EXPONENT + zero_point),
                ))
            }
        }

        #[inline(always)]
        fn clamped(self, steps: Self::f32s, limits: &Limits) -> Self::f32s {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let raised = _mm512_max_ps(cast(steps), _mm512_set1_ps(limits.min_steps));
                cast(_mm512_min_ps(raised, _mm512_set1_ps(limits.max_steps)))
            }
        }

        #[inline(always)]
        fn codes(self, limits: &Limits, steps: impl Fn(usize) -> Self::f32s) -> [u8; STRIP_LEN] {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let max = _mm512_set1_ps(limits.max_steps);
                let mut halves = [_mm512_setzero_si512(); 2];
                for nth in 0..2 {
                    let first = _mm512_cvtps_epi32(_mm512_min_ps(max, cast(steps(2 * nth))));
                    let second = _mm512_cvtps_epi32(_mm512_min_ps(max, cast(steps(2 * nth + 1))));
                    let both = _mm512_packs_epi32(first, second);
                    halves[nth] = _mm512_adds_epi16(both, _mm512_set1_epi16(limits.zero_point));
                }
                let codes = _mm512_packus_epi16(halves[0], halves[1]);
                let codes = _mm512_max_epu8(codes, _mm512_set1_epi8(limits.lowest_code as i8));
                let codes = _mm512_xor_si512(codes, _mm512_set1_epi8(limits.sign_bit as i8));
                let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
                cast(_mm512_permutexvar_epi32(order, codes))
            }
        }
    }

    impl CodeSimd for V3 {
        const HAS_FMA: bool = true;

        #[inline(always)]
        fn sums_as_f32s(self, sums: &[i32; STRIP_LEN], nth: usize) -> Self::f32s {
            // SAFETY: `self` proves the instructions.
            cast(unsafe { _mm256_cvtepi32_ps(vector(sums, nth)) })
        }

        #[inline(always)]
        fn centered(
            self,
            codes: &[u8; STRIP_LEN],
            nth: usize,
            sign_bit: u8,
            zero_point: f32,
        ) -> Self::f32s {
            let bits = UNIT_EXPONENT.to_bits() as i32 | i32::from(sign_bit);
            // SAFETY: `self` proves the instructions.
            unsafe {
                let wide = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(vector(codes, nth)));
                let shifted = cast(_mm256_xor_si256(wide, _mm256_set1_epi32(bits)));
                cast(_mm256_sub_ps(
                    shifted,
                    _mm256_set1_ps(UNIT_EXPONENT + zero_point),
                ))
            }
        }

        #[inline(always)]
        fn clamped(self, steps: Self::f32s, limits: &Limits) -> Self::f32s {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let raised = _mm256_max_ps(cast(steps), _mm256_set1_ps(limits.min_steps));
                cast(_mm256_min_ps(raised, _mm256_set1_ps(limits.max_steps)))
            }
        }

        #[inline(always)]
        fn codes(self, limits: &Limits, steps: impl Fn(usize) -> Self::f32s) -> [u8; STRIP_LEN] {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let max = _mm256_set1_ps(limits.max_steps);
                let mut quarters = [_mm256_setzero_si256(); 4];
                for nth in 0..4 {
                    let first = _mm256_cvtps_epi32(_mm256_min_ps(max, cast(steps(2 * nth))));
                    let second = _mm256_cvtps_epi32(_mm256_min_ps(max, cast(steps(2 * nth + 1))));
                    let both = _mm256_packs_epi32(first, second);
                    quarters[nth] = _mm256_adds_epi16(both, _mm256_set1_epi16(limits.zero_point));
                }
                let mut halves = [_mm256_setzero_si256(); 2];
                for nth in 0..2 {
                    let codes = _mm256_packus_epi16(quarters[2 * nth], quarters[2 * nth + 1]);
                    let codes = _mm256_max_epu8(codes, _mm256_set1_epi8(limits.lowest_code as i8));
                    let codes = _mm256_xor_si256(codes, _mm256_set1_epi8(limits.sign_bit as i8));
                    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                    halves[nth] = _mm256_permutevar8x32_epi32(codes, order);
                }
                cast(halves)
            }
        }
    }
}
