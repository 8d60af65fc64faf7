//! The ops that scale, fill in, encode and rearrange features.

use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::kernel::ReduceKind;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{self, Border, PadMode, Predicate};

use super::attributes::{float_vector, refuse_strings};
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) fn scaler(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let dtype = match x.dtype() {
        DType::F64 => DType::F64,
        _ => DType::F32,
    };
    let mut y = b.cast(x, dtype)?;
    if let Some(offset) = float_vector(b, node, "offset", dtype)? {
        y = b.sub(y, per_feature(b, x, &offset)?)?;
    }
    if let Some(scale) = float_vector(b, node, "scale", dtype)? {
        y = b.mul(y, per_feature(b, x, &scale)?)?;
    }
    b.cast(&y, DType::F32)
}

/// A vector with one number for all features or one for each, as one with a number for each.
fn per_feature(b: &Builder, x: &Tensor, numbers: &Tensor) -> Result<Tensor> {
    match numbers.fixed_count() {
        Some(1) => b.squeeze(numbers, &[0]),
        count => {
            let features = x.dim(-1)?;
            ensure!(
                features.fixed().is_none() || features.fixed() == count,
                InvalidShape,
                "{numbers} must have one number, or one for each feature of {x}"
            );
            b.broadcast_to(numbers, &[features])
        }
    }
}

pub(super) fn normalizer(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = b.cast(node.input(0)?, DType::F32)?;
    ensure!(x.rank() <= 2, InvalidShape, "{x} must have rank 1 or 2");
    let kind = match node.string_or("norm", "MAX")? {
        "MAX" => ReduceKind::Max,
        "L1" => ReduceKind::Norm { p: 1.0 },
        "L2" => ReduceKind::Norm { p: 2.0 },
        other => return Err(unsupported_setting("norm", other)),
    };
    let norm = b.reduce(kind, &x, &[-1], true)?;
    b.div(&x, b.select(&b.equal(&norm, 0.0)?, 1.0, &norm)?)
}

pub(super) fn binarizer(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let compared = match x.dtype().is_float() {
        true => x.clone(),
        false => b.cast(x, DType::F64)?,
    };
    let is_above = b.less(node.float_or("threshold", 0.0)?, compared)?;
    b.cast(&is_above, x.dtype())
}

pub(super) fn imputer(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let floats = node.floats("imputed_value_floats")?.unwrap_or_default();
    let integers = node.ints("imputed_value_int64s")?.unwrap_or_default();
    let replaced_float = node.float_or("replaced_value_float", 0.0)?;
    let replaced_integer = node.int_or("replaced_value_int64", 0)?;
    let (is_missing, imputed) = match (x.dtype().is_float(), floats.len(), integers.len()) {
        (true, 1.., 0) if replaced_float.is_nan() => (
            b.classify(Predicate::IsNan, x)?,
            b.float_vector(x.dtype(), floats)?,
        ),
        (true, 1.., 0) => (
            b.equal(x, replaced_float)?,
            b.float_vector(x.dtype(), floats)?,
        ),
        (false, 0, 1..) => (
            b.equal(x, replaced_integer)?,
            b.int_vector(x.dtype(), integers.to_vec())?,
        ),
        _ => bail!(InvalidFile, "it needs imputed values of the kind of {x}"),
    };
    b.select(&is_missing, per_feature(b, x, &imputed)?, x)
}

pub(super) fn extract_features(b: &Builder, node: &Node) -> Result<Tensor> {
    let picked = b.take(node.input(0)?, &b.flatten(node.input(1)?)?, -1)?;
    match picked.rank() {
        1 => b.unsqueeze(&picked, &[0]),
        _ => Ok(picked),
    }
}

/// Joins the inputs' features. Each input is cut or padded with zeros to its stated width.
pub(super) fn feature_vectorizer(b: &Builder, node: &Node) -> Result<Tensor> {
    let inputs = node.inputs()?;
    let widths = node.required("inputdimensions", |_, name| node.ints(name))?;
    ensure!(
        widths.len() == inputs.len() && widths.iter().all(|&width| width >= 0),
        InvalidFile,
        "inputdimensions must have a width for each input"
    );
    let columns = |(x, &width): (&Tensor, &i64)| {
        let (rows, len) = match x.shape() {
            [] | [_] => (Dim::Fixed(1), b.size_product(x.shape())?),
            [rows, rest @ ..] => (*rows, b.size_product(rest)?),
        };
        let matrix = b.reshape(&b.cast(x, DType::F32)?, &[rows, len])?;
        let border = Border {
            axis: 1,
            before: Dim::Fixed(0),
            after: b.size_max(b.size_sub(width, len)?, 0)?,
        };
        let padded = b.pad(&matrix, vec![border], PadMode::Constant, 0)?;
        b.narrow(&padded, 1, 0, width)
    };
    let parts = inputs.iter().zip(widths).map(columns);
    b.concat(&parts.collect::<Result<Vec<_>>>()?, 1)
}

