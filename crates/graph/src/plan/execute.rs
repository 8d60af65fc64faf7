//! Runs a plan within the memory that it has reserved.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use smallvec::SmallVec;
use tenside_core::backend::{self, Buffers, Cancel, Queue, Read, UnplannedMemory};
use tenside_core::error::Result;
use tenside_core::kernel::{Kernel, Operand, Slot, Transfer};
use tenside_core::memory::{Budget, Buffer, Place, Reservation, Workspace};
use tenside_core::tensor::{DType, Device, Storage, Tensor};

use super::delivery::Payer;
use super::executable::Executable;
use super::finite::FiniteCheck;
use super::placement::Placement;
use super::profile::Profile;
use super::{Plan, Watch};
use crate::kernels::Origin;

/// How much of a transfer is moved between checks for a cancel.
const TRANSFER_PIECE_BYTES: usize = 4 << 20;

/// A plan with its memory.
pub struct Reserved {
    plan: Plan,
    /// One for each of the plan's devices.
    shares: SmallVec<[Shares; 1]>,
    has_lasting_results: bool,
}

/// What is reserved on one device, by who pays for it.
struct Shares {
    caller: Reservation,
    server: Reservation,
}

pub struct Results {
    /// The storage of each slot that outlives the run.
    storage: Vec<Option<Arc<Storage>>>,
    /// In the order in which they were asked for.
    pub fetched: Vec<Bytes>,
    /// For a timed run, the index of each kernel's step, and how long the kernel took.
    pub kernel_times: Vec<(usize, Duration)>,
    /// Is set for a profiled run.
    pub profile: Option<Box<Profile>>,
}

impl Results {
    /// `value` is a view of a slot that the plan was told to keep.
    pub fn tensor(&self, value: &Operand) -> Tensor {
        Tensor {
            storage: self.storage_of(value).clone(),
            dtype: value.dtype,
            layout: value.layout.clone(),
        }
    }

    fn storage_of(&self, value: &Operand) -> &Arc<Storage> {
        self.storage[value.slot.0]
            .as_ref()
            .expect("the plan kept this slot")
    }
}

impl Plan {
    pub fn reserve(self, caller: &Arc<Budget>) -> Result<Reserved> {
        let shares = self.executable.devices.iter().map(|device| {
            let server = device.backend.budget();
            let by_caller = device.peak.by_caller;
            let at_peak = |error| self.executable.locate_peak(device, error);
            Ok(Shares {
                caller: (caller.on_device(server).reserve_pooled(by_caller)).map_err(at_peak)?,
                server: (server.reserve_pooled(device.server_bytes))
                    .map_err(|error| at_peak(error.while_holding(by_caller)))?,
            })
        });
        Ok(Reserved {
            shares: shares.collect::<Result<_>>()?,
            plan: self,
            has_lasting_results: true,
        })
    }
}

/// Where a contiguous view lies in its buffer.
fn bytes_of(value: &Operand) -> Range<usize> {
    let start = value.dtype.bytes_for(value.layout.offset());
    start..start + value.dtype.bytes_for(value.count())
}

/// A run that is under way.
struct Execution<'p> {
    executable: &'p Executable,
    /// A slot of strings becomes resident once its kernel has run.
    origins: &'p mut [Origin],
    /// One for each of the plan's devices.
    shares: &'p mut [Shares],
    /// One for each of the plan's devices.
    queues: SmallVec<[Box<dyn Queue + 'p>; 1]>,
    /// Indexed by [`Slot`].
    buffers: Vec<Option<Buffer>>,
    workspaces: Option<Workspaces<'p>>,
}

/// The memory that a run's temporary tensors and scratch space share.
struct Workspaces<'p> {
    placement: &'p Placement,
    whole: Arc<Workspace>,
    scratch: Arc<Workspace>,
}

impl<'p> Workspaces<'p> {
    fn new(placement: &'p Placement, queue: &mut dyn Queue) -> Result<Self> {
        let whole = queue.allocate(placement.workspace_bytes)?.into_workspace();
        let scratch = Buffer::part_of(&whole, placement.scratch_bytes, Place::At(0));
        Ok(Self {
            placement,
            scratch: scratch.expect("scratch space comes first").into_workspace(),
            whole,
        })
    }

