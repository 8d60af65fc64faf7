//! Makes results that keep the [memory order](crate::memory_order) of an op's inputs.

use tenside_core::error::Result;
use tenside_core::kernel::Operand;
use tenside_core::tensor::{DType, Shape};

use crate::kernels::KernelGraph;
use crate::memory_order::MemoryOrder;

impl KernelGraph {
    pub(super) fn is_ordered(&self, x: &Operand) -> bool {
        self.inherited_order([x]).is_some()
    }

    /// A tensor for kernels to fill, in the order that these inputs of its rank pass on, if any.
    pub(super) fn output_after<'x>(
        &mut self,
        inputs: impl IntoIterator<Item = &'x Operand>,
        dtype: DType,
        shape: Shape,
    ) -> Result<Operand> {
        match self.inherited_order(inputs) {
            Some(order) => self.ordered_output(dtype, &shape, &order),
            None => self.output(dtype, shape),
        }
    }

    /// The result of a window over the last `axes` axes of `x`. It is channels-last if `x` is an
    /// ordered batch of channels-last images, and else contiguous.
    pub(super) fn window_output(
        &mut self,
        x: &Operand,
        axes: usize,
        dtype: DType,
        shape: Shape,
    ) -> Result<Operand> {
        if x.rank() == axes + 2 && self.is_ordered(x) && innermost_axis(x) == Some(1) {
            return self.ordered_output(dtype, &shape, &MemoryOrder::channels_last(x.rank()));
        }
        self.output(dtype, shape)
    }

    /// As [`Self::reshape`], but a copy is channels-last if `x` is ordered and its innermost axis
    /// becomes part of the channels, as in a shuffle of channels or of pixels.
    pub(super) fn reshape_in_order(&mut self, x: &Operand, shape: &Shape) -> Result<Operand> {
        let joins_channels = |axis: usize| {
            let pixels: usize = shape[2..].iter().product();
            let step: usize = x.shape()[axis + 1..].iter().product();
            (pixels..pixels * shape[1]).contains(&step)
        };
        let is_wanted = shape.rank() > 2
            && self.is_ordered(x)
            && x.layout.reshape(shape).is_none()
            && innermost_axis(x).is_some_and(joins_channels);
        if is_wanted {
            let order = MemoryOrder::channels_last(shape.rank());
            let output = self.ordered_output(x.dtype, shape, &order)?;
            if let Some(layout) = output.layout.reshape(x.shape()) {
                self.assign(&output.view(layout), x)?;
                return Ok(output);
            }
        }
        self.reshape(x, shape)
    }
}

/// The axis along which elements are consecutive in memory.
fn innermost_axis(x: &Operand) -> Option<usize> {
    let mut axes = x.layout.axes();
    axes.position(|(size, stride)| size > 1 && stride == 1)
}

#[cfg(test)]
mod tests {
    use tenside_core::kernel::{Filter, PoolKind, Scalar};

    use super::*;
    use crate::ops::lowering::{LoweredValues, Lowering, Operation};
    use crate::testing::fixed;
    use crate::{Dim, Graph, Value, ops};

    /// Lowers an op on a view of a channels-last `[2, 6, 4, 4]`. Returns the result's strides.
    fn strides_after<O: Operation>(
        is_ordered: bool,
        view: impl Fn(&Operand) -> Operand,
        op: impl Fn(Value) -> O,
    ) -> Vec<isize> {
        let mut kernels = KernelGraph::default();
        let shape = Shape::new([2, 6, 4, 4]).unwrap();
        let x = kernels.ordered_output(DType::F32, &shape, &MemoryOrder::channels_last(4));
        if !is_ordered {
            kernels.ordered_slots.clear();
        }
        let value = Graph::default().parameter("x");
        let values = LoweredValues::from_iter([(value, view(&x.unwrap()).into())]);
        let mut cx = Lowering {
            kernels: &mut kernels,
            values: &values,
        };
        let results = op(value).lower(&mut cx).unwrap().into();
        results.0[0].operand.layout.strides().to_vec()
    }

    /// `sizes` are the result's channels and the side of its images.
    #[track_caller]
    fn assert_keeps_order<O: Operation>([channels, side]: [isize; 2], op: impl Fn(Value) -> O) {
        let image = channels * side * side;
        let ordered = strides_after(true, Operand::clone, &op);
        assert_eq!(ordered, [image, 1, side * channels, channels]);
        let plain = strides_after(false, Operand::clone, &op);
        assert_eq!(plain, [image, side * side, side, 1]);
    }

    #[test]
    fn only_an_ordered_input_gives_a_channels_last_result() {
        assert_keeps_order([6, 2], |input| ops::Pool {
            kind: PoolKind::Max,
            rank: 2,
            input,
            kernel_size: vec![2],
            stride: Vec::new(),
            padding: Vec::new(),
            dilation: Vec::new(),
            ceil_mode: false,
        });
        assert_keeps_order([6, 8], |input| ops::Resize {
            input,
            size: fixed(&[8]),
            scale_factor: Vec::new(),
            filter: Filter::Nearest,
            align_corners: false,
            antialias: false,
        });
        assert_keeps_order([12, 4], |input| ops::Join {
            inputs: vec![input; 2],
            axis: 1,
            on_new_axis: false,
        });
        assert_keeps_order([6, 4], |input| ops::ToDtype {
            input,
            dtype: Some(DType::U8),
            like: None,
            saturate: false,
        });
        for width in [0, 1] {
            let border = |axis| ops::Border {
                axis,
                before: Dim::Fixed(width),
                after: Dim::Fixed(0),
            };
            assert_keeps_order([6, 4 + width as isize], |input| ops::Pad {
                input,
                borders: vec![border(2), border(3)],
                mode: ops::PadMode::Constant,
                fill: Scalar::Int(0),
            });
        }
    }

    #[test]
    fn a_shuffle_of_channels_stays_channels_last() {
        let shuffled = |x: &Operand| {
            let apart = x.layout.reshape(&Shape::new([2, 2, 3, 4, 4]).unwrap());
            x.view(apart.unwrap().swap(1, 2))
        };
        let reshape = |input| ops::Reshape {
            input,
            shape: fixed(&[2, 6, 4, 4]),
            like: None,
        };
        assert_eq!(strides_after(true, shuffled, reshape), [96, 1, 24, 6]);
        assert_eq!(strides_after(false, shuffled, reshape), [96, 16, 4, 1]);
    }

    #[test]
    fn attention_on_an_ordered_query_puts_heads_inside_tokens() {
        let attention = |x| ops::Attention {
            segments: None,
            query: x,
            key: x,
            value: x,
            mask: None,
            heads: 0,
            causal: false,
            causal_offset: None,
            scale: None,
        };
        assert_eq!(
            strides_after(true, Operand::clone, attention),
            [96, 4, 24, 1]
        );
        assert_eq!(
            strides_after(false, Operand::clone, attention),
            [96, 16, 4, 1]
        );
    }
}
