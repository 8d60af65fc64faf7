//! Sends products of 8-bit codes and constant weights to the CPU's integer kernel.
//!
//! Each function gives `None` for a product that the kernel does not take, or does not suit.
//!
//! A `Conv`, `MatMul` or `Gemm` between `DequantizeLinear` nodes comes here too, and an import's `dtype`
//! leaves its weights as they are. It needs one scale for the input, at most one for each output
//! channel, and one group. The weights of any other are dequantised at import.

use tenside_core::error::Result;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::IntegerProduct;

use super::quantization::{Codes, unless_zero};
use super::window::{
    self, Window, fixed_padding, group_count, kernel_sizes, spatial_lens, windows_over,
};
use crate::builder::{Builder, Quantized, Tensor, packed_shape};
use crate::node::Node;

/// Packed weights are filled up with zeros. They may grow by this share,
const MAX_GROWTH: f64 = 0.25;
/// or by this many bytes.
const ALLOWED_GROWTH_BYTES: usize = 64 << 10;
/// A sum of this many products of centred codes cannot pass i32.
const MAX_TERMS_WITHOUT_WRAPPING: i64 = 1 << 15;

/// The i32 product with a matrix, whose zero point may differ by column.
pub(super) fn packed_matmul(b: &Builder, left: Codes, right: Codes) -> Result<Option<Tensor>> {
    let (Some((_, outer)), &[_, columns]) = (left.codes.shape().split_last(), right.codes.shape())
    else {
        return Ok(None);
    };
    if right.codes.as_constant().is_none() || right.zero_point.is_some_and(|own| own.rank() > 1) {
        return Ok(None);
    }
    let filters = b.transpose(right.codes, &[1, 0])?;
    let Some(product) = product(b, left, &filters, right.zero_point, &[])? else {
        return Ok(None);
    };
    (b.emit(product, DType::I32, [outer, &[columns]].concat())).map(Some)
}

/// The i32 convolution that the node's attributes describe.
pub(super) fn packed_conv(
    b: &Builder,
    node: &Node,
    input: Codes,
    weights: Codes,
) -> Result<Option<Tensor>> {
    let x = input.codes;
    let sizes = kernel_sizes(node, x, weights.codes)?;
    if weights.codes.as_constant().is_none() || sizes.len() > 2 || group_count(node, "group")? > 1 {
        return Ok(None);
    }
    let windows = windows_over(b, node, x, &sizes)?;
    let filters = b.move_axis(weights.codes, 1, -1)?;
    let Some(product) = product(b, input, &filters, weights.zero_point, &windows)? else {
        return Ok(None);
    };
    let mut shape = vec![x.dim(0)?, filters.dim(0)?];
    shape.extend(window::counts(b, &windows, spatial_lens(x)?, false)?);
    b.emit(product, DType::I32, shape).map(Some)
}

/// `filters` is `[filters, an axis for each window.., channels]`.
fn product(
    b: &Builder,
    input: Codes,
    filters: &Tensor,
    zero_points: Option<&Tensor>,
    windows: &[Window],
) -> Result<Option<IntegerProduct>> {
    let (Some(stored), Some(padding)) = (filters.as_constant(), fixed_padding(windows)) else {
        return Ok(None);
    };
    let shape = stored.layout.shape();
    let count = filters.dim(0)?;
    let bytes = stored.size_bytes();
    let is_for_each_filter = |own: &Tensor| own.fixed_count() == Some(1) || own.shape() == [count];
    let channels = input.codes.dim(-1 - windows.len() as i64)?;
    let is_supported = b.is_for_cpu()
        && (1..=stored.storage.buffer().bytes().len()).contains(&bytes)
        && (channels.fixed().is_none() || channels == filters.dim(-1)?)
        && (input.zero_point).is_none_or(|own| own.fixed_count() == Some(1) && own.rank() <= 1)
        && zero_points.is_none_or(is_for_each_filter);
    if !is_supported {
        return Ok(None);
    }
    let growth = packed_shape(shape[0], bytes / shape[0])
        .iter()
        .product::<usize>()
        - bytes;
    if growth > ALLOWED_GROWTH_BYTES.max((bytes as f64 * MAX_GROWTH) as usize) {
        return Ok(None);
    }

    let mut offset = match zero_points {
        Some(given) => b.cast(&b.flatten(given)?, DType::I32)?,
        None => b.scalar(DType::I32, 0)?,
    };
    if filters.dtype() == DType::U8 {
        offset = b.sub(offset, 128)?;
    }
    let offset = b.contiguous(&b.broadcast_to(&offset, &[count])?)?;
    let packed = b.pack_codes(stored)?;
    Ok(Some(IntegerProduct {
        input: b.value(input.codes)?,
        zero_point: b.optional_value(input.zero_point)?,
        weight: b.value(&packed.weight)?,
        has_small_weights: packed.has_small_weights,
        weight_sums: b.value(&packed.sums)?,
        weight_zero_points: b.optional_value(unless_zero(b, Some(&offset))?)?,
        offsets: None,
        scales: None,
        bias: None,
        requantization: None,
        residual: None,
        dtype: DType::I32,
        channels: shape[windows.len() + 1],
        kernel_size: shape[1..=windows.len()].to_vec(),
        stride: windows.iter().map(|window| window.stride).collect(),
        padding,
        dilation: windows.iter().map(|window| window.dilation).collect(),
    }))
}

