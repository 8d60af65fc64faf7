//! Floats of a few bits, converted without branches so that loops over them vectorise.

/// A float format with a sign bit, then exponent and mantissa as in IEEE 754. A *code* is the bits
/// without the sign.
pub(super) struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    last_finite: u32,
    /// The code for values that round past the last finite one.
    overflow: u32,
    /// The code for NaN. A type that has no NaN gives zero with the sign flipped, as in
    /// `ml_dtypes`.
    nan: u32,
}

pub(super) const E2M1: Minifloat = Minifloat::new(2, 1, [0x7, 0x7, 0x8]);
pub(super) const E4M3: Minifloat = Minifloat::new(4, 3, [0x7E, 0x7F, 0x7F]);
pub(super) const E5M2: Minifloat = Minifloat::new(5, 2, [0x7B, 0x7C, 0x7E]);
pub(super) const HALF: Minifloat = Minifloat::new(5, 10, [0x7BFF, 0x7C00, 0x7E00]);

impl Minifloat {
    const fn new(
        exponent_bits: u32,
        mantissa_bits: u32,
        [last_finite, overflow, nan]: [u32; 3],
    ) -> Self {
        Self {
            exponent_bits,
            mantissa_bits,
            last_finite,
            overflow,
            nan,
        }
    }

    pub(super) fn largest(&self) -> f32 {
        self.decode(self.last_finite)
    }

    #[inline(always)]
    fn sign_bit(&self) -> u32 {
        self.exponent_bits + self.mantissa_bits
    }

    /// How much larger f32's exponent bias is than this format's.
    #[inline(always)]
    fn rebias(&self) -> u32 {
        128 - (1 << (self.exponent_bits - 1))
    }

    /// The distance between subnormals.
    #[inline(always)]
    fn unit(&self) -> f32 {
        f32::from_bits((self.rebias() + 1 - self.mantissa_bits) << 23)
    }

    #[inline(always)]
    pub(super) fn decode(&self, bits: u32) -> f32 {
        let code = bits & ((1 << self.sign_bit()) - 1);
        let normal = (code << (23 - self.mantissa_bits)).wrapping_add(self.rebias() << 23);
        let subnormal = (code as i32 as f32 * self.unit()).to_bits();
        let is_infinite = (code == self.overflow) & (self.overflow != self.nan);
        let special = if is_infinite { f32::INFINITY } else { f32::NAN }.to_bits();
        let magnitude = if code >> self.mantissa_bits == 0 {
            subnormal
        } else {
            normal
        };
        let magnitude = if code > self.last_finite {
            special
        } else {
            magnitude
        };
        f32::from_bits(magnitude | (bits >> self.sign_bit() << 31))
    }

    /// Rounds to nearest even.
    #[inline(always)]
    pub(super) fn encode(&self, value: f32) -> u32 {
        let magnitude = value.abs().to_bits();
        let dropped = 23 - self.mantissa_bits;
        let half = ((1u32 << (dropped - 1)) - 1).wrapping_add((magnitude >> dropped) & 1);
        let normal = magnitude
            .wrapping_add(half)
            .wrapping_sub(self.rebias() << 23)
            >> dropped;
        // Adding `base` makes f32's last bit worth one subnormal of this format, which rounds the
        // value.
        let base = self.unit() * 8_388_608.0;
        let subnormal = (value.abs() + base).to_bits().wrapping_sub(base.to_bits());
        let code = if magnitude >> 23 <= self.rebias() {
            subnormal
        } else {
            normal
        };
        let code = if code > self.last_finite {
            self.overflow
        } else {
            code
        };
        let code = if value.is_nan() { self.nan } else { code };
        code ^ (value.to_bits() >> 31 << self.sign_bit())
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn halves_agree_with_the_half_crate() {
        for bits in (0..=u16::MAX).filter(|&bits| !f16::from_bits(bits).is_nan()) {
            let value = f16::from_bits(bits).to_f32();
            assert_eq!(HALF.decode(bits.into()).to_bits(), value.to_bits());
            let middle = (value + f16::from_bits(bits ^ 1).to_f32()) / 2.0;
            for near in [value, middle.next_down(), middle, middle.next_up()] {
                let wanted = f16::from_f32(near);
                assert!(
                    near.is_nan() || HALF.encode(near) == u32::from(wanted.to_bits()),
                    "{near:e}"
                );
            }
        }
    }
}
