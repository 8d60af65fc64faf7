//! Some rows of a table, in one buffer that never changes.
//!
//! The store keeps that buffer as it is, so its layout is part of the store's format. It starts with
//! little-endian `u64`s: the number of rows, and then the start and the length of each section. The
//! first section has the rows' ids as rising `u64`s, counted from the id that the segment is placed at.
//! Each column has a section after that, laid out as a contiguous tensor. A section starts at a multiple
//! of both 64 and the size of its dtype's block, so that a tensor can be a view of it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tenside_core::error::{Result, ensure};
use tenside_core::memory::{Budget, HeapCharge};
use tenside_core::strings::{SPAN_BYTES, Strings, longest_len};
use tenside_core::tensor::{DType, Layout, Shape, Storage, Tensor};

use crate::cells::{Cells, Runs};
use crate::resources::Resources;
use crate::schema::Schema;

const WORD_BYTES: usize = size_of::<u64>();
const SECTION_ALIGNMENT: usize = 64;
/// Roughly what a row takes in the index of keys and in the marks of deleted rows.
pub(crate) const BOOKKEEPING_BYTES_PER_ROW: usize = 32;
/// Roughly what a segment, and each of its columns, take on the heap besides the rows.
const BOOKKEEPING_BYTES_PER_SECTION: usize = 128;
/// What a row weighs besides its bytes. It keeps segments of small rows from growing long.
pub(crate) const ROW_WEIGHT: usize = 512;

pub struct Segment {
    storage: Arc<Storage>,
    row_count: usize,
    ids: Range<usize>,
    sections: Vec<Section>,
    /// Pays for the rows' entries in the index, so that a delete needs no memory.
    bookkeeping: Mutex<HeapCharge>,
}

struct Section {
    bytes: Range<usize>,
    /// `None` for strings.
    cell_bytes: Option<usize>,
    /// Is set in the background, for a column with an index.
    codes: OnceLock<Arc<Storage>>,
}

fn header_words(schema: &Schema) -> usize {
    1 + 2 * (1 + schema.columns().len())
}

impl Segment {
    /// `runs_of` gives a column's values for the `row_count` rows.
    pub(crate) fn build<'a, R: Runs<'a>>(
        schema: &Schema,
        row_count: usize,
        ids: impl Iterator<Item = u64>,
        runs_of: impl Fn(usize) -> R,
        resources: Resources<'_>,
    ) -> Result<Arc<Self>> {
        let columns = schema.columns().iter().enumerate();
        let mut end = header_words(schema) * WORD_BYTES;
        let mut place = |dtype: DType, len: usize| {
            let mut start = end.next_multiple_of(SECTION_ALIGNMENT);
            while !start.is_multiple_of(dtype.block_bytes()) {
                start += SECTION_ALIGNMENT;
            }
            end = start + len;
            start..end
        };
        let mut places = vec![place(DType::U64, row_count * WORD_BYTES)];
        for (index, column) in columns.clone() {
            let len = runs_of(index).joined_len(column.dtype, resources.cancel)?;
            places.push(place(column.dtype, len));
        }
        let storage = resources.storage(end, |buffer| {
            let bounds = places.iter().flat_map(|place| [place.start, place.len()]);
            let header = [row_count].into_iter().chain(bounds);
            let mut written = write_words(header.map(|word| word as u64), buffer);
            for place in &places {
                buffer[written..place.start].fill(0);
                written = place.end;
            }
            write_words(ids, &mut buffer[places[0].clone()]);
            for ((index, column), place) in columns.zip(&places[1..]) {
                let section = &mut buffer[place.clone()];
                runs_of(index).copy_to(column.dtype, row_count, section, resources.cancel)?;
            }
            Ok(())
        })?;
        Self::open(schema, storage, resources.budget)
    }

    /// Reads the layout of storage that [`Self::storage`] once gave.
    pub fn open(schema: &Schema, storage: Arc<Storage>, budget: &Arc<Budget>) -> Result<Arc<Self>> {
        let bytes = storage.buffer().bytes();
        let words = bytes.as_chunks().0.iter().take(header_words(schema));
        let header: Vec<_> = words
            .map(|&word| u64::from_le_bytes(word) as usize)
            .collect();
        let row_count = header.first().copied().unwrap_or(0);
        let place = |index: usize, cell_bytes: usize| {
            let found = header.get(1 + 2 * index..).and_then(<[_]>::first_chunk);
            let [start, len] = found.copied().unwrap_or_default();
            ensure!(
                start.is_multiple_of(SECTION_ALIGNMENT)
                    && start.saturating_add(len) <= bytes.len()
                    && (1..=len / cell_bytes).contains(&row_count),
                InvalidFile,
                "a segment does not fit its table's columns"
            );
            Ok(start..start + len)
        };
        let mut sections = Vec::with_capacity(schema.columns().len());
        for (index, column) in schema.columns().iter().enumerate() {
            sections.push(Section {
                bytes: place(1 + index, column.cell_bytes())?,
                cell_bytes: (column.dtype != DType::String).then(|| column.cell_bytes()),
                codes: OnceLock::new(),
            });
        }
        let ids = place(0, WORD_BYTES)?;
        let bookkeeping = row_count * BOOKKEEPING_BYTES_PER_ROW
            + (3 + sections.len()) * BOOKKEEPING_BYTES_PER_SECTION;
        let mut bookkeeping = HeapCharge::new(budget, bookkeeping)?;
        bookkeeping.reservation_mut().set_lasting(true);
        storage.add_name();
        Ok(Arc::new(Self {
            storage,
            row_count,
            ids,
            sections,
            bookkeeping: Mutex::new(bookkeeping),
        }))
    }

    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    pub(crate) fn row_count(&self) -> usize {
        self.row_count
    }

