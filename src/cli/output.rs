//! What commands print: tables, JSON, errors and progress bars.

use std::io::Write;
use std::path::Path;

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tenside_core::tensor::DType;

use super::failure::{Failure, Outcome};
use crate::proto::{Column, Dtype, ListResponse, TableHandle, TensorHandle, WireDType, to_json};

/// A longer cell does not widen its column. `format!` takes no width past 65535.
const MAX_PADDED_CHARS: usize = 1024;

/// Escapes the characters that a terminal would act on.
pub(super) fn printable(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\'' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

pub(super) fn print_failure(failure: &Failure) {
    eprintln!("error: {}", printable(&failure.to_string()));
    if let Some(hint) = failure.hint() {
        eprintln!("hint: {hint}");
    }
}

pub(super) fn print_json(message: &impl prost::Name) -> Outcome {
    Ok(writeln!(std::io::stdout(), "{}", to_json(message)?)?)
}

pub(super) fn print_line(text: String) -> Outcome {
    print_table([[text]])
}

pub(super) fn print_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Outcome {
    print_rows(rows.into_iter().map(Vec::from))
}

/// Aligns the cells in columns. A row may have fewer than the others.
pub(super) fn print_rows(rows: impl IntoIterator<Item = Vec<String>>) -> Outcome {
    let escape = |row: Vec<String>| row.iter().map(|cell| printable(cell)).collect();
    let rows: Vec<Vec<_>> = rows.into_iter().map(escape).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, MAX_PADDED_CHARS);
        }
    }
    let mut out = std::io::stdout().lock();
    for row in &rows {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}  "));
        writeln!(out, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

pub(super) fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// As in "1 row" and "2 rows".
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn table_row(table: &TableHandle) -> [String; 4] {
    let key = DType::from_wire(table.key_dtype).map_or("?", DType::name);
    let mut columns = vec![format!("key: {key}")];
    columns.extend(table.columns.iter().map(describe_column));
    [
        table.name.clone(),
        format!("table({})", columns.join(", ")),
        size(table.storage_bytes),
        counted(table.row_count, "row"),
    ]
}

fn tensor_row(tensor: &TensorHandle) -> [String; 4] {
    let dtype = DType::from_wire(tensor.dtype).map_or("?", DType::name);
    let kind = format!("{dtype}{:?}", tensor.shape).replace(' ', "");
    let bytes = match tensor.dtype() {
        Dtype::String => tensor.storage_bytes,
        _ => tensor.size_bytes,
    };
    [
        tensor.name.clone(),
        kind,
        size(bytes),
        tensor.device.clone(),
    ]
}

/// Prints a line for each tensor, program and table, sorted by name.
pub(super) fn print_names(names: &ListResponse, json: bool) -> Outcome {
    if json {
        return print_json(names);
    }
    let programs = names.programs.iter().map(|program| {
        let mut signature = format!("program({})", program.parameters.join(", "));
        if !program.results.is_empty() {
            signature += &format!(" -> {}", program.results.join(", "));
        }
        let (amount, device) = match &program.model {
            Some(model) => (size(model.weight_bytes), model.device.clone()),
            None => (format!("{} steps", program.step_count), String::new()),
        };
        [program.name.clone(), signature, amount, device]
    });
    let mut rows: Vec<_> = names
        .tensors
        .iter()
        .map(tensor_row)
        .chain(programs)
        .chain(names.tables.iter().map(table_row))
        .collect();
    rows.sort();
    print_table(rows)
}

pub(super) fn print_tensors(tensors: Vec<TensorHandle>, json: bool) -> Outcome {
    let names = ListResponse {
        tensors,
        ..ListResponse::default()
    };
    print_names(&names, json)
}

/// Shows the progress of sending `path`, given the bytes that are done and the total.
pub(super) fn file_progress(path: &Path) -> impl FnMut(u64, u64) + use<> {
    let bar = progress_bar(0).with_message(printable(&path.to_string_lossy()));
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// A progress bar that shows only if standard error is a terminal, and is cleared when it drops.
pub(super) fn progress_bar(bytes: u64) -> ProgressBar {
    let template = "{bar:30} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {wide_msg}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(bytes)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

/// As in `vector: f32[384]` and `text: string`.
pub(super) fn describe_column(column: &Column) -> String {
    let dtype = DType::from_wire(column.dtype).map_or("?", DType::name);
    match &column.shape[..] {
        [] => format!("{}: {dtype}", column.name),
        shape => format!("{}: {dtype}{shape:?}", column.name),
    }
}
