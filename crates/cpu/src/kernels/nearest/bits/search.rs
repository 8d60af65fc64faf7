//! Chooses by their bounds which rows to score.
//!
//! 1. A scan of all the codes notes each block's highest bound.
//! 2. The rows with the very highest bounds are scored, a few times `k` of them.
//! 3. So is every other row whose bound reaches the `k`th best merit so far.
//!
//! A step ends before the next begins, so the rows that a query scores do not depend on timing.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tenside_core::error::Result;
use tenside_core::kernel::{Nearest, SearchedSegment, Selection};

use super::bounds::{Probe, bound_for, bounds};
use super::layout::{BLOCK_ROWS, Codes, code_len, is_ordinary};
use super::lookup::Table;
use super::rotation::rotate;
use crate::Cpu;
use crate::kernels::nearest::best::Best;
use crate::kernels::nearest::parts::{Part, list_rows};
use crate::kernels::nearest::queries::{self, Queries, norm};
use crate::kernels::nearest::score::{self, Scorer, Viewer};
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::{Token, vectorized};
use crate::simd::prefetch::prefetch_bytes;
use crate::simd::vector::Vector;

/// How many queries go through the steps together. Each needs a number for every block.
const WAVE_LEN: usize = if cfg!(test) { 10 } else { 64 };
/// How many queries share one pass over a segment's codes.
const PASS_LEN: usize = 4;
/// How many chosen rows are gathered before they are scored.
const LIST_LEN: usize = if cfg!(test) { 128 } else { 1024 };
/// The first few rows of a list are prefetched as they are chosen.
const PREFETCHED_ROWS: usize = 32;

/// Whether a selection is to be searched by its segment's codes.
pub(in super::super) fn suits(
    kernel: &Nearest,
    segment: &SearchedSegment,
    selection: &Selection,
) -> bool {
    let k = kernel.scores.size_from_end(0);
    Codes::of(segment, queries::width(kernel)).is_some()
        && segment.is_worth_estimating(selection.count(segment.row_count), k)
}

fn blocks(segment: &SearchedSegment) -> usize {
    segment.row_count.div_ceil(BLOCK_ROWS)
}

pub(in super::super) fn scratch(cpu: &Cpu, kernel: &Nearest) -> usize {
    let coded = || kernel.segments.iter().filter(|each| each.codes.is_some());
    let segments = coded().count();
    if segments == 0 {
        return 0;
    }
    let blocks: usize = coded().map(blocks).sum();
    let wave = queries::count(kernel).min(WAVE_LEN);
    let len = code_len(queries::width(kernel));
    let probes = len * size_of::<f32>() + PASS_LEN * len / 4 * size_of::<Table>();
    let scoring = probes + score::scratch(kernel) + LIST_LEN * size_of::<usize>();
    let workers = cpu.workers(segments * wave) * scoring;
    let floors = cpu.workers(wave) * blocks * size_of::<f32>();
    let shared = wave * (len + blocks) * size_of::<f32>() + (segments + 1) * size_of::<usize>();
    shared + workers.max(floors)
}

/// Searches parts that [`suits`] accepted. All other rows must have been offered already.
pub(in super::super) fn run(
    cx: &Context<'_>,
    kernel: &Nearest,
    parts: &[Part<'_>],
    queries: &Queries<'_>,
    best: &Best<'_>,
) -> Result<()> {
    if parts.is_empty() {
        return Ok(());
    }
    let mut first_blocks = Vec::with_capacity(parts.len() + 1);
    let mut all_blocks = 0;
    for part in parts {
        first_blocks.push(all_blocks);
        all_blocks += blocks(part.segment);
    }
    first_blocks.push(all_blocks);
    let len = code_len(queries::width(kernel));
    for wave in pieces(0..queries::count(kernel), WAVE_LEN) {
        cx.check_cancel()?;
        let mut rotated = cx.scratch::<f32>(wave.len() * len)?;
        let mut is_ordinary_query = [false; WAVE_LEN];
        for (nth, rotated) in rotated.chunks_mut(len).enumerate() {
            let query = queries.get(wave.start + nth);
            is_ordinary_query[nth] = is_ordinary(norm(query));
            rotated[..query.len()].copy_from_slice(query);
            rotated[query.len()..].fill(0.0);
            rotate(cx.isa(), rotated);
        }
        let mut peaks = cx.scratch::<u32>(wave.len() * all_blocks)?;
        let peaks: *mut [u32] = &raw mut *peaks;
        let wave = Wave {
            cx,
            kernel,
            parts,
            first_blocks: &first_blocks,
            queries: wave,
            len,
            rotated: &rotated,
            is_ordinary: is_ordinary_query,
            // SAFETY: the two types have one layout, and nothing else uses this scratch space, which
            // outlives the wave.
            peaks: unsafe { &*(peaks as *const [AtomicU32]) },
        };
        wave.scan()?;
        let mut ranges = wave.highest_bounds()?;
        wave.score(&ranges, queries, best)?;
        for (range, query) in ranges.iter_mut().zip(wave.queries.clone()) {
            cx.check_cancel()?;
            *range = bound_for(kernel.metric, best.settled_threshold(query))..range.start;
        }
        wave.score(&ranges, queries, best)?;
    }
    Ok(())
}

/// Some queries on their way through the steps. Its methods number them from 0.
struct Wave<'a> {
    cx: &'a Context<'a>,
    kernel: &'a Nearest,
    parts: &'a [Part<'a>],
    /// How many blocks come before each part, and then how many there are.
    first_blocks: &'a [usize],
    queries: Range<usize>,
    /// The length of a rotated query.
    len: usize,
    rotated: &'a [f32],
    is_ordinary: [bool; WAVE_LEN],
    /// For each query, the bits of each block's highest bound.
    peaks: &'a [AtomicU32],
}

