//! Runs a plan within the memory that it has reserved.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use smallvec::SmallVec;
use tenside_core::backend::{self, Buffers, Cancel, Queue, Read};
use tenside_core::error::Result;
use tenside_core::kernel::{Kernel, Operand, Origin, Slot, Transfer};
use tenside_core::memory::{Budget, Buffer, Reservation};
use tenside_core::tensor::{Device, Storage, Tensor};

use super::plan::Schedule;
use super::{Payer, Plan};

/// How much of a transfer is moved between looks at whether the call still stands.
const PIECE_BYTES: usize = 4 << 20;

/// A plan with its memory.
pub(crate) struct Reserved {
    plan: Plan,
    /// For each of the plan's devices, the caller's part and the server's.
    reservations: SmallVec<[[Reservation; 2]; 1]>,
}

pub(crate) struct Results {
    /// Of the slots that outlive the program.
    storage: Vec<Option<Arc<Storage>>>,
    /// In the order in which they were asked for.
    pub(crate) fetched: Vec<Bytes>,
    pub(crate) step_times: Vec<Duration>,
}

impl Results {
    /// `value` is a view of a slot that the plan was told to keep.
    pub(crate) fn tensor(&self, value: &Operand) -> Tensor {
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
    pub(crate) fn reserve(self, caller: &Arc<Budget>) -> Result<Reserved> {
        let reservations = self.schedule.devices.iter().map(|part| {
            let server = part.backend.budget();
            let callers_share = caller.on(server).reserve_pooled(part.peaks[1])?;
            let servers_share = server.reserve_pooled(part.server_bytes);
            let servers_share =
                servers_share.map_err(|error| error.while_holding(part.peaks[1]))?;
            Ok([callers_share, servers_share])
        });
        Ok(Reserved {
            reservations: reservations.collect::<Result<_>>()?,
            plan: self,
        })
    }
}

/// Where a contiguous view lies in its buffer.
fn bytes_of(value: &Operand) -> Range<usize> {
    let start = value.dtype.bytes_for(value.layout.offset());
    start..start + value.dtype.bytes_for(value.count())
}

struct Run<'p> {
    plan: &'p Schedule,
    origins: &'p [Origin],
    /// One for each of the plan's devices.
    queues: SmallVec<[Box<dyn Queue + 'p>; 1]>,
    buffers: Vec<Option<Buffer>>,
}

impl Run<'_> {
    /// Gives a slot its buffer, unless it has one or needs none.
    fn make(&mut self, slot: Slot) -> Result<()> {
        let (origin, queue) = (
            &self.origins[slot.0],
            &mut self.queues[self.plan.place(slot)],
        );
        if self.buffers[slot.0].is_none() && !matches!(origin, Origin::Resident(_)) {
            let buffer = self.buffers[slot.0].insert(queue.allocate(origin.own_bytes())?);
            if let Origin::Constant(bytes) = origin {
                queue.write(buffer, 0, bytes)?;
            }
        }
        Ok(())
    }

    fn kernel(&mut self, index: usize, cancel: &Cancel) -> Result<()> {
        let (plan, graph) = (self.plan, &self.plan.graph);
        let (kernel, donor, blame) = (
            &graph.kernels[index],
            plan.donors[index],
            graph.blame(index),
        );
        let (inputs, outputs) = (kernel.inputs(), kernel.outputs());
        let mut written: SmallVec<[(Slot, Buffer); 2]> = SmallVec::new();
        let mut make_all = || {
            inputs.iter().try_for_each(|input| self.make(input.slot))?;
            if let Some(donor) = donor {
                self.buffers.swap(donor.0, outputs[0].slot.0);
            }
            for slot in outputs.iter().map(|output| output.slot) {
                self.make(slot)?;
                written.extend(self.buffers[slot.0].take().map(|buffer| (slot, buffer)));
            }
            Ok(())
        };
        make_all().map_err(|error| blame.apply(error))?;
        let read = inputs
            .iter()
            .filter_map(|input| match &self.origins[input.slot.0] {
                Origin::Resident(storage) => Some((input.slot, storage.buffer())),
                _ => Some((input.slot, self.buffers[input.slot.0].as_ref()?)),
            });
        let lent = Buffers {
            inputs: read.collect(),
            outputs: written
                .iter_mut()
                .map(|(slot, buffer)| (*slot, buffer))
                .collect(),
            donor,
        };
        match kernel {
            Kernel::Transfer(moved) => transfer(plan, &mut self.queues, moved, lent, cancel)?,
            _ => self.queues[plan.place(outputs[0].slot)]
                .run(kernel, lent, cancel, blame)
                .map_err(|error| blame.apply(error))?,
        }

        for (slot, buffer) in written {
            self.buffers[slot.0] = Some(buffer);
        }
        for Slot(slot) in inputs.iter().chain(&outputs).map(|operand| operand.slot) {
            if plan.lives[slot].ends_at(index) {
                self.buffers[slot] = None;
            }
        }
        Ok(())
    }
}

