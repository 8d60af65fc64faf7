//! The driver for windows of 3 by 3 with a stride of 1, by Winograd's F(4×4, 3×3). It takes 36
//! multiplications for a *square* of 4 by 4 outputs, where the direct driver takes 144.
//!
//! A square's 6 by 6 inputs and a filter's 3 by 3 weights are each transformed to 36 *points*. For
//! each point, a matrix product sums over the channels. The 36 sums are transformed back to outputs.
//!
//! Weights are transformed as they are needed, into the L1 cache. Storing them transformed would take
//! four times the memory, and reading them would take longer than this does.
//!
//! The transforms would spread an infinity or a NaN over its whole square. So a square whose results
//! are not all finite is left to the direct driver.

mod stages;
mod transforms;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use tenside_core::error::Result;
use tenside_core::kernel::{PANEL_WIDTH, PackedConv};

use self::stages::{
    BLOCK_CHANNELS, Line, POINTS, Points, SIDE, SPAN, STRIP_PANELS, SquareInputs, SquareResults,
    StripWeights, WEIGHT_LINES,
};
use super::finish::Sums;
use super::{Job, direct};
use crate::Cpu;
use crate::runtime::context::Scratch;
use crate::runtime::tiling::{piece, pieces};

const MAX_TILE_SQUARES: usize = 56;
/// A tile's points take no more than this, so that they stay in the L2 cache.
const MAX_TILE_BYTES: usize = 720 << 10;

/// How many squares an image has, down and across.
fn grid(conv: &PackedConv) -> [usize; 2] {
    [1, 2].map(|axis| conv.output.shape()[axis].div_ceil(SIDE))
}

/// Whether this driver is the faster one. The batch has no say, so that it changes no bit.
pub(super) fn suits(conv: &PackedConv) -> bool {
    let channels = conv.input.size_from_end(0);
    let [down, across] = grid(conv);
    let pixels = conv.output.shape()[1] * conv.output.shape()[2];
    conv.may_use_winograd()
        && conv.weight.shape()[0] == 1
        && channels.is_multiple_of(PANEL_WIDTH)
        && down * across >= 4
        && 2 * pixels >= down * across * SIDE * SIDE
}

/// A tile is a run of squares by some *strips*, each of which is [`STRIP_PANELS`] panels.
pub(crate) struct Tiling {
    squares: usize,
    tile_squares: usize,
    strips: usize,
    tile_strips: usize,
}

struct Worker<'a> {
    /// The points of one block of the inputs' channels, and then those of each strip's products.
    points: Scratch<'a, Line>,
    weights: Scratch<'a, Line>,
    direct: direct::Worker<'a>,
}

impl Tiling {
    /// Each tile transforms its inputs and its weights anew. This takes the tiles for which that,
    /// with the products, keeps the busiest thread least busy.
    pub(super) fn new(cpu: &Cpu, conv: &PackedConv) -> Self {
        let squares = conv.output.shape()[0] * grid(conv).iter().product::<usize>();
        let strips = conv.weight.shape()[1].div_ceil(STRIP_PANELS);
        let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most));
        let candidates = (8..=MAX_TILE_SQUARES).flat_map(|most_squares| {
            [1, 2, 4, 8].map(|most_strips| Self {
                squares,
                tile_squares: even(squares, most_squares),
                strips,
                tile_strips: even(strips, most_strips),
            })
        });
        let fitting = candidates.filter(|each| each.lines() * size_of::<Line>() <= MAX_TILE_BYTES);
        let best = fitting.min_by_key(|each| {
            // In about the time that one square and strip take to multiply.
            let of_products = each.tile_squares.next_multiple_of(2) * each.tile_strips;
            let of_transforms = 10 * each.tile_strips + each.tile_squares / 2;
            each.tiles().div_ceil(cpu.threads) * (of_products + of_transforms)
        });
        best.expect("the smallest tile fits")
    }

    fn tiles(&self) -> usize {
        self.squares.div_ceil(self.tile_squares) * self.strips.div_ceil(self.tile_strips)
    }

    /// The length of a worker's points.
    fn lines(&self) -> usize {
        (1 + self.tile_strips) * POINTS * Points::stride(self.tile_squares)
    }

    pub(super) fn scratch(&self, cpu: &Cpu, conv: &PackedConv) -> usize {
        let own = (self.lines() + WEIGHT_LINES) * size_of::<Line>();
        cpu.workers(self.tiles()) * (own + direct::Worker::scratch(conv, SIDE))
    }

    pub(super) fn run(&self, job: &Job<'_>) -> Result<()> {
        let cx = job.cx;
        let start = || {
            Ok(Worker {
                points: cx.scratch(self.lines())?,
                weights: cx.scratch(WEIGHT_LINES)?,
                direct: direct::Worker::new(cx, job.conv, SIDE)?,
            })
        };
        let across = self.strips.div_ceil(self.tile_strips);
        cx.tiles_with(self.tiles(), start, |worker, index| {
            let all_panels = job.conv.weight.shape()[1];
            let tile = Tile {
                job,
                grid: grid(job.conv),
                squares: piece(self.squares, self.tile_squares, index / across),
                panels: piece(all_panels, self.tile_strips * STRIP_PANELS, index % across),
            };
            tile.multiply(worker)?;
            // SAFETY: tiles do not overlap.
            unsafe { tile.finish(worker) }
        })
    }
}