/// For each query of a wave, the bounds of the rows to score.
type BoundRanges = [Range<f32>; WAVE_LEN];

impl Wave<'_> {
    fn peaks(&self, query: usize, parts: Range<usize>) -> &[AtomicU32] {
        let all = &self.peaks[query * self.first_blocks[self.parts.len()]..];
        &all[self.first_blocks[parts.start]..self.first_blocks[parts.end]]
    }

    fn viewer(&self, query: usize, part: usize) -> Option<Viewer<'_>> {
        let query = self.queries.start + query;
        let (selection, _) = self.parts[part].selections_of(query..query + 1).next()?;
        Some(Viewer { query, selection })
    }

    fn codes(&self, part: usize) -> Codes<'_> {
        let codes = Codes::of(self.parts[part].segment, queries::width(self.kernel));
        codes.expect("`suits` found codes")
    }

    fn probe<'t>(
        &self,
        query: usize,
        codes: &Codes<'_>,
        across: &mut [f32],
        tables: &'t mut [Table],
    ) -> Probe<'t> {
        let rotated = &self.rotated[query * self.len..][..self.len];
        let rotated = self.is_ordinary[query].then_some(rotated);
        vectorized!(self.cx.isa(), |_| Probe::new(
            rotated, codes, across, tables
        ))
    }

    /// Fills in the peaks.
    fn scan(&self) -> Result<()> {
        let passes = self.queries.len().div_ceil(PASS_LEN);
        let start = || {
            let tables = self.cx.scratch::<Table>(PASS_LEN * self.len / 4)?;
            Ok((self.cx.scratch::<f32>(self.len)?, tables))
        };
        let tiles = self.parts.len() * passes;
        self.cx.tiles_with(tiles, start, |(across, tables), tile| {
            let part = tile / passes;
            let codes = self.codes(part);
            let mut lanes = smallvec::SmallVec::<[ScanLane<'_>; PASS_LEN]>::new();
            let queries = piece(self.queries.len(), PASS_LEN, tile % passes);
            for (query, tables) in queries.zip(tables.chunks_mut(self.len / 4)) {
                let peaks = self.peaks(query, part..part + 1);
                match self.viewer(query, part) {
                    Some(Viewer { selection, .. }) => lanes.push(ScanLane {
                        probe: self.probe(query, &codes, across, tables),
                        selection,
                        peaks,
                    }),
                    None => peaks.iter().for_each(|peak| store(peak, f32::NEG_INFINITY)),
                }
            }
            match lanes.len() {
                0 => Ok(()),
                1 => self.scan_part::<1>(part, &lanes),
                2 => self.scan_part::<2>(part, &lanes),
                3 => self.scan_part::<3>(part, &lanes),
                _ => self.scan_part::<PASS_LEN>(part, &lanes),
            }
        })
    }

    fn scan_part<const Q: usize>(&self, part: usize, lanes: &[ScanLane<'_>]) -> Result<()> {
        let codes = self.codes(part);
        let part = &self.parts[part];
        let probes: [_; Q] = std::array::from_fn(|nth| lanes[nth].probe);
        let metric = self.kernel.metric;
        vectorized!(self.cx.isa(), |simd| {
            for block in 0..blocks(part.segment) {
                self.cx.check_cancel_sometimes(block)?;
                let mut selected = [0; Q];
                for (selected, lane) in selected.iter_mut().zip(lanes) {
                    *selected = part.selected_word(lane.selection, block);
                }
                if selected == [0; Q] {
                    (lanes.iter()).for_each(|lane| store(&lane.peaks[block], f32::NEG_INFINITY));
                    continue;
                }
                bounds(
                    simd,
                    metric,
                    codes.block(block),
                    &probes,
                    selected,
                    #[inline(always)]
                    |nth, bounds| store(&lanes[nth].peaks[block], highest(simd, bounds)),
                );
            }
            Ok(())
        })
    }

    /// Ranges that each hold the bounds of a few times `k` rows, and of all the best-looking ones.
    fn highest_bounds(&self) -> Result<BoundRanges> {
        let wanted = 2.0 * self.kernel.scores.size_from_end(0) as f64 + 8.0;
        let mut ranges = [const { f32::MIN..f32::INFINITY }; WAVE_LEN];
        let start = || self.cx.scratch::<f32>(self.first_blocks[self.parts.len()]);
        let in_use = &mut ranges[..self.queries.len()];
        self.cx.chunks_with(in_use, 1, start, |all, query, range| {
            let mut len = 0;
            for peak in self.peaks(query, 0..self.parts.len()) {
                all[len] = load(peak);
                len += usize::from(load(peak) > f32::NEG_INFINITY);
            }
            // This many blocks would hold the wanted rows, if those were spread at random.
            let blocks = len as f64 * -libm::expm1(-wanted / len.max(1) as f64);
            if let Some(nth) = (blocks.ceil() as usize).min(len).checked_sub(1) {
                range[0].start = *all[..len]
                    .select_nth_unstable_by(nth, |a, b| b.total_cmp(a))
                    .1;
            }
            Ok(())
        })?;
        Ok(ranges)
    }

    /// Scores the rows whose bounds lie in their query's range.
    fn score(&self, ranges: &BoundRanges, queries: &Queries<'_>, best: &Best<'_>) -> Result<()> {
        let cx = self.cx;
        let metric = self.kernel.metric;
        let row_bytes = self.kernel.dtype.bytes_for(queries::width(self.kernel));
        let start = || {
            Ok((
                Scorer::new(cx, self.kernel, queries, best)?,
                cx.scratch::<usize>(LIST_LEN)?,
                cx.scratch::<f32>(self.len)?,
                cx.scratch::<Table>(self.len / 4)?,
            ))
        };
        let tiles = self.parts.len() * self.queries.len();
        cx.tiles_with(tiles, start, |(scorer, list, across, tables), tile| {
            let query = tile % self.queries.len();
            let nth = tile / self.queries.len();
            let range = ranges[query].clone();
            let peaks = self.peaks(query, nth..nth + 1).iter().enumerate();
            let blocks = peaks.filter(|(_, peak)| load(peak) >= range.start);
            let mut blocks = blocks.map(|(block, _)| block).peekable();
            if range.is_empty() || blocks.peek().is_none() {
                return Ok(());
            }
            let viewer = self.viewer(query, nth).expect("the query has peaks here");
            let part = &self.parts[nth];
            let codes = self.codes(nth);
            let probes = [self.probe(query, &codes, across, tables)];
            let mut len = 0;
            for block in blocks {
                let selected = [part.selected_word(viewer.selection, block)];
                let mut chosen = 0;
                vectorized!(cx.isa(), |simd| bounds(
                    simd,
                    metric,
                    codes.block(block),
                    &probes,
                    selected,
                    #[inline(always)]
                    |_, bounds| chosen = within(bounds, &range),
                ));
                let added = list_rows(block * BLOCK_ROWS, chosen, &mut list[len..]);
                for row in list[..len + added].iter().take(PREFETCHED_ROWS).skip(len) {
                    prefetch_bytes(part.segment.vectors[row * row_bytes..].as_ptr(), row_bytes);
                }
                len += added;
                if len + BLOCK_ROWS > LIST_LEN {
                    scorer.score(part.segment, &list[..len], &[viewer]);
                    len = 0;
                    cx.check_cancel()?;
                }
            }
            scorer.score(part.segment, &list[..len], &[viewer]);
            Ok(())
        })
    }
}

/// One of the queries that share a pass over a segment's codes.
struct ScanLane<'a> {
    probe: Probe<'a>,
    selection: &'a Selection,
    peaks: &'a [AtomicU32],
}

#[inline(always)]
fn load(peak: &AtomicU32) -> f32 {
    f32::from_bits(peak.load(Relaxed))
}

#[inline(always)]
fn store(peak: &AtomicU32, bound: f32) {
    peak.store(bound.to_bits(), Relaxed);
}

#[inline(always)]
fn highest<S: Token>(simd: S, bounds: &[f32; BLOCK_ROWS]) -> f32 {
    let mut highest = Vector::load(simd, bounds);
    for bounds in bounds.chunks_exact(Vector::<f32, S>::LANES).skip(1) {
        highest = highest.max(Vector::load(simd, bounds));
    }
    highest.largest()
}

/// A bit for each bound that lies in the range.
#[inline(always)]
fn within(bounds: &[f32; BLOCK_ROWS], range: &Range<f32>) -> u64 {
    let mut bits = 0;
    for (row, &bound) in bounds.iter().enumerate() {
        bits |= u64::from((range.start <= bound) & (bound < range.end)) << row;
    }
    bits
}
