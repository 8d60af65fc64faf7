//! The depthwise driver. A vector holds neighbouring channels, and a few pixels of a row are
//! computed together, so that each input and each weight is loaded once for all of them.

use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;
use tenside_core::error::Result;
use tenside_core::kernel::{PANEL_WIDTH, PackedConv};

use super::Job;
use super::finish::{MAX_BLOCK_LEN, MAX_BLOCK_WIDTH, Registers, Results, Sums};
use super::panel::Panels;
use crate::Cpu;
use crate::runtime::context::Scratch;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::transpose::matrix_span;

/// How many pixels are computed together. With a row of seven weights they fit in 16 registers.
const PIXELS: usize = 7;
/// About how many multiply-adds make a tile.
const TILE_WORK: usize = 1_000_000;
/// A tile is computed downward, so that its windows find most of their rows in the L1 cache.
const MIN_TILE_ROWS: usize = 14;

/// A tile is some rows by some columns of one image, with all their channels. The last one in
/// a row is wider, by the columns that are left over.
pub(crate) struct Tiling {
    rows: usize,
    columns: usize,
    /// How many tiles there are: images, down and across.
    grid: [usize; 3],
}

pub(super) fn worker_scratch(conv: &PackedConv) -> usize {
    size_of::<[f32; MAX_BLOCK_LEN]>() + Registers::scratch(conv.epilogue.as_deref())
}

impl Tiling {
    pub(super) fn new(cpu: &Cpu, conv: &PackedConv) -> Self {
        let [batch, height, width] = [0, 1, 2].map(|axis| conv.output.shape()[axis]);
        let pixels = (TILE_WORK / conv.weight.count()).max(1);
        let rows_for_each_thread = (batch * height).div_ceil(2 * cpu.threads);
        let rows = (pixels / width).max(MIN_TILE_ROWS.min(pixels.div_ceil(PIXELS)));
        let rows = rows.min(rows_for_each_thread).min(height);
        let columns = pixels.div_ceil(rows).next_multiple_of(PIXELS).min(width);
        Self {
            rows,
            columns,
            grid: [batch, height.div_ceil(rows), width / columns],
        }
    }

    pub(super) fn scratch(&self, cpu: &Cpu, conv: &PackedConv) -> usize {
        cpu.workers(self.grid.iter().product()) * worker_scratch(conv)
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
            let left = tile % across * self.columns;
            let right = if tile % across + 1 == across {
                width
            } else {
                left + self.columns
            };
            let rows = piece(height, self.rows, tile / across % down);
            for xs in overlapping_pieces(left..right, PIXELS) {
                for y in rows.clone() {
                    let first = (image * height + y) * width;
                    let pixels = first + xs.start..first + xs.end;
                    let strip = Strip::new(job, [image, y, xs.start]);
                    // SAFETY: tiles do not overlap.
                    let results = (xs.len() == PIXELS)
                        .then(|| unsafe { job.finisher.results(&pixels, &(0..channels)) });
                    if let Some(results) = results.flatten() {
                        strip.sum(0..channels, Target::Results(results));
                        continue;
                    }
                    for block in pieces(0..channels, MAX_BLOCK_WIDTH) {
                        // A short last block starts earlier, and stores some results again.
                        let columns = block.start.min(channels - PANEL_WIDTH)..block.end;
                        let width = columns.len().next_multiple_of(PANEL_WIDTH);
                        job.finisher.prefetch(&pixels, &columns);
                        strip.sum(columns.clone(), Target::Sums(&mut data[..PIXELS * width]));
                        let sums = Sums {
                            data,
                            width,
                            pixels: pixels.clone(),
                            columns,
                        };
                        // SAFETY: as above.
                        unsafe { job.finisher.finish(sums, registers) };
                    }
                }
            }
            Ok(())
        };
        job.cx.tiles_with(batch * down * across, start, run_tile)
    }
}

/// Like [`pieces`], but the last piece starts early rather than be short, if the range allows that.
#[inline(always)]
fn overlapping_pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let last = range.end.saturating_sub(len).max(range.start);
    (0..range.len().div_ceil(len)).map(
        #[inline(always)]
        move |nth| {
            let start = last.min(range.start + nth * len);
            start..range.end.min(start + len)
        },
    )
}

