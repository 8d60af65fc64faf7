//! Ops on the 8-bit codes of imported models. They run on the CPU alone.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{
    self, BinaryFn, IntegerConv, Operand, PANEL_WIDTH, Requantization, UnaryFn,
};
use tenside_core::tensor::{DType, Layout, Shape};

use super::fields::{debug_fields, fields};
use super::formula::Formula;
use super::lowering::{Class, Lowering, Operation, need_rank, need_vector};
use super::window::{UNIT_WINDOW, counts, planar, two_windows, windows};
use crate::memory_order::MemoryOrder;
use crate::value::Value;

debug_fields!(Requantization);

fields! {
    /// A convolution or a matrix product of codes and packed weights. [`IntegerConv`] describes the
    /// operands, and what each dtype of the result means.
    pub struct IntegerProduct {
        /// `[batch, channels, spatial axes..]`, or `[.., channels]` for a matrix product.
        pub input: Value,
        pub zero_point: Option<Value>,
        pub weight: Value,
        pub has_small_weights: bool,
        pub weight_sums: Value,
        pub weight_zero_points: Option<Value>,
        pub offsets: Option<Value>,
        pub scales: Option<Value>,
        pub bias: Option<Value>,
        pub requantization: Option<Requantization>,
        pub residual: Option<Value>,
        pub dtype: DType,
        pub channels: usize,
        /// One or two entries for a convolution, and none for a matrix product.
        pub kernel_size: Vec<usize>,
        pub stride: Vec<i64>,
        pub padding: Vec<i64>,
        pub dilation: Vec<i64>,
    }
}

impl IntegerProduct {
    /// The axis of the input and of the result that holds the channels.
    pub fn channel_axis(&self) -> i64 {
        -1 - self.kernel_size.len() as i64
    }

    /// A contiguous `[batch, height, width, channels]` for the input, the residual or the result.
    fn pixels(&self, cx: &mut Lowering, x: &Operand) -> Result<Operand> {
        let rank = self.kernel_size.len();
        if rank > 0 {
            return cx.contiguous(&MemoryOrder::channels_last(4).arrange(&planar(x, rank)));
        }
        let channels = x.size_from_end(0);
        let shape = Shape::new([x.count() / channels, 1, 1, channels])?;
        let rows = cx.contiguous(x)?;
        cx.reshape(&rows, &shape)
    }
}

