//! Follows what a run will hold on one device, without running it.

use smallvec::SmallVec;
use tenside_core::kernel::{Kernel, Operand, Slot};
use tenside_core::tensor::{DType, Device};

use super::delivery::Payer;
use crate::kernels::Origin;

/// Where a slot's buffer is, and how long it lives.
#[derive(Clone, Copy)]
pub(crate) struct SlotUse {
    pub(crate) device: Device,
    /// The last kernel that touches the slot.
    pub(super) last_kernel: Option<usize>,
    /// Is set for a slot that outlives the run.
    pub(super) payer: Option<Payer>,
}

impl SlotUse {
    pub(super) fn ends_at(self, kernel: usize) -> bool {
        self.payer.is_none() && self.last_kernel == Some(kernel)
    }
}

/// The slots that a kernel touches. A run reads these in place of the kernel's operands, which take
/// many cache lines.
pub(super) struct KernelSlots {
    /// The inputs come first.
    all: SmallVec<[Slot; 5]>,
    input_count: u32,
    pub(super) has_strings: bool,
    /// The input whose buffer the first output takes over.
    pub(super) donor: Option<Slot>,
}

impl KernelSlots {
    pub(super) fn new(inputs: &[&Operand], outputs: &[&Operand]) -> Self {
        let operands = || inputs.iter().chain(outputs);
        Self {
            all: operands().map(|operand| operand.slot).collect(),
            input_count: inputs.len() as u32,
            has_strings: operands().any(|operand| operand.dtype == DType::String),
            donor: None,
        }
    }

    pub(super) fn all(&self) -> &[Slot] {
        &self.all
    }

    pub(super) fn inputs(&self) -> &[Slot] {
        &self.all[..self.input_count as usize]
    }

    pub(super) fn outputs(&self) -> &[Slot] {
        &self.all[self.input_count as usize..]
    }

    pub(super) fn heap_bytes(&self) -> usize {
        usize::from(self.all.spilled()) * self.all.capacity() * size_of::<Slot>()
    }
}

/// A count of bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Held<T> {
    pub(super) total: T,
    /// Without the results that the server pays for.
    pub(super) by_caller: T,
}

pub(super) struct Ledger<'a> {
    origins: &'a [Origin],
    slots: &'a [SlotUse],
    device: Device,
    has_buffer: Vec<bool>,
    now: Held<u128>,
    peak: Held<u128>,
}

fn saturate(bytes: u128) -> u64 {
    u64::try_from(bytes).unwrap_or(u64::MAX)
}

impl<'a> Ledger<'a> {
    pub(super) fn new(origins: &'a [Origin], slots: &'a [SlotUse], device: Device) -> Self {
        Self {
            origins,
            slots,
            device,
            has_buffer: vec![false; slots.len()],
            now: Held::default(),
            peak: Held::default(),
        }
    }

    fn size(&self, slot: Slot) -> Held<u128> {
        let SlotUse { device, payer, .. } = self.slots[slot.0];
        let total = match device == self.device {
            true => self.origins[slot.0].own_bytes() as u128,
            false => 0,
        };
        let by_caller = if payer == Some(Payer::Server) {
            0
        } else {
            total
        };
        Held { total, by_caller }
    }

    pub(super) fn allocate(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.has_buffer[slot.0], true) {
            let size = self.size(slot);
            self.now.total += size.total;
            self.now.by_caller += size.by_caller;
        }
    }

    pub(super) fn free(&mut self, slot: Slot) {
        if std::mem::replace(&mut self.has_buffer[slot.0], false) {
            let size = self.size(slot);
            self.now.total -= size.total;
            self.now.by_caller -= size.by_caller;
        }
    }

    /// Raises the peak to what is held now, with some scratch space on top.
    pub(super) fn note_peak(&mut self, scratch_bytes: usize) {
        let scratch = scratch_bytes as u128;
        self.peak.total = self.peak.total.max(self.now.total + scratch);
        self.peak.by_caller = self.peak.by_caller.max(self.now.by_caller + scratch);
    }

    pub(super) fn peak(&self) -> Held<u64> {
        Held {
            total: saturate(self.peak.total),
            by_caller: saturate(self.peak.by_caller),
        }
    }

    /// What is held now for results that the server pays for.
    pub(super) fn server_bytes(&self) -> u64 {
        saturate(self.now.total - self.now.by_caller)
    }

    /// An input whose buffer the kernel's output can take over: one that no later kernel reads, and
    /// that lies exactly where the output would.
    pub(super) fn donor(&self, kernel: &Kernel, index: usize) -> Option<Slot> {
        if !kernel.may_run_in_place() {
            return None;
        }
        let inputs = kernel.inputs();
        let output = kernel.outputs()[0];
        let size = self.origins[output.slot.0].own_bytes();
        let may_give = |slot: Slot| {
            let mut views = inputs.iter().filter(|input| input.slot == slot);
            self.slots[slot.0].ends_at(index)
                && self.origins[slot.0].own_bytes() == size
                && views.all(|input| {
                    input.dtype.is_plain()
                        && input.dtype.block_bytes() == output.dtype.block_bytes()
                        && input.layout.same_positions(&output.layout)
                })
        };
        let is_whole_and_new = output.dtype.is_plain()
            && output.dtype.bytes_for(output.count()) == size
            && !self.has_buffer[output.slot.0];
        let mut slots = inputs.iter().map(|input| input.slot);
        slots.find(|&slot| is_whole_and_new && may_give(slot))
    }
}
