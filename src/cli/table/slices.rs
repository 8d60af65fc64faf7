//! Reads a table that nothing writes to, a few MiB at a time.

use std::ops::Range;

use tenside_core::error::{Reason, Result, ensure};
use tenside_core::tensor::DType;
use tenside_tables::Column;

use crate::cli::Outcome;
use crate::cli::steps::step;
use crate::client::Client;
use crate::proto::step::Op;
use crate::proto::{RunRequest, Step, TableColumn, TableHandle, TensorData, WireDType};

const SLICE_BYTES: u64 = 4 << 20;

pub(super) fn column_step(output: &str, table: &str, column: &str, rows: Range<u64>) -> Step {
    let read = TableColumn {
        table: table.into(),
        column: column.into(),
        start: rows.start as i64,
        stop: Some(rows.end as i64),
    };
    step(output, Op::TableColumn(read))
}

/// How many of the table's rows take about this much memory.
pub(super) fn rows_in(table: &TableHandle, bytes: u64) -> u64 {
    let of_row = table.storage_bytes / table.row_count.max(1);
    (bytes / of_row.max(1)).max(1)
}

/// Some rows of some columns. Each tensor has its column's dtype, and a value for each row.
pub(super) struct Slice {
    pub(super) row_count: usize,
    pub(super) values: Vec<TensorData>,
}

pub(super) struct Slices<'a> {
    client: &'a Client,
    table: &'a TableHandle,
    columns: &'a [Column],
    max_fetch_bytes: u64,
    start: u64,
    /// The rows that the next call asks for.
    count: u64,
    max_count: u64,
}

impl<'a> Slices<'a> {
    pub(super) async fn new(
        client: &'a Client,
        table: &'a TableHandle,
        columns: &'a [Column],
    ) -> Outcome<Self> {
        let max_fetch_bytes = client.limits().await?.max_message_bytes;
        let max_count = rows_in(table, SLICE_BYTES.min(max_fetch_bytes / 2));
        Ok(Self {
            client,
            table,
            columns,
            max_fetch_bytes,
            start: 0,
            count: max_count,
            max_count,
        })
    }

    /// Strings differ in length, so a slice that proves too large is asked for again in halves.
    pub(super) async fn next(&mut self) -> Outcome<Option<Slice>> {
        let too_large = [Reason::FetchTooLarge, Reason::MemoryLimit].map(|x| Some(x.as_str()));
        while self.start < self.table.row_count {
            let count = self.count.min(self.table.row_count - self.start);
            let mut outputs = match self.client.run(self.request(count)).await {
                Err(error) if count > 1 && too_large.contains(&error.reason()) => {
                    self.count = count / 2;
                    continue;
                }
                reply => reply?.outputs,
            };
            self.start += count;
            self.count = self.max_count.min(count * 2);
            let row_count = count as usize;
            let take = |(index, column): (usize, _)| {
                let values = outputs.remove(&index.to_string()).unwrap_or_default();
                check(&values, column, row_count).map(|()| values)
            };
            let values = self.columns.iter().enumerate().map(take);
            let values = values.collect::<Result<_>>()?;
            return Ok(Some(Slice { row_count, values }));
        }
        Ok(None)
    }

    fn request(&self, count: u64) -> RunRequest {
        let fetch: Vec<_> = (0..self.columns.len()).map(|x| x.to_string()).collect();
        let read = |(output, column): (&String, &Column)| {
            let rows = self.start..self.start + count;
            column_step(output, &self.table.name, &column.name, rows)
        };
        RunRequest {
            steps: fetch.iter().zip(self.columns).map(read).collect(),
            fetch,
            device: "cpu".into(),
            max_fetch_bytes: self.max_fetch_bytes,
            ..RunRequest::default()
        }
    }
}

fn check(values: &TensorData, column: &Column, row_count: usize) -> Result<()> {
    let fits = match column.dtype {
        DType::String => values.bytes_values.len() == row_count,
        dtype => values.data.len() == row_count * dtype.bytes_for(column.shape.count()),
    };
    ensure!(
        fits && values.dtype() == column.dtype.to_wire(),
        InvalidData,
        "the server sent the wrong rows of the column {:?}",
        column.name
    );
    Ok(())
}
