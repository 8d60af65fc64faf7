//! Charges the memory of one piece of work, and checks for a cancel as the work goes.

use std::sync::Arc;

use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::memory::{Budget, HeapUse, Reservation};

/// Work takes this much before it asks the budget, so that short texts do not contend for it.
const FREE_BYTES: usize = 256 << 10;
const MIN_RESERVATION_BYTES: usize = 64 << 10;
/// A step is about the work that one byte of text takes in one stage.
const STEPS_BETWEEN_CHECKS: usize = 8 << 10;

/// Holds a reservation for the most memory that has been in use at once.
pub struct Meter<'a> {
    budget: &'a Arc<Budget>,
    cancel: &'a Cancel,
    used: usize,
    paid: usize,
    reservations: Vec<(Reservation, HeapUse)>,
    steps: usize,
}

impl<'a> Meter<'a> {
    pub fn new(budget: &'a Arc<Budget>, cancel: &'a Cancel) -> Result<Self> {
        cancel.check()?;
        Ok(Self {
            budget,
            cancel,
            used: 0,
            paid: FREE_BYTES,
            reservations: Vec::new(),
            steps: 0,
        })
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        let used = self.used.saturating_add(bytes);
        if used > self.paid {
            // The first reservation pays for the free bytes too.
            let reserved = match self.reservations.is_empty() {
                true => 0,
                false => self.paid,
            };
            let missing = (used - reserved).max(MIN_RESERVATION_BYTES);
            let reservation = self.budget.reserve(missing as u64)?;
            let counted = HeapUse::new(missing as u64);
            self.reservations.push((reservation, counted));
            self.paid = reserved + missing;
        }
        self.used = used;
        Ok(())
    }

    /// Records that charged memory was freed, so that later work can use its reservation.
    pub fn release(&mut self, bytes: usize) {
        self.used -= bytes;
    }

    /// Charges for scratch space that is used many times. `peak` is the most that it has taken.
    pub fn raise(&mut self, peak: &mut usize, bytes: usize) -> Result<()> {
        if bytes > *peak {
            self.charge(bytes - *peak)?;
            *peak = bytes;
        }
        Ok(())
    }

    pub fn with_capacity<T>(&mut self, capacity: usize) -> Result<Vec<T>> {
        self.charge(capacity * size_of::<T>())?;
        Ok(Vec::with_capacity(capacity))
    }

    /// Makes room for `more` items in a vector whose whole capacity this meter has charged.
    #[inline]
    pub fn grow<T>(&mut self, items: &mut Vec<T>, more: usize) -> Result<()> {
        if items.len() + more > items.capacity() {
            let capacity = self.regrow(items.capacity(), items.len() + more, size_of::<T>())?;
            items.reserve_exact(capacity - items.len());
        }
        Ok(())
    }

    /// Empties such a vector and gives it room for `capacity` items, with nothing copied.
    #[inline]
    pub fn reuse<T>(&mut self, items: &mut Vec<T>, capacity: usize) -> Result<()> {
        items.clear();
        if capacity > items.capacity() {
            self.release(std::mem::take(items).capacity() * size_of::<T>());
            *items = self.with_capacity(capacity.max(64))?;
        }
        Ok(())
    }

    /// Appends to a string whose whole capacity this meter has charged.
    pub fn append(&mut self, text: &mut String, more: &str) -> Result<()> {
        if text.len() + more.len() > text.capacity() {
            let capacity = self.regrow(text.capacity(), text.len() + more.len(), 1)?;
            text.reserve_exact(capacity - text.len());
        }
        text.push_str(more);
        Ok(())
    }

    /// Gives a buffer's next capacity. The old and the new buffer both exist during the move.
    fn regrow(&mut self, capacity: usize, needed: usize, item_bytes: usize) -> Result<usize> {
        let next = needed.max(capacity + capacity / 2).max(64);
        self.charge(next * item_bytes)?;
        self.release(capacity * item_bytes);
        Ok(next)
    }

    /// Counts steps of work, and checks for a cancel once enough have passed.
    #[inline]
    pub fn work(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        if self.steps < STEPS_BETWEEN_CHECKS {
            return Ok(());
        }
        self.steps = 0;
        self.cancel.check()
    }
}
