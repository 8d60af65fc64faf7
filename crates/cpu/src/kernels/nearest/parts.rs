//! Shares the selections out between the two ways of searching, and reads them.

use std::ops::Range;

use tenside_core::kernel::{Nearest, SearchedSegment, Selection};

/// A segment, and those of its selections that are searched in one way.
pub(super) struct Part<'a> {
    pub(super) segment: &'a SearchedSegment,
    selections: Vec<&'a Selection>,
}

pub(super) fn scratch(kernel: &Nearest) -> usize {
    // A growing vector has room for twice its length, or for 4.
    let of = |segment: &SearchedSegment| {
        2 * size_of::<Part>() + (2 * segment.selections.len() + 8) * size_of::<&Selection>()
    };
    kernel.segments.iter().map(of).sum()
}

/// The parts whose selections pass the test, and those whose selections fail it.
pub(super) fn partition(
    kernel: &Nearest,
    test: impl Fn(&SearchedSegment, &Selection) -> bool,
) -> [Vec<Part<'_>>; 2] {
    let mut parts = [(); 2].map(|()| Vec::with_capacity(kernel.segments.len()));
    for segment in &kernel.segments {
        let (passed, failed): (Vec<_>, _) =
            (segment.selections.iter()).partition(|selection| test(segment, selection));
        for (parts, selections) in parts.iter_mut().zip([passed, failed]) {
            if !selections.is_empty() {
                parts.push(Part {
                    segment,
                    selections,
                });
            }
        }
    }
    parts
}

impl<'a> Part<'a> {
    /// The selections that hold any of `queries`, each with those that it holds.
    pub(super) fn selections_of(
        &self,
        queries: Range<usize>,
    ) -> impl Iterator<Item = (&'a Selection, Range<usize>)> {
        let all = &self.selections;
        let first = all.partition_point(|each| each.queries.end <= queries.start);
        let overlapping = all[first..].iter();
        let overlapping = overlapping.take_while(move |each| each.queries.start < queries.end);
        let held = overlapping.map(move |&each| {
            let held = each.queries.start.max(queries.start)..each.queries.end.min(queries.end);
            (each, held)
        });
        held.filter(|(_, held)| !held.is_empty())
    }

    /// Which of the 64 rows from `64 * word` on are selected.
    #[inline(always)]
    pub(super) fn selected_word(&self, selection: &Selection, word: usize) -> u64 {
        match &selection.rows {
            Some(words) => words[word],
            None => u64::MAX >> (64 * (word + 1)).saturating_sub(self.segment.row_count),
        }
    }
}

/// Writes the row of each set bit to the start of `rows`, and returns how many there are.
#[inline]
pub(super) fn list_rows(first_row: usize, mut bits: u64, rows: &mut [usize]) -> usize {
    let len = bits.count_ones() as usize;
    for row in &mut rows[..len] {
        *row = first_row + bits.trailing_zeros() as usize;
        bits &= bits - 1;
    }
    len
}
