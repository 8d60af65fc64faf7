//! The blocked driver, for products of any size.
//!
//! The right operand is packed, a block at a time, into narrow panels that stay in the L2 cache.
//! The left operand is read in place, or else decoded a band of rows at a time.
//!
//! Each sum runs in order through one block of depth, and the blocks are added in order. The depth
//! of a block depends only on the shapes, so the thread count never changes a result.

use std::ops::Range;

use tenside_core::error::Result;

use super::destination::Destination;
use super::epilogue::{BAND_ROWS, Epilogue, max_finish_rows};
use super::matrix::{MatrixStack, Rows, Sizes};
use super::micro::{Geometry, MicroKernel, REGISTER_ROWS, Sums};
use crate::Cpu;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{piece, pieces};
use crate::simd::number::Number;

/// The size of a packed block of the right operand.
const PACKED_BYTES: usize = 256 << 10;
/// A tile has at most this many rows. By then, packing is under 2% of its time.
const MAX_ROWS: usize = 22 * BAND_ROWS;
/// How many rows are multiplied by every panel before the next rows start. Once decoded, they fit
/// in the L2 cache beside the packed block.
const ROWS_PER_SWEEP: usize = 4 * REGISTER_ROWS;
/// A tile with fewer multiply-adds than this is not worth giving to another thread.
const MIN_TILE_WORK: f64 = 1e6;

/// The right operand of a product, from which panels are packed.
pub(crate) trait PackSource<T>: Sync {
    /// Copies a rectangle of one matrix to rows that lie `stride` apart.
    fn pack(
        &self,
        batch: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        stride: usize,
    );
}

impl<T: Number> PackSource<T> for MatrixStack<'_> {
    fn pack(
        &self,
        batch: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        stride: usize,
    ) {
        self.get(batch).load(depth, columns, out, stride);
    }
}

/// How the blocked driver cuts a product into tiles and packed blocks.
pub(crate) struct Blocking {
    whole: Sizes,
    geometry: Geometry,
    element_bytes: usize,
    /// The rows, depth and columns of a block. `columns` is a whole number of vectors.
    rows: usize,
    depth: usize,
    columns: usize,
    /// How many rows go to the epilogue at once.
    finish_rows: usize,
}

struct WorkerBuffers<'a, T> {
    packed: Scratch<'a, T>,
    /// The batch, first column and first depth of the block in `packed`.
    packed_origin: Option<[usize; 3]>,
    band: Option<Scratch<'a, T>>,
    sums: Scratch<'a, T>,
}

impl Blocking {
    /// `has_consecutive_rows` says that each row of the right operand is consecutive in memory.
    /// `transposed` says that the epilogue transposes the sums.
    pub(crate) fn new<T>(
        cpu: &Cpu,
        micro: &dyn MicroKernel<T>,
        whole: Sizes,
        has_consecutive_rows: bool,
        transposed: bool,
    ) -> Self {
        let geometry = micro.geometry();
        let padded = whole.columns.next_multiple_of(geometry.lanes);
        let (mut columns, max_depth) =
            if has_consecutive_rows && whole.rows <= REGISTER_ROWS && padded >= 512 {
                // So few rows are limited by memory, which is fastest to read in long runs.
                (padded.min(1024), 32)
            } else {
                let columns = padded.min(128);
                let depth = PACKED_BYTES / size_of::<T>() / columns.next_power_of_two();
                (columns, depth.min(4096))
            };
        let even_depth = whole.depth.div_ceil(whole.depth.div_ceil(max_depth).max(1));
        // A multiple of this never splits a quantised block.
        let depth_unit = if whole.depth.is_multiple_of(256) {
            256
        } else {
            32
        };
        let depth = even_depth
            .next_multiple_of(depth_unit)
            .min(max_depth)
            .min(whole.depth)
            .max(1);

        let work = [whole.batches, whole.rows, whole.depth, padded].map(|size| size as f64);
        let useful_tiles = (work.iter().product::<f64>() / MIN_TILE_WORK) as usize;
        // If one block covers the depth, the tiles in a column reuse one packed block, so small
        // tiles cost little.
        let wanted = match (cpu.threads, whole.depth <= depth) {
            (1, _) => [1, 1],
            (threads, true) => [threads, 8 * threads],
            (threads, false) => [2 * threads; 2],
        };
        let [min_column_tiles, min_tiles] = wanted.map(|wanted| useful_tiles.clamp(1, wanted));
        let row_unit = if transposed && cpu.threads > 1 && whole.depth <= depth {
            BAND_ROWS
        } else {
            REGISTER_ROWS
        };
        let tiles = |columns: usize| whole.batches * padded.div_ceil(columns);
        // Every thread waits for the last tile to finish, so a large product gets narrower tiles.
        if columns == 128
            && whole.depth > depth
            && cpu.threads > 1
            && tiles(columns) < (useful_tiles / 4).min(8 * cpu.threads)
        {
            columns = 64;
        }
        while tiles(columns) < min_column_tiles && columns > geometry.panel {
            columns = (columns / 2).next_multiple_of(geometry.panel);
        }
        let row_blocks = whole
            .rows
            .div_ceil(MAX_ROWS)
            .max(min_tiles.div_ceil(tiles(columns)));
        let rows = whole
            .rows
            .div_ceil(row_blocks)
            .next_multiple_of(row_unit)
            .min(whole.rows);
        Self {
            whole,
            geometry,
            element_bytes: size_of::<T>(),
            rows,
            depth,
            columns,
            finish_rows: max_finish_rows(transposed),
        }
    }

