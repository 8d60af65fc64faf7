//! A reservation that grows with a header, whose size in memory is not known until it is parsed.

use std::sync::Arc;

use tenside_core::error::Result;
use tenside_core::memory::{Budget, HeapUse, Reservation};

/// The most that the allocator adds to a small allocation.
const ALLOCATION_OVERHEAD: usize = 32;
/// The budget is asked for at least this much at a time.
const MIN_STEP_BYTES: u64 = 4 << 10;
/// A B-tree's node has room for 11 entries, and holds at least 5. Parent nodes add the rest.
const TREE_SLOTS_PER_ENTRY: usize = 3;
const TREE_NODE_SLOTS: usize = 12;

/// Memory that counts against a budget until this drops. Add to it before each allocation.
pub struct Charge {
    budget: Arc<Budget>,
    reservations: Vec<(Reservation, HeapUse)>,
    reserved: u64,
    used: u64,
}

impl Charge {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self {
            budget: budget.clone(),
            reservations: Vec::new(),
            reserved: 0,
            used: 0,
        }
    }

    /// A charge on the same budget, for memory that is freed at another time.
    pub(crate) fn sibling(&self) -> Self {
        Self::new(&self.budget)
    }

    pub fn add(&mut self, bytes: usize) -> Result<()> {
        let used = self.used.saturating_add(bytes as u64);
        if used > self.reserved {
            // Steps that grow with the total keep the list of reservations short.
            let min_step = MIN_STEP_BYTES.max(self.reserved / 32);
            let step = min_step.max(used - self.reserved);
            let reservation = self.budget.reserve(step)?;
            self.reservations.push((reservation, HeapUse::new(step)));
            self.reserved += step;
        }
        self.used = used;
        Ok(())
    }

    /// Lets later additions use bytes that have been freed.
    pub(crate) fn subtract(&mut self, bytes: usize) {
        self.used -= bytes as u64;
    }

    pub fn add_allocation(&mut self, len: usize) -> Result<()> {
        self.add(allocation_bytes(len))
    }

    /// Charges for one more `T` in a `BTreeSet` or a `BTreeMap` that has `len` entries.
    pub fn add_tree_entry<T>(&mut self, len: usize) -> Result<()> {
        let slots = match len {
            0 => TREE_NODE_SLOTS,
            _ => TREE_SLOTS_PER_ENTRY,
        };
        self.add(slots * size_of::<T>() + ALLOCATION_OVERHEAD)
    }

    pub(crate) fn copy(&mut self, text: &str) -> Result<String> {
        self.add_allocation(text.len())?;
        Ok(text.into())
    }

    /// Makes room for `count` more items. All of the vector's capacity must have come from this
    /// charge.
    pub fn make_room<T>(&mut self, items: &mut Vec<T>, count: usize) -> Result<()> {
        let wanted = items.len().saturating_add(count);
        let old_capacity = items.capacity();
        if wanted > old_capacity {
            let capacity = wanted.max(old_capacity + old_capacity / 2);
            // The old allocation and the new one both exist while the items move.
            self.add_allocation(capacity.saturating_mul(size_of::<T>()))?;
            items.reserve_exact(capacity - items.len());
            self.subtract(allocation_bytes(old_capacity * size_of::<T>()));
        }
        Ok(())
    }

    pub fn push<T>(&mut self, items: &mut Vec<T>, item: T) -> Result<()> {
        self.make_room(items, 1)?;
        items.push(item);
        Ok(())
    }

    pub fn zeros(&mut self, len: usize) -> Result<Vec<u8>> {
        self.add_allocation(len)?;
        Ok(vec![0; len])
    }

    /// Frees a buffer that this was charged for.
    pub fn free(&mut self, buffer: Vec<u8>) {
        self.subtract(allocation_bytes(buffer.capacity()));
    }
}

fn allocation_bytes(len: usize) -> usize {
    match len {
        0 => 0,
        _ => len.saturating_add(ALLOCATION_OVERHEAD),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tenside_core::error::Reason;

    #[test]
    fn a_vector_is_covered_as_it_grows_and_stops_at_the_limit() {
        let budget = Budget::server(1 << 20);
        let mut charge = Charge::new(&budget);
        let mut items = Vec::new();
        let refusal = loop {
            match charge.push(&mut items, 0u64) {
                Ok(()) => assert!(budget.used() >= 8 * items.capacity() as u64),
                Err(refusal) => break refusal,
            }
        };
        assert_eq!(refusal.reason, Reason::MemoryLimit);
        assert!(8 * items.len() > (1 << 20) / 3, "{}", items.len());
        drop(charge);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn freed_bytes_are_used_again() {
        let mut charge = Charge::new(&Budget::server(1 << 20));
        for _ in 0..10 {
            let buffer = charge.zeros(600 << 10).unwrap();
            charge.free(buffer);
        }
    }

    #[test]
    fn a_size_that_overflows_is_refused() {
        let mut charge = Charge::new(&Budget::server(1 << 20));
        let refusal = charge.make_room(&mut Vec::<u64>::new(), usize::MAX / 4);
        assert_eq!(refusal.unwrap_err().reason, Reason::MemoryLimit);
    }
}
