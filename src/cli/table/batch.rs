//! Cuts a file of JSON Lines into batches of rows that each fit a message.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};

use tenside_core::error::{Error, Result, ensure};
use tenside_core::tensor::DType;
use tenside_formats::{file_error, json_text};
use tenside_tables::{Column, Schema};

use super::json_lines::{Cell, MAX_LINE_BYTES, read_row};
use crate::proto::{TensorData, WireDType};

const BATCH_BYTES: usize = 4 << 20;
/// What a string counts for besides its bytes, here and once the server has decoded it.
const BYTES_PER_STRING: usize = 64;

pub(super) struct Batches<'a, R> {
    file: R,
    columns: &'a [Column],
    max_message_bytes: usize,
    line: Vec<u8>,
    line_number: u64,
    bytes_read: u64,
    /// A row that did not fit the last batch.
    held: Option<Vec<Cell>>,
}

impl<'a, R: BufRead> Batches<'a, R> {
    pub(super) fn new(file: R, schema: &'a Schema, max_message_bytes: usize) -> Self {
        Self {
            file,
            columns: schema.columns(),
            max_message_bytes,
            line: Vec::new(),
            line_number: 0,
            bytes_read: 0,
            held: None,
        }
    }

    pub(super) fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// The next rows, by column. A batch ends early where a column's cells change their dtype.
    pub(super) fn next(&mut self) -> Result<Option<BTreeMap<String, TensorData>>> {
        let max_bytes = BATCH_BYTES.min(self.max_message_bytes / 2);
        let mut batch: Vec<Gathered> = Vec::new();
        let mut row_count = 0;
        let mut bytes = 0;
        while let Some(row) = self.next_row()? {
            bytes += row.iter().map(weight).sum::<usize>();
            if batch.is_empty() {
                batch.extend(row.iter().map(|cell| Gathered::new(cell.dtype)));
            } else if bytes > max_bytes || batch.iter().zip(&row).any(|(a, b)| a.dtype != b.dtype) {
                self.held = Some(row);
                break;
            }
            (batch.iter_mut().zip(row)).for_each(|(column, cell)| column.push(cell));
            row_count += 1;
        }
        let finish = |(gathered, column): (Gathered, &Column)| {
            Ok((column.name.clone(), gathered.finish(column, row_count)?))
        };
        let columns = batch.into_iter().zip(self.columns).map(finish);
        (row_count > 0).then(|| columns.collect()).transpose()
    }

    fn next_row(&mut self) -> Result<Option<Vec<Cell>>> {
        let mut row = self.held.take();
        while row.is_none() {
            self.line.clear();
            let mut limited = (&mut self.file).take(MAX_LINE_BYTES as u64 + 1);
            match limited
                .read_until(b'\n', &mut self.line)
                .map_err(file_error)?
            {
                0 => break,
                count => self.bytes_read += count as u64,
            }
            self.line_number += 1;
            let locate = |error: Error| error.context(format!("line {}", self.line_number));
            row = self.parse_line().map_err(locate)?;
        }
        Ok(row)
    }

    /// `None` is for a blank line.
    fn parse_line(&self) -> Result<Option<Vec<Cell>>> {
        ensure!(
            self.line.len() <= MAX_LINE_BYTES,
            LimitExceeded,
            "it is longer than the limit of {MAX_LINE_BYTES} bytes"
        );
        ensure!(
            !self.line.contains(&0),
            InvalidFile,
            "it has a zero byte, as UTF-16 and binary files do; JSON must be saved as UTF-8"
        );
        let text = json_text(&self.line)?.trim_end();
        if text.is_empty() {
            return Ok(None);
        }
        let row = read_row(self.columns, text)?;
        let bytes: usize = row.iter().map(|cell| cell.bytes.len()).sum();
        ensure!(
            bytes <= self.max_message_bytes,
            LimitExceeded,
            "its row has {bytes} bytes, and the server's --max-message-size is {}",
            self.max_message_bytes
        );
        Ok(Some(row))
    }
}

fn weight(cell: &Cell) -> usize {
    cell.bytes.len() + usize::from(cell.dtype == DType::String) * BYTES_PER_STRING
}

/// One column of a batch.
struct Gathered {
    dtype: DType,
    data: Vec<u8>,
    strings: Vec<bytes::Bytes>,
}

impl Gathered {
    fn new(dtype: DType) -> Self {
        Self {
            dtype,
            data: Vec::new(),
            strings: Vec::new(),
        }
    }

    fn push(&mut self, cell: Cell) {
        match self.dtype {
            DType::String => self.strings.push(cell.bytes.into()),
            _ => self.data.extend(cell.bytes),
        }
    }

    fn finish(self, column: &Column, row_count: usize) -> Result<TensorData> {
        Ok(TensorData {
            dtype: self.dtype.to_wire().into(),
            shape: column.shape_of(&[row_count])?.to_wire(),
            data: self.data.into(),
            bytes_values: self.strings,
            ..TensorData::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::tensor::Shape;

    use super::*;

    const SAMPLE: &str = r#"{"key": -7, "v": [[1, 2.5e0], ["NaN", 4]], "t": "é\n"}
{"t": {"hex": "ff00"}, "key": 8, "v": {"hex": "0000000000000000"}}
"#;

    fn schema() -> Schema {
        let column = |name: &str, dtype, shape: &[usize]| Column {
            name: name.into(),
            dtype,
            shape: Shape::new(shape.iter().copied()).unwrap(),
            has_index: false,
        };
        let columns = vec![
            column("v", DType::F16, &[2, 2]),
            column("t", DType::String, &[]),
        ];
        Schema::new(DType::I64, columns).unwrap()
    }

    /// The number of rows in each batch, whose columns must agree on it.
    fn row_counts(file: &[u8], max_message_bytes: usize) -> Result<Vec<usize>> {
        let schema = schema();
        let mut batches = Batches::new(file, &schema, max_message_bytes);
        let mut counts = Vec::new();
        while let Some(batch) = batches.next()? {
            let count = batch["t"].bytes_values.len();
            assert_eq!(batch["key"].data.len(), count * 8);
            assert_eq!(batch["v"].data.len(), count * 8);
            assert_eq!(batch["v"].shape, [count as i64, 2, 2]);
            counts.push(count);
        }
        Ok(counts)
    }

    #[test]
    fn batches_are_cut_by_size_and_lose_no_row() {
        let file = SAMPLE.repeat(5);
        assert_eq!(row_counts(file.as_bytes(), 1 << 20).unwrap(), [10]);
        assert_eq!(row_counts(file.as_bytes(), 600).unwrap(), [3, 3, 3, 1]);
        assert!(row_counts(file.as_bytes(), 16).is_err());
    }

    #[test]
    fn a_damaged_file_gives_whole_rows_or_names_its_line() {
        let mut random = fastrand::Rng::with_seed(1);
        let sample = SAMPLE.as_bytes();
        let mut accepted = 0;
        for _ in 0..30_000 {
            let mut file = sample.to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..file.len());
                let other = sample[random.usize(..sample.len())];
                match random.u8(..4) {
                    0 => file[at] = random.u8(..),
                    1 => file[at] = other,
                    2 => file.insert(at, other),
                    _ => drop(file.remove(at)),
                }
            }
            match row_counts(&file, 1 << 20) {
                Ok(_) => accepted += 1,
                Err(error) => assert!(error.to_string().starts_with("line "), "{error}"),
            }
        }
        assert!(accepted > 100);
    }
}
