//! Works out when each buffer is made and freed, and so the most memory that a program holds.

use std::sync::Arc;

use smallvec::SmallVec;
use tenside_core::backend::Backend;
use tenside_core::error::Result;
use tenside_core::kernel::{Graph, Kernel, Origin, Slot};
use tenside_core::tensor::Device;

use crate::devices::Devices;

/// Whose limit a result's storage counts against.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Payer {
    Caller,
    Server,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Life {
    /// The last kernel that touches the slot.
    pub(super) last_use: Option<usize>,
    /// Set for a slot that outlives the program.
    pub(super) payer: Option<Payer>,
}

impl Life {
    pub(super) fn ends_at(self, kernel: usize) -> bool {
        self.payer.is_none() && self.last_use == Some(kernel)
    }
}

/// What a program needs of one device.
pub(super) struct Part {
    pub(super) backend: Arc<dyn Backend>,
    /// The most that is held at one time: in all, and without the results that the server pays for.
    pub(super) peaks: [u64; 2],
    pub(super) server_bytes: u64,
}

pub(crate) struct Plan {
    pub(super) schedule: Arc<Schedule>,
    /// Indexed by [`Slot`].
    pub(super) origins: Vec<Origin>,
    /// How many steps there are, if their times are wanted.
    pub(crate) timed_steps: usize,
}

impl Plan {
    /// `results` are the slots that outlive the program.
    pub(crate) fn new(
        devices: &Devices,
        graph: Graph,
        results: impl IntoIterator<Item = (Slot, Payer)>,
    ) -> Result<Self> {
        let mut schedule = Schedule::new(devices, graph, results)?;
        Ok(Self {
            origins: std::mem::take(&mut schedule.graph.slots),
            schedule: Arc::new(schedule),
            timed_steps: 0,
        })
    }

    pub(crate) fn device_of(&self, slot: Slot) -> Device {
        self.schedule.graph.device_of(slot)
    }

    pub(crate) fn origin(&self, slot: Slot) -> &Origin {
        &self.origins[slot.0]
    }

    /// The most memory that the program's tensors and scratch space take at one time, summed over
    /// its devices.
    pub(crate) fn peak_bytes(&self) -> u64 {
        let peaks = self.schedule.devices.iter().map(|part| part.peaks[0]);
        peaks.fold(0, u64::saturating_add)
    }

    /// Roughly how many nanoseconds it takes on one CPU core.
    pub(crate) fn cost(&self) -> f64 {
        self.schedule.cost
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        let mut parts = self.schedule.devices.iter();
        parts.any(|part| part.backend.device() != Device::Cpu)
    }
}

/// The part of a plan that holds no tensor, and that no element of one has any say in.
pub(super) struct Schedule {
    pub(super) devices: SmallVec<[Part; 1]>,
    /// The plan has its slots.
    pub(super) graph: Graph,
    pub(super) lives: Vec<Life>,
    /// For each kernel, the input whose buffer its output takes over.
    pub(super) donors: Vec<Option<Slot>>,
    cost: f64,
}

impl Schedule {
    fn new(
        devices: &Devices,
        graph: Graph,
        results: impl IntoIterator<Item = (Slot, Payer)>,
    ) -> Result<Self> {
        let mut lives = vec![Life::default(); graph.slots.len()];
        for (slot, payer) in results {
            lives[slot.0].payer = lives[slot.0].payer.max(Some(payer));
        }
        for (index, kernel) in graph.kernels.iter().enumerate() {
            for operand in kernel.inputs().into_iter().chain(kernel.outputs()) {
                lives[operand.slot.0].last_use = Some(index);
            }
        }

        let mut plan = Self {
            devices: SmallVec::new(),
            donors: vec![None; graph.kernels.len()],
            cost: graph
                .kernels
                .iter()
                .map(|kernel| KERNEL_COST + kernel.cost())
                .sum(),
            graph,
            lives,
        };
        for slot in (0..plan.lives.len()).map(Slot) {
            let (life, device) = (plan.lives[slot.0], plan.graph.device_of(slot));
            if let Origin::Constant(bytes) = &plan.graph.slots[slot.0] {
                plan.cost += bytes.len() as f64 / 4.0;
            }
            if (life.last_use.is_some() || life.payer.is_some()) && plan.find(device).is_none() {
                let part = plan.follow(devices.open(device)?)?;
                plan.devices.push(part);
            }
        }
        Ok(plan)
    }

