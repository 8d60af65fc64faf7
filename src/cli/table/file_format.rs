//! The kinds of file that hold a table's rows.

use std::path::Path;

use tenside_core::error::{Result, bail};
use tenside_formats::has_extension;

#[derive(Clone, Copy)]
pub(super) enum FileFormat {
    /// An object for each row.
    JsonLines,
    /// A tensor for each column.
    Tensors,
}

impl FileFormat {
    /// `of_tensors` has the extensions of the files of tensors that the command can handle.
    pub(super) fn of(path: &Path, of_tensors: &[&str]) -> Result<Self> {
        let is_among = |all: &[&str]| all.iter().any(|each| has_extension(path, each));
        if is_among(&["jsonl", "ndjson", "json"]) {
            return Ok(Self::JsonLines);
        }
        if is_among(of_tensors) {
            return Ok(Self::Tensors);
        }
        let others = of_tensors.join(", .");
        let advice = match is_among(&["csv", "tsv", "parquet"]) {
            true => {
                "; pandas converts to and from JSON Lines, with `orient=\"records\", lines=True`"
            }
            false => "",
        };
        bail!(
            InvalidFile,
            "{path:?} ends in none of .jsonl, .{others}{advice}"
        );
    }
}