/// Where a strip's sums go.
enum Target<'t> {
    Results(Results<'t>),
    /// [`PIXELS`] rows of equal length.
    Sums(&'t mut [f32]),
}

/// [`PIXELS`] neighbours in a row of the output, of which some may lie past its end.
struct Strip<'j, 'a> {
    job: &'j Job<'a>,
    /// The rows of the window that are not in the padding.
    taps_y: Range<usize>,
    /// The input, from the first of those rows to the last.
    input: &'a [f32],
    /// The distance between those rows.
    row_stride: usize,
    /// The input column of the first pixel's first tap. In the left padding, it has wrapped around.
    first_x: usize,
}

impl<'j, 'a> Strip<'j, 'a> {
    #[inline]
    fn new(job: &'j Job<'a>, [image, y, x]: [usize; 3]) -> Self {
        let images = &job.images;
        let vertical = &job.conv.windows[0];
        let is_inside = |tap: &usize| images.place(0, y, *tap) < images.height;
        let mut inside = (0..vertical.size)
            .filter(|_| images.width > 0)
            .filter(is_inside);
        let taps_y = inside
            .next()
            .map_or(0..0, |first| first..inside.next_back().unwrap_or(first) + 1);
        let row_stride = vertical.dilation.wrapping_mul(images.strides[1]);
        let input = images
            .at(image, images.place(0, y, taps_y.start), 0)
            .map_or(&[][..], |all| {
                let row_len = matrix_span(images.width, images.strides[2], images.channels);
                &all[..matrix_span(taps_y.len(), row_stride, row_len)]
            });
        Self {
            job,
            taps_y,
            input,
            row_stride,
            first_x: images.place(1, x, 0),
        }
    }

    /// There are at least [`PANEL_WIDTH`] channels.
    #[inline(never)]
    fn sum(&self, channels: Range<usize>, mut target: Target<'_>) {
        let (images, window) = (&self.job.images, &self.job.conv.windows[1]);
        assert!(channels.len() >= PANEL_WIDTH && channels.end <= images.channels);
        assert!(match &target {
            Target::Results(results) => results.sizes() == [PIXELS, channels.len()],
            Target::Sums(sums) => sums.len() / PIXELS >= channels.len(),
        });
        let centres = [0, PIXELS - 1].map(|pixel| pixel * window.stride + window.size / 2);
        let has_centres_inside =
            (centres.iter()).all(|&x| self.first_x.wrapping_add(x) < images.width);
        macro_rules! with {
            ($taps:literal, $stride:literal) => {
                // SAFETY: the asserts above cover the channels and the target, and the match the window.
                vectorized!(self.job.cx.isa(), |simd| unsafe {
                    self.sum_with::<_, $taps, $stride>(simd, &channels, &mut target)
                })
            };
        }
        match (window.size, window.stride) {
            _ if window.dilation > 1 || !has_centres_inside => with!(0, 0),
            (3, 1) => with!(3, 1),
            (3, 2) => with!(3, 2),
            (5, 1) => with!(5, 1),
            (5, 2) => with!(5, 2),
            (7, 1) => with!(7, 1),
            _ => with!(0, 0),
        }
    }

    /// # Safety
    ///
    /// The channels exist, fill a vector, and fit the target. Unless `TAPS` is 0, the window has that
    /// many columns and a stride of `STRIDE`, and each pixel's middle tap is not in the padding.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn sum_with<S: Panels, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        channels: &Range<usize>,
        target: &mut Target<'_>,
    ) {
        let images = &self.job.images;
        let window = &self.job.conv.windows[1];
        let (by_tap, by_pixel) = (images.channels, images.strides[2]);
        let out_width = self.job.conv.output.shape()[2];
        let is_inside = |column: usize| self.first_x.wrapping_add(column) < images.width;
        let corner = self
            .input
            .as_ptr()
            .wrapping_add(self.first_x.wrapping_mul(by_pixel));
        let first_tap = self.job.weights[self.taps_y.start * window.size * by_tap..].as_ptr();
        for lanes in overlapping_pieces(channels.clone(), S::LANES) {
            let column = lanes.start - channels.start;
            if let Target::Results(results) = target
                && column.is_multiple_of(PANEL_WIDTH)
            {
                results.prefetch::<PIXELS, 1>(out_width, column);
            }
            let mut totals = [S::f32s::zeroed(); PIXELS];
            let mut row = corner.wrapping_add(lanes.start);
            let mut taps = first_tap.wrapping_add(lanes.start);
            // SAFETY: there is a weight for each tap and channel, and `input` holds all the channels
            // of each column that is inside.
            unsafe {
                let load = |from: *const f32| from.cast::<S::f32s>().read_unaligned();
                for _ in self.taps_y.clone() {
                    if TAPS == 0 {
                        for tap in 0..window.size {
                            let weight = load(taps.add(tap * by_tap));
                            for pixel in 0..PIXELS {
                                let x = pixel * window.stride + tap * window.dilation;
                                if is_inside(x) {
                                    let value = load(row.wrapping_add(x.wrapping_mul(by_pixel)));
                                    totals[pixel] =
                                        simd.mul_add_e_f32s(value, weight, totals[pixel]);
                                }
                            }
                        }
                    } else {
                        let mut weights = [S::f32s::zeroed(); TAPS];
                        for tap in 0..TAPS {
                            weights[tap] = load(taps.add(tap * by_tap));
                        }
                        let len = (PIXELS - 1) * STRIDE + TAPS;
                        macro_rules! columns {
                            ($($x:literal)+) => {$(
                                if (TAPS / 2..len - TAPS / 2).contains(&$x) || (len > $x && is_inside($x)) {
                                    let value = load(row.wrapping_add(by_pixel.wrapping_mul($x)));
                                    add_column::<S, TAPS, STRIDE>(simd, $x, value, &weights, &mut totals);
                                }
                            )+};
                        }
                        columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
                    }
                    row = row.wrapping_add(self.row_stride);
                    taps = taps.wrapping_add(window.size * by_tap);
                }
                match target {
                    Target::Results(results) => results.store(simd, totals, PIXELS, [0, column]),
                    Target::Sums(sums) => {
                        let width = sums.len() / PIXELS;
                        for pixel in 0..PIXELS {
                            let to = sums.as_mut_ptr().add(pixel * width + column);
                            to.cast::<S::f32s>().write_unaligned(totals[pixel]);
                        }
                    }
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
