//! Has the backends compile the kernels, and works out when each buffer is made and freed.

use std::sync::Arc;

use smallvec::SmallVec;
use tenside_core::backend::{Backend, Backends, Compiled, CompiledKernel};
use tenside_core::error::{Error, Result};
use tenside_core::kernel::{Epilogue, Kernel, Map, Operand, Slot};
use tenside_core::tensor::{DType, Device, Dims};

use super::delivery::Payer;
use super::ledger::{Held, KernelSlots, Ledger, SlotUse};
use super::placement::Placement;
use crate::allowance::Allowance;
use crate::kernels::{KernelGraph, Origin};

/// What it takes to start a kernel, in nanoseconds.
const KERNEL_COST: f64 = 500.0;
/// What it takes to copy a byte of a constant, in nanoseconds.
const CONSTANT_BYTE_COST: f64 = 0.25;

/// A larger workspace than the memory limit over this might not stay in the pool between runs.
const MAX_WORKSPACES_IN_LIMIT: u64 = 8;

/// The part of a plan that serves any run with the same dtypes, layouts and devices. It holds no
/// tensor.
pub(crate) struct Executable {
    pub(super) devices: SmallVec<[DeviceUse; 1]>,
    pub(super) kernels: Vec<CompiledKernel>,
    /// One for each kernel.
    pub(super) kernel_slots: Vec<KernelSlots>,
    pub(super) slots: Vec<SlotUse>,
    pub(super) placement: Option<Placement>,
    pub(super) cost: f64,
    pub(super) cost_per_string_byte: f64,
    /// The slots of strings that kernels read, and that exist before the run.
    pub(super) given_strings: Vec<Slot>,
}

/// What a run needs of one device.
pub(super) struct DeviceUse {
    device: Device,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) peak: Held<u64>,
    /// The first kernel during which the most is held.
    peak_kernel: Option<usize>,
    /// The size of the results that the server pays for.
    pub(super) server_bytes: u64,
}

impl Executable {
    pub(super) fn compile(
        backends: &dyn Backends,
        graph: KernelGraph,
        origins: &[Origin],
        results: impl IntoIterator<Item = (Slot, Payer)>,
        allowance: &mut Allowance,
    ) -> Result<Self> {
        let mut size_bytes = graph.size_bytes();
        let mut pay_for = |compiled: &Compiled| {
            size_bytes += compiled.heap_bytes;
            allowance.cover(size_bytes)
        };
        let unused = |&device| SlotUse {
            device,
            last_kernel: None,
            payer: None,
        };
        let mut slots: Vec<_> = graph.slot_devices.iter().map(unused).collect();
        for (slot, payer) in results {
            slots[slot.0].payer = slots[slot.0].payer.max(Some(payer));
        }
        let mut cost = 0.0;
        let mut cost_per_string_byte = 0.0;
        let mut given_strings = Vec::new();
        let mut kernel_slots = Vec::with_capacity(graph.kernels.len());
        for (index, (kernel, _)) in graph.kernels.iter().enumerate() {
            cost += KERNEL_COST + kernel.cost();
            cost_per_string_byte += kernel.cost_per_string_byte();
            let inputs = kernel.inputs();
            let outputs = kernel.outputs();
            kernel_slots.push(KernelSlots::new(&inputs, &outputs));
            for operand in inputs.iter().chain(&outputs) {
                if operand.dtype == DType::String
                    && matches!(
                        origins[operand.slot.0],
                        Origin::Resident(_) | Origin::Constant(_)
                    )
                {
                    given_strings.push(operand.slot);
                }
                slots[operand.slot.0].last_kernel = Some(index);
            }
        }
        let not_yet_compiled = |(kernel, provenance)| CompiledKernel {
            kernel,
            compiled: Compiled::default(),
            provenance,
        };
        let mut executable = Self {
            devices: SmallVec::new(),
            kernel_slots,
            kernels: graph.kernels.into_iter().map(not_yet_compiled).collect(),
            slots,
            placement: None,
            cost,
            cost_per_string_byte,
            given_strings,
        };
        for (index, origin) in origins.iter().enumerate() {
            let slot = executable.slots[index];
            if slot.last_kernel.is_none() && slot.payer.is_none() {
                continue;
            }
            if let Origin::Constant(bytes) = origin {
                executable.cost += bytes.len() as f64 * CONSTANT_BYTE_COST;
            }
            if executable.find_device(slot.device).is_none() {
                let device =
                    executable.compile_for(backends.open(slot.device)?, origins, &mut pay_for)?;
                executable.devices.push(device);
            }
        }
        if let [only] = &executable.devices[..] {
            let Self {
                kernels,
                kernel_slots,
                slots,
                ..
            } = &executable;
            let max_bytes = only.backend.budget().limit() / MAX_WORKSPACES_IN_LIMIT;
            executable.placement = Placement::new(kernels, kernel_slots, slots, origins, max_bytes);
        }
        Ok(executable)
    }