    /// Goes through the kernels, with an eye on one device.
    fn follow(&mut self, backend: Arc<dyn Backend>) -> Result<Part> {
        let (graph, lives, device) = (&self.graph, &self.lives, backend.device());
        let mut ledger = Ledger {
            graph,
            lives,
            device,
            live: vec![false; lives.len()],
            held: [0; 2],
            peaks: [0; 2],
        };
        for (index, kernel) in graph.kernels.iter().enumerate() {
            let (inputs, outputs, mut scratch) = (kernel.inputs(), kernel.outputs(), 0);
            inputs.iter().for_each(|input| ledger.make(input.slot));
            if graph.device_of(outputs[0].slot) == device && !matches!(kernel, Kernel::Transfer(_))
            {
                scratch = backend
                    .prepare(kernel)
                    .map_err(|error| graph.blame(index).apply(error))?;
                self.donors[index] = ledger
                    .donor(kernel, index)
                    .inspect(|&donor| ledger.free(donor));
            }
            outputs.iter().for_each(|output| ledger.make(output.slot));
            ledger.note_peak(scratch);
            let touched = inputs.iter().chain(&outputs).map(|operand| operand.slot);
            touched
                .filter(|slot| lives[slot.0].ends_at(index))
                .for_each(|slot| ledger.free(slot));
        }
        let results = (0..lives.len()).filter(|&slot| lives[slot].payer.is_some());
        results.for_each(|slot| ledger.make(Slot(slot)));
        ledger.note_peak(0);
        let clamp = |bytes: u128| u64::try_from(bytes).unwrap_or(u64::MAX);
        Ok(Part {
            backend,
            peaks: ledger.peaks.map(clamp),
            server_bytes: clamp(ledger.held[0] - ledger.held[1]),
        })
    }

    fn find(&self, device: Device) -> Option<usize> {
        self.devices
            .iter()
            .position(|part| part.backend.device() == device)
    }

    /// Which of `devices` has a slot that the program uses.
    pub(super) fn place(&self, slot: Slot) -> usize {
        self.find(self.graph.device_of(slot))
            .expect("the plan has every device in use")
    }
}

/// What it takes to start a kernel, in nanoseconds.
const KERNEL_COST: f64 = 500.0;

/// Follows what a run holds on one device, without doing it.
struct Ledger<'a> {
    graph: &'a Graph,
    lives: &'a [Life],
    device: Device,
    live: Vec<bool>,
    /// As in [`Part::peaks`].
    held: [u128; 2],
    peaks: [u128; 2],
}

impl Ledger<'_> {
    fn sizes(&self, slot: Slot) -> [u128; 2] {
        let size = self.graph.slots[slot.0].own_bytes() as u128;
        let size = if self.graph.device_of(slot) == self.device {
            size
        } else {
            0
        };
        [
            size,
            if self.lives[slot.0].payer == Some(Payer::Server) {
                0
            } else {
                size
            },
        ]
    }

    fn make(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.live[slot.0], true) {
            let sizes = self.sizes(slot);
            self.held = [0, 1].map(|nth| self.held[nth] + sizes[nth]);
        }
    }

    fn free(&mut self, slot: Slot) {
        if std::mem::replace(&mut self.live[slot.0], false) {
            let sizes = self.sizes(slot);
            self.held = [0, 1].map(|nth| self.held[nth] - sizes[nth]);
        }
    }

    fn note_peak(&mut self, scratch: usize) {
        self.peaks = [0, 1].map(|nth| self.peaks[nth].max(self.held[nth] + scratch as u128));
    }

    /// An input that dies here and lies exactly where the output would.
    fn donor(&self, kernel: &Kernel, index: usize) -> Option<Slot> {
        if !kernel.may_run_in_place() {
            return None;
        }
        let (inputs, output) = (kernel.inputs(), kernel.outputs()[0]);
        let size = self.graph.slots[output.slot.0].own_bytes();
        let may_give = |slot: Slot| {
            let mut views = inputs.iter().filter(|input| input.slot == slot);
            self.lives[slot.0].ends_at(index)
                && self.graph.slots[slot.0].own_bytes() == size
                && views.all(|input| {
                    input.dtype.is_plain()
                        && input.dtype.block_bytes() == output.dtype.block_bytes()
                        && input.layout.same_positions(&output.layout)
                })
        };
        let is_whole_and_new = output.dtype.is_plain()
            && output.dtype.bytes_for(output.count()) == size
            && !self.live[output.slot.0];
        let mut slots = inputs.iter().map(|input| input.slot);
        slots.find(|&slot| is_whole_and_new && may_give(slot))
    }
}
