//! Describes a table, and lays some of its rows out for people.

use tenside_core::error::{Reason, Result};
use tenside_core::tensor::DType;
use tenside_tables::Column;

use super::cell::number_text;
use super::schema_of;
use super::slices::column_step;
use crate::cli::Outcome;
use crate::cli::output::{describe_column, size};
use crate::cli::preview::{SHOWN_CHARS, corner, quote};
use crate::cli::steps::to_dtype;
use crate::client::Client;
use crate::proto::{ColumnIndex, RunRequest, TableHandle, TensorData, WireDType};

const SHOWN_ROWS: u64 = 6;
/// Of one row's value.
const SHOWN_NUMBERS: usize = 4;

/// A row for each fact.
pub(in crate::cli) fn table_facts(table: &TableHandle) -> Vec<[String; 2]> {
    let key = DType::from_wire(table.key_dtype).map_or("?", DType::name);
    let mut facts = vec![
        ("name", table.name.clone()),
        ("version", table.version.to_string()),
        ("key", key.into()),
    ];
    facts.extend(table.columns.iter().map(|column| match column.index() {
        ColumnIndex::Unspecified => ("column", describe_column(column)),
        ColumnIndex::Bits => ("column", describe_column(column) + ", indexed"),
    }));
    facts.push(("rows", table.row_count.to_string()));
    let note = if table.is_optimizing {
        ", optimizing"
    } else {
        ""
    };
    facts.push(("size", size(table.storage_bytes) + note));
    let row = |(label, value): (&str, String)| [label.into(), value];
    facts.into_iter().map(row).collect()
}

/// The columns' names and the first rows, or fewer rows if their strings do not fit a message.
pub(in crate::cli) async fn preview(
    client: &Client,
    table: &TableHandle,
) -> Outcome<Vec<Vec<String>>> {
    let schema = schema_of(table)?;
    let max_fetch_bytes = client.limits().await?.max_message_bytes;
    for count in (1..=table.row_count.min(SHOWN_ROWS)).rev() {
        let mut request = RunRequest {
            device: "cpu".into(),
            max_fetch_bytes,
            ..RunRequest::default()
        };
        for (index, column) in schema.columns().iter().enumerate() {
            fetch_corner(&mut request, index.to_string(), &table.name, column, count);
        }
        let mut outputs = match client.run(request).await {
            Err(error) if error.reason() == Some(Reason::FetchTooLarge.as_str()) => continue,
            reply => reply?.outputs,
        };
        let mut columns = Vec::new();
        for (index, column) in schema.columns().iter().enumerate() {
            let values = outputs.remove(&index.to_string()).unwrap_or_default();
            let texts = cell_texts(&values, &column.shape, SHOWN_CHARS)?;
            columns.push((column.name.as_str(), texts));
        }
        let mut rows = side_by_side(columns);
        rows.extend((count < table.row_count).then(|| vec!["...".into()]));
        return Ok(rows);
    }
    Ok(Vec::new())
}

fn fetch_corner(request: &mut RunRequest, output: String, table: &str, column: &Column, rows: u64) {
    (request.steps).push(column_step(&output, table, &column.name, 0..rows));
    if column.dtype.holds_floats() && !column.dtype.is_plain() {
        request.steps.push(to_dtype(&output, DType::F32));
    }
    if let Some((&last, outer)) = column.shape.split_last() {
        let stops = [rows as i64].into_iter().chain(outer.iter().map(|_| 1));
        let stops = stops.chain([last.min(SHOWN_NUMBERS) as i64]);
        request.steps.push(corner(&output, stops));
    }
    request.fetch.push(output);
}

/// A text for each row's value, which has the shape `whole`. The last axes of `values` may be cut.
pub(super) fn cell_texts(
    values: &TensorData,
    whole: &[usize],
    max_chars: usize,
) -> Result<Vec<String>> {
    let dtype = DType::from_wire(values.dtype)?;
    if dtype == DType::String {
        let texts = values.bytes_values.iter().map(|x| quote(x, max_chars));
        return Ok(texts.collect());
    }
    let fetched = values.shape.iter().rev().take(whole.len()).product::<i64>();
    let shown = whole.last().map_or(1, |&last| last.min(SHOWN_NUMBERS));
    let text = |cell: &[u8]| {
        if !dtype.is_plain() {
            return format!("<{} bytes>", cell.len());
        }
        let numbers = cell.chunks_exact(dtype.block_bytes()).take(shown);
        let mut parts: Vec<_> = numbers.map(|each| number_text(dtype, each)).collect();
        parts.extend((shown < whole.iter().product()).then(|| "...".into()));
        let rank = whole.len();
        "[".repeat(rank) + &parts.join(", ") + &"]".repeat(rank)
    };
    let cell_bytes = dtype.bytes_for(fetched as usize).max(1);
    Ok(values.data.chunks(cell_bytes).map(text).collect())
}

/// Turns columns into rows, of which the first has their names.
pub(super) fn side_by_side(columns: Vec<(&str, Vec<String>)>) -> Vec<Vec<String>> {
    let count = columns.iter().map(|(_, cells)| cells.len()).min();
    let mut rows = vec![Vec::new(); count.unwrap_or(0) + 1];
    for (name, cells) in columns {
        for (row, cell) in rows.iter_mut().zip([name.into()].into_iter().chain(cells)) {
            row.push(cell);
        }
    }
    rows
}
