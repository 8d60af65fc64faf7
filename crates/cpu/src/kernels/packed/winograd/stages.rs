//! The loops that transform inputs and weights, multiply their points, and transform the products.

// The loops have fixed lengths, and their arrays must become registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use bytemuck::Zeroable;
use tenside_core::kernel::PANEL_WIDTH;

use super::super::image::Images;
use super::super::micro::{self, with_tile_rows};
use super::super::panel::{Panels, tile_row};
use super::transforms;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::prefetch::{prefetch, prefetch_near};

/// The side of a square.
pub(super) const SIDE: usize = 4;
/// The side of what a square reads, and of its points.
pub(super) const SPAN: usize = SIDE + 2;
pub(super) const POINTS: usize = SPAN * SPAN;
pub(super) const STRIP_PANELS: usize = 2;
/// How many channels are summed at a time. It is also how many filters a strip has.
pub(super) const BLOCK_CHANNELS: usize = STRIP_PANELS * PANEL_WIDTH;
/// The length of one row of points of a strip's weights: `[SPAN, STRIP_PANELS, BLOCK_CHANNELS]`.
pub(super) const WEIGHT_LINES: usize = SPAN * STRIP_PANELS * BLOCK_CHANNELS;

/// One cache line of channels or of filters.
pub(super) type Line = [f32; PANEL_WIDTH];

static ZEROS: [f32; BLOCK_CHANNELS] = [0.0; BLOCK_CHANNELS];

/// # Safety
///
/// `from` is valid for a vector's worth of reads.
#[inline(always)]
unsafe fn load<S: Panels>(from: *const f32) -> S::f32s {
    // SAFETY: as the caller promises.
    unsafe { from.cast::<S::f32s>().read_unaligned() }
}

/// `[POINTS, squares, BLOCK_CHANNELS]`, for a block of channels or a strip of filters.
pub(super) struct Points<'a> {
    values: &'a mut [f32],
    squares: usize,
}

impl<'a> Points<'a> {
    /// The distance between points, in lines. It is odd, so that they use different sets of the cache.
    pub(super) fn stride(squares: usize) -> usize {
        squares * STRIP_PANELS + 1
    }

    /// Takes the front of `lines`, and gives back the rest.
    pub(super) fn split_off(lines: &'a mut [Line], squares: usize) -> (Self, &'a mut [Line]) {
        let (own, rest) = lines.split_at_mut(POINTS * Self::stride(squares));
        let values = own.as_flattened_mut();
        (Self { values, squares }, rest)
    }

    /// The distance between points, in elements.
    #[inline(always)]
    fn step(&self) -> usize {
        self.values.len() / POINTS
    }
}

/// Where the pixels lie that a square reads.
#[derive(Clone, Copy, Default)]
pub(super) struct SquareInputs<'a> {
    /// The image, up to the end of the last pixel that is read.
    image: &'a [f32],
    channels: usize,
    /// The offset of each row and of each column, or `None` in the padding.
    rows: [Option<usize>; SPAN],
    columns: [Option<usize>; SPAN],
}

impl<'a> SquareInputs<'a> {
    pub(super) fn new(images: &Images<'a, f32>, [image, y, x]: [usize; 3]) -> Self {
        let Some(all) = images.at(image, 0, 0) else {
            return Self::default();
        };
        let offsets = |axis: usize, first: usize, len: usize| {
            let place = |tap| Some(images.place(axis, first, tap)).filter(|&place| place < len);
            std::array::from_fn(|tap| Some(place(tap)? * images.strides[1 + axis]))
        };
        let (rows, columns) = (offsets(0, y, images.height), offsets(1, x, images.width));
        let last =
            |offsets: [Option<usize>; SPAN]| offsets.into_iter().flatten().max().unwrap_or(0);
        Self {
            image: &all[..last(rows) + last(columns) + images.channels],
            channels: images.channels,
            rows,
            columns,
        }
    }

    /// Hints that a block of channels will be read, in the pixels that earlier squares have not read.
    #[inline(always)]
    fn prefetch(&self, channel: usize) {
        for y in self.rows[2..].iter().flatten() {
            for x in self.columns[2..].iter().flatten() {
                let first = self.image.as_ptr().wrapping_add(y + x + channel);
                prefetch(first);
                prefetch(first.wrapping_add(PANEL_WIDTH));
            }
        }
    }
}