/// From one GPU to another, the bytes pass through the host.
fn transfer(
    plan: &Schedule,
    queues: &mut [Box<dyn Queue + '_>],
    Transfer { input, output }: &Transfer,
    mut buffers: Buffers<'_>,
    cancel: &Cancel,
) -> Result<()> {
    let (buffer, target, range) = (
        buffers.inputs[0].1,
        &mut *buffers.outputs[0].1,
        bytes_of(input),
    );
    let ([from, to], mut stage) = ([input, output].map(|x| plan.place(x.slot)), Vec::new());
    for done in (0..range.len()).step_by(PIECE_BYTES) {
        cancel.check()?;
        let (offset, len) = (range.start + done, PIECE_BYTES.min(range.len() - done));
        match [input, output].map(|x| plan.graph.device_of(x.slot)) {
            [Device::Cpu, _] => queues[to].write(target, done, &buffer.bytes()[offset..][..len])?,
            [_, Device::Cpu] => {
                let into = &mut target.bytes_mut()[done..][..len];
                queues[from].finish(&mut [Read {
                    buffer,
                    offset,
                    into,
                }])?;
            }
            _ => {
                stage.resize(len, 0);
                queues[from].finish(&mut [Read {
                    buffer,
                    offset,
                    into: &mut stage,
                }])?;
                queues[to].write(target, done, &stage)?;
            }
        }
    }
    Ok(())
}

impl Reserved {
    /// `fetch` has contiguous views of slots that the plan was told to keep.
    pub(crate) fn execute(mut self, fetch: &[Operand], cancel: &Cancel) -> Result<Results> {
        let (plan, origins) = (&*self.plan.schedule, &self.plan.origins);
        let queues = plan.devices.iter().map(|part| part.backend.queue());
        let mut run = Run {
            plan,
            origins,
            queues: queues.collect::<Result<_>>()?,
            buffers: plan.lives.iter().map(|_| None).collect(),
        };
        let mut step_times = vec![Duration::ZERO; self.plan.timed_steps];
        for index in 0..plan.graph.kernels.len() {
            cancel.check()?;
            let time = plan
                .graph
                .blame(index)
                .step()
                .and_then(|step| step_times.get_mut(step));
            let timing = time.map(|time| (time, Instant::now()));
            run.kernel(index, cancel)?;
            if let Some((time, start)) = timing {
                run.queues
                    .iter_mut()
                    .try_for_each(|queue| queue.finish(&mut []))?;
                *time += start.elapsed();
            }
        }

        let mut results = Results {
            storage: vec![None; plan.lives.len()],
            fetched: vec![Bytes::new(); fetch.len()],
            step_times,
        };
        for (slot, life) in plan.lives.iter().enumerate() {
            let Some(payer) = life.payer else { continue };
            run.make(Slot(slot))?;
            let reservation =
                &mut self.reservations[plan.place(Slot(slot))][usize::from(payer == Payer::Server)];
            results.storage[slot] = match &origins[slot] {
                Origin::Resident(storage) => Some(storage.clone()),
                _ => run.buffers[slot].take().map(|buffer| {
                    let reservation = reservation.split_off(buffer.len() as u64);
                    Arc::new(Storage::new(
                        plan.graph.device_of(Slot(slot)),
                        buffer,
                        reservation,
                    ))
                }),
            };
        }
        for (place, queue) in run.queues.iter_mut().enumerate() {
            let here = || (0..fetch.len()).filter(|&nth| plan.place(fetch[nth].slot) == place);
            let parts = here().map(|nth| (results.storage_of(&fetch[nth]), bytes_of(&fetch[nth])));
            let fetched = backend::fetch(&mut **queue, &parts.collect::<Vec<_>>())?;
            here()
                .zip(fetched)
                .for_each(|(nth, bytes)| results.fetched[nth] = bytes);
        }
        Ok(results)
    }
}
