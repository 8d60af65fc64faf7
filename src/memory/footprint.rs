//! All that the server holds of the host's memory: what is reserved, and the overhead that is not.
//!
//! Overhead is what the allocator holds beyond what reservations pay for: partly used pages, spare
//! ones, and the libraries' own buffers. Nothing can predict it, so it is measured.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use super::{Pool, heap};

/// The heap is measured again once an eighth of the room that was left has been asked for, but no
/// sooner than after this much.
const MIN_BYTES_BETWEEN_MEASUREMENTS: u64 = 2 << 20;

/// Says how far past the memory limit a request may take the footprint. Each kind leaves room for
/// the next, so a server that is full of tensors still takes the call that releases them. The rest
/// of the 64 MiB that the manual allows is for code, stacks, and growth between measurements.
#[derive(Clone, Copy)]
pub(super) enum Priority {
    Tensors,
    LargeMessages,
    SmallCalls,
}

impl Priority {
    fn allowance(self) -> u64 {
        match self {
            Self::Tensors => 12 << 20,
            Self::LargeMessages => 24 << 20,
            Self::SmallCalls => 32 << 20,
        }
    }
}

#[derive(Default)]
pub(super) struct Footprint {
    pub(super) limit: u64,
    /// By all of the host's budgets.
    pub(super) reserved: AtomicU64,
    /// The part of `reserved` that only a release frees.
    pub(super) lasting: AtomicU64,
    /// The bytes by which pooled buffers in use are larger than was asked.
    pub(super) pool_waste: AtomicU64,
    /// At the last measurement. What has been freed since then shows as overhead.
    heap_resident: AtomicU64,
    bytes_until_measurement: AtomicI64,
    pub(super) pool: OnceLock<Weak<Pool>>,
}

impl Footprint {
    pub(super) fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self {
            limit,
            ..Self::default()
        })
    }

    fn overhead(&self) -> u64 {
        let heap = self.heap_resident.load(Relaxed);
        heap.saturating_sub(heap::reserved_bytes()) + self.pool_waste.load(Relaxed)
    }

    /// What is left of the limit. The pool's idle buffers may use it.
    pub(super) fn room(&self) -> u64 {
        let held = self.reserved.load(Relaxed) + self.overhead();
        self.limit.saturating_sub(held)
    }

    /// `pending` bytes are about to be reserved.
    fn measure(&self, pending: u64) {
        self.heap_resident.store(heap::resident_bytes(), Relaxed);
        let interval = self.room().saturating_sub(pending) / 8;
        let interval = interval.max(MIN_BYTES_BETWEEN_MEASUREMENTS);
        self.bytes_until_measurement.store(interval as i64, Relaxed);
    }

    /// The overhead as it is now.
    pub(super) fn measured_overhead(&self) -> u64 {
        self.measure(0);
        self.overhead()
    }

    /// Reserves `bytes`, or says how much of the limit is in use.
    pub(super) fn take(&self, bytes: u64, priority: Priority) -> Result<(), u64> {
        let spent = bytes.min(u32::MAX.into()) as i64;
        let left = self.bytes_until_measurement.fetch_sub(spent, Relaxed);
        if left.unsigned_abs() <= bytes || left < 0 {
            self.measure(bytes);
        }
        self.try_take(bytes, priority).or_else(|used| {
            let would_fit_without_overhead =
                used.saturating_sub(self.overhead()).saturating_add(bytes) <= self.limit;
            if !would_fit_without_overhead {
                return Err(used);
            }
            heap::purge();
            self.measure(bytes);
            self.try_take(bytes, priority)
        })
    }

    fn try_take(&self, bytes: u64, priority: Priority) -> Result<(), u64> {
        let overhead = self.overhead();
        let ceiling = self.limit.saturating_add(priority.allowance());
        let add = |reserved: u64| {
            let sum = reserved.checked_add(bytes)?;
            (sum.checked_add(overhead)? <= ceiling).then_some(sum)
        };
        match self.reserved.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(()),
            Err(reserved) => Err((reserved + overhead).saturating_sub(priority.allowance())),
        }
    }

    /// Frees the pool's idle buffers, as far as they lie in room that is now spoken for.
    pub(super) fn shrink_pool(&self) {
        if let Some(pool) = self.pool.get().and_then(Weak::upgrade) {
            pool.yield_room();
        }
    }
}
