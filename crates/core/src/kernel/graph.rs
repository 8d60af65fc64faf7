//! A program as kernels over numbered buffers, which is what ops lower to and the planner reads.

use std::sync::Arc;

use bytes::Bytes;

use super::{Convert, Kernel, Operand, Slot, Transfer};
use crate::error::{Error, Result, error};
use crate::tensor::{DType, Device, Layout, Shape, Storage, Tensor};

/// Where a slot's bytes come from.
#[derive(Clone)]
pub enum Origin {
    /// A tensor that exists already, and is never written.
    Resident(Arc<Storage>),
    /// Bytes from the request.
    Constant(Bytes),
    /// This many bytes, which kernels overwrite wholly.
    Computed(usize),
}

impl Origin {
    /// What the program must allocate for it.
    pub fn own_bytes(&self) -> usize {
        match self {
            Self::Resident(_) => 0,
            Self::Constant(bytes) => bytes.len(),
            Self::Computed(size) => *size,
        }
    }
}

/// The step and the op that a kernel serves, where it serves one.
#[derive(Clone, Copy, Default)]
pub struct Blame(Option<(usize, &'static str)>);

impl Blame {
    pub fn step(self) -> Option<usize> {
        self.0.map(|(step, _)| step)
    }

    pub fn apply(self, error: Error) -> Error {
        match self.0 {
            Some((step, op)) => error.context(format!("step {step} ({op})")),
            None => error,
        }
    }
}

#[derive(Default)]
pub struct Graph {
    /// Where new slots go.
    pub device: Device,
    /// Indexed by [`Slot`].
    pub slots: Vec<Origin>,
    pub kernels: Vec<Kernel>,
    /// Of each slot.
    devices: Vec<Device>,
    /// Of each kernel.
    pub(super) steps: Vec<Blame>,
}

impl Graph {
    /// Puts the kernels since the last such call down to a step, or to none.
    pub fn attribute(&mut self, step: Option<(usize, &'static str)>) {
        self.steps.resize(self.kernels.len(), Blame(step));
    }

    pub fn blame(&self, kernel: usize) -> Blame {
        self.steps.get(kernel).copied().unwrap_or_default()
    }

    pub fn device_of(&self, slot: Slot) -> Device {
        self.devices[slot.0]
    }

    /// Has the slots that `build` makes go to `device`.
    pub fn on<T>(&mut self, device: Device, build: impl FnOnce(&mut Self) -> T) -> T {
        let usual = std::mem::replace(&mut self.device, device);
        let built = build(self);
        self.device = usual;
        built
    }

    pub fn resident(&mut self, tensor: Tensor) -> Operand {
        self.on(tensor.storage.device(), |graph| {
            graph.add(
                Origin::Resident(tensor.storage),
                tensor.dtype,
                tensor.layout,
            )
        })
    }

    /// `bytes` has the size that the dtype and shape call for.
    pub fn constant(&mut self, dtype: DType, shape: Shape, bytes: Bytes) -> Operand {
        self.add(Origin::Constant(bytes), dtype, Layout::contiguous(shape))
    }

    /// A contiguous tensor for kernels to fill.
    pub fn output(&mut self, dtype: DType, shape: Shape) -> Result<Operand> {
        let origin = Origin::Computed(dtype.size_bytes(&shape)?);
        Ok(self.add(origin, dtype, Layout::contiguous(shape)))
    }

    fn add(&mut self, origin: Origin, dtype: DType, layout: Layout) -> Operand {
        let slot = Slot(self.slots.len());
        self.slots.push(origin);
        self.devices.push(self.device);
        Operand {
            slot,
            dtype,
            layout,
        }
    }

    /// Appends a kernel, unless it has nothing to write.
    pub fn emit(&mut self, kernel: impl Into<Kernel>) {
        let kernel = kernel.into();
        if kernel.outputs().iter().any(|out| out.layout.count() > 0) {
            self.kernels.push(kernel);
        }
    }

    /// Writes `input` to a view of the same shape, converting if its dtype differs.
    pub fn assign(&mut self, output: &Operand, input: &Operand) -> Result<()> {
        self.convert(output, input, false)
    }

    /// As [`Self::assign`], with `to_dtype`'s `saturate`.
    pub fn convert(&mut self, output: &Operand, input: &Operand, saturate: bool) -> Result<()> {
        if input.layout.count() == 0 {
            return Ok(());
        }
        let (mut input, mut output) = (input.clone(), output.clone());
        match (input.block_axis()?, output.block_axis()?) {
            (Some(from), Some(to)) if from != to => {
                return Err(error!(
                    InvalidShape,
                    "{} blocks cannot be rearranged; use to_dtype to make them plain first",
                    input.dtype
                ));
            }
            (Some(axis), _) | (_, Some(axis)) => {
                input.layout = input.layout.move_to_end(&[axis]);
                output.layout = output.layout.move_to_end(&[axis]);
            }
            (None, None) => {}
        }
        if input.dtype == output.dtype && input.dtype.block_len() > 1 {
            (input, output) = (input.bitcast(DType::U8)?, output.bitcast(DType::U8)?);
        }
        let device = self.device_of(output.slot);
        if output.dtype.block_len() > 1 && device != Device::Cpu {
            let plain = if input.dtype.block_len() > 1 {
                DType::F32
            } else {
                input.dtype
            };
            let plain = self.on(device, |graph| graph.cast(&input, plain))?;
            let plain = self.transfer(&plain, Device::Cpu)?;
            let blocks = self.on(Device::Cpu, |graph| graph.copy_as(&plain, output.dtype))?;
            let blocks = self.transfer(&blocks, device)?;
            return self.assign(&output, &blocks);
        }
        self.emit(Convert {
            input,
            output,
            saturate,
        });
        Ok(())
    }

    /// The input itself if it is on this device already.
    pub fn transfer(&mut self, input: &Operand, device: Device) -> Result<Operand> {
        let from = self.device_of(input.slot);
        if from == device {
            return Ok(input.clone());
        }
        // Blocks keep their axis, as in a transposed matrix of weights.
        let last = input.rank().saturating_sub(1);
        let turn = |x: &Operand, axis: Option<usize>| {
            axis.map_or(x.clone(), |axis| x.view(x.layout.swap(axis, last)))
        };
        let axis = input.block_axis()?;
        let input = self.on(from, |graph| graph.contiguous(&turn(input, axis)))?;
        let output = self.on(device, |graph| {
            graph.output(input.dtype, input.shape().clone())
        })?;
        let result = turn(&output, axis);
        self.emit(Transfer { input, output });
        Ok(result)
    }

    /// A contiguous copy in a slot of its own.
    pub fn copy_as(&mut self, input: &Operand, dtype: DType) -> Result<Operand> {
        let output = self.output(dtype, input.shape().clone())?;
        self.assign(&output, input)?;
        Ok(output)
    }

    /// The input itself if it has this dtype already.
    pub fn cast(&mut self, input: &Operand, dtype: DType) -> Result<Operand> {
        if input.dtype == dtype {
            return Ok(input.clone());
        }
        self.copy_as(input, dtype)
    }

    pub fn contiguous(&mut self, input: &Operand) -> Result<Operand> {
        if input.layout.is_contiguous() {
            return Ok(input.clone());
        }
        self.copy_as(input, input.dtype)
    }

    /// The same elements in a shape of the same count, copied only if strides cannot say it.
    pub fn reshape(&mut self, input: &Operand, shape: &Shape) -> Result<Operand> {
        if let Some(layout) = input.layout.reshape(shape) {
            return Ok(input.view(layout));
        }
        let copy = self.copy_as(input, input.dtype)?;
        Ok(copy.view(Layout::contiguous(shape.clone())))
    }
}
