//! One column's values for some rows, and how runs of them are copied to a new buffer.

use std::ops::Range;

use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::strings::{SPAN_BYTES, Strings, StringsWriter, buffer_len};
use tenside_core::tensor::DType;

/// Copying checks for a cancel after this many bytes.
const COPY_PIECE_BYTES: usize = 4 << 20;
/// What a string or a run counts for besides its bytes, between those checks.
const BYTES_PER_COPY: usize = 256;
const MAX_SHOWN_KEY_BYTES: usize = 512;

#[derive(Clone)]
pub(crate) enum Cells<'a> {
    Numbers { bytes: &'a [u8], cell_bytes: usize },
    Strings(Strings<'a>),
}

impl<'a> Cells<'a> {
    pub(crate) fn get(&self, row: usize) -> &'a [u8] {
        match self {
            Self::Numbers { bytes, cell_bytes } => &bytes[row * cell_bytes..][..*cell_bytes],
            Self::Strings(strings) => strings.get(row),
        }
    }

    /// What a row takes, with a string's span.
    pub(crate) fn size_of(&self, row: usize) -> usize {
        match self {
            Self::Numbers { cell_bytes, .. } => *cell_bytes,
            Self::Strings(strings) => SPAN_BYTES + strings.range(row).len(),
        }
    }

    /// A key, as errors show it.
    pub(crate) fn describe_key(&self, row: usize) -> String {
        match self {
            Self::Numbers { .. } => bytemuck::pod_read_unaligned::<i64>(self.get(row)).to_string(),
            Self::Strings(_) => {
                let shown = self.get(row).chunks(MAX_SHOWN_KEY_BYTES).next();
                format!("{:?}", String::from_utf8_lossy(shown.unwrap_or_default()))
            }
        }
    }
}

/// Runs of rows of one column, which follow each other in a new buffer.
pub(crate) trait Runs<'a>: Iterator<Item = (Cells<'a>, Range<usize>)> + Clone {
    /// The size of the buffer that [`Self::copy_to`] fills.
    fn joined_len(self, dtype: DType, cancel: &Cancel) -> Result<usize> {
        let mut pace = Pace::new(cancel);
        let mut count = 0usize;
        let mut len = 0usize;
        for (cells, rows) in self {
            pace.advance(0)?;
            count += rows.len();
            match cells {
                Cells::Numbers { cell_bytes, .. } => {
                    len = len.saturating_add(cell_bytes * rows.len());
                }
                Cells::Strings(strings) => {
                    for row in rows {
                        pace.advance(0)?;
                        len = len.saturating_add(strings.range(row).len());
                    }
                }
            }
        }
        match dtype {
            DType::String => buffer_len(count, len),
            _ => Ok(len),
        }
    }

    /// `count` is how many rows the runs have.
    fn copy_to(self, dtype: DType, count: usize, buffer: &mut [u8], cancel: &Cancel) -> Result<()> {
        let mut pace = Pace::new(cancel);
        if dtype == DType::String {
            let mut writer = StringsWriter::new(buffer, count);
            let strings = self.flat_map(|(cells, rows)| rows.map(move |row| cells.get(row)));
            for (position, string) in strings.enumerate() {
                pace.copy(string, writer.place(position, string.len()))?;
            }
            writer.finish();
            return Ok(());
        }
        let mut end = 0;
        for (cells, rows) in self {
            let Cells::Numbers { bytes, cell_bytes } = cells else {
                unreachable!("a column has one dtype")
            };
            let run = &bytes[rows.start * cell_bytes..rows.end * cell_bytes];
            pace.copy(run, &mut buffer[end..][..run.len()])?;
            end += run.len();
        }
        Ok(())
    }
}

impl<'a, I: Iterator<Item = (Cells<'a>, Range<usize>)> + Clone> Runs<'a> for I {}

/// Checks for a cancel every few MiB.
struct Pace<'a> {
    cancel: &'a Cancel,
    unchecked_bytes: usize,
}

impl<'a> Pace<'a> {
    fn new(cancel: &'a Cancel) -> Self {
        Self {
            cancel,
            unchecked_bytes: 0,
        }
    }

    fn advance(&mut self, bytes: usize) -> Result<()> {
        self.unchecked_bytes += BYTES_PER_COPY + bytes;
        if self.unchecked_bytes < COPY_PIECE_BYTES {
            return Ok(());
        }
        self.unchecked_bytes = 0;
        self.cancel.check()
    }

    fn copy(&mut self, from: &[u8], to: &mut [u8]) -> Result<()> {
        let pieces = from.chunks(COPY_PIECE_BYTES);
        for (from, to) in pieces.zip(to.chunks_mut(COPY_PIECE_BYTES)) {
            to.copy_from_slice(from);
            self.advance(from.len())?;
        }
        self.advance(0)
    }
}
