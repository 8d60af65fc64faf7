//! A segment as one version of a table has it: at an id, and with some of its rows deleted.

use std::ops::Range;
use std::sync::Arc;

use tenside_core::error::{Result, ensure};

use crate::segment::Segment;

const WORD_BITS: usize = u64::BITS as usize;

#[derive(Clone)]
pub struct Part {
    first_id: u64,
    segment: Arc<Segment>,
    /// A bit for each row, which is set while it is live. `None` if all are.
    live: Option<Arc<[u64]>>,
    live_count: usize,
    live_weight: usize,
}

/// The bits of one word that stand for rows.
fn rows_in_word(row_count: usize, word: usize) -> u64 {
    match row_count - word * WORD_BITS {
        left @ ..WORD_BITS => (1 << left) - 1,
        _ => u64::MAX,
    }
}

/// The positions of a word's set bits, rising.
fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(lowest)
    })
}

/// A bit for each of up to 64 bools, which is set unless the byte is 0.
fn pack(bools: &[u8]) -> u64 {
    const LOW_SEVEN: u64 = 0x7F7F_7F7F_7F7F_7F7F;
    /// Moves the top bit of each byte to the top byte.
    const GATHER: u64 = 0x0002_0408_1020_4081;
    let mut padded = [0; WORD_BITS];
    padded[..bools.len()].copy_from_slice(bools);
    let of_eight = |&eight: &[u8; 8]| {
        let bytes = u64::from_le_bytes(eight);
        let tops = (((bytes & LOW_SEVEN) + LOW_SEVEN) | bytes) & !LOW_SEVEN;
        tops.wrapping_mul(GATHER) >> 56
    };
    let groups = padded.as_chunks().0.iter().map(of_eight).enumerate();
    groups.fold(0, |word, (nth, bits)| word | bits << (8 * nth))
}

impl Part {
    pub(crate) fn new(first_id: u64, segment: Arc<Segment>) -> Self {
        Self {
            first_id,
            live: None,
            live_count: segment.row_count(),
            live_weight: segment.weight(),
            segment,
        }
    }

    /// `live` is what [`Self::live`] gave, or is empty if that was `None`.
    pub fn restore(first_id: u64, segment: Arc<Segment>, live: &[u64]) -> Result<Self> {
        let mut part = Self::new(first_id, segment);
        ensure!(
            live.is_empty() || live.len() == part.word_count(),
            InvalidFile,
            "a segment does not fit its list of deleted rows"
        );
        for (index, &word) in live.iter().enumerate() {
            for bit in set_bits(!word & part.live_word(index)) {
                part.delete(index * WORD_BITS + bit);
            }
        }
        Ok(part)
    }

    /// No row of it has a lower id.
    pub fn first_id(&self) -> u64 {
        self.first_id
    }

    /// The id after that of its last row.
    pub(crate) fn end_id(&self) -> u64 {
        self.id_of(self.segment.row_count() - 1) + 1
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    /// Row `i` is live if bit `i % 64` of word `i / 64` is set. `None` if all rows are.
    pub fn live(&self) -> Option<&Arc<[u64]>> {
        self.live.as_ref()
    }

    /// Whether it is the other, with no row deleted since.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let address = |part: &Self| part.live.as_ref().map(|live| live.as_ptr());
        self.first_id == other.first_id
            && Arc::ptr_eq(&self.segment, &other.segment)
            && address(self) == address(other)
    }

    pub(crate) fn live_count(&self) -> usize {
        self.live_count
    }

    pub(crate) fn live_weight(&self) -> usize {
        self.live_weight
    }

    pub(crate) fn dead_weight(&self) -> usize {
        match self.live {
            Some(_) => self.segment.weight() - self.live_weight,
            None => 0,
        }
    }

    pub(crate) fn id_of(&self, row: usize) -> u64 {
        self.first_id + self.segment.ids()[row]
    }

    /// The row that has this id.
    pub(crate) fn row_of(&self, id: u64) -> usize {
        let ids = self.segment.ids();
        let own = id - self.first_id;
        match ids.get(own as usize) {
            Some(&found) if found == own => own as usize,
            _ => ids
                .binary_search(&own)
                .expect("the index has only live rows"),
        }
    }

    fn word_count(&self) -> usize {
        self.segment.row_count().div_ceil(WORD_BITS)
    }

    fn live_word(&self, index: usize) -> u64 {
        match &self.live {
            Some(live) => live[index],
            None => rows_in_word(self.segment.row_count(), index),
        }
    }

    /// The row must be live.
    pub(crate) fn delete(&mut self, row: usize) {
        let mut live = self.live.take().unwrap_or_else(|| {
            let indices = 0..self.word_count();
            indices.map(|index| self.live_word(index)).collect()
        });
        Arc::make_mut(&mut live)[row / WORD_BITS] &= !(1 << (row % WORD_BITS));
        self.live = Some(live);
        self.live_count -= 1;
        self.live_weight -= self.segment.weight_of(row);
    }

    /// The first row from `start` on that is live, or that is not.
    fn next_row(&self, start: usize, is_live: bool) -> usize {
        let row_count = self.segment.row_count();
        let flip = if is_live { 0 } else { u64::MAX };
        let mut wanted = u64::MAX << (start % WORD_BITS);
        for index in start / WORD_BITS..self.word_count() {
            let found = (self.live_word(index) ^ flip) & wanted;
            if found != 0 {
                return row_count.min(index * WORD_BITS + found.trailing_zeros() as usize);
            }
            wanted = u64::MAX;
        }
        row_count
    }

    /// The ranges of live rows, in order.
    pub(crate) fn live_runs(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.next_row(end, true);
            end = self.next_row(start, false);
            (start < end).then_some(start..end)
        })
    }

    pub(crate) fn live_ids(&self) -> impl Iterator<Item = u64> {
        self.live_runs().flatten().map(|row| self.id_of(row))
    }

    /// The rows that pass a filter with a bool for each live row, laid out as [`Self::live`].
    pub(crate) fn select(&self, mut filter: &[u8]) -> Arc<[u64]> {
        let select_in = |index| {
            let live = self.live_word(index);
            let (own, rest) = filter.split_at(live.count_ones() as usize);
            filter = rest;
            let passing = pack(own);
            if passing == 0 || live == u64::MAX {
                return passing;
            }
            let rows = set_bits(live).enumerate();
            rows.fold(0, |word, (nth, bit)| word | (passing >> nth & 1) << bit)
        };
        (0..self.word_count()).map(select_in).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_byte_but_zero_packs_to_a_set_bit() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in 0..=WORD_BITS {
            let mut byte = || random.choice([0, 0, 0, 1, 2, 127, 128, 255]).unwrap();
            let bools: Vec<u8> = (0..len).map(|_| byte()).collect();
            let set: Vec<_> = (0..len).filter(|&index| bools[index] != 0).collect();
            assert_eq!(Vec::from_iter(set_bits(pack(&bools))), set);
        }
    }
}
