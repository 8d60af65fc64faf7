//! One buffer that is lent out in parts, so that a run's tensors reuse memory that is still in cache.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

/// Every part starts on a cache line.
pub const PART_ALIGNMENT: usize = 64;

/// Which ranges of `0..len` are in use.
pub struct Occupancy {
    len: usize,
    /// In ascending order. None is empty.
    taken: Vec<Range<usize>>,
}

impl Occupancy {
    pub fn new(len: usize) -> Self {
        Self {
            len: len - len % PART_ALIGNMENT,
            taken: Vec::new(),
        }
    }

    /// How many ranges are in use.
    pub fn count(&self) -> usize {
        self.taken.len()
    }

    /// The free range before the `nth` that is in use, or after the last.
    fn gap(&self, nth: usize) -> Range<usize> {
        let start = nth
            .checked_sub(1)
            .map_or(0, |before| self.taken[before].end);
        start..self.taken.get(nth).map_or(self.len, |after| after.start)
    }

    /// Takes `len` bytes, and gives their offset. That is `None` if they do not fit there.
    pub fn take(&mut self, len: usize, place: Place) -> Option<usize> {
        let len = len.max(1).checked_next_multiple_of(PART_ALIGNMENT)?;
        let mut gaps = (0..=self.taken.len()).map(|nth| (nth, self.gap(nth)));
        let fits = |(_, gap): &(usize, Range<usize>)| gap.len() >= len;
        let (nth, start) = match place {
            Place::Lowest => gaps.find(fits).map(|(nth, gap)| (nth, gap.start))?,
            Place::Highest => gaps.rfind(fits).map(|(nth, gap)| (nth, gap.end - len))?,
            Place::At(start) => {
                let (nth, gap) = gaps.find(|(_, gap)| gap.contains(&start))?;
                (gap.end - start >= len && start.is_multiple_of(PART_ALIGNMENT))
                    .then_some((nth, start))?
            }
        };
        self.taken.insert(nth, start..start + len);
        Some(start)
    }

    pub fn free(&mut self, offset: usize) {
        self.taken.retain(|range| range.start != offset);
    }
}

/// Where a part should go.
#[derive(Clone, Copy)]
pub enum Place {
    Lowest,
    Highest,
    At(usize),
}

/// Host memory whose parts are lent out. It lives for as long as any of them.
pub struct Workspace {
    /// The bytes of `_memory`, which is not touched again until it is dropped.
    start: NonNull<u8>,
    occupancy: Mutex<Occupancy>,
    _memory: Box<dyn Send + Sync>,
}

// SAFETY: the bytes are reached only through parts, which do not overlap.
unsafe impl Send for Workspace {}
// SAFETY: as above.
unsafe impl Sync for Workspace {}

impl Workspace {
    /// # Safety
    ///
    /// `bytes` start on a cache line. They stay valid while `memory` lives, and nothing else uses them.
    pub(super) unsafe fn new(bytes: NonNull<[u8]>, memory: Box<dyn Send + Sync>) -> Arc<Self> {
        Arc::new(Self {
            start: bytes.cast(),
            occupancy: Mutex::new(Occupancy::new(bytes.len())),
            _memory: memory,
        })
    }

    pub(super) fn lend(self: &Arc<Self>, len: usize, place: Place) -> Option<Part> {
        Some(Part {
            offset: self.occupancy.lock().take(len, place)?,
            len,
            workspace: self.clone(),
        })
    }
}

pub(super) struct Part {
    workspace: Arc<Workspace>,
    offset: usize,
    len: usize,
}

impl Part {
    #[inline]
    fn place(&self) -> *mut [u8] {
        let start = self.workspace.start.as_ptr().wrapping_add(self.offset);
        std::ptr::slice_from_raw_parts_mut(start, self.len)
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies within the workspace, and is this part's alone until it is dropped.
        unsafe { &*self.place() }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { &mut *self.place() }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.workspace.occupancy.lock().free(self.offset);
    }
}

#[cfg(test)]
mod tests {
    use super::super::Buffer;
    use super::*;

    #[test]
    fn parts_never_overlap_and_come_back_when_dropped() {
        let workspace = Buffer::heap(1024).into_workspace();
        let part = |len, place| Buffer::part_of(&workspace, len, place);
        let address = |part: &Buffer| part.bytes().as_ptr().addr();
        let low = part(100, Place::Lowest).unwrap();
        let high = part(200, Place::Highest).unwrap();
        assert_eq!(address(&high) - address(&low), 1024 - 256);
        for (len, offset) in [(1, 64), (1, 130), (641, 128), (1, 1024), (usize::MAX, 128)] {
            assert!(part(len, Place::At(offset)).is_none(), "{len} at {offset}");
        }
        let middle = part(640, Place::At(128)).unwrap();
        assert!(part(0, Place::Lowest).is_none());
        let freed = address(&middle);
        drop(middle);
        assert_eq!(address(&part(1, Place::Lowest).unwrap()), freed);
    }

    #[test]
    fn a_part_keeps_its_workspace_alive() {
        let workspace = Buffer::heap(256).into_workspace();
        let mut part = Buffer::part_of(&workspace, 256, Place::Lowest).unwrap();
        drop(workspace);
        part.bytes_mut().fill(7);
        assert_eq!(part.bytes(), [7; 256]);
    }
}
