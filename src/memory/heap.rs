//! Small buffers, which live on the heap, and the trimming of that.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};

/// The heap's spare pages go back to the system once this much, and an eighth of the most that was
/// held, has been freed. No budget counts them, and large buffers cannot use them.
const WORTH_TRIMMING: usize = 16 << 20;

static HELD: AtomicUsize = AtomicUsize::new(0);
/// Since the last trim.
static MOST_HELD: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

pub(super) struct Lines(Box<[CacheLine]>, #[expect(dead_code)] HeapUse);

impl Lines {
    pub(super) fn new(len: usize) -> Self {
        let lines = bytemuck::zeroed_slice_box(len.div_ceil(size_of::<CacheLine>()));
        Self(lines, HeapUse::new(len))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// Stands for this many bytes of the heap, until it drops.
pub(super) struct HeapUse(usize);

impl HeapUse {
    pub(super) fn new(size: usize) -> Self {
        MOST_HELD.fetch_max(HELD.fetch_add(size, Relaxed) + size, Relaxed);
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

/// By itself, glibc gives back only the top of each heap.
#[allow(unsafe_code)]
fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
