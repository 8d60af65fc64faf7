//! Gives the CPU's temporary tensors and scratch space their places in one workspace.
//!
//! Separate buffers of many sizes would each be used once in a run, and so come from main memory. In
//! a workspace, a tensor takes the bytes that another has just freed, which are still in cache.

use tenside_core::backend::CompiledKernel;
use tenside_core::kernel::Slot;
use tenside_core::memory::{Occupancy, PART_ALIGNMENT, Place};
use tenside_core::tensor::Device;

use super::delivery::Payer;
use super::ledger::{KernelSlots, SlotUse};
use crate::kernels::Origin;

/// A plan with fewer kernels has little to reuse.
const MIN_KERNELS: usize = 8;
/// The heap reuses smaller buffers well by itself.
const MIN_PLACED_BYTES: usize = 16 << 10;
const MIN_WORKSPACE_BYTES: usize = 128 << 10;
/// Bounds the search for a gap. Tensors past this many at one time get buffers of their own.
const MAX_LIVE_TENSORS: usize = 256;
/// Lets each of a kernel's pieces of scratch space start on a cache line.
const SCRATCH_SLACK_BYTES: usize = 64 * PART_ALIGNMENT;

pub(super) struct Placement {
    /// Where each slot that has a place starts. Scratch space comes first.
    offsets: Vec<Option<u32>>,
    pub(super) scratch_bytes: usize,
    pub(super) workspace_bytes: usize,
    /// The most that the caller pays for at one time outside the workspace.
    pub(super) outside_bytes: u64,
}

impl Placement {
    /// `None` if a workspace would not pay, or would be larger than `max_bytes`.
    pub(super) fn new(
        kernels: &[CompiledKernel],
        kernel_slots: &[KernelSlots],
        slots: &[SlotUse],
        origins: &[Origin],
        max_bytes: u64,
    ) -> Option<Self> {
        let is_on_cpu = |slot: &SlotUse| slot.device == Device::Cpu;
        let is_large = |origin: &Origin| origin.own_bytes() >= MIN_PLACED_BYTES;
        if kernels.len() < MIN_KERNELS
            || !slots.iter().all(is_on_cpu)
            || !origins.iter().any(is_large)
        {
            return None;
        }
        // A result needs storage of its own, and so does any slot whose buffer it takes over.
        let mut is_kept: Vec<_> = slots.iter().map(|slot| slot.payer.is_some()).collect();
        for touched in kernel_slots.iter().rev() {
            if let Some(donor) = touched.donor {
                is_kept[donor.0] = is_kept[touched.outputs()[0].0];
            }
        }
        let scratch = kernels
            .iter()
            .map(|each| each.compiled.scratch_bytes)
            .max()?;
        let scratch_bytes = scratch.saturating_add(SCRATCH_SLACK_BYTES);
        let mut occupancy = Occupancy::new(max_bytes.min(u32::MAX.into()) as usize);
        occupancy.take(scratch_bytes, Place::Lowest)?;

        let mut offsets = vec![None; slots.len()];
        let mut is_live = vec![false; slots.len()];
        let mut end = scratch_bytes;
        let (mut outside, mut outside_bytes) = (0u64, 0);
        let charged = |slot: usize| match slots[slot].payer {
            Some(Payer::Server) => 0,
            _ => origins[slot].own_bytes() as u64,
        };
        for (index, touched) in kernel_slots.iter().enumerate() {
            for &Slot(slot) in touched.all() {
                if std::mem::replace(&mut is_live[slot], true) {
                    continue;
                }
                let len = origins[slot].own_bytes();
                if let Some(donor) = touched.donor.filter(|_| slot == touched.outputs()[0].0) {
                    offsets[slot] = offsets[donor.0];
                    is_live[donor.0] = false;
                    if offsets[slot].is_none() {
                        outside = outside - charged(donor.0) + charged(slot);
                    }
                } else if is_large(&origins[slot])
                    && !is_kept[slot]
                    && occupancy.count() < MAX_LIVE_TENSORS
                {
                    let offset = occupancy.take(len, Place::Lowest)?;
                    offsets[slot] = Some(offset as u32);
                    end = end.max(offset + len);
                } else {
                    outside = outside.checked_add(charged(slot))?;
                }
            }
            outside_bytes = outside_bytes.max(outside);
            for &Slot(slot) in touched.all() {
                if slots[slot].ends_at(index) && std::mem::take(&mut is_live[slot]) {
                    match offsets[slot] {
                        Some(offset) => occupancy.free(offset as usize),
                        None => outside -= charged(slot),
                    }
                }
            }
        }
        let untouched =
            (0..slots.len()).filter(|&slot| slots[slot].payer.is_some() && !is_live[slot]);
        let at_end = untouched.map(charged).fold(outside, u64::saturating_add);
        (end >= MIN_WORKSPACE_BYTES).then(|| Self {
            offsets,
            scratch_bytes,
            workspace_bytes: size_class(end),
            outside_bytes: outside_bytes.max(at_end),
        })
    }

    pub(super) fn offset(&self, slot: Slot) -> Option<usize> {
        self.offsets[slot.0].map(|offset| offset as usize)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.offsets)
    }
}

/// Rounds up, so that plans for similar shapes can use each other's pooled pages. From 2 MiB on, the
/// result is whole huge pages.
fn size_class(bytes: usize) -> usize {
    let power = bytes.next_power_of_two();
    bytes.next_multiple_of((power / 16).max(power.min(2 << 20)))
}
