//! What commands print: tables, JSON, errors and progress bars.

use std::io::Write;
use std::path::Path;

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tenside_core::tensor::DType;

use super::failure::{Failure, Outcome};
use crate::proto::{Dtype, ListResponse, TensorHandle, WireDType, to_json};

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

pub(super) fn print_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Outcome {
    let rows: Vec<_> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    let mut out = std::io::stdout().lock();
    for row in &rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(out, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

pub(super) fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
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

/// Prints a line for each tensor and program, sorted by name.
pub(super) fn print_names(names: &ListResponse, json: bool) -> Outcome {
    if json {
        return print_json(names);
    }
    let programs = names.programs.iter().map(|program| {
        let signature = format!(
            "program({}) -> {}",
            program.parameters.join(", "),
            program.results.join(", ")
        );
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
