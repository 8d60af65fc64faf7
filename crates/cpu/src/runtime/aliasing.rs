//! Checks the parts of the kernel contract on which memory safety depends.
//!
//! Threads write an output without locks, each to its own indices. That is sound only if different
//! indices are different bytes, and if no input reads another index's bytes. Lowering ensures both,
//! but `Queue::run` is a safe function, so each run checks them again.

use smallvec::SmallVec;
use tenside_core::kernel::{Kernel, Operand, Slot};
use tenside_core::tensor::Layout;

/// Whether each stride is longer than the span of all the shorter ones, so that no two indices
/// share a position. That holds for any slice or permutation of a contiguous layout.
pub(super) fn has_distinct_positions(layout: &Layout) -> bool {
    if layout.is_contiguous() {
        return true;
    }
    let axes = layout.axes().filter(|&(size, _)| size > 1);
    let mut axes: SmallVec<[_; 8]> = axes
        .map(|(size, stride)| (stride.unsigned_abs(), size))
        .collect();
    axes.sort_unstable();
    let mut span = 0usize;
    for (stride, size) in axes {
        if stride <= span {
            return false;
        }
        span = span.saturating_add(stride.saturating_mul(size - 1));
    }
    true
}

/// Whether the kernel's output may take over the buffer of the slot `donor`.
pub(super) fn may_donate(kernel: &Kernel, donor: Slot) -> bool {
    if !kernel.may_run_in_place() {
        return false;
    }
    let output = kernel.outputs()[0];
    let has_same_bytes = |input: &Operand| {
        input.dtype.block_len() == output.dtype.block_len()
            && input.dtype.block_bytes() == output.dtype.block_bytes()
            && input.layout.same_positions(&output.layout)
    };
    let inputs = kernel.inputs().into_iter();
    inputs
        .filter(|input| input.slot == donor)
        .all(has_same_bytes)
}
