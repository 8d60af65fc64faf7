//! Keeps large freed buffers for reuse, because faulting pages in costs more than most kernels.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use parking_lot::Mutex;

use super::footprint::Footprint;
use super::{Budget, Buffer, MappedFile};
use crate::error::{Result, error};

/// Below this the heap does as well, and a mapping for each buffer would use up the kernel's.
const SMALLEST_POOLED: usize = 128 << 10;
pub(super) const HUGE_PAGE: usize = 2 << 20;
/// Bounds the search for a buffer that fits.
const MOST_IDLE_BUFFERS: usize = 256;
/// A buffer that nobody has wanted for this long goes back to the operating system.
const IDLE_TIME: Duration = Duration::from_secs(5);

/// Where buffers come from. Callers reserve first; the pool's idle buffers take only room that
/// nobody has reserved, and at most a quarter of the server's limit.
pub struct Pool {
    server: Arc<Budget>,
    footprint: Arc<Footprint>,
    idle: Mutex<Idle>,
    /// Changes only while `idle` is locked.
    idle_bytes: AtomicU64,
    mapped_bytes: Arc<AtomicU64>,
}

#[derive(Default)]
struct Idle {
    /// Oldest first, each with the time at which it expires.
    buffers: VecDeque<(Pages, Instant)>,
    draining: bool,
}

impl Pool {
    pub fn new(server: Arc<Budget>) -> Arc<Self> {
        let footprint = server.footprint().expect("a pool is on the host").clone();
        let pool = Arc::new(Self {
            server,
            footprint,
            idle: Mutex::default(),
            idle_bytes: AtomicU64::new(0),
            mapped_bytes: Arc::default(),
        });
        pool.footprint.pool.get_or_init(|| Arc::downgrade(&pool));
        pool
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.server
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        if len < SMALLEST_POOLED {
            self.yield_room();
            return Ok(Buffer::heap(len));
        }
        let reused = self.take_idle(len);
        self.yield_room();
        let pages = reused.map_or_else(|| Pages::new(len), Ok)?;
        let waste = (pages.len - len) as u64;
        self.footprint.pool_waste.fetch_add(waste, Relaxed);
        let lease = Lease {
            pages: Some(pages),
            waste,
            pool: self.clone(),
        };
        Ok(Buffer::pooled(lease, len))
    }

    /// The most recently freed buffer that wastes little.
    fn take_idle(&self, len: usize) -> Option<Pages> {
        let fits = len..=len + len / 16;
        let mut idle = self.idle.lock();
        let mut buffers = idle.buffers.iter();
        let index = buffers.rposition(|(pages, _)| fits.contains(&pages.len))?;
        self.remove(&mut idle, index)
    }

    fn remove(&self, idle: &mut Idle, index: usize) -> Option<Pages> {
        let (pages, _) = idle.buffers.remove(index)?;
        self.idle_bytes.fetch_sub(pages.len as u64, Relaxed);
        Some(pages)
    }

    fn idle_bytes(&self) -> u64 {
        self.idle_bytes.load(Relaxed)
    }

    /// Maps a file of a volume that the operator has marked `mmap`.
    pub fn map(&self, file: &File) -> std::io::Result<Arc<MappedFile>> {
        MappedFile::new(file, self.mapped_bytes.clone()).map(Arc::new)
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mapped_bytes.load(Relaxed)
    }

    pub(super) fn yield_room(&self) {
        let room = self.footprint.room();
        if self.idle_bytes() > room {
            self.evict_while(|_| self.idle_bytes() > room);
        }
    }

    /// Unmapping is slow, so it happens outside the lock.
    fn evict_while(&self, too_much: impl Fn(&Idle) -> bool) {
        loop {
            let mut idle = self.idle.lock();
            let oldest = idle.buffers.front().is_some() && too_much(&idle);
            let Some(pages) = oldest.then(|| self.remove(&mut idle, 0)).flatten() else {
                return;
            };
            drop(idle);
            drop(pages);
        }
    }

    fn keep(self: &Arc<Self>, pages: Pages) {
        let cap = self.server.limit() / 4;
        if pages.len as u64 > cap {
            return;
        }
        let mut idle = self.idle.lock();
        self.idle_bytes.fetch_add(pages.len as u64, Relaxed);
        idle.buffers.push_back((pages, Instant::now() + IDLE_TIME));
        if !idle.draining {
            let pool = self.clone();
            let thread = std::thread::Builder::new().name("tenside-pool".into());
            idle.draining = thread.spawn(move || pool.drain()).is_ok();
        }
        drop(idle);
        self.evict_while(|idle| self.idle_bytes() > cap || idle.buffers.len() > MOST_IDLE_BUFFERS);
    }

    /// Runs only while there are idle buffers, so that an idle server never wakes.
    fn drain(&self) {
        loop {
            let mut idle = self.idle.lock();
            let Some(&(_, expiry)) = idle.buffers.front() else {
                idle.draining = false;
                return;
            };
            drop(idle);
            std::thread::sleep(expiry.saturating_duration_since(Instant::now()));
            self.evict_while(|idle| idle.buffers[0].1 <= Instant::now());
        }
    }
}

/// An anonymous mapping, in huge pages as far as whole ones fit.
struct Pages {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Pages {
    fn new(len: usize) -> Result<Self> {
        let whole_pages = len.checked_next_multiple_of(rustix::param::page_size());
        let len = whole_pages.unwrap_or(len);
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let map = MmapMut::map_anon(len.saturating_add(slack)).map_err(|cause| {
            error!(MemoryLimit, "the system refused {len} bytes: {cause}")
                .with_figure("wanted_bytes", len as u64)
        })?;
        let start = map.as_ptr().align_offset(slack.max(1));
        // Only advice: a kernel without huge pages refuses it, and small pages still work.
        #[cfg(target_os = "linux")]
        if slack > 0 {
            // A kernel that uses huge pages everywhere would otherwise fill the slack too.
            let _ = map.advise(memmap2::Advice::NoHugePage);
            let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE);
        }
        Ok(Self { map, start, len })
    }
}

/// Pages that go back to their pool when dropped.
pub(super) struct Lease {
    pages: Option<Pages>,
    /// By how much the pages are larger than the buffer.
    waste: u64,
    pool: Arc<Pool>,
}

impl Lease {
    pub(super) fn bytes(&self) -> &[u8] {
        let pages = self.pages.as_ref();
        pages.map_or(&[], |pages| &pages.map[pages.start..])
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        let pages = self.pages.as_mut();
        pages.map_or(&mut [], |pages| &mut pages.map[pages.start..])
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take() {
            self.pool.keep(pages);
        }
        let waste = &self.pool.footprint.pool_waste;
        waste.fetch_sub(self.waste, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(pool.idle_bytes(), 8 << 20);
        let _reserved = server.reserve(60 << 20).unwrap();
        assert_eq!(pool.idle_bytes(), 0);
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
}