    /// `None` for a slot that gets a buffer of its own.
    fn buffer(&self, slot: Slot, len: usize) -> Option<Buffer> {
        let place = Place::At(self.placement.offset(slot)?);
        Some(Buffer::part_of(&self.whole, len, place).expect("the plan keeps a slot's place free"))
    }
}

impl Execution<'_> {
    /// Gives a slot its buffer, unless it has one or needs none.
    fn allocate(&mut self, slot: Slot) -> Result<()> {
        let origin = &self.origins[slot.0];
        if self.buffers[slot.0].is_none()
            && !matches!(origin, Origin::Resident(_) | Origin::Strings)
        {
            let queue = &mut self.queues[self.executable.device_index(slot)];
            let len = origin.own_bytes();
            let placed = self
                .workspaces
                .as_ref()
                .and_then(|all| all.buffer(slot, len));
            let buffer =
                self.buffers[slot.0].insert(placed.map_or_else(|| queue.allocate(len), Ok)?);
            if let Origin::Constant(bytes) = origin {
                queue.write(buffer, 0, bytes)?;
            }
        }
        Ok(())
    }

    fn run_kernel(&mut self, index: usize, cancel: &Cancel) -> Result<()> {
        let executable = self.executable;
        let compiled = &executable.kernels[index];
        let touched = &executable.kernel_slots[index];
        let donor = touched.donor;
        let first_output = touched.outputs()[0];
        let locate = |error| compiled.provenance.locate(error);

        for &slot in touched.inputs() {
            self.allocate(slot).map_err(locate)?;
        }
        if let Some(donor) = donor {
            self.buffers.swap(donor.0, first_output.0);
        }
        let mut written: SmallVec<[(Slot, Buffer); 2]> = SmallVec::new();
        for &slot in touched.outputs() {
            self.allocate(slot).map_err(locate)?;
            written.extend(self.buffers[slot.0].take().map(|buffer| (slot, buffer)));
        }
        let unplanned = (touched.has_strings).then(|| self.unplanned_memory(first_output));
        let read = (touched.inputs().iter()).filter_map(|&slot| match &self.origins[slot.0] {
            Origin::Resident(storage) => Some((slot, storage.buffer())),
            _ => Some((slot, self.buffers[slot.0].as_ref()?)),
        });
        let buffers = Buffers {
            inputs: read.collect(),
            outputs: written
                .iter_mut()
                .map(|(slot, buffer)| (*slot, buffer))
                .collect(),
            donor,
            scratch: self.workspaces.as_ref().map(|all| &all.scratch),
            unplanned: unplanned.as_ref(),
        };
        match &compiled.kernel {
            Kernel::Transfer(moved) => {
                transfer(executable, &mut self.queues, moved, buffers, cancel)?;
            }
            _ => self.queues[executable.device_index(first_output)]
                .run(compiled, buffers, cancel)
                .map_err(locate)?,
        }

        for (slot, buffer) in written {
            self.buffers[slot.0] = Some(buffer);
        }
        if let Some(strings) = unplanned.and_then(|memory| memory.strings.into_inner()) {
            self.origins[first_output.0] = Origin::Resident(Arc::new(strings));
        }
        let has_ended = |slot: Slot| executable.slots[slot.0].ends_at(index);
        for &slot in touched.all() {
            if has_ended(slot) {
                self.buffers[slot.0] = None;
            }
        }
        if touched.has_strings {
            let kernel = &compiled.kernel;
            for operand in kernel.inputs().into_iter().chain(kernel.outputs()) {
                if operand.dtype == DType::String && has_ended(operand.slot) {
                    self.origins[operand.slot.0] = Origin::Strings;
                }
            }
        }
        Ok(())
    }

    /// `output` is the kernel's first, which is the one that may have strings.
    fn unplanned_memory(&self, output: Slot) -> UnplannedMemory {
        let shares = &self.shares[self.executable.device_index(output)];
        let payer = match self.executable.slots[output.0].payer {
            Some(Payer::Server) => &shares.server,
            _ => &shares.caller,
        };
        UnplannedMemory {
            budget: shares.caller.budget().clone(),
            strings_budget: payer.budget().clone(),
            strings: OnceLock::new(),
        }
    }

    /// Runs every kernel. If they are timed, it gives the start and the length of each.
    fn run_kernels(&mut self, watch: &Watch, cancel: &Cancel) -> Result<Vec<(Instant, Duration)>> {
        let mut times = Vec::new();
        for index in 0..self.executable.kernels.len() {
            cancel.check()?;
            for queue in &self.queues {
                queue.expect(&self.executable.kernels[index..]);
            }
            let start = matches!(watch, Watch::StepTimes | Watch::Profile).then(Instant::now);
            self.run_kernel(index, cancel)?;
            if let Some(start) = start {
                for queue in &mut self.queues {
                    queue.finish(&mut [])?;
                }
                times.push((start, start.elapsed()));
            }
            if let Watch::Finite(checks) = watch {
                self.check_finite(checks, index + 1)?;
            }
        }
        Ok(times)
    }

    /// Makes the checks that are due once this many kernels have run.
    fn check_finite(&mut self, checks: &[FiniteCheck], kernel_count: usize) -> Result<()> {
        let later = &checks[checks.partition_point(|x| x.kernel_count < kernel_count)..];
        for check in later.iter().take_while(|x| x.kernel_count == kernel_count) {
            check.judge(&mut |magnitude| self.read_float(magnitude))?;
        }
        Ok(())
    }

    /// `number` is one f32 or f64, which a kernel has written to a slot that outlives the run.
    fn read_float(&mut self, number: &Operand) -> Result<f64> {
        let buffer = self.buffers[number.slot.0].as_ref();
        let buffer = buffer.expect("the plan keeps this slot");
        let range = bytes_of(number);
        let mut bytes = [0; size_of::<f64>()];
        let into = &mut bytes[..range.len()];
        if self.executable.slots[number.slot.0].device == Device::Cpu {
            into.copy_from_slice(&buffer.bytes()[range]);
        } else {
            let read = Read {
                buffer,
                offset: range.start,
                into,
            };
            self.queues[self.executable.device_index(number.slot)].finish(&mut [read])?;
        }
        Ok(match number.dtype {
            DType::F64 => f64::from_le_bytes(bytes),
            _ => bytemuck::pod_read_unaligned::<f32>(&bytes[..size_of::<f32>()]).into(),
        })
    }
}