/// Transforms a block of each square's channels, which is whole lines.
pub(super) fn transform_inputs(
    isa: Isa,
    squares: &[SquareInputs<'_>],
    channels: &Range<usize>,
    points: &mut Points<'_>,
) {
    assert!(channels.len() <= BLOCK_CHANNELS && channels.len().is_multiple_of(PANEL_WIDTH));
    assert!(squares.len() <= points.squares);
    vectorized!(isa, |simd| {
        for (nth, square) in squares.iter().enumerate() {
            assert!(square.image.is_empty() || channels.end <= square.channels);
            if let Some(later) = squares.get(nth + 2) {
                later.prefetch(channels.start);
            }
            let to = points.values[nth * BLOCK_CHANNELS..].as_mut_ptr();
            // SAFETY: the asserts above cover the channels and the square's points.
            unsafe { transform_square(simd, square, channels, to, points.step()) };
        }
    });
}

/// # Safety
///
/// The channels are whole vectors of the square's, and `to` has room for them at each point.
#[inline(always)]
unsafe fn transform_square<S: Panels>(
    simd: S,
    square: &SquareInputs<'_>,
    channels: &Range<usize>,
    to: *mut f32,
    step: usize,
) {
    let first = square.image.as_ptr().wrapping_add(channels.start);
    let mut pixels = [[ZEROS.as_ptr(); SPAN]; SPAN];
    for row in 0..SPAN {
        for column in 0..SPAN {
            if let (Some(y), Some(x)) = (square.rows[row], square.columns[column]) {
                pixels[row][column] = first.wrapping_add(y + x);
            }
        }
    }
    for channel in (0..channels.len() / S::LANES).map(|vector| vector * S::LANES) {
        let mut rows = [[S::f32s::zeroed(); SPAN]; SPAN];
        for row in 0..SPAN {
            let mut values = [S::f32s::zeroed(); SPAN];
            for column in 0..SPAN {
                // SAFETY: each pixel has these channels.
                values[column] = unsafe { load::<S>(pixels[row][column].add(channel)) };
            }
            rows[row] = transforms::of_inputs(simd, values);
        }
        for column in 0..SPAN {
            let mut values = [S::f32s::zeroed(); SPAN];
            for row in 0..SPAN {
                values[row] = rows[row][column];
            }
            let values = transforms::of_inputs(simd, values);
            for row in 0..SPAN {
                // SAFETY: as the caller promises.
                unsafe {
                    let to = to.add((row * SPAN + column) * step + channel);
                    to.cast::<S::f32s>().write_unaligned(values[row]);
                }
            }
        }
    }
}

/// One strip's weights for one block of channels.
pub(super) struct StripWeights<'a> {
    /// From the first panel's first tap to the last panel's last.
    values: &'a [f32],
    /// The distance between taps. Panels are nine taps apart.
    tap_stride: usize,
    panels: usize,
    channels: Range<usize>,
}

impl<'a> StripWeights<'a> {
    pub(super) fn new(
        all: &'a [f32],
        all_channels: usize,
        panels: Range<usize>,
        first: usize,
    ) -> Self {
        assert!((1..=STRIP_PANELS).contains(&panels.len()));
        let channels = first..all_channels.min(first + BLOCK_CHANNELS);
        let tap_stride = all_channels * PANEL_WIDTH;
        let from = &all[panels.start * 9 * tap_stride + first * PANEL_WIDTH..];
        Self {
            values: &from[..(panels.len() * 9 - 1) * tap_stride + channels.len() * PANEL_WIDTH],
            tap_stride,
            panels: panels.len(),
            channels,
        }
    }
}

