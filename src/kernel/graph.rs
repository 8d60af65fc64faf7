//! A program as kernels over numbered buffers, which is what ops lower to and the planner reads.

use std::sync::Arc;

use bytes::Bytes;

use super::{Convert, Kernel, Operand, Slot};
use crate::error::{Error, Result, error};
use crate::tensor::{DType, Layout, Shape, Storage, Tensor};

/// Where a slot's bytes come from.
pub(crate) enum Origin {
    /// A tensor that exists already, and is never written.
    Resident(Arc<Storage>),
    /// Bytes from the request.
    Constant(Bytes),
    /// This many bytes, which kernels overwrite wholly.
    Computed(usize),
}

impl Origin {
    /// What the program must allocate for it.
    pub(crate) fn own_bytes(&self) -> usize {
        match self {
            Self::Resident(_) => 0,
            Self::Constant(bytes) => bytes.len(),
            Self::Computed(size) => *size,
        }
    }
}

#[derive(Default)]
pub(crate) struct Graph {
    /// Indexed by [`Slot`].
    pub(crate) slots: Vec<Origin>,
    pub(crate) kernels: Vec<Kernel>,
    /// The step and the op that each kernel serves, where it serves one.
    steps: Vec<Option<(usize, &'static str)>>,
}

impl Graph {
    /// Puts the kernels since the last such call down to a step, or to none.
    pub(crate) fn attribute(&mut self, step: Option<(usize, &'static str)>) {
        self.steps.resize(self.kernels.len(), step);
    }

    /// Names the step in an error from one of its kernels.
    pub(crate) fn blame(&self, error: Error, kernel: usize) -> Error {
        match self.steps.get(kernel) {
            Some(Some((step, op))) => error.context(format!("step {step} ({op})")),
            _ => error,
        }
    }

    pub(crate) fn resident(&mut self, tensor: Tensor) -> Operand {
        let origin = Origin::Resident(tensor.storage);
        self.add(origin, tensor.dtype, tensor.layout)
    }

    /// `bytes` has the size that the dtype and shape call for.
    pub(crate) fn constant(&mut self, dtype: DType, shape: Shape, bytes: Bytes) -> Operand {
        self.add(Origin::Constant(bytes), dtype, Layout::contiguous(shape))
    }

    /// A contiguous tensor for kernels to fill.
    pub(crate) fn output(&mut self, dtype: DType, shape: Shape) -> Result<Operand> {
        let origin = Origin::Computed(dtype.size_bytes(&shape)?);
        Ok(self.add(origin, dtype, Layout::contiguous(shape)))
    }

    fn add(&mut self, origin: Origin, dtype: DType, layout: Layout) -> Operand {
        let slot = Slot(self.slots.len());
        self.slots.push(origin);
        Operand {
            slot,
            dtype,
            layout,
        }
    }

    /// Appends a kernel, unless it has nothing to write.
    pub(crate) fn emit(&mut self, kernel: impl Into<Kernel>) {
        let kernel = kernel.into();
        if kernel.outputs().iter().any(|out| out.layout.count() > 0) {
            self.kernels.push(kernel);
        }
    }

    /// Writes `input` to a view of the same shape, converting if its dtype differs.
    pub(crate) fn assign(&mut self, output: &Operand, input: &Operand) -> Result<()> {
        self.convert(output, input, false)
    }

    /// As [`Self::assign`], with `to_dtype`'s `saturate`.
    pub(crate) fn convert(
        &mut self,
        output: &Operand,
        input: &Operand,
        saturate: bool,
    ) -> Result<()> {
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
        self.emit(Convert {
            input,
            output,
            saturate,
        });
        Ok(())
    }

    /// A contiguous copy in a slot of its own.
    pub(crate) fn copy_as(&mut self, input: &Operand, dtype: DType) -> Result<Operand> {
        let output = self.output(dtype, input.shape().clone())?;
        self.assign(&output, input)?;
        Ok(output)
    }

    /// The input itself if it has this dtype already.
    pub(crate) fn cast(&mut self, input: &Operand, dtype: DType) -> Result<Operand> {
        if input.dtype == dtype {
            return Ok(input.clone());
        }
        self.copy_as(input, dtype)
    }

    pub(crate) fn contiguous(&mut self, input: &Operand) -> Result<Operand> {
        if input.layout.is_contiguous() {
            return Ok(input.clone());
        }
        self.copy_as(input, input.dtype)
    }

    /// The same elements in a shape of the same count, copied only if strides cannot say it.
    pub(crate) fn reshape(&mut self, input: &Operand, shape: &Shape) -> Result<Operand> {
        if let Some(layout) = input.layout.reshape(shape) {
            return Ok(input.view(layout));
        }
        let copy = self.copy_as(input, input.dtype)?;
        Ok(copy.view(Layout::contiguous(shape.clone())))
    }
}