struct Tile<'j, 'a> {
    job: &'j Job<'a>,
    grid: [usize; 2],
    squares: Range<usize>,
    panels: Range<usize>,
}

impl Tile<'_, '_> {
    /// A square's image, and the row and column of its first output.
    fn corner(&self, square: usize) -> [usize; 3] {
        let [down, across] = self.grid;
        let row = square / across;
        [row / down, row % down * SIDE, square % across * SIDE]
    }

    /// Fills the points of the worker's products.
    fn multiply(&self, worker: &mut Worker<'_>) -> Result<()> {
        let Job { cx, images, .. } = self.job;
        let isa = cx.isa();
        let mut squares = [SquareInputs::default(); MAX_TILE_SQUARES];
        for (inputs, square) in squares.iter_mut().zip(self.squares.clone()) {
            *inputs = SquareInputs::new(images, self.corner(square));
        }
        let squares = &squares[..self.squares.len()];
        let weights_of = |first_panel: usize, channel: usize| {
            let panels = first_panel..self.panels.end.min(first_panel + STRIP_PANELS);
            StripWeights::new(self.job.weights, images.channels, panels, channel)
        };
        for channels in pieces(0..images.channels, BLOCK_CHANNELS) {
            cx.check_cancel()?;
            let (mut inputs, rest) = Points::split_off(&mut worker.points, squares.len());
            stages::transform_inputs(isa, squares, &channels, &mut inputs);
            let mut rest = rest;
            for panels in pieces(self.panels.clone(), STRIP_PANELS) {
                let mut products;
                (products, rest) = Points::split_off(rest, squares.len());
                let weights = weights_of(panels.start, channels.start);
                let next = match panels.end < self.panels.end {
                    true => weights_of(panels.end, channels.start),
                    false => weights_of(self.panels.start, channels.end % images.channels),
                };
                for row in 0..SPAN {
                    let spare = &mut worker.weights;
                    stages::multiply_row(
                        isa,
                        row,
                        [&weights, &next],
                        &inputs,
                        spare,
                        &mut products,
                    );
                }
            }
        }
        Ok(())
    }

    /// Transforms the products back, and stores the results.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the tile's part of the output.
    unsafe fn finish(&self, worker: &mut Worker<'_>) -> Result<()> {
        let job = self.job;
        let [height, width, filters] = [1, 2, 3].map(|axis| job.conv.output.shape()[axis]);
        let rows_of = |square: usize| {
            let [image, top, left] = self.corner(square);
            (top..height.min(top + SIDE)).map(move |y| {
                let first = (image * height + y) * width;
                first + left..first + width.min(left + SIDE)
            })
        };
        let mut results = SquareResults::default();
        let (_, mut rest) = Points::split_off(&mut worker.points, self.squares.len());
        for panels in pieces(self.panels.clone(), STRIP_PANELS) {
            let products;
            (products, rest) = Points::split_off(rest, self.squares.len());
            let columns = panels.start * PANEL_WIDTH..filters.min(panels.end * PANEL_WIDTH);
            for (nth, square) in self.squares.clone().enumerate() {
                let rows = rows_of(square);
                (rows.clone()).for_each(|pixels| job.finisher.prefetch(&pixels, &columns));
                let isa = job.cx.isa();
                let are_finite =
                    stages::transform_products(isa, &products, nth, panels.len(), &mut results);
                for (pixels, data) in rows.zip(&mut results.0) {
                    if !are_finite {
                        job.cx.check_cancel()?;
                        let strip = (0, panels.clone());
                        // SAFETY: these pixels and panels are in the caller's tile.
                        unsafe { worker.direct.compute(job, pixels, strip.clone(), strip)? };
                        continue;
                    }
                    let sums = Sums {
                        data: cast_slice_mut(data),
                        width: STRIP_PANELS * PANEL_WIDTH,
                        pixels,
                        columns: columns.clone(),
                    };
                    // SAFETY: as above.
                    unsafe { job.finisher.finish(sums, &mut worker.direct.registers) };
                }
            }
        }
        Ok(())
    }
}