    /// How many tiles there are down and across one product.
    fn grid(&self) -> [usize; 2] {
        [
            self.whole.rows.div_ceil(self.rows),
            self.whole.columns.div_ceil(self.columns),
        ]
    }

    fn tiles(&self) -> usize {
        self.whole.batches * self.grid()[0] * self.grid()[1]
    }

    fn has_one_pass(&self) -> bool {
        self.whole.depth <= self.depth
    }

    /// The lengths of a worker's packed block, band and sums.
    fn buffer_lens(&self) -> [usize; 3] {
        let band = self.rows.min(ROWS_PER_SWEEP);
        let unfinished = if self.has_one_pass() {
            self.rows.min(self.finish_rows)
        } else {
            self.rows
        };
        [
            self.depth * self.columns,
            band * self.depth,
            unfinished * self.columns,
        ]
    }

    pub(crate) fn scratch(&self, cpu: &Cpu) -> usize {
        cpu.workers(self.tiles()) * self.buffer_lens().iter().sum::<usize>() * self.element_bytes
    }

    pub(crate) fn run<T: Number>(
        &self,
        cx: &Context<'_>,
        micro: &dyn MicroKernel<T>,
        left: &MatrixStack<'_>,
        right: &dyn PackSource<T>,
        epilogue: &Epilogue<'_>,
    ) -> Result<()> {
        let [down, across] = self.grid();
        let [packed, band_len, sums] = self.buffer_lens();
        let start = || {
            Ok(WorkerBuffers {
                packed: cx.scratch(packed)?,
                packed_origin: None,
                band: None,
                sums: cx.scratch(sums)?,
            })
        };
        cx.tiles_with(self.tiles(), start, |worker, tile| {
            let batch = tile / (down * across);
            let rows = piece(self.whole.rows, self.rows, tile % down);
            let left = left.get(batch);
            let columns = piece(self.whole.columns, self.columns, tile / down % across);
            let passes = self.whole.depth.div_ceil(self.depth).max(1);
            for pass in 0..passes {
                let depth = piece(self.whole.depth, self.depth, pass);
                let wanted = Some([batch, columns.start, depth.start]);
                if std::mem::replace(&mut worker.packed_origin, wanted) != wanted {
                    self.pack(right, batch, &depth, &columns, &mut worker.packed);
                }
                let is_last = pass + 1 == passes;
                for group in pieces(rows.clone(), self.finish_rows) {
                    if group.start > rows.start || pass % 4 == 3 {
                        cx.check_cancel()?;
                    }
                    let first = if self.has_one_pass() {
                        0
                    } else {
                        group.start - rows.start
                    };
                    let sums = &mut worker.sums[first * self.columns..];
                    // SAFETY: tiles do not overlap.
                    let destination = is_last.then(|| unsafe {
                        epilogue.destination::<T>(batch, &group, &columns, self.geometry.lanes)
                    });
                    let mut destination = destination.flatten();
                    for band in pieces(group.clone(), ROWS_PER_SWEEP) {
                        let left = match (left.borrow(&band, &depth), &mut worker.band) {
                            (Some(borrowed), _) => borrowed,
                            (None, Some(spare)) => left.read(band.clone(), depth.clone(), spare),
                            (None, none) => left.read(
                                band.clone(),
                                depth.clone(),
                                none.insert(cx.scratch(band_len)?),
                            ),
                        };
                        let skipped = band.start - group.start;
                        let all = Sums {
                            data: &mut sums[skipped * self.columns..],
                            rows: band.len(),
                            columns: columns.len(),
                            stride: self.columns,
                            add: pass > 0,
                        };
                        let to = destination.as_mut().map(|all| all.skip(skipped, 0));
                        self.multiply(micro, left, &worker.packed, depth.len(), all, to);
                    }
                    if is_last && destination.is_none_or(|to| to.direct.is_none()) {
                        // SAFETY: as above.
                        unsafe {
                            epilogue.finish(batch, group, columns.clone(), sums, self.columns)
                        };
                    }
                }
            }
            Ok(())
        })
    }

    /// Each panel's columns within the block, and its width in whole vectors.
    fn panels(&self, columns: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
        pieces(0..columns, self.geometry.panel).map(|panel| {
            let width = panel.len().next_multiple_of(self.geometry.lanes);
            (panel, width)
        })
    }

    fn pack<T: Number>(
        &self,
        right: &dyn PackSource<T>,
        batch: usize,
        depth: &Range<usize>,
        columns: &Range<usize>,
        packed: &mut [T],
    ) {
        for (panel, width) in self.panels(columns.len()) {
            let out = &mut packed[panel.start * depth.len()..][..width * depth.len()];
            if panel.len() < width {
                // The padding lanes could otherwise hold subnormals, which are slow to multiply.
                out.fill(T::ZERO);
            }
            let panel = columns.start + panel.start..columns.start + panel.end;
            right.pack(batch, depth.clone(), panel, out, width);
        }
    }

    fn multiply<T: Number>(
        &self,
        micro: &dyn MicroKernel<T>,
        mut left: Rows<'_, T>,
        packed: &[T],
        depth: usize,
        sums: Sums<'_, T>,
        mut destination: Option<Destination<'_, T>>,
    ) {
        for (panel, columns) in self.panels(sums.columns) {
            let part = Sums {
                data: &mut sums.data[panel.start..],
                columns,
                ..sums
            };
            let to = destination.as_mut().map(|all| all.skip(0, panel.start));
            micro.multiply(left, &packed[panel.start * depth..], depth, part, to);
            left.is_cold = false;
        }
    }
}
