//! The depthwise driver. A vector holds neighbouring channels, and a few pixels of a row are
//! computed together, so that each input and each weight is loaded once for all of them.

use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;
use tenside_core::error::Result;
use tenside_core::kernel::{PANEL_WIDTH, PackedConv};

use super::Job;
use super::finish::{MAX_BLOCK_LEN, Registers, Sums};
use crate::Cpu;
use crate::runtime::context::Scratch;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::vectorized;

/// How many pixels are computed together. With a row of seven weights they fit in 16 registers.
const PIXELS: usize = 7;
/// How many channels make a block of sums.
const BLOCK_CHANNELS: usize = 64;
/// About how many multiply-adds make a tile.
const TILE_WORK: usize = 400_000;

/// A tile is some rows by some columns of one image, with all their channels.
pub(crate) struct Tiling {
    rows: usize,
    columns: usize,
    /// How many tiles there are: images, down and across.
    grid: [usize; 3],
}

impl Tiling {
    pub(super) fn new(cpu: &Cpu, conv: &PackedConv) -> Self {
        let [batch, height, width] = [0, 1, 2].map(|axis| conv.output.shape()[axis]);
        let pixels = (TILE_WORK / conv.weight.count()).max(1);
        let columns = pixels.next_multiple_of(PIXELS).min(width);
        let rows_for_each_thread = (batch * height).div_ceil(2 * cpu.threads);
        let rows = (pixels / columns)
            .min(rows_for_each_thread)
            .clamp(1, height);
        Self {
            rows,
            columns,
            grid: [batch, height.div_ceil(rows), width.div_ceil(columns)],
        }
    }

    pub(super) fn scratch(&self, cpu: &Cpu, conv: &PackedConv) -> usize {
        let each = size_of::<[f32; MAX_BLOCK_LEN]>() + Registers::scratch(conv.epilogue.as_deref());
        cpu.workers(self.grid.iter().product()) * each
    }

    pub(super) fn run(&self, job: &Job<'_>) -> Result<()> {
        let [height, width, channels] = [1, 2, 3].map(|axis| job.conv.output.shape()[axis]);
        assert!(channels >= PANEL_WIDTH && channels == job.images.channels);
        assert!(job.weights.len() == job.conv.depth() * channels);
        let [batch, down, across] = self.grid;
        let start = || {
            let registers = Registers::new(job.cx, job.conv.epilogue.as_deref())?;
            Ok((job.cx.scratch::<f32>(MAX_BLOCK_LEN)?, registers))
        };
        let run_tile = |(data, registers): &mut (Scratch<'_, f32>, _), tile: usize| {
            let image = tile / (down * across);
            for xs in pieces(piece(width, self.columns, tile % across), PIXELS) {
                for y in piece(height, self.rows, tile / across % down) {
                    let first = (image * height + y) * width;
                    let strip = Strip { image, y, xs: &xs };
                    for block in pieces(0..channels, BLOCK_CHANNELS) {
                        // A short last block starts earlier, and stores some results again.
                        let columns = block.start.min(channels - PANEL_WIDTH)..block.end;
                        let width = columns.len().next_multiple_of(PANEL_WIDTH);
                        vectorized!(job.cx.isa(), |simd| {
                            strip.sum(simd, job, &columns, &mut data[..PIXELS * width])
                        });
                        let sums = Sums {
                            data,
                            width,
                            pixels: first + xs.start..first + xs.end,
                            columns,
                        };
                        // SAFETY: tiles do not overlap.
                        unsafe { job.finisher.finish(sums, registers) };
                    }
                }
            }
            Ok(())
        };
        job.cx.tiles_with(batch * down * across, start, run_tile)
    }
}

/// Up to [`PIXELS`] neighbours in a row of the output.
struct Strip<'s> {
    image: usize,
    y: usize,
    xs: &'s Range<usize>,
}

