//! Reads GGUF's blocks.
//!
//! Every type comes to the same thing: a code for each element, and a scale and perhaps an offset
//! for each group of 16 or 32. A value is `scale * (code - zero) + offset`.

use bytemuck::{Pod, Zeroable};

use super::bit_planes::read;
use super::small_floats::HALF;
use crate::backend::cpu::isa::{Isa, vectorized};
use crate::tensor::DType;

/// How a type's codes become values.
#[derive(Clone, Copy)]
pub(super) struct Scheme {
    pub(super) group: usize,
    /// How many codes there are.
    pub(super) levels: u16,
    /// Whether groups have offsets. If not, the middle code is zero.
    pub(super) has_offsets: bool,
}

impl Scheme {
    pub(super) const fn of(dtype: DType) -> Self {
        let (group, levels, has_offsets) = match dtype {
            DType::Q4_0 => (32, 16, false),
            DType::Q5_0 => (32, 32, false),
            DType::Q4_1 | DType::Q4K => (32, 16, true),
            DType::Q5_1 | DType::Q5K => (32, 32, true),
            DType::Q2K => (16, 4, true),
            DType::Q3K => (16, 8, false),
            DType::Q6K => (16, 64, false),
            _ => (32, 256, false),
        };
        Self {
            group,
            levels,
            has_offsets,
        }
    }

    pub(super) const fn zero(self) -> f32 {
        if self.has_offsets {
            0.0
        } else {
            (self.levels / 2) as f32
        }
    }
}

/// Runs `$body` with `$constant` as a constant that equals `$dtype`, so that it is compiled for
/// each block type.
macro_rules! with_block_type {
    ($dtype:expr, |$constant:ident| $body:expr) => {
        with_block_type!(@ $dtype, $constant, $body,
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q8_1 Q2K Q3K Q4K Q5K Q6K Q8K)
    };
    (@ $dtype:expr, $constant:ident, $body:expr, $($variant:ident)+) => {
        match $dtype {
            $(DType::$variant => {
                const $constant: DType = DType::$variant;
                $body
            })+
            other => unreachable!("{other} has no blocks"),
        }
    };
}

/// Up to 256 elements, unpacked.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(in crate::backend::cpu) struct Codes {
    pub(in crate::backend::cpu) codes: [u8; 256],
    pub(in crate::backend::cpu) scales: [f32; 16],
    pub(in crate::backend::cpu) offsets: [f32; 16],
}

impl Codes {
    /// Takes whole blocks that hold up to 256 elements.
    #[inline(always)]
    fn unpack(&mut self, dtype: DType, bytes: &[u8]) {
        if dtype.block_len() == 256 {
            return self.unpack_large(dtype, &bytes[..dtype.block_bytes()]);
        }
        // The scales are gathered first, so that they convert side by side.
        let (mut scales, mut offsets) = ([0u16; 8], [0u16; 8]);
        let rows = self.codes.as_chunks_mut::<32>().0;
        for (nth, block) in bytes.chunks_exact(dtype.block_bytes()).take(8).enumerate() {
            scales[nth] = u16::from_le_bytes([block[0], block[1]]);
            offsets[nth] = u16::from_le_bytes([block[2], block[3]]);
            rows[nth] = small_block_codes(dtype, block);
        }
        for nth in 0..8 {
            self.scales[nth] = HALF.decode(scales[nth].into());
            if Scheme::of(dtype).has_offsets {
                self.offsets[nth] = HALF.decode(offsets[nth].into());
            }
        }
    }

    #[inline(always)]
    fn unpack_large(&mut self, dtype: DType, block: &[u8]) {
        let half = |at: usize| HALF.decode(u16::from_le_bytes([block[at], block[at + 1]]).into());
        let mut codes = [0; 256];
        match dtype {
            DType::Q2K => {
                read::<2, 32>(&block[16..80], 0, &mut codes);
                let (scale, offset) = (half(80), half(82));
                for (nth, &both) in block[..16].iter().enumerate() {
                    self.scales[nth] = scale * f32::from(both & 15);
                    self.offsets[nth] = -(offset * f32::from(both >> 4));
                }
            }
            DType::Q3K => {
                read::<1, 32>(&block[..32], 2, &mut codes);
                read::<2, 32>(&block[32..96], 0, &mut codes);
                let (mut steps, scale) = ([0; 16], half(108));
                read::<4, 8>(&block[96..104], 0, &mut steps);
                read::<2, 4>(&block[104..108], 4, &mut steps);
                for (group, step) in self.scales.iter_mut().zip(steps) {
                    *group = scale * (f32::from(step) - 32.0);
                }
            }
            DType::Q4K | DType::Q5K => {
                if dtype == DType::Q5K {
                    read::<1, 32>(&block[16..48], 4, &mut codes);
                }
                read::<4, 32>(&block[dtype.block_bytes() - 128..], 0, &mut codes);
                let (scale, offset, [scales, offsets]) =
                    (half(0), half(2), six_bit_steps(&block[4..16]));
                for nth in 0..8 {
                    self.scales[nth] = scale * f32::from(scales[nth]);
                    self.offsets[nth] = -(offset * f32::from(offsets[nth]));
                }
            }
            DType::Q6K => {
                read::<4, 64>(&block[..128], 0, &mut codes);
                read::<2, 32>(&block[128..192], 4, &mut codes);
                let scale = half(208);
                for (group, &step) in self.scales.iter_mut().zip(&block[192..208]) {
                    *group = scale * f32::from(step as i8);
                }
            }
            _ => {
                from_signed(&block[4..260], &mut codes);
                self.scales = [f32::from_le_bytes([block[0], block[1], block[2], block[3]]); 16];
            }
        }
        self.codes = codes;
    }
}