/// Multiplies one row of points for a block of channels, and adds that to the products unless it is
/// the first block. It prefetches a row's share of `next`. `spare` holds the transformed weights.
pub(super) fn multiply_row(
    isa: Isa,
    row: usize,
    [weights, next]: [&StripWeights<'_>; 2],
    inputs: &Points<'_>,
    spare: &mut [Line],
    products: &mut Points<'_>,
) {
    assert!(row < SPAN && inputs.squares == products.squares);
    let spare = spare[..WEIGHT_LINES].as_flattened_mut();
    // The 18 taps of a strip's two panels are shared among the rows.
    let ahead = next.values.as_ptr().wrapping_add(3 * row * next.tap_stride);
    let ahead = (ahead, next.tap_stride);
    vectorized!(isa, |simd| transform_weights(
        simd, row, weights, ahead.0, spare
    ));
    vectorized!(isa, |simd| multiply_points(
        simd, row, weights, ahead, inputs, spare, products
    ));
}

/// Also prefetches the tap at `ahead`.
#[inline(always)]
fn transform_weights<S: Panels>(
    simd: S,
    row: usize,
    weights: &StripWeights<'_>,
    ahead: *const f32,
    points: &mut [f32],
) {
    const PANEL_LEN: usize = BLOCK_CHANNELS * PANEL_WIDTH;
    assert!(points.len() == SPAN * STRIP_PANELS * PANEL_LEN);
    for panel in 0..weights.panels {
        let tap_stride = weights.tap_stride;
        let first = weights.values[panel * 9 * tap_stride..].as_ptr();
        macro_rules! each_vector {
            (|$tap:ident, $column:ident| $value:expr) => {
                for vector in 0..weights.channels.len() * PANEL_WIDTH / S::LANES {
                    let at = vector * S::LANES;
                    prefetch(ahead.wrapping_add((panel * PANEL_LEN + at) / STRIP_PANELS));
                    // SAFETY: `weights` has nine taps for each panel and channel, and the assert above
                    // covers `points`.
                    unsafe {
                        let $tap = |nth: usize| load::<S>(first.add(nth * tap_stride + at));
                        let mut values = [S::f32s::zeroed(); 3];
                        for $column in 0..3 {
                            values[$column] = $value;
                        }
                        let values = transforms::of_weights(simd, values);
                        for point in 0..SPAN {
                            let to = (point * STRIP_PANELS + panel) * PANEL_LEN + at;
                            let to = points.as_mut_ptr().add(to).cast::<S::f32s>();
                            to.write_unaligned(values[point]);
                        }
                    }
                }
            };
        }
        match transforms::POINTS.get(row) {
            _ if row == 0 => each_vector!(|tap, column| tap(column)),
            None => each_vector!(|tap, column| tap(6 + column)),
            Some(&point) => each_vector!(|tap, column| {
                let values = [tap(column), tap(3 + column), tap(6 + column)];
                transforms::of_weights_at(simd, values, point)
            }),
        }
    }
}

/// Also prefetches the two taps after the one at `ahead`, which lie `tap_stride` apart.
#[inline(always)]
fn multiply_points<S: Panels>(
    simd: S,
    row: usize,
    weights: &StripWeights<'_>,
    (ahead, tap_stride): (*const f32, usize),
    inputs: &Points<'_>,
    transformed: &[f32],
    products: &mut Points<'_>,
) {
    const PANEL_LEN: usize = BLOCK_CHANNELS * PANEL_WIDTH;
    assert!(transformed.len() == SPAN * STRIP_PANELS * PANEL_LEN);
    let (squares, step) = (inputs.squares, inputs.step());
    let height = match S::IS_WIDE {
        true => 12,
        false => micro::tile_rows(simd, STRIP_PANELS),
    };
    for column in 0..SPAN {
        let point = (row * SPAN + column) * step;
        let transformed = transformed[column * STRIP_PANELS * PANEL_LEN..].as_ptr();
        let ahead = ahead.wrapping_add((1 + column / 3) * tap_stride);
        // A third of that tap's lines.
        let mut lines = column % 3 * BLOCK_CHANNELS / 3..(column % 3 + 1) * BLOCK_CHANNELS / 3;
        let mut first = 0;
        while first < squares {
            // Two middling tiles are faster than a full one and a short one.
            let count = match squares - first {
                left @ (9 | 10 | 13..=20) if S::IS_WIDE => {
                    if left > 12 {
                        8
                    } else {
                        6
                    }
                }
                left => left.min(height),
            };
            let own_inputs = inputs.values[point + first * BLOCK_CHANNELS..].as_ptr();
            let own_products = products.values[point + first * BLOCK_CHANNELS..].as_mut_ptr();
            macro_rules! tile {
                ($panel:expr, $panels:literal) => {
                    with_tile_rows!(S, count, 12, |R| {
                        let mut starts = [own_inputs; R];
                        for nth in 0..R {
                            starts[nth] = own_inputs.wrapping_add(tile_row::<R>(nth, count) * BLOCK_CHANNELS);
                        }
                        let mut near = R * BLOCK_CHANNELS;
                        let prefetch_some = || {
                            for line in [0, PANEL_WIDTH] {
                                prefetch_near(own_inputs.wrapping_add(near + line));
                                prefetch_near(own_products.wrapping_add(near + line));
                            }
                            near += BLOCK_CHANNELS;
                            if let Some(line) = lines.next() {
                                prefetch(ahead.wrapping_add(line * PANEL_WIDTH));
                            }
                        };
                        let mut totals = [[S::Panel::zeroed(); $panels]; R];
                        let len = weights.channels.len();
                        // SAFETY: each point has a block of channels, and a strip of products, for each
                        // square. The assert above covers the weights.
                        unsafe {
                            let panels = (transformed.add($panel * PANEL_LEN), PANEL_LEN);
                            micro::accumulate::<S, R, $panels, false>(simd, starts, panels, len, &mut totals, prefetch_some);
                            let to = own_products.cast::<S::Panel>().add($panel);
                            if weights.channels.start > 0 {
                                micro::add_earlier(simd, &mut totals, count, to, STRIP_PANELS);
                            }
                            micro::store(&totals, count, to, STRIP_PANELS);
                        }
                    })
                };
            }
            if S::IS_WIDE && weights.panels == STRIP_PANELS {
                tile!(0, 2);
            } else {
                for panel in 0..weights.panels {
                    tile!(panel, 1);
                }
            }
            first += count;
        }
        lines.for_each(|line| prefetch(ahead.wrapping_add(line * PANEL_WIDTH)));
    }
}

/// A square's results for one strip: `[rows, columns, panels]`.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct SquareResults(pub(super) [[[Line; STRIP_PANELS]; SIDE]; SIDE]);

/// Turns one square's products into its results, and says whether they are all finite.
pub(super) fn transform_products(
    isa: Isa,
    products: &Points<'_>,
    square: usize,
    panels: usize,
    results: &mut SquareResults,
) -> bool {
    assert!(square < products.squares && panels <= STRIP_PANELS);
    let from = products.values[square * BLOCK_CHANNELS..].as_ptr();
    // SAFETY: each point has a strip of products for this square.
    vectorized!(isa, |simd| unsafe {
        transform_products_at(simd, from, products.step(), panels, results)
    })
}

/// # Safety
///
/// `from` has this many panels of products for each point, which lie `step` apart. There are no more
/// than [`STRIP_PANELS`].
#[inline(always)]
unsafe fn transform_products_at<S: Panels>(
    simd: S,
    from: *const f32,
    step: usize,
    panels: usize,
    results: &mut SquareResults,
) -> bool {
    let zero = S::f32s::zeroed();
    let mut flaws = [zero; SIDE];
    for filter in (0..panels * PANEL_WIDTH / S::LANES).map(|vector| vector * S::LANES) {
        let mut rows = [[zero; SIDE]; SPAN];
        for row in 0..SPAN {
            let mut values = [zero; SPAN];
            for column in 0..SPAN {
                // SAFETY: as the caller promises.
                values[column] =
                    unsafe { load::<S>(from.add((row * SPAN + column) * step + filter)) };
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
                let to = results.0[y][x].as_mut_ptr().cast::<f32>();
                // SAFETY: the vector lies within this pixel's panels.
                unsafe { to.add(filter).cast::<S::f32s>().write_unaligned(values[y]) };
                // `x * 0` is NaN if `x` is NaN or infinite, and else 0.
                flaws[y] = simd.mul_add_e_f32s(values[y], zero, flaws[y]);
            }
        }
    }
    let halves = (
        simd.add_f32s(flaws[0], flaws[1]),
        simd.add_f32s(flaws[2], flaws[3]),
    );
    simd.reduce_sum_f32s(simd.add_f32s(halves.0, halves.1)) == 0.0
}
