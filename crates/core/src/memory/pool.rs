//! Allocates the host's buffers: small ones on the heap, and large ones in pages that are reused.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::footprint::Reclaim;
use super::free_list::FreeList;
use super::{Budget, Buffer, MappedFile};
use crate::error::Result;

/// Below this the heap is as fast, and one mapping per buffer would reach the system's limit on them.
const MIN_POOLED_BYTES: usize = 128 << 10;

/// The source of host buffers. Callers reserve before they allocate. Freed buffers are kept for
/// reuse, up to a quarter of the server's limit.
pub struct Pool {
    server: Arc<Budget>,
    free_list: Arc<FreeList>,
    mapped_bytes: Arc<AtomicU64>,
}

impl Pool {
    pub fn new(server: Arc<Budget>) -> Arc<Self> {
        let footprint = server.footprint().expect("a pool is on the host").clone();
        Arc::new(Self {
            free_list: FreeList::new(footprint, server.limit() / 4),
            mapped_bytes: Arc::default(),
            server,
        })
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.server
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        if len < MIN_POOLED_BYTES {
            self.reclaim();
            return Ok(Buffer::heap(len));
        }
        Ok(Buffer::pooled(self.free_list.lease(len)?, len))
    }

    /// Maps a file, and counts it in [`Self::mapped_bytes`].
    ///
    /// # Safety
    ///
    /// Nothing may change the file or cut it short while it is mapped.
    #[allow(unsafe_code)]
    pub unsafe fn map(&self, file: &File) -> std::io::Result<Arc<MappedFile>> {
        // SAFETY: as the caller promises.
        unsafe { MappedFile::new(file, self.mapped_bytes.clone()) }.map(Arc::new)
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mapped_bytes.load(Relaxed)
    }

    /// Frees every idle buffer. This is for work that leaves many, of sizes that nothing will ask for.
    pub fn release_idle(&self) {
        self.free_list.unmap_while(|_| true);
    }

    /// Frees the idle buffers that no longer fit beside what is reserved.
    pub(super) fn reclaim(&self) {
        self.free_list.reclaim();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_freed_buffer_serves_the_next_request_of_its_size() {
        let pool = Pool::new(Budget::server(64 << 20));
        let mut first = pool.allocate(4 * MIB).unwrap();
        first.bytes_mut()[0] = 7;
        drop(first);
        assert_eq!(pool.allocate(2 * MIB).unwrap().bytes()[0], 0);
        assert_eq!(pool.allocate(4 * MIB - 100).unwrap().bytes()[0], 7);
    }

    #[test]
    fn idle_buffers_yield_to_reservations() {
        let server = Budget::server(64 << 20);
        let pool = Pool::new(server.clone());
        drop(pool.allocate(8 * MIB).unwrap());
        assert_eq!(pool.free_list.idle_bytes(), 8 << 20);
        let _reserved = server.reserve(60 << 20).unwrap();
        assert_eq!(pool.free_list.idle_bytes(), 0);
    }

    #[test]
    fn what_a_reused_buffer_wastes_is_overhead() {
        let server = Budget::server(64 << 20);
        let pool = Pool::new(server.clone());
        drop(pool.allocate(4 * MIB).unwrap());
        let smaller = pool.allocate(4 * MIB - 100_000).unwrap();
        assert_eq!(server.overhead(), 100_000);
        drop(smaller);
        assert_eq!(server.overhead(), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..seeded() })]

        #[test]
        fn buffers_are_aligned_and_distinct_and_idle_ones_stay_within_their_cap(
            requests in proptest::collection::vec((1..24usize, 0..5000usize, any::<bool>()), 1..30),
        ) {
            let server = Budget::server(4 << 20);
            let pool = Pool::new(server.clone());
            let mut live = Vec::new();
            for (mark, (units, shortfall, frees_oldest)) in (1u8..).zip(requests) {
                let len = (units << 15) - shortfall;
                let mut buffer = pool.allocate(len).unwrap();
                prop_assert_eq!(buffer.bytes().len(), len);
                prop_assert_eq!(buffer.bytes().as_ptr().addr() % 64, 0);
                prop_assert_eq!(buffer.is_on_heap(), len < MIN_POOLED_BYTES);
                buffer.bytes_mut()[0] = mark;
                live.push((mark, buffer));
                if frees_oldest {
                    live.remove(0);
                }
                prop_assert!(live.iter().all(|(mark, buffer)| buffer.bytes()[0] == *mark));
                prop_assert!(pool.free_list.idle_bytes() <= 1 << 20);
            }
            drop(live);
            prop_assert_eq!(server.overhead(), 0);
        }
    }
}