#[inline(always)]
fn from_signed(bytes: &[u8], codes: &mut [u8]) {
    for (code, byte) in codes.iter_mut().zip(bytes) {
        *code = byte ^ 0x80;
    }
}

#[inline(always)]
fn small_block_codes(dtype: DType, block: &[u8]) -> [u8; 32] {
    let (mut codes, end) = ([0; 32], dtype.block_bytes());
    if Scheme::of(dtype).levels == 256 {
        from_signed(&block[end - 32..], &mut codes);
        return codes;
    }
    read::<4, 16>(&block[end - 16..], 0, &mut codes);
    if Scheme::of(dtype).levels == 32 {
        let fifth_bits: u32 = bytemuck::pod_read_unaligned(&block[end - 20..end - 16]);
        for (nth, code) in codes.iter_mut().enumerate() {
            *code |= if fifth_bits & (1 << nth) != 0 { 16 } else { 0 };
        }
    }
    codes
}

/// Eight scales and eight offsets. The first four of each have a byte each; the last four have
/// their low bits in the final bytes and their high bits atop the first four.
#[inline(always)]
fn six_bit_steps(bytes: &[u8]) -> [[u8; 8]; 2] {
    let [scales, offsets, low]: [u32; 3] = bytemuck::pod_read_unaligned(bytes);
    let spread = |first: u32, low: u32| {
        bytemuck::cast([
            first & 0x3F3F_3F3F,
            (low & 0x0F0F_0F0F) | ((first >> 2) & 0x3030_3030),
        ])
    };
    [spread(scales, low), spread(offsets, low >> 4)]
}

pub(super) fn decode(isa: Isa, dtype: DType, bytes: &[u8], out: &mut [f32]) {
    with_block_type!(dtype, |DTYPE| vectorized!(isa, |_| {
        const SCHEME: Scheme = Scheme::of(DTYPE);
        let mut unpacked = Codes::zeroed();
        for (bytes, out) in bytes.chunks(DTYPE.bytes_for(256)).zip(out.chunks_mut(256)) {
            unpacked.unpack(DTYPE, bytes);
            // Kept in memory, the codes widen straight from there.
            let Codes {
                codes,
                scales,
                offsets,
            } = std::hint::black_box(&unpacked);
            let groups = codes.as_chunks::<{ SCHEME.group }>().0.iter();
            for (nth, (codes, out)) in groups
                .zip(out.as_chunks_mut::<{ SCHEME.group }>().0)
                .enumerate()
            {
                let mut values = [0.0; SCHEME.group];
                for place in 0..SCHEME.group {
                    let value = scales[nth] * (f32::from(codes[place]) - SCHEME.zero());
                    values[place] = if SCHEME.has_offsets {
                        value + offsets[nth]
                    } else {
                        value
                    };
                }
                *out = values;
                // Stops the optimiser from vectorising across groups instead of within them.
                std::hint::black_box(());
            }
        }
    }));
}

/// How many elements of a block type, or of i8, share a scale.
#[cfg(target_arch = "x86_64")]
pub(in crate::backend::cpu) fn group_len(dtype: DType) -> usize {
    Scheme::of(dtype).group
}

/// Unpacks up to 256 elements of a block type or of i8, so that a value is `scale * code + offset`.
#[cfg(target_arch = "x86_64")]
pub(in crate::backend::cpu) fn unpack(isa: Isa, dtype: DType, bytes: &[u8], out: &mut Codes) {
    if dtype == DType::I8 {
        vectorized!(isa, |_| from_signed(bytes, &mut out.codes));
        (out.scales, out.offsets) = ([1.0; 16], [-128.0; 16]);
        return;
    }
    with_block_type!(dtype, |DTYPE| vectorized!(isa, |_| {
        out.unpack(DTYPE, bytes);
        if !Scheme::of(DTYPE).has_offsets {
            for nth in 0..16 {
                out.offsets[nth] = -Scheme::of(DTYPE).zero() * out.scales[nth];
            }
        }
    }));
}
