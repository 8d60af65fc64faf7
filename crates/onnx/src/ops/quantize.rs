//! The ops that turn floats into quantised codes, and back.

use tenside_core::error::{Result, ensure};
use tenside_core::tensor::{DType, Kind};
use tenside_graph::ops;

use super::quantization::{Quantization, along_axis};
use super::translation::Family;
use super::translation::Translation::{Many, One};
use crate::builder::{Builder, Tensor};
use crate::element_type::ElementType;
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("QuantizeLinear", One(quantize_linear)),
    ("DequantizeLinear", One(dequantize_linear)),
    ("DynamicQuantizeLinear", Many(dynamic_quantize_linear)),
];

/// An attribute that holds an element type's number, or 0 for the default.
fn element_type(node: &Node, name: &str) -> Result<Option<ElementType>> {
    Ok(node.int(name)?.filter(|&own| own != 0).map(ElementType))
}

/// Applies `function` to `x`, with the scale and the zero point of the tensor, an axis or each block.
fn with_quantization(
    b: &Builder,
    node: &Node,
    x: &Tensor,
    function: impl FnOnce(&Quantization, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let given = Quantization::of(node, 1)?;
    let axis = node.int_or("axis", 1)?;
    let block_len = node.int_or("block_size", 0)?;
    if block_len != 0 && given.scale.fixed_count() != Some(1) {
        return given.in_blocks(b, x, axis, block_len, function);
    }
    let aligned = given.map(|own| along_axis(b, own, x.rank(), axis))?;
    b.reshape(&function(&aligned, x)?, x.shape())
}

/// The dtype that holds the codes, and whether they have only four bits.
fn code_type(node: &Node) -> Result<(DType, bool)> {
    let of_zero_point = node.optional(2).map(|x| (x.dtype(), x.is_four_bit()));
    let stated = match element_type(node, "output_dtype")? {
        None => return Ok(of_zero_point.unwrap_or((DType::U8, false))),
        Some(ElementType::INT4) => (DType::I8, true),
        Some(ElementType::UINT4) => (DType::U8, true),
        Some(other) => (other.dtype()?, false),
    };
    ensure!(
        of_zero_point.is_none_or(|own| own == stated),
        InvalidDtype,
        "output_dtype must be the element type of the zero point"
    );
    Ok(stated)
}

pub(super) fn quantize_linear(b: &Builder, node: &Node) -> Result<Tensor> {
    let (dtype, is_four_bit) = code_type(node)?;
    let saturate = node.flag("saturate", true)?;
    let precision = match (element_type(node, "precision")?, node.input(1)?.dtype()) {
        (Some(stated), _) => stated.dtype()?,
        (None, DType::I32) => DType::F64,
        (None, of_scale) => of_scale,
    };
    let x = b.cast(node.input(0)?, precision)?;
    let codes = with_quantization(b, node, &x, |quantization, x| {
        if dtype.kind() != Kind::SmallFloat {
            return quantization.quantize(b, x, dtype);
        }
        let steps = b.div(x, b.cast(&quantization.scale, precision)?)?;
        let convert = ops::ToDtype {
            input: b.value(&quantization.plus_zero_point(b, b.widen(&steps)?)?)?,
            dtype: Some(dtype),
            like: None,
            saturate,
        };
        b.emit(convert, dtype, steps.shape().to_vec())
    })?;
    match (is_four_bit, dtype) {
        (false, _) => Ok(codes),
        (true, DType::U8) => Ok(b.minimum(codes, 15)?.into_four_bit()),
        (true, _) => Ok(b.clip(&codes, -8, 7)?.into_four_bit()),
    }
}

pub(super) fn dequantize_linear(b: &Builder, node: &Node) -> Result<Tensor> {
    let dtype = match element_type(node, "output_dtype")? {
        Some(stated) => stated.dtype()?,
        None => node.input(1)?.dtype(),
    };
    with_quantization(b, node, node.input(0)?, |quantization, codes| {
        b.cast(&quantization.dequantize(b, codes)?, dtype)
    })
}

fn dynamic_quantize_linear(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let (codes, quantization) = Quantization::dynamic(b, node.input(0)?)?;
    let mut results = vec![codes, quantization.scale];
    results.extend(quantization.zero_point);
    Ok(results)
}