/// `left @ right` in f32, if both were dequantised from codes.
pub(super) fn dequantized_matmul(
    b: &Builder,
    left: &Tensor,
    right: &Tensor,
) -> Result<Option<Tensor>> {
    let multiply = |left: Codes, right: Codes| packed_matmul(b, left, right);
    dequantized_product(b, [left, right], -1, multiply)
}

/// A `Conv` node's result, if its input and its weights were dequantised from codes.
pub(super) fn dequantized_conv(b: &Builder, node: &Node) -> Result<Option<Tensor>> {
    let [x, weight] = [node.input(0)?, node.input(1)?];
    let bias = node.optional(2);
    let is_for_each_filter = |own: &Tensor| weight.shape().get(..1) == Some(own.shape());
    if !bias.is_none_or(|own| own.dtype() == DType::F32 && is_for_each_filter(own)) {
        return Ok(None);
    }
    let multiply = |input: Codes, weights: Codes| packed_conv(b, node, input, weights);
    match (dequantized_product(b, [x, weight], 0, multiply)?, bias) {
        (Some(y), Some(bias)) => b.add(&y, b.along_axis_of(bias, &y, 1)?).map(Some),
        (y, _) => Ok(y),
    }
}

/// Scales the sums that `multiply` gives. The input must have one scale, and the weights one for
/// each filter at most. Those lie along axis 0 for a convolution, and along -1 for a matrix.
fn dequantized_product(
    b: &Builder,
    [x, weight]: [&Tensor; 2],
    filter_axis: i64,
    multiply: impl FnOnce(Codes, Codes) -> Result<Option<Tensor>>,
) -> Result<Option<Tensor>> {
    let (Some(input), Some(weights)) = (b.codes_of(x)?, b.codes_of(weight)?) else {
        return Ok(None);
    };
    let (Some(count), Ok(Dim::Fixed(filters @ 1..))) =
        (weight.fixed_count(), weight.dim(filter_axis))
    else {
        return Ok(None);
    };
    let is_for_each_filter = |own: &Tensor| {
        own.rank() == 0
            || own.fixed_count() == Some(filters)
                && own.dim(filter_axis).ok() == Some(filters.into())
    };
    let holds = |own: &Quantized, test: &dyn Fn(&Tensor) -> bool| {
        test(&own.scale) && own.zero_point.as_ref().is_none_or(test)
    };
    if count / filters > MAX_TERMS_WITHOUT_WRAPPING
        || !holds(&input, &|own| own.rank() == 0)
        || !holds(&weights, &is_for_each_filter)
    {
        return Ok(None);
    }
    let zero_points = weights.zero_point.map(|own| b.flatten(&own)).transpose()?;
    let left = Codes::new(&input.codes, input.zero_point.as_ref())?;
    let Some(sums) = multiply(left, Codes::new(&weights.codes, zero_points.as_ref())?)? else {
        return Ok(None);
    };
    let scales = b.mul(b.flatten(&weights.scale)?, input.scale)?;
    let channel_axis = if filter_axis == 0 { 1 } else { -1 };
    let scales = b.along_axis_of(&scales, &sums, channel_axis)?;
    b.mul(b.cast(&sums, DType::F32)?, scales).map(Some)
}