    fn bytes(&self, range: &Range<usize>) -> &[u8] {
        &self.storage.buffer().bytes()[range.clone()]
    }

    pub(crate) fn ids(&self) -> &[u64] {
        bytemuck::cast_slice(&self.bytes(&self.ids)[..self.row_count * WORD_BYTES])
    }

    pub(crate) fn cells(&self, column: usize) -> Cells<'_> {
        let section = &self.sections[column];
        let bytes = self.bytes(&section.bytes);
        match section.cell_bytes {
            Some(cell_bytes) => Cells::Numbers { bytes, cell_bytes },
            None => {
                let shape = Shape::new([self.row_count]).expect("the rows are in memory");
                Cells::Strings(Strings::new(bytes, &Layout::contiguous(shape)))
            }
        }
    }

    pub(crate) fn key(&self, row: usize) -> &[u8] {
        self.cells(0).get(row)
    }

    pub(crate) fn column_len(&self, column: usize) -> usize {
        self.sections[column].bytes.len()
    }

    /// The most that one row takes in a column.
    pub(crate) fn max_cell_bytes(&self, column: usize) -> usize {
        let section = &self.sections[column];
        let of_strings = || SPAN_BYTES + longest_len(self.bytes(&section.bytes));
        section.cell_bytes.unwrap_or_else(of_strings)
    }

    /// A column of numbers. The result keeps the storage alive.
    pub(crate) fn column_bytes(&self, column: usize) -> Bytes {
        let range = self.sections[column].bytes.clone();
        self.storage.host_bytes().slice(range)
    }

    /// A column of numbers, as a view of the storage.
    pub(crate) fn column_tensor(&self, schema: &Schema, index: usize) -> Result<Tensor> {
        let column = &schema.columns()[index];
        let dtype = column.dtype;
        let shape = column.shape_of(&[self.row_count])?;
        let start = self.sections[index].bytes.start / dtype.block_bytes() * dtype.block_len();
        let whole = Layout::contiguous(Shape::new([start + shape.count()])?);
        let layout = whole.narrow(0, start, shape.count()).reshape(&shape);
        Ok(Tensor {
            storage: self.storage.clone(),
            dtype,
            layout: layout.expect("the column is contiguous"),
        })
    }

    pub(crate) fn codes(&self, column: usize) -> Option<&Arc<Storage>> {
        self.sections[column].codes.get()
    }

    pub(crate) fn set_codes(&self, column: usize, codes: Arc<Storage>) {
        codes.add_name();
        self.sections[column].codes.get_or_init(|| codes);
    }

    pub(crate) fn weight_of(&self, row: usize) -> usize {
        let columns = 0..self.sections.len();
        let sizes = columns.map(|column| self.cells(column).size_of(row));
        ROW_WEIGHT + sizes.sum::<usize>()
    }

    /// The sum of its rows' weights, or a few bytes more.
    pub(crate) fn weight(&self) -> usize {
        let of_section = |section: &Section| match section.cell_bytes {
            Some(_) => section.bytes.len(),
            None => section.bytes.len() - SPAN_BYTES,
        };
        self.row_count * ROW_WEIGHT + self.sections.iter().map(of_section).sum::<usize>()
    }

    fn all_storage(&self) -> impl Iterator<Item = &Arc<Storage>> {
        let codes = self.sections.iter().filter_map(|each| each.codes.get());
        [&self.storage].into_iter().chain(codes)
    }

    /// The memory that it is charged for.
    pub(crate) fn size_bytes(&self) -> u64 {
        let lens = self.all_storage().map(|each| each.buffer().len() as u64);
        lens.sum::<u64>() + self.bookkeeping.lock().bytes()
    }

    pub(crate) fn hand_to_server(&self) {
        self.all_storage().for_each(|each| each.hand_to_server());
        self.bookkeeping.lock().reservation_mut().hand_to_server();
    }
}

/// Gives how many bytes were written.
fn write_words(words: impl Iterator<Item = u64>, buffer: &mut [u8]) -> usize {
    let mut len = 0;
    for (word, place) in words.zip(buffer.as_chunks_mut().0) {
        *place = word.to_le_bytes();
        len += WORD_BYTES;
    }
    len
}
