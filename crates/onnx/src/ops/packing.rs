//! Codes that are packed into words, and GGUF's blocks as bytes.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::BinaryFn;
use tenside_core::tensor::{DType, Kind};
use tenside_graph::Dim;
use tenside_graph::ops::{self, Border, PadMode};

use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("Pack", One(pack)),
    ("Unpack", One(unpack)),
    ("DequantizePacked", One(dequantize_packed)),
];

/// Codes are the digits of numbers, lowest first, and those numbers' bits follow each other.
struct Digits {
    radix: i64,
    /// How many digits a number has.
    count: i64,
    /// How many bits a number takes.
    bits: i64,
}

impl Digits {
    fn of(node: &Node) -> Result<Self> {
        let given = ["bits", "radix", "group_size"].map(|name| node.int(name));
        let [bits, radix, count] = given;
        let (radix, count) = match (bits?, radix?, count?) {
            (Some(bits @ 1..=8), None, None) => (1i64 << bits, 1),
            (None, Some(radix @ 2..=256), Some(count @ 1..=62)) => (radix, count),
            _ => bail!(
                InvalidAttribute,
                "it needs bits from 1 to 8, or else a radix from 2 to 256 and a group_size"
            ),
        };
        let Some(limit) = radix.checked_pow(count as u32) else {
            bail!(
                InvalidAttribute,
                "{count} digits of radix {radix} do not fit i64"
            );
        };
        let bits = i64::from((limit - 1).ilog2()) + 1;
        Ok(Self { radix, count, bits })
    }

    /// What each digit is worth.
    fn weights(&self, b: &Builder) -> Result<Tensor> {
        let weights = (0..self.count).map(|place| self.radix.pow(place as u32));
        b.int_vector(DType::I64, weights.collect())
    }
}

fn word_bits(dtype: DType) -> Result<i64> {
    ensure!(
        matches!(dtype, DType::U8 | DType::U32),
        InvalidDtype,
        "words must be of u8 or u32, not {dtype}"
    );
    Ok(8 * dtype.block_bytes() as i64)
}

/// The shape of `x`, with these lengths in place of its last.
fn with_last(x: &Tensor, lens: &[Dim]) -> Vec<Dim> {
    [&x.shape()[..x.rank().saturating_sub(1)], lens].concat()
}

fn append_zeros(b: &Builder, x: &Tensor, after: Dim) -> Result<Tensor> {
    let border = Border {
        axis: -1,
        before: Dim::Fixed(0),
        after,
    };
    b.pad(x, vec![border], PadMode::Constant, 0)
}

/// Reads the last axis of an i64 tensor as a stream of bits, `from` in each element, and cuts `len`
/// elements of `to` bits from it.
fn regroup(b: &Builder, x: &Tensor, from: i64, to: i64, len: Dim) -> Result<Tensor> {
    let overlapped = (to - 1) / from + 2;
    let padded = append_zeros(b, x, overlapped.into())?;
    let starts = b.mul(b.arange(DType::I64, len)?, to)?;
    let firsts = b.floor_div(&starts, from)?;
    let piece = |nth: i64| {
        let indices = b.add(&firsts, nth)?;
        let source = b.take(&padded, &indices, -1)?;
        let shift = b.sub(b.mul(indices, from)?, &starts)?;
        match nth {
            0 => b.arithmetic(BinaryFn::ShiftRight, source, b.sub(0, shift)?),
            _ => b.arithmetic(BinaryFn::ShiftLeft, source, shift),
        }
    };
    let joined = (1..overlapped).try_fold(piece(0)?, |joined, nth| {
        b.arithmetic(BinaryFn::BitwiseOr, joined, piece(nth)?)
    })?;
    b.arithmetic(BinaryFn::BitwiseAnd, joined, i64::MAX >> (63 - to))
}

fn pack(b: &Builder, node: &Node) -> Result<Tensor> {
    let digits = Digits::of(node)?;
    let dtype = node.dtype("output_type")?.unwrap_or(DType::U8);
    let word_bits = word_bits(dtype)?;
    let axis = node.int_or("axis", -1)?;
    let x = b.cast(&b.move_axis(node.input(0)?, axis, -1)?, DType::I64)?;
    let len = x.dim(-1)?;
    let groups = b.size_div_ceil(len, digits.count)?;
    let padded = append_zeros(b, &x, b.size_sub(b.size_mul(groups, digits.count)?, len)?)?;
    let grouped = b.reshape(&padded, &with_last(&x, &[groups, digits.count.into()]))?;
    let numbers = b.sum(&b.mul(grouped, digits.weights(b)?)?, &[-1], false)?;
    let word_count = b.size_div_ceil(b.size_mul(groups, digits.bits)?, word_bits)?;
    let words = regroup(b, &numbers, digits.bits, word_bits, word_count)?;
    b.move_axis(&b.cast(&words, dtype)?, -1, axis)
}

fn unpack(b: &Builder, node: &Node) -> Result<Tensor> {
    let digits = Digits::of(node)?;
    let axis = node.int_or("axis", -1)?;
    let x = b.move_axis(node.input(0)?, axis, -1)?;
    let word_bits = word_bits(x.dtype())?;
    let len = b.size(node.input(1)?)?;
    let groups = b.size_div_ceil(len, digits.count)?;
    let word_count = b.size_div_ceil(b.size_mul(groups, digits.bits)?, word_bits)?;
    let words = b.cast(&b.reshape(&x, &with_last(&x, &[word_count]))?, DType::I64)?;
    let numbers = b.unsqueeze(&regroup(b, &words, word_bits, digits.bits, groups)?, &[-1])?;
    let codes = b.remainder(b.floor_div(numbers, digits.weights(b)?)?, digits.radix)?;
    let shape = with_last(&x, &[b.size_mul(groups, digits.count)?]);
    let codes = b.reshape(&b.cast(&codes, DType::U8)?, &shape)?;
    b.move_axis(&b.narrow(&codes, -1, 0, len)?, -1, axis)
}

fn dequantize_packed(b: &Builder, node: &Node) -> Result<Tensor> {
    let format = node.required("format", Node::string)?;
    let is_named = |dtype: &&DType| {
        dtype.kind() == Kind::Block && format.strip_prefix("gguf:") == Some(dtype.name())
    };
    let Some(&dtype) = DType::ALL.iter().find(is_named) else {
        return Err(unsupported_setting("format", format));
    };
    let lens = node.required("shape", Node::ints)?;
    let block_len = dtype.block_len() as i64;
    ensure!(
        lens.iter().all(|&len| len >= 0) && lens.last().is_some_and(|len| len % block_len == 0),
        InvalidAttribute,
        "shape must have no negative length, and end in whole blocks of {block_len}"
    );
    let shape: Vec<_> = lens.iter().copied().map(Dim::Fixed).collect();
    let blocks = b.size_div(b.size_product(&shape)?, block_len)?;
    let bytes = b.reshape(
        node.input(0)?,
        &[blocks, (dtype.block_bytes() as i64).into()],
    )?;
    ensure!(
        bytes.dtype() == DType::U8,
        InvalidDtype,
        "{bytes} must be of u8"
    );
    let copy = ops::Copy {
        input: b.value(&bytes)?,
        unless_contiguous: true,
    };
    let input = b.value(&b.emit_like(copy, &bytes)?)?;
    let stored = b.emit(
        ops::Bitcast { input, dtype },
        dtype,
        [blocks, block_len.into()],
    )?;
    let output_dtype = node.dtype("output_dtype")?.unwrap_or(DType::F32);
    b.reshape(&b.cast(&b.widen(&stored)?, output_dtype)?, &shape)
}
