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

mod transforms;

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::Simd;
use tenside_core::error::Result;
use tenside_core::kernel::{PANEL_WIDTH, PackedConv};

use super::finish::Sums;
use super::micro::{self, Lookahead, with_tile_rows};
use super::panel::{Panels, tile_row};
use super::{Job, direct};
use crate::Cpu;
use crate::runtime::context::Scratch;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::prefetch::PrefetchAddress;

/// The side of a square.
const SIDE: usize = 4;
/// The side of what a square reads, and of its points.
const SPAN: usize = SIDE + 2;
const POINTS: usize = SPAN * SPAN;
/// How many channels are summed at a time.
const BLOCK_CHANNELS: usize = 32;
/// A tile is some squares by this many panels. A row of their points' weights fits in the L1 cache.
const STRIP_PANELS: usize = 2;
const STRIP_WIDTH: usize = STRIP_PANELS * PANEL_WIDTH;
const MAX_TILE_SQUARES: usize = 56;
/// With more channels, a tile's transformed inputs would take too much scratch space.
const MAX_CHANNELS: usize = 1024;

/// One cache line of channels or of filters.
type Line = [f32; PANEL_WIDTH];

static ZEROS: [f32; MAX_CHANNELS] = [0.0; MAX_CHANNELS];

/// How many squares an image has, down and across.
fn grid(conv: &PackedConv) -> [usize; 2] {
    [1, 2].map(|axis| conv.output.shape()[axis].div_ceil(SIDE))
}

/// Whether this driver is the faster one. The batch has no say, so that it changes no bit.
pub(super) fn suits(conv: &PackedConv) -> bool {
    let channels = conv.input.size_from_end(0);
    let [down, across] = grid(conv);
    let pixels = conv.output.shape()[1] * conv.output.shape()[2];
    (conv.windows.iter()).all(|window| (window.size, window.stride, window.dilation) == (3, 1, 1))
        && conv.weight.shape()[0] == 1
        && (BLOCK_CHANNELS..=MAX_CHANNELS).contains(&channels)
        && channels.is_multiple_of(PANEL_WIDTH)
        && down * across >= 4
        && 2 * pixels >= down * across * SIDE * SIDE
}

pub(crate) struct Tiling {
    squares: usize,
    tile_squares: usize,
    strips: usize,
}

struct Worker<'a> {
    /// `[blocks of channels, points, squares, BLOCK_CHANNELS]`
    inputs: Scratch<'a, Line>,
    /// The first of the squares that `inputs` holds.
    first_square: Option<usize>,
    /// `[SPAN points, STRIP_PANELS, BLOCK_CHANNELS, PANEL_WIDTH]`
    weights: Scratch<'a, Line>,
    /// `[points, squares, STRIP_WIDTH]`
    products: Scratch<'a, Line>,
    direct: direct::Worker<'a>,
}

impl Tiling {
    pub(super) fn new(cpu: &Cpu, conv: &PackedConv) -> Self {
        let squares = conv.output.shape()[0] * grid(conv).iter().product::<usize>();
        let strips = conv.weight.shape()[1].div_ceil(STRIP_PANELS);
        let mut runs = squares.div_ceil(MAX_TILE_SQUARES);
        // Threads that share squares each transform the same inputs, and those that share strips the
        // same weights.
        if runs > 1 || strips < 2 * cpu.threads {
            runs = runs
                .next_multiple_of(cpu.threads)
                .min(runs.max(squares / 8));
        }
        Self {
            squares,
            tile_squares: squares.div_ceil(runs),
            strips,
        }
    }

    fn tiles(&self) -> usize {
        self.squares.div_ceil(self.tile_squares) * self.strips
    }

    /// The distance between points, in lines. It is odd, so that they use different sets of the cache.
    fn point_stride(&self) -> usize {
        const { assert!(BLOCK_CHANNELS == STRIP_WIDTH) };
        self.tile_squares * STRIP_PANELS + 1
    }

