//! Matrix products and convolutions of 8-bit codes, with exact sums.
//!
//! Those that the CPU's integer kernel does not take run on the float kernels, which read i8 weights
//! as they are stored. A sum in f32 is exact up to 2^24, so a long one is cut into parts, which are
//! added in i32.

use tenside_core::error::Result;
use tenside_core::tensor::DType;
use tenside_graph::Dim;

use super::conv::convolve;
use super::packed_products::{packed_conv, packed_matmul};
use super::quantization::{Codes, Quantization, along_axis, centered, unless_zero};
use super::translation::Family;
use super::translation::Translation::One;
use super::window::{group_count, kernel_sizes};
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("MatMulInteger", One(matmul_integer)),
    ("QLinearMatMul", One(qlinear_matmul)),
    ("ConvInteger", One(conv_integer)),
    ("QLinearConv", One(qlinear_conv)),
];

/// A term is at most 255 × 128, so this many cannot pass 2^24.
const MAX_TERMS_IN_F32: i64 = 512;
/// A sum that needs more parts is taken whole, in f64.
const MAX_PARTS: i64 = 64;
/// A weight exists twice while it is packed. So it must be no more than this share of all of them,
const MAX_COPIED_SHARE: f64 = 0.25;
/// or no larger than this.
const ALWAYS_COPIED_BYTES: usize = 1 << 20;

impl Codes<'_> {
    /// The same numbers as i8 codes, with an i32 zero point unless that is zero.
    fn signed(self, b: &Builder) -> Result<(Tensor, Option<Tensor>)> {
        let mut codes = self.codes.clone();
        let mut zero_point = match self.zero_point {
            Some(given) => b.cast(given, DType::I32)?,
            None => b.scalar(DType::I32, 0)?,
        };
        if codes.dtype() == DType::U8 {
            // The subtraction and the conversion both wrap.
            codes = b.cast(&b.sub(codes, 128)?, DType::I8)?;
            zero_point = b.sub(zero_point, 128)?;
        }
        Ok((codes, unless_zero(b, Some(&zero_point))?.cloned()))
    }
}

/// How a sum is taken: the dtype of its terms, and the start and the length of each part.
struct Parts {
    dtype: DType,
    ranges: Vec<[Dim; 2]>,
}

impl Parts {
    /// For a sum along an axis of length `len`, in which each index gives `terms` terms.
    fn new(len: Dim, terms: Dim) -> Self {
        let (Dim::Fixed(len @ 1..), Dim::Fixed(terms @ 1..=MAX_TERMS_IN_F32)) = (len, terms) else {
            return Self::whole(len);
        };
        let count = (len - 1) / (MAX_TERMS_IN_F32 / terms) + 1;
        if count > MAX_PARTS {
            return Self::whole(len.into());
        }
        let start = |part: i64| len * part / count;
        let range = |part| [start(part), start(part + 1) - start(part)].map(Dim::Fixed);
        Self {
            dtype: DType::F32,
            ranges: (0..count).map(range).collect(),
        }
    }

    fn whole(len: Dim) -> Self {
        Self {
            dtype: DType::F64,
            ranges: vec![[0.into(), len]],
        }
    }

    /// The i32 total of the float sums that `part` gives for each start and length.
    fn total(&self, b: &Builder, part: impl Fn(Dim, Dim) -> Result<Tensor>) -> Result<Tensor> {
        let sums = |[start, len]: [Dim; 2]| self.to_i32(b, &part(start, len)?);
        let mut rest = self.ranges[1..].iter();
        rest.try_fold(sums(self.ranges[0])?, |total, &range| {
            b.add(&total, b.reshape(&sums(range)?, total.shape())?)
        })
    }

    /// A sum that is past i32 wraps, as it does in integers.
    fn to_i32(&self, b: &Builder, sums: &Tensor) -> Result<Tensor> {
        match self.dtype {
            DType::F32 => b.cast(sums, DType::I32),
            _ => b.cast(&b.cast(sums, DType::I64)?, DType::I32),
        }
    }
}

/// A vector has an element for each row of `left`. Anything else broadcasts as it is.
fn per_row(b: &Builder, own: &Tensor, left: &Tensor) -> Result<Tensor> {
    match own.rank() {
        1 => along_axis(b, own, left.rank().min(2), 0),
        _ => Ok(own.clone()),
    }
}

/// A tensor with one element becomes a scalar, so that it adds no axis to a result.
pub(super) fn per_column(b: &Builder, own: &Tensor) -> Result<Tensor> {
    match own.fixed_count() {
        Some(1) => b.reshape(own, &[]),
        _ => Ok(own.clone()),
    }
}

/// Whether a packed copy of these weights adds little to the import's memory. Without one, u8 weights
/// are copied too.
fn may_copy(b: &Builder, weights: &Tensor) -> bool {
    let share = b.state().weight_bytes as f64 * MAX_COPIED_SHARE;
    let max_bytes = ALWAYS_COPIED_BYTES.max(share as usize);
    weights.dtype() == DType::U8
        || (weights.as_constant()).is_some_and(|own| own.size_bytes() <= max_bytes)
}

