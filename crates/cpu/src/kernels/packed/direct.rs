//! The direct driver: multiplies each pixel's patch, where it lies, by the panels of weights.
//!
//! A tile is a run of pixels by a *strip* of up to four panels. The sums run in order through one
//! block of depth, and the blocks are added in order.

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{PANEL_WIDTH, PackedConv};

use super::Job;
use super::finish::{Registers, Sums};
use super::image::{Images, Stretch};
use super::micro::{self, Block, MAX_PANELS, Target, WeightPrefetcher};
use crate::Cpu;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{piece, pieces};

/// The most depth in a block. Two blocks of a strip fit in the L2 cache beside a tile's pixels.
const MAX_BLOCK_DEPTH: usize = 512;
/// A tile's pixels are a multiple of this, which every register tile's height divides.
const PIXEL_UNIT: usize = 24;
const MAX_TILE_PIXELS: usize = 10 * PIXEL_UNIT;
/// A tile with fewer pixels would wait for weights from memory, or from another core's cache.
const MIN_TILE_PIXELS: usize = 2 * PIXEL_UNIT;
/// With fewer multiply-adds than this for each thread, sharing the work costs more than it saves.
const MIN_SHARED_WORK: usize = 200_000;

static ZEROS: [f32; MAX_BLOCK_DEPTH] = [0.0; MAX_BLOCK_DEPTH];

/// The sizes of one group's product.
#[derive(Clone, Copy)]
struct Sizes {
    pixels: usize,
    groups: usize,
    channels: usize,
    filters: usize,
    panels: usize,
    depth: usize,
    block_depth: usize,
}

impl Sizes {
    fn of(conv: &PackedConv) -> Self {
        let [groups, panels, depth] = [0, 1, 2].map(|axis| conv.weight.shape()[axis]);
        let all_filters = conv.output.size_from_end(0);
        let even_depth = depth.div_ceil(depth.div_ceil(MAX_BLOCK_DEPTH));
        Self {
            pixels: conv.output.count() / all_filters,
            groups,
            channels: conv.input.size_from_end(0) / groups,
            filters: all_filters / groups,
            panels,
            depth,
            block_depth: even_depth.next_multiple_of(16).min(depth),
        }
    }
}

pub(crate) struct Tiling {
    sizes: Sizes,
    tile_pixels: usize,
    /// For each group.
    strips: usize,
    is_shared: bool,
}

impl Tiling {
    pub(super) fn new(cpu: &Cpu, conv: &PackedConv) -> Self {
        let sizes = Sizes::of(conv);
        let work = conv.weight.count().saturating_mul(sizes.pixels.max(8));
        let threads = cpu.workers((work / MIN_SHARED_WORK).max(1));
        let mut strips = sizes.panels.div_ceil(MAX_PANELS);
        let mut runs = sizes.pixels.div_ceil(MAX_TILE_PIXELS);
        if threads > 1 {
            // Threads share the pixels if those take more memory than the weights, and else the strips.
            let shares_pixels = sizes.pixels >= sizes.filters.max(threads * MIN_TILE_PIXELS);
            if shares_pixels || strips * sizes.groups < threads {
                let wanted = runs.max((4 * threads).div_ceil(strips * sizes.groups));
                let most = (sizes.pixels / MIN_TILE_PIXELS).max(runs);
                runs = wanted.next_multiple_of(threads).min(most);
            }
            while strips < sizes.panels.div_ceil(2)
                && runs * sizes.groups * strips < 8 * threads
                && !(runs * sizes.groups * strips).is_multiple_of(threads)
            {
                strips += 1;
            }
        }
        let tile_pixels = sizes.pixels.div_ceil(runs);
        let unit = if tile_pixels > 4 * PIXEL_UNIT {
            PIXEL_UNIT / 4
        } else {
            2
        };
        Self {
            sizes,
            tile_pixels: tile_pixels.next_multiple_of(unit).min(sizes.pixels),
            strips,
            is_shared: threads > 1,
        }
    }

    fn tiles(&self) -> usize {
        self.sizes.pixels.div_ceil(self.tile_pixels) * self.sizes.groups * self.strips
    }

    pub(super) fn scratch(&self, cpu: &Cpu, conv: &PackedConv) -> usize {
        cpu.workers(self.tiles()) * Worker::scratch(conv, self.tile_pixels)
    }

    /// The group and the panels of a strip. The strips of all groups are numbered together.
    fn strip(&self, nth: usize) -> (usize, Range<usize>) {
        let start = |strip: usize| strip * self.sizes.panels / self.strips;
        let strip = nth % self.strips;
        (nth / self.strips, start(strip)..start(strip + 1))
    }

    pub(super) fn run(&self, job: &Job<'_>) -> Result<()> {
        let across = self.sizes.groups * self.strips;
        let start = || Worker::new(job.cx, job.conv, self.tile_pixels);
        let run_tile = |worker: &mut Worker<'_>, tile: usize| {
            let pixels = piece(self.sizes.pixels, self.tile_pixels, tile / across);
            let [strip, next] = [tile, tile + 1].map(|tile| self.strip(tile % across));
            // SAFETY: tiles do not overlap.
            unsafe { worker.compute(job, pixels, strip, next) }
        };
        if self.is_shared {
            return job.cx.tiles_with(self.tiles(), start, run_tile);
        }
        let mut worker = start()?;
        (0..self.tiles()).try_for_each(|tile| {
            job.cx.check_cancel()?;
            run_tile(&mut worker, tile)
        })
    }
}

