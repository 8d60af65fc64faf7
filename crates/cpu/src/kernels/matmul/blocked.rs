//! The general product. The right operand is packed, a block at a time, into panels that stay in
//! the L2 cache; the left is read where it lies, or decoded a band of rows at a time.
//!
//! A sum runs in order through each block of depth, and the blocks are added in order. Their size
//! follows from the shapes alone, so the number of threads changes no bit.

use std::ops::Range;

use tenside_core::error::Result;

use super::destination::Destination;
use super::epilogue::{BAND, Epilogue, most_rows};
use super::matrix::{Rows, Sizes, Stack};
use super::micro::{Geometry, Micro, ROWS, Sums};
use crate::Cpu;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{piece, pieces};
use crate::simd::number::Number;

/// The size of a packed block.
const PACKED_BYTES: usize = 256 << 10;
/// Packing costs under 2% of a tile with this many rows.
const MOST_ROWS: usize = 22 * BAND;
/// How many rows go past the panels together. Decoded, they share the L2 cache with the packed block.
const TOGETHER: usize = 4 * ROWS;
/// Fewer multiply-adds than this are not worth another thread's while.
const LEAST_WORK: f64 = 1e6;

/// The right operand of a product.
pub(crate) trait Packs<T>: Sync {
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

impl<T: Number> Packs<T> for Stack<'_> {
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

pub(crate) struct Blocking {
    whole: Sizes,
    geometry: Geometry,
    element_bytes: usize,
    /// Of a tile. `columns` is whole vectors.
    rows: usize,
    depth: usize,
    columns: usize,
    /// How many rows are finished at once.
    finished: usize,
}

struct Worker<'a, T> {
    packed: Scratch<'a, T>,
    /// The batch and the first column and depth of what is packed.
    holds: Option<[usize; 3]>,
    band: Option<Scratch<'a, T>>,
    sums: Scratch<'a, T>,
}

