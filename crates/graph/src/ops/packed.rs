//! Products and convolutions with f32 weights that are laid out as [`kernel::PackedConv`] takes
//! them. They run on the CPU, and only a front end that owns its weights makes them.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, BinaryFn, Node, Operand, PANEL_WIDTH, Scalar, UnaryFn, Window};
use tenside_core::tensor::{DType, Layout, Shape};

use super::fields::fields;
use super::formula::Formula;
use super::literal::fill;
use super::lowering::{Class, Lowering, Operation, need_rank, need_vector};
use super::movement::join;
use super::window::{UNIT_WINDOW, counts, planar, two_windows, windows};
use crate::kernels::KernelGraph;
use crate::memory_order::MemoryOrder;
use crate::value::Value;

fields! {
    /// Joins f32 weights along their second axis into a contiguous copy, with zeros in place of
    /// subnormals. Training leaves those in dead channels, and they make a product 50 times as slow.
    pub struct PrepareWeights {
        pub parts: Vec<Value>,
    }
}

impl Operation for PrepareWeights {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let parts: Vec<_> = self.parts.iter().map(|&x| cx.input(x).clone()).collect();
        let joined = match &parts[..] {
            [only] => cx.copy_as(only, DType::F32)?,
            _ => join(cx, &parts, 1)?,
        };
        let mut f = Formula::new(DType::F32);
        let weight = f.input(&joined);
        let size = f.unary(UnaryFn::Abs, weight);
        let is_subnormal = f.with_constant(BinaryFn::Less, size, f32::MIN_POSITIVE.into());
        let zero = f.constant(0.0);
        f.push(Node::Select(is_subnormal, zero, weight));
        f.finish(cx, DType::F32)
    }
}

fields! {
    /// `input @ weight + bias`
    pub struct PackedMatmul {
        pub input: Value,
        pub weight: Value,
        pub bias: Option<Value>,
        pub columns: usize,
    }
}

impl Operation for PackedMatmul {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        let weight = cx.input(self.weight);
        let bias = cx.optional_typed(self.bias, Class::Float)?;
        need_rank(x, 1)?;
        let (depth, other_depth) = (x.size_from_end(0), weight.size_from_end(1));
        ensure!(
            depth == other_depth,
            InvalidShape,
            "inner sizes {depth} and {other_depth} differ"
        );
        let shape = x.shape().with(x.rank() - 1, self.columns)?;
        let output = cx.ordered_output(DType::F32, &shape, &MemoryOrder::row_major(x.rank()))?;
        let as_pixels = |len| Shape::new([1, 1, x.count() / depth, len]);
        let rows = cx.reshape(x, &as_pixels(depth)?)?;
        let is_vector = |bias: &&Operand| bias.shape()[..] == [self.columns];
        let kernel = kernel::PackedConv {
            input: with_consecutive_channels(cx, &rows, DType::F32)?,
            weight: weight.clone(),
            bias: f32_vector(cx, bias.filter(is_vector))?,
            windows: [UNIT_WINDOW; 2],
            output: output.view(Layout::contiguous(as_pixels(self.columns)?)),
            epilogue: None,
        };
        cx.emit(kernel);
        let Some(bias) = bias.filter(|bias| !is_vector(bias)) else {
            return Ok(output);
        };
        let mut f = Formula::new(DType::F32);
        let sums = f.input(&output);
        f.with_input(BinaryFn::Add, sums, bias);
        f.finish_as(cx, DType::F32, shape)
    }
}

fields! {
    /// As [`super::Conv`], for a batch. The result has its channels last in memory.
    pub struct PackedConv {
        pub input: Value,
        pub weight: Value,
        pub bias: Option<Value>,
        pub channels: usize,
        pub filters: usize,
        /// One entry for each spatial axis.
        pub kernel_size: Vec<usize>,
        pub stride: Vec<i64>,
        pub padding: Vec<i64>,
        pub dilation: Vec<i64>,
    }
}

impl Operation for PackedConv {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        let weight = cx.input(self.weight);
        let bias = cx.optional_typed(self.bias, Class::Float)?;
        let rank = self.kernel_size.len();
        ensure!(
            x.rank() == rank + 2 && x.shape()[1] == self.channels,
            InvalidShape,
            "it needs an input of rank {} with {} channels",
            rank + 2,
            self.channels
        );
        if let Some(bias) = bias {
            need_vector(bias, self.filters, "a bias")?;
        }
        let windows = windows(
            &self.kernel_size,
            &self.stride,
            &self.padding,
            &self.dilation,
        )?;
        let mut sizes = counts(x, &windows, false)?;
        sizes.insert(0, self.filters);
        let shape = x.shape().splice(1..x.rank(), &sizes)?;
        let output =
            cx.ordered_output(DType::F32, &shape, &MemoryOrder::channels_last(x.rank()))?;

        let pixels = |y: &Operand| MemoryOrder::channels_last(4).arrange(&planar(y, rank));
        let [vertical, mut horizontal] = two_windows(&windows);
        let input = match self.channels < PANEL_WIDTH && has_narrow_border(&horizontal) {
            true => with_border(cx, &pixels(x), &mut horizontal)?,
            false => with_consecutive_channels(cx, &pixels(x), DType::F32)?,
        };
        let kernel = kernel::PackedConv {
            input,
            weight: weight.clone(),
            bias: f32_vector(cx, bias)?,
            windows: [vertical, horizontal],
            output: pixels(&output),
            epilogue: None,
        };
        cx.emit(kernel);
        cx.cast(&output, x.dtype)
    }
}

fn f32_vector(kernels: &mut KernelGraph, x: Option<&Operand>) -> Result<Option<Operand>> {
    x.map(|x| with_consecutive_channels(kernels, x, DType::F32))
        .transpose()
}

/// `x` itself if it has this dtype, a last axis with a stride of 1, and no negative stride.
pub(super) fn with_consecutive_channels(
    kernels: &mut KernelGraph,
    x: &Operand,
    dtype: DType,
) -> Result<Operand> {
    let mut axes = x.layout.axes().rev();
    let is_ready = x.dtype == dtype
        && axes.next().is_some_and(|(size, by)| size == 1 || by == 1)
        && axes.all(|(_, stride)| stride >= 0);
    match is_ready {
        true => Ok(x.clone()),
        false => kernels.copy_as(x, dtype),
    }
}

fn has_narrow_border(window: &Window) -> bool {
    window.dilation == 1 && (1..window.size).contains(&window.before.max(window.after))
}

/// Copies `[batch, height, width, channels]` with zeros on its left and right, which the window then
/// no longer adds. Each row of a window becomes one run, which matters when there are few channels.
fn with_border(kernels: &mut KernelGraph, x: &Operand, window: &mut Window) -> Result<Operand> {
    let width = x.shape()[2];
    let before = std::mem::take(&mut window.before);
    let after = std::mem::take(&mut window.after);
    let padded = kernels.output(DType::F32, x.shape().with(2, before + width + after)?)?;
    for (start, len) in [(0, before), (before + width, after)] {
        fill(kernels, &padded.narrow(2, start, len), Scalar::Int(0))?;
    }
    kernels.assign(&padded.narrow(2, before, width), x)?;
    Ok(padded)
}
