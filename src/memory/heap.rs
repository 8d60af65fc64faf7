//! Small buffers, which live on the heap, and how much spare space that keeps.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::transport::CONNECTION_WINDOW;

/// The heap's spare pages go back to the system once this much, and an eighth of the most that was
/// held, has been freed. No budget counts them, and large buffers cannot use them.
const WORTH_TRIMMING: usize = 16 << 20;

static HELD: AtomicUsize = AtomicUsize::new(0);
/// Since the last trim.
static MOST_HELD: AtomicUsize = AtomicUsize::new(0);

const CACHE_LINE: usize = 64;

/// At least the bytes asked for, from the start of a cache line. The allocator takes several times
/// as long if it is asked for that alignment.
pub(super) struct Lines(Box<[u8]>, #[expect(dead_code)] HeapUse);

impl Lines {
    pub(super) fn new(len: usize) -> Self {
        Self(vec![0; len + CACHE_LINE - 1].into(), HeapUse::new(len))
    }

    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0[self.start()..]
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        let start = self.start();
        &mut self.0[start..]
    }
}

/// Stands for this many bytes of the heap, until it drops.
pub(super) struct HeapUse(usize);

impl HeapUse {
    pub(super) fn new(size: usize) -> Self {
        let held = HELD.fetch_add(size, Relaxed) + size;
        if held > MOST_HELD.load(Relaxed) {
            MOST_HELD.fetch_max(held, Relaxed);
        }
        Self(size)
    }
}

impl Drop for HeapUse {
    fn drop(&mut self) {
        let size = self.0;
        let (held, most) = (
            HELD.fetch_sub(size, Relaxed) - size,
            MOST_HELD.load(Relaxed),
        );
        if most.saturating_sub(held) > WORTH_TRIMMING.max(most / 8) {
            MOST_HELD.store(held, Relaxed);
            trim();
        }
    }
}

/// Bounds the free space atop each thread's heap, which [`trim`] does not reach. Left to itself, glibc
/// keeps up to 64 MiB there once it has seen a large message. This is for the whole process.
#[allow(unsafe_code)]
pub(crate) fn bound_spare_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these settings change only when memory is taken from the system and given back.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, WORTH_TRIMMING as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, WORTH_TRIMMING as i32);
    }
}

/// Frames are allocated and freed a window's worth at a time, and glibc gives each lot back to the
/// kernel, which makes a transfer several times slower. Once it has seen a block freed, it keeps up to
/// twice that much: see "dynamic mmap threshold" in mallopt(3). The block is never touched.
/// This does nothing after [`bound_spare_heap`], which fixes the thresholds.
pub(crate) fn keep_freed_frames() {
    let block = Vec::<u8>::with_capacity(2 * CONNECTION_WINDOW as usize);
    drop(std::hint::black_box(block));
}

/// By itself, glibc gives back only the top of each heap.
#[allow(unsafe_code)]
fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
