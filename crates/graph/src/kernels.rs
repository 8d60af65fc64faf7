//! Kernels over numbered buffers. Ops are lowered to these, and a plan is made from them.

use std::sync::Arc;

use bytes::Bytes;
use tenside_core::error::{Result, error};
use tenside_core::kernel::{Convert, JoinStrings, Kernel, Operand, Provenance, Slot, Transfer};
use tenside_core::tensor::{DType, Device, Layout, Shape, Storage, Tensor};

use crate::allowance::Allowance;

/// Roughly what a kernel and a slot take, here and in a plan.
const KERNEL_BYTES: usize = 704;
const SLOT_BYTES: usize = 96;

/// Where a slot's bytes come from.
#[derive(Clone)]
pub enum Origin {
    /// A tensor that exists already, and is never written.
    Resident(Arc<Storage>),
    /// Bytes from the request or the program, which are copied to a buffer on each run.
    Constant(Bytes),
    /// This many bytes, which kernels overwrite wholly.
    Computed(usize),
    /// Strings, whose size is known only to the kernel that makes their storage.
    Strings,
}

impl Origin {
    /// What the program must allocate for it.
    pub fn own_bytes(&self) -> usize {
        match self {
            Self::Resident(_) | Self::Strings => 0,
            Self::Constant(bytes) => bytes.len(),
            Self::Computed(size) => *size,
        }
    }
}

/// The cosines and sines that a `rope` has computed, which each later one of a model can share.
pub(crate) struct RopeTables {
    pub(crate) angles: RopeAngles,
    pub(crate) cos: Operand,
    pub(crate) sin: Operand,
}

/// All that [`RopeTables`] depend on.
#[derive(PartialEq)]
pub(crate) struct RopeAngles {
    pub(crate) positions: (Slot, DType, Layout),
    pub(crate) frequencies: Option<(Slot, DType, Layout)>,
    pub(crate) base: Option<f64>,
    pub(crate) size: usize,
    pub(crate) dtype: DType,
}

#[derive(Default)]
pub struct KernelGraph {
    /// Where new slots go.
    pub(crate) device: Device,
    /// Indexed by [`Slot`].
    pub(crate) slots: Vec<Origin>,
    /// The device that holds each slot.
    pub(crate) slot_devices: Vec<Device>,
    /// The slots that pass their order of axes on to results, in ascending order.
    pub(crate) ordered_slots: Vec<usize>,
    /// In the order in which they run.
    pub(crate) kernels: Vec<(Kernel, Provenance)>,
    /// The latest few.
    pub(crate) rope_tables: Vec<RopeTables>,
    pub(crate) allowance: Allowance,
}

impl KernelGraph {
    /// New slots go to `device`.
    pub fn new(device: Device) -> Self {
        Self {
            device,
            ..Self::default()
        }
    }

    /// Pays for the kernels so far, and for this many more.
    pub(crate) fn cover(&mut self, more_kernels: usize) -> Result<()> {
        self.allowance
            .cover(self.size_bytes() + more_kernels * KERNEL_BYTES)
    }

    /// Roughly the memory that it holds, and that its plan will.
    pub(crate) fn size_bytes(&self) -> usize {
        self.kernels.len() * KERNEL_BYTES + self.slot_devices.len() * SLOT_BYTES
    }

    /// Drops the kernels that no result depends on. Those that check indices stay, since one that is
    /// out of range fails the run even where no element is picked.
    pub(crate) fn remove_dead_kernels(&mut self, results: impl Iterator<Item = Slot>) {
        let mut is_needed = vec![false; self.slots.len()];
        results.for_each(|slot| is_needed[slot.0] = true);
        self.kernels.reverse();
        self.kernels.retain(|(kernel, _)| {
            let is_live = matches!(
                kernel,
                Kernel::Gather(_) | Kernel::Scatter(_) | Kernel::EmbeddingBag(_)
            ) || kernel.outputs().iter().any(|x| is_needed[x.slot.0]);
            if is_live {
                for operand in kernel.inputs().into_iter().chain(kernel.outputs()) {
                    is_needed[operand.slot.0] = true;
                }
            }
            is_live
        });
        self.kernels.reverse();
    }

