//! Weights of 2, 4 or 8 bits, with a scale for each block of them.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::BinaryFn;
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use crate::builder::{Builder, REST, Tensor};
use crate::node::{Node, unsupported_setting};
use crate::ops::quantization::{Quantization, centered, is_never_true};
use crate::ops::translation::Family;
use crate::ops::translation::Translation::One;

pub(in crate::ops) const OPS: Family = &[
    ("MatMulNBits", One(matmul_n_bits)),
    ("GatherBlockQuantized", One(gather_block_quantized)),
];

/// The elements in a block of `q4_0` or `q8_0`.
const BLOCK_LEN: i64 = 32;

fn bits_of(node: &Node) -> Result<i64> {
    match node.int_or("bits", 4)? {
        bits @ (2 | 4 | 8) => Ok(bits),
        other => Err(unsupported_setting("bits", other)),
    }
}

/// Gives each code on the last axis a byte of its own. A byte's low bits come first.
fn unpack(b: &Builder, bytes: &Tensor, bits: i64) -> Result<Tensor> {
    if bits == 8 {
        return Ok(bytes.clone());
    }
    let mut shape = bytes.shape().to_vec();
    shape[bytes.axis(-1)?] = b.size_mul(bytes.dim(-1)?, 8 / bits)?;
    let codes = |nth| {
        let shifted = b.arithmetic(BinaryFn::ShiftRight, bytes, nth * bits)?;
        b.arithmetic(BinaryFn::BitwiseAnd, shifted, (1 << bits) - 1)
    };
    let all = (0..8 / bits).map(codes).collect::<Result<Vec<_>>>()?;
    b.reshape(&b.stack(&all, -1)?, &shape)
}

fn bitcast(b: &Builder, x: &Tensor, dtype: DType, shape: &[Dim]) -> Result<Tensor> {
    let input = b.value(x)?;
    b.emit(ops::Bitcast { input, dtype }, dtype, shape.to_vec())
}

fn matmul_n_bits(b: &Builder, node: &Node) -> Result<Tensor> {
    // It is the least accuracy that is asked for, and the product is always exact.
    node.has_no_effect("accuracy_level");
    node.only_supports("weight_prepacked", 0)?;
    let bits = bits_of(node)?;
    let [columns, depth, block_len] =
        ["N", "K", "block_size"].map(|name| node.required(name, Node::int));
    let [columns, depth, block_len] = [columns?, depth?, block_len?];
    ensure!(
        columns > 0 && depth > 0 && block_len > 0,
        InvalidAttribute,
        "N, K and block_size must be positive"
    );
    let [x, packed] = [node.input(0)?, node.input(1)?];
    ensure!(
        packed.dtype() == DType::U8 && packed.fixed_count() != Some(0),
        Unsupported,
        "the weights {packed} must be of u8, and not empty"
    );
    let blocks = b.size_div_ceil(depth, block_len)?;
    let rows_of = |x: &Tensor| b.reshape(x, &[columns.into(), REST]);
    let per_block = |x: &Tensor| b.reshape(x, &[columns.into(), blocks, 1.into()]);
    let zero_point = match node.optional(3) {
        None => b.scalar(DType::U8, 1 << (bits - 1))?,
        Some(given) if given.dtype() == DType::U8 => {
            per_block(&b.narrow(&unpack(b, &rows_of(given)?, bits)?, 1, 0, blocks)?)?
        }
        Some(given) => per_block(given)?,
    };
    let each_block = Quantization {
        scale: per_block(node.input(2)?)?,
        zero_point: Some(zero_point),
    };
    let codes = unpack(b, &rows_of(packed)?, bits)?;
    let codes = b.reshape(&codes, &[columns.into(), blocks, block_len.into()])?;
    let repacked = match depth % BLOCK_LEN == 0 && block_len % BLOCK_LEN == 0 {
        true => repack(b, &codes, &each_block, bits)?,
        false => None,
    };
    let weights = match repacked {
        Some(repacked) => repacked,
        None => rows_of(&b.cast(&each_block.dequantize(b, &codes)?, x.dtype())?)?,
    };
    let weights = b.transpose(&b.narrow(&weights, 1, 0, depth)?, &[1, 0])?;
    b.linear(x, &weights, node.optional(5), x.dtype())
}