    /// The lengths of a worker's inputs, weights and products, in lines.
    fn lens(&self, conv: &PackedConv) -> [usize; 3] {
        let blocks = conv.input.size_from_end(0).div_ceil(BLOCK_CHANNELS);
        let all_points = POINTS * self.point_stride();
        [
            blocks * all_points,
            SPAN * STRIP_PANELS * BLOCK_CHANNELS,
            all_points,
        ]
    }

    pub(super) fn scratch(&self, cpu: &Cpu, conv: &PackedConv) -> usize {
        let own = self.lens(conv).iter().sum::<usize>() * size_of::<Line>();
        cpu.workers(self.tiles()) * (own + direct::Worker::scratch(conv, SIDE))
    }

    pub(super) fn run(&self, job: &Job<'_>) -> Result<()> {
        let cx = job.cx;
        let [inputs, weights, products] = self.lens(job.conv);
        let start = || {
            Ok(Worker {
                inputs: cx.scratch(inputs)?,
                first_square: None,
                weights: cx.scratch(weights)?,
                products: cx.scratch(products)?,
                direct: direct::Worker::new(cx, job.conv, SIDE)?,
            })
        };
        cx.tiles_with(self.tiles(), start, |worker, index| {
            let tile = Tile {
                job,
                squares: piece(self.squares, self.tile_squares, index / self.strips),
                panels: piece(
                    job.conv.weight.shape()[1],
                    STRIP_PANELS,
                    index % self.strips,
                ),
                stride: self.point_stride(),
            };
            if worker.first_square.replace(tile.squares.start) != Some(tile.squares.start) {
                vectorized!(cx.isa(), |simd| tile
                    .transform_inputs(simd, &mut worker.inputs));
            }
            tile.multiply(worker);
            // SAFETY: tiles do not overlap.
            unsafe { tile.finish(worker) }
        })
    }
}

struct Tile<'j, 'a> {
    job: &'j Job<'a>,
    squares: Range<usize>,
    panels: Range<usize>,
    /// The distance between points, in lines.
    stride: usize,
}

/// How many vectors make a [`Line`].
#[inline(always)]
const fn per_line<S: Simd>() -> usize {
    size_of::<Line>() / size_of::<S::f32s>()
}

#[allow(clippy::needless_range_loop)]
impl Tile<'_, '_> {
    /// A square's image, and the row and column of its first output.
    fn corner(&self, square: usize) -> [usize; 3] {
        let [down, across] = grid(self.job.conv);
        let row = square / across;
        [row / down, row % down * SIDE, square % across * SIDE]
    }

    #[inline(always)]
    fn transform_inputs<S: Simd>(&self, simd: S, inputs: &mut [Line]) {
        let images = &self.job.images;
        let vectors = images.channels / PANEL_WIDTH * per_line::<S>();
        let per_block = BLOCK_CHANNELS / PANEL_WIDTH * per_line::<S>();
        let stride = self.stride * per_line::<S>();
        let inputs: &mut [S::f32s] = cast_slice_mut(inputs);
        assert!(self.squares.len() * per_block <= stride);
        assert!(vectors.div_ceil(per_block) * POINTS * stride <= inputs.len());
        for (nth, square) in self.squares.clone().enumerate() {
            let [image, y, x] = self.corner(square);
            let mut pixels = [[std::ptr::null::<S::f32s>(); SPAN]; SPAN];
            for row in 0..SPAN {
                for column in 0..SPAN {
                    let pixel =
                        images.at(image, images.place(0, y, row), images.place(1, x, column));
                    pixels[row][column] =
                        pixel.unwrap_or(&ZEROS)[..images.channels].as_ptr().cast();
                }
            }
            for vector in 0..vectors {
                let mut columns = [[S::f32s::zeroed(); SPAN]; SPAN];
                for column in 0..SPAN {
                    let mut values = [S::f32s::zeroed(); SPAN];
                    for row in 0..SPAN {
                        // SAFETY: each pixel has all its channels.
                        values[row] = unsafe { pixels[row][column].add(vector).read_unaligned() };
                    }
                    columns[column] = transforms::of_inputs(simd, values);
                }
                let first =
                    vector / per_block * POINTS * stride + nth * per_block + vector % per_block;
                let mut to = inputs.as_mut_ptr().wrapping_add(first);
                for row in 0..SPAN {
                    let mut values = [S::f32s::zeroed(); SPAN];
                    for column in 0..SPAN {
                        values[column] = columns[column][row];
                    }
                    for point in transforms::of_inputs(simd, values) {
                        // SAFETY: the asserts above cover every block, point and square.
                        unsafe { to.write(point) };
                        to = to.wrapping_add(stride);
                    }
                }
            }
        }
    }

