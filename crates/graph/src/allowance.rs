//! The memory that planning takes, which is known only as the kernels are made and compiled.

use std::sync::Arc;

use tenside_core::error::Result;
use tenside_core::memory::{Budget, HeapUse, Reservation};

/// The budget is asked for at least this much at a time, and not at all for the first so much.
const STEP_BYTES: usize = 256 << 10;

/// Reserves from a budget as a plan outgrows what its caller has reserved for it. The default has no
/// budget, and is for plans of a kernel or two.
#[derive(Default)]
pub struct Allowance {
    budget: Option<Arc<Budget>>,
    covered_bytes: usize,
    reservations: Vec<(Reservation, HeapUse)>,
}

impl Allowance {
    pub fn new(budget: Arc<Budget>, reserved_bytes: usize) -> Self {
        Self {
            budget: Some(budget),
            covered_bytes: reserved_bytes + STEP_BYTES,
            reservations: Vec::new(),
        }
    }

    /// An allowance on the same budget, for a second plan that exists at the same time.
    pub(crate) fn another(&self) -> Self {
        let budget = self.budget.clone();
        budget.map_or_else(Self::default, |budget| Self::new(budget, 0))
    }

    /// Makes sure that `total_bytes` in all are paid for.
    pub(crate) fn cover(&mut self, total_bytes: usize) -> Result<()> {
        if let (Some(budget), true) = (&self.budget, total_bytes > self.covered_bytes) {
            let more = STEP_BYTES.max(total_bytes - self.covered_bytes);
            (self.reservations).push((budget.reserve(more as u64)?, HeapUse::new(more as u64)));
            self.covered_bytes += more;
        }
        Ok(())
    }
}