/// From one GPU to another, the bytes pass through the host.
fn transfer(
    executable: &Executable,
    queues: &mut [Box<dyn Queue + '_>],
    Transfer { input, output }: &Transfer,
    mut buffers: Buffers<'_>,
    cancel: &Cancel,
) -> Result<()> {
    let buffer = buffers.inputs[0].1;
    let target = &mut *buffers.outputs[0].1;
    let range = bytes_of(input);
    let [from, to] = [input, output].map(|x| executable.device_index(x.slot));
    let mut on_host = Vec::new();
    for done in (0..range.len()).step_by(TRANSFER_PIECE_BYTES) {
        cancel.check()?;
        let offset = range.start + done;
        let len = TRANSFER_PIECE_BYTES.min(range.len() - done);
        let mut read = |into: &mut [u8]| {
            let piece = Read {
                buffer,
                offset,
                into,
            };
            queues[from].finish(&mut [piece])
        };
        match [input, output].map(|x| executable.slots[x.slot.0].device) {
            [Device::Cpu, _] => queues[to].write(target, done, &buffer.bytes()[offset..][..len])?,
            [_, Device::Cpu] => read(&mut target.bytes_mut()[done..][..len])?,
            _ => {
                on_host.resize(len, 0);
                read(&mut on_host)?;
                queues[to].write(target, done, &on_host)?;
            }
        }
    }
    Ok(())
}

/// A workspace has gaps, so it takes somewhat more than the plan's peak. A run that cannot have the
/// difference does without one.
fn reserve_workspace<'p>(
    executable: &'p Executable,
    shares: &[Shares],
) -> Option<(&'p Placement, Reservation)> {
    let placement = executable.placement.as_ref()?;
    let reserved = &shares[0].caller;
    let needed = (placement.outside_bytes).saturating_add(placement.workspace_bytes as u64);
    let more = needed.saturating_sub(reserved.bytes());
    Some((placement, reserved.budget().reserve_pooled_if_free(more)?))
}