    /// Fills the worker's products.
    fn multiply(&self, worker: &mut Worker<'_>) {
        let isa = self.job.cx.isa();
        for (block, channels) in pieces(0..self.job.images.channels, BLOCK_CHANNELS).enumerate() {
            for row in 0..SPAN {
                vectorized!(isa, |simd| {
                    self.transform_weights(simd, &channels, row, &mut worker.weights)
                });
                let first = row * SPAN * self.stride;
                let inputs = &worker.inputs[block * POINTS * self.stride + first..];
                let products = &mut worker.products[first..];
                vectorized!(isa, |simd| {
                    self.multiply_row(simd, row, &channels, inputs, &worker.weights, products)
                });
            }
        }
    }

    /// The weights of one panel and tap, from a channel on.
    #[inline(always)]
    fn weights_at(&self, panel: usize, tap: usize, channel: usize) -> usize {
        ((panel * 9 + tap) * self.job.images.channels + channel) * PANEL_WIDTH
    }

    /// Transforms some channels of the strip's weights to one row of points.
    #[inline(always)]
    fn transform_weights<S: Simd>(
        &self,
        simd: S,
        channels: &Range<usize>,
        row: usize,
        points: &mut [Line],
    ) {
        let len = channels.len() * per_line::<S>();
        let per_panel = BLOCK_CHANNELS * per_line::<S>();
        let points: &mut [S::f32s] = cast_slice_mut(points);
        assert!(len <= per_panel && SPAN * STRIP_PANELS * per_panel <= points.len());
        for (nth, panel) in self.panels.clone().enumerate().take(STRIP_PANELS) {
            let mut taps = [std::ptr::null::<S::f32s>(); 9];
            for tap in 0..9 {
                let all = &self.job.weights[self.weights_at(panel, tap, channels.start)..];
                taps[tap] = all[..channels.len() * PANEL_WIDTH].as_ptr().cast();
            }
            macro_rules! each_vector {
                (|$load:ident, $column:ident| $value:expr) => {
                    for at in 0..len {
                        // SAFETY: each tap has `len` vectors, and the assert above covers `points`.
                        unsafe {
                            let $load = |tap: usize| taps[tap].add(at).read_unaligned();
                            let mut values = [S::f32s::zeroed(); 3];
                            for $column in 0..3 {
                                values[$column] = $value;
                            }
                            let values = transforms::of_weights(simd, values);
                            for point in 0..SPAN {
                                let to = (point * STRIP_PANELS + nth) * per_panel + at;
                                points.as_mut_ptr().add(to).write(values[point]);
                            }
                        }
                    }
                };
            }
            match transforms::POINTS.get(row) {
                _ if row == 0 => each_vector!(|load, column| load(column)),
                None => each_vector!(|load, column| load(6 + column)),
                Some(&point) => each_vector!(|load, column| {
                    let values = [load(column), load(3 + column), load(6 + column)];
                    transforms::of_weights_at(simd, values, point)
                }),
            }
        }
    }

