//! Keeps the pages of large freed buffers for reuse, because faulting in new pages costs more than
//! most kernels do.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use memmap2::MmapMut;
use parking_lot::Mutex;

use super::footprint::{Footprint, Reclaim};
use super::huge_pages::HUGE_PAGE;
use super::idle_trimmer::{IDLE_TIME, IdleTrimmer};
use crate::error::{Result, error};

/// Bounds the search for a buffer that fits.
const MAX_IDLE_BUFFERS: usize = 256;

/// Idle pages use only memory that nobody has reserved. They go back to the operating system when a
/// reservation needs that memory, or after [`IDLE_TIME`].
pub(super) struct FreeList {
    footprint: Arc<Footprint>,
    max_idle_bytes: u64,
    /// Oldest first.
    idle: Mutex<VecDeque<IdlePages>>,
    /// Changes only while `idle` is locked.
    idle_bytes: AtomicU64,
    trimmer: IdleTrimmer,
}

pub(super) struct IdlePages {
    pages: Pages,
    expiry: Instant,
}

impl FreeList {
    pub(super) fn new(footprint: Arc<Footprint>, max_idle_bytes: u64) -> Arc<Self> {
        let list = Arc::new(Self {
            footprint,
            max_idle_bytes,
            idle: Mutex::default(),
            idle_bytes: AtomicU64::new(0),
            trimmer: IdleTrimmer::default(),
        });
        list.footprint
            .set_idle_memory(Arc::<Self>::downgrade(&list));
        list
    }

    /// Lends at least `len` bytes, from idle pages if some fit, or else from new ones.
    pub(super) fn lease(self: &Arc<Self>, len: usize) -> Result<Lease> {
        let reused = self.take_idle(len);
        self.reclaim();
        let pages = reused.map_or_else(|| Pages::new(len), Ok)?;
        let waste = (pages.len - len) as u64;
        self.footprint.pool_waste.fetch_add(waste, Relaxed);
        Ok(Lease {
            pages: Some(pages),
            waste,
            free_list: self.clone(),
        })
    }

    pub(super) fn idle_bytes(&self) -> u64 {
        self.idle_bytes.load(Relaxed)
    }

    /// Takes the most recently freed pages that hold `len` bytes and at most a sixteenth more.
    fn take_idle(&self, len: usize) -> Option<Pages> {
        let fits = len..=len.saturating_add(len / 16);
        let mut idle = self.idle.lock();
        let index = idle
            .iter()
            .rposition(|each| fits.contains(&each.pages.len))?;
        self.remove(&mut idle, index)
    }

    fn remove(&self, idle: &mut VecDeque<IdlePages>, index: usize) -> Option<Pages> {
        let pages = idle.remove(index)?.pages;
        self.idle_bytes.fetch_sub(pages.len as u64, Relaxed);
        Some(pages)
    }

    /// Unmaps the oldest pages for as long as there are any and `condition` holds.
    pub(super) fn unmap_while(&self, condition: impl Fn(&VecDeque<IdlePages>) -> bool) {
        loop {
            let mut idle = self.idle.lock();
            if idle.is_empty() || !condition(&idle) {
                return;
            }
            let oldest = self.remove(&mut idle, 0);
            // Unmapping is slow, so it happens outside the lock.
            drop(idle);
            drop(oldest);
        }
    }

    fn keep(self: &Arc<Self>, pages: Pages) {
        if pages.len as u64 > self.max_idle_bytes {
            return;
        }
        let mut idle = self.idle.lock();
        self.idle_bytes.fetch_add(pages.len as u64, Relaxed);
        let expiry = Instant::now() + IDLE_TIME;
        idle.push_back(IdlePages { pages, expiry });
        drop(idle);

        let list = self.clone();
        self.trimmer
            .trim_in_steps(move |_| list.unmap_expired(Instant::now()));
        self.unmap_while(|idle| {
            self.idle_bytes() > self.max_idle_bytes || idle.len() > MAX_IDLE_BUFFERS
        });
    }

    /// Returns when the next idle pages expire, if any are left.
    fn unmap_expired(&self, now: Instant) -> Option<Instant> {
        self.unmap_while(|idle| idle[0].expiry <= now);
        self.idle.lock().front().map(|oldest| oldest.expiry)
    }
}

impl Reclaim for FreeList {
    fn reclaim(&self) {
        let room = self.footprint.room();
        if self.idle_bytes() > room {
            self.unmap_while(|_| self.idle_bytes() > room);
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

/// Pages that go back to the free list when dropped.
pub(super) struct Lease {
    pages: Option<Pages>,
    /// How many bytes larger the pages are than the buffer.
    waste: u64,
    free_list: Arc<FreeList>,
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
            self.free_list.keep(pages);
        }
        let waste = &self.free_list.footprint.pool_waste;
        waste.fetch_sub(self.waste, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_buffer_expires_by_its_own_age() {
        let list = FreeList::new(Footprint::new(64 << 20), 16 << 20);
        drop(list.lease(1 << 20).unwrap());
        let first_expiry = list.idle.lock()[0].expiry;
        std::thread::sleep(std::time::Duration::from_millis(1));
        drop(list.lease(2 << 20).unwrap());

        let second_expiry = list.unmap_expired(first_expiry).unwrap();
        assert_eq!(list.idle_bytes(), 2 << 20);
        assert_eq!(list.unmap_expired(second_expiry), None);
        assert_eq!(list.idle_bytes(), 0);
    }
}
