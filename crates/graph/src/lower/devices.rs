//! Finds the device that each node's results belong to and the one that it runs on, and moves operands
//! between the two.
//!
//! A value crosses at most once in a plan. A light step that is not a model's goes to the GPU after
//! all if more of its operands' bytes lie there. A stage leaves a value on the side that later
//! reads it, so what a loop captures crosses once. If both sides read it, it crosses in each stage
//! that needs it.

use smallvec::SmallVec;
use tenside_core::error::{Result, ensure};
use tenside_core::tensor::{DType, Device};

use super::Lowerer;
use crate::graph::Node;
use crate::location::{Readers, Side};
use crate::ops::{Lowered, Op};
use crate::sides::for_each_read;
use crate::value::Value;

#[derive(Clone, Copy)]
pub(super) struct NodeDevices {
    /// Its results belong to this one.
    pub(super) owner: Device,
    /// That is the owner, or the CPU.
    pub(super) runs_on: Device,
}

/// Where a value that outlives a plan is left.
#[derive(Clone, Copy)]
pub(crate) enum Destination {
    /// On the device that it belongs to.
    Owner,
    Cpu,
    /// On the CPU if that takes no transfer.
    CpuIfThere,
    Unmoved,
}

impl From<Readers> for Destination {
    fn from(later: Readers) -> Self {
        match (later.on_cpu, later.on_gpu) {
            (true, false) => Self::Cpu,
            (false, true) => Self::Owner,
            _ => Self::Unmoved,
        }
    }
}

