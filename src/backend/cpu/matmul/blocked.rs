//! The general product. The right operand is packed, a block at a time, into panels that stay in
//! the L2 cache; the left is read where it lies, or decoded a band of rows at a time.
//!
//! A sum runs in order through each block of depth, and the blocks are added in order. Their size
//! follows from the shapes alone, so the number of threads changes no bit.

use std::ops::Range;

use super::epilogue::{BAND, Epilogue};
use super::matrix::{Rows, Stack};
use super::micro::{Geometry, Micro, ROWS, Sums};
use crate::backend::cpu::context::Scratch;
use crate::backend::cpu::number::Number;
use crate::backend::cpu::tiling::{piece, pieces};
use crate::backend::cpu::{Context, Cpu};
use crate::error::Result;

/// The size of a packed block.
const PACKED_BYTES: usize = 256 << 10;
/// Packing costs under 2% of a tile with this many rows.
const MOST_ROWS: usize = 22 * BAND;
/// Fewer multiply-adds than this are not worth another thread's while.
const LEAST_WORK: f64 = 1e6;

/// The right operand of a product.
pub(in crate::backend::cpu) trait Packs<T>: Sync {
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

/// `batches` products of `[rows, depth]` and `[depth, columns]`.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Sizes {
    pub(in crate::backend::cpu) batches: usize,
    pub(in crate::backend::cpu) rows: usize,
    pub(in crate::backend::cpu) depth: usize,
    pub(in crate::backend::cpu) columns: usize,
}

pub(in crate::backend::cpu) struct Blocking {
    whole: Sizes,
    geometry: Geometry,
    element_bytes: usize,
    /// Of a tile. `columns` is whole vectors.
    rows: usize,
    depth: usize,
    columns: usize,
}

struct Worker<'a, T> {
    packed: Scratch<'a, T>,
    /// The batch and the first column and depth of what is packed.
    holds: Option<[usize; 3]>,
    band: Option<Scratch<'a, T>>,
    sums: Scratch<'a, T>,
}

impl Blocking {
    /// `streams` says that the right operand's rows are consecutive in memory.
    pub(in crate::backend::cpu) fn new<T>(
        cpu: &Cpu,
        micro: &dyn Micro<T>,
        whole: Sizes,
        streams: bool,
    ) -> Self {
        let geometry = micro.geometry();
        let padded = whole.columns.next_multiple_of(geometry.lanes);
        let (mut columns, most_depth) = if streams && whole.rows <= ROWS && padded >= 512 {
            // So few rows wait on memory, which is quickest read in long runs.
            (padded.min(1024), 32)
        } else {
            let columns = padded.min(128);
            let depth = PACKED_BYTES / size_of::<T>() / columns.next_power_of_two();
            (columns, depth.min(1024))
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
        let wanted = if cpu.threads > 1 {
            shares.clamp(1, 2 * cpu.threads)
        } else {
            1
        };
        let tiles = |columns: usize| whole.batches * padded.div_ceil(columns);
        // The others wait for whoever has the last tile, so a large product gets narrower ones.
        if columns == 128 && cpu.threads > 1 && tiles(columns) < (shares / 4).min(8 * cpu.threads) {
            columns = 64;
        }
        while tiles(columns) < wanted && columns > geometry.panel {
            columns = (columns / 2).next_multiple_of(geometry.panel);
        }
        let row_blocks = whole
            .rows
            .div_ceil(MOST_ROWS)
            .max(wanted.div_ceil(tiles(columns)));
        let rows = whole
            .rows
            .div_ceil(row_blocks)
            .next_multiple_of(ROWS)
            .min(whole.rows);
        Self {
            whole,
            geometry,
            element_bytes: size_of::<T>(),
            rows,
            depth,
            columns,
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
        let band = self.rows.min(BAND);
        let unfinished = if self.has_one_pass() { band } else { self.rows };
        [
            self.depth * self.columns,
            band * self.depth,
            unfinished * self.columns,
        ]
    }

    pub(in crate::backend::cpu) fn scratch(&self, cpu: &Cpu) -> usize {
        cpu.workers(self.tiles()) * self.spaces().iter().sum::<usize>() * self.element_bytes
    }

    pub(in crate::backend::cpu) fn run<T: Number>(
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
            let rows = piece(self.whole.rows, self.rows, tile / across % down);
            let (left, columns) = (
                left.get(batch),
                piece(self.whole.columns, self.columns, tile % across),
            );
            let passes = self.whole.depth.div_ceil(self.depth).max(1);
            for pass in 0..passes {
                let depth = piece(self.whole.depth, self.depth, pass);
                let wanted = Some([batch, columns.start, depth.start]);
                if std::mem::replace(&mut worker.holds, wanted) != wanted {
                    self.pack(right, batch, &depth, &columns, &mut worker.packed);
                }
                for (nth, band) in pieces(rows.clone(), BAND).enumerate() {
                    if nth % 4 == 3 || (nth == 0 && pass % 4 == 3) {
                        cx.check()?;
                    }
                    let left = match (left.borrow(&band, &depth), &mut worker.band) {
                        (Some(borrowed), _) => borrowed,
                        (None, Some(spare)) => left.read(band.clone(), depth.clone(), spare),
                        (None, none) => left.read(
                            band.clone(),
                            depth.clone(),
                            none.insert(cx.scratch(band_len)?),
                        ),
                    };
                    let first = if self.has_one_pass() {
                        0
                    } else {
                        nth * BAND * self.columns
                    };
                    let sums = &mut worker.sums[first..];
                    let all = Sums {
                        data: sums,
                        rows: band.len(),
                        columns: columns.len(),
                        stride: self.columns,
                        add: pass > 0,
                        bound_for: epilogue
                            .destination(batch, band.start, columns.start)
                            .filter(|_| pass + 1 == passes),
                    };
                    self.multiply(micro, left, &worker.packed, depth.len(), all);
                    if pass + 1 == passes {
                        // SAFETY: tiles do not overlap.
                        unsafe {
                            epilogue.finish(batch, band, columns.clone(), sums, self.columns)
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
        left: Rows<'_, T>,
        packed: &[T],
        depth: usize,
        sums: Sums<'_, T>,
    ) {
        for (panel, columns) in self.panels(sums.columns) {
            let part = Sums {
                data: &mut sums.data[panel.start..],
                columns,
                bound_for: sums.bound_for.map(|all| all.skip(0, panel.start)),
                ..sums
            };
            micro.multiply(left, &packed[panel.start * depth..], depth, part);
        }
    }
}
