//! The micro-kernel for NEON with dotprod, whose dot product takes two signed operands.

use std::arch::aarch64::*;

use super::micro::{self, Block, Dot, MicroKernel, QUAD_LEN};
use crate::Cpu;
use crate::simd::neon::dot_with_lane;

pub(super) fn choose(cpu: &Cpu) -> Option<MicroKernel> {
    #[target_feature(enable = "dotprod")]
    unsafe fn multiply(block: &mut Block<'_>) {
        // SAFETY: `MicroKernel` calls it as `micro::multiply` asks.
        unsafe { micro::multiply::<SignedDot, 6, 4>(block) }
    }
    // SAFETY: the token proves dotprod.
    (cpu.dotprod).map(|_| unsafe { MicroKernel::new::<SignedDot>([6, 4], multiply) })
}

struct SignedDot;

impl Dot for SignedDot {
    const LANES: usize = 4;
    const QUAD_BYTES: usize = QUAD_LEN;
    const TAKES_SIGNED_CODES: bool = true;
    type Sums = int32x4_t;
    type Weights = int8x16_t;
    /// The quad is in the first lane, from where the instruction repeats it.
    type Quad = int8x16_t;

    #[inline(always)]
    unsafe fn weights(from: *const u8) -> Self::Weights {
        // SAFETY: the caller gives a whole vector.
        unsafe { from.cast::<int8x16_t>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn quad(from: *const u8) -> Self::Quad {
        // SAFETY: the caller has checked for the instructions, and gives a quad.
        unsafe {
            let quad = from.cast::<i32>().read_unaligned();
            vreinterpretq_s8_s32(vsetq_lane_s32::<0>(quad, vdupq_n_s32(0)))
        }
    }

    #[inline(always)]
    unsafe fn add(sums: Self::Sums, quad: Self::Quad, weights: Self::Weights) -> Self::Sums {
        // SAFETY: the caller has checked for the instructions.
        unsafe { dot_with_lane::<0>(sums, weights, quad) }
    }
}
