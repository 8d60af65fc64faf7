//! What each instruction set holds a row of a panel in.

use bytemuck::Pod;
use pulp::Simd;
use tenside_core::kernel::PANEL_WIDTH;

pub(super) trait Panels: Simd {
    type Panel: Pod + AsRef<[Self::f32s]> + AsMut<[Self::f32s]>;
    const LANES: usize = size_of::<Self::f32s>() / size_of::<f32>();
    /// Whether a row is a single register, so that a tile can span several panels.
    const IS_WIDE: bool = Self::LANES == PANEL_WIDTH;

    /// `bound` where `x` is less, and elsewhere `x`, even if that is NaN.
    #[inline(always)]
    fn at_least(self, x: Self::f32s, bound: Self::f32s) -> Self::f32s {
        self.select_f32s(self.less_than_f32s(x, bound), bound, x)
    }

    #[inline(always)]
    fn at_most(self, x: Self::f32s, bound: Self::f32s) -> Self::f32s {
        self.select_f32s(self.less_than_f32s(bound, x), bound, x)
    }
}

impl Panels for pulp::Scalar {
    type Panel = [f32; PANEL_WIDTH];
}

#[cfg(target_arch = "aarch64")]
impl Panels for pulp::aarch64::Neon {
    type Panel = [Self::f32s; 4];
}

/// x86's `max` and `min` give their second operand if either is NaN.
#[cfg(target_arch = "x86_64")]
macro_rules! x86_panels {
    ($token:ident, $vectors:literal, $set:ident, $max:ident, $min:ident) => {
        impl Panels for pulp::x86::$token {
            type Panel = [Self::f32s; $vectors];

            #[inline(always)]
            fn at_least(self, x: Self::f32s, bound: Self::f32s) -> Self::f32s {
                bytemuck::cast(self.$set.$max(bytemuck::cast(bound), bytemuck::cast(x)))
            }

            #[inline(always)]
            fn at_most(self, x: Self::f32s, bound: Self::f32s) -> Self::f32s {
                bytemuck::cast(self.$set.$min(bytemuck::cast(bound), bytemuck::cast(x)))
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
x86_panels!(V3, 2, avx, _mm256_max_ps, _mm256_min_ps);
#[cfg(target_arch = "x86_64")]
x86_panels!(V4, 1, avx512f, _mm512_max_ps, _mm512_min_ps);

/// Which of `count` rows the `nth` of a register tile stands for. The tile has `R` rows, which is
/// `count` or one more. A spare row repeats the one before it.
#[inline(always)]
pub(super) fn tile_row<const R: usize>(nth: usize, count: usize) -> usize {
    if nth + 1 < R { nth } else { count - 1 }
}