impl Reserved {
    /// Until they get a name, the results will count as memory that their call is about to free.
    pub fn with_temporary_results(self) -> Self {
        Self {
            has_lasting_results: false,
            ..self
        }
    }

    /// `fetch` has views of slots that the plan was told to keep. All but those of strings are contiguous.
    pub fn execute(self, fetch: &[Operand], cancel: &Cancel) -> Result<Results> {
        let mut devices = self.plan.executable.devices.iter().zip(&self.shares);
        let on_cpu = devices.find(|(each, _)| each.backend.device() == Device::Cpu);
        let budget = on_cpu.map(|(_, shares)| shares.caller.budget().clone());
        self.run(fetch, cancel).map_err(|error| match budget {
            Some(budget) => budget.recount_refusal(error),
            None => error,
        })
    }

    fn run(mut self, fetch: &[Operand], cancel: &Cancel) -> Result<Results> {
        let executable = &*self.plan.executable;
        let origins = &mut self.plan.origins;
        let queues = executable.devices.iter().map(|each| each.backend.queue());
        let mut queues: SmallVec<[Box<dyn Queue + '_>; 1]> = queues.collect::<Result<_>>()?;
        let placement = reserve_workspace(executable, &self.shares);
        let workspaces = placement
            .as_ref()
            .map(|(placement, _)| Workspaces::new(placement, &mut *queues[0]));
        let mut execution = Execution {
            workspaces: workspaces.transpose()?,
            buffers: origins.iter().map(|_| None).collect(),
            executable,
            origins,
            shares: &mut self.shares,
            queues,
        };
        let times = execution.run_kernels(&self.plan.watch, cancel)?;
        let mut results = Results {
            kernel_times: Vec::new(),
            profile: None,
            storage: vec![None; executable.slots.len()],
            fetched: vec![Bytes::new(); fetch.len()],
        };
        match self.plan.watch {
            Watch::StepTimes => {
                for (kernel, (_, time)) in executable.kernels.iter().zip(times) {
                    let step = kernel.provenance.outermost_step();
                    results.kernel_times.extend(step.map(|step| (step, time)));
                }
            }
            Watch::Profile => {
                let executable = self.plan.executable.clone();
                results.profile = Some(Box::new(Profile { executable, times }));
            }
            Watch::Nothing | Watch::Finite(_) => {}
        }
        for (index, slot) in executable.slots.iter().enumerate() {
            let Some(payer) = slot.payer else { continue };
            execution.allocate(Slot(index))?;
            let shares = &mut execution.shares[executable.device_index(Slot(index))];
            let share = match payer {
                Payer::Caller => &mut shares.caller,
                Payer::Server => &mut shares.server,
            };
            results.storage[index] = match &execution.origins[index] {
                Origin::Resident(storage) => Some(storage.clone()),
                _ => execution.buffers[index].take().map(|buffer| {
                    let reservation = share.split_off(buffer.len() as u64);
                    Arc::new(match self.has_lasting_results {
                        true => Storage::new(slot.device, buffer, reservation),
                        false => Storage::unnamed(slot.device, buffer, reservation),
                    })
                }),
            };
        }
        for (device, queue) in execution.queues.iter_mut().enumerate() {
            let is_here = |nth: &usize| executable.device_index(fetch[*nth].slot) == device;
            let here = || (0..fetch.len()).filter(is_here);
            let parts = here().map(|nth| {
                let storage = results.storage_of(&fetch[nth]);
                match fetch[nth].dtype {
                    DType::String => (storage, 0..storage.buffer().len()),
                    _ => (storage, bytes_of(&fetch[nth])),
                }
            });
            let fetched = backend::fetch(&mut **queue, &parts.collect::<Vec<_>>())?;
            for (nth, bytes) in here().zip(fetched) {
                results.fetched[nth] = bytes;
            }
        }
        Ok(results)
    }
}