/// The i32 product. The zero points may differ by row on the left, and by column on the right.
pub(super) fn integer_matmul(b: &Builder, left: Codes, right: Codes) -> Result<Tensor> {
    if may_copy(b, right.codes)
        && let Some(sums) = packed_matmul(b, left, right)?
    {
        return Ok(sums);
    }
    let (weights, offset) = right.signed(b)?;
    let depth_axis = if weights.rank() == 1 { 0 } else { -2 };
    let depth = weights.dim(depth_axis)?;
    let parts = Parts::new(depth, 1.into());
    let zero_point = left.zero_point.map(|own| per_row(b, own, left.codes));
    let x = centered(b, left.codes, zero_point.transpose()?.as_ref(), parts.dtype)?;
    // The parts would not notice that the two differ in depth.
    let x = b.reshape(&x, &[&x.shape()[..x.axis(-1)?], &[depth]].concat())?;
    let sums = parts.total(b, |start, len| {
        let own = b.narrow(&weights, depth_axis, start, len)?;
        b.matmul(&b.narrow(&x, -1, start, len)?, &own)
    })?;
    let Some(offset) = offset else {
        return Ok(sums);
    };
    let row_sums = parts.to_i32(b, &b.sum(&x, &[-1], weights.rank() > 1)?)?;
    let corrected = b.sub(&sums, b.mul(row_sums, per_column(b, &offset)?)?)?;
    b.reshape(&corrected, sums.shape())
}

/// The i32 convolution. The weights may have a zero point for each output channel.
fn integer_conv(b: &Builder, node: &Node, input: Codes, weights: Codes) -> Result<Tensor> {
    if may_copy(b, weights.codes)
        && let Some(sums) = packed_conv(b, node, input, weights)?
    {
        return Ok(sums);
    }
    let (weights, offset) = weights.signed(b)?;
    let groups = Dim::Fixed(group_count(node, "group")?);
    let [filters, depth] = [weights.dim(0)?, weights.dim(1)?];
    let window = &kernel_sizes(node, input.codes, &weights)?[..];
    let parts = Parts::new(depth, b.size_product(window)?);
    let zero_point = input.zero_point.map(|own| b.reshape(own, &[]));
    // Padding adds zeros to this, as ONNX asks.
    let x = centered(
        b,
        input.codes,
        zero_point.transpose()?.as_ref(),
        parts.dtype,
    )?;
    let batch = x.dim(0)?;
    let with_channels = |channels: &[Dim]| [&[batch], channels, &x.shape()[2..]].concat();
    let grouped = b.reshape(&x, &with_channels(&[groups, depth]))?;
    let sums = parts.total(b, |start, len| {
        let shape = with_channels(&[b.size_mul(groups, len)?]);
        let part = b.reshape(&b.narrow(&grouped, 2, start, len)?, &shape)?;
        convolve(b, node, &part, &b.narrow(&weights, 1, start, len)?, None)
    })?;
    let Some(offset) = offset else {
        return Ok(sums);
    };
    let ones = b.full(parts.dtype, &[&[groups, 1.into()], window].concat(), 1)?;
    let window_sums = convolve(b, node, &b.sum(&grouped, &[2], false)?, &ones, None)?;
    let mut window_sums = parts.to_i32(b, &window_sums)?;
    if groups != 1.into() && groups != filters {
        let group_of = b.floor_div(b.arange(DType::I64, filters)?, b.size_div(filters, groups)?)?;
        window_sums = b.take(&window_sums, &group_of, 1)?;
    }
    let offset = along_axis(b, &offset, sums.rank(), 1)?;
    b.reshape(&b.sub(&sums, b.mul(window_sums, offset)?)?, sums.shape())
}

fn matmul_integer(b: &Builder, node: &Node) -> Result<Tensor> {
    integer_matmul(b, Codes::of(node, 0, 2)?, Codes::of(node, 1, 3)?)
}

fn conv_integer(b: &Builder, node: &Node) -> Result<Tensor> {
    integer_conv(b, node, Codes::of(node, 0, 2)?, Codes::of(node, 1, 3)?)
}

/// Quantises i32 sums, whose own scale is `scale`, by the node's inputs from `first` on.
pub(super) fn requantize(
    b: &Builder,
    node: &Node,
    first: usize,
    sums: &Tensor,
    scale: &Tensor,
) -> Result<Tensor> {
    let output = Quantization::per_tensor(b, node, first)?;
    let factor = b.widen(&b.div(scale, &output.scale)?)?;
    let steps = b.mul(b.cast(sums, factor.dtype())?, factor)?;
    output.codes_of(b, &steps, node.input(first + 1)?.dtype())
}

fn qlinear_matmul(b: &Builder, node: &Node) -> Result<Tensor> {
    let sums = integer_matmul(b, Codes::of(node, 0, 2)?, Codes::of(node, 3, 5)?)?;
    let of_rows = per_row(b, node.input(1)?, node.input(0)?)?;
    let scale = b.mul(of_rows, per_column(b, node.input(4)?)?)?;
    requantize(b, node, 6, &sums, &scale)
}

fn qlinear_conv(b: &Builder, node: &Node) -> Result<Tensor> {
    let mut sums = integer_conv(b, node, Codes::of(node, 0, 2)?, Codes::of(node, 3, 5)?)?;
    let rank = sums.rank();
    if let Some(bias) = node.optional(8) {
        sums = b.add(sums, along_axis(b, bias, rank, 1)?)?;
    }
    let of_filters = along_axis(b, node.input(4)?, rank, 1)?;
    let scale = b.mul(b.reshape(node.input(1)?, &[])?, of_filters)?;
    requantize(b, node, 6, &sums, &scale)
}