    /// Compiles one device's kernels, and follows its memory through the run.
    fn compile_for(
        &mut self,
        backend: Arc<dyn Backend>,
        origins: &[Origin],
        pay_for: &mut impl FnMut(&Compiled) -> Result<()>,
    ) -> Result<DeviceUse> {
        let device = backend.device();
        let slots = &self.slots;
        let mut ledger = Ledger::new(origins, slots, device);
        let mut peak_kernel = None;
        for (index, each) in self.kernels.iter_mut().enumerate() {
            let touched = &mut self.kernel_slots[index];
            (touched.inputs().iter()).for_each(|&slot| ledger.allocate(slot));
            let mut scratch_bytes = 0;
            let is_transfer = matches!(each.kernel, Kernel::Transfer(_));
            if slots[touched.outputs()[0].0].device == device && !is_transfer {
                let compiled = backend.compile(&each.kernel);
                each.compiled = compiled.map_err(|error| each.provenance.locate(error))?;
                pay_for(&each.compiled)?;
                scratch_bytes = each.compiled.scratch_bytes;
                touched.donor = ledger.donor(&each.kernel, index);
                if let Some(donor) = touched.donor {
                    ledger.free(donor);
                }
            }
            (touched.outputs().iter()).for_each(|&slot| ledger.allocate(slot));
            let peak_before = ledger.peak().total;
            ledger.note_peak(scratch_bytes);
            if ledger.peak().total > peak_before {
                peak_kernel = Some(index);
            }
            for &slot in touched.all() {
                if slots[slot.0].ends_at(index) {
                    ledger.free(slot);
                }
            }
        }
        let results = (0..slots.len()).filter(|&index| slots[index].payer.is_some());
        results.for_each(|index| ledger.allocate(Slot(index)));
        ledger.note_peak(0);
        Ok(DeviceUse {
            device,
            backend,
            peak: ledger.peak(),
            peak_kernel,
            server_bytes: ledger.server_bytes(),
        })
    }

    /// Names the step that needs the most of a device's memory, in the error that refuses it.
    #[cold]
    pub(super) fn locate_peak(&self, device: &DeviceUse, error: Error) -> Error {
        let provenance = device.peak_kernel.map(|at| &self.kernels[at].provenance);
        match provenance.filter(|x| x.step.is_some()) {
            Some(step) => step.locate(error.context("the run needs the most memory here")),
            None => error,
        }
    }

    fn find_device(&self, device: Device) -> Option<usize> {
        self.devices.iter().position(|each| each.device == device)
    }

    /// The index in `devices` of the one that holds a slot which the run uses.
    pub(super) fn device_index(&self, slot: Slot) -> usize {
        self.find_device(self.slots[slot.0].device)
            .expect("the plan has every device in use")
    }

    /// Roughly the memory that it holds.
    pub(crate) fn size_bytes(&self) -> usize {
        let of_layout = |operand: &&Operand| match operand.rank() {
            rank if rank <= Dims::new().inline_size() => 0,
            rank => 4 * rank * size_of::<usize>(),
        };
        let of_kernel = |CompiledKernel {
                             kernel, compiled, ..
                         }: &CompiledKernel| {
            let inputs = kernel.inputs();
            // A map keeps more than two inputs, and more than three nodes, on the heap.
            let of_map = |map: &Map| {
                usize::from(map.inputs.spilled()) * map.inputs.capacity() * size_of::<Operand>()
                    + usize::from(map.expr.spilled()) * 2 * size_of_val(&*map.expr)
            };
            let of_parts = match (kernel, kernel.epilogue()) {
                (Kernel::Map(map), _) => of_map(map),
                (Kernel::JoinStrings(join), _) => 2 * size_of_val(&*join.inputs),
                (_, Some(epilogue)) => {
                    size_of::<Epilogue>() + epilogue.map.as_ref().map_or(0, of_map)
                }
                _ => 0,
            };
            kernel.own_bytes()
                + of_parts
                + inputs
                    .iter()
                    .chain(&kernel.outputs())
                    .map(of_layout)
                    .sum::<usize>()
                + compiled.heap_bytes
        };
        size_of::<Self>()
            + self.kernels.capacity() * size_of::<CompiledKernel>()
            + self.kernels.iter().map(of_kernel).sum::<usize>()
            + size_of_val(&*self.kernel_slots)
            + (self.kernel_slots.iter().map(KernelSlots::heap_bytes)).sum::<usize>()
            + size_of_val(&*self.slots)
            + size_of_val(&*self.given_strings)
            + self.placement.as_ref().map_or(0, Placement::heap_bytes)
    }

    #[cfg(test)]
    pub(crate) fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.kernels.iter().map(|each| &each.kernel)
    }
}