/// For each element of `x`, the index of the last key that equals it, or the number of keys if none
/// does. NaN equals NaN.
fn find_keys(b: &Builder, keys: &Tensor, x: &Tensor) -> Result<Tensor> {
    let argsort = ops::Sort {
        input: b.value(keys)?,
        axis: 0,
        descending: false,
        gives_indices: true,
    };
    let order = b.emit(argsort, DType::I64, keys.shape().to_vec())?;
    let sorted = b.take(keys, &order, 0)?;
    let search = |right| {
        let search = ops::SearchSorted {
            sorted: b.value(&sorted)?,
            values: b.value(x)?,
            right,
        };
        b.emit(search, DType::I64, x.shape().to_vec())
    };
    let end = search(true)?;
    let last = b.select(&b.less(search(false)?, &end)?, &end, 0)?;
    let absent = b.int_vector(DType::I64, vec![keys.fixed_dim(0)?])?;
    b.take(&b.concat(&[absent, order], 0)?, &last, 0)
}

pub(super) fn one_hot_encoder(b: &Builder, node: &Node) -> Result<Tensor> {
    refuse_strings(node, &["cats_strings"])?;
    let categories = node.required("cats_int64s", |_, name| node.ints(name))?;
    let count = categories.len() as i64;
    let x = node.input(0)?;
    let keys = b.int_vector(DType::I64, categories.to_vec())?;
    let mut places = find_keys(b, &keys, &b.cast(x, DType::I64)?)?;
    if x.dtype().is_float() {
        // The cast has made NaN 0.
        places = b.select(&b.classify(Predicate::IsNan, x)?, count, places)?;
    }
    let all_places = b.arange(DType::I64, count)?;
    if !node.flag("zeros", true)? {
        // An unknown category must fail the run, as its index here does.
        places = b.take(&all_places, &places, 0)?;
    }
    let is_hot = b.equal(b.unsqueeze(&places, &[-1])?, all_places)?;
    b.cast(&is_hot, DType::F32)
}

/// `LabelEncoder`'s `keys` or `values`, from whichever attribute has them.
fn encoder_list(b: &Builder, node: &Node, role: &str) -> Result<Tensor> {
    let integers = node.ints(&format!("{role}_int64s"))?;
    let integers = integers.filter(|all| !all.is_empty());
    let integers = integers.map(|all| b.int_vector(DType::I64, all.to_vec()));
    let forms = [
        integers.transpose()?,
        float_vector(b, node, &format!("{role}_floats"), DType::F32)?,
        node.tensor(&format!("{role}_tensor"))?,
    ];
    let mut given = forms.into_iter().flatten();
    let only = given.next().filter(|_| given.next().is_none());
    b.flatten(&only.ok_or_else(|| error!(InvalidFile, "it needs one list of {role}"))?)
}

pub(super) fn label_encoder(b: &Builder, node: &Node) -> Result<Tensor> {
    refuse_strings(node, &["classes_strings", "keys_strings", "values_strings"])?;
    node.has_no_effect("default_string");
    let x = node.input(0)?;
    let keys = encoder_list(b, node, "keys")?;
    let values = encoder_list(b, node, "values")?;
    ensure!(
        keys.dtype() == x.dtype() && keys.shape() == values.shape(),
        InvalidFile,
        "the keys {keys} must have the element type of {x}, and the length of the values {values}"
    );
    let default_float = node.float_or("default_float", -0.0)?;
    let default_integer = node.int_or("default_int64", -1)?;
    let default = match node.tensor("default_tensor")? {
        Some(tensor) => tensor,
        None if values.dtype().is_float() => b.scalar(values.dtype(), default_float)?,
        None => b.scalar(values.dtype(), default_integer)?,
    };
    let table = b.concat(&[values, b.reshape(&default, &[Dim::Fixed(1)])?], 0)?;
    b.take(&table, &find_keys(b, &keys, x)?, 0)
}