    /// Multiplies one row of points for some channels, and adds that to their products.
    #[inline(always)]
    fn multiply_row<S: Panels>(
        &self,
        simd: S,
        row: usize,
        channels: &Range<usize>,
        inputs: &[Line],
        weights: &[Line],
        products: &mut [Line],
    ) {
        const PANEL_LEN: usize = BLOCK_CHANNELS * PANEL_WIDTH;
        let (squares, panels) = (self.squares.len(), self.panels.len());
        assert!(squares * STRIP_PANELS <= self.stride && panels <= STRIP_PANELS);
        assert!(channels.len() <= BLOCK_CHANNELS);
        let tile_rows = micro::tile_rows(simd, STRIP_PANELS);
        let mut upcoming = self.upcoming_weights(row, channels);
        for point in 0..SPAN {
            let inputs: &[f32] = cast_slice(&inputs[point * self.stride..][..self.stride]);
            let weights: &[f32] = cast_slice(weights);
            let weights = &weights[point * STRIP_PANELS * PANEL_LEN..][..STRIP_PANELS * PANEL_LEN];
            let products = &mut products[point * self.stride..][..self.stride];
            let mut first = 0;
            while first < squares {
                let rows = tile_rows.min(squares - first);
                macro_rules! tile {
                    ($panel:expr, $panels:literal) => {
                        with_tile_rows!(S, rows, 8, |R| {
                            let mut starts = [inputs.as_ptr(); R];
                            for nth in 0..R {
                                let square = first + tile_row::<R>(nth, rows);
                                starts[nth] = starts[nth].wrapping_add(square * BLOCK_CHANNELS);
                            }
                            let mut totals = [[S::Panel::zeroed(); $panels]; R];
                            let own = (weights[$panel * PANEL_LEN..].as_ptr(), PANEL_LEN);
                            let to = products[first * STRIP_PANELS + $panel..]
                                .as_mut_ptr()
                                .cast();
                            let mut lookahead = upcoming.next();
                            let len = channels.len();
                            // SAFETY: the asserts above cover every square, panel and channel.
                            unsafe {
                                micro::accumulate(
                                    simd,
                                    starts,
                                    own,
                                    len,
                                    &mut totals,
                                    &mut lookahead,
                                );
                                if channels.start > 0 {
                                    micro::add_earlier(simd, &mut totals, rows, to, STRIP_PANELS);
                                }
                                micro::store(&totals, rows, to, STRIP_PANELS);
                            }
                        })
                    };
                }
                if S::IS_WIDE && panels == STRIP_PANELS {
                    tile!(0, 2);
                } else {
                    for panel in 0..panels {
                        tile!(panel, 1);
                    }
                }
                first += rows;
            }
        }
    }

    /// This row's share of the weights of the next block of channels, which may be the next strip's.
    #[inline(always)]
    fn upcoming_weights(&self, row: usize, channels: &Range<usize>) -> Upcoming {
        let (panel, channel) = match channels.end == self.job.images.channels {
            true => (self.panels.end, 0),
            false => (self.panels.start, channels.end),
        };
        let first = self.weights_at(panel + row % STRIP_PANELS, row / STRIP_PANELS * 3, channel);
        Upcoming {
            first: PrefetchAddress::new(self.job.weights.as_ptr().wrapping_add(first).cast()),
            tap_bytes: self.job.images.channels * size_of::<Line>(),
            halves: 0..6,
        }
    }