impl Blocking {
    /// `streams` says that the right operand's rows are consecutive in memory, and `transposed` that
    /// the epilogue is.
    pub(crate) fn new<T>(
        cpu: &Cpu,
        micro: &dyn Micro<T>,
        whole: Sizes,
        streams: bool,
        transposed: bool,
    ) -> Self {
        let geometry = micro.geometry();
        let padded = whole.columns.next_multiple_of(geometry.lanes);
        let (mut columns, most_depth) = if streams && whole.rows <= ROWS && padded >= 512 {
            // So few rows wait on memory, which is quickest read in long runs.
            (padded.min(1024), 32)
        } else {
            let columns = padded.min(128);
            let depth = PACKED_BYTES / size_of::<T>() / columns.next_power_of_two();
            (columns, depth.min(4096))
        };
        let even = whole
            .depth
            .div_ceil(whole.depth.div_ceil(most_depth).max(1));
        // Keeps blocks of any dtype whole.
        let unit = if whole.depth.is_multiple_of(256) {
            256
        } else {
            32
        };
        let depth = even
            .next_multiple_of(unit)
            .min(most_depth)
            .min(whole.depth)
            .max(1);

        let work = [whole.batches, whole.rows, whole.depth, padded].map(|size| size as f64);
        let shares = (work.iter().product::<f64>() / LEAST_WORK) as usize;
        // With one pass, the tiles down a column share what is packed, so they can be small.
        let ([wide, fine], unit) = match (cpu.threads, whole.depth <= depth) {
            (1, _) => ([1, 1], ROWS),
            (threads, true) if transposed => ([threads, 8 * threads], BAND),
            (threads, true) => ([threads, 8 * threads], ROWS),
            (threads, false) => ([2 * threads; 2], ROWS),
        };
        let [wide, fine] = [wide, fine].map(|wanted| shares.clamp(1, wanted));
        let tiles = |columns: usize| whole.batches * padded.div_ceil(columns);
        // The others wait for whoever has the last tile, so a large product gets narrower ones.
        if columns == 128
            && whole.depth > depth
            && cpu.threads > 1
            && tiles(columns) < (shares / 4).min(8 * cpu.threads)
        {
            columns = 64;
        }
        while tiles(columns) < wide && columns > geometry.panel {
            columns = (columns / 2).next_multiple_of(geometry.panel);
        }
        let row_blocks = whole
            .rows
            .div_ceil(MOST_ROWS)
            .max(fine.div_ceil(tiles(columns)));
        let rows = whole
            .rows
            .div_ceil(row_blocks)
            .next_multiple_of(unit)
            .min(whole.rows);
        Self {
            whole,
            geometry,
            element_bytes: size_of::<T>(),
            rows,
            depth,
            columns,
            finished: most_rows(transposed),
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

    /// The elements in a worker's packed block, band and sums.
    fn spaces(&self) -> [usize; 3] {
        let band = self.rows.min(TOGETHER);
        let unfinished = if self.has_one_pass() {
            self.rows.min(self.finished)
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
        cpu.workers(self.tiles()) * self.spaces().iter().sum::<usize>() * self.element_bytes
    }

    pub(crate) fn run<T: Number>(
        &self,
        cx: &Context<'_>,
        micro: &dyn Micro<T>,
        left: &Stack<'_>,
        right: &dyn Packs<T>,
        epilogue: &Epilogue<'_>,
    ) -> Result<()> {
        let ([down, across], [packed, band_len, sums]) = (self.grid(), self.spaces());
        let start = || {
            Ok(Worker {
                packed: cx.scratch(packed)?,
                holds: None,
                band: None,
                sums: cx.scratch(sums)?,
            })
        };
        cx.tiles_with(self.tiles(), start, |worker, tile| {
            let batch = tile / (down * across);
            let rows = piece(self.whole.rows, self.rows, tile % down);
            let (left, columns) = (
                left.get(batch),
                piece(self.whole.columns, self.columns, tile / down % across),
            );
            let passes = self.whole.depth.div_ceil(self.depth).max(1);
            for pass in 0..passes {
                let depth = piece(self.whole.depth, self.depth, pass);
                let wanted = Some([batch, columns.start, depth.start]);
                if std::mem::replace(&mut worker.holds, wanted) != wanted {
                    self.pack(right, batch, &depth, &columns, &mut worker.packed);
                }
                let is_last = pass + 1 == passes;
                for some in pieces(rows.clone(), self.finished) {
                    if some.start > rows.start || pass % 4 == 3 {
                        cx.check()?;
                    }
                    let first = if self.has_one_pass() {
                        0
                    } else {
                        some.start - rows.start
                    };
                    let sums = &mut worker.sums[first * self.columns..];
                    // SAFETY: tiles do not overlap.
                    let destination = is_last.then(|| unsafe {
                        epilogue.destination::<T>(batch, &some, &columns, self.geometry.lanes)
                    });
                    let mut destination = destination.flatten();
                    for band in pieces(some.clone(), TOGETHER) {
                        let left = match (left.borrow(&band, &depth), &mut worker.band) {
                            (Some(borrowed), _) => borrowed,
                            (None, Some(spare)) => left.read(band.clone(), depth.clone(), spare),
                            (None, none) => left.read(
                                band.clone(),
                                depth.clone(),
                                none.insert(cx.scratch(band_len)?),
                            ),
                        };
                        let skipped = band.start - some.start;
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
                            epilogue.finish(batch, some, columns.clone(), sums, self.columns)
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
        right: &dyn Packs<T>,
        batch: usize,
        depth: &Range<usize>,
        columns: &Range<usize>,
        packed: &mut [T],
    ) {
        for (panel, width) in self.panels(columns.len()) {
            let out = &mut packed[panel.start * depth.len()..][..width * depth.len()];
            if panel.len() < width {
                // Left as they were, the spare lanes could hold subnormals, which are slow.
                out.fill(T::ZERO);
            }
            let panel = columns.start + panel.start..columns.start + panel.end;
            right.pack(batch, depth.clone(), panel, out, width);
        }
    }

    fn multiply<T: Number>(
        &self,
        micro: &dyn Micro<T>,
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