/// What one thread needs at most, for any number of pixels.
pub(super) fn max_worker_scratch(conv: &PackedConv) -> usize {
    Worker::scratch(conv, MAX_TILE_PIXELS)
}

/// What a thread keeps from tile to tile.
pub(super) struct Worker<'a> {
    sizes: Sizes,
    table: Scratch<'a, usize>,
    sums: Scratch<'a, f32>,
    pub(super) registers: Registers<'a>,
}

impl<'a> Worker<'a> {
    /// The lengths of the table and of the sums, for tiles of up to this many pixels.
    fn lens(sizes: Sizes, pixels: usize) -> [usize; 2] {
        let segments = Images::<f32>::max_segments(sizes.channels, sizes.block_depth);
        let unfinished = match sizes.depth > sizes.block_depth {
            true => pixels,
            false => pixels.min(PIXEL_UNIT),
        };
        let width = sizes.panels.min(MAX_PANELS) * PANEL_WIDTH;
        [pixels * segments, unfinished * width]
    }

    pub(super) fn scratch(conv: &PackedConv, pixels: usize) -> usize {
        let [table, sums] = Self::lens(Sizes::of(conv), pixels);
        table * size_of::<usize>()
            + sums * size_of::<f32>()
            + Registers::scratch(conv.epilogue.as_deref())
    }

    pub(super) fn new(cx: &'a Context<'_>, conv: &PackedConv, pixels: usize) -> Result<Self> {
        let sizes = Sizes::of(conv);
        let [table, sums] = Self::lens(sizes, pixels);
        Ok(Self {
            sizes,
            table: cx.scratch(table)?,
            sums: cx.scratch(sums)?,
            registers: Registers::new(cx, conv.epilogue.as_deref())?,
        })
    }

    /// Computes and stores a tile. A strip is a group and some of its panels; `next` is the one that
    /// this thread is likely to need afterwards.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the tile's part of the output.
    pub(super) unsafe fn compute(
        &mut self,
        job: &Job<'_>,
        pixels: Range<usize>,
        strip: (usize, Range<usize>),
        next: (usize, Range<usize>),
    ) -> Result<()> {
        let sizes = self.sizes;
        let isa = job.cx.isa();
        let block_of = |(group, panels): &(usize, Range<usize>), depth: usize| {
            let first_panel = group * sizes.panels + panels.start;
            Block {
                data: &job.weights[(first_panel * sizes.depth + depth) * PANEL_WIDTH..],
                panels: panels.len(),
                ends_in_half: panels.end * PANEL_WIDTH >= sizes.filters + PANEL_WIDTH / 2,
                stride: sizes.depth * PANEL_WIDTH,
            }
        };
        let (group, panels) = &strip;
        let width = panels.len() * PANEL_WIDTH;
        let column = |panel: usize| group * sizes.filters + sizes.filters.min(panel * PANEL_WIDTH);
        let columns = column(panels.start)..column(panels.end);
        let (tile_rows, tiles_across) = micro::geometry(isa, panels.len());
        let tiles = pixels.len().div_ceil(tile_rows) * tiles_across;
        for (nth, depth) in pieces(0..sizes.depth, sizes.block_depth).enumerate() {
            if nth % 4 == 3 {
                job.cx.check_cancel()?;
            }
            let is_last = depth.end == sizes.depth;
            let block = block_of(&strip, depth.start);
            let following = match is_last {
                true => block_of(&next, 0),
                false => block_of(&strip, depth.end),
            };
            let mut prefetcher = WeightPrefetcher::new(following, depth.len(), tiles);
            let stretch = Stretch {
                pixels: pixels.clone(),
                channels: group * sizes.channels..(group + 1) * sizes.channels,
                depth,
            };
            let patches = job.images.patches(&stretch, &ZEROS, &mut self.table);
            let mut multiply = |rows, sums: &mut [f32], results| {
                let add = nth > 0;
                let target = &mut Target { sums, add, results };
                micro::multiply(isa, &patches, rows, &block, target, &mut prefetcher);
            };
            // SAFETY: these results are the caller's tile.
            let results = is_last.then(|| unsafe { job.finisher.results(&pixels, &columns) });
            if !matches!(results, Some(None)) {
                multiply(0..pixels.len(), &mut self.sums, results.flatten());
                continue;
            }
            for rows in pieces(0..pixels.len(), tile_rows) {
                let first = if nth == 0 { 0 } else { rows.start };
                let sums = Sums {
                    data: &mut self.sums[first * width..][..rows.len() * width],
                    width,
                    pixels: pixels.start + rows.start..pixels.start + rows.end,
                    columns: columns.clone(),
                };
                job.finisher.prefetch(&sums.pixels, &columns);
                multiply(rows, sums.data, None);
                // SAFETY: these sums are part of the caller's tile.
                unsafe { job.finisher.finish(sums, &mut self.registers) };
            }
        }
        Ok(())
    }
}
