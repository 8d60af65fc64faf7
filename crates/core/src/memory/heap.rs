//! The heap: small buffers, and how many pages the allocator holds.
//!
//! The `tenside` binary uses jemalloc, which can say what it holds and give spare pages back. A
//! program that embeds the server has a heap of its own, which is not measured.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};

static IS_MEASURED: AtomicBool = AtomicBool::new(false);
static PAID_BYTES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// A buffer on the heap that starts on a cache line.
pub(super) struct HeapBuffer {
    lines: Box<[CacheLine]>,
    _counted: HeapUse,
}

impl HeapBuffer {
    pub(super) fn new(len: usize) -> Self {
        Self {
            lines: bytemuck::zeroed_slice_box(len.div_ceil(size_of::<CacheLine>())),
            _counted: HeapUse::new(len as u64),
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.lines)
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.lines)
    }
}

/// Marks bytes of the heap that a reservation pays for, so that they do not count again as overhead.
pub struct HeapUse(u64);

impl HeapUse {
    pub fn new(bytes: u64) -> Self {
        PAID_BYTES.fetch_add(bytes, Relaxed);
        Self(bytes)
    }
}

impl Drop for HeapUse {
    fn drop(&mut self) {
        PAID_BYTES.fetch_sub(self.0, Relaxed);
    }
}

/// The sum of every [`HeapUse`].
pub(super) fn paid_bytes() -> u64 {
    PAID_BYTES.load(Relaxed)
}

/// Counts the whole heap against the memory limit from now on. This is for a process that has
/// jemalloc as its global allocator, and runs one server and nothing else.
pub fn measure_heap() {
    IS_MEASURED.store(true, Relaxed);
    // The thread gives an idle server's spare pages back. macOS lacks it.
    if let Err(cause) = tikv_jemalloc_ctl::background_thread::write(true) {
        tracing::debug!(%cause, "the allocator has no background thread");
    }
}

/// The pages that the allocator holds, whether they are in use, partly used or spare. Asking takes
/// tens of microseconds.
pub(super) fn resident_bytes() -> u64 {
    if !IS_MEASURED.load(Relaxed) {
        return 0;
    }
    let refreshed = tikv_jemalloc_ctl::epoch::advance();
    let resident = refreshed.and_then(|_| tikv_jemalloc_ctl::stats::resident::read());
    resident.expect("jemalloc is built with its statistics") as u64
}

/// Gives the allocator's spare pages back to the system.
#[allow(unsafe_code)]
pub(super) fn purge() {
    /// 4096 is `MALLCTL_ARENAS_ALL`.
    const PURGE_ALL: &CStr = c"arena.4096.purge";
    if IS_MEASURED.load(Relaxed) {
        // SAFETY: the name ends in a NUL, and this command neither reads nor writes a value.
        unsafe {
            tikv_jemalloc_sys::mallctl(PURGE_ALL.as_ptr(), null_mut(), null_mut(), null_mut(), 0);
        }
    }
}
