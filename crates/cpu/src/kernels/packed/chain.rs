//! Runs a chain of convolutions a *band* at a time: some rows of one image, or some columns if images
//! are one row high. A thread takes its band through all the stages, in scratch space that stays in
//! its cache.

use std::ops::Range;

use smallvec::SmallVec;
use tenside_core::backend::Compiled;
use tenside_core::error::Result;
use tenside_core::kernel::{ConvChain, Epilogue, Map, Operand, PackedConv};
use tenside_core::tensor::Layout;

use super::{Driver, depthwise, direct};
use crate::Cpu;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::piece;

/// What passes between a band's stages takes about this much at most.
const BAND_BYTES: usize = 560 << 10;

/// Ranges along the axis that is cut: one for each stage's output.
type Spans = SmallVec<[Range<usize>; 3]>;

pub(crate) struct Bands {
    /// The axis of `[batch, height, width, channels]` that is cut.
    axis: usize,
    /// How much of that axis a band has, in the last stage's output.
    len: usize,
}

impl Bands {
    fn new(cpu: &Cpu, chain: &ConvChain) -> Self {
        let shape = chain.last().output.shape();
        let axis = if shape[1] > 1 { 1 } else { 2 };
        let bytes_for =
            |len: usize| Self { axis, len }.buffer_lens(chain).sum::<usize>() * size_of::<f32>();
        let each = (bytes_for(2) - bytes_for(1)).max(1);
        let most = 1 + BAND_BYTES.saturating_sub(bytes_for(1)) / each;
        let mut count = shape[axis].div_ceil(most);
        if shape[0] < 4 * cpu.threads {
            // So that each thread gets as many bands.
            count = (shape[0] * count)
                .next_multiple_of(cpu.threads)
                .div_ceil(shape[0]);
        }
        Self {
            axis,
            len: shape[axis].div_ceil(count),
        }
    }

    fn per_image(&self, chain: &ConvChain) -> usize {
        chain.last().output.shape()[self.axis].div_ceil(self.len)
    }

    fn count(&self, chain: &ConvChain) -> usize {
        chain.last().output.shape()[0] * self.per_image(chain)
    }

    /// How many elements a band takes at most between each stage and the next, last first.
    fn buffer_lens<'c>(&self, chain: &'c ConvChain) -> impl Iterator<Item = usize> + use<'c> {
        let (axis, mut len) = (self.axis, self.len);
        chain.stages[1..].iter().rev().map(move |stage| {
            let window = &stage.windows[axis - 1];
            let shape = stage.input.shape();
            len = ((len - 1) * window.stride + window.size).min(shape[axis]);
            len * (stage.input.count() / shape[0] / shape[axis])
        })
    }

    /// What a stage reads to compute a span of its output, and the padding before and after that.
    fn inputs_for(&self, stage: &PackedConv, span: &Range<usize>) -> (Range<usize>, [usize; 2]) {
        let window = &stage.windows[self.axis - 1];
        let padded = span.start * window.stride..(span.end - 1) * window.stride + window.size;
        let end = window.before + stage.input.shape()[self.axis];
        let inside = padded.start.max(window.before)..padded.end.min(end);
        let padding = [inside.start - padded.start, padded.end - inside.end];
        (
            inside.start - window.before..inside.end - window.before,
            padding,
        )
    }

    fn spans(&self, chain: &ConvChain, nth: usize) -> Spans {
        let mut spans = Spans::new();
        spans.push(piece(chain.last().output.shape()[self.axis], self.len, nth));
        for stage in chain.stages[1..].iter().rev() {
            spans.insert(0, self.inputs_for(stage, &spans[0]).0);
        }
        spans
    }

    /// The convolution that computes a span of one image. Its input and its results lie at the start of
    /// their buffers, unless they are the chain's own.
    fn part_of(
        &self,
        chain: &ConvChain,
        nth: usize,
        image: usize,
        span: &Range<usize>,
    ) -> PackedConv {
        let stage = &chain.stages[nth];
        let cut = |x: &Operand, span: &Range<usize>, is_scratch: bool| {
            let part = x
                .narrow(0, image, 1)
                .narrow(self.axis, span.start, span.len());
            match is_scratch {
                true => part.view(Layout::contiguous(part.shape().clone())),
                false => part,
            }
        };
        let results = (nth + 1 < chain.stages.len()).then(|| stage.results().slot);
        let cut_like_output = |x: &Operand| {
            let layout = x.layout.reshape(stage.output.shape());
            let layout = layout.expect("a stage's operands can take its output's shape");
            cut(&x.view(layout), span, Some(x.slot) == results)
        };
        let map = stage.map().map(|map| Map {
            expr: map.expr.clone(),
            compute: map.compute,
            inputs: map.inputs.iter().map(cut_like_output).collect(),
            output: cut_like_output(&map.output),
        });
        let (inputs, padding) = self.inputs_for(stage, span);
        let mut windows = stage.windows;
        let window = &mut windows[self.axis - 1];
        [window.before, window.after] = padding;
        PackedConv {
            input: cut(&stage.input, &inputs, nth > 0),
            weight: stage.weight.clone(),
            bias: stage.bias.clone(),
            windows,
            output: cut_like_output(&stage.output),
            epilogue: map.map(|map| {
                Box::new(Epilogue {
                    map: Some(map),
                    top_k: None,
                })
            }),
        }
    }
}

/// The most scratch space that one thread needs for any part of any stage.
fn stage_scratch(chain: &ConvChain) -> usize {
    let of_stage = |stage: &PackedConv| match stage.is_depthwise() {
        true => depthwise::worker_scratch(stage),
        false => direct::max_worker_scratch(stage),
    };
    chain.stages.iter().map(of_stage).max().unwrap_or(0)
}

pub(crate) fn compile(cpu: &Cpu, chain: &ConvChain) -> Compiled {
    let bands = Bands::new(cpu, chain);
    let each = bands.buffer_lens(chain).sum::<usize>() * size_of::<f32>() + stage_scratch(chain);
    let heap_bytes = chain.stages.len() * (size_of::<PackedConv>() + size_of::<Epilogue>());
    let heap_bytes = heap_bytes + 2 * size_of_val(&*chain.inputs);
    Compiled::with_scratch(cpu.workers(bands.count(chain)) * each).with_choices(bands, heap_bytes)
}

pub(crate) fn run(cx: &Context<'_>, chain: &ConvChain, bands: &Bands) -> Result<()> {
    let cpu = cx.cpu().single_threaded();
    let scratch_bytes = stage_scratch(chain);
    let start = || {
        let buffers = bands.buffer_lens(chain).map(|len| cx.scratch(len));
        let mut buffers = buffers.collect::<Result<SmallVec<[Scratch<'_, f32>; 2]>>>()?;
        buffers.reverse();
        Ok(buffers)
    };
    let per_image = bands.per_image(chain);
    cx.tiles_with(bands.count(chain), start, |buffers, band| {
        for (nth, span) in bands.spans(chain, band % per_image).iter().enumerate() {
            cx.check_cancel()?;
            let part = bands.part_of(chain, nth, band / per_image, span);
            let (written, unwritten) = buffers.split_at_mut(nth);
            let input = written.last().map(|from| (part.input.slot, from));
            let output = unwritten.first_mut().map(|to| (part.results().slot, to));
            let driver = Driver::choose(&cpu, &part);
            let run_part = |cx: &Context<'_>| super::run(cx, &part, &driver);
            // SAFETY: only the last stage writes the chain's output, and bands do not overlap there.
            unsafe { cx.nested(&cpu, input, output, scratch_bytes, run_part)? };
        }
        Ok(())
    })
}
