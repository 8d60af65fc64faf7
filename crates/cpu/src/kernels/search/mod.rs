//! Binary search in a sorted vector, which is read where it lies and never copied.

use bytemuck::Pod;
use tenside_core::error::Result;
use tenside_core::kernel::{Search, SearchKind};
use tenside_core::tensor::{DType, Kind};

use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK_LEN, piece};

/// Turns an element's bits into a key whose unsigned order is the elements' order.
#[derive(Clone, Copy)]
enum Keys {
    Bool,
    /// `sign` is the sign bit, or 0 for an unsigned dtype.
    Integer {
        sign: u64,
    },
    Float {
        sign: u64,
        infinity: u64,
    },
}

impl Keys {
    const NAN: u64 = u64::MAX;

    fn of(dtype: DType) -> Self {
        let sign = 1 << (8 * dtype.block_bytes() - 1);
        let infinity = match (dtype, dtype.kind()) {
            (_, Kind::Bool) => return Self::Bool,
            (_, Kind::Unsigned) => return Self::Integer { sign: 0 },
            (_, Kind::Signed) => return Self::Integer { sign },
            (DType::F16, _) => half::f16::INFINITY.to_bits().into(),
            (DType::Bf16, _) => half::bf16::INFINITY.to_bits().into(),
            (DType::F32, _) => f32::INFINITY.to_bits().into(),
            _ => f64::INFINITY.to_bits(),
        };
        Self::Float { sign, infinity }
    }

    /// The two zeros get one key, and so do all NaNs.
    #[inline(always)]
    fn key(self, bits: u64) -> u64 {
        match self {
            Self::Bool => u64::from(bits != 0),
            Self::Integer { sign } => bits ^ sign,
            Self::Float { sign, infinity } => match bits & !sign {
                magnitude if magnitude > infinity => Self::NAN,
                magnitude if bits & sign != 0 => sign - magnitude,
                magnitude => sign + magnitude,
            },
        }
    }

    fn is_nan(self, key: u64) -> bool {
        matches!(self, Self::Float { .. }) && key == Self::NAN
    }
}

pub(crate) fn run(cx: &Context<'_>, search: &Search) -> Result<()> {
    let element_bytes = search.sorted.dtype.block_bytes();
    with_bits!(element_bytes, |Bits| run_on::<Bits>(cx, search))
}

fn run_on<T: Pod + Sync + Into<u64>>(cx: &Context<'_>, search: &Search) -> Result<()> {
    let keys = Keys::of(search.sorted.dtype);
    let elements = cx.source(&search.sorted).all::<T>();
    let len = search.sorted.count();
    let first = search.sorted.layout.offset();
    let stride = search.sorted.layout.strides()[0];
    let key_at = |nth: usize| {
        let position = first.wrapping_add_signed(nth as isize * stride);
        keys.key(elements[position].into())
    };
    let find = |key: u64| match search.kind {
        SearchKind::Left => partition_point(len, |nth| key_at(nth) < key),
        SearchKind::Right => partition_point(len, |nth| key_at(nth) <= key),
        SearchKind::Contains => {
            let place = partition_point(len, |nth| key_at(nth) < key);
            usize::from(place < len && key_at(place) == key && !keys.is_nan(key))
        }
    };
    let values = cx.reader(&search.values);
    let output = cx.writer(&search.output);
    let count = search.output.count();
    cx.tiles(count.div_ceil(CHUNK_LEN), |tile| {
        let chunk = piece(count, CHUNK_LEN, tile);
        let wanted = &mut [T::zeroed(); CHUNK_LEN][..chunk.len()];
        let found = &mut [0i64; CHUNK_LEN][..chunk.len()];
        values.load_bits(chunk.start, wanted);
        for (found, &bits) in found.iter_mut().zip(&*wanted) {
            *found = find(keys.key(bits.into())) as i64;
        }
        // SAFETY: tiles do not overlap.
        unsafe { output.store(chunk.start, found) };
        Ok(())
    })
}

/// The first of `0..len` that fails a test which only the earlier ones pass, or else `len`.
#[inline(always)]
fn partition_point(len: usize, passes: impl Fn(usize) -> bool) -> usize {
    let mut start = 0;
    let mut left = len;
    while left > 1 {
        let half = left / 2;
        start = std::hint::select_unpredictable(passes(start + half), start + half, start);
        left -= half;
    }
    start + usize::from(left == 1 && passes(start))
}

#[cfg(test)]
mod tests;
