//! Lets a result keep the order that its input's axes have in memory.
//!
//! A packed convolution writes its channels last, and gives a view with the usual order of axes.
//! Ops that read such a view write their results in the same order, so a network stays channels-last
//! from one convolution to the next. Any other result is contiguous.

use std::cmp::Reverse;

use tenside_core::error::Result;
use tenside_core::kernel::Operand;
use tenside_core::tensor::{DType, Dims, Layout, Shape};

use crate::kernels::KernelGraph;

/// A tensor's axes, from the outermost in memory to the innermost.
pub(crate) struct MemoryOrder(Dims);

impl MemoryOrder {
    /// For `[batch, channels, spatial axes..]`.
    pub(crate) fn channels_last(rank: usize) -> Self {
        Self([0].into_iter().chain(2..rank).chain([1]).collect())
    }

    /// For `[batch.., heads, tokens, size]`, which is stored as `[batch.., tokens, heads, size]`.
    pub(crate) fn heads_inside(rank: usize) -> Self {
        let mut order = Self::row_major(rank);
        order.0.swap(rank - 3, rank - 2);
        order
    }

    pub(crate) fn row_major(rank: usize) -> Self {
        Self((0..rank).collect())
    }

    /// An axis of size 1 has no place of its own. It goes first, unless the layout is contiguous.
    fn of(layout: &Layout) -> Self {
        let mut order = Self::row_major(layout.rank());
        if !layout.is_contiguous() {
            let (sizes, strides) = (layout.shape(), layout.strides());
            let key = |&axis: &usize| (sizes[axis] > 1).then(|| Reverse(strides[axis].abs()));
            order.0.sort_by_key(key);
        }
        order
    }

    /// The view whose axes are in this order.
    pub(crate) fn arrange(&self, x: &Operand) -> Operand {
        x.view(x.layout.permute(&self.0))
    }

    /// Undoes [`Self::arrange`].
    fn restore(&self, x: &Operand) -> Operand {
        let mut places = self.0.clone();
        for (place, &axis) in self.0.iter().enumerate() {
            places[axis] = place;
        }
        x.view(x.layout.permute(&places))
    }
}

impl KernelGraph {
    /// A tensor for kernels to fill, which is contiguous once it is arranged in `order`. Results
    /// that are computed from it keep that order.
    pub(crate) fn ordered_output(
        &mut self,
        dtype: DType,
        shape: &Shape,
        order: &MemoryOrder,
    ) -> Result<Operand> {
        let arranged = Shape::new(order.0.iter().map(|&axis| shape[axis]))?;
        let output = self.output(dtype, arranged)?;
        self.ordered_slots.push(output.slot.0);
        Ok(order.restore(&output))
    }

    /// From now on, results that are computed from this slot are contiguous.
    pub(crate) fn forget_order(&mut self, x: &Operand) {
        if let Ok(place) = self.ordered_slots.binary_search(&x.slot.0) {
            self.ordered_slots.remove(place);
        }
    }

    /// The order that a result of these inputs should have, if any of them passes one on. Each has
    /// the result's rank. The newest wins, since its kernel may then be fused with the result's.
    pub(crate) fn inherited_order<'x>(
        &self,
        inputs: impl IntoIterator<Item = &'x Operand>,
    ) -> Option<MemoryOrder> {
        let passes_order_on = |x: &&Operand| {
            self.ordered_slots.binary_search(&x.slot.0).is_ok()
                && (x.layout.axes()).all(|(size, stride)| size == 1 || stride != 0)
        };
        let newest = inputs.into_iter().filter(passes_order_on);
        Some(MemoryOrder::of(&newest.max_by_key(|x| x.slot.0)?.layout))
    }
}
