//! Linear attention, in which each token updates a matrix of keys by values, and then reads it.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::UnaryFn;
use tenside_core::tensor::DType;
use tenside_graph::Dim;

use super::heads::split_heads;
use super::translation::Family;
use super::translation::Translation::Many;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[("LinearAttention", Many(linear_attention))];

/// `[batch, length, heads * size]` as `f32[length, batch, heads, 1, size]`.
fn by_token(b: &Builder, x: &Tensor, heads: i64) -> Result<Tensor> {
    let split = split_heads(b, &b.cast(x, DType::F32)?, heads)?;
    b.unsqueeze(&b.move_axis(&split, 2, 0)?, &[3])
}

/// The queries, the keys and the values, each with a head for each of the state's. Queries that
/// share one are the rows of a matrix.
fn operands(b: &Builder, node: &Node) -> Result<[Tensor; 3]> {
    let query_heads = node.required("q_num_heads", Node::int)?;
    let key_heads = node.required("kv_num_heads", Node::int)?;
    let heads = match node.int_or("v_num_heads", 0)? {
        0 => key_heads,
        given => given,
    };
    let query = by_token(b, node.input(0)?, query_heads)?;
    let key = by_token(b, node.input(1)?, key_heads)?;
    let value = by_token(b, node.input(2)?, heads)?;
    ensure!(
        query_heads % key_heads == 0
            && heads % key_heads == 0
            && (heads == key_heads || query_heads == key_heads),
        InvalidAttribute,
        "{key_heads} key heads do not fit {query_heads} query heads and {heads} value heads"
    );
    let [length, batch, _, one, size] = query.dims()?;
    let grouped = |rows: Dim| [length, batch, key_heads.into(), rows, size];
    let query = b.reshape(&query, &grouped((query_heads / key_heads).into()))?;
    let key = b.reshape(&key, &grouped(one))?;
    let value = b.reshape(&value, &[length, batch, heads.into(), one, value.dim(4)?])?;
    if heads == key_heads {
        return Ok([query, key, value]);
    }
    let shared = b.floor_div(b.arange(DType::I64, heads)?, heads / key_heads)?;
    Ok([
        b.take(&query, &shared, 2)?,
        b.take(&key, &shared, 2)?,
        value,
    ])
}

/// The inputs `decay` and `beta`, which must be those that the update rule takes.
fn gates<'n>(node: &'n Node) -> Result<[Option<&'n Tensor>; 2]> {
    let rule = node.string_or("update_rule", "gated_delta")?;
    let needed = match rule {
        "linear" => [false, false],
        "gated" => [true, false],
        "delta" => [false, true],
        "gated_delta" => [true, true],
        other => return Err(unsupported_setting("update_rule", other)),
    };
    let given = [node.optional(4), node.optional(5)];
    ensure!(
        given.map(|own| own.is_some()) == needed,
        InvalidFile,
        "the inputs decay and beta do not fit the update rule {rule:?}"
    );
    Ok(given)
}

fn linear_attention(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    node.has_no_effect("chunk_size");
    let [query, key, value] = operands(b, node)?;
    let [length, batch, heads, group, size] = query.dims()?;
    let state_shape = [batch, heads, size, value.dim(4)?];
    let output_width = b.size_product(&[heads, group, value.dim(4)?])?;
    let initial = match node.optional(3) {
        Some(past) => b.reshape(past, &state_shape)?,
        None => b.full(node.input(0)?.dtype(), &state_shape, 0)?,
    };
    let mut inputs = vec![query, key, value];
    let [decay, rate] = gates(node)?;
    if let Some(decay) = decay {
        let logs = b.move_axis(&by_token(b, decay, inputs[0].fixed_dim(2)?)?, 3, 4)?;
        inputs.push(b.unary(UnaryFn::Exp, &logs)?);
    }
    if let Some(rate) = rate {
        inputs.push(b.move_axis(&by_token(b, rate, 1)?, 4, 2)?);
    }

    let wide = [b.cast(&initial, DType::F32)?];
    let results = b.scan(length, &inputs, &wide, |state, rows| {
        let mut state = state[0].clone();
        let [query, key, mut update] = [0, 1, 2].map(|nth| rows[nth].clone());
        if decay.is_some() {
            state = b.mul(state, &rows[3])?;
        }
        if rate.is_some() {
            update = b.mul(
                b.sub(update, b.matmul(&key, &state)?)?,
                &rows[rows.len() - 1],
            )?;
        }
        let state = b.add(state, b.mul(b.move_axis(&key, 2, 3)?, update)?)?;
        let state = b.reshape(&state, &state_shape)?;
        let mut results = vec![state.clone(), b.matmul(&query, &state)?];
        results.extend(node.wants(2).then_some(state));
        Ok(results)
    })?;

    let scaled = match node.float_or("scale", 0.0)? {
        0.0 => {
            let size = b.cast(&b.size_scalar(size)?, DType::F32)?;
            b.div(&results[1], b.unary(UnaryFn::Sqrt, &size)?)?
        }
        scale => b.mul(&results[1], scale)?,
    };
    let output = b.reshape(&b.move_axis(&scaled, 0, 1)?, &[batch, length, output_width])?;
    let mut outputs = vec![
        b.cast(&output, node.input(0)?.dtype())?,
        b.cast(&results[0], initial.dtype())?,
    ];
    if let Some(states) = results.get(2) {
        outputs.push(b.cast(&b.move_axis(states, 0, 1)?, initial.dtype())?);
    }
    Ok(outputs)
}
