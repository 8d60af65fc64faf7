//! One version of a table.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure};

use crate::key_index::{Entry, KeyIndex, hash_of};
use crate::part::Part;
use crate::schema::{MAX_KEY_BYTES, Schema};
use crate::segment::{BOOKKEEPING_BYTES_PER_ROW, Segment};

/// What all versions of a table have in common. Its address tells one table from another.
pub(crate) struct Lineage {
    pub(crate) schema: Schema,
    /// Whether someone is doing its background work.
    pub(crate) is_maintained: AtomicBool,
}

#[derive(Clone)]
pub struct Table {
    pub(crate) lineage: Arc<Lineage>,
    /// In the order of their ids. Each has a live row.
    pub(crate) parts: Vec<Part>,
    pub(crate) index: KeyIndex,
    /// No row has ever had this id, or a higher one.
    pub(crate) next_id: u64,
    pub(crate) row_count: usize,
    /// How many of the rows that it began with lie in segments that another table pays for.
    borrowed_rows: usize,
}

/// The index of the part that has this id, and the row in it.
pub(crate) fn locate(parts: &[Part], id: u64) -> (usize, usize) {
    let index = parts.partition_point(|part| part.first_id() <= id) - 1;
    (index, parts[index].row_of(id))
}

/// A test of whether a live row's id has this key.
pub(crate) fn has_key(parts: &[Part], key: &[u8]) -> impl Fn(u64) -> bool {
    move |id| {
        let (part, row) = locate(parts, id);
        parts[part].segment().key(row) == key
    }
}

impl Table {
    pub fn new(schema: Schema) -> Self {
        Self {
            lineage: Arc::new(Lineage {
                schema,
                is_maintained: AtomicBool::new(false),
            }),
            parts: Vec::new(),
            index: KeyIndex::new(Vec::new()),
            next_id: 0,
            row_count: 0,
            borrowed_rows: 0,
        }
    }

    /// Makes a table again from what [`Self::parts`] gave. It counts as a copy in the segments that
    /// `is_borrowed` picks.
    pub fn restore(
        schema: Schema,
        parts: Vec<Part>,
        is_borrowed: impl Fn(&Segment) -> bool,
        cancel: &Cancel,
    ) -> Result<Self> {
        ensure!(
            parts.is_sorted_by(|earlier, later| earlier.end_id() <= later.first_id()),
            InvalidFile,
            "a table's segments overlap"
        );
        let row_count = parts.iter().map(Part::live_count).sum();
        let borrowed = parts.iter().filter(|part| is_borrowed(part.segment()));
        // These and the index together take what the rows are charged for.
        let mut entries = Vec::with_capacity(row_count);
        for part in &parts {
            cancel.check()?;
            let keys = part.segment().cells(0);
            entries.extend(part.live_runs().flatten().map(|row| Entry {
                hash: hash_of(keys.get(row)),
                id: part.id_of(row),
            }));
        }
        Ok(Self {
            index: KeyIndex::new(entries),
            next_id: parts.last().map_or(0, Part::end_id),
            row_count,
            borrowed_rows: borrowed.map(Part::live_count).sum(),
            parts,
            ..Self::new(schema)
        })
    }

    /// Another table, which starts with this one's rows and shares their memory.
    pub fn copy(&self) -> Self {
        Self {
            lineage: Self::new(self.schema().clone()).lineage,
            borrowed_rows: self.row_count,
            ..self.clone()
        }
    }

    /// The memory that no segment is charged for: its columns, and the index that a copy may come to have.
    pub fn own_bytes(&self) -> usize {
        self.schema().size_bytes() + self.borrowed_rows * BOOKKEEPING_BYTES_PER_ROW
    }

    /// Whether the two are versions of one table.
    pub fn is_version_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lineage, &other.lineage)
    }

    pub fn schema(&self) -> &Schema {
        &self.lineage.schema
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// The memory that its segments are charged for.
    pub fn size_bytes(&self) -> u64 {
        let segments = self.parts.iter().map(Part::segment);
        segments.map(|segment| segment.size_bytes()).sum()
    }

    /// Charges its rows to the server alone, and no longer to the session that wrote them.
    pub fn hand_to_server(&self) {
        (self.parts.iter()).for_each(|part| part.segment().hand_to_server());
    }

    /// The part and the row that have this key.
    pub(crate) fn find(&self, key: &[u8]) -> Option<(usize, usize)> {
        if key.len() > MAX_KEY_BYTES {
            return None;
        }
        let id = self.index.find(hash_of(key), has_key(&self.parts, key))?;
        Some(locate(&self.parts, id))
    }
}