    /// Whether a view is all of its slot, in order, and the slot is not an existing tensor.
    pub(crate) fn is_whole_slot(&self, view: &Operand) -> bool {
        view.layout.is_contiguous()
            && view.layout.offset() == 0
            && view.dtype.bytes_for(view.count()) == self.slots[view.slot.0].own_bytes()
    }

    pub fn device_of(&self, slot: Slot) -> Device {
        self.slot_devices[slot.0]
    }

    /// Puts the slots that `build` makes on `device`.
    pub fn on<T>(&mut self, device: Device, build: impl FnOnce(&mut Self) -> T) -> T {
        let usual = std::mem::replace(&mut self.device, device);
        let built = build(self);
        self.device = usual;
        built
    }

    pub fn resident(&mut self, tensor: Tensor) -> Operand {
        self.on(tensor.storage.device(), |kernels| {
            kernels.add(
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

    /// A contiguous tensor of strings, on the CPU, for one kernel to make.
    pub(crate) fn strings_output(&mut self, shape: Shape) -> Operand {
        let origin = match shape.count() {
            0 => Origin::Computed(0),
            _ => Origin::Strings,
        };
        self.on(Device::Cpu, |kernels| {
            kernels.add(origin, DType::String, Layout::contiguous(shape))
        })
    }

    /// Copies strings to a new tensor, in which they follow each other along `axis`. With no axis,
    /// there is one part.
    pub(crate) fn join_strings(
        &mut self,
        parts: &[Operand],
        shape: Shape,
        axis: Option<usize>,
    ) -> Operand {
        let output = self.strings_output(shape);
        let mut end = 0;
        let place_of = |part: &Operand| match axis {
            Some(axis) => {
                let len = part.shape()[axis];
                end += len;
                output.layout.narrow(axis, end - len, len)
            }
            None => output.layout.clone(),
        };
        self.emit(JoinStrings {
            inputs: parts.into(),
            places: parts.iter().map(place_of).collect(),
            output: output.clone(),
        });
        output
    }

    fn add(&mut self, origin: Origin, dtype: DType, layout: Layout) -> Operand {
        let slot = Slot(self.slots.len());
        self.slots.push(origin);
        self.slot_devices.push(self.device);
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
            self.kernels.push((kernel, Provenance::default()));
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
        let mut input = input.clone();
        let mut output = output.clone();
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
            let plain = self.on(device, |kernels| kernels.cast(&input, plain))?;
            let plain = self.transfer(&plain, Device::Cpu)?;
            let blocks = self.on(Device::Cpu, |kernels| kernels.copy_as(&plain, output.dtype))?;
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
        let input = self.on(from, |kernels| kernels.contiguous(&turn(input, axis)))?;
        let output = self.on(device, |kernels| {
            kernels.output(input.dtype, input.shape().clone())
        })?;
        let result = turn(&output, axis);
        self.emit(Transfer { input, output });
        Ok(result)
    }

    /// A contiguous copy in a slot of its own.
    pub fn copy_as(&mut self, input: &Operand, dtype: DType) -> Result<Operand> {
        if [input.dtype, dtype] == [DType::String; 2] {
            let only_part = std::slice::from_ref(input);
            return Ok(self.join_strings(only_part, input.shape().clone(), None));
        }
        let output = self.output(dtype, input.shape().clone())?;
        self.assign(&output, input)?;
        Ok(output)
    }

    /// The input itself if it is all of a new slot, or else a copy on its device.
    pub(crate) fn alone_in_slot(&mut self, input: &Operand) -> Result<Operand> {
        if self.is_whole_slot(input) {
            return Ok(input.clone());
        }
        self.on(self.device_of(input.slot), |kernels| {
            kernels.copy_as(input, input.dtype)
        })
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

    /// The same elements in a shape of the same count, copied only if strides cannot express it.
    pub fn reshape(&mut self, input: &Operand, shape: &Shape) -> Result<Operand> {
        if let Some(layout) = input.layout.reshape(shape) {
            return Ok(input.view(layout));
        }
        let copy = self.copy_as(input, input.dtype)?;
        Ok(copy.view(Layout::contiguous(shape.clone())))
    }
}