    /// Transforms the products back, and stores the results.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the tile's part of the output.
    unsafe fn finish(&self, worker: &mut Worker<'_>) -> Result<()> {
        let job = self.job;
        let [height, width, filters] = [1, 2, 3].map(|axis| job.conv.output.shape()[axis]);
        let columns_of = |panels: &Range<usize>| {
            panels.start * PANEL_WIDTH..filters.min(panels.end * PANEL_WIDTH)
        };
        let columns = columns_of(&self.panels);
        let mut results = Results([[[[0.0; PANEL_WIDTH]; STRIP_PANELS]; SIDE]; SIDE]);
        let rows_of = |square: usize| {
            let [image, top, left] = self.corner(square);
            (top..height.min(top + SIDE)).map(move |y| {
                let first = (image * height + y) * width;
                first + left..first + width.min(left + SIDE)
            })
        };
        for (nth, square) in self.squares.clone().enumerate() {
            if square + 1 < self.squares.end {
                rows_of(square + 1).for_each(|pixels| job.finisher.prefetch(&pixels, &columns));
            }
            let products = &worker.products[nth * STRIP_PANELS..];
            let are_finite = vectorized!(job.cx.isa(), |simd| {
                self.transform_products(simd, products, &mut results)
            });
            for (pixels, data) in rows_of(square).zip(&mut results.0) {
                // SAFETY: these pixels and panels are in the caller's tile.
                unsafe {
                    if are_finite {
                        let sums = Sums {
                            data: cast_slice_mut(data),
                            width: STRIP_WIDTH,
                            pixels,
                            columns: columns.clone(),
                        };
                        job.finisher.finish(sums, &mut worker.direct.registers);
                    } else {
                        job.cx.check_cancel()?;
                        let strip = (0, self.panels.clone());
                        worker.direct.compute(job, pixels, strip.clone(), strip)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Turns one square's products into its results, and says whether they are all finite.
    #[inline(always)]
    fn transform_products<S: Simd>(
        &self,
        simd: S,
        products: &[Line],
        results: &mut Results,
    ) -> bool {
        let vectors = self.panels.len().min(STRIP_PANELS) * per_line::<S>();
        let stride = self.stride * per_line::<S>();
        let products: &[S::f32s] = cast_slice(products);
        assert!((POINTS - 1) * stride + vectors <= products.len());
        let results: &mut [S::f32s] = cast_slice_mut(&mut results.0);
        let zero = S::f32s::zeroed();
        let mut flaws = [zero; SIDE];
        for vector in 0..vectors {
            let mut from = products.as_ptr().wrapping_add(vector);
            let mut rows = [[zero; SIDE]; SPAN];
            for row in 0..SPAN {
                let mut values = [zero; SPAN];
                for column in 0..SPAN {
                    // SAFETY: the assert above covers every point.
                    values[column] = unsafe { from.read() };
                    from = from.wrapping_add(stride);
                }
                rows[row] = transforms::of_products(simd, values);
            }
            for x in 0..SIDE {
                let mut values = [zero; SPAN];
                for row in 0..SPAN {
                    values[row] = rows[row][x];
                }
                let values = transforms::of_products(simd, values);
                for y in 0..SIDE {
                    results[(y * SIDE + x) * STRIP_PANELS * per_line::<S>() + vector] = values[y];
                    // `x * 0` is NaN if `x` is NaN or infinite, and else 0.
                    flaws[y] = simd.mul_add_e_f32s(values[y], zero, flaws[y]);
                }
            }
        }
        let halves = [0, 2].map(
            #[inline(always)]
            |first| simd.add_f32s(flaws[first], flaws[first + 1]),
        );
        simd.reduce_sum_f32s(simd.add_f32s(halves[0], halves[1])) == 0.0
    }
}

/// A square's results: `[rows, columns, panels]`.
#[repr(align(64))]
struct Results([[[Line; STRIP_PANELS]; SIDE]; SIDE]);

/// Three taps of a block of channels, to be prefetched by six register tiles.
struct Upcoming {
    first: PrefetchAddress,
    tap_bytes: usize,
    halves: Range<usize>,
}

impl Upcoming {
    #[inline(always)]
    fn next(&mut self) -> Lookahead {
        let half = self.halves.next();
        let skipped = |half: usize| {
            half / 2 * self.tap_bytes + half % 2 * size_of::<[Line; BLOCK_CHANNELS / 2]>()
        };
        Lookahead {
            address: self.first.skip_bytes(half.map_or(0, skipped)),
            lines: half.map_or(0, |_| 2),
        }
    }
}
