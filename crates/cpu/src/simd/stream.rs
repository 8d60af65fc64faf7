//! Streaming stores, which write to memory without first reading it into the cache.

use super::isa::Isa;

/// On drop, orders this thread's streaming stores before its later stores.
pub(crate) struct Fence;

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: every x86-64 CPU has SSE.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    }
}

/// Copies bytes, and streams the whole cache lines among them where the instruction set can.
///
/// # Safety
///
/// Nothing reads or writes `to` again until this thread has dropped a [`Fence`].
#[inline]
pub(crate) unsafe fn copy(isa: Isa, from: &[u8], to: &mut [u8]) {
    match isa {
        // SAFETY: both instruction sets have AVX, and the caller promises the fence.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(..) | Isa::Avx512(..) => unsafe { copy_avx(from, to) },
        _ => to.copy_from_slice(from),
    }
}

/// # Safety
///
/// As for [`copy`], and the CPU has AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_avx(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m256i, _mm256_stream_si256};

    const LINE: usize = 64;
    let (head, to) = to.split_at_mut(to.as_ptr().align_offset(LINE).min(to.len()));
    let (from_head, from) = from.split_at(head.len());
    let (lines, tail) = to.as_chunks_mut::<LINE>();
    let (from_lines, from_tail) = from.as_chunks::<LINE>();
    for (line, &bytes) in lines.iter_mut().zip(from_lines) {
        let line = line.as_mut_ptr().cast::<__m256i>();
        let [low, high]: [__m256i; 2] = bytemuck::cast(bytes);
        // SAFETY: the line is aligned, and holds two vectors.
        unsafe {
            _mm256_stream_si256(line, low);
            _mm256_stream_si256(line.add(1), high);
        }
    }
    if !(head.is_empty() && tail.is_empty()) {
        head.copy_from_slice(from_head);
        tail.copy_from_slice(from_tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_and_alignment_writes_only_its_bytes() {
        let from = Vec::from_iter(1..=200u8);
        for isa in Isa::available() {
            for start in 0..64 {
                for len in [0, 1, 63, 64, 65, 128, 200] {
                    let mut to = [0; 300];
                    let mut wanted = to;
                    wanted[start..][..len].copy_from_slice(&from[..len]);
                    // SAFETY: the fence follows.
                    unsafe { copy(isa, &from[..len], &mut to[start..][..len]) };
                    drop(Fence);
                    assert_eq!(to, wanted);
                }
            }
        }
    }
}
