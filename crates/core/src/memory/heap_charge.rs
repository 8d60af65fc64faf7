//! A reservation for memory on the heap.

use std::sync::Arc;

use super::budget::{Budget, Reservation};
use super::heap::HeapUse;
use crate::error::Result;

/// Pays for bytes of the heap until it drops, so that they do not count as overhead.
pub struct HeapCharge {
    reservation: Reservation,
    _on_heap: HeapUse,
}

impl HeapCharge {
    pub fn new(budget: &Arc<Budget>, bytes: usize) -> Result<Self> {
        budget.reserve(bytes as u64).map(Self::from)
    }

    pub fn bytes(&self) -> u64 {
        self.reservation.bytes()
    }

    pub fn reservation_mut(&mut self) -> &mut Reservation {
        &mut self.reservation
    }
}

impl From<Reservation> for HeapCharge {
    fn from(reservation: Reservation) -> Self {
        Self {
            _on_heap: HeapUse::new(reservation.bytes()),
            reservation,
        }
    }
}
