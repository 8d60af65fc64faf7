//! Runs a plan within the memory that it has reserved.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Payer, Plan};
use crate::backend::{Buffers, Cancel};
use crate::error::Result;
use crate::kernel::{Operand, Origin, Slot};
use crate::memory::{Budget, Buffer, Reservation};
use crate::tensor::{Storage, Tensor};

/// A plan with its memory.
pub(crate) struct Reserved {
    plan: Plan,
    of_caller: Reservation,
    of_server: Reservation,
}

/// The storage of the slots that outlive a program.
pub(crate) struct Results(Vec<Option<Arc<Storage>>>);

impl Results {
    /// `value` is a view of a slot that the plan was told to keep.
    pub(crate) fn tensor(&self, value: &Operand) -> Tensor {
        let storage = self.0[value.slot.0]
            .clone()
            .expect("the plan kept this slot");
        Tensor {
            storage,
            dtype: value.dtype,
            layout: value.layout.clone(),
        }
    }
}

impl Plan {
    pub(crate) fn reserve(self, caller: &Arc<Budget>, server: &Arc<Budget>) -> Result<Reserved> {
        Ok(Reserved {
            of_caller: caller.reserve(self.peaks[1])?,
            of_server: server.reserve(self.server_bytes)?,
            plan: self,
        })
    }

    /// Gives a slot its buffer, unless it has one or needs none.
    fn make(&self, buffers: &mut [Option<Buffer>], slot: Slot) -> Result<()> {
        let origin = &self.graph.slots[slot.0];
        if buffers[slot.0].is_none() && !matches!(origin, Origin::Resident(_)) {
            let buffer = buffers[slot.0].insert(self.backend.allocate(origin.own_bytes())?);
            if let Origin::Constant(bytes) = origin {
                self.backend.write(buffer, 0, bytes)?;
            }
        }
        Ok(())
    }

    fn run_kernel(
        &self,
        index: usize,
        buffers: &mut [Option<Buffer>],
        cancel: &Cancel,
    ) -> Result<()> {
        let (kernel, donor) = (&self.graph.kernels[index], self.donors[index]);
        let (inputs, outputs) = (kernel.inputs(), kernel.outputs());
        inputs
            .iter()
            .try_for_each(|input| self.make(buffers, input.slot))?;
        if let Some(donor) = donor {
            buffers.swap(donor.0, outputs[0].slot.0);
        }
        let mut written: SmallVec<[(Slot, Buffer); 2]> = SmallVec::new();
        for slot in outputs.iter().map(|output| output.slot) {
            self.make(buffers, slot)?;
            written.extend(buffers[slot.0].take().map(|buffer| (slot, buffer)));
        }
        let read = inputs
            .iter()
            .filter_map(|input| match &self.graph.slots[input.slot.0] {
                Origin::Resident(storage) => Some((input.slot, storage.buffer())),
                _ => Some((input.slot, buffers[input.slot.0].as_ref()?)),
            });
        let lent = written.iter_mut().map(|(slot, buffer)| (*slot, buffer));
        let lent = Buffers {
            inputs: read.collect(),
            outputs: lent.collect(),
            donor,
        };
        self.backend.run(kernel, lent, cancel)?;

        for (slot, buffer) in written {
            buffers[slot.0] = Some(buffer);
        }
        for Slot(slot) in inputs.iter().chain(&outputs).map(|operand| operand.slot) {
            if self.lives[slot].ends_at(index) {
                buffers[slot] = None;
            }
        }
        Ok(())
    }
}

impl Reserved {
    pub(crate) fn execute(mut self, cancel: &Cancel) -> Result<Results> {
        let plan = &self.plan;
        let mut buffers: Vec<Option<Buffer>> = plan.lives.iter().map(|_| None).collect();
        for index in 0..plan.graph.kernels.len() {
            cancel.check()?;
            let outcome = plan.run_kernel(index, &mut buffers, cancel);
            outcome.map_err(|error| plan.graph.blame(error, index))?;
        }
        let mut results = vec![None; buffers.len()];
        for (slot, life) in plan.lives.iter().enumerate() {
            let reservation = match life.payer {
                None => continue,
                Some(Payer::Caller) => &mut self.of_caller,
                Some(Payer::Server) => &mut self.of_server,
            };
            plan.make(&mut buffers, Slot(slot))?;
            results[slot] = match &plan.graph.slots[slot] {
                Origin::Resident(storage) => Some(storage.clone()),
                _ => buffers[slot].take().map(|buffer| {
                    let reservation = reservation.split_off(buffer.len() as u64);
                    Arc::new(Storage::new(plan.backend.device(), buffer, reservation))
                }),
            };
        }
        Ok(Results(results))
    }
}
