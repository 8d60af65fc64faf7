//! Chooses which neighbouring parts to merge, and merges them without their deleted rows.
//!
//! A merge at least quadruples the segment that a row is in, so a row is copied only a few times.

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::memory::Budget;

use crate::part::Part;
use crate::resources::Resources;
use crate::schema::Schema;
use crate::segment::Segment;

/// A write itself merges the newest parts up to this weight, which takes microseconds.
const MAX_TAIL_WEIGHT: usize = 256 << 10;
const MAX_SEGMENT_WEIGHT: usize = 32 << 20;
/// Compaction needs room for one more segment, so a segment is a small share of its memory limit.
const MIN_SEGMENTS_IN_LIMIT: u64 = 32;

const MIN_MERGED_PARTS: usize = 8;
const MAX_MERGED_PARTS: usize = 64;
const MIN_GROWTH: usize = 4;
/// Deleted rows are reclaimed once they weigh more than the live ones over this.
const MAX_DEAD_SHARE: usize = 10;
/// Less than this is not worth reclaiming.
const MIN_DEAD_WEIGHT: usize = 64 << 10;

pub(crate) fn max_segment_weight(budget: &Budget) -> usize {
    let share = usize::try_from(budget.limit() / MIN_SEGMENTS_IN_LIMIT).unwrap_or(usize::MAX);
    share.clamp(MAX_TAIL_WEIGHT, MAX_SEGMENT_WEIGHT)
}

/// The longest run that ends with the last of these parts, and is worth merging.
fn run_at_end(parts: &[Part], max_weight: usize) -> Option<Range<usize>> {
    let mut total = 0;
    let mut largest = 0;
    let mut best = None;
    for (start, part) in parts.iter().enumerate().rev().take(MAX_MERGED_PARTS) {
        total += part.live_weight();
        largest = largest.max(part.live_weight());
        if total > max_weight {
            break;
        }
        if parts.len() - start >= MIN_MERGED_PARTS && total >= MIN_GROWTH * largest {
            best = Some(start..parts.len());
        }
    }
    best
}

/// What a write should merge.
pub(crate) fn tail_to_merge(parts: &[Part]) -> Option<Range<usize>> {
    run_at_end(parts, MAX_TAIL_WEIGHT)
}

/// What should be merged in the background.
pub(crate) fn parts_to_merge(parts: &[Part], max_weight: usize) -> Option<Range<usize>> {
    // Writes may merge the newest small parts meanwhile, which would waste the work.
    let is_settled = |part: &Part| part.live_weight() > MAX_TAIL_WEIGHT / MIN_GROWTH;
    let settled = (parts
        .iter()
        .rposition(is_settled)
        .map_or(0, |last| last + 1))
    .max(parts.len().saturating_sub(MAX_MERGED_PARTS));
    let mut ends = (MIN_MERGED_PARTS..=settled).rev();
    to_reclaim(parts, settled, max_weight)
        .or_else(|| ends.find_map(|end| run_at_end(&parts[..end], max_weight)))
}

/// The part with the most to gain, and those of its neighbours that are no larger and fit beside it.
fn to_reclaim(parts: &[Part], settled: usize, max_weight: usize) -> Option<Range<usize>> {
    let dead: usize = parts.iter().map(Part::dead_weight).sum();
    let live: usize = parts.iter().map(Part::live_weight).sum();
    if dead < MIN_DEAD_WEIGHT.max(live / MAX_DEAD_SHARE) {
        return None;
    }
    let gain = |index: usize| {
        let part = &parts[index];
        part.dead_weight() as f64 / (part.live_weight() + MAX_TAIL_WEIGHT) as f64
    };
    let chosen = (0..parts.len()).max_by(|&a, &b| gain(a).total_cmp(&gain(b)))?;
    let own = parts[chosen].live_weight();
    let mut room = max_weight.saturating_sub(own).min(own);
    let mut take = |part: &&Part| {
        let left = room.checked_sub(part.live_weight());
        room = left.unwrap_or(room);
        left.is_some()
    };
    let before = parts[..chosen].iter().rev().take_while(&mut take).count();
    let later = parts.get(chosen + 1..settled).unwrap_or_default();
    let after = later.iter().take_while(&mut take).count();
    Some(chosen - before..chosen + 1 + after)
}

/// One part with the live rows of these, under the ids that they have.
pub(crate) fn merge(schema: &Schema, parts: &[Part], resources: Resources<'_>) -> Result<Part> {
    let first_id = parts[0].first_id();
    let row_count = parts.iter().map(Part::live_count).sum();
    let ids = parts.iter().flat_map(Part::live_ids);
    let runs_of = |column| {
        parts.iter().flat_map(move |part| {
            let cells = part.segment().cells(column);
            part.live_runs().map(move |rows| (cells.clone(), rows))
        })
    };
    let own_ids = ids.map(|id| id - first_id);
    let segment = Segment::build(schema, row_count, own_ids, runs_of, resources)?;
    Ok(Part::new(first_id, segment))
}
