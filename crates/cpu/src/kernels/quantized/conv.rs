//! Cuts an integer convolution into tiles of rows and strips, and runs the micro-kernel on each.

use std::ops::Range;

use tenside_core::backend::Compiled;
use tenside_core::error::Result;
use tenside_core::kernel::{IntegerConv, PANEL_WIDTH};

use super::finish::{Finisher, elements};
use super::micro::{
    Block, CACHE_LINE, Lookahead, MicroKernel, Outlier, PANEL_QUAD_BYTES, QUAD_LEN, STRIP_LEN,
    STRIP_PANELS, StripSums,
};
use super::outliers;
use super::patches::{Patches, RowFormat};
use crate::Cpu;
use crate::kernels::packed::finish::Registers;
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::prefetch::PrefetchAddress;

/// The micro-kernel takes this much of the depth between checks for a cancel.
const MAX_BLOCK_QUADS: usize = 2 << 10;
/// A tile's rows stay in the L2 cache while the strips pass them.
const MAX_TILE_ROW_BYTES: usize = 256 << 10;
const MAX_TILE_ROWS: usize = 96;
/// How many rows are finished at once; a multiple of the rows in every register tile.
const BAND_ROWS: usize = 24;
/// The cache lines of a band's results and residual, if both are f32.
const MAX_BAND_LINES: usize = 2 * BAND_ROWS * size_of::<StripSums>() / CACHE_LINE;
/// Roughly how many products make a tile.
const TILE_PRODUCTS: usize = 2 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    micro: MicroKernel,
    /// It takes the tiles that have few outliers.
    pub(super) for_small_codes: Option<MicroKernel>,
    format: RowFormat,
    rows: usize,
    columns: usize,
    quads: usize,
    tile_rows: usize,
    tile_columns: usize,
}

impl Tiling {
    pub(super) fn new(cpu: &Cpu, conv: &IntegerConv) -> Self {
        let micro = MicroKernel::choose(cpu, conv.has_small_weights);
        let format = RowFormat::new(conv, &micro);
        let columns = conv.output.size_from_end(0);
        let rows = conv.output.count() / columns;
        let max_rows = (MAX_TILE_ROW_BYTES / format.stride).clamp(1, MAX_TILE_ROWS);
        let tile_rows = rows.div_ceil(rows.div_ceil(max_rows));
        let quads = conv.depth().div_ceil(QUAD_LEN);
        let for_small_codes = MicroKernel::for_small_codes(cpu)
            .filter(|_| format.is_widened && quads <= MAX_BLOCK_QUADS);
        let height = for_small_codes.unwrap_or(micro).rows;
        let tile_rows = tile_rows.next_multiple_of(height).min(rows);
        let strips = TILE_PRODUCTS.div_ceil(tile_rows.max(16) * conv.depth() * STRIP_LEN);
        Self {
            micro,
            for_small_codes,
            format,
            rows,
            columns,
            quads,
            tile_rows,
            tile_columns: strips * STRIP_LEN,
        }
    }

    fn tiles_across(&self) -> usize {
        self.columns.div_ceil(self.tile_columns)
    }

    fn tiles(&self) -> usize {
        self.rows.div_ceil(self.tile_rows) * self.tiles_across()
    }

    /// A thread's scratch space: bytes of sums, of the rows' totals, of outliers, and of the rows.
    fn scratch_parts(&self, conv: &IntegerConv) -> [usize; 4] {
        let outliers =
            (self.for_small_codes).map_or(0, |_| outliers::capacity(self.tile_rows, self.quads));
        let totals = conv
            .weight_zero_points
            .as_ref()
            .map_or(0, |_| self.tile_rows);
        [
            BAND_ROWS * size_of::<StripSums>(),
            (totals * size_of::<i32>()).next_multiple_of(align_of::<StripSums>()),
            (outliers * size_of::<Outlier>()).next_multiple_of(align_of::<StripSums>()),
            self.format.scratch_bytes(self.tile_rows),
        ]
    }
}

pub(crate) fn compile(cpu: &Cpu, conv: &IntegerConv) -> Compiled {
    let tiling = Tiling::new(cpu, conv);
    let each: usize = tiling.scratch_parts(conv).iter().sum();
    let each = each + Registers::scratch(conv.epilogue.as_deref());
    Compiled::with_scratch(cpu.workers(tiling.tiles()) * each).with_choices(tiling, 0)
}

