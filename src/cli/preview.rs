//! A tensor's first elements, laid out in nested brackets.

use tenside_core::error::{Error, error};
use tenside_core::tensor::DType;

use super::Outcome;
use super::steps::{step, to_dtype};
use crate::client::Client;
use crate::proto::step::Op;
use crate::proto::{Range, RunRequest, Slice, Step, TensorHandle};

/// How many entries are shown on the last three axes, last axis first. Earlier axes show one.
const SHOWN: [i64; 3] = [8, 6, 2];
/// How much of a string is shown.
pub(super) const SHOWN_CHARS: usize = 24;

/// The lines to print. Only the elements in them are fetched.
pub(super) async fn preview(
    client: &Client,
    tensor: &TensorHandle,
    dtype: DType,
) -> Outcome<Vec<String>> {
    if tensor.shape.contains(&0) {
        return Ok(vec!["[]".into()]);
    }
    let rank = tensor.shape.len();
    let max_shown = |axis| SHOWN.get(rank - 1 - axis).copied().unwrap_or(1);
    let shown: Vec<_> = (0..rank)
        .map(|axis| tensor.shape[axis].min(max_shown(axis)))
        .collect();
    let (cells, width) = match dtype {
        DType::String => (fetch_strings(client, tensor, &shown).await?, 0),
        _ => {
            let cells = fetch_numbers(client, tensor, dtype, &shown).await?;
            let width = cells.iter().map(String::len).max().unwrap_or(0);
            (cells, width)
        }
    };
    let cells: Vec<_> = cells.iter().map(|cell| format!("{cell:>width$}")).collect();
    let text = nest(&cells, &shown, &tensor.shape, 1);
    Ok(text.lines().map(String::from).collect())
}

/// Fetches and formats the tensor's leading corner of shape `shown`, in row-major order.
async fn fetch_numbers(
    client: &Client,
    tensor: &TensorHandle,
    dtype: DType,
    shown: &[i64],
) -> Outcome<Vec<String>> {
    let (printed, format): (_, fn(&[u8]) -> String) = match dtype {
        DType::Bool => (dtype, |bytes| (bytes[0] != 0).to_string()),
        DType::U64 => (dtype, number::<u64>),
        DType::F64 => (dtype, number::<f64>),
        _ if dtype.is_integer() => (DType::I64, number::<i64>),
        _ => (DType::F32, number::<f32>),
    };
    // Blocks lie along the axis of stride 1, and are decoded whole before they are cut.
    let block = dtype.block_len() as u64;
    let whole_blocks = shown.iter().zip(&tensor.strides).map(|pair| match pair {
        (&count, 1) => (count as u64).next_multiple_of(block) as i64,
        (&count, _) => count,
    });
    let steps = vec![
        corner("x", whole_blocks),
        to_dtype("x", printed),
        corner("x", shown.iter().copied()),
    ];
    let output = client
        .run(request_on(tensor, steps))
        .await?
        .outputs
        .remove("x");
    let data = output.unwrap_or_default().data;
    let size = printed.block_bytes();
    if data.len() != size * shown.iter().product::<i64>() as usize {
        return Err(wrong_size().into());
    }
    Ok(data.chunks(size).map(format).collect())
}

/// As [`fetch_numbers`].
async fn fetch_strings(
    client: &Client,
    tensor: &TensorHandle,
    shown: &[i64],
) -> Outcome<Vec<String>> {
    let mut request = request_on(tensor, vec![corner("x", shown.iter().copied())]);
    request.max_fetch_bytes = client.limits().await?.max_message_bytes;
    let output = client.run(request).await?.outputs.remove("x");
    let strings = output.unwrap_or_default().bytes_values;
    if strings.len() != shown.iter().product::<i64>() as usize {
        return Err(wrong_size().into());
    }
    Ok(strings.iter().map(|x| quote(x, SHOWN_CHARS)).collect())
}

/// A string that is not text is shown by its size.
pub(super) fn quote(bytes: &[u8], max_chars: usize) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => match text.char_indices().nth(max_chars) {
            Some((end, _)) => format!("{:?}...", &text[..end]),
            None => format!("{text:?}"),
        },
        Err(_) => format!("<{} bytes>", bytes.len()),
    }
}

/// Runs steps from `x` to `x` on this version of the tensor, and fetches the result.
fn request_on(tensor: &TensorHandle, steps: Vec<Step>) -> RunRequest {
    RunRequest {
        arguments: [("x".into(), tensor.name.clone())].into(),
        if_version: [(tensor.name.clone(), tensor.version)].into(),
        steps,
        fetch: vec!["x".into()],
        ..RunRequest::default()
    }
}

fn wrong_size() -> Error {
    error!(InvalidData, "the server sent a preview of the wrong size")
}

fn number<T: bytemuck::Pod + std::fmt::Debug>(bytes: &[u8]) -> String {
    format!("{:?}", bytemuck::pod_read_unaligned::<T>(bytes))
}

/// Cuts each axis of a value to its first entries.
pub(super) fn corner(name: &str, stops: impl Iterator<Item = i64>) -> Step {
    let range = |(axis, stop)| Range {
        axis,
        stop: Some(stop),
        ..Range::default()
    };
    let input = name.into();
    let ranges = (0..).zip(stops).map(range).collect();
    step(name, Op::Slice(Slice { input, ranges }))
}

/// `cells` has the shape `shown`, and dots stand for the rest of `shape`.
fn nest(cells: &[String], shown: &[i64], shape: &[i64], indent: usize) -> String {
    let Some((&count, inner)) = shown.split_first() else {
        return cells.concat();
    };
    let parts = cells.chunks(cells.len() / count as usize);
    let parts = parts.map(|part| nest(part, inner, &shape[1..], indent + 1));
    let parts: Vec<_> = parts
        .chain((count < shape[0]).then(|| "...".into()))
        .collect();
    let separator = match inner {
        [] => ", ".into(),
        _ => format!(",\n{:indent$}", ""),
    };
    format!("[{}]", parts.join(&separator))
}