impl Operation for IntegerProduct {
    fn check(&self) -> Result<()> {
        let adds_residual = (self.requantization).is_some_and(|own| own.residual.is_some());
        let suits_dtype = match self.requantization {
            Some(_) => matches!(self.dtype, DType::U8 | DType::I8),
            None => matches!(self.dtype, DType::I32 | DType::F32),
        };
        ensure!(
            suits_dtype
                && adds_residual == self.residual.is_some()
                && self.channels > 0
                && self.kernel_size.len() <= 2
                && !self.kernel_size.contains(&0),
            Internal,
            "an integer product's attributes do not agree"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let rank = self.kernel_size.len();
        let x = cx.input(self.input);
        need_rank(x, if rank == 0 { 1 } else { rank + 2 })?;
        ensure!(
            x.size_from_end(rank) == self.channels && (rank == 0 || x.rank() == rank + 2),
            InvalidShape,
            "the weights need {} channels, which {x} does not have",
            self.channels
        );
        let weight = cx.input(self.weight);
        let weight_sums = cx.input(self.weight_sums);
        let filters = weight_sums.count();
        let depth = self.kernel_size.iter().product::<usize>() * self.channels;
        let packed_shape = [
            filters.div_ceil(PANEL_WIDTH),
            depth.div_ceil(IntegerConv::QUAD_LEN),
            PANEL_WIDTH,
            IntegerConv::QUAD_LEN,
        ];
        let zero_point = cx.optional(self.zero_point);
        ensure!(
            matches!(x.dtype, DType::U8 | DType::I8)
                && zero_point.is_none_or(|own| own.dtype == x.dtype && own.count() == 1)
                && weight.dtype == DType::I8
                && weight.shape()[..] == packed_shape
                && filters > 0,
            Internal,
            "an integer product's operands do not agree"
        );

        let (windows, shape, order) = if rank == 0 {
            let last = x.rank() - 1;
            let shape = x.shape().splice(last..last + 1, &[filters])?;
            (vec![UNIT_WINDOW], shape, None)
        } else {
            let windows = windows(
                &self.kernel_size,
                &self.stride,
                &self.padding,
                &self.dilation,
            )?;
            let mut sizes = counts(x, &windows, false)?;
            sizes.insert(0, filters);
            let shape = x.shape().splice(1..x.rank(), &sizes)?;
            (windows, shape, Some(MemoryOrder::channels_last(x.rank())))
        };
        let output = match &order {
            Some(order) => cx.ordered_output(self.dtype, &shape, order)?,
            None => cx.output(self.dtype, shape)?,
        };
        let residual = cx.optional(self.residual);
        ensure!(
            residual.is_none_or(|own| own.dtype == self.dtype && own.shape() == output.shape()),
            Internal,
            "the residual is not like the result"
        );
        if output.count() == 0 {
            return Ok(output);
        }
        let mut vector = |value: Option<Value>, dtype: DType| {
            let contiguous = |value| {
                let own = cx.input(value);
                need_vector(own, filters, "a vector for the filters")?;
                let own = cx.cast(own, dtype)?;
                cx.contiguous(&own)
            };
            value.map(contiguous).transpose()
        };
        let weight_zero_points = vector(self.weight_zero_points, DType::I32)?;
        let offsets = vector(self.offsets, DType::I32)?;
        let scales = vector(self.scales, DType::F32)?;
        let bias = vector(self.bias, DType::F32)?;
        let kernel = IntegerConv {
            input: self.pixels(cx, x)?,
            zero_point: zero_point.cloned(),
            weight: cx.contiguous(weight)?,
            has_small_weights: self.has_small_weights,
            weight_sums: cx.contiguous(weight_sums)?,
            weight_zero_points,
            offsets,
            scales,
            bias,
            requantization: self.requantization,
            residual: residual.map(|own| self.pixels(cx, own)).transpose()?,
            windows: two_windows(&windows),
            output: self.pixels(cx, &output)?,
            epilogue: None,
        };
        cx.emit(kernel);
        Ok(output)
    }
}

fields! {
    /// Gives u8 codes, their scale and their zero point, as [`kernel::DynamicQuantize`] does.
    pub struct DynamicQuantize {
        pub input: Value,
    }
}

impl Operation for DynamicQuantize {
    fn result_count(&self) -> usize {
        3
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Vec<Operand>> {
        let x = cx.input(self.input);
        let (input, codes, stored) = match cx.inherited_order([x]) {
            Some(order) => {
                let codes = cx.ordered_output(DType::U8, x.shape(), &order)?;
                let stored = order.arrange(&codes);
                (order.arrange(x), codes, stored)
            }
            None => {
                let codes = cx.output(DType::U8, x.shape().clone())?;
                (x.clone(), codes.clone(), codes)
            }
        };
        if x.count() == 0 {
            let one = 1f32.to_le_bytes().to_vec();
            let scale = cx.constant(DType::F32, Shape::default(), one.into());
            let zero_point = cx.constant(DType::U8, Shape::default(), vec![0].into());
            return Ok(vec![codes, scale, zero_point]);
        }
        let input = cx.cast(&input, DType::F32)?;
        let kernel = kernel::DynamicQuantize {
            input: cx.contiguous(&input)?,
            codes: stored.view(Layout::contiguous(stored.shape().clone())),
            scale: cx.output(DType::F32, Shape::default())?,
            zero_point: cx.output(DType::U8, Shape::default())?,
        };
        let results = vec![codes, kernel.scale.clone(), kernel.zero_point.clone()];
        cx.emit(kernel);
        Ok(results)
    }
}

fields! {
    /// `(input - zero_point) * scale` in f32. It is one map, which others can be fused with.
    pub struct Dequantize {
        pub input: Value,
        pub scale: f64,
        pub zero_point: f64,
    }
}

impl Operation for Dequantize {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let mut f = Formula::new(DType::F32);
        let mut steps = f.input(cx.typed(self.input, Class::Integer)?);
        if self.zero_point != 0.0 {
            steps = f.with_constant(BinaryFn::Subtract, steps, self.zero_point);
        }
        f.with_constant(BinaryFn::Multiply, steps, self.scale);
        f.finish(cx, DType::F32)
    }
}

fields! {
    /// `round(input / scale) + zero_point` in f32, saturated to `dtype`. It is one map too.
    pub struct Quantize {
        pub input: Value,
        pub scale: f64,
        pub zero_point: f64,
        pub dtype: DType,
    }
}

impl Operation for Quantize {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let mut f = Formula::new(DType::F32);
        let x = f.input(cx.typed(self.input, Class::Float)?);
        let steps = f.with_constant(BinaryFn::Divide, x, self.scale);
        let rounded = f.unary(UnaryFn::Round, steps);
        if self.zero_point != 0.0 {
            f.with_constant(BinaryFn::Add, rounded, self.zero_point);
        }
        f.finish(cx, Class::Integer.check(self.dtype)?)
    }
}
