//! Transposes a small matrix in memory.

use bytemuck::Pod;

use super::isa::Isa;

/// How many elements a matrix spans, from its first to its last. `rows` is not 0. The result
/// saturates, so that a bounds check cannot pass by overflowing.
#[inline(always)]
pub(crate) fn matrix_span(rows: usize, stride: usize, columns: usize) -> usize {
    (rows - 1).saturating_mul(stride).saturating_add(columns)
}

/// Sets `to[column * to_stride + row]` to `from[row * from_stride + column]`.
pub(crate) fn transpose<T: Pod>(
    isa: Isa,
    [rows, columns]: [usize; 2],
    from: &[T],
    from_stride: usize,
    to: &mut [T],
    to_stride: usize,
) {
    if rows == 0 || columns == 0 {
        return;
    }
    assert!(matrix_span(rows, from_stride, columns) <= from.len());
    assert!(matrix_span(columns, to_stride, rows) <= to.len());
    let [done_rows, done_columns] = match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(..) | Isa::Avx512(..) if size_of::<T>() == 4 => {
            let whole = [rows & !7, columns & !7];
            let from = from.as_ptr().cast();
            let to = to.as_mut_ptr().cast();
            // SAFETY: both instruction sets have AVX, and the asserts cover every element.
            unsafe { x86::transpose_avx(whole, from, from_stride, to, to_stride) };
            whole
        }
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(..) | Isa::Avx512(..) if size_of::<T>() == 1 => {
            let whole = [rows & !7, columns & !7];
            let from = from.as_ptr().cast();
            let to = to.as_mut_ptr().cast();
            // SAFETY: as above.
            unsafe { x86::transpose_bytes(whole, from, from_stride, to, to_stride) };
            whole
        }
        _ => [0, 0],
    };
    let first_column = if done_rows == rows { done_columns } else { 0 };
    for column in first_column..columns {
        let first = if column < done_columns { done_rows } else { 0 };
        let line = &mut to[column * to_stride..][..rows];
        for row in first..rows {
            line[row] = from[row * from_stride + column];
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// Transposes in blocks of 8 by 8.
    ///
    /// # Safety
    ///
    /// As for [`transpose_avx`].
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn transpose_bytes(
        [rows, columns]: [usize; 2],
        from: *const u8,
        from_stride: usize,
        to: *mut u8,
        to_stride: usize,
    ) {
        for row in (0..rows).step_by(8) {
            for column in (0..columns).step_by(8) {
                // SAFETY: these 8 rows of 8 columns lie within the matrix.
                let pair = |nth: usize| unsafe {
                    let upper = from.add((row + nth) * from_stride + column);
                    _mm_unpacklo_epi8(
                        _mm_loadu_si64(upper),
                        _mm_loadu_si64(upper.add(from_stride)),
                    )
                };
                let [a, b, c, d] = [pair(0), pair(2), pair(4), pair(6)];
                let left = (_mm_unpacklo_epi16(a, b), _mm_unpacklo_epi16(c, d));
                let right = (_mm_unpackhi_epi16(a, b), _mm_unpackhi_epi16(c, d));
                let lines: [u64; 8] = bytemuck::cast([
                    _mm_unpacklo_epi32(left.0, left.1),
                    _mm_unpackhi_epi32(left.0, left.1),
                    _mm_unpacklo_epi32(right.0, right.1),
                    _mm_unpackhi_epi32(right.0, right.1),
                ]);
                for (nth, line) in lines.into_iter().enumerate() {
                    // SAFETY: as above, transposed.
                    unsafe {
                        to.add((column + nth) * to_stride + row)
                            .cast::<u64>()
                            .write_unaligned(line)
                    };
                }
            }
        }
    }

    /// Transposes in blocks of 8 rows by 4 columns.
    ///
    /// # Safety
    ///
    /// The CPU has AVX, and both sizes are multiples of 8. `from` is valid for reads of a matrix of
    /// those sizes, and `to` for writes of its transpose.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn transpose_avx(
        [rows, columns]: [usize; 2],
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        for row in (0..rows).step_by(8) {
            for column in (0..columns).step_by(4) {
                // SAFETY: these 8 rows of 4 columns lie within the matrix.
                let load = |nth: usize| unsafe {
                    let upper = from.add((row + nth) * from_stride + column);
                    _mm256_loadu2_m128(upper.add(4 * from_stride), upper)
                };
                let [a, b, c, d] = [load(0), load(1), load(2), load(3)];
                let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                let lines = [
                    _mm256_shuffle_ps::<0x44>(low.0, low.1),
                    _mm256_shuffle_ps::<0xEE>(low.0, low.1),
                    _mm256_shuffle_ps::<0x44>(high.0, high.1),
                    _mm256_shuffle_ps::<0xEE>(high.0, high.1),
                ];
                for (nth, line) in lines.into_iter().enumerate() {
                    // SAFETY: as above, transposed.
                    unsafe { _mm256_storeu_ps(to.add((column + nth) * to_stride + row), line) };
                }
            }
        }
    }
}