impl Strip<'_> {
    /// Fills the [`PIXELS`] rows of `sums`. There are at least [`PANEL_WIDTH`] channels.
    #[inline(always)]
    fn sum<S: Simd>(&self, simd: S, job: &Job<'_>, channels: &Range<usize>, sums: &mut [f32]) {
        let window = &job.conv.windows[1];
        match (window.size, window.stride, window.dilation) {
            (3, 1, 1) => self.sum_with::<S, 3, 1>(simd, job, channels, sums),
            (3, 2, 1) => self.sum_with::<S, 3, 2>(simd, job, channels, sums),
            (5, 1, 1) => self.sum_with::<S, 5, 1>(simd, job, channels, sums),
            (5, 2, 1) => self.sum_with::<S, 5, 2>(simd, job, channels, sums),
            (7, 1, 1) => self.sum_with::<S, 7, 1>(simd, job, channels, sums),
            _ => self.sum_with::<S, 0, 0>(simd, job, channels, sums),
        }
    }

    /// The window has `TAPS` columns and a stride of `STRIDE`, or is any window if they are 0.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn sum_with<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        job: &Job<'_>,
        channels: &Range<usize>,
        sums: &mut [f32],
    ) {
        let lanes = size_of::<S::f32s>() / size_of::<f32>();
        let images = &job.images;
        let [vertical, horizontal] = &job.conv.windows;
        let (all_channels, by_pixel) = (images.channels, images.strides[2]);
        let width = sums.len() / PIXELS;
        assert!((lanes..=width).contains(&channels.len()) && channels.end <= all_channels);
        let first_x = images.place(1, self.xs.start, 0);
        let row_len = images.width.saturating_sub(1) * by_pixel + all_channels;
        let mut next = channels.start;
        while next < channels.end {
            // The last vector overlaps the one before it, rather than pass the end.
            let channel = next.min(channels.end - lanes);
            next += lanes;
            let mut totals = [S::f32s::zeroed(); PIXELS];
            for tap_y in 0..vertical.size {
                let Some(row) = images.at(self.image, images.place(0, self.y, tap_y), 0) else {
                    continue;
                };
                let row = row[..row_len].as_ptr().wrapping_add(channel);
                let taps = job.weights.as_ptr();
                let taps = taps.wrapping_add(tap_y * horizontal.size * all_channels + channel);
                // SAFETY: there is a weight for each tap and channel, and `row` holds all channels
                // of each `x` below the width.
                unsafe {
                    let load = |from: *const f32| from.cast::<S::f32s>().read_unaligned();
                    if TAPS == 0 {
                        for tap in 0..horizontal.size {
                            let weight = load(taps.add(tap * all_channels));
                            let mut x = first_x.wrapping_add(tap * horizontal.dilation);
                            for total in &mut totals {
                                if x < images.width {
                                    let value = load(row.add(x * by_pixel));
                                    *total = simd.mul_add_e_f32s(value, weight, *total);
                                }
                                x = x.wrapping_add(horizontal.stride);
                            }
                        }
                        continue;
                    }
                    let mut weights = [S::f32s::zeroed(); TAPS];
                    for tap in 0..TAPS {
                        weights[tap] = load(taps.add(tap * all_channels));
                    }
                    let mut from = row.wrapping_add(first_x.wrapping_mul(by_pixel));
                    macro_rules! columns {
                        ($($nth:literal)+) => {$(
                            if $nth < (PIXELS - 1) * STRIDE + TAPS {
                                if first_x.wrapping_add($nth) < images.width {
                                    add_column::<S, TAPS, STRIDE>(simd, $nth, load(from), &weights, &mut totals);
                                }
                                from = from.wrapping_add(by_pixel);
                            }
                        )+};
                    }
                    columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
                    let _ = from;
                }
            }
            for (pixel, total) in totals.into_iter().enumerate() {
                // SAFETY: `sums` has this row, and the vector ends within its `width`.
                unsafe {
                    let to = sums
                        .as_mut_ptr()
                        .add(pixel * width + channel - channels.start);
                    to.cast::<S::f32s>().write_unaligned(total);
                }
            }
        }
    }
}

/// Adds the `nth` input column of a strip to each pixel whose window covers it.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_column<S: Simd, const TAPS: usize, const STRIDE: usize>(
    simd: S,
    nth: usize,
    value: S::f32s,
    weights: &[S::f32s; TAPS],
    totals: &mut [S::f32s; PIXELS],
) {
    for pixel in 0..PIXELS {
        if let Some(&weight) = weights.get(nth.wrapping_sub(pixel * STRIDE)) {
            totals[pixel] = simd.mul_add_e_f32s(value, weight, totals[pixel]);
        }
    }
}
