//! Reads what many of the domain's ops have: rows of features, labels, and long lists of numbers.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::tensor::DType;

use crate::builder::{Builder, Tensor};
use crate::node::Node;

/// How many of a tensor's elements are read at a time.
const READ_LEN: i64 = 1 << 16;

/// The features as a matrix. A vector is one row.
pub(super) fn rows(b: &Builder, x: &Tensor) -> Result<Tensor> {
    match x.rank() {
        1 => b.unsqueeze(x, &[0]),
        2 => Ok(x.clone()),
        _ => bail!(InvalidShape, "the features {x} must have rank 1 or 2"),
    }
}

pub(super) fn refuse_strings(node: &Node, names: &[&str]) -> Result<()> {
    for name in names {
        ensure!(
            node.strings(name)?.is_none_or(<[String]>::is_empty),
            Unsupported,
            "strings, as in {name}, are not supported; export the model with integers instead"
        );
    }
    Ok(())
}

/// A classifier's labels, from the attribute `name`.
pub(super) fn class_labels<'a>(node: &Node<'a>, name: &str) -> Result<&'a [i64]> {
    refuse_strings(node, &["classlabels_strings"])?;
    let labels = node.ints(name)?.unwrap_or_default();
    ensure!(!labels.is_empty(), InvalidFile, "{name} is missing");
    Ok(labels)
}

/// A list of floats as a vector, unless it is missing or empty.
pub(super) fn float_vector(
    b: &Builder,
    node: &Node,
    name: &str,
    dtype: DType,
) -> Result<Option<Tensor>> {
    let numbers = node.floats(name)?.filter(|all| !all.is_empty());
    numbers.map(|all| b.float_vector(dtype, all)).transpose()
}

/// The elements of a tensor attribute, however many there are. A missing one has none.
pub(super) fn tensor_elements(b: &Builder, node: &Node, name: &str) -> Result<Vec<f64>> {
    let Some(tensor) = node.tensor(name)? else {
        return Ok(Vec::new());
    };
    let vector = b.flatten(&tensor)?;
    let len = vector.fixed_dim(0)?;
    b.state().charge.add(len as usize * size_of::<f64>())?;
    let mut elements = Vec::with_capacity(len as usize);
    for start in (0..len).step_by(READ_LEN as usize) {
        let part = b.narrow(&vector, 0, start, READ_LEN.min(len - start))?;
        let Some(numbers) = b.known_floats(&part)? else {
            bail!(
                LimitExceeded,
                "{name} is past the limit on constant folding"
            );
        };
        elements.extend(numbers);
    }
    Ok(elements)
}

/// The numbers in a list of floats, or in its twin `{name}_as_tensor`.
pub(super) fn floats_or_tensor(b: &Builder, node: &Node, name: &str) -> Result<Vec<f64>> {
    let listed = node.floats(name)?.unwrap_or_default();
    b.state().charge.add(size_of_val(&*listed))?;
    let in_tensor = tensor_elements(b, node, &format!("{name}_as_tensor"))?;
    ensure!(
        listed.is_empty() || in_tensor.is_empty(),
        InvalidFile,
        "it has both {name} and {name}_as_tensor"
    );
    Ok(if listed.is_empty() { in_tensor } else { listed })
}

/// Refuses one of several parallel lists if it lacks the others' length.
pub(super) fn check_len<T>(name: &str, list: &[T], len: usize) -> Result<()> {
    ensure!(
        list.len() == len,
        InvalidFile,
        "{name} has {} entries, not {len}",
        list.len()
    );
    Ok(())
}

/// A list of integers that must have this length.
pub(super) fn parallel_ints<'a>(node: &Node<'a>, name: &str, len: usize) -> Result<&'a [i64]> {
    let list = node.ints(name)?.unwrap_or_default();
    check_len(name, list, len)?;
    Ok(list)
}
