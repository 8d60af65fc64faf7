//! From kernels to something that can run: compiled, with its peak memory known.

mod delivery;
mod executable;
mod execute;
mod ledger;

use std::sync::Arc;

use tenside_core::backend::Backends;
use tenside_core::error::Result;
use tenside_core::kernel::Slot;
use tenside_core::tensor::Device;

pub use self::delivery::{Delivery, Form, Payer, PlannedValue, check_rows};
pub(crate) use self::executable::Executable;
pub use self::execute::{Reserved, Results};
use crate::kernels::{KernelGraph, Origin};

/// An executable with the tensors and constants of one run.
pub struct Plan {
    pub(crate) executable: Arc<Executable>,
    /// Indexed by [`Slot`].
    pub(crate) origins: Vec<Origin>,
    /// How many steps there are, if their times are wanted.
    pub(crate) timed_steps: usize,
}

impl Plan {
    /// `results` are the slots that outlive the run.
    pub fn new(
        backends: &dyn Backends,
        mut graph: KernelGraph,
        results: impl IntoIterator<Item = (Slot, Payer)>,
    ) -> Result<Self> {
        let origins = std::mem::take(&mut graph.slots);
        let executable = Executable::compile(backends, graph, &origins, results)?;
        Ok(Self {
            executable: Arc::new(executable),
            origins,
            timed_steps: 0,
        })
    }

    pub fn device_of(&self, slot: Slot) -> Device {
        self.executable.slots[slot.0].device
    }

    pub fn origin(&self, slot: Slot) -> &Origin {
        &self.origins[slot.0]
    }

    /// The most memory that its tensors and scratch space take at one time, summed over its devices.
    pub fn peak_bytes(&self) -> u64 {
        let peaks = self.executable.devices.iter().map(|each| each.peak.total);
        peaks.fold(0, u64::saturating_add)
    }

    /// Roughly how many nanoseconds it takes on one CPU core.
    pub fn cost(&self) -> f64 {
        self.executable.cost
    }

    pub fn uses_gpu(&self) -> bool {
        let mut devices = self.executable.devices.iter();
        devices.any(|each| each.backend.device() != Device::Cpu)
    }
}
