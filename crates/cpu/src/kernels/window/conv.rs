//! Convolution, as a matrix product of each group's weights with the input's patches (im2col). The
//! patch matrix never exists whole: it is built as the product packs its panels.

use std::ops::Range;

use tenside_core::backend::Compiled;
use tenside_core::error::Result;
use tenside_core::kernel::{Conv, Operand};
use tenside_core::tensor::{Layout, Shape};

use crate::Cpu;
use crate::kernels::map::Evaluator;
use crate::kernels::matmul::{
    Blocking, Epilogue, MatrixStack, MicroKernel, PackSource, ResultTarget, Sizes,
};
use crate::operands::strided::Source;
use crate::runtime::context::Context;
use crate::simd::number::{Number, with_float};

fn sizes(conv: &Conv) -> Sizes {
    let output = conv.output.shape();
    Sizes {
        batches: output[0] * conv.groups,
        rows: output[1] / conv.groups,
        depth: conv.weight.shape()[1..].iter().product(),
        columns: output[2] * output[3],
    }
}

/// Chooses the blocking, which [`run`] is then given.
pub(crate) fn compile(cpu: &Cpu, conv: &Conv) -> Compiled {
    let sizes = sizes(conv);
    let blocking = with_float!(conv.input.dtype, |T| {
        Blocking::new::<T>(cpu, &cpu.isa, sizes, false, false)
    });
    Compiled::with_scratch(blocking.scratch(cpu)).with_choices(blocking, 0)
}

pub(crate) fn run(cx: &Context<'_>, conv: &Conv, blocking: &Blocking) -> Result<()> {
    with_float!(conv.input.dtype, |T| run_in::<T>(
        cx,
        &cx.isa(),
        conv,
        blocking
    ))
}

fn run_in<T: Number>(
    cx: &Context<'_>,
    micro: &dyn MicroKernel<T>,
    conv: &Conv,
    blocking: &Blocking,
) -> Result<()> {
    let sizes = sizes(conv);
    let shape = conv.output.shape();
    let grouped = Shape::new([conv.groups, sizes.rows, sizes.depth])?;
    let weights = conv
        .weight
        .layout
        .reshape(&grouped)
        .expect("the weight is contiguous");
    let weights = weights.broadcast_to(&grouped.splice(0..0, &shape[..1])?)?;
    let by_channel = |vector: &Operand| vector.insert_axis(1).insert_axis(2).broadcast_to(shape);
    let scales = conv.scales.as_ref().map(by_channel).transpose()?;
    let bias = conv.bias.as_ref().map(by_channel).transpose()?;
    let extras = [scales.as_ref(), bias.as_ref()];
    let map = conv
        .epilogue
        .as_ref()
        .and_then(|epilogue| epilogue.map.as_ref());
    let target = ResultTarget::Store(cx.writer(map.map_or(&conv.output, |map| &map.output)));
    let evaluator = map.map(|map| Evaluator::new(cx, map, Some(conv.output.slot)));
    let epilogue = Epilogue::new(cx, extras, evaluator, target, [sizes.rows, sizes.columns]);
    let patches = Patches {
        conv,
        input: &conv.input.layout,
        source: cx.source(&conv.input),
    };
    let weights = MatrixStack::new(cx.source(&conv.weight), &weights);
    blocking.run(cx, micro, &weights, &patches, &epilogue)
}

/// The patch matrix of each image and group. It has a row for each weight of a filter, and a column
/// for each output pixel.
struct Patches<'a> {
    conv: &'a Conv,
    input: &'a Layout,
    source: Source<'a>,
}

impl<T: Number> PackSource<T> for Patches<'_> {
    fn pack(
        &self,
        batch: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        stride: usize,
    ) {
        let [vertical, horizontal] = &self.conv.windows;
        let groups = self.conv.groups;
        let shape = self.input.shape();
        let strides = self.input.strides();
        let taps = vertical.size * horizontal.size;
        let out_width = self.conv.output.shape()[3];
        let first_channel = batch % groups * (shape[1] / groups);
        let image = self.input.offset() as isize + (batch / groups) as isize * strides[0];
        let step = strides[3].saturating_mul(horizontal.stride as isize);
        let direct = (self.source.dtype() == T::DTYPE && step == 1).then(|| self.source.all::<T>());

        // For each tap (a position in the filter) and each row of output pixels, copy every
        // channel.
        for first in depth.start..depth.end.min(depth.start + taps) {
            let tap_y = first % taps / horizontal.size * vertical.dilation;
            let tap_x = first % horizontal.size * horizontal.dilation;
            let first_inside = |end: usize| end.saturating_sub(tap_x).div_ceil(horizontal.stride);
            let inside =
                first_inside(horizontal.before)..first_inside(horizontal.before + shape[3]);
            let mut column = columns.start;
            while column < columns.end {
                let out_y = column / out_width;
                let out_x = column % out_width;
                let len = (out_width - out_x).min(columns.end - column);
                let y = (out_y * vertical.stride + tap_y)
                    .checked_sub(vertical.before)
                    .filter(|&y| y < shape[2]);
                let within = |x: usize| x.clamp(out_x, out_x + len) - out_x;
                let filled = y.map_or(0..0, |_| within(inside.start)..within(inside.end));
                let corner = y.filter(|_| !filled.is_empty()).map(|y| {
                    let x = (out_x + filled.start) * horizontal.stride + tap_x - horizontal.before;
                    image + y as isize * strides[2] + x as isize * strides[3]
                });
                for (channel, row) in
                    (first_channel + first / taps..).zip((first..depth.end).step_by(taps))
                {
                    let out =
                        &mut out[(row - depth.start) * stride + column - columns.start..][..len];
                    if filled.len() < len {
                        out.fill(T::ZERO);
                    }
                    let Some(corner) = corner else { continue };
                    let start = (corner + channel as isize * strides[1]) as usize;
                    match direct {
                        Some(all) => {
                            out[filled.clone()].copy_from_slice(&all[start..][..filled.len()])
                        }
                        None => self.source.load(start, step, &mut out[filled.clone()]),
                    }
                }
                column += len;
            }
        }
    }
}
