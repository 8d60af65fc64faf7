//! Lets one loop serve both planar and channels-last images.

use tenside_core::kernel::Operand;

/// A kernel's operands, arranged so that their row-major order is that of
/// `[images.., height, width, channels]`. Each plane of a planar tensor is an image of one channel.
pub(super) struct Images {
    pub(super) input: Operand,
    pub(super) output: Operand,
    pub(super) channels: usize,
}

impl Images {
    pub(super) fn new(input: &Operand, output: &Operand) -> Self {
        let is_channels_last = |x: &Operand| x.rank() == 4 && x.layout.strides()[1] == 1;
        // A contiguous output with such a stride has one pixel, so either order suits it.
        if is_channels_last(output) && (is_channels_last(input) || !output.layout.is_contiguous()) {
            return Self {
                input: input.move_to_end(&[1]),
                output: output.move_to_end(&[1]),
                channels: output.shape()[1],
            };
        }
        Self {
            input: input.clone(),
            output: output.clone(),
            channels: 1,
        }
    }
}