/// The same weights as rows of `q4_0` or `q8_0`, if one of those holds them exactly. Both have an
/// f16 scale, and no zero point. The codes are `[rows, blocks, block_len]`.
fn repack(
    b: &Builder,
    codes: &Tensor,
    each_block: &Quantization,
    bits: i64,
) -> Result<Option<Tensor>> {
    let Quantization { scale, zero_point } = each_block;
    let Some(zero_point) = zero_point.as_ref().filter(|own| own.dtype() == DType::U8) else {
        return Ok(None);
    };
    let half = b.cast(scale, DType::F16)?;
    let is_symmetric = is_never_true(b, &b.not_equal(zero_point, 1 << (bits - 1))?)?;
    if !is_never_true(b, &b.not_equal(b.cast(&half, scale.dtype())?, scale)?)?
        || (bits == 8 && !is_symmetric)
    {
        return Ok(None);
    }
    let [rows, blocks, block_len] = codes.dims()?;
    let parts = b.size_div(block_len, BLOCK_LEN)?;
    let shape = |last: i64| [rows, blocks, parts, last.into()];
    let (dtype, bytes) = if bits == 4 && is_symmetric {
        // The low halves of its bytes hold the first half of a block.
        let halves = b.split(&b.reshape(codes, &shape(BLOCK_LEN))?, 3, &[16.into(); 2])?;
        (DType::Q4_0, b.add(b.mul(&halves[1], 16)?, &halves[0])?)
    } else {
        // Subtraction in u8 wraps, which gives the bytes of i8.
        let signed = centered(b, codes, Some(zero_point), DType::U8)?;
        (DType::Q8_0, b.reshape(&signed, &shape(BLOCK_LEN))?)
    };
    let one = Dim::Fixed(1);
    let scale_bytes = bitcast(b, &half, DType::U8, &[rows, blocks, 2.into()])?;
    let scale_bytes = b.reshape(&scale_bytes, &[rows, blocks, one, 2.into()])?;
    let joined = b.concat(&[b.broadcast_to(&scale_bytes, &shape(2))?, bytes], 3)?;
    let shape = [rows, b.size_mul(blocks, block_len)?];
    bitcast(b, &b.reshape(&joined, &[rows, REST])?, dtype, &shape).map(Some)
}

/// Dequantises only what it gathers. An index that is out of range gives zeros.
fn gather_block_quantized(b: &Builder, node: &Node) -> Result<Tensor> {
    let [table, indices] = [node.input(0)?, node.input(1)?];
    let bits = bits_of(node)?;
    let is_packed = table.dtype() == DType::U8 && !table.is_four_bit();
    ensure!(
        is_packed || table.is_four_bit(),
        Unsupported,
        "the table {table} must be of u8 or of 4-bit integers"
    );
    let gather_axis = table.axis(node.int_or("gather_axis", 0)?)? as i64;
    let block_axis = table.axis(node.int_or("quantize_axis", 1)?)? as i64;
    ensure!(
        gather_axis != block_axis && (!is_packed || block_axis + 1 == table.rank() as i64),
        Unsupported,
        "the blocks must not lie along gather_axis, and packed ones must lie along the last axis"
    );
    let len = table.dim(gather_axis)?;
    let flat = b.cast(&b.flatten(indices)?, DType::I64)?;
    let is_inside = b.and(
        b.less_equal(b.size_sub(0, len)?, &flat)?,
        b.less(&flat, len)?,
    )?;
    let safe = b.select(&is_inside, flat, 0)?;
    let mut gathered = Quantization::of(node, 2)?.map(|own| b.take(own, &safe, gather_axis))?;
    let mut codes = b.take(table, &safe, gather_axis)?;
    if is_packed {
        codes = unpack(b, &codes, bits)?;
        let scales = gathered.scale.shape();
        gathered.zero_point = Some(match &gathered.zero_point {
            Some(given) => b.narrow(&unpack(b, given, bits)?, -1, 0, gathered.scale.dim(-1)?)?,
            None => b.full(DType::U8, scales, 1 << (bits - 1))?,
        });
    }
    let block_len = node.int_or("block_size", 128)?;
    let rows = gathered.in_blocks(b, &codes, block_axis, block_len, |each_block, codes| {
        b.cast(&each_block.dequantize(b, codes)?, gathered.scale.dtype())
    })?;
    let rows = b.select(&b.along_axis_of(&is_inside, &rows, gather_axis)?, &rows, 0)?;
    let (outer, rest) = rows.shape().split_at(gather_axis as usize);
    b.reshape(&rows, &[outer, indices.shape(), &rest[1..]].concat())
}
