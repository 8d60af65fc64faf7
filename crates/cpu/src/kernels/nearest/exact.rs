//! Scores every selected row.
//!
//! A tile is some rows of a segment and some queries. The selections that take most of a tile's rows
//! share one pass over them. Each narrower one goes over its own rows alone.

use std::ops::RangeInclusive;

use smallvec::SmallVec;
use tenside_core::error::Result;
use tenside_core::kernel::{Nearest, SearchedSegment};

use super::best::Best;
use super::parts::{Part, list_rows};
use super::queries::{self, Queries};
use super::score::{self, Scorer, Viewer};
use crate::Cpu;
use crate::runtime::context::Context;
use crate::runtime::tiling::piece;

const MAX_TILE_ROWS: usize = if cfg!(test) { 256 } else { 4096 };
const MAX_TILE_QUERIES: usize = if cfg!(test) { 12 } else { 96 };
/// A tile's queries have at most about this many elements, so that they stay in the L2 cache.
const TILE_QUERY_LEN: usize = 48 << 10;
/// A tile's rows have about this many elements. Long tiles are read faster, and short ones are
/// shared more evenly between threads.
const TILE_ROW_LEN: RangeInclusive<usize> = 512 << 10..=2 << 20;
/// Tiles grow only while each thread still gets this many.
const MIN_TILES_PER_THREAD: usize = 32;
/// Reading a row takes about as long as scoring it against this many queries.
const READ_COST: usize = 4;

#[derive(Clone, Copy)]
struct Tiling {
    /// A multiple of 64, so that a tile has whole words of each selection.
    rows: usize,
    queries: usize,
    query_tiles: usize,
}

impl Tiling {
    fn new(cpu: &Cpu, kernel: &Nearest) -> Self {
        let width = queries::width(kernel);
        let all_rows: usize = kernel.segments.iter().map(|each| each.row_count).sum();
        let rows = (all_rows / (cpu.threads * MIN_TILES_PER_THREAD))
            .clamp(TILE_ROW_LEN.start() / width, TILE_ROW_LEN.end() / width)
            .clamp(1, MAX_TILE_ROWS);
        let max_queries = (TILE_QUERY_LEN / width).clamp(12, MAX_TILE_QUERIES);
        let query_tiles = queries::count(kernel).div_ceil(max_queries);
        Self {
            rows: rows.next_multiple_of(64),
            queries: queries::count(kernel).div_ceil(query_tiles),
            query_tiles,
        }
    }

    fn tiles(self, segment: &SearchedSegment) -> usize {
        segment.row_count.div_ceil(self.rows) * self.query_tiles
    }
}

pub(super) fn scratch(cpu: &Cpu, kernel: &Nearest) -> usize {
    let tiling = Tiling::new(cpu, kernel);
    let tiles = kernel.segments.iter().map(|each| tiling.tiles(each)).sum();
    let worker = score::scratch(kernel) + tiling.rows * size_of::<usize>();
    cpu.workers(tiles) * worker + kernel.segments.len() * size_of::<usize>()
}

pub(super) fn run(
    cx: &Context<'_>,
    kernel: &Nearest,
    parts: &[Part<'_>],
    queries: &Queries<'_>,
    best: &Best<'_>,
) -> Result<()> {
    let tiling = Tiling::new(cx.cpu(), kernel);
    let mut first_tiles = Vec::with_capacity(parts.len());
    let mut tiles = 0;
    for part in parts {
        first_tiles.push(tiles);
        tiles += tiling.tiles(part.segment);
    }
    if tiles == 0 {
        return Ok(());
    }
    let start = || {
        let scorer = Scorer::new(cx, kernel, queries, best)?;
        Ok((scorer, cx.scratch::<usize>(tiling.rows)?))
    };
    cx.tiles_with(tiles, start, |(scorer, list), tile| {
        let nth = first_tiles.partition_point(|&first| first <= tile) - 1;
        let part = &parts[nth];
        let segment = part.segment;
        let tile = tile - first_tiles[nth];
        let rows = piece(segment.row_count, tiling.rows, tile / tiling.query_tiles);
        let query_tile = tile % tiling.query_tiles;
        let queries = piece(queries::count(kernel), tiling.queries, query_tile);
        let words = rows.start / 64..rows.end.div_ceil(64);
        let mut score = |bits: &[u64], viewers: &[Viewer<'_>]| {
            let mut len = 0;
            for (word, &bits) in words.clone().zip(bits) {
                len += list_rows(64 * word, bits, &mut list[len..]);
            }
            scorer.score(segment, &list[..len], viewers);
        };

        let mut shared_bits = [0; MAX_TILE_ROWS / 64];
        let mut viewers = SmallVec::<[Viewer<'_>; MAX_TILE_QUERIES]>::new();
        for (selection, queries) in part.selections_of(queries) {
            let mut bits = [0; MAX_TILE_ROWS / 64];
            let mut selected = 0;
            for (bits, word) in bits.iter_mut().zip(words.clone()) {
                *bits = part.selected_word(selection, word);
                selected += bits.count_ones() as usize;
            }
            let sharing = viewers.len();
            viewers.extend(queries.clone().map(|query| Viewer { query, selection }));
            if selected * (queries.len() + READ_COST) < rows.len() * queries.len() {
                score(&bits, &viewers[sharing..]);
                viewers.truncate(sharing);
            } else {
                for (shared, bits) in shared_bits.iter_mut().zip(bits) {
                    *shared |= bits;
                }
            }
        }
        score(&shared_bits, &viewers);
        Ok(())
    })
}