pub(crate) fn run(cx: &Context<'_>, conv: &IntegerConv, &tiling: &Tiling) -> Result<()> {
    let patches = Patches {
        isa: cx.isa(),
        conv,
        format: tiling.format,
        input: elements(cx, &conv.input),
        image_shape: [2, 1, 0].map(|from_end| conv.input.size_from_end(from_end)),
        zero_point: conv.zero_point.as_ref().map_or(0, |x| elements(cx, x)[0]),
    };
    let product = Product {
        cx,
        tiling,
        weights: elements(cx, &conv.weight),
        finisher: Finisher::new(cx, conv, patches.zero_point_of_rows()),
    };
    let parts = tiling.scratch_parts(conv);
    let across = tiling.tiles_across();
    let start = || {
        let registers = Registers::new(cx, conv.epilogue.as_deref())?;
        let prepared = Prepared::default();
        Ok((cx.scratch::<u8>(parts.iter().sum())?, registers, prepared))
    };
    let for_small_codes =
        (tiling.for_small_codes).filter(|_| outliers::may_be_few(patches.zero_point_of_rows()));
    cx.tiles_with(
        tiling.tiles(),
        start,
        |(scratch, registers, prepared), tile| {
            let (sums, rest) = scratch.split_at_mut(parts[0]);
            let (totals, rest) = rest.split_at_mut(parts[1]);
            let (list, codes) = rest.split_at_mut(parts[2]);
            let totals = bytemuck::cast_slice_mut(totals);
            let list = bytemuck::cast_slice_mut(list);
            let range = piece(tiling.rows, tiling.tile_rows, tile / across);
            if prepared.range != range {
                patches.prepare(range.clone(), codes, totals);
                prepared.range = range.clone();
                prepared.outliers = for_small_codes.and_then(|_| {
                    (patches.quad_rows(range.len(), codes)).take_outliers(cx.isa(), list)
                });
                if prepared.outliers.is_none() && tiling.format.is_widened {
                    patches.widen(range.len(), codes);
                }
            }
            let (micro, codes, outliers) = match for_small_codes.zip(prepared.outliers) {
                Some((micro, count)) => (micro, patches.rows(&range, codes), &list[..count]),
                None if tiling.format.is_widened => (tiling.micro, &*codes, &[][..]),
                None => (tiling.micro, patches.rows(&range, codes), &[][..]),
            };
            let rows = Rows {
                range,
                micro,
                codes,
                totals,
                outliers,
            };
            let columns = piece(tiling.columns, tiling.tile_columns, tile % across);
            pieces(columns, STRIP_LEN).try_for_each(|columns| {
                // SAFETY: tiles do not overlap.
                unsafe {
                    product.compute_strip(&rows, columns, bytemuck::cast_slice_mut(sums), registers)
                }
            })
        },
    )
}

/// The rows that a thread's scratch space holds.
#[derive(Default)]
struct Prepared {
    range: Range<usize>,
    /// How many were taken out, if the rest are small codes.
    outliers: Option<usize>,
}

/// A tile's rows, in the form that their micro-kernel takes.
struct Rows<'a> {
    range: Range<usize>,
    micro: MicroKernel,
    codes: &'a [u8],
    totals: &'a [i32],
    outliers: &'a [Outlier],
}

struct Product<'a> {
    cx: &'a Context<'a>,
    tiling: Tiling,
    weights: &'a [u8],
    finisher: Finisher<'a>,
}

impl Product<'_> {
    /// # Safety
    ///
    /// The caller has exclusive access to these rows and columns of the output.
    unsafe fn compute_strip(
        &self,
        rows: &Rows<'_>,
        columns: Range<usize>,
        sums: &mut [StripSums],
        registers: &mut Registers<'_>,
    ) -> Result<()> {
        let Tiling { format, quads, .. } = self.tiling;
        let micro = rows.micro;
        let mut later_outliers = rows.outliers;
        let panel_stride = quads * PANEL_QUAD_BYTES;
        let weights = &self.weights[columns.start / PANEL_WIDTH * panel_stride..];
        let panels = columns.len().div_ceil(PANEL_WIDTH);
        let strip = self.finisher.strip(columns);
        let mut ahead = self.lookahead(rows, weights);
        let mut lines = [ahead.address; MAX_BAND_LINES];
        for band in pieces(0..rows.range.len(), BAND_ROWS) {
            let first_row = rows.range.start + band.start;
            let sums = &mut sums[..band.len()];
            let output_rows = first_row..first_row + band.len();
            let wanted = (self.finisher).list_lines(&strip, output_rows, &mut lines);
            let count = later_outliers.partition_point(|own| usize::from(own.row) < band.end);
            let outliers;
            (outliers, later_outliers) = later_outliers.split_at(count);
            let mut first = 0;
            while first < quads {
                if first > 0 {
                    self.cx.check_cancel()?;
                }
                micro.multiply(Block {
                    codes: &rows.codes[band.start * format.stride + first * micro.quad_bytes..],
                    row_stride: format.stride,
                    weights: &weights[first * PANEL_QUAD_BYTES..],
                    panel_stride,
                    panels,
                    quads: MAX_BLOCK_QUADS.min(quads - first),
                    initial: (first == 0).then_some(&strip.initial),
                    sums,
                    ahead: &mut ahead,
                    wanted,
                    outliers,
                    first_row: band.start,
                });
                first += MAX_BLOCK_QUADS;
            }
            let totals = rows.totals.get(band).unwrap_or_default();
            // SAFETY: as the caller promises.
            unsafe { (self.finisher).finish(&strip, first_row, sums, totals, registers) };
        }
        Ok(())
    }

    /// Spreads the fetching of the next strip's weights over the time that this strip takes.
    fn lookahead(&self, rows: &Rows<'_>, weights: &[u8]) -> Lookahead {
        let micro = rows.micro;
        let quads = self.tiling.quads;
        let strip_bytes = STRIP_PANELS * quads * PANEL_QUAD_BYTES;
        let passes = rows.range.len().div_ceil(micro.rows) * micro.passes;
        match weights.get(strip_bytes..) {
            Some(next @ [_, ..]) => Lookahead {
                address: PrefetchAddress::new(next.as_ptr()),
                step: (STRIP_PANELS * PANEL_QUAD_BYTES)
                    .div_ceil(passes)
                    .min(CACHE_LINE),
            },
            _ => Lookahead {
                address: PrefetchAddress::new(weights.as_ptr()),
                step: 0,
            },
        }
    }
}