impl Lowerer<'_> {
    fn device_holding(&self, value: Value) -> Device {
        self.kernels.device_of(self.values[&value].operand.slot)
    }

    /// The device that a lowered value belongs to.
    pub(crate) fn owner_of(&self, value: Value) -> Device {
        let offloaded = self.offloaded.get(&value).copied();
        offloaded.unwrap_or_else(|| self.device_holding(value))
    }

    /// Whether it can be read on this device with no further transfer.
    fn is_on(&self, value: Value, device: Device) -> bool {
        self.values[&value].size.is_some()
            || self.device_holding(value) == device
            || self.copies.contains_key(&(value, device))
    }

    /// A plan copies a value to a device at most once. Strings stay where they are.
    fn on(&mut self, value: Value, device: Device) -> Result<Lowered> {
        let lowered = &self.values[&value];
        if self.device_holding(value) == device || lowered.operand.dtype == DType::String {
            return Ok(lowered.clone());
        }
        if let Some(size) = lowered.size {
            return Ok(self.kernels.on(device, |on| Lowered::size(on, size)));
        }
        if let Some(copy) = self.copies.get(&(value, device)) {
            return Ok(copy.clone().into());
        }
        let copy = self.kernels.transfer(&lowered.operand, device)?;
        self.copies.insert((value, device), copy.clone());
        Ok(copy.into())
    }

    /// Adds any transfer that it takes to have a lowered value there.
    pub(crate) fn bring(&mut self, value: Value, destination: Destination) -> Result<Lowered> {
        let device = match destination {
            Destination::Owner => self.owner_of(value),
            Destination::Cpu => Device::Cpu,
            Destination::CpuIfThere if self.is_on(value, Device::Cpu) => Device::Cpu,
            Destination::CpuIfThere | Destination::Unmoved => self.device_holding(value),
        };
        self.on(value, device)
    }

    pub(super) fn devices_for(
        &self,
        node: &Node,
        operands: &[(&str, Value)],
    ) -> Result<NodeDevices> {
        let both = |device| NodeDevices {
            owner: device,
            runs_on: device,
        };
        match &node.op {
            // It reads no element, and gives sizes that must not draw a new tensor to a GPU.
            Op::CheckSignature(_) => {
                return Ok(both(
                    node.location.model_device.unwrap_or(self.kernels.device),
                ));
            }
            Op::ToDevice(op) => return Ok(both(self.device_holding(op.input))),
            _ => {}
        }
        let mut reads_strings = false;
        let mut reads_bools = false;
        for_each_read(&node.op, |value| {
            let dtype = self.values[&value].operand.dtype;
            reads_strings |= dtype == DType::String;
            reads_bools |= dtype == DType::Bool;
        });
        let needs_cpu =
            reads_strings || node.location.side == Side::Cpu || node.op.needs_cpu(reads_bools);
        let owner = self.owner_for(node, operands, needs_cpu)?;
        if owner == Device::Cpu || node.op.gives_sizes(|x| self.values[&x].size.is_some()) {
            return Ok(both(owner));
        }
        let is_on_cpu = match &node.op {
            Op::ReadNumber(op) => self.is_on(op.input, Device::Cpu),
            op if node.location.side == Side::PrefersCpu && !needs_cpu => {
                self.bytes_to_move(op, Device::Cpu) <= self.bytes_to_move(op, owner)
            }
            _ => needs_cpu,
        };
        let runs_on = if is_on_cpu { Device::Cpu } else { owner };
        Ok(NodeDevices { owner, runs_on })
    }

    fn bytes_to_move(&self, op: &Op, device: Device) -> usize {
        let mut bytes = 0usize;
        for_each_read(op, |value| {
            if !self.is_on(value, device) {
                let x = &self.values[&value].operand;
                bytes = bytes.saturating_add(x.dtype.size_bytes(x.shape()).unwrap_or(usize::MAX));
            }
        });
        bytes
    }

    /// Results belong where the tensors of numbers that the op reads do. If it reads none, they belong to
    /// its model's device, or else where its `like` does, or else where its sizes do. An op that runs on the
    /// CPU in any case may also read tensors that belong there.
    fn owner_for(
        &self,
        node: &Node,
        operands: &[(&str, Value)],
        needs_cpu: bool,
    ) -> Result<Device> {
        let mut of_read = None;
        let mut of_read_on_cpu = None;
        let mut of_like = None;
        let mut of_size = None;
        for &(field, value) in operands {
            let lowered = &self.values[&value];
            let device = self.owner_of(value);
            if lowered.operand.dtype == DType::String {
                continue;
            } else if lowered.size.is_some() {
                of_size.get_or_insert(device);
            } else if field == "like" {
                of_like.get_or_insert(device);
            } else if needs_cpu && device == Device::Cpu {
                of_read_on_cpu = Some(device);
            } else {
                let (first, first_device) = *of_read.get_or_insert((value, device));
                ensure!(
                    device == first_device,
                    DeviceMismatch,
                    "{:?} is on {first_device} and {:?} on {device}; move one with to_device",
                    self.graph.name_of(first),
                    self.graph.name_of(value)
                );
            }
        }
        let of_read = of_read.map(|(_, device)| device).or(of_read_on_cpu);
        let device = of_read
            .or(node.location.model_device)
            .or(of_like)
            .or(of_size);
        Ok(device.unwrap_or(self.kernels.device))
    }

    /// Puts copies on the node's device in place of the operands that lie elsewhere. Gives those, for the
    /// caller to put back once the node is lowered.
    pub(super) fn swap_in_copies(
        &mut self,
        node: &Node,
        operands: &[(&str, Value)],
        devices: NodeDevices,
    ) -> Result<Vec<(Value, Lowered)>> {
        for &(_, value) in operands {
            // A size follows the tensors that it is used with.
            if self.values[&value].size.is_some() && self.device_holding(value) != devices.owner {
                let size = self.on(value, devices.owner)?;
                self.values.insert(value, size);
            }
        }
        let mut read = SmallVec::<[Value; 5]>::new();
        for_each_read(&node.op, |value| read.push(value));
        let mut originals = Vec::new();
        for value in read {
            if self.device_holding(value) != devices.runs_on {
                let copy = self.on(value, devices.runs_on)?;
                originals.extend(self.values.insert(value, copy).map(|own| (value, own)));
            }
        }
        Ok(originals)
    }
}
