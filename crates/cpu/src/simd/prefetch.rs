//! Asks the CPU to bring memory into its cache early. No address here needs to be valid.

/// Hints that this address, which need not be valid, will soon be read.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}

/// As [`prefetch`], but into the L1 cache, for what is needed within a few hundred cycles.
#[inline(always)]
pub(crate) fn prefetch_near<T>(_address: *const T) {
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// Prefetches each cache line of these bytes.
#[inline(always)]
pub(crate) fn prefetch_bytes(start: *const u8, len: usize) {
    let skipped = start.addr() % 64;
    for line in 0..(skipped + len).div_ceil(64) {
        prefetch(start.wrapping_add(64 * line));
    }
}

/// How many bytes ahead of a sequential reader to prefetch.
#[cfg(target_arch = "x86_64")]
const STREAM_LOOKAHEAD: usize = 6 << 10;

/// Prefetches what a sequential reader will need later, given that it now reads `len` bytes at
/// `start`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn prefetch_stream<T>(start: *const T, len: usize) {
    for line in 0..len.div_ceil(64) {
        prefetch(start.wrapping_byte_add(STREAM_LOOKAHEAD + 64 * line));
    }
}

/// An address that can only be prefetched, so it needs neither a bound nor a lifetime.
#[derive(Clone, Copy)]
pub(crate) struct PrefetchAddress(usize);

impl PrefetchAddress {
    pub(crate) fn new(address: *const u8) -> Self {
        Self(address.addr())
    }

    #[inline(always)]
    pub(crate) fn skip_bytes(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// Brings `len` bytes that lie a page ahead of this address into the L1 cache.
    #[inline]
    pub(crate) fn read_ahead(self, _len: usize) {
        #[cfg(target_arch = "x86_64")]
        for line in 0.._len.div_ceil(64) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            let ahead = self.skip_bytes(4096 + 64 * line);
            // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(ahead.0)) };
        }
    }

    #[inline(always)]
    pub(crate) fn prefetch(self) {
        prefetch(std::ptr::without_provenance::<u8>(self.0));
    }
}
