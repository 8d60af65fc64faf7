//! Small buffers, which live on the heap.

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

pub(super) struct Lines(Box<[CacheLine]>);

impl Lines {
    pub(super) fn new(len: usize) -> Self {
        let lines = Self(bytemuck::zeroed_slice_box(
            len.div_ceil(size_of::<CacheLine>()),
        ));
        let size = lines.bytes().len();
        MOST_HELD.fetch_max(HELD.fetch_add(size, Relaxed) + size, Relaxed);
        lines
    }

    pub(super) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        let size = self.bytes().len();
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
