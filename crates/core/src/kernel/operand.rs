//! A tensor inside a program: a view of a buffer that may not exist yet.

use std::fmt;

use crate::error::{Result, ensure};
use crate::tensor::{DType, Layout, Shape};

/// One of a program's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub usize);

/// A view of a slot.
#[derive(Clone, Debug)]
pub struct Operand {
    pub slot: Slot,
    pub dtype: DType,
    pub layout: Layout,
}

impl Operand {
    pub fn shape(&self) -> &Shape {
        self.layout.shape()
    }

    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    pub fn count(&self) -> usize {
        self.layout.count()
    }

    /// The size of an axis, counted from the end: 0 is the last axis.
    pub fn size_from_end(&self, from_end: usize) -> usize {
        self.shape()[self.rank() - 1 - from_end]
    }

    /// Another view of the same slot.
    pub fn view(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub fn narrow(&self, axis: usize, start: usize, count: usize) -> Self {
        self.view(self.layout.narrow(axis, start, count))
    }

    pub fn insert_axis(&self, axis: usize) -> Self {
        self.view(self.layout.insert_axis(axis))
    }

    pub fn move_to_end(&self, axes: &[usize]) -> Self {
        self.view(self.layout.move_to_end(axes))
    }

    pub fn broadcast_to(&self, shape: &Shape) -> Result<Self> {
        Ok(self.view(self.layout.broadcast_to(shape)?))
    }

    pub fn bitcast(&self, dtype: DType) -> Result<Self> {
        ensure!(
            dtype != DType::String,
            InvalidDtype,
            "it cannot make strings"
        );
        Ok(Self {
            slot: self.slot,
            dtype,
            layout: self.layout.bitcast(self.dtype, dtype)?,
        })
    }

    /// The axis along which its blocks lie, if its dtype has any. Refuses a view that cuts them.
    pub fn block_axis(&self) -> Result<Option<usize>> {
        let dtype = self.dtype;
        let len = self.dtype.block_len();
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
