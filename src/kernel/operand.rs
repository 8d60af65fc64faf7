//! A tensor inside a program: a view of a buffer that may not exist yet.

use std::fmt;

use crate::error::{Result, ensure};
use crate::tensor::{DType, Layout, Shape};

/// One of a program's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(pub(crate) usize);

/// A view of a slot.
#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub(crate) slot: Slot,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
}

impl Operand {
    pub(crate) fn shape(&self) -> &Shape {
        self.layout.shape()
    }

    pub(crate) fn rank(&self) -> usize {
        self.layout.rank()
    }

    pub(crate) fn count(&self) -> usize {
        self.layout.count()
    }

    /// The size of the axis that has `from_end` others after it.
    pub(crate) fn size_from_end(&self, from_end: usize) -> usize {
        self.shape()[self.rank() - 1 - from_end]
    }

    /// Another view of the same slot.
    pub(crate) fn view(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub(crate) fn narrow(&self, axis: usize, start: usize, count: usize) -> Self {
        self.view(self.layout.narrow(axis, start, count))
    }

    pub(crate) fn insert_axis(&self, axis: usize) -> Self {
        self.view(self.layout.insert_axis(axis))
    }

    pub(crate) fn move_to_end(&self, axes: &[usize]) -> Self {
        self.view(self.layout.move_to_end(axes))
    }

    pub(crate) fn broadcast_to(&self, shape: &Shape) -> Result<Self> {
        Ok(self.view(self.layout.broadcast_to(shape)?))
    }

    pub(crate) fn bitcast(&self, dtype: DType) -> Result<Self> {
        Ok(Self {
            slot: self.slot,
            dtype,
            layout: self.layout.bitcast(self.dtype, dtype)?,
        })
    }

    /// The axis along which its blocks lie, if its dtype has any. Refuses a view that cuts them.
    pub(crate) fn block_axis(&self) -> Result<Option<usize>> {
        let (dtype, len) = (self.dtype, self.dtype.block_len());
        if len == 1 {
            return Ok(None);
        }
        let axis = self.layout.block_axis(len);
        ensure!(
            axis.is_some(),
            InvalidShape,
            "this view would cut {dtype}'s blocks of {len}; use to_dtype to make them plain first"
        );
        Ok(axis)
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape())
    }
}
